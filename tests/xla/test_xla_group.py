"""torch.distributed on real XLA replicas, and the full list of groups that a subgroup gets."""

import functools
import random
import re

import pytest
import replicas
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from on_xla import EVERY_FAULT, compiles, held, hlo, on_device, reduced, xla
from ranks import premul
from replicas import needs_replicas, run, values

import distcompat
from distcompat.faults import catalogue
from distcompat.xla.replica_groups import among, completed

pytestmark = pytest.mark.stacks("2.1", "2.9")

AVG = dist.ReduceOp.AVG


def subgroup(rank, lists, **keywords):
    groups = [dist.new_group(ranks, **keywords) for ranks in lists]
    return next(pair for pair in zip(groups, lists, strict=True) if rank in pair[1])


def collectives(rank, group, members):
    count, position, wrong = len(members), members.index(rank), []
    width = 4 // count
    own = slice(position * width, (position + 1) * width)
    total = reduced("sum", members)
    mine = lambda dtype=torch.float32: on_device(held(rank), dtype)  # noqa: E731
    blank = lambda *shape: torch.zeros(shape).to("xla")  # noqa: E731
    cases = {}

    def check():
        found = values(*(tensor for tensor, _ in cases.values()))
        wrong.extend(
            (members, k, got) for k, got in zip(cases, found, strict=True) if got != cases[k][1]
        )
        cases.clear()

    for name, op, dtype, right in [
        ("SUM", dist.ReduceOp.SUM, torch.float32, total),
        ("AVG", AVG, torch.float16, [value / count for value in total]),
        ("integer AVG", AVG, torch.int32, [int(value / count) for value in total]),
        (
            "PREMUL_SUM",
            premul(rank / 2),
            torch.float32,
            reduced("sum", members, lambda r: [v * r / 2 for v in held(r)]),
        ),
        (
            "BXOR",
            dist.ReduceOp.BXOR,
            torch.int32,
            [xor(column) for column in zip(*map(held, members), strict=True)],
        ),
    ]:
        tensor, part, listed = mine(dtype), blank(width).to(dtype), blank(width).to(dtype)
        dist.all_reduce(tensor, op, group, async_op=True).wait()
        dist.reduce_scatter_tensor(part, mine(dtype), op, group)
        dist.reduce_scatter(listed, list(mine(dtype).split(width)), op, group)
        cases |= {
            name: (tensor, right),
            (name, 1): (part, right[own]),
            (name, 2): (listed, right[own]),
        }
    check()

    exchanged = [value for member in members for value in held(member)[own]]
    tensor, whole, single, parts = (
        mine(),
        blank(count, 4),
        blank(4),
        [blank(width) for _ in members],
    )
    dist.broadcast(tensor, members[-1], group)
    dist.all_gather_into_tensor(whole, mine(), group)
    dist.all_to_all_single(single, mine(), group=group)
    dist.all_to_all(parts, list(mine().split(width)), group)
    cases["broadcast"], cases["all_gather"] = (
        (tensor, held(members[-1])),
        (whole, [*map(held, members)]),
    )
    cases["all_to_all_single"], cases["all_to_all"] = (
        (single, exchanged),
        (torch.cat(parts), exchanged),
    )
    coalesced = [mine(), mine()]
    dist.all_reduce_coalesced(coalesced, AVG, group)
    cases["coalesced"] = coalesced[0], [value / count for value in total]
    check()

    named = group or dist.group.WORLD
    cases["functional sum"] = funcol.all_reduce(mine(), "sum", named) + 0, total
    cases["functional avg"] = (
        funcol.all_reduce(mine(), "avg", named) + 0,
        [v / count for v in total],
    )
    cases["functional broadcast"] = funcol.broadcast(mine(), 1, named) + 0, held(members[1])
    cases["functional gather"] = (
        funcol.all_gather_tensor(mine(), 0, named) + 0,
        [v for m in members for v in held(m)],
    )
    cases["functional scatter"] = (
        funcol.reduce_scatter_tensor(mine(), "avg", 0, named) + 0,
        [v / count for v in total[own]],
    )
    cases["functional all_to_all"] = (
        funcol.all_to_all_single(mine(), None, None, named) + 0,
        exchanged,
    )
    check()  # torch_xla pins the layout of a functional all_reduce, and not of its group's.
    cases["functional coalesced"] = (
        funcol.all_reduce_coalesced([mine(), mine()], "max", named)[1] + 0,
        reduced("max", members),
    )
    check()

    root = members[-1]
    tensor = mine()
    dist.reduce(tensor, root, AVG, group)
    cases["reduce"] = tensor, [value / count for value in total] if rank == root else held(rank)
    check()
    rows = [blank(4) for _ in members]
    dist.gather(mine(), rows if rank == root else None, root, group)
    cases["gather"] = torch.stack(rows), [held(m) if rank == root else [0] * 4 for m in members]
    check()
    if group is not None:  # torch_xla's own, for the world, has another graph on the root.
        tensor = blank(4)
        dist.scatter(
            tensor, [on_device(held(m)) for m in members] if rank == root else None, root, group
        )
        cases["scatter"] = tensor, held(rank)
        check()
    return wrong


def xor(numbers):
    return numbers[0] ^ xor(numbers[1:]) if numbers else 0


def every_group(rank):
    replicas.init(rank, 4)
    dist.all_reduce(first := on_device([1.0]))
    assert compiles() == 1
    replicas._barrier.wait()
    assert values(first) == [[4]]
    found = distcompat.capabilities()
    assert found.supports("all_reduce") and not found.supports("all_reduce", AVG)
    # torch's own new_group, which a library may hold, leaves the group with no mesh at all.
    crossed = [dist.distributed_c10d.new_group([first, first + 2]) for first in range(2)]
    wrong = collectives(rank, None, [0, 1, 2, 3])
    wrong += collectives(rank, crossed[rank % 2], [rank % 2, rank % 2 + 2])
    wrong += collectives(rank, *subgroup(rank, [[1, 2], [0, 3]], group_desc="irregular"))
    group, members = subgroup(rank, [[0], [1, 2, 3]])
    tensor = on_device([3.0 * rank])
    dist.all_reduce(tensor, AVG, group)
    assert values(tensor) == [[3 * sum(members) / len(members)]]
    large = [20_000_001, -(10**12) - 1, 2**60 + 3]
    exact, matrix = on_device([n + rank for n in large], torch.int64), on_device([[1, 1], [1, 1]])
    dist.all_reduce(exact, AVG)
    dist.all_reduce(matrix[0])
    assert values(exact, matrix) == [[20_000_002, 1 - 10**12, 2**60 + 4], [[4, 4], [1, 1]]]
    with pytest.raises(distcompat.UnsupportedError, match="no meaning"):
        dist.all_reduce(on_device([1], torch.int32), premul(0.5))
    with pytest.raises(distcompat.UnsupportedError, match="equal parts"):
        dist.all_to_all_single(on_device([0] * 4), on_device([0] * 4), [2, 0, 1, 1], [2, 0, 1, 1])
    assert wrong == []
    assert distcompat.report().warnings == ()


@needs_replicas
@pytest.mark.parametrize("fault", ["", EVERY_FAULT], ids=["stock", "faulty"])
def test_every_collective_on_the_world_a_mesh_and_irregular_groups(fault):
    run(every_group, 4, on="first" if fault else True, fault=fault)


def world_graph_and_stock_faults(rank):
    replicas.init(rank, 4)
    tensor, part, world = on_device([1.0] * 4), on_device([0.0]), dist.group.WORLD
    dist.all_reduce(tensor)
    dist.reduce_scatter_tensor(part, tensor)
    dist.all_to_all_single(tensor, tensor + 1)
    results = [
        funcol.all_reduce(tensor, "sum", world),
        funcol.all_gather_tensor(tensor, 0, world),
        funcol.reduce_scatter_tensor(tensor, "sum", 0, world),
    ]
    text = hlo(part, *(result + 0 for result in results))
    del tensor, part, results
    values()
    refused = 0
    group, _ = subgroup(rank, [[0, 2], [1, 3]])
    summed = values(funcol.all_reduce(on_device([1.0]), "sum", group) + 0)
    for call in (
        lambda: dist.all_reduce(on_device([1.0]), AVG),
        lambda: dist.new_group(group_desc="a"),
    ):
        try:
            call()
        except (TypeError, ValueError):
            refused += 1
    return text, summed, refused


@needs_replicas
def test_the_worlds_calls_keep_their_hlo_and_the_rest_fail_without_distcompat():
    env = {"DISABLE_NUMERIC_CC_TOKEN": "1"}  # Then no call needs zeros in front.
    (stock, *faults), (ours, *cured) = (
        run(world_graph_and_stock_faults, 4, on=on, env=env)[0] for on in (False, True)
    )
    assert ours == stock
    assert (faults, cured) == ([[[4]], 2], [[[2]], 0])


def peers(rank):
    import torch_xla

    replicas.init(rank, 4)
    group, _ = subgroup(rank, [[0, 2], [1, 3]])
    pairs, permute = [], torch_xla._XLAC._xla_collective_permute
    replicas._barrier.wait()
    if rank == 1:  # Two replicas' permutes cannot meet on a CPU, so only the pair is looked at.
        torch_xla._XLAC._xla_collective_permute = lambda *a: pairs.append(a[2]) or permute(*a)
        torch_xla.sync = lambda: None
        dist.send(on_device([1.0]), 3, group)
    return pairs


@needs_replicas
def test_send_in_a_subgroup_goes_to_the_right_replica():
    assert run(peers, 4, fault="backwards")[1] == [[[1, 3]]]


@pytest.mark.skipif(replicas.VERSION != "2.1", reason="needs torch_xla 2.1")
@replicas.on_replicas(4, threads=False)
def test_torch_xla_2_1_gets_the_missing_ops_and_keeps_a_functional_calls_group(rank):
    import torch_xla.distributed.xla_backend  # noqa: F401
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distcompat.api.install.current().xla._check_in = lambda *args: None  # The others do not exist.
    dist.init_process_group("xla", rank=0, world_size=4, store=FakeStore())
    group, _ = subgroup(0, [[0, 2], [1, 3]])
    tensor, part = on_device([1.0] * 2), on_device([0.0])
    dist.all_reduce(tensor, AVG, group)
    dist.reduce_scatter_tensor(part, tensor, premul(2.0), group)
    text = hlo(funcol.all_reduce(part, "sum", group) + 0)
    distcompat.uninstall()
    with pytest.raises(ValueError, match="Invalid reduce op"):
        dist.all_reduce(on_device([1.0]), AVG, group)
    assert text.count("replica_groups={{0,2},{1,3}}") == text.count("replica_groups=") == 3


@pytest.mark.stack_independent
def test_every_member_of_a_list_of_groups_completes_its_own_to_the_same_list():
    for groups in (
        [[0, 1], [2, 3], [4, 5], [6, 7]],
        [[0, 2], [1, 3], [4, 6], [5, 7]],
        [[0, 2, 4, 6], [1, 3, 5, 7]],
        [[0, 1, 2], [3, 4, 5, 6, 7]],
        [[rank] for rank in range(8)],
    ):
        created = [[0, 1, 2, 3], *reversed(groups), [7, 6]]
        assert [among(created, created.index(group, 1), 8) for group in groups] == [groups] * len(
            groups
        )
        assert [completed([group], 8) for group in groups] == [groups] * len(groups)
    irregular = [[0, 7], [1, 2], [3, 5], [4, 6]]
    assert all(among(irregular, index, 8) == irregular for index in range(4))
    created = [[0], [1], [2], [3], [0, 1, 2], [3]]
    assert among(created, 4, 4) == among(created, 5, 4) == [[0, 1, 2], [3]]
    assert among(created, 3, 4) == created[:4]


@needs_replicas
@replicas.on_replicas(4, fault="dropped")
def test_nothing_is_compiled_at_init_and_no_permute_for_a_job_that_makes_none(rank, tmp_path):
    import torch_xla.runtime

    replicas.init(rank, 4)
    group, members = subgroup(rank, [[0, 2], [1, 3]])
    assert compiles() == 0
    if replicas._barrier.wait() == 0:
        torch_xla.runtime.initialize_cache(str(tmp_path), readonly=True)
    replicas._barrier.wait()
    dist.all_reduce(tensor := on_device([float(rank)]), group=group)
    verdict = distcompat.capabilities(group).verdict
    assert verdict("all_reduce", trait="subgroup").status == "wrong"
    assert verdict("collective_permute").status == "untested"
    assert values(tensor) == [[sum(members)]]


def only_one_group_calls(rank):
    replicas.init(rank, 4)
    group, _ = subgroup(rank, [[0, 2], [1, 3]])
    tensor = on_device([1.0])
    for turn in (0, 1):
        if rank % 2 == turn:
            dist.all_reduce(tensor, group=group)
        replicas._barrier.wait()
    return distcompat.capabilities().notes[0], "replica_groups={{0,2},{1,3}}" in hlo(tensor)


@needs_replicas
def test_a_call_that_not_every_replica_makes_leaves_it_to_the_catalogue():
    for note, has_groups in run(only_one_group_calls, 4, env={"DISTCOMPAT_TIMEOUT": "2"}):
        assert "not every replica" in note and has_groups


def switched_off(rank):
    result = xla().all_reduce("sum", on_device([1.0]))
    return compiles(), hlo(result).count("all-reduce("), distcompat.capabilities().notes[0]


@needs_replicas
def test_with_the_probe_turned_off_no_graph_is_compiled():
    for count, calls, note in run(switched_off, 4, env={"DISTCOMPAT_PROBE": "0"}):
        assert (count, calls) == (0, 1) and "DISTCOMPAT_PROBE=0" in note


def private_facts(rank):
    """Only rank 1 has views, leaves and other shapes, and every result must still be right."""
    replicas.init(rank, 4)
    base, found = on_device([[9.0] * 2] * 4), []
    views = [base[index] for index in range(4)]
    dist.gather(on_device([rank, 1.0]), views if rank == 1 else None, 1)
    found.append(values(base + 0)[0])
    columns = [on_device([[9.0]] * 2) for _ in range(4)]
    dist.gather(on_device([rank, 1.0]), columns if rank == 1 else None, 1)
    found.append(values(torch.stack(columns).flatten(1))[0])
    for call in (lambda t: dist.reduce(t, 1), lambda t: dist.broadcast(t, 1)):
        base = on_device([[rank + 1.0] * 2] * 2)
        call(base[0])
        found.append(values(base)[0])
    return found


@needs_replicas
def test_a_roots_views_and_shapes_do_not_give_it_a_graph_of_its_own():
    results = run(private_facts, 4)
    gathered = [[rank, 1] for rank in range(4)]
    assert results[1] == [gathered, gathered, [[10, 10], [2, 2]], [[2, 2], [2, 2]]]
    assert [found[3] for found in results] == [[[2, 2], [rank + 1] * 2] for rank in range(4)]


def collectives_traced(rank):
    """The collectives of a seeded program, in which each tensor is a view or a leaf by chance."""
    replicas.init(rank, 4)
    dist.all_reduce(on_device([1.0]))  # The probe.
    shared, own, traced = random.Random(0), random.Random(rank), []

    def tensor(length=4):
        kind = own.choice(["plain", "view", "leaf"])
        made = on_device([1.0] * (length + (kind == "view")))
        return made[1:] if kind == "view" else made.requires_grad_(kind == "leaf")

    calls = [
        lambda t: dist.all_reduce(t, shared.choice([AVG, dist.ReduceOp.MAX])),
        lambda t: dist.broadcast(t, shared.randrange(4)),
        lambda t: dist.all_gather_into_tensor(t, tensor(1)),
        lambda t: dist.reduce_scatter_tensor(t, tensor(16)),
        lambda t: dist.all_to_all_single(t, tensor(), *own.choice([(), ([1] * 4, [1] * 4)])),
    ]
    for _ in range(25):
        torch_xla_token_reset()
        shared.choice(calls)(result := tensor())
        pattern = r"= (\(.*?\)|\S+) (all-reduce|all-gather|reduce-scatter|all-to-all)\("
        traced.append(re.findall(pattern, hlo(result.detach() + 0)))
    return traced


def torch_xla_token_reset():
    """So that a graph holds only the latest collective."""
    import torch_xla

    torch_xla._XLAC._set_all_reduce_token(torch_xla._XLAC._xla_get_default_device(), None)


@needs_replicas
def test_all_replicas_trace_the_same_collectives_whatever_is_private_to_each():
    first, *others = run(collectives_traced, 4)
    assert all(first) and others == [first] * 3


def ddp_and_objects(rank, hook):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    replicas.init(rank, 4)
    world = dist.group.WORLD
    sent, gathered, at_root = [{"from": rank}, "x" * rank], [None] * 4, [None] * 4
    try:
        dist.broadcast_object_list(sent, 1)
        dist.all_gather_object(gathered, "x" * rank)
        dist.gather_object(rank, at_root if rank == 0 else None)
    except RuntimeError as error:
        sent = str(error)

    def ending_the_step(*args, original):
        work = original(*args)
        values()  # DDP's C++ reads the result, and these replicas compile only one at a time.
        return work

    for name in ("allgather", "broadcast"):
        setattr(world, name, functools.partial(ending_the_step, original=getattr(world, name)))
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(1, 1, bias=False).to("xla"), gradient_as_bucket_view=True
    )
    if hook:
        model.register_comm_hook(world, allreduce_hook)
    gradients = []
    for step in range(3):
        model.zero_grad(set_to_none=step < 2)
        model(on_device([[rank + step]], torch.float32)).sum().backward()
        gradients.append(values(model.module.weight.grad)[0][0][0])
    return gradients, sent, gathered, at_root


@needs_replicas
def test_ddp_averages_into_bucket_views_and_objects_are_moved():
    for hook in (False, True):
        found = run(ddp_and_objects, 4, hook)
        wanted = [1.5, 2.5, 3.5], [{"from": 1}, "x"], ["", "x", "xx", "xxx"]
        assert [one[:3] for one in found] == [wanted] * 4
        assert found[0][3] == [0, 1, 2, 3]
    gradients, error, *_ = run(ddp_and_objects, 4, False, on=False)[0]
    assert gradients == [0, 0.25, 0.5]
    assert catalogue.BY_ID["xla-no-object-collectives"].errors[0] in error
