"""torch_xla's own silently wrong results: views, the token's NaN, and what observing says."""

import functools
import math
import re
from unittest import mock

import pytest
import replicas
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from on_xla import CROSSED, hlo, on_device, xla
from replicas import needs_replicas, needs_xla, run, values

import distcompat

pytestmark = pytest.mark.stacks("2.1", "2.9")

RING = [[rank, (rank + 1) % 4] for rank in range(4)]
COLLECTIVE = r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\("


def through_aliases(rank):
    """Return the calls after which a base or another view has kept its old values."""
    xm, cases = xla(), {}
    fresh = lambda: on_device([9] * 8, torch.int32)  # noqa: E731
    ones = lambda count: on_device([1] * count, torch.int32)  # noqa: E731
    base = fresh()
    xm.all_reduce("sum", [base[:2], base[6:]])
    cases["two views of one base"] = base, [36, 36, 9, 9, 9, 9, 36, 36]
    base = fresh()
    view = base[:2]
    xm.all_reduce("sum", [base])
    cases["a base's view"] = view, [36, 36]
    base = fresh()
    xm.all_reduce("sum", [base[7:].detach()])
    cases["detached"] = base, [9] * 7 + [36]
    base = fresh()
    xm.all_reduce("sum", [base.as_strided((1, 2), (2, 1), 6), base.view(2, 4).t()[0]])
    cases["other views"] = base, [36, 9, 9, 9, 36, 9, 36, 36]
    with torch.inference_mode():
        base = fresh()
        xm.all_reduce("sum", [base[7:]])
        cases["inference"] = base + 0, [9] * 7 + [36]
    base = fresh()
    xm.all_gather(ones(1), output=base[4:], pin_layout=False)
    xm.reduce_scatter("sum", ones(4), 1.0, 0, 4, output=base[:1])
    xm.reduce_scatter("sum", [ones(4)], 1.0, 0, 4, output=[base[1:2]], pin_layout=False)
    cases["output="] = base, [4, 4, 9, 9, 1, 1, 1, 1]
    found = values(*(tensor + 0 for tensor, _ in cases.values()))
    return [name for name, got in zip(cases, found, strict=True) if got != cases[name][1]]


def after_an_inf(rank):
    """Return the calls that spoil the next one, and the collectives in each graph."""
    xm, world = xla(), dist.group.WORLD
    calls = {
        "reduce_scatter": lambda t: xm.reduce_scatter("sum", t, 1.0, 0, 4),
        "list": lambda t: xm.reduce_scatter("sum", [t, t + 1], 1.0, 0, 4, pin_layout=False)[0],
        "all_gather": lambda t: xm.all_gather(t.double(), 0, CROSSED, pin_layout=False),
        "all_to_all": lambda t: xm.all_to_all(t.reshape(1, 4), 1, 0, 4),
        "permute": lambda t: xm.collective_permute(t, RING),
        "functional": lambda t: funcol.all_gather_tensor(t, 0, world) + 0,
    }
    spoiling, graphs = [], {}
    for name, call in calls.items():
        first = call(on_device([math.inf] * 4))
        second = xm.all_gather(on_device([1.0 + rank]), pin_layout=False)
        # The second result's graph has the first collective only if that must come before it.
        graphs[name] = re.findall(COLLECTIVE, hlo(second))
        infs, gathered = values(first.flatten(), second)
        assert set(infs) == {math.inf}
        if gathered != [1, 2, 3, 4]:
            spoiling.append(name)
    return spoiling, graphs


def both(rank):
    replicas.init(rank, 4)
    return through_aliases(rank), *after_an_inf(rank)


@needs_replicas
def test_aliases_are_written_and_an_inf_spoils_nothing_with_the_same_collectives_in_order():
    stale, spoiling, stock = run(both, 4, on=False)[0]
    assert len(stale) == 6 and spoiling == list(stock) and {*map(len, stock.values())} == {2}
    assert run(both, 4) == [([], [], stock)] * 4


class SumsItsGradient(torch.autograd.Function):
    """Megatron's copy to the tensor-parallel region."""

    @staticmethod
    def forward(_, tensor):
        return tensor * 1

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient


def as_on_stock(rank, size):
    """Return the values of calls that torch_xla gets right."""
    replicas.init(rank, size)
    torch.autograd.set_multithreading_enabled(False)  # Each thread has a world of its own.
    xm, found = xla(), {}
    row = lambda count: on_device([1.0 + rank + index for index in range(count)])  # noqa: E731
    gather = functools.partial(xm.all_gather, pin_layout=False)
    ring = [[one, (one + 1) % size] for one in range(size)]
    values(xm.collective_permute(gather(row(1)), ring))  # The probe.

    # The gradient of a sum is an expanded view, here of a slice of a longer one.
    leaf = row(6).reshape(2, 3).requires_grad_()
    torch.cat([SumsItsGradient.apply(leaf).sum(1), row(30)]).square().sum().backward()
    found["gradient"] = leaf.grad
    for name, view in {
        "expanded": row(1).expand(3),
        "detached": row(8)[:1].expand(2).detach(),
    }.items():
        xm.all_reduce("max", [view], pin_layout=False)
        found[name] = view + 0
    found["strided"] = row(8).as_strided((2, 2), (4, 1))
    dist.all_reduce(found["strided"])
    base = row(4)
    first, second = base[:2].expand(1, 2), base[2:]
    dist.all_reduce(first)
    dist.all_reduce(second)
    found["siblings"] = torch.cat([first[0], second])
    found["gathered, then changed"] = gather(row(2).requires_grad_()).div_(4)
    outside = row(4)
    with torch.inference_mode():
        inside = row(4) * 2
        found["inference: gather"] = gather(outside)
        found["inference: scatter"] = xm.reduce_scatter("sum", outside, 1.0, 0, size)
        found["inference: all-to-all"] = xm.all_to_all(outside, 0, 0, size)
        found["inference: permute"] = xm.collective_permute(outside, ring)
    xm.all_reduce("sum", [inside], pin_layout=False)
    found["after inference"] = inside
    gather(row(2), output=(placeholder := row(1)))
    found["placeholder"] = placeholder + 0
    return dict(zip(found, values(*found.values()), strict=True))


@needs_replicas
def test_what_torch_xla_gets_right_stays_the_same():
    stock, ours = (run(as_on_stock, 4, 4, on=on) for on in (False, True))
    assert stock[0]["gradient"] == [[84] * 3, [156] * 3]
    assert ours == stock


def aliases_on_one_device(rank):
    """The scale stands in for the other replicas."""
    xm, base, spread = xla(), on_device([1.0] * 8), on_device([1.0] * 8)
    views = [base[6:], spread[:1].expand(4), spread[1:2].expand(2).detach(), spread[6:]]
    views.append(on_device([1], torch.int32).expand(2).detach())
    views.append(on_device([1.0] * 8)[:1].expand(4).chunk(2)[0])
    views.append(on_device([1.0] * 8).chunk(8)[0].expand(2))
    for view in views:
        xm.all_reduce("sum", [view], 2.0)
    return [(tensor + 0).cpu().tolist() for tensor in (base, spread, *views)]


@needs_xla
def test_a_view_reaches_its_base_unless_it_overlaps_itself():
    env, views = {"XLA_ALWAYS_ALLREDUCE": "1"}, [[2] * 2, [2] * 4] + [[2] * 2] * 5
    stock, ours = (run(aliases_on_one_device, 1, on=on, env=env)[0] for on in (False, True))
    assert stock == [[1] * 8, [1] * 8, *views]
    assert ours == [[1] * 6 + [2] * 2, [1] * 8, *views]


def repaired_into_expanded(rank):
    replicas.init(rank, 4)
    tensor = on_device([float(rank)] * 2)[:1].expand(3)
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    return values(tensor + 0)


@needs_replicas
def test_a_fallback_writes_the_right_values_to_an_expanded_tensor():
    assert run(repaired_into_expanded, 4) == [[[1.5] * 3]] * 4


def max_in_groups(rank):
    """The expanded call fills other groups' slots with -inf."""
    part = xla().reduce_scatter("max", on_device([-math.inf] * 2), 1.0, 0, 2, CROSSED)
    return values(part, xla().collective_permute(on_device([1.0]), RING))


@needs_replicas
def test_an_inf_in_a_fallback_spoils_nothing():
    assert run(max_in_groups, 4, fault="mistaken") == [[[-math.inf], [1]]] * 4


def observed(rank):
    replicas.init(rank, 4)
    xm, tensor, base = xla(), on_device([1.0] * 4), on_device([1.0] * 4)
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    summed = xm.all_reduce("sum", on_device([1.0]), groups=CROSSED)
    total = values(summed)
    xm.all_reduce("sum", [base[1:]])
    results = [
        base,
        xm.all_reduce("sum", tensor.int(), 0.25),
        xm.reduce_scatter("sum", tensor, 1.0, 0, 4),
        xm.all_gather(tensor, groups=[[0, 1]], pin_layout=False),
        funcol.all_reduce(tensor, "sum", group) + 0,
    ]
    dist.broadcast(tensor, rank % 2, group)
    with pytest.raises(ValueError, match="Invalid reduce op"):
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
    text = hlo(*results, tensor)
    replicas._barrier.wait()
    return total, text, distcompat.report()


@needs_replicas
def test_observing_probes_and_lists_the_repairs_but_changes_no_graph():
    stock = run(observed, 4, on=False, fault="dropped")
    ours = run(observed, 4, fault="dropped", env={"DISTCOMPAT": "observe"})
    assert [one[:2] for one in ours] == [one[:2] for one in stock] and ours[0][0] == [[4]]
    report = ours[0][2]
    names = {name.removeprefix("xla_") for repair in report.repairs for name in repair.fallbacks}
    assert names == {"avg", "broadcast", "expand_groups", "scale", "subgroups", "token", "views"}
    assert all(repair.line.startswith(__file__) for repair in report.repairs)
    assert "would have run" in str(report)


def in_a_world_of_one(rank):
    xm, tensor = xla(), on_device([1.0] * 8, torch.bfloat16)
    with pytest.raises(distcompat.UnsupportedError, match="2 parts for groups of 1 replica"):
        xm.all_to_all(tensor, 0, 0, 2)
    # So neuronx-distributed traces a graph for another machine.
    with mock.patch("torch_xla.runtime.world_size", return_value=4):
        traced = xm.all_reduce("sum", tensor, groups=[[0, 1, 2, 3]])
    return re.findall(r"\((\w+)\[8\].* all-reduce\(", hlo(traced))


@needs_xla
def test_one_replica_refuses_a_wrong_count_and_traces_for_others_in_their_dtype():
    assert run(in_a_world_of_one, 1, threads=False) == [["bf16"]]


def compressed_mesh(rank):
    from distcompat.xla import runtime

    replicas.init(rank, 4)
    dist.all_reduce(on_device([1.0]))  # The probe.
    own = [rank // 2 * 2, rank // 2 * 2 + 1]
    group = dist.new_group(own, pg_options={"xla_pg_options": {"mesh": [[0, 1]]}})
    replicas.values()
    runtime.kind = lambda: "NEURON"
    dist.all_reduce(tensor := on_device([1.0]), group=group)
    return re.findall(r"replica_groups=(\S+),", hlo(tensor))


@needs_replicas
def test_on_neuron_a_mesh_of_only_the_first_group_gives_all_replicas_one_graph():
    assert run(compressed_mesh, 4) == [["{{0,1}}"]] * 4
