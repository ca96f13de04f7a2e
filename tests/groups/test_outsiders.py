"""Groups whose members have not agreed on a plan: made by hand, or by torchft."""

import importlib.util
import os

import oracle
import pytest
import standins
import torch
import torch.distributed as dist
from odd_groups import TIMEOUT, by_hand
from oracle import Case, failures, listing
from ranks import captured_log, init, launchers_store, needs_torch, on_ranks, premul, run

import distcompat

pytestmark = pytest.mark.stacks("2.16")


def in_worlds_of_their_own(rank, on, backend="gloo"):
    init(backend, on=on, store=dist.HashStore(), rank=0, world_size=1)


def weights(rank, with_it, when, name):
    in_worlds_of_their_own(rank, on=rank in with_it and when == "before")
    group = by_hand(rank, 2, name=name)
    if rank in with_it:
        distcompat.install()
    right = torch.arange(24.0).view(1, 2, 3, 4)
    for lay_out in (lambda t: t.contiguous(memory_format=torch.channels_last), lambda t: t.mT):
        weight = lay_out(right * (rank == 0))
        dist.broadcast(weight, 0, group)
        dist.all_reduce(weight, group=group)
        assert torch.equal(weight, 2 * lay_out(right))
    # Stock is sure to get a column wrong, so that is repaired, with or without the peer.
    matrix = torch.ones(2, 2)
    dist.all_reduce(matrix[:, 0] if rank in with_it else matrix[0], group=group)
    return matrix.tolist()


@pytest.mark.parametrize(
    ("with_it", "when", "name"),
    [((0,), "before", "sync"), ((1,), "after", "sync"), ((0, 1), "before", "7")],
)
def test_a_dense_weight_crosses_a_group_made_by_hand_as_on_stock(with_it, when, name):
    column, row = [[2, 1], [2, 1]], [[2, 2], [1, 1]]
    expected = [column if rank in with_it else row for rank in range(2)]
    assert run(weights, 2, with_it, when, name, env={"DISTCOMPAT_FORCE": "gather_fold"}) == expected


@on_ranks(2)
def test_what_stock_is_sure_to_refuse_stays_repaired(rank):
    in_worlds_of_their_own(rank, on=True)
    group = by_hand(rank, 2)
    dist.all_reduce(scaled := torch.ones(1), premul(2.0), group)
    dist.broadcast(short := torch.tensor([rank + 5], dtype=torch.int16), 1, group)
    assert scaled.item() == 4
    assert short.item() == 6
    assert "attach" in distcompat.capabilities(group).notes[0]


@on_ranks(2)
def test_no_probe_is_sent_on_such_a_group(rank):
    calls = []
    standins.register("counted", lambda call: calls.append(call.group.size()) or call.run())
    in_worlds_of_their_own(rank, rank == 0, "counted")
    dist.all_reduce(tensor := torch.ones(2, 2).t(), group=by_hand(rank, 2, "counted"))
    assert calls.count(2) == 1
    assert tensor.sum().item() == 8


@pytest.mark.parametrize("is_registered", [True, pytest.param(False, marks=needs_torch(2, 6))])
@on_ranks(3)
def test_attach_repairs_any_group_and_detach_leaves_it_stock(rank, is_registered):
    in_worlds_of_their_own(rank, on=rank == 0)
    if is_registered:
        group = by_hand(rank, 3)
    else:  # As vLLM's stateless groups are.
        store = dist.PrefixStore("bare", launchers_store())
        group = dist.ProcessGroup(store, rank, 3)
        gloo = dist.ProcessGroupGloo(store, rank, 3, TIMEOUT)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    distcompat.attach(group)
    assert distcompat.capabilities(group).supports("all_reduce")
    matrix = torch.tensor([[1.0, 2], [3, 4]])
    mixed = matrix.t().contiguous().t() if rank else matrix.clone()
    group.allreduce([mixed]).wait()
    options = dist.AllreduceOptions()
    options.reduceOp = premul(1.0)
    group.allreduce([mixed], options).wait()
    assert torch.equal(mixed, 9 * matrix)
    if rank:  # Without install(), the other groups are left alone.
        with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
            dist.all_reduce(torch.ones(1), premul(1.0))
    distcompat.detach(group)
    with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
        group.allreduce([matrix], options).wait()
    assert distcompat.report().warnings == ()


@on_ranks(3)
def test_a_group_of_torchs_own_can_be_detached_and_attached_again(rank):
    init()
    group = dist.new_group([0, 1])
    with pytest.raises(distcompat.DistCompatError, match="of which this rank is a member"):
        distcompat.attach(group if rank == 2 else None)
    if rank < 2:
        distcompat.detach(group)
        distcompat.attach(group)
        assert listing([failures(oracle.random_cases(3, 30), group)]) == ""


@on_ranks(2)
def test_a_group_whose_size_changes_goes_back_to_stock(rank):
    sizes = []
    standins.register("elastic", extra={"size": lambda self: sizes[0] if sizes else 2})
    init("elastic")
    assert not failures([Case("all_reduce", "PREMUL_SUM")])
    sizes.append(3)
    with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
        dist.all_reduce(torch.ones(1), premul(1.0))
    assert "changed" in distcompat.capabilities().notes[0]


def split(rank):
    """gloo can split, but torch asks it only on a machine with an accelerator."""
    # Plain "gloo" is split once for each device type, under the same store keys, and may hang.
    init("cpu:gloo")
    world = dist.group.WORLD
    world.bound_device_id = torch.device("cuda", 0)
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda *args, **named: torch.device("cpu")
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device("127.0.0.1")]
    group = dist.split_group(world, [[0, 2]], pg_options=options)
    if rank == 1:
        return {}
    layouts = ("transposed", "contiguous", "strided")
    cases = [Case("all_reduce", op, shape=(3, 2), layouts=layouts) for op in ("SUM", "PREMUL_SUM")]
    return failures(cases, group)


@needs_torch(2, 13)
def test_a_group_from_split_group_is_fully_repaired():
    assert not listing(run(split, 3))


def with_torchft(rank):
    import torchft

    log = captured_log()
    in_worlds_of_their_own(rank, on=True)
    group = torchft.ProcessGroupGloo(TIMEOUT)
    assert group.register("replicas") is group
    with pytest.raises(distcompat.DistCompatError, match="after each configure"):
        distcompat.attach(group)
    options = dist.AllreduceOptions()
    options.reduceOp = premul(0.5)
    for quorum, members in enumerate([(0, 1), (1, 0), (2, 0, 1)]):
        if rank not in members:
            continue
        own, size = members.index(rank), len(members)
        group.configure(f"127.0.0.1:{os.environ['MASTER_PORT']}/{quorum}", "replica", own, size)
        with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
            group.allreduce([torch.ones(1)], options).wait()
        group.allreduce([torch.ones(4, 2)[:, 0]], dist.AllreduceOptions()).wait()
        distcompat.attach(group)
        matrix, part = torch.ones(2, 2), torch.zeros(1)
        group.allreduce([matrix[:, 0]], options).wait()
        parts = [torch.tensor([float(index)]) for index in range(size)]
        group.reduce_scatter([part], [parts], dist.ReduceScatterOptions()).wait()
        assert (matrix.tolist(), part.item()) == ([[size / 2, 1]] * 2, own * size)
    return [text for level, text in log if level == "WARNING" and "NOT repaired" in text]


@pytest.mark.stacks("2.13")
@pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="needs torchft")
def test_torchfts_group_is_stock_until_attached_and_again_after_each_reconfiguration():
    for (warning,) in run(with_torchft, 3):
        assert "test_outsiders.py" in warning and "distcompat.attach" in warning
