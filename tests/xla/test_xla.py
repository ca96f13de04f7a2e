"""xm's collectives on real replicas: stock, and with a compiler's faults injected."""

import math

import pytest
import replicas
import torch
from on_xla import CROSSED, EVERY_FAULT, FOLDS, compiles, held, on_device, reduced, xla
from replicas import needs_replicas, run, values

import distcompat

pytestmark = pytest.mark.stacks("2.1", "2.9")


def members(groups, rank):
    return next(group for group in groups if rank in group)


def the_report(rank):
    result = xla().all_reduce("sum", on_device([rank] * 2), groups=[[r] for r in range(8)])
    return values(result)[0]


@needs_replicas
def test_the_first_reports_script_gives_zeros_on_eight_replicas():
    assert run(the_report, 8, on=False, fault="dropped")[0] == [28, 28]
    assert run(the_report, 8, on="first", fault="dropped") == [[rank] * 2 for rank in range(8)]


def every_all_reduce(rank, size):
    xm, wrong = xla(), []
    lists = [CROSSED, [[0], [1, 2, 3]], [[0, 1, 2, 3]], [[0, 2]]]
    for groups in (
        lists if size == 4 else [[[0, 4], [1, 5], [2, 6], [3, 7]], [[0, 1, 2], [3], [4, 5, 6, 7]]]
    ):
        group = members([*groups, [1, 3]], rank)
        cases = {}
        for op in FOLDS:
            dtypes = (
                [torch.int32, torch.int8] if op in ("and", "or") else [torch.float32, torch.int64]
            )
            right = reduced(op, group)
            cases[op] = xm.all_reduce(op, on_device(held(rank), dtypes[0]), groups=groups), right
            tensors = [on_device(held(rank), dtype) for dtype in dtypes]
            assert xm.all_reduce(op, tensors, groups=groups) is tensors
            cases |= {(op, tensor.dtype): (tensor, right) for tensor in tensors}
        flags = lambda rank: [rank == 0, True, False]  # noqa: E731
        for op in ("and", "or"):
            result = xm.all_reduce(op, on_device(flags(rank), torch.bool), groups=groups)
            cases[op, bool] = result, reduced(op, group, flags)
        total = reduced("sum", group)
        for dtype, scale, right in [
            (torch.bfloat16, 0.5, [value / 2 for value in total]),
            (torch.int32, 0.25, [int(value / 4) for value in total]),
            (torch.float64, 0.1, [value * 0.1 for value in total]),
        ]:
            cases[dtype] = xm.all_reduce("sum", on_device(held(rank), dtype), scale, groups), right
        infinite = on_device([math.inf if rank == 0 else 1])
        cases["inf"] = (
            xm.all_reduce("sum", infinite, groups=groups),
            [math.inf if 0 in group else len(group)],
        )
        found = values(*(tensor for tensor, _ in cases.values()))
        wrong += [
            (groups, key, got)
            for key, got in zip(cases, found, strict=True)
            if got != cases[key][1]
        ]
    return wrong


def trained(rank):
    weight = torch.nn.Parameter(on_device([0.0]))
    optimizer, seen = torch.optim.SGD([weight], lr=1), []
    for step in range(4):
        optimizer.zero_grad()
        (weight * on_device([4.0 * rank + 8 * step])).sum().backward()
        xla().optimizer_step(optimizer, groups=CROSSED)
        values(weight)
        seen.append(compiles())
        replicas.values()
    assert seen[1:] == [seen[1]] * 3, "it compiled again"
    # xm divides by the size of the world, whatever the groups.
    return weight.item() + sum(
        member + 2 * step for member in members(CROSSED, rank) for step in range(4)
    )


def other_collectives(rank):
    xm, group = xla(), members(CROSSED, rank)
    position = group.index(rank)
    matrix = lambda rank, dtype=torch.float32: torch.tensor(held(rank), dtype=dtype).view(2, 2)  # noqa: E731
    mine = lambda dtype=torch.float32: matrix(rank, dtype).to("xla")  # noqa: E731
    empty = lambda *shape, dtype=torch.float32: torch.zeros(shape, dtype=dtype).to("xla")  # noqa: E731
    total = sum(map(matrix, group))
    cases = {}
    for dim in (0, -1):
        whole, part = torch.cat([*map(matrix, group)], dim), total.chunk(2, dim)[position]
        output = empty(*whole.shape)
        xm.all_gather(mine(), dim, CROSSED, output)
        cases["all_gather", dim] = xm.all_gather(mine(), dim, CROSSED, pin_layout=False), whole
        cases["all_gather into", dim] = output, whole
        cases["reduce_scatter", dim] = (
            xm.reduce_scatter("sum", mine(), 0.5, dim % 2, 2, CROSSED),
            part / 2,
        )
        for pin in (True, False):
            mixed = [mine(), mine(torch.int32), mine()]
            for index, result in enumerate(xm.all_gather(mixed, dim, CROSSED, pin_layout=pin)):
                cases["list all_gather", dim, pin, index] = result, whole
            outputs = [empty(*part.shape, dtype=tensor.dtype) for tensor in mixed]
            assert xm.reduce_scatter("sum", mixed, 1, dim % 2, 2, CROSSED, outputs, pin) is outputs
            cases |= {
                ("list reduce_scatter", dim, pin, i): (t, part) for i, t in enumerate(outputs)
            }
    mixed, cap = [mine(), mine(torch.int32), mine()], 40 / 2**20
    cases["gather buckets"] = (
        xm.all_gather_bucketized(mixed, 1, CROSSED, bucket_cap_mb=cap)[1],
        whole,
    )
    cases["scatter buckets"] = (
        xm.reduce_scatter_bucketized("sum", mixed, 1, 1, 2, CROSSED, bucket_cap_mb=cap)[2],
        part,
    )
    exchanged = torch.cat([matrix(member)[position : position + 1] for member in group], 1)
    cases["all_to_all"] = xm.all_to_all(mine(), 0, 1, 2, CROSSED), exchanged
    cases["ring"] = (
        xm.collective_permute(mine(), [[r, (r + 1) % 4] for r in range(4)]),
        matrix((rank - 1) % 4),
    )
    extremes = [
        on_device([-math.inf, 1], torch.float16),
        on_device([1]),
        on_device([], torch.int32),
    ]
    cases["after inf"] = xm.all_gather(extremes, 0, CROSSED)[1], torch.ones(2)
    with torch.autocast("xla", torch.bfloat16):
        halves = xm.all_gather([mine(torch.float16), mine(torch.float16)], 1, CROSSED)
    cases["under autocast"] = halves[1], whole
    cases["generator"] = xm.all_reduce("sum", (t for t in [mine()]), groups=CROSSED)[0], total
    cases["one pair"] = xm.collective_permute(mine(), [[3, 1]]), matrix(3) * (rank == 1)
    found = values(*(tensor for tensor, _ in cases.values()))
    return [key for key, got in zip(cases, found, strict=True) if got != cases[key][1].tolist()]


def broadcasts(rank):
    everywhere, grouped = (on_device([7 if rank == 2 else math.inf]) for _ in range(2))
    xla().collective_broadcast([everywhere], 2)
    xla().collective_broadcast([grouped], 2, CROSSED)
    return values(everywhere, grouped) == [[7], [7 if rank in (0, 2) else math.inf]]


def bad_calls(rank):
    xm, tensor = xla(), on_device([1.0] * 4)
    for call, message in [
        (lambda: xm.all_reduce("sum", tensor, groups=[[0, 1], [1, 2, 3]]), "overlap in rank 1"),
        (lambda: xm.all_reduce("sum", [tensor], groups=[[0, 1], [2, 4]]), "rank 4, but .* 0 to 3"),
        (lambda: xm.all_gather(tensor, groups=[[0, -1]]), "rank -1"),
        (lambda: xm.all_to_all(tensor, 0, 0, 2, [0, 1]), "list of lists"),
        (lambda: xm.reduce_scatter("sum", tensor, 1, 0, 2, [[0, 1], []]), "empty"),
        (lambda: xm.collective_permute(tensor, [[0, 1], [2, 1]]), "targets overlap in rank 1"),
    ]:
        with pytest.raises(distcompat.GroupsError, match=message):
            call()
    assert compiles() == 0
    replicas._barrier.wait()
    for call, message in [
        (lambda: xm.all_reduce("and", tensor), "no meaning"),
        (lambda: xm.reduce_scatter("sum", tensor, 1, 0, 2), "2 parts for groups of 4"),
        (lambda: xm.reduce_scatter("sum", [tensor[:3]], 1, 0, 4), "does not divide"),
        (lambda: xm.all_to_all(tensor, 0, 0, 2, [[0], [1, 2, 3]]), "groups of one size"),
    ]:
        with pytest.raises(distcompat.DistCompatError, match=message):
            call()


def everything(rank, wrong):
    bad_calls(rank)
    assert compiles() == 1, "the probe is one graph"
    replicas.values()
    found = distcompat.capabilities()
    verdicts = [
        found.verdict(name, trait="subgroup").status
        for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    ]
    assert found.verdict("collective_permute").status == "untested"
    assert every_all_reduce(rank, 4) == []
    assert trained(rank) == 0
    assert other_collectives(rank) == []
    assert broadcasts(rank)
    verdicts.append(distcompat.capabilities().verdict("collective_permute").status)
    assert verdicts == ["wrong"] * wrong + ["native"] * (5 - wrong)
    assert distcompat.report().warnings == ()


@needs_replicas
@pytest.mark.parametrize(
    ("fault", "wrong"), [("", 0), ("dropped", 1), (EVERY_FAULT, 5)], ids=["stock", "dropped", "all"]
)
def test_every_collective_on_four_replicas(fault, wrong):
    run(everything, 4, wrong, fault=fault)


@needs_replicas
@pytest.mark.parametrize("fault", ["", "dropped"])
def test_every_all_reduce_on_eight_replicas(fault):
    assert run(every_all_reduce, 8, 8, fault=fault) == [[]] * 8


def stock_faults(rank):
    xm, mine = xla(), on_device(held(rank))
    results = [
        xm.all_reduce("sum", mine, groups=CROSSED),
        xm.all_gather(mine, 0, CROSSED, pin_layout=False),
        xm.collective_permute(mine, [[r, (r + 1) % 4] for r in range(4)]),
        xm.all_reduce("sum", on_device([4], torch.int32), 0.25),
    ]
    right = [reduced("sum", [0, 2]), held(0) + held(2), held(3), [4]]
    return [a == b for a, b in zip(values(*results), right, strict=True)], broadcasts(rank)


@needs_replicas
def test_each_fault_shows_without_distcompat():
    assert run(stock_faults, 4, on=False, fault=EVERY_FAULT)[0] == ([False] * 4, False)
