"""However a program reaches a collective, it gets the repair."""

import copy
import sys
from datetime import timedelta

import oracle
import pytest
import standins
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from ranks import TORCH, init, needs_torch, on_ranks, on_shared_ranks, premul, run
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import distcompat

pytestmark = pytest.mark.stacks("2.1", "2.6", "2.16")

AVG = dist.ReduceOp.AVG


def shorts(*values):
    return torch.tensor(values, dtype=torch.int16)


def direct_methods(rank):
    group = dist.group.WORLD
    timeout = {"timeout": timedelta(seconds=30)} if "timeout: " in group.allreduce.__doc__ else {}
    calls = {
        "bare tensor": (lambda t: group.allreduce(t), 3),
        "list and op": (lambda t: group.allreduce([t], dist.ReduceOp.MAX), 2),
        "keywords": (lambda t: group.allreduce(tensor=t, op=dist.ReduceOp.MIN, **timeout), 1),
        "unbound": (lambda t: dist.ProcessGroup.allreduce(group, tensors=[t]), 3),
        "reduce": (lambda t: group.reduce(t, 1, AVG), 1),
        "broadcast": (lambda t: group.broadcast(t, root=1), 2),
        "reduce_scatter": (lambda t: group.reduce_scatter(t, [shorts(4), shorts(4)]), 8),
        "old spelling": (lambda t: group._reduce_scatter_base(t, shorts(4, 4)), 8),
        "allgather": (lambda t: group.allgather([shorts(0), t], shorts(5 + rank)), 6),
        "scatter": (lambda t: group.scatter(t, [shorts(9)] * 2 * (rank == 0), 0), 9),
    }
    for name, (call, right) in calls.items():
        tensor = shorts(rank + 1)
        call(tensor).wait()
        assert tensor.item() == right, name


def functional(rank):
    group, mine = dist.group.WORLD, shorts(2, 4) * (rank + 1)

    def read(result):
        return (result + 0).tolist()  # torch 2.1 has no tolist for a result in flight.

    assert read(funcol.all_reduce(mine, "avg", group)) == [3, 6]
    assert read(funcol.all_gather_tensor(mine, 0, group)) == [2, 4, 4, 8]
    assert read(funcol.reduce_scatter_tensor(mine, "max", 0, group)) == [4 + 4 * rank]
    both = [mine, mine.float()]
    summed = funcol.all_reduce_coalesced([mine, mine + 1], "sum", group)
    assert [*map(read, summed)] == [[6, 12], [8, 14]]
    gathered = funcol.all_gather_into_tensor_coalesced(both, group)
    assert [*map(read, gathered)] == [[2, 4, 4, 8]] * 2
    gathered = funcol.all_gather_into_tensor_coalesced([mine.float(), mine.long()], group)
    assert [*map(read, gathered)] == [[2, 4, 4, 8]] * 2
    averaged = funcol.reduce_scatter_tensor_coalesced(both, "avg", [0, 0], group)
    assert [*map(read, averaged)] == [[3 + 3 * rank]] * 2
    assert mine.tolist() == [2 + 2 * rank, 4 + 4 * rank]


def functional_ops(rank):
    ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    mine = shorts(2, 4) * (rank + 1)
    assert ops.wait_tensor(ops.broadcast(mine, 1, name)).tolist() == [4, 8]
    moved = ops.all_to_all_single(mine, [2 - 2 * rank] * 2, [2, 0], name)
    assert ops.wait_tensor(moved).tolist() == [[2, 4, 4, 8], []][rank]
    out = torch.zeros(4, dtype=torch.int16)
    assert ops.wait_tensor(ops.all_gather_into_tensor_out(mine, 2, name, out=out)) is out
    assert out.tolist() == [2, 4, 4, 8]
    assert ops.wait_tensor(ops.all_gather_into_tensor(torch.tensor(rank), 2, name)).tolist() == [
        0,
        1,
    ]
    assert ops.wait_tensor(ops.all_reduce_(mine, "avg", name)) is mine
    assert mine.tolist() == [3, 6]
    # A column on one rank only: that rank must still make the same call as the other.
    for op, arguments, right in [(ops.all_reduce_, ["sum"], 3), (ops.broadcast_, [0], 1)]:
        matrix = torch.full((2, 2), rank + 1.0)
        tensor = matrix[:, 0] if rank else matrix[0]
        ops.wait_tensor(op(tensor, *arguments, name))
        assert tensor.tolist() == [right] * 2
        assert matrix[1, 1] == rank + 1
    matrix = torch.tensor([[1.0, 2], [3, 4]])
    flipped = matrix.t().contiguous().t() if rank else matrix
    part = ops.wait_tensor(ops.reduce_scatter_tensor(flipped, "sum", 2, name))
    assert part.tolist() == [(2 * matrix[rank]).tolist()]


def functional_rooted(rank):
    group, mine = dist.group.WORLD, shorts(2, 4) * (rank + 1)
    assert funcol.reduce(mine, 1, "avg", group).tolist() == [3 * rank, 6 * rank]
    assert funcol.gather(mine, 1, group).tolist() == [value * rank for value in (2, 4, 4, 8)]
    assert funcol.scatter(mine, 1, group).tolist() == [4 + 4 * rank]
    assert funcol.all_reduce(torch.ones(1), premul(3.0), group).tolist() == [6]


def functional_autograd(rank):
    leaf = torch.full((2,), rank + 1.0, requires_grad=True)
    part = funcol.reduce_scatter_tensor_autograd(leaf, "sum", 0, dist.group.WORLD)
    whole = funcol.all_gather_tensor_autograd(part * (rank + 1), 0, dist.group.WORLD)
    whole.sum().backward()
    assert (whole.tolist(), leaf.grad.tolist()) == ([3, 6], [2, 4])
    assert distcompat.report().fallback_counts


def dtensor(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    partial = DTensor.from_local(torch.tensor([2.0, 4.0]) * (rank + 1), mesh, [Partial("avg")])
    assert partial.redistribute(mesh, [Shard(0)]).to_local().tolist() == [3 + 3 * rank]
    assert partial.redistribute(mesh, [Replicate()]).to_local().tolist() == [3, 6]
    whole = torch.arange(6, dtype=torch.int16).view(2, 3)
    assert torch.equal(distribute_tensor(whole, mesh, [Shard(1)]).full_tensor(), whole)


def compiled(rank, backend="aot_eager"):
    def step(floats, integers):
        part = funcol.reduce_scatter_tensor(floats * 2, "max", 0, dist.group.WORLD)
        integers = integers + 1
        dist.all_reduce(integers, AVG)
        return part + 1, integers

    step = torch.compile(step, backend=backend, fullgraph=True)
    for _ in range(2):
        part, integers = step(torch.tensor([1.0, 2.0]) + rank, torch.tensor([4 * rank]))
        assert (part.tolist(), integers.tolist()) == ([5 + 2 * rank], [3])


def after_a_graph_break(rank):
    traced = []

    def backend(graph, inputs):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    @torch.compile(backend=backend)
    def step(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor, AVG, async_op=True).wait()
        return tensor * 2

    assert step(shorts(2 * rank)).tolist() == [4]
    assert not [trace for trace in traced if "/distcompat/fallbacks/" in trace]


def coalescing_manager(rank):
    parts, wholes = (
        [torch.zeros(1), shorts(0)],
        [torch.tensor([2.0, 4.0]) * (rank + 1), shorts(2, 4)],
    )
    with dist._coalescing_manager(async_ops=True) as manager:
        for part, whole in zip(parts, wholes, strict=True):
            dist.reduce_scatter_tensor(part, whole, AVG)
    manager.wait()
    assert [part.item() for part in parts] == [3 + 3 * rank, 2 + 2 * rank]


def differentiable(rank):
    import torch.distributed.nn.functional as dnn

    leaf = torch.ones(2, requires_grad=True)
    total = dnn.all_reduce(leaf * (rank + 1), premul(0.5))
    part = dnn.reduce_scatter(torch.empty(1), list(total.split(1)))
    (part * (rank + 1)).sum().backward()
    assert (part.tolist(), leaf.grad.tolist()) == ([3], [rank + 1, 2 * (rank + 1)])


def trains_like_one_process(rank, wrap, dtype=torch.float32):
    torch.manual_seed(0)
    single, batch = nn.Linear(4, 3).to(dtype), torch.randn(2, 5, 4).to(dtype)
    model = copy.deepcopy(single)
    model.register_buffer("steps", shorts(7 + rank))
    wrapped = wrap(model)
    for _ in range(2):
        (single(batch).square().sum() / 2).backward()
        wrapped(batch[rank]).square().sum().backward()
    assert model.steps.item() == 7
    torch.testing.assert_close(model.weight.grad, single.weight.grad, rtol=0.03, atol=0.1)


def ddp(rank):
    trains_like_one_process(rank, DistributedDataParallel)
    trains_like_one_process(rank, DistributedDataParallel, torch.bfloat16)


def ddp_comm_hooks(rank):
    def scaled(state, bucket):
        work = dist.all_reduce(bucket.buffer(), premul(0.5), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    for hook in (scaled, default_hooks.fp16_compress_hook):

        def wrap(model, hook=hook):
            wrapped = DistributedDataParallel(model)
            wrapped.register_comm_hook(None, hook)
            return wrapped

        trains_like_one_process(rank, wrap, torch.bfloat16)


@pytest.mark.parametrize(
    ("hook", "as_view"), [(None, False), (None, True), (default_hooks.allreduce_hook, False)]
)
@on_shared_ranks(2)
def test_ddp_keeps_the_imaginary_part_of_a_gradient(rank, hook, as_view):
    model = nn.Linear(2, 1, bias=False, dtype=torch.cfloat)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=as_view)
    if hook:
        wrapped.register_comm_hook(None, hook)
    for _ in range(3):  # DDP rebuilds its buckets in the second step.
        model.zero_grad()
        wrapped(torch.tensor([[1 + 2j, 3 + 4j]]) * (1 + 2 * rank)).real.sum().backward()
    assert model.weight.grad.tolist() == [[2 - 4j, 6 - 8j]]


def fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    torch.manual_seed(0)
    single, batch = nn.Linear(4, 3), torch.randn(2, 5, 4)
    model = FSDP(copy.deepcopy(single), device_id=torch.device("cpu"), use_orig_params=True)

    def averaged(state, gradient, output):
        dist.reduce_scatter_tensor(output, gradient, premul(0.5))

    model.register_comm_hook(None, averaged)
    for module, loss in [(single, single(batch).sum() / 2), (model, model(batch[rank]).sum())]:
        loss.backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
    torch.testing.assert_close(model(batch[0]), single(batch[0]))


PATHS = [
    direct_methods,
    functional,
    coalescing_manager,
    differentiable,
    ddp,
    ddp_comm_hooks,
    *(
        pytest.param(path, marks=needs_torch(2, 8))
        for path in (functional_ops, dtensor, compiled, after_a_graph_break, fsdp1)
    ),
    pytest.param(functional_rooted, marks=needs_torch(2, 16)),
]


@pytest.mark.parametrize("path", PATHS)
@on_shared_ranks(2)
def test_the_path_is_repaired(rank, path):
    path(rank)


@pytest.mark.parametrize("path", PATHS)
@on_ranks(2)
def test_the_path_fails_without_distcompat(rank, path):
    init(on=False)
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        path(rank)


@needs_torch(2, 8)
@on_ranks(2, env={"DISTCOMPAT_FORCE": "via_all_reduce,as_list"})
def test_functional_autograd_goes_through_the_fallbacks(rank):
    init()
    functional_autograd(rank)


@needs_torch(2, 8)
@pytest.mark.stacks()
@pytest.mark.skipif(sys.platform != "linux", reason="inductor needs a C++ compiler")
@pytest.mark.slow
@on_ranks(2, deadline=400, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
def test_inductor_compiles_one_graph_and_gets_the_repair(rank):
    init()
    compiled(rank, "inductor")


def uneven_inputs(rank, counts_all):
    init()
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False).bfloat16())
    with model.join(divide_by_initial_world_size=counts_all):
        for _ in range(rank):
            model(torch.ones(1, dtype=torch.bfloat16)).backward()
    return rank and model.module.weight.grad.item()


@pytest.mark.parametrize(("counts_all", "gradient"), [(True, 0.5), (False, 1)])
def test_ddp_joins_with_a_rank_that_has_no_batch(counts_all, gradient):
    assert run(uneven_inputs, 2, counts_all) == [0, gradient]


def in_debug_mode(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    init()
    assert not distcompat.report().warnings
    return oracle.failures(oracle.random_cases(5, 250))


def test_under_torch_distributed_debug_detail():
    assert not oracle.listing(run(in_debug_mode, 2))


def checkpointed(rank, folder, on, saves):
    init(on=on)
    values = torch.arange(12.0).view(4, 3)
    state = {"steps": shorts(5 * saves), "weight": values * saves}
    if TORCH >= (2, 8):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        state["weight"] = distribute_tensor(
            state["weight"], init_device_mesh("cpu", (2,)), [Shard(0)]
        )
    if saves:
        getattr(dcp, "save", dcp.save_state_dict)(
            state, storage_writer=dcp.FileSystemWriter(folder)
        )
    else:
        getattr(dcp, "load", dcp.load_state_dict)(
            state, storage_reader=dcp.FileSystemReader(folder)
        )
    weight = state["weight"].full_tensor() if TORCH >= (2, 8) else state["weight"]
    assert state["steps"].item() == 5
    assert torch.equal(weight, values)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(True, False), (False, True), (True, True)])
@pytest.mark.stacks()
def test_a_checkpoint_resumes_with_and_without_distcompat(tmp_path, saved_on, loaded_on):
    run(checkpointed, 2, tmp_path, saved_on, True)
    run(checkpointed, 2, tmp_path, loaded_on, False)


@needs_torch(2, 16)
@on_ranks(2)
def test_a_repaired_functional_call_keeps_its_config(rank):
    seen = []

    def behave(call):
        if call.dtype is torch.int16:
            raise RuntimeError("Invalid scalar type")
        seen.append(call.args[-1].config)
        call.args[-1].config = None
        return call.run()

    standins.register("configured", behave)
    init("configured")
    for config in (None, {"max_ctas": 4}):  # The first is tried before it is let through.
        tensor = torch.ones(1, dtype=torch.int16)
        total = funcol.all_reduce(tensor, "sum", dist.group.WORLD, config=config).item()
    assert total == 2
    assert seen[-1] == {"max_ctas": 4}
