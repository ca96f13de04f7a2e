"""Chooses the trials of gloo's probe and of the doctor's, and infers the other verdicts."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from distcompat.plan.cells import (
    BITWISE,
    DTYPES,
    LAYOUTS,
    POINT_TO_POINT,
    REDUCE_SCATTERS,
    REDUCTIONS,
    SUMS,
    UNCOALESCED,
    Cell,
    Collective,
    Grid,
    Op,
    TensorTrait,
)
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan, Route
from distcompat.plan.rewrites import rewrites
from distcompat.plan.verdicts import UNTESTED, Status, Verdict, Verdicts, doubt, worst
from distcompat.probe.cases import Trial

ODD = 7
LARGE = 4097  # Just over 16 KiB of float32: the first size with nccl-one-rank-tail.
_CUBE = 8  # 2 x 2 x 2, for a transposed tensor.
_ROOTED_LISTS = (Collective.GATHER, Collective.GATHER_TENSOR, Collective.SCATTER)
_TRIED_IN_FULL = (Collective.ALL_REDUCE, Collective.BROADCAST)
"""The collectives of which start-up tries every cell. Of the others, it tries a sample."""

_TRAINING = ("float32", "bfloat16", "float16", "float64")
_TRAINING_CALLS = (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER_TENSOR)
_COMMON = (*_TRAINING, "int8", "uint8", "int32", "int64", "bool", None)

# Backends treat these rare dtypes alike, so elsewhere one of each family stands for the rest.
_FAMILY = {
    **{name: "float8_e4m3fn" for name in DTYPES if name.startswith(("float8", "float4"))},
    **dict.fromkeys(("uint16", "uint32", "uint64"), "uint16"),
    **dict.fromkeys(("complex64", "complex128"), "complex64"),
}
# Creating one of these makes torch print a warning, which Python cannot always catch.
EXPERIMENTAL = ("complex32", "bcomplex32")

# The other fallbacks do the same thing whatever the dtype or the op.
_BY_DTYPE = (Fallback.AVG, Fallback.PREMUL_SUM, Fallback.WIDEN, Fallback.GATHER_FOLD)
_BY_OP = (Fallback.WIDEN, Fallback.GATHER_FOLD, Fallback.BOOL_AS_UINT8)


class Scope(NamedTuple):
    """Which cells a probe may try."""

    grid: Grid
    ranks: int
    thorough: bool
    """Whether to try every cell. Otherwise a sample is tried, and the rest are inferred."""
    skip_risky: bool
    """Whether to leave out the calls that have hung or crashed accelerator backends."""
    avoided: tuple[Collective, ...] = ()
    never: frozenset[Cell] = frozenset()
    """Cells not to try, because they would abort or hang, or the device lacks their dtype."""

    def allows(self, cell: Cell) -> bool:
        if cell.collective in self.avoided or cell in self.never:
            return False
        if cell.trait is TensorTrait.STACKED and cell.collective in REDUCE_SCATTERS:
            return False  # It aborts the process: gloo-no-stacked-parts.
        if cell.dtype in EXPERIMENTAL or (cell.collective in POINT_TO_POINT and self.ranks == 1):
            return False
        return not (self.skip_risky and _is_risky(cell))


def _is_risky(cell: Cell) -> bool:
    """Return whether calls of this kind have hung or crashed an accelerator's backend."""
    # NCCL's all-to-all can refuse a dtype after opening a batch, which then stays open.
    moves_a_rare_dtype = (
        cell.op is None and cell.collective not in _TRIED_IN_FULL and cell.dtype not in _COMMON
    )
    return (
        cell.collective in (*UNCOALESCED, *POINT_TO_POINT, Collective.BARRIER)
        or cell.trait is TensorTrait.UNEVEN
        or moves_a_rare_dtype
        or (cell.trait is not None and cell.collective in _ROOTED_LISTS)
    )


TIERS = 3


@functools.lru_cache(maxsize=2)
def tiers(scope: Scope) -> list[list[Trial]]:
    """Return the trials in three tiers: what training needs, the other dtypes, and the rest.

    The tiers run in that order, so that a hang does not lose the results of an earlier tier.
    """
    found: list[list[Trial]] = [[] for _ in range(TIERS)]
    rare = (*UNCOALESCED, *POINT_TO_POINT, Collective.BARRIER)
    for cell in scope.grid.cells():
        # A recv is tried with its send.
        if cell.collective is not Collective.RECV and scope.allows(cell):
            if cell.trait or cell.collective in rare:
                tier = 2
            else:
                tier = 0 if cell.dtype in _TRAINING else 1
            found[tier].extend(_trials(cell, scope))
    return found


def _trials(cell: Cell, scope: Scope) -> Iterator[Trial]:
    """Yield a cell's trials, one for each size at which it is to be tried."""
    thorough = scope.thorough
    if cell.trait is not None:
        op = Op.SUM if cell.collective in REDUCTIONS else None
        yield Trial(cell._replace(op=op), _CUBE if cell.trait is TensorTrait.TRANSPOSED else ODD)
        return
    if thorough or cell.collective in _TRIED_IN_FULL or _in_sample(cell):
        yield Trial(cell, ODD)
    if cell.dtype is not None and (thorough or _also_tiny(cell)):
        yield Trial(cell, 1)
    if cell.collective is Collective.ALL_REDUCE and cell.dtype == "float32" and cell.op in SUMS:
        yield Trial(cell, 0)
    is_scaled = cell.op in (Op.AVG, Op.PREMUL_SUM) and cell.dtype == "float32"
    if scope.ranks == 1 and is_scaled and cell.collective not in UNCOALESCED:
        yield Trial(cell, LARGE)


def _also_tiny(cell: Cell) -> bool:
    """Return whether a cell is also tried with a single element.

    Backends have separate code for small messages, as xccl-avg-divides-twice shows.
    """
    if cell.collective in _TRAINING_CALLS and cell.dtype in _TRAINING and cell.op in SUMS:
        return True
    if (
        cell.collective in _TRIED_IN_FULL
        and cell.dtype in _COMMON
        and cell == _representative(cell)
    ):
        return True
    return cell == _reference(cell) and cell.collective not in UNCOALESCED


def _reference(cell: Cell) -> Cell:
    """Return the cell that stands for this op on this collective: on float32, or else on int32."""
    if cell.dtype is None:
        return cell
    return Cell(cell.collective, cell.op, "int32" if cell.op in BITWISE else "float32", cell.trait)


def _in_sample(cell: Cell) -> bool:
    """Return whether a cell is in the sample that start-up tries."""
    if cell == _reference(cell):
        return True
    if cell.collective in UNCOALESCED:
        return False
    if cell.dtype in _FAMILY:
        return cell.dtype == _FAMILY[cell.dtype] and cell.op in (None, Op.SUM)
    return cell.op in (None, *SUMS) or cell == _representative(cell)


def _representative(cell: Cell) -> Cell:
    """Return the cell that stands for this dtype on this collective.

    Its op is SUM, except on bool, where SUM has faults of its own (gloo-bool-sum-wraps).
    """
    dtype = _FAMILY.get(str(cell.dtype), cell.dtype)
    op = cell.op and (Op.MAX if dtype == "bool" else Op.SUM)
    return Cell(cell.collective, op, dtype)


def conclude(grid: Grid, tried: Iterable[tuple[Trial, Verdict]]) -> dict[Cell, Verdict]:
    """Return a verdict for every cell, given the results of the trials.

    A cell that was not tried is native only if both its op and its dtype have passed.
    """
    measured: dict[Cell, Verdict] = {}
    by_size: dict[int, dict[Cell, Verdict]] = {0: {}, 1: {}, LARGE: {}}
    for trial, verdict in tried:
        cell = trial.cell if trial.cell.trait is None else trial.cell._replace(op=None)
        by_size.get(trial.length, measured)[cell] = verdict
    only_there = {
        size: {c for c, v in found.items() if v.is_gap and not measured[c].is_gap}
        for size, found in by_size.items()
    }
    for found in by_size.values():
        measured |= {cell: worst([measured[cell], verdict]) for cell, verdict in found.items()}
    verdicts: dict[Cell, Verdict] = {}
    for cell in grid.cells():  # A cell comes after those that its verdict is inferred from.
        verdict = measured.get(cell) or _inferred(cell, measured, verdicts)
        for size, failing in only_there.items():
            if failing and not verdict.is_gap and cell not in by_size[size]:
                single = cell._replace(collective=UNCOALESCED.get(cell.collective, cell.collective))
                similar = single if single in failing else _reference(single)
                if similar in failing:
                    verdict = doubt(f"a similar call fails at size {size or 1}", similar)
        verdicts[cell] = verdict
    return verdicts


def _inferred(cell: Cell, measured: Verdicts, known: Verdicts) -> Verdict:
    """Infer the verdict on an untried cell from the measured ones and those inferred so far."""

    def at(other: Cell) -> Verdict:
        return (measured.get(other) or known.get(other, UNTESTED)).inferred_from(other)

    if cell.collective is Collective.RECV:
        return at(cell._replace(collective=Collective.SEND))
    if cell.dtype in EXPERIMENTAL:
        # The fallback is a view as another dtype, which is free, so any doubt is reason to use it.
        return _doubt(cell._replace(op=cell.op and Op.SUM, dtype="int16"), at)
    is_sendable = cell.collective is Collective.SEND and at(_reference(cell)) is UNTESTED
    if cell.trait in LAYOUTS or is_sendable:
        return _doubt(cell._replace(collective=Collective.BROADCAST), at)
    if cell.trait is not None or cell.dtype is None:
        return UNTESTED
    if cell.collective in UNCOALESCED:
        return _cause(
            at(cell._replace(collective=UNCOALESCED[cell.collective])), at(_reference(cell))
        )
    verdict = _cause(at(_representative(cell)), at(_reference(cell)))
    # All-reduce and broadcast are tried in full, so they show a fault that only this op on this
    # dtype has.
    twin = cell._replace(collective=Collective.ALL_REDUCE if cell.op else Collective.BROADCAST)
    explained = at(_representative(twin)).is_gap or at(_reference(twin)).is_gap
    if verdict.is_gap or (explained and verdict.status is Status.NATIVE):
        return verdict
    return _doubt(twin, at) if at(twin).is_gap else verdict


def _doubt(similar: Cell, at: Callable[[Cell], Verdict]) -> Verdict:
    """Return a distrusted verdict if the given similar cell is a gap, and `UNTESTED` if not."""
    if at(similar).is_gap:
        return doubt(f"not tried, and {similar.collective} has a similar gap", similar)
    return UNTESTED


def _cause(*verdicts: Verdict) -> Verdict:
    """Return the first refusal among the verdicts, or else the worst of them.

    A call that is refused for one reason never gets the chance to be wrong for another.
    """
    return next((v for v in verdicts if v.status is Status.REFUSED), None) or worst(verdicts)


def verification(plan: Plan, scope: Scope) -> list[Trial]:
    """Return the trials that check a plan's routes: one for each if thorough, or else a sample."""
    cells = [c for c in plan.routes if c.collective is not Collective.RECV and scope.allows(c)]
    return [Trial(cell, ODD) for cell in cells] if scope.thorough else covering(plan, cells)


def covering(plan: Plan, cells: list[Cell]) -> list[Trial]:
    """Return a few trials that between them run each fallback in every way these cells need."""
    features = {cell: _features(cell, plan.routes[cell]) for cell in cells}
    seen: set[object] = set()
    trials = []
    for least in (3, 2, 1):  # Taking first the cells that cover most needs fewer trials.
        for cell, covered in features.items():
            if len(covered - seen) >= least:
                seen |= covered
                trials.append(Trial(cell, ODD))
    return trials


def _features(cell: Cell, route: Route) -> set[object]:
    """Return what a route exercises: each fallback with its collective, and its dtype or op."""
    features: set[object] = set()
    for fallback, target in route:
        features.add((fallback, cell.collective, cell.trait))
        if fallback in _BY_DTYPE:
            features.add((fallback, _FAMILY.get(str(cell.dtype), cell.dtype)))
        if fallback in _BY_OP:
            features.add((fallback, cell.op))
        cell = target
    return features


def to_blame(plan: Plan, failed: set[Cell]) -> set[tuple[Cell, Fallback]]:
    """Return the first step of each failed route, unless a later step's own route failed too."""
    return {
        (cell, plan.routes[cell][0].fallback)
        for cell in failed
        if not any(step.target in failed for step in plan.routes[cell])
    }


def all_fallbacks(cells: Iterable[Cell]) -> frozenset[tuple[Cell, Fallback]]:
    """Return every pair of one of these cells and a fallback that could run it."""
    return frozenset((cell, fallback) for cell in cells for fallback, _, _ in rewrites(cell))


def shared_failure(tried: Iterable[tuple[Trial, Verdict]]) -> Verdict | None:
    """Return the first verdict if every trial that needs data to move has failed, or else None.

    Such a backend is not working at all, so its verdicts say nothing about particular calls.
    """
    needing = [
        verdict
        for (cell, length), verdict in tried
        if length > 1 and cell.collective is not Collective.BARRIER and cell.dtype != "bool"
    ]
    return needing[0] if needing and all(verdict.is_gap for verdict in needing) else None
