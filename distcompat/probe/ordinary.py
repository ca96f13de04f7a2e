"""Chooses the few ordinary trials that run on the job's own group, and infers the other verdicts.

A rare call may hang or abort a backend, and unlike a private group, this one cannot be abandoned.
"""

from collections.abc import Callable, Iterable, Iterator

from distcompat.faults.coverage import COMMON_DTYPES
from distcompat.faults.traits import BackendTraits
from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    POINT_TO_POINT,
    UNCOALESCED,
    Cell,
    Collective,
    Grid,
    Kind,
    Op,
    TensorTrait,
)
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import Status, Verdict, Verdicts, doubt, worst
from distcompat.probe import selection
from distcompat.probe.cases import Trial
from distcompat.probe.selection import LARGE, ODD

MOST_CHECKS = 10
"""The most calls to spend on checking fallbacks. This keeps the whole probe below 100 calls."""

_ALL_REDUCE, _REDUCE_SCATTER = Collective.ALL_REDUCE, Collective.REDUCE_SCATTER_TENSOR
_ALL_GATHER, _BROADCAST = Collective.ALL_GATHER_TENSOR, Collective.BROADCAST
_COLLECTIVES = (
    *(_ALL_REDUCE, _REDUCE_SCATTER, _ALL_GATHER, _BROADCAST),
    *(Collective.REDUCE_SCATTER, Collective.ALL_GATHER),
)
_OPS = (None, Op.SUM, Op.AVG, Op.PREMUL_SUM, Op.MIN, Op.MAX)


def _cells(collective: Collective, ops: str, dtypes: str) -> list[Cell]:
    named: list[Op | None] = [Op(op) for op in ops.split()] or [None]
    return [Cell(collective, op, dtype) for dtype in dtypes.split() for op in named]


OPENING = [
    Cell(_ALL_REDUCE, Op.SUM, "float32"),
    Cell(_BROADCAST, None, "float32"),
    Cell(_ALL_GATHER, None, "float32"),
    Cell(Collective.ALL_GATHER, None, "uint8"),
]
"""The first trials. If all are refused, the backend has failed to connect, and the probe stops."""

_AT_BOTH_SIZES = [
    *OPENING,
    *_cells(_ALL_REDUCE, "AVG PREMUL_SUM MIN MAX", "float32"),
    *_cells(_ALL_REDUCE, "SUM AVG PREMUL_SUM", "bfloat16"),
    *_cells(_ALL_REDUCE, "SUM AVG", "float16"),
    *_cells(_ALL_REDUCE, "SUM", "float64"),
    *_cells(_ALL_REDUCE, "SUM MIN MAX", "int32 int64"),
    *_cells(_ALL_REDUCE, "MAX", "uint8"),
    *_cells(_REDUCE_SCATTER, "SUM AVG PREMUL_SUM", "float32 bfloat16"),
    *_cells(_REDUCE_SCATTER, "SUM", "float16"),
    *_cells(_ALL_GATHER, "", "bfloat16 uint8"),
    *_cells(Collective.ALL_GATHER, "", "int64"),
    *_cells(_BROADCAST, "", "int64 uint8"),
]
# Send and recv are never tried, so these stand for them.
_MOVED_DTYPES = _cells(_BROADCAST, "", "bfloat16 float16 float64 int32 bool")
# These are tried only on a backend that gets no late trials.
_FURTHER = [
    *_cells(_ALL_REDUCE, "AVG", "int32 int64"),
    *_cells(_ALL_REDUCE, "SUM", "int8 uint8 bool"),
    *_cells(_ALL_REDUCE, "PREMUL_SUM", "float16"),
    *_cells(_ALL_REDUCE, "MAX", "bfloat16"),
    *_cells(_REDUCE_SCATTER, "MIN MAX", "float32"),
    *_cells(Collective.REDUCE_SCATTER, "SUM AVG", "float32"),
]
_STACKED = Cell(_ALL_GATHER, trait=TensorTrait.STACKED)


def trials(size: int, traits: BackendTraits) -> list[Trial]:
    """Return the start-up trials for a group of ``size`` ranks."""
    once = [*_MOVED_DTYPES, _STACKED]
    if traits.catalogue_decides:
        once += _FURTHER
    found = [Trial(cell, ODD) for cell in (*_AT_BOTH_SIZES, *once)]
    found += [Trial(cell, 1) for cell in _AT_BOTH_SIZES]  # See xccl-avg-divides-twice.
    found.append(Trial(OPENING[0], 0))
    if size == 1:
        scaled = [cell for cell in _AT_BOTH_SIZES if _is_scaled(cell)]
        found += [Trial(cell, LARGE) for cell in scaled if cell.dtype == "float32"]
    return found


def late_trials(cell: Cell, size: int) -> list[Trial]:
    """Return the trials for a cell that the job is about to use."""
    if cell.dtype is None:
        op = Op.SUM if cell.collective is Collective.REDUCE_SCATTER else None
        return [Trial(cell._replace(op=op), ODD)]
    found = [Trial(cell, ODD), Trial(cell, 1)]
    if size == 1 and _is_scaled(cell):
        found.append(Trial(cell, _tail_length(cell)))
    return found


def _is_scaled(cell: Cell) -> bool:
    return cell.op in (Op.AVG, Op.PREMUL_SUM)


def _tail_length(cell: Cell) -> int:
    """Return a number of elements that is just over 16 KiB, which shows nccl-one-rank-tail."""
    return (LARGE - 1) * 4 // DTYPES[str(cell.dtype)].size + 1


def is_ordinary(cell: Cell) -> bool:
    """Return whether a cell is common enough to be safe to try on the job's own group."""
    return (
        cell.collective in _COLLECTIVES
        and cell.op in _OPS
        and cell.dtype in COMMON_DTYPES
        and cell.trait is None
    )


def checks(plan: Plan, size: int, may_call: Callable[[Cell], bool], most: int) -> list[Trial]:
    """Return trials of the routes that end in an ordinary call, making at most ``most`` calls."""
    cells = [
        cell
        for cell, route in plan.routes.items()
        if cell.collective in _COLLECTIVES and cell.dtype in COMMON_DTYPES and cell.trait is None
        if is_ordinary(route[-1].target) and may_call(cell) and may_call(route[-1].target)
    ]
    found = []
    for trial in selection.covering(plan, cells):
        if (cost := calls_in(plan, trial, size)) <= most:
            found.append(trial)
            most -= cost
    return found


def calls_in(plan: Plan, trial: Trial, size: int) -> int:
    """Return how many backend calls a trial makes when it runs through its route."""
    is_relayed = any(step.fallback is Fallback.VIA_BROADCAST for step in plan.routes[trial.cell])
    return size if is_relayed else 1


def precautions(grid: Grid, traits: BackendTraits) -> dict[Cell, Verdict]:
    """Return verdicts that send calls we cannot try through a fallback, just in case.

    These are for backends whose faults the catalogue may not know. A tensor's layout differs by
    rank, and only two ranks take part in a send, so neither can be tried on all ranks at once.
    Their fallbacks, a contiguous copy and a view as bytes, are local and always right.
    """
    if traits.catalogue_decides:
        return {}
    copied = Verdict(Status.DISTRUSTED, "not tried, so it gets a contiguous copy")
    viewed = Verdict(Status.DISTRUSTED, "not tried, so it goes as bytes")
    found = {}
    for cell in grid.cells():
        if cell.trait in LAYOUTS:
            found[cell] = copied
        elif cell.op is None and cell.dtype is not None and cell.dtype not in COMMON_DTYPES:
            found[cell] = viewed
    return found


def conclude(grid: Grid, results: Iterable[tuple[Trial, Verdict]]) -> dict[Cell, Verdict]:
    """Return the verdicts on the cells that were tried, and on those that can be inferred."""
    tried: dict[Cell, Verdict] = {}
    for trial, verdict in results:
        tried[trial.cell] = worst([tried.get(trial.cell, verdict), verdict])
    # A dtype that cannot even be summed says nothing about another op.
    summed = [c.dtype for c in tried if c[:2] == (_ALL_REDUCE, Op.SUM) and not tried[c].is_gap]
    verdicts = dict(tried)
    for cell in grid.cells():
        is_open = cell not in tried and cell.dtype is not None
        if is_open and (inferred := _inferred(cell, tried, summed)):
            verdicts[cell] = inferred
    return verdicts


def _inferred(cell: Cell, tried: Verdicts, summed: list[str | None]) -> Verdict | None:
    """Infer an untried cell's verdict from similar trials, or return None if they do not settle it.

    The cell is distrusted if its op, dtype or collective has failed, and native if all have passed.
    """
    single = cell._replace(collective=UNCOALESCED.get(cell.collective, cell.collective))
    stand_ins = [
        next((c for c in candidates if c in tried), None)
        for candidates in _alike(single, tried, summed)
    ]
    for stand_in in stand_ins:
        if stand_in is not None and tried[stand_in].is_gap:
            return doubt(f"not tried, and {stand_in} is {tried[stand_in].status}", stand_in)
    if single != cell or cell.collective in POINT_TO_POINT or None in stand_ins:
        return None
    closest = stand_ins[0]
    assert closest is not None
    return tried[closest].inferred_from(closest)


def _alike(cell: Cell, tried: Verdicts, summed: list[str | None]) -> Iterator[list[Cell]]:
    """Yield lists of cells that can stand for this one's op, dtype and collective, best first."""
    collective, op, dtype, _ = cell
    if op is None:
        yield [cell, Cell(_BROADCAST, None, dtype)]
        yield [Cell(collective, None, name) for name in ("float32", "uint8")]
        return
    same_kind = [name for name in summed if _is_float(name) == _is_float(dtype)]
    same_op = [Cell(c, op, name) for name in same_kind for c in (collective, _ALL_REDUCE)]
    gaps_first = sorted((c for c in same_op if c in tried), key=lambda c: not tried[c].is_gap)
    yield [cell, Cell(_ALL_REDUCE, op, dtype), *gaps_first]
    yield [Cell(collective, Op.SUM, dtype), Cell(_ALL_REDUCE, Op.SUM, dtype)]
    yield [Cell(collective, op, "float32"), Cell(collective, Op.SUM, "float32")]


def _is_float(dtype: str | None) -> bool:
    return DTYPES[str(dtype)].kind in (Kind.FLOAT, Kind.COMPLEX)
