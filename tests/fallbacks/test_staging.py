"""Tensors on a device that their group has no backend for."""

import copy
import pickle

import on_device
import oracle
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from on_device import DEVICE, on_ranks, run
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distcompat

pytestmark = on_device.simulated

BACKENDS = pytest.mark.parametrize("backend", ["xccl 2.10", "gloo"])


def start(rank, backend, on=True, **keywords):
    """Returns the device type that the backend lacks."""
    if backend != "gloo":
        on_device.start(rank, backend, on=on, **keywords)
        return "cpu"
    from accelerator import device  # noqa: F401

    on_device.set_device(rank)
    ranks.init(on=on)
    return DEVICE


def every_collective(rank, backend, keywords):
    other = start(rank, backend, **keywords)
    served = "cpu" if other == DEVICE else DEVICE
    cases = [case for case in oracle.random_cases(14, 60) if "coalesced" not in case.collective]
    cases += [
        oracle.Case(name, "AVG" if oracle.reduces(name) else None, mode=mode)
        for name in (*oracle.COALESCED, "send")
        for mode in ("sync", "wait")
    ]
    if backend != "gloo":  # NCCL has no such form.
        cases = [case for case in cases if case.collective != "all_gather_coalesced"]
    if keywords.get("wait_blocks_host"):  # Its data moves only in a wait, so no poll would end.
        cases = [case for case in cases if case.mode != "poll"]
    # The members differ in where their tensors are.
    found = oracle.failures(cases, device=served if rank == 1 else other)
    return found, set(distcompat.report().fallback_counts)


@pytest.mark.parametrize(
    ("backend", "keywords"),
    [
        ("gloo", {}),
        ("xccl 2.10", {"device_set": "after init"}),
        ("unlisted", {"wait_blocks_host": True}),
    ],
)
def test_every_collective_with_the_other_fallbacks(backend, keywords):
    found = run(every_collective, 3, backend, keywords)
    assert not oracle.listing(failures for failures, _ in found)
    name = "via_cpu" if backend == "gloo" else "via_accelerator"
    assert [name in used for _, used in found] == [True, False, True]
    assert "premul_sum" in found[0][1] and "contiguous" in found[1][1]


def refused(rank, backend, on):
    other = start(rank, backend, on=on)
    with pytest.raises(RuntimeError, match="No backend type associated with device type"):
        dist.all_reduce(torch.ones(2, device=other))


@BACKENDS
def test_it_is_refused_without_distcompat_and_when_skipped(backend):
    run(refused, 1, backend, False)
    run(refused, 1, backend, True, env={"DISTCOMPAT_SKIP": "via_cpu,via_accelerator"})


@BACKENDS
@on_ranks(2)
def test_functional_and_async_calls(rank, backend):
    other, world = start(rank, backend), dist.group.WORLD
    own = torch.full((2, 2), rank + 1.0, device=other)
    results = [
        funcol.all_reduce(own, "avg", world),
        funcol.all_gather_tensor(own.t(), 0, world),
        funcol.reduce_scatter_tensor(own, "sum", 0, world),
        funcol.broadcast(own, 1, world),
        funcol.all_to_all_single(own, None, None, world),
        *funcol.all_reduce_coalesced([own, 2 * own], "max", world),
    ]
    assert {result.device.type for result in results} == {other}
    found = [result.cpu()[:, 0].tolist() for result in results]
    assert found == [[1.5, 1.5], [1, 1, 2, 2], [3], [2, 2], [1, 2], [2, 2], [4, 4]]

    store = dist.distributed_c10d._get_default_store()
    chained = own.clone()
    if rank == 1 and backend == "gloo":  # The simulated vendor moves its data inside the call.
        store.wait(["started"])
    first = dist.all_reduce(chained, async_op=True)
    store.set("started", "")
    dist.all_reduce(chained, async_op=True).wait()
    assert first.is_completed()
    dist.all_reduce(chained, async_op=True)
    dist.all_reduce(chained)  # It must read the result of the call before it.
    halved = dist.all_reduce(own, async_op=True).get_future().then(lambda f: f.value()[0].div_(2))
    with torch.inference_mode():
        inferred = torch.ones(1, device=other)
        dist.all_reduce(inferred)
    dist.barrier(device_ids=[rank])
    assert chained[0, 0].item() == 24
    assert halved.wait()[0, 0].item() == 1.5
    assert inferred.item() == 2


@on_ranks(2, deadline=40)
def test_neither_an_async_call_nor_a_send_after_it_waits_for_the_peer(rank):
    start(rank, "gloo")
    first, second = (flat := torch.full((4,), rank + 1.0, device=DEVICE)).chunk(2)
    if rank == 1:
        dist.recv(second, 0)
    dist.all_reduce(first, async_op=True)
    if rank == 0:
        dist.send(second, 1)
    dist.barrier()
    assert flat.tolist() == [3, 3, 1, 1]


@on_ranks(2)
def test_a_recv_through_a_copy_leaves_the_rest_of_its_buffer(rank):
    start(rank, "gloo")
    buffers = [torch.full((4,), -7.0, device=DEVICE), torch.full((4, 2), -7.0)[:, 0]]
    for buffer in buffers:
        if rank == 0:
            dist.send(torch.ones(2), 1)
        else:
            dist.recv(buffer, 0)
    dist.barrier()
    if rank == 1:
        assert [buffer.tolist() for buffer in buffers] == [[1, 1, -7, -7]] * 2


@BACKENDS
@on_ranks(2)
def test_a_premul_factor_is_staged_too(rank, backend):
    other = start(rank, backend)
    tensor, factor = torch.full((2,), rank + 1.0, device=other), torch.tensor([0.25], device=other)
    dist.all_reduce(factor, async_op=True)
    dist.all_reduce(tensor, ranks.premul(factor), async_op=True).wait()
    assert tensor.tolist() == [1.5, 1.5]


@pytest.mark.parametrize("is_started", [False, True])
@on_ranks(2)
def test_a_device_is_never_guessed(rank, is_started):
    from accelerator import device

    on_device.VENDORS["rccl healthy"].register_on_the_accelerator()
    ranks.init("nccl")
    device.state.is_initialized = is_started  # Then every rank is on device 0.
    if rank or not is_started:
        with pytest.raises(distcompat.UnsupportedError, match=r"torch\.sim\.set_device"):
            dist.all_reduce(torch.ones(1))
    on_device.set_device(rank)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor.item() == 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.unused = nn.Linear(1, 1)
        self.register_buffer("offset", torch.ones(2))

    def forward(self, inputs):
        return self.layers(inputs) + self.offset


def train(model, device, sources, steps, clip=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        inputs = torch.tensor([[source + 1.0, step / 10, -1.0] for source in sources])
        model(inputs.to(device)).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=False)
        optimizer.step()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.zero_()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([parameter.detach().cpu().flatten() for parameter in whole]).tolist()


def with_ddp(rank, backend, has_streams):
    other = start(rank, backend)
    if not has_streams:  # As MPS, which only one thread may use.
        del torch.sim.stream
    found = []
    for keywords in ({"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        plain = Model()
        plain.unused.requires_grad_("find_unused_parameters" in keywords)
        with torch.no_grad():
            plain.layers[0].weight += rank  # DDP starts all ranks from the first one's.
        model = DistributedDataParallel(plain.to(other), bucket_cap_mb=1e-5, **keywords)
        found.append(train(model, other, [rank], 20))
    if other == "cpu":  # The test accelerator's storages cannot be copied.
        for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert copied.process_group is dist.group.WORLD
    assert model.process_group is dist.group.WORLD
    return found


@pytest.mark.parametrize(
    ("backend", "has_streams"), [("gloo", True), ("gloo", False), ("rccl healthy", True)]
)
def test_ddp_trains_for_many_steps(backend, has_streams):
    wanted = pytest.approx(train(Model(), "cpu", [0, 1], 20), abs=1e-5)
    assert run(with_ddp, 2, backend, has_streams) == [[wanted, wanted]] * 2


def with_fsdp2(rank, backend):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    offloads = start(rank, backend) == "cpu"
    keywords = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offloads else {}
    model, mesh = Model().to(DEVICE), init_device_mesh(DEVICE, (2,))
    for module in (model.layers[0], model):
        fully_shard(module, mesh=mesh, **keywords)
    found = train(model, DEVICE, [rank], 3, clip=True)
    return found, set(distcompat.report().fallback_counts) & {"via_cpu", "via_accelerator"}


@BACKENDS
def test_fsdp2_on_a_host_backend_and_clipping_with_cpu_offload(backend):
    wanted = pytest.approx(train(Model(), "cpu", [0, 1], 3, clip=True), abs=1e-5)
    used = {"via_cpu" if backend == "gloo" else "via_accelerator"}
    assert run(with_fsdp2, 2, backend) == [(wanted, used)] * 2
