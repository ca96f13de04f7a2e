"""Subgroups on torch's real ProcessGroupNCCL: however they are made, their members agree."""

import itertools
import time
from datetime import timedelta

import on_nccl
import pytest
import ranks
import torch
import torch.distributed as dist
from odd_groups import reconfigure
from on_nccl import mesh_of, on_ranks, run, start
from ranks import TORCH, needs_torch

import distcompat

pytestmark = on_nccl.marks

DEVICE_SETTINGS = ["after init", pytest.param("device_id", marks=needs_torch(2, 6))]


def use(group, is_late=False):
    """Make a native call and a repaired one, and check that the group has been probed."""
    members = dist.get_process_group_ranks(group)
    time.sleep(0.2 * is_late)
    floats = torch.full((3,), dist.get_rank() + 1.0, device="cuda")
    shorts = floats.to(torch.int16)
    dist.all_reduce(floats, group=group)
    dist.all_reduce(shorts, group=group)
    assert floats.tolist() == shorts.tolist() == [sum(members) + len(members)] * 3
    assert distcompat.capabilities(group).verdict("all_reduce").evidence == "tried"
    assert not distcompat.report().warnings


@needs_torch(2, 6)
@pytest.mark.parametrize("after_a_partial_group", [False, True])
@pytest.mark.parametrize("device_set", DEVICE_SETTINGS)
@on_ranks(4)
def test_meshes_of_one_to_three_dimensions_sliced_and_flattened(
    rank, device_set, after_a_partial_group
):
    start(rank, device_set=device_set)
    if after_a_partial_group:  # On torch 2.10, its members then have other names for later groups.
        dist.new_group([0, 3])
    for turn, shape in enumerate([(2, 2), (4,), (2, 1, 2)]):
        mesh = mesh_of(*shape)
        for name in reversed(mesh.mesh_dim_names):
            use(mesh.get_group(name), is_late=rank % 2 != turn % 2)
    use(mesh["b", "c"].get_group("c"))
    use(mesh["a", "c"]._flatten("ac").get_group(), is_late=rank == 0)
    use(mesh["a", "b"]._flatten("ab").get_group(), is_late=rank == 3)
    dist.destroy_process_group()


@needs_torch(2, 6)
@on_ranks(4)
def test_split_groups_and_their_own_splits(rank):
    start(rank, device_set="device_id")
    dist.new_group([0, 3])
    for turn, halves in enumerate(([[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1], [2, 3]])):
        use(dist.split_group(split_ranks=halves), is_late=rank == turn)
    three = dist.split_group(split_ranks=[[0, 1, 3], [2]])
    use(three, is_late=rank == 0)
    if rank != 2:
        use(dist.split_group(three, [[0, 2], [1]]), is_late=rank == 3)
    dist.destroy_process_group()


@pytest.mark.parametrize("device_set", DEVICE_SETTINGS)
@on_ranks(4)
def test_groups_of_some_of_the_ranks(rank, device_set):
    start(rank, device_set=device_set)
    # Only some members of each pair have seen a group of that shape before.
    for members in ([0, 3], [1, 3], [1, 2], [0, 1, 2], [2]):
        group = dist.new_group(members)
        if rank in members:
            use(group, is_late=rank == members[0])
    # With device_id=, stock torch's other ranks would wait for the members to split NCCL's group.
    members = list(range(4)) if device_set == "device_id" else [1, 2]
    on_the_host = dist.new_group(members, backend="gloo")
    if rank in members:
        dist.all_reduce(shorts := torch.ones(2, dtype=torch.int16), group=on_the_host)
        assert shorts.tolist() == [len(members)] * 2


@pytest.mark.parametrize("device_set", DEVICE_SETTINGS)
@on_ranks(4)
def test_locally_synchronized_groups(rank, device_set):
    start(rank, device_set=device_set)
    for turn in range(2):
        members = [[0, 1], [2, 3]][rank // 2] if turn else [[0, 2], [1, 3]][rank % 2]
        time.sleep(0.2 * (rank == turn))
        use(dist.new_group(members, use_local_synchronization=True), is_late=rank == 3)


@needs_torch(2, 6)
@on_ranks(4, env={"DISTCOMPAT_VERIFY": "1"})
def test_the_last_checks_of_split_groups_are_settled(rank):
    start(rank, device_set="device_id")
    dist.new_group([0, 3])
    groups = [dist.split_group(split_ranks=[[0, 1], [2, 3]]) for _ in range(2)]
    for group, _ in itertools.product(groups, range(1 + rank // 2)):  # The siblings differ.
        use(group)
    dist.destroy_process_group(groups[0])
    dist.destroy_process_group()
    assert not distcompat.report().warnings
    totals = distcompat.report().verified
    assert totals["calls"] == totals["right"] == 4 * (1 + rank // 2)


@needs_torch(2, 6)
@on_ranks(2)
def test_a_group_that_was_in_use_before_install_gets_no_call_of_ours_out_of_turn(rank):
    """Rank 0 makes a call before distcompat is on, and rank 1 makes it afterwards."""
    start(rank, on=False)
    group, tensors = dist.new_group([0, 1]), [torch.ones(2, device="cuda") for _ in range(3)]
    dist.all_reduce(tensors[0], group=group)
    if rank == 0:
        dist.all_reduce(tensors[1], group=group, async_op=True)
    distcompat.install()
    for tensor in tensors[2 - rank :]:
        dist.all_reduce(tensor, group=group)
    assert [tensor.tolist() for tensor in tensors] == [[2, 2]] * 3
    assert "more calls on this group than others" in distcompat.report().warnings[0]


def one_never_comes(rank, on_a_subgroup):
    start(rank, device_set="after init", timeout=timedelta(minutes=5))
    group = dist.new_group([0, 1]) if on_a_subgroup else None
    if rank == 0:
        with pytest.raises(distcompat.MissingRanksError) as caught:
            dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        return str(caught.value)
    return None


@pytest.mark.parametrize("on_a_subgroup", [False, True])
def test_a_member_that_does_not_come_is_not_said_to_lack_the_import(on_a_subgroup):
    if TORCH >= (2, 16) and not on_a_subgroup:
        pytest.skip("this torch connects at init, and so is probed there")
    # The device is never idle again, which the usual runner would wait for.
    message, _ = ranks.run(one_never_comes, 2, on_a_subgroup, env={"DISTCOMPAT_TIMEOUT": "4"})
    assert ("among ranks 0, 1" if on_a_subgroup else "rank 1 did not join") in message
    assert "is in another call" in message and "import" not in message


def names_and_stores(rank):
    start(rank, on=False, device_set="device_id")
    dist.new_group([0, 3])
    return mesh_of(2, 2).get_group("b").group_name


@pytest.mark.skipif(not (2, 8) <= TORCH <= (2, 10), reason="other releases name a split rightly")
def test_stock_torchs_names_for_split_groups_cannot_be_trusted():
    names = run(names_and_stores, 4)
    assert names[0] != names[1] or names[0] == names[2]


def shrinks(rank):
    start(rank, device_set="device_id")
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    if rank == 0:
        return None
    dist.shrink_group([0])
    found = []
    for group in (None, dist.new_group([0, 1])):
        tensor = torch.full((1,), 12, dtype=torch.int16, device="cuda")
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
        found.append(tensor.item())
    return found, distcompat.report().warnings


@needs_torch(2, 10)
def test_a_shrunk_world_and_its_subgroups_stay_repaired():
    assert run(shrinks, 3) == [None, ([12, 12], ()), ([12, 12], ())]


def reconfigures(rank):
    start(rank, enable_reconfigure=True)
    found = []
    for uuid, members in enumerate([(0, 1, 2), (1, 0)], 1):
        if rank in members:
            reconfigure(rank, uuid, members)
            tensor = torch.full((1,), 12, dtype=torch.int16, device="cuda")
            dist.all_reduce(tensor, dist.ReduceOp.AVG)
            found.append(tensor.item())
    return found, distcompat.report().warnings


@needs_torch(2, 16)
def test_a_reconfigured_world_stays_repaired():
    assert run(reconfigures, 3) == [([12, 12], ()), ([12, 12], ()), ([12], ())]
