"""Keeping calls in order frees nothing early, keeps nothing alive, and waits for nothing else."""

import os
import weakref

import on_nccl
import pytest
import torch
import torch.distributed as dist
from on_nccl import on_ranks, run, start
from ranks import TORCH, needs_torch

import distcompat

pytestmark = on_nccl.marks

AVG = dist.ReduceOp.AVG
LAGGING = {"FAKENCCL_LAG_MS": "30"}


def ones(length=4, dtype=torch.float32):
    return torch.ones(length, dtype=dtype, device="cuda")


def repaired(**keywords):
    return dist.all_reduce(ones(dtype=torch.int32), AVG, **keywords)


@pytest.mark.parametrize("verify", ["0", "1"])
@pytest.mark.parametrize(
    "way", ["native", "repaired", pytest.param("functional", marks=needs_torch(2, 9))]
)
@on_ranks(2, env=LAGGING)
def test_an_input_may_be_dropped_before_the_wait(rank, way, verify):
    """The input is the default stream's, which takes its memory again at once if that is free."""
    os.environ["DISTCOMPAT_VERIFY"] = verify
    start(rank)
    repaired()
    dtype = torch.int32 if way == "repaired" else torch.float32
    whole, part, side = ones(2048, dtype), ones(1024, dtype), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(ones())
        if way == "functional":
            ops, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
            part = ops.reduce_scatter_tensor(whole, "avg", 2, name)
        else:
            work = dist.reduce_scatter_tensor(part, whole, AVG, async_op=True)
        repaired(async_op=True)
    del whole
    ones(2048, dtype).mul_(100)
    ops.wait_tensor(part) if way == "functional" else work.wait()
    assert part.unique().tolist() == [1]


@on_ranks(2)
def test_a_work_that_was_waited_for_is_not_kept(rank):
    start(rank)
    kept = []
    for _ in range(2):  # The second is known to be native.
        work = dist.all_reduce(ones(), async_op=True)
        work.wait()
        reference = weakref.ref(work)
        del work
        kept.append(reference() is not None)
    assert kept == [False, False]


def beside_a_prefetch(rank, repaired_first):
    start(rank)
    pipe, note, side = dist.new_group([0, 1]), ones(), torch.cuda.Stream()
    dist.all_reduce(note, group=pipe)
    (dist.send if rank else dist.recv)(note, 1 - rank, group=pipe)
    torch.cuda.synchronize()
    first, second = (repaired, lambda: dist.all_reduce(ones()))[:: 1 if repaired_first else -1]
    with torch.cuda.stream(side):
        first()
        if rank == 0:
            dist.recv(note, 1, group=pipe)
    second()
    if rank == 1:
        dist.send(ones().mul_(7), 0, group=pipe)
    torch.cuda.synchronize()
    return note[0].item()


@pytest.mark.parametrize("repaired_first", [True, False])
def test_a_call_does_not_wait_for_what_came_later_on_another_stream(repaired_first):
    assert run(beside_a_prefetch, 2, repaired_first, deadline=40) == [7, 2]


@needs_torch(2, 6)
@on_ranks(2, env=LAGGING)
def test_wait_tensor_still_finds_an_eager_call_that_a_fallback_has_followed(rank):
    from torch.distributed import _functional_collectives as functional

    start(rank)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := ones(), async_op=True)
        later = repaired(async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            found = functional.wait_tensor(tensor).tolist()
        later.wait()
    assert found == [2] * 4


@pytest.mark.skipif(TORCH < (2, 8), reason="needs a subgroup that connects as it is made")
@on_ranks(2, env=LAGGING, deadline=40)
def test_a_probe_that_was_put_off_comes_after_a_graphs_replays(rank):
    start(rank, device_set="device_id")
    group, tensor, graph = dist.new_group([0, 1]), ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(tensor, group=group)
    for _ in range(3):
        graph.replay()
    dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [16] * 4


@on_ranks(2, env={"DISTCOMPAT_VERIFY": "1"})
def test_verifying_works_where_syncs_are_forbidden(rank):
    start(rank)
    whole, part = ones(6000), ones(3000)
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(35):
        dist.reduce_scatter_tensor(part, whole, AVG)
        dist.all_gather_into_tensor(whole, part)
    dist.destroy_process_group()
    assert distcompat.report().verified["right"] == 70
    assert distcompat.report().warnings == ()
