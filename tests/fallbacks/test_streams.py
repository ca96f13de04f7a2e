"""The order of a group's calls and their fallbacks' steps, on the test accelerator."""

import os

import on_device
import pytest
import ranks
import torch
import torch.distributed as dist
from accelerator import build
from on_device import on_it, on_ranks, run, start
from ranks import launchers_store, premul
from vendors import Vendor, ucc, xccl_2_10

pytestmark = on_device.simulated

AVG = dist.ReduceOp.AVG


@on_ranks(1)
def test_the_checker_reports_a_race_and_an_early_free_and_nothing_else(rank):
    from accelerator import device

    start(rank, "rccl healthy", on=False)
    tensor, side, found = on_it([1.0]), torch.sim.Stream(), []
    work = dist.all_reduce(tensor, async_op=True)
    tensor.add_(1)
    found.append(device.problems())
    work.wait()
    side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        tensor.add_(1)
    found.append(device.problems())
    del tensor, work
    dist.all_reduce(on_it([1.0]), async_op=True).wait()  # The backend lets go of the earlier call.
    found.append(device.problems())
    outcome = [{problem.partition(":")[0] for problem in problems} for problems in found]
    assert outcome == [{"race"}, set(), {"early free"}]


def leaves_a_race(rank):
    start(rank, "rccl healthy", on=False)
    dist.all_reduce(tensor := on_it([1.0]), async_op=True)
    tensor.add_(1)


def test_a_race_fails_a_test():
    with pytest.raises(
        pytest.fail.Exception, match="race: a kernel's read on stream 0 with allred"
    ):
        run(leaves_a_race, 1)


def no_avg(call):
    if call.op == "AVG":
        raise ValueError("no AVG")
    return xccl_2_10(call)


@on_ranks(2)
def test_neither_the_host_nor_the_callers_stream_waits_for_an_async_fallback(rank):
    """Reading the result without a wait is a race, which shows that the stream was not held up."""
    from accelerator import device

    start(rank, "xccl 2.10")
    first, second = on_it([1.0]), on_it([1.0])
    waits = device.host_waits()
    works = [dist.all_reduce(first, AVG, async_op=True), dist.all_reduce(second, async_op=True)]
    first.clone()
    is_free = bool(device.problems())
    for work in works:
        work.wait()
    assert is_free
    assert device.host_waits() - waits == 0


@pytest.mark.parametrize(
    ("backend", "variable"),
    [
        ("ucc", ""),
        ("ccl", ""),
        ("unlisted", ""),
        ("nccl", "TORCH_NCCL_BLOCKING_WAIT"),
        ("xccl", "TORCH_XCCL_BLOCKING_WAIT"),
    ],
)
@on_ranks(2, deadline=40)
def test_a_call_with_no_step_after_returns_at_once_where_wait_blocks_the_host(
    rank, backend, variable
):
    if variable:
        os.environ[variable] = "1"
    start(rank, Vendor(backend, ucc), wait_blocks_host=True)
    store, tensor = launchers_store(), on_it([2.0, 2.0])
    dist.all_reduce(tensor, premul(0.5), async_op=True).wait()
    if rank == 1:
        store.wait(["returned"])
    works = [dist.all_reduce(tensor, op, async_op=True) for op in (premul(0.25), dist.ReduceOp.SUM)]
    store.set("returned", "")
    works[-1].wait()
    assert tensor.tolist() == [2, 2]


@on_ranks(2, deadline=40)
def test_calls_that_need_no_repair_block_the_host_no_more_than_on_stock(rank):
    start(rank, Vendor("ucc", no_avg), wait_blocks_host=True)
    store, ops = launchers_store(), torch.ops._c10d_functional
    repaired, native, whole = on_it([2.0]), on_it([1.0]), on_it([0.0] * 2)
    dist.all_reduce(repaired, AVG)
    dist.all_reduce(native)
    dist.all_gather_into_tensor(whole, native)
    if rank == 1:
        store.wait(["returned"])
    dist.all_reduce(repaired, AVG, async_op=True)
    dist.all_reduce(native, async_op=True)
    dist.all_reduce(native, async_op=True)
    last = dist.all_gather_into_tensor(whole, native, async_op=True)
    summed = ops.all_reduce(part := on_it([3.0]), "sum", dist.group.WORLD.group_name)
    gathering = dist.all_gather_into_tensor(on_it([0.0] * 2), part, async_op=True)
    again = ops.all_reduce(part, "sum", dist.group.WORLD.group_name)
    store.set("returned", "")
    last.wait()
    gathering.wait()
    outcome = [
        t.tolist() for t in (repaired, whole, ops.wait_tensor(summed), ops.wait_tensor(again))
    ]
    assert outcome == [[2], [8, 8], [6], [6]]


def without_a_compiler(rank):
    build.COMPILER = None
    return build.obstacle()


def test_without_a_compiler_these_tests_skip_with_the_reason():
    assert "C++ compiler" in ranks.run(without_a_compiler, 1)[0]
