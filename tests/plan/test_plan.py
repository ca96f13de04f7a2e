"""The pure parts: who probes what, and which fallbacks follow from which verdicts."""

import dataclasses
import random

import pytest
import torch

from distcompat.c10d.spelling import LOCAL_GRID
from distcompat.plan.cells import DTYPES, MEANINGFUL, Cell, Collective, Grid, Kind, Op, TensorTrait
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import make_plan
from distcompat.plan.verdicts import NATIVE, Status, Verdict, verdict_of
from distcompat.probe import arithmetic, selection
from distcompat.probe.cases import Case
from distcompat.probe.config import RankInfo, configure

pytestmark = pytest.mark.stack_independent

GRID = Grid(tuple(Collective), tuple(DTYPES))
HEALTHY = dict.fromkeys(GRID.cells(), NATIVE)
REFUSED = Verdict(Status.REFUSED, "no")


@pytest.mark.parametrize("verdict", [NATIVE, Verdict(Status.UNTESTED)])
def test_nothing_is_wrapped_without_a_gap(verdict):
    plan = make_plan("any", "cpu", dict.fromkeys(GRID.cells(), verdict))
    assert not plan.wrapped
    assert not plan.routes


@pytest.mark.parametrize("seed", range(10))
def test_a_route_ends_in_a_call_that_the_backend_gets_right_and_uses_nothing_skipped(seed):
    generator = random.Random(seed)
    verdicts = {cell: generator.choice([NATIVE, REFUSED]) for cell in GRID.cells()}
    names = generator.sample(list(Fallback), 4)
    plan = make_plan("any", "cpu", verdicts, frozenset(names[:2]), frozenset(names[2:]))
    for route in plan.routes.values():
        assert verdict_of(verdicts, route[-1].target) == NATIVE
        assert not {step.fallback for step in route} & set(names[2:])
    assert all(plan.touches(c) for c, v in verdicts.items() if v.is_gap and c.trait is None)


def test_a_suspected_gap_without_a_fallback_runs_natively_and_a_measured_one_does_not():
    send = Cell(Collective.SEND, None, "uint8")
    assert make_plan("any", "cpu", HEALTHY | {send: REFUSED}).broken == {send}
    assert not make_plan("any", "cpu", HEALTHY | {send: Verdict(Status.DISTRUSTED)}).wrapped


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_no_two_ops_share_an_answer(ranks):
    for dtype in LOCAL_GRID.dtypes:
        if DTYPES[dtype].kind in (Kind.SIGNED, Kind.UNSIGNED, Kind.FLOAT):
            ops = MEANINGFUL[DTYPES[dtype].kind]
            answers = {tuple(arithmetic.results(op, dtype, ranks, range(7))) for op in ops}
            assert len(answers) == len(ops)


def test_every_integer_mean_is_tried_where_the_sum_does_not_fit():
    for dtype, facts in DTYPES.items():
        if facts.kind in (Kind.SIGNED, Kind.UNSIGNED):
            limit = 1 << 8 * facts.size - (facts.kind is Kind.SIGNED)
            assert 2 * max(arithmetic.results(Op.AVG, dtype, 2, range(7))) > limit, dtype


def test_an_accelerator_is_never_given_a_call_that_has_crashed_one():
    tiers = selection.tiers(selection.Scope(LOCAL_GRID, 2, thorough=True, skip_risky=True))
    for trial in (trial for tier in tiers for trial in tier):
        cell, call = trial.cell, Case(trial, 0, 2, torch.device("cpu")).call
        assert all(tensor.numel() for tensor in call.tensors)
        assert cell.trait is not TensorTrait.UNEVEN
        assert "coalesced" not in cell.collective
        assert cell.collective not in ("send", "recv")


@pytest.mark.parametrize(
    ("backend", "skip", "ending"),
    [("gloo", [], ["via_all_reduce"]), ("gloo", ["via_all_reduce"], []), ("nccl", [], [])],
)
def test_only_gloo_all_reduces_the_scaled_copy_of_a_reduce_scatter(backend, skip, ending):
    verdicts = {cell: REFUSED if cell.op in (Op.PREMUL_SUM, Op.AVG) else NATIVE for cell in HEALTHY}
    routes = make_plan(backend, "cpu", verdicts, skip=frozenset(skip)).routes
    for op, expected in [(Op.PREMUL_SUM, ["premul_sum", *ending]), (Op.AVG, ["avg"])]:
        route = routes[Cell(Collective.REDUCE_SCATTER_TENSOR, op, "float32")]
        assert [step.fallback for step in route] == expected


def test_the_cheaper_ending_is_dropped_where_its_fallback_failed_the_probe():
    verdicts = {cell: REFUSED if cell.op is Op.PREMUL_SUM else NATIVE for cell in HEALTHY}
    cell = Cell(Collective.REDUCE_SCATTER_TENSOR, Op.PREMUL_SUM, "float32")
    withdrawn = {(cell._replace(op=Op.SUM), "via_all_reduce")}
    route = make_plan("gloo", "cpu", verdicts, withdrawn=withdrawn).routes[cell]
    assert [step.fallback for step in route] == ["premul_sum"]


def infos(count, per_host=4, **changes):
    base = RankInfo("1", {"torch": "2"}, "", False, {}, [], [], [], [])
    return {
        rank: dataclasses.replace(
            base,
            host=f"node{rank // per_host}",
            **{name: change(rank) for name, change in changes.items()},
        )
        for rank in range(count)
    }


def test_three_ranks_on_two_hosts_probe_however_large_the_job():
    assert configure(infos(4096), range(4096)).teams == [[0, 1, 4]]
    assert configure(infos(4), range(4)).teams == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("identity", "is_probed"),
    [
        (lambda rank: str(rank % 4), True),
        (lambda rank: "0", False),  # Started, but no rank has called set_device.
        (lambda rank: None if rank == 5 else str(rank), False),
    ],
)
def test_an_accelerator_is_probed_only_when_each_rank_has_one_of_its_own(identity, is_probed):
    given = infos(8, devices=lambda rank: {"cpu": "None", "cuda": identity(rank)})
    assert configure(given, range(8)).devices == ["cpu", "cuda"][: 1 + is_probed]
