"""Repaired calls beside what the fuzzer cannot make, on torch's real ProcessGroupNCCL."""

import os
from concurrent.futures import ThreadPoolExecutor

import fakecuda
import on_nccl
import pytest
import torch
import torch.distributed as dist
from on_nccl import run, start
from ranks import TORCH, needs_torch

import distcompat

pytestmark = on_nccl.marks

BOR = dist.ReduceOp.BOR
LAGGING = {"FAKENCCL_LAG_MS": "30"}


def bits(rank):
    return torch.full((4,), 1 << rank, dtype=torch.int32, device="cuda")


def after_a_batch(rank):
    start(rank)
    tensor = bits(rank)
    with dist._coalescing_manager(device=tensor.device, async_ops=True) as batch:
        dist.all_reduce(tensor)
    batch.wait()
    dist.all_reduce(tensor.add_(4 * rank), BOR)
    return tensor.tolist()


def test_a_batchs_work_is_not_polled():
    """That crashes torch 2.1."""
    assert run(after_a_batch, 2) == [[7] * 4] * 2


def answers(rank, on, op):
    os.environ["TORCH_NCCL_ENABLE_TIMING" if TORCH >= (2, 2) else "NCCL_ENABLE_TIMING"] = "1"
    start(rank, on=on)
    work, found = dist.all_reduce(bits(rank), op, async_op=True), {}
    work.wait()
    torch.cuda.synchronize()
    for name in sorted(set(dir(work)) & set(dir(dist.distributed_c10d.Work)) - {"unbox"}):
        try:
            answer = None if name.startswith("__") else getattr(work, name)()
        except (RuntimeError, TypeError):
            continue
        if name.startswith("get_future"):
            answer = answer.wait()
        found[name] = answer if isinstance(answer, bool) else type(answer).__name__
    return found


@pytest.mark.parametrize(("op", "verify"), [("BOR", "0"), ("SUM", "1")])
def test_a_work_of_ours_answers_all_that_nccls_does(op, verify):
    stock, _ = run(answers, 2, False, dist.ReduceOp.SUM)
    ours, _ = run(answers, 2, True, getattr(dist.ReduceOp, op), env={"DISTCOMPAT_VERIFY": verify})
    assert "get_future" in stock and {name: ours.get(name) for name in stock} == stock


def after_a_functional_call(rank, way):
    """The fallback scales the tensor in place, which the all-gather must have read by then."""
    start(rank)
    ops, tensor = torch.ops._c10d_functional, torch.ones(2, device="cuda")
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    whole = ops.all_gather_into_tensor(tensor, 2, dist.group.WORLD.group_name)

    def repaired():
        torch.cuda.set_device(rank)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)

    if way == "from another thread":
        ThreadPoolExecutor(1).submit(repaired).result()
    elif way == "after a wait on another stream":
        with torch.cuda.stream(torch.cuda.Stream()):
            ops.wait_tensor(whole)
        repaired()
    else:
        repaired()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert ops.wait_tensor(whole).tolist() == [1] * 4
    torch.cuda.synchronize()
    return ops.wait_tensor(whole).tolist(), distcompat.report().fallback_counts["avg"]


@needs_torch(2, 6)
@pytest.mark.parametrize(
    "way",
    ["from another thread", "after a wait on another stream", "before a wait on another stream"],
)
def test_a_fallback_follows_a_functional_call(way):
    env = {**LAGGING, "DISTCOMPAT_FORCE": "avg"}
    assert run(after_a_functional_call, 2, way, env=env) == [([1] * 4, 2)] * 2


def before_a_ddp_step(rank):
    """DDP's all-reduce follows the call on stock torch, so its result is there after the step."""
    start(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    ones, side = torch.ones(1, 2, device="cuda"), torch.cuda.Stream()
    for _ in range(3):
        model(ones).sum().backward()
    with torch.cuda.stream(side):
        tensor = torch.full((2, 2), rank, device="cuda").t()
        dist.all_reduce(tensor, async_op=True)
    model(ones).sum().backward()
    return tensor.tolist()


def test_ddp_follows_a_fallback_on_another_stream():
    assert run(before_a_ddp_step, 2, env=LAGGING) == [[[1, 1], [1, 1]]] * 2


def captured(rank):
    start(rank)
    tensor, graphs = bits(rank), [torch.cuda.CUDAGraph() for _ in range(2)]
    dist.all_reduce(bits(rank), BOR)
    dist.all_reduce(bits(rank), async_op=True).wait()
    for graph in graphs:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(tensor, async_op=True)
            dist.all_reduce(tensor, BOR, async_op=True)
            dist.all_reduce(tensor, async_op=True).wait()
    for graph in graphs:
        graph.replay()
    dist.all_reduce(tensor, BOR)
    return tensor.tolist()


@needs_torch(2, 6)
def test_a_chain_may_be_captured_in_graphs():
    assert run(captured, 2) == [[24] * 4] * 2


def with_a_recv_in_flight(rank, device_set):
    """Its peer sends only after the all-reduce, which is sound where sends run beside those."""
    start(rank, device_set=device_set)
    note, tensor = torch.ones(1, device="cuda"), bits(rank)
    (dist.recv if rank == 0 else dist.send)(note, 1 - rank)
    work = dist.irecv(note, 1) if rank == 0 else None
    dist.all_reduce(tensor, BOR)
    (work or dist.isend(note, 0)).wait()
    return tensor.tolist()


@pytest.mark.skipif(TORCH >= (2, 16), reason="there, sends take their turn")
def test_a_fallback_does_not_wait_for_a_recv_that_nccl_runs_beside_it():
    device_set = "device_id" if (2, 6) <= TORCH < (2, 9) else "before init"
    assert run(with_a_recv_in_flight, 2, device_set, deadline=60) == [[3] * 4] * 2


def after_a_recv(rank, device_set):
    start(rank, device_set=device_set)
    dist.all_reduce(tensor := bits(rank), BOR)
    work = dist.irecv(tensor, 1) if rank == 0 else dist.isend(tensor * 4, 0)
    dist.all_reduce(tensor, BOR)
    work.wait()
    return tensor.tolist()


@needs_torch(2, 9)
def test_a_fallback_follows_a_recv_that_takes_its_turn():
    device_set = "device_id" if TORCH < (2, 16) else "before init"
    assert run(after_a_recv, 2, device_set, env=LAGGING) == [[15] * 4] * 2


def overlapping(rank, op):
    """Reading the result with no wait is a race, which shows that the stream was not held up."""
    start(rank)
    op = dist._make_nccl_premul_sum(0.5) if op == "PREMUL_SUM" else dist.ReduceOp.AVG
    dist.all_reduce(tensor := torch.ones(4, device="cuda"), op)
    syncs = fakecuda.host_syncs(fakecuda.counts())
    work = dist.all_reduce(tensor, op, async_op=True)
    tensor.clone()
    syncs = fakecuda.host_syncs(fakecuda.counts()) - syncs
    work.wait()
    return tensor.tolist(), syncs, len(fakecuda.problems()), distcompat.report().fallback_counts


@pytest.mark.parametrize("op", ["AVG", "PREMUL_SUM"])
def test_a_repaired_avg_or_premul_sum_keeps_its_overlap(op):
    env = {**LAGGING, "DISTCOMPAT_FORCE": op.lower()}
    assert run(overlapping, 2, op, env=env) == [([1] * 4, 0, 1, {op.lower(): 2})] * 2
