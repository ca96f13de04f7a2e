"""For each fallback, the simpler cells that it can turn a cell into, and at what cost."""

import functools
from collections.abc import Iterator

from distcompat.plan.cells import DTYPES, REDUCTIONS, UNCOALESCED, Cell, Collective, Kind, Op
from distcompat.plan.fallback_names import Fallback

Rewrite = tuple[Fallback, Cell, int]
"""A fallback, the cell that it calls, and a cost: 1 for a view, more for copies and traffic."""

_WIDER = {
    "int8": ("int32", "int64"),
    "uint8": ("int32", "int64"),
    "int16": ("int32", "int64"),
    "uint16": ("int32", "int64"),
    "int32": ("int64",),
    "uint32": ("int64",),
    "uint64": ("int64",),
    "float16": ("float32",),
    "bfloat16": ("float32",),
    "float32": ("float64",),
    # Not float16, which holds the values but would round each partial sum a second time.
    **{name: ("float32",) for name in DTYPES if name.startswith("float8")},
}

# The dtype in which AVG sums: one where the sum cannot overflow if the mean does not.
_AVG_SUMS_IN = {
    **{name: wider[0] for name, wider in _WIDER.items()},
    **dict.fromkeys(("int16", "uint16"), "int64"),
    **{name: name for name in ("bfloat16", "float32", "float64", "int64")},
}

_BOOL_OPS = {Op.SUM: Op.MAX, Op.BOR: Op.MAX, Op.PRODUCT: Op.MIN, Op.BAND: Op.MIN}

_LIST_FORMS = {
    Collective.REDUCE_SCATTER_TENSOR: Collective.REDUCE_SCATTER,
    Collective.ALL_GATHER_TENSOR: Collective.ALL_GATHER,
    Collective.GATHER_TENSOR: Collective.GATHER,
    Collective.ALL_TO_ALL_SINGLE: Collective.ALL_TO_ALL,
}
_SINGLE_FORMS = {
    Collective.REDUCE_SCATTER: Collective.REDUCE_SCATTER_TENSOR,
    Collective.ALL_GATHER: Collective.ALL_GATHER_TENSOR,
}


def divides_first(cell: Cell) -> bool:
    """Return whether a cell is an AVG that can be divided in place, then summed in its dtype."""
    is_float = cell.dtype in ("float16", "bfloat16", "float32", "float64")
    return cell.collective is Collective.ALL_REDUCE and cell.op is Op.AVG and is_float


def sums_in_halves(cell: Cell) -> bool:
    """Return whether a cell is an AVG whose sum could overflow even the widest integer dtype."""
    return cell.op is Op.AVG and cell.dtype in ("int64", "uint64")


@functools.cache
def rewrites(cell: Cell, may_divide_first: bool = False) -> tuple[Rewrite, ...]:
    """Return each fallback that can run this cell, with the cell that it calls and its cost.

    The answer is cached, because an unlisted backend is planned again after each late probe.
    """
    return tuple(_rewrites(cell, may_divide_first))


def _rewrites(cell: Cell, may_divide_first: bool) -> Iterator[Rewrite]:
    if may_divide_first and divides_first(cell):
        yield Fallback.AVG, cell._replace(op=Op.SUM), 2
    elif cell.collective is Collective.BARRIER:
        yield Fallback.VIA_ALL_REDUCE, Cell(Collective.ALL_REDUCE, Op.SUM, "float32"), 1
    elif cell.collective in UNCOALESCED:
        yield Fallback.ONE_BY_ONE, Cell(UNCOALESCED[cell.collective], *cell[1:]), 1
    else:
        if cell.collective in REDUCTIONS:
            yield from _reductions(cell)
        else:
            yield from _movements(cell)
        yield from _other_forms(cell)


def cheaper_ending(source: Cell, fallback: Fallback, target: Cell) -> Cell | None:
    """Return an all-reduce to use in place of the reduce-scatter ``target``, or None.

    This is only for a backend whose reduce-scatter is an all-reduce of a copy. If the fallback has
    already copied the input, all-reducing that copy in place saves a second one (see
    benchmarks/choices.py). On any other backend it would double the traffic.
    """
    copies = fallback is Fallback.PREMUL_SUM or (
        fallback in (Fallback.WIDEN, Fallback.AVG) and source.dtype != target.dtype
    )
    if copies and target.collective is Collective.REDUCE_SCATTER_TENSOR:
        return target._replace(collective=Collective.ALL_REDUCE)
    return None


def _reductions(cell: Cell) -> Iterator[Rewrite]:
    collective, op, dtype, trait = cell
    assert op is not None and dtype is not None
    facts = DTYPES[dtype]
    if facts.kind is Kind.COMPLEX:
        yield Fallback.AS_REAL, Cell(collective, op, facts.real, trait), 1
    elif facts.kind is Kind.BOOL:
        yield Fallback.BOOL_AS_UINT8, Cell(collective, _BOOL_OPS.get(op, op), "uint8", trait), 1
    elif op is Op.AVG:
        yield Fallback.AVG, Cell(collective, Op.SUM, _AVG_SUMS_IN[dtype], trait), 2
    elif op is Op.PREMUL_SUM:
        sums_in = "float32" if facts.size == 1 else dtype
        yield Fallback.PREMUL_SUM, Cell(collective, Op.SUM, sums_in, trait), 2
    else:
        for position, wider in enumerate(_WIDER.get(dtype, ())):
            yield Fallback.WIDEN, Cell(collective, op, wider, trait), 4 + position
        if collective is Collective.ALL_REDUCE and _has_arithmetic(dtype):
            yield Fallback.GATHER_FOLD, Cell(Collective.ALL_GATHER_TENSOR, None, dtype), 20
    if collective is not Collective.ALL_REDUCE:
        yield Fallback.VIA_ALL_REDUCE, Cell(Collective.ALL_REDUCE, op, dtype), 6


def _has_arithmetic(dtype: str) -> bool:
    """Return whether torch can compute in a dtype.

    On float8 and the wide unsigned integers, torch can do little more than convert.
    """
    return not dtype.startswith(("float8", "uint16", "uint32", "uint64"))


def _movements(cell: Cell) -> Iterator[Rewrite]:
    """Yield the rewrites of a collective that only moves data."""
    collective, _, dtype, trait = cell
    if dtype != "uint8":
        yield Fallback.AS_BYTES, Cell(collective, None, "uint8", trait), 1
    elif collective is Collective.BROADCAST:
        yield Fallback.VIA_ALL_REDUCE, Cell(Collective.ALL_REDUCE, Op.SUM, dtype), 10
    elif collective is Collective.ALL_TO_ALL_SINGLE:
        yield Fallback.VIA_BROADCAST, Cell(Collective.BROADCAST, None, dtype), 60
    if collective in (Collective.ALL_GATHER, Collective.GATHER, Collective.SCATTER):
        yield Fallback.VIA_BROADCAST, Cell(Collective.BROADCAST, None, dtype), 10


def _other_forms(cell: Cell) -> Iterator[Rewrite]:
    """Yield the rewrite between a collective's list form and its single-tensor form."""
    if cell.collective in _LIST_FORMS:
        yield Fallback.AS_LIST, Cell(_LIST_FORMS[cell.collective], *cell[1:]), 3
    elif cell.collective is Collective.ALL_TO_ALL:
        yield Fallback.AS_SINGLE, Cell(Collective.ALL_TO_ALL_SINGLE, *cell[1:]), 4
    elif cell.collective in _SINGLE_FORMS and cell.trait is None:
        yield Fallback.AS_SINGLE, Cell(_SINGLE_FORMS[cell.collective], *cell[1:]), 4
