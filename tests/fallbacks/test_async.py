"""A repaired async call is async, and its Work behaves."""

import os
import random
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from ranks import init, launchers_store, needs_torch, on_ranks, on_shared_ranks, premul, run_script


def start(kind, rank):
    """An async repaired call on two ranks, the tensor that it writes, and the right answer."""
    if kind == "all_reduce":
        tensor = torch.tensor([2 + 4 * rank, 8])
        return dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True), tensor, [4, 8]
    if kind == "reduce_scatter":
        tensor, whole = torch.zeros(2, dtype=torch.int64), torch.arange(4) + 2 * rank
        work = dist.reduce_scatter_tensor(tensor, whole, dist.ReduceOp.AVG, async_op=True)
        return work, tensor, [2 * rank + 1, 2 * rank + 2]
    tensor = torch.full((2, 2), 7 * rank)[:, 0]
    if kind == "broadcast":
        return dist.broadcast(tensor, 1, async_op=True), tensor, [7, 7]
    return dist.isend(tensor, 0) if rank else dist.irecv(tensor), tensor, [7, 7]


@on_ranks(2)
def test_a_fallback_returns_at_once_and_finishes_exactly_once(rank):
    init()
    store = launchers_store()
    for kind in ("all_reduce", "reduce_scatter", "broadcast", "recv"):
        for way in ("wait", "timeout", "is_completed", "get_future", "all"):
            if rank == 1:
                store.wait([f"{kind} {way}"])
            work, tensor, right = start(kind, rank)
            if rank == 0:
                # It has returned although the peer has not made the call.
                if way == "all":
                    assert not work.is_completed()
                    assert not work.get_future().done()
                    for timeout in (timedelta(milliseconds=20), 0.02):
                        with pytest.raises(RuntimeError, match="timed out"):
                            work.wait(timeout)
                store.set(f"{kind} {way}", "")
            if way in ("get_future", "all"):
                assert work.get_future().then(lambda f: f.value()[0].tolist()).wait() == right
            elif way == "is_completed":
                while not work.is_completed():
                    time.sleep(0.001)
            else:
                assert work.wait(*[timedelta(seconds=30)] * (way == "timeout"))
            assert tensor.tolist() == right
            assert kind != "recv" or rank == 1 or work._source_rank() == 1
            # Nothing runs a second time.
            tensor.fill_(50)
            assert work.wait()
            assert work.is_completed()
            assert work.get_future().wait()[0] is tensor
            assert tensor.tolist() == [50, 50]


@needs_torch(2, 8)
@on_shared_ranks(2, deadline=30)
def test_a_sync_method_call_blocks_only_in_its_wait_as_gloos_does(rank):
    options, flags, note = dist.AllreduceOptions(), torch.tensor([rank == 0]), torch.zeros(1)
    options.asyncOp = False
    if rank == 1:
        dist.recv(note, 0)
    work = dist.group.WORLD.allreduce([flags], options)
    if rank == 0:
        dist.send(note, 1)
    work.wait()
    assert flags.item()


@on_shared_ranks(2)
def test_gloos_barrier_finishes_a_fallback_as_it_does_a_native_call(rank):
    for kind in ("all_reduce", "broadcast") * 20:
        _, tensor, right = start(kind, rank)
        del _
        dist.barrier()
        assert tensor.tolist() == right


@needs_torch(2, 8)
@on_ranks(2)
def test_a_boxed_work_and_wait_tensor_finish_a_fallback(rank):
    init()
    work, tensor, right = start("reduce_scatter", rank)
    box = work.boxed()
    del work
    dist.Work.unbox(box).wait()
    assert tensor.tolist() == right
    with funcol.allow_inflight_collective_as_graph_input_ctx():
        _, tensor, right = start("reduce_scatter", rank)
        assert funcol.wait_tensor(tensor).tolist() == right
        start("reduce_scatter", rank)[0].wait()
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


@pytest.mark.stack_independent
@on_ranks(2)
def test_a_recvs_own_timeout_replaces_the_groups(rank):
    init()
    group = dist.new_group(timeout=timedelta(seconds=2))
    column = torch.full((2, 2), rank)[:, 0]
    if rank:
        time.sleep(2.5)
        dist.send(column, 0, group)
    else:
        dist.irecv(column, 1, group).wait(timedelta(seconds=60))
    assert column.tolist() == [1, 1]


@pytest.mark.parametrize("forced", ["", "gather_fold"])
@on_ranks(3)
def test_ranks_may_wait_in_different_orders(rank, forced):
    os.environ["DISTCOMPAT_FORCE"] = forced
    init()
    flights = []
    for index in range(40):
        dtype, op = [
            (torch.int16, dist.ReduceOp.SUM),
            (torch.float32, dist.ReduceOp.SUM),
            (torch.float32, premul(1.0)),
            (torch.int32, dist.ReduceOp.BOR),
        ][index % 4]
        tensor = torch.full((3,), index << rank if index % 4 < 3 else index * 7, dtype=dtype)
        flights.append((dist.all_reduce(tensor, op, async_op=True), tensor, index * 7))
    random.Random(rank).shuffle(flights)
    for work, tensor, right in flights:
        assert work.wait()
        assert tensor.tolist() == [right] * 3


@on_ranks(2, lost=[1])
def test_an_error_reaches_every_way_of_asking_and_no_step_runs(rank):
    init()
    dist.barrier()
    if rank == 1:
        launchers_store().wait(["started"])
        os._exit(1)
    work, tensor, _ = start("all_reduce", rank)
    future = work.get_future()
    launchers_store().set("started", "")
    for ask in (work.wait, work.wait, future.wait, lambda: torch.futures.wait_all([future])):
        with pytest.raises(RuntimeError, match=r"(?i)connection|read error"):
            ask()
    assert work.is_completed() and not work.is_success()
    assert tensor.tolist() == [2, 8]


@on_shared_ranks(2)
def test_wait_returns_only_once_the_future_is_done_and_its_callbacks_have_run(rank):
    for kind in ("all_reduce", "reduce_scatter", "broadcast") * 30:
        work, tensor, right = start(kind, rank)
        future = work.get_future()
        future.then(lambda _, tensor=tensor: time.sleep(0.001) or tensor.mul_(2))
        work.wait()
        assert future.done() and tensor.tolist() == [2 * value for value in right]


@on_shared_ranks(2, deadline=30)
def test_a_callback_may_make_a_call_and_wait_for_it_as_powersgd_does(rank):

    def again(_):
        work, tensor, _ = start("reduce_scatter", rank)
        assert first.wait()
        return work.get_future().wait()[0].tolist() == tensor.tolist()

    first, _, _ = start("reduce_scatter", rank)
    assert first.get_future().then(again).wait()


@on_ranks(2)
def test_pending_futures_do_not_take_a_thread_each(rank):
    init()
    store, before = launchers_store(), threading.active_count()
    if rank == 1:
        store.wait(["counted"])
    started = [start(kind, rank) for kind in ("all_reduce", "reduce_scatter") * 25]
    futures = [work.get_future() for work, _, _ in started]
    threads = threading.active_count() - before
    store.set("counted", "")
    torch.futures.wait_all(futures)
    assert threads <= 1
    for _, tensor, right in started:
        assert tensor.tolist() == right


LEAVES_AT_ONCE = """
import distcompat.auto, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(1.5 * dist.get_rank())
dist.all_reduce(torch.ones(2, 3).t(), async_op=True)
whole = torch.ones(2, dtype=torch.int16)
dist.reduce_scatter_tensor(whole[:1].clone(), whole, async_op=True).get_future()
"""


@pytest.mark.slow
def test_a_process_may_exit_with_repaired_calls_in_flight():
    for code, output in run_script(["-c", LEAVES_AT_ONCE], 2):
        assert code == 0, output


# gloo's threads lag behind the main one, which gives up the GIL only where it must.
LEAVES_AFTER_A_CHECK = """
import atexit, os, sys
atexit.register(sum, range(10**7))
import distcompat, torch, torch.distributed as dist
distcompat.install(verify=1)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
dist.init_process_group("gloo")
for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
sys.setswitchinterval(60)
dist.all_reduce(torch.ones(2, dtype=torch.int16))
distcompat.check()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it sets the threads' scheduling")
def test_a_process_may_exit_while_the_backend_frees_our_tensors():
    ((code, output),) = run_script(["-c", LEAVES_AFTER_A_CHECK], 1)
    assert code == 0, output
