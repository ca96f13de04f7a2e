"""Futures' callbacks and the script's other threads, on a backend with one worker thread."""

import gc
import threading
import weakref

import one_worker
import pytest
import ranks
import standins
import torch
import torch.distributed as dist
from one_worker import hold_up
from ranks import premul
from vendors import ccl_on_cpu

import distcompat
from distcompat.c10d.spelling import Work

pytestmark = pytest.mark.stacks("all")

SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG

on_both = pytest.mark.parametrize("name", ["mpi", "unlisted"])


def start(name):
    tasks = one_worker.start(name)
    for op in (SUM, AVG, premul(1.0)):
        dist.all_reduce(torch.ones(1), op)
    return tasks


def repaired_call_in_a_callback(rank, name, is_the_latest):
    go_on, tensor = hold_up(start(name)), torch.full((1,), 2.0)
    first = dist.all_reduce(tensor, async_op=True).get_future()
    chained = first.then(lambda _: [dist.all_reduce(tensor, premul(0.5), async_op=True)])
    if not is_the_latest:
        dist.all_reduce(torch.ones(1), async_op=True)
    go_on.set()
    try:
        chained.wait()[0].wait()
    except RuntimeError as error:
        return distcompat.UnsupportedError.__name__ in str(error) and "callback" in str(error)
    return tensor.item()


@on_both
def test_a_callback_may_make_a_repaired_call_on_the_same_tensor(name):
    assert ranks.run(repaired_call_in_a_callback, 2, name, True, deadline=40) == [4, 4]


@on_both
def test_a_callback_that_would_wait_for_its_own_thread_gets_an_error(name):
    for found in ranks.run(repaired_call_in_a_callback, 2, name, False, deadline=40):
        assert found is True


@on_both
@ranks.on_ranks(2, deadline=40)
def test_a_call_on_another_tensor_does_not_wait_for_a_callback(rank, name):
    go_on, lock, has_begun = hold_up(start(name)), threading.Lock(), threading.Event()

    def callback(future):
        has_begun.set()
        with lock:
            return future.value()[0].item()

    with lock:
        mean = dist.all_reduce(torch.ones(1), AVG, async_op=True).get_future().then(callback)
        go_on.set()
        has_begun.wait()
        others = [dist.all_reduce(torch.ones(1), op, async_op=True) for op in (SUM, AVG)]
    for work in others:
        work.wait()
    assert mean.wait() == 1


@on_both
@ranks.on_ranks(2, deadline=40)
def test_a_factor_may_be_the_result_of_an_earlier_call(rank, name):
    start(name)
    tensor, factor = torch.ones(1), torch.tensor([1.5])
    dist.all_reduce(factor, async_op=True)
    dist.all_reduce(tensor, premul(factor), async_op=True).wait()
    assert tensor.item() == 6


@ranks.needs_torch(2, 8)  # Before that, C++ needs the last few to be kept.
@ranks.on_ranks(2, deadline=40)
def test_a_fallback_that_was_waited_for_is_not_kept(rank):
    start("unlisted")
    work = dist.all_reduce(tensor := torch.ones(1), AVG, async_op=True)
    work.wait()
    kept = weakref.ref(work)
    del work, tensor
    gc.collect()
    assert kept() is None


@ranks.on_ranks(2)
def test_a_call_that_was_waited_for_is_not_waited_for_again(rank):
    """As gloo's reduce-scatter, this Work never completes, and copies its result in every wait."""

    class Copying(Work):
        def __init__(self, tensor):
            super().__init__()
            self.tensor, self.made = tensor, tensor.clone()

        def wait(self, *timeout):
            self.tensor.copy_(self.made)
            return True

    def behave(call):
        work = ccl_on_cpu(call)
        work.wait()
        return Copying(call.tensors[0]) if call.method == "allreduce" else work

    standins.register("copying", behave)
    ranks.init("copying")
    dist.all_reduce(torch.ones(1), AVG)
    found = []
    for op in (dist.ReduceOp.SUM, premul(1.0)):
        dist.all_reduce(tensor := torch.ones(1), op, async_op=True).wait()
        dist.all_reduce(tensor.add_(100), AVG)
        found.append(tensor.item())
    assert found == [102, 102]
