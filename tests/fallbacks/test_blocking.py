"""An async call whose peer comes only after this rank has gone on, as stock torch allows."""

from datetime import timedelta

import ranks
import standins
import torch
import torch.distributed as dist

import distcompat


def overlapped(rank, start):
    """Rank 1 makes its call only once it has heard that rank 0's has returned."""
    note = torch.zeros(1)
    if rank == 1:
        dist.recv(note, 0)
    work = start()
    if rank == 0:
        dist.send(note, 1)
    work.wait()


@ranks.on_ranks(2, deadline=60)
def test_an_async_fallback_on_gloo_does_not_block_however_large(rank):
    ranks.init()
    tensor = torch.full((9 << 20,), 60000.0, dtype=torch.float16)
    overlapped(rank, lambda: dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True))
    assert tensor.unique().tolist() == [60000]


def first_of_its_kind(rank, is_cured):
    standins.register("healthy")
    ranks.init("healthy", timeout=timedelta(seconds=60 if is_cured else 5))
    dist.all_reduce(tensor := torch.ones(2))
    if is_cured:
        dist.reduce(torch.ones(2), 0)
    try:
        overlapped(rank, lambda: dist.reduce(tensor, 0, async_op=True))
    except (distcompat.DistCompatError, RuntimeError) as error:
        return str(error)
    return tensor.tolist()


def test_a_trial_that_blocks_an_async_call_is_named_as_the_cause_with_a_cure_that_works():
    error, _ = ranks.run(first_of_its_kind, 2, False, deadline=60)
    assert "this wait is the cause: make one such call earlier on all members" in error
    assert ranks.run(first_of_its_kind, 2, True)[0] == [4, 4]
