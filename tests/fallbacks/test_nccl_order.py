"""Repaired calls beside what the fuzzer cannot make, on torch's real ProcessGroupNCCL."""

import os
from concurrent.futures import ThreadPoolExecutor

import fakecuda
import on_nccl
import pytest
import torch
import torch.distributed as dist
from on_nccl import on_ranks, run, start
from ranks import TORCH, needs_torch

import distcompat

pytestmark = on_nccl.marks

BOR = dist.ReduceOp.BOR
LAGGING = {"FAKENCCL_LAG_MS": "30"}


def bits(rank):
    return torch.full((4,), 1 << rank, dtype=torch.int32, device="cuda")


@on_ranks(2)
def test_a_batchs_work_is_not_polled(rank):
    """That crashes torch 2.1."""
    start(rank)
    tensor = bits(rank)
    with dist._coalescing_manager(device=tensor.device, async_ops=True) as batch:
        dist.all_reduce(tensor)
    batch.wait()
    dist.all_reduce(tensor.add_(4 * rank), BOR)
    assert tensor.tolist() == [7] * 4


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


@needs_torch(2, 6)
@pytest.mark.parametrize(
    "way",
    ["from another thread", "after a wait on another stream", "before a wait on another stream"],
)
@on_ranks(2, env={**LAGGING, "DISTCOMPAT_FORCE": "avg"})
def test_a_fallback_follows_a_functional_call(rank, way):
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
    assert ops.wait_tensor(whole).tolist() == [1] * 4
    assert distcompat.report().fallback_counts["avg"] == 2


@on_ranks(2, env=LAGGING)
def test_ddp_follows_a_fallback_on_another_stream(rank):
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
    assert tensor.tolist() == [[1, 1], [1, 1]]


@needs_torch(2, 6)
@on_ranks(2)
def test_a_chain_may_be_captured_in_graphs(rank):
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
    assert tensor.tolist() == [24] * 4


@pytest.mark.skipif(TORCH >= (2, 16), reason="there, sends take their turn")
@on_ranks(2, deadline=60)
def test_a_fallback_does_not_wait_for_a_recv_that_nccl_runs_beside_it(rank):
    """Its peer sends only after the all-reduce, which is sound where sends run beside those."""
    start(rank, device_set="device_id" if (2, 6) <= TORCH < (2, 9) else "before init")
    note, tensor = torch.ones(1, device="cuda"), bits(rank)
    (dist.recv if rank == 0 else dist.send)(note, 1 - rank)
    work = dist.irecv(note, 1) if rank == 0 else None
    dist.all_reduce(tensor, BOR)
    (work or dist.isend(note, 0)).wait()
    assert tensor.tolist() == [3] * 4


@needs_torch(2, 9)
@on_ranks(2, env=LAGGING)
def test_a_fallback_follows_a_recv_that_takes_its_turn(rank):
    start(rank, device_set="device_id" if TORCH < (2, 16) else "before init")
    dist.all_reduce(tensor := bits(rank), BOR)
    work = dist.irecv(tensor, 1) if rank == 0 else dist.isend(tensor * 4, 0)
    dist.all_reduce(tensor, BOR)
    work.wait()
    assert tensor.tolist() == [15] * 4


@pytest.mark.parametrize("op", ["AVG", "PREMUL_SUM"])
@on_ranks(2, env=LAGGING)
def test_a_repaired_avg_or_premul_sum_keeps_its_overlap(rank, op):
    """Reading the result with no wait is a race, which shows that the stream was not held up."""
    os.environ["DISTCOMPAT_FORCE"] = fallback = op.lower()
    start(rank)
    op = dist._make_nccl_premul_sum(0.5) if op == "PREMUL_SUM" else dist.ReduceOp.AVG
    dist.all_reduce(tensor := torch.ones(4, device="cuda"), op)
    syncs = fakecuda.host_syncs(fakecuda.counts())
    work = dist.all_reduce(tensor, op, async_op=True)
    tensor.clone()
    syncs = fakecuda.host_syncs(fakecuda.counts()) - syncs
    work.wait()
    assert tensor.tolist() == [1] * 4
    assert syncs == 0
    assert len(fakecuda.problems()) == 1
    assert distcompat.report().fallback_counts == {fallback: 2}
