"""Collectives, async calls, call paths, DDP and FSDP2 on an accelerator, checked for races."""

import copy

import on_device
import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from on_device import DEVICE, run, start
from oracle import Case, failures, listing
from ranks import premul
from test_fsdp2 import TOLERANCE, error_of, layout_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distcompat

pytestmark = on_device.any_accelerator

AVG = dist.ReduceOp.AVG
VENDORS = ["xccl 2.10"] if on_device.REAL_DEVICE else ["rccl healthy", "xccl 2.10", "unlisted"]


def on_it(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def every_call(rank, vendor):
    start(rank, vendor, device_set="after init")
    pair = dist.new_group([0, 2])
    cases = list(oracle.random_cases(11, 60 if vendor == "unlisted" else 160))
    if on_device.REAL_BACKEND == "gloo":  # It would send a device's address as the host's.
        cases = [case for case in cases if case.collective != "send"]
    found = failures(cases, device=DEVICE)
    if rank != 1:
        found |= failures(cases[:30], pair, DEVICE)
    assert not distcompat.report().warnings
    return found


@pytest.mark.parametrize("vendor", VENDORS)
def test_random_collectives_layouts_and_ways_to_wait(vendor):
    assert not listing(run(every_call, 3, vendor, deadline=200))


def every_reduction(rank):
    start(rank, "xccl 2.10")
    cases = [
        Case(collective, op, dtype, mode=oracle.MODES[index % 4])
        for collective in ("all_reduce", "reduce_scatter_tensor")
        for index, dtype in enumerate(oracle.DTYPES)
        for op in oracle.ops_for(dtype)
    ]
    return failures(cases, device=DEVICE)


def test_every_op_on_every_dtype():
    assert not listing(run(every_reduction, 2, deadline=200))


def waited_for_on_other_streams(rank):
    module = getattr(torch, DEVICE)
    for way in ("wait", "poll", "future", "synchronize"):
        whole, part = on_it([2, 4], torch.int16) * (rank + 1), on_it([[0, 9]], torch.int16)[:, 0]
        work = dist.reduce_scatter_tensor(part, whole, AVG, async_op=True)
        del whole  # The fallback must keep its memory from being used again.
        with module.stream(module.Stream()):
            if way == "future":
                work.get_future().wait()
            elif way == "synchronize" and on_device.REAL_BACKEND != "gloo":
                module.synchronize()
            elif way == "poll":
                while not work.is_completed():
                    pass
            else:
                work.wait()
            assert part.tolist() == [3 + 3 * rank]


def direct_methods(rank):
    group, mine = dist.group.WORLD, on_it([rank + 1], torch.int16)
    group.allreduce(mine).wait()
    group.allreduce([mine], dist.ReduceOp.BOR).wait()
    assert mine.item() == 3


def functional(rank):
    group, mine = dist.group.WORLD, on_it([2, 4], torch.int16) * (rank + 1)
    assert (funcol.all_reduce(mine, "avg", group) + 0).tolist() == [3, 6]
    assert (funcol.all_gather_tensor(mine, 0, group) + 0).tolist() == [2, 4, 4, 8]
    assert (funcol.reduce_scatter_tensor(mine, "max", 0, group) + 0).tolist() == [4 + 4 * rank]
    matrix, ops = on_it([[rank + 1.0] * 2] * 2), torch.ops._c10d_functional
    ops.wait_tensor(ops.all_reduce_(matrix[:, 0] if rank else matrix[0], "sum", group.group_name))
    assert matrix.tolist() == [[[3, 3], [1, 1]], [[3, 2], [3, 2]]][rank]


def dtensor(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = init_device_mesh(DEVICE, (2,))
    partial = DTensor.from_local(on_it([2, 4], torch.int16) * (rank + 1), mesh, [Partial("avg")])
    assert partial.redistribute(mesh, [Shard(0)]).full_tensor().tolist() == [3, 6]


def compiled(rank):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(tensor):
        return funcol.all_reduce(tensor + 1, "avg", dist.group.WORLD) * 2

    for _ in range(2):
        assert step(on_it([4 * rank], torch.int16)).tolist() == [6]


def coalesced(rank):
    parts = [on_it([0], torch.int16) for _ in range(2)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for part in parts:
            dist.reduce_scatter_tensor(part, on_it([2, 4], torch.int16) * (rank + 1), AVG)
    manager.wait()
    assert [part.item() for part in parts] == [3 + 3 * rank] * 2


def ddp(rank):
    def scaled(state, bucket):
        work = dist.all_reduce(bucket.buffer(), premul(0.5), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    for hook in (None, scaled):
        torch.manual_seed(0)
        single, batch = nn.Linear(4, 3).to(DEVICE), torch.randn(2, 5, 4).to(DEVICE)
        model = copy.deepcopy(single)
        model.register_buffer("steps", on_it([7 + rank], torch.int16))
        wrapped = DistributedDataParallel(model)
        if hook:
            wrapped.register_comm_hook(None, hook)
        for _ in range(3):
            (single(batch).square().sum() / 2).backward()
            wrapped(batch[rank]).square().sum().backward()
        assert model.steps.item() == 7
        torch.testing.assert_close(model.weight.grad.cpu(), single.weight.grad.cpu())


PATHS = [waited_for_on_other_streams, direct_methods, functional, dtensor, compiled, coalesced, ddp]


def each_path(rank, on):
    start(rank, "xccl 2.10", on=on)
    failed = []
    for path in PATHS:
        try:
            path(rank)
        except (AssertionError, RuntimeError, TypeError, ValueError):
            if on:
                raise
            failed.append(path.__name__)
    return failed


def test_every_call_path_is_repaired():
    assert run(each_path, 2, True, deadline=200) == [[], []]


@pytest.mark.skipif(bool(on_device.REAL_DEVICE), reason="a real backend may not survive them")
def test_every_call_path_fails_without_distcompat():
    assert run(each_path, 2, False) == [[path.__name__ for path in PATHS]] * 2


def gradients(rank, shapes):
    start(rank, "xccl 2.10", device_set="after init")
    errors = {
        (shape, dtype, factor): error_of(layout, dtype, factor)
        for shape in shapes
        for layout in [layout_of("shard", shape, DEVICE)]
        # With another reduce_dtype, HSDP frees its last buffer early on stock torch too.
        for dtype in (TOLERANCE if len(shape) == 1 else [torch.float32])
        for factor in (None, 3.0)
    }
    return {key: error for key, error in errors.items() if not error < TOLERANCE[key[1]]}


@pytest.mark.parametrize(("size", "shapes"), [(2, [(2,), (2, 1)]), (4, [(2, 2)])], ids=str)
def test_fsdp2_matches_a_single_process(size, shapes):
    assert run(gradients, size, shapes, deadline=200) == [{}] * size
