"""The mock of CUDA and NCCL itself, under stock torch: the tests that stand on it rely on these."""

import os
import re
import time
from datetime import timedelta

import fakecuda
import on_nccl
import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

pytestmark = on_nccl.marks

DEADLINE = 60
# A wait then raises when a call fails or times out. torch 2.1 knows only the second name.
BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT" if ranks.TORCH > (2, 1) else "NCCL_BLOCKING_WAIT": "1"}


def full(value, length=2, dtype=torch.float32):
    return torch.full((length,), value, dtype=dtype, device="cuda")


def reduced(tensor, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def reductions(rank):
    ops = {ReduceOp.SUM: 9, ReduceOp.PRODUCT: 24, ReduceOp.MAX: 4, ReduceOp.MIN: 2}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
        for op, expected in ops.items():
            assert reduced(full(rank + 2, dtype=dtype), op) == [expected] * 2, (dtype, op)
    assert reduced(full(rank + 2), ReduceOp.AVG) == pytest.approx([3, 3])
    assert reduced(full(rank + 2), ranks.premul(rank + 1.0)) == [20, 20]
    assert reduced(full(rank + 2), ranks.premul(full(0.5, 1))) == [4.5, 4.5]
    assert reduced(full(rank + 2, 300_000)) == [9] * 300_000  # More than a socket holds.

    dist.reduce(tensor := full(rank + 2), 1)
    assert tensor.tolist() == [9 if rank == 1 else rank + 2] * 2
    dist.reduce_scatter_tensor(tensor, torch.arange(6.0, device="cuda"))
    assert tensor.tolist() == [6 * rank, 6 * rank + 3]


def integer_avg_wraps(rank):
    assert reduced(full(100, dtype=torch.int8), ReduceOp.AVG) == [300 % 256 // 3] * 2
    assert reduced(full(100, dtype=torch.int32), ReduceOp.AVG) == [100] * 2


def moves(rank):
    dist.broadcast(tensor := full(rank), 1)
    assert tensor.tolist() == [1, 1]
    dist.all_gather_into_tensor(tensor := full(-1, 6), full(rank))
    assert tensor.tolist() == [0, 0, 1, 1, 2, 2]
    dist.all_to_all_single(tensor := full(-1, 3), torch.arange(3.0, device="cuda") + 10 * rank)
    assert tensor.tolist() == [rank, 10 + rank, 20 + rank]
    dist.scatter(tensor := full(-1), [full(peer) for peer in range(3)] if rank == 0 else None)
    assert tensor.tolist() == [rank, rank]
    parts = [full(-1) for _ in range(3)]
    dist.gather(full(rank), parts if rank == 2 else None, 2)
    assert torch.cat(parts).tolist() == ([0, 0, 1, 1, 2, 2] if rank == 2 else [-1] * 6)
    send = dist.P2POp(dist.isend, full(rank), (rank + 1) % 3)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, tensor, (rank - 1) % 3)]):
        work.wait()
    assert tensor.tolist() == [(rank - 1) % 3] * 2


def read_a_result(rank, waits):
    """The peers come only after rank 0's read, so no poll of its watchdog can hide the race."""
    gate = dist.new_group(backend="gloo")
    tensor = full(1)
    if rank != 0:
        dist.barrier(gate)
    work = dist.all_reduce(tensor, async_op=True)
    if waits or rank != 0:
        work.wait()
    tensor.neg()
    if rank == 0:
        dist.barrier(gate)
    torch.cuda.synchronize()


def missing_wait(rank):
    read_a_result(rank, waits=True)
    assert fakecuda.problems() == []
    read_a_result(rank, waits=False)
    problems = fakecuda.problems()
    assert len(problems) == (rank == 0)
    assert all(re.match("RACE: neg .* reads 8 bytes that AllReduce", line) for line in problems)


def free_what_another_stream_reads(records):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    side = torch.cuda.Stream()
    tensor = full(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.neg()
    if records:
        tensor.record_stream(side)
    del tensor
    full(2)


def early_free(rank):
    for _ in range(2):  # A race that has been taken is reported again.
        free_what_another_stream_reads(records=True)
        assert fakecuda.problems() == []
        free_what_another_stream_reads(records=False)
        (problem,) = fakecuda.problems()
        assert re.match("RACE: fill_ .* writes 8 bytes that neg", problem)


def with_fault(fault, tensor, op=ReduceOp.SUM):
    os.environ["FAKENCCL_FAULT"] = fault
    try:
        return reduced(tensor, op)
    finally:
        del os.environ["FAKENCCL_FAULT"]


def faults_in_values(rank):
    assert with_fault("wrong", full(1, dtype=torch.int32)) == [3, 3 + 2**29]
    assert with_fault("zeros", full(1)) == [0, 0]
    assert with_fault("sum", full(1), ReduceOp.MAX) == [3, 3]
    assert with_fault("slow", full(1)) == [3, 3]
    assert with_fault("zero", full(1)) == [3, 3]
    assert fakecuda.problems() == ["MOCK: FAKENCCL_FAULT has no fault zero"]


def filters_of_faults(rank):
    for hits, misses in [
        ("call=AllReduce", "call=Reduce"),
        ("op=sum", "op=max"),
        ("type=float32", "type=float16"),
        ("above=7", "above=8"),
        ("op=sum above=7", "op=sum above=8"),
    ]:
        assert with_fault(f"zeros {hits}", full(1)) == [0, 0], hits
        assert with_fault(f"zeros {misses}", full(1)) == [3, 3], misses
    assert with_fault("zeros rank=1", full(1)) == [0 if rank == 1 else 3] * 2
    assert [with_fault("zeros after=2", full(1))[0] for _ in range(4)] == [3, 3, 0, 0]


def counting(rank):
    def syncs_and_calls(function):
        before = fakecuda.counts()
        function()
        step = fakecuda.counts() - before
        return fakecuda.host_syncs(step), fakecuda.nccl_calls(step)

    tensor = full(1, 1)
    assert syncs_and_calls(lambda: dist.all_reduce(tensor.neg())) == (0, 1)
    assert syncs_and_calls(torch.cuda.synchronize) == (1, 0)
    assert syncs_and_calls(torch.cuda.current_stream().synchronize) == (1, 0)
    assert syncs_and_calls(torch.cuda.current_stream().record_event().synchronize) == (1, 0)
    for read in (tensor.item, tensor.cpu, tensor.nonzero):
        assert syncs_and_calls(read)[0] > 0, read
    assert fakecuda.contexts() == [rank]


def one_rank_tail(rank):
    alone = [dist.new_group([member]) for member in range(3)][rank]
    has_fault = (2, 19) <= torch.cuda.nccl.version() < (2, 29, 7)
    for count, tail in [(8193, 0), (12289, 1), (4097, 1), (4096, 0)]:
        left = tail if has_fault else 0
        dist.reduce_scatter_tensor(output := full(-1, count), full(4, count), ReduceOp.AVG, alone)
        assert output.tolist() == [4] * (count - left) + [-1] * left, count
        dist.reduce_scatter_tensor(output := full(-1, count), full(4, count), ReduceOp.SUM, alone)
        assert output.tolist() == [4] * count, count
        dist.all_reduce(output, ReduceOp.AVG, alone)  # In place, the tail is right already.
        assert output.tolist() == [4] * count, count
        dist.all_reduce(output, ranks.premul(0.5), alone)
        assert output.tolist() == [2] * (count - left) + [4] * left, count


def graph_replay(rank):
    tensor = full(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # The watchdog may poll.
        tensor.add_(1)
    assert tensor.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert tensor.tolist() == [3, 3]


CHECKS = [
    *(reductions, integer_avg_wraps, moves, missing_wait, early_free, faults_in_values),
    *(filters_of_faults, counting, one_rank_tail, graph_replay),
]


@on_nccl.on_ranks(3, deadline=DEADLINE)
def test_values_races_faults_and_counts(rank):
    """They share three ranks, since starting those takes longer than the checks."""
    on_nccl.start(rank, on=False)
    for check in CHECKS:
        check(rank)
        assert fakecuda.problems() == [], check.__name__


def race(rank):
    torch.cuda.set_device(rank)
    free_what_another_stream_reads(records=False)


def stray_context(rank):
    full(1)  # Before the device is set.
    torch.cuda.set_device(rank)


def mismatch(rank):
    on_nccl.start(rank, on=False)
    dist.all_reduce(full(1, rank + 1))


def stall(rank):
    os.environ.update(BLOCKING_WAIT, FAKENCCL_FAULT="stall rank=1")
    on_nccl.start(rank, on=False)
    dist.all_reduce(full(1), async_op=True).wait(timedelta(seconds=1))


def error(rank):
    os.environ.update(BLOCKING_WAIT, FAKENCCL_FAULT="error")
    on_nccl.start(rank, on=False)
    tensor = full(1)
    if ranks.TORCH == (2, 1):  # There a refused call ends the process, so ask the first one.
        dist.all_reduce(tensor)
    while True:  # The error is asynchronous, so it is a later call that raises.
        dist.all_reduce(tensor, async_op=True)
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("function", "size", "message"),
    [
        (race, 1, "RACE: fill_"),
        (stray_context, 2, "rank 1 has a context on device 0"),
        (mismatch, 2, r"MISMATCH: AllReduce sum float32 x\d root 0 meets rank \d's AllReduce"),
        (stall, 2, "timing out|timed out"),
        (error, 1, "unhandled system error"),
    ],
    ids=["race", "stray context", "mismatch", "stall", "error"],
)
def test_a_run_fails(function, size, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        on_nccl.run(function, size, deadline=DEADLINE)


def starts(rank, device_set):
    on_nccl.start(rank, on=False, device_set=device_set)
    return reduced(full(1)), fakecuda.contexts()


@pytest.mark.parametrize(
    "device_set", ["after init", pytest.param("device_id", marks=ranks.needs_torch(2, 3))]
)
def test_other_ways_to_set_the_device(device_set):
    assert on_nccl.run(starts, 2, device_set, deadline=DEADLINE) == [([2, 2], [0]), ([2, 2], [1])]
