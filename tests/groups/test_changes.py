"""Groups whose members change: reconfigured, shrunk, split or merged, on real gloo."""

import copy
import os
from datetime import timedelta

import pytest
import standins
import torch
import torch.distributed as dist
from odd_groups import reconfigure
from oracle import Case, failures, listing
from ranks import (
    captured_log,
    init,
    launchers_store,
    needs_torch,
    on_ranks,
    premul,
    premul_works,
    run,
)
from torch.nn.parallel import DistributedDataParallel

import distcompat

pytestmark = pytest.mark.stacks("2.16")

TIMEOUT = timedelta(seconds=20)
VERIFYING = {"DISTCOMPAT_VERIFY": "1"}

# Layouts that differ by rank are repaired only where the members have agreed.
MIXED = ("transposed", "contiguous", "strided")
CASES = [
    Case("all_reduce", "AVG", "float16"),
    Case("all_reduce", "PREMUL_SUM", shape=(3, 2), layouts=MIXED),
    Case("reduce_scatter_tensor", "PREMUL_SUM"),
    Case("all_gather_into_tensor", dtype="int16"),
]


def checked_so_far():
    return distcompat.report().verified["checked"]


def is_fully_repaired(group):
    """By its methods, since ``torch.distributed`` takes only a group that it has registered."""
    matrix, options = torch.tensor([[1.0, 2], [3, 4]]), dist.AllreduceOptions()
    mixed, options.reduceOp = (
        matrix.t().contiguous().t() if group.rank() else 1 * matrix,
        premul(2.0),
    )
    before = checked_so_far()
    group.allreduce([mixed], options).wait()
    distcompat.check(group)
    return torch.equal(mixed, 2 * group.size() * matrix) and checked_so_far() > before


def comes_and_goes(rank):
    """Rank 3 starts late, in the place of rank 2."""
    if rank == 3:
        launchers_store().wait(["lost"])
    distcompat.install()
    store = dist.PrefixStore("job", launchers_store())
    place = {"store": store, "rank": min(rank, 2), "world_size": 3}
    dist.init_process_group("gloo", **place, timeout=TIMEOUT, enable_reconfigure=True)
    found = {}
    for uuid, members in enumerate([(0, 1, 2), (1, 0), (3, 0, 1), (1, 3, 0)], 1):
        if rank in members:
            reconfigure(rank, uuid, members)
            assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), len(members))
            found |= failures(CASES)
            assert is_fully_repaired(dist.group.WORLD)
        if uuid == 2 and rank == 0:
            launchers_store().set("lost", "")
    if rank != 2:
        subgroup = dist.new_group([0, 2])
        assert dist.get_rank() == 1 or is_fully_repaired(subgroup)
    assert not distcompat.report().warnings
    return found


@needs_torch(2, 16)
def test_repairs_and_verifying_follow_ranks_that_leave_swap_and_rejoin():
    assert not listing(run(comes_and_goes, 4, env=VERIFYING))


def trains_on(rank):
    init(enable_reconfigure=True)
    reconfigure(rank, 1, (0, 1, 2))
    torch.manual_seed(0)
    single = torch.nn.Linear(2, 1)
    model = DistributedDataParallel(copy.deepcopy(single))
    gradients = []
    for members in ((0, 1, 2), (1, 0)):
        if rank not in members:
            break
        reconfigure(rank, len(members) + 10, members)
        model.zero_grad()
        model(torch.full((1, 2), 12.0)).sum().backward()
        gradients.append(model.module.weight.grad[0, 0].item())
    return gradients


@needs_torch(2, 16)
def test_ddp_divides_by_the_size_that_the_group_has_now():
    assert run(trains_on, 3, env=VERIFYING) == [[12, 12], [12, 12], [12]]


def beside_a_stock_rank(rank):
    """Rank 1 turns distcompat on only after init, and rank 2 never does."""
    log = captured_log()
    init(on=rank == 0, enable_reconfigure=True)
    if rank == 1:
        distcompat.install()
    reconfigure(rank, 1, (0, 1, 2))
    matrix = torch.ones(2, 2)
    for group in (None, dist.new_group()):
        dist.all_reduce(matrix[0] if rank == 2 else matrix[:, 0], group=group)
    warnings = [text for _, text in log if "have changed" in text]
    if rank < 2:
        reconfigure(rank, 2, (1, 0))
        assert not failures(CASES)
    return matrix.tolist(), len(warnings)


@needs_torch(2, 16)
def test_with_a_member_on_stock_torch_nothing_is_sent_and_sure_faults_stay_repaired():
    column, row = [[9, 1], [9, 1]], [[9, 9], [1, 1]]
    assert run(beside_a_stock_rank, 3) == [(column, 1), (column, 0), (row, 0)]


def loses_a_rank_in_the_check_in(rank):
    from distcompat.groups import setup

    init(enable_reconfigure=True)
    if rank == 2:
        setup.check_in = lambda *_: os._exit(0)
    with pytest.raises(distcompat.MissingRanksError, match="rank 2"):
        reconfigure(rank, 1, (0, 1, 2))
    reconfigure(rank, 2, (0, 1))
    return failures(CASES)


@needs_torch(2, 16)
def test_a_group_can_be_reconfigured_again_after_a_member_died_in_the_last_change():
    assert run(loses_a_rank_in_the_check_in, 3, lost=[2])[:2] == [{}, {}]


def shrink(group, excluded):
    """What ``shrink_group`` does once its backend has shrunk, which gloo cannot."""
    c10d, kept = dist.distributed_c10d, [r for r in range(group.size()) if r != excluded]
    store = dist.PrefixStore(f"shrunk/{group.group_name}", launchers_store())
    backend = dist.ProcessGroupGloo(store, kept.index(group.rank()), len(kept), TIMEOUT)
    info = c10d._prepare_shrink_target_group(group) | {"pg_options_override": None}
    return c10d._finalize_shrunk_group(info, {excluded}, backend, 0)


def split_merged_and_shrunk(rank):
    init("cpu:gloo")
    world, found = dist.group.WORLD, {}
    half = world.split_group([rank % 2, rank % 2 + 2], group_name=f"half{rank % 2}")
    found["split"] = is_fully_repaired(half)
    merged = half.merge_remote_group(dist.PrefixStore("merge", launchers_store()), 4, TIMEOUT)
    found["merged"] = is_fully_repaired(merged)
    again = merged.split_group([merged.rank()], group_name=f"alone{rank}")
    found["split again"] = is_fully_repaired(again)
    three = dist.new_group([1, 2, 3])
    if rank > 1:
        found["shrunk subgroup"] = is_fully_repaired(shrink(three, 0))
    dist.all_reduce(torch.ones(1))  # Its check cannot be settled once rank 0 has left.
    if rank:
        found["shrunk world"] = is_fully_repaired(shrink(world, 0)) and not failures(CASES)
        found["its subgroup"] = is_fully_repaired(dist.new_group([0, 1, 2]))
        dist.destroy_process_group()
    assert not distcompat.report().warnings
    return found


@needs_torch(2, 16)
def test_a_group_that_comes_from_another_is_repaired_and_verified():
    found = run(split_merged_and_shrunk, 4, env=VERIFYING)
    assert [len(one) for one in found] == [3, 5, 6, 6]
    assert all(all(one.values()) for one in found), found


def merged_with_stock(rank):
    init("cpu:gloo", on=rank == 0, store=dist.HashStore(), rank=0, world_size=1)
    merged = dist.group.WORLD.merge_remote_group(launchers_store(), 2, TIMEOUT)
    matrix = torch.ones(2, 2)
    merged.allreduce([matrix[0] if rank else matrix[:, 0]]).wait()
    return matrix.tolist(), len(distcompat.report().warnings)


@needs_torch(2, 13)
def test_a_merge_with_a_job_on_stock_torch_works_and_warns():
    assert run(merged_with_stock, 2) == [([[2, 1], [2, 1]], 1), ([[2, 2], [1, 1]], 0)]


@on_ranks(2)
def test_a_subclass_that_reconfigures_itself_loses_its_agreement(rank):
    standins.register("elastic", extra={"reconfigure": lambda self, options: None})
    init("elastic")
    was_repaired = premul_works()
    dist.group.WORLD.reconfigure(None)
    assert was_repaired
    assert "changed" in distcompat.capabilities().notes[0]
