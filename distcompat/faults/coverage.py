"""Predicates on cells, shared by the ``covers`` fields of several vendors' faults."""

from collections.abc import Callable, Collection

from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    REDUCE_SCATTERS,
    REDUCTIONS,
    Cell,
    Collective,
    Kind,
    Op,
    TensorTrait,
)

Covers = Callable[[Cell], bool]

COMMON_DTYPES = frozenset(
    ("float16", "bfloat16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool")
)


def ops(*wanted: Op) -> Covers:
    return lambda cell: cell.op in wanted


def dtypes_other_than(mapped: Collection[str]) -> Covers:
    return lambda cell: cell.dtype is not None and cell.dtype not in mapped


def layouts(cell: Cell) -> bool:
    return cell.trait in LAYOUTS


def float8_reductions(cell: Cell) -> bool:
    return cell.collective in REDUCTIONS and str(cell.dtype).startswith("float8")


def scaling_reduce_scatters(cell: Cell) -> bool:
    """Match reduce-scatters with AVG or PREMUL_SUM on floating-point or complex numbers."""
    return (
        cell.collective in REDUCE_SCATTERS
        and cell.op in (Op.AVG, Op.PREMUL_SUM)
        and DTYPES[str(cell.dtype)].kind in (Kind.FLOAT, Kind.COMPLEX)
    )


def is_integer(cell: Cell) -> bool:
    return cell.dtype is not None and DTYPES[cell.dtype].kind in (Kind.SIGNED, Kind.UNSIGNED)


def collectives(*wanted: Collective) -> Covers:
    """Match these collectives with any op and dtype, but not their cells that have a trait."""
    return lambda cell: cell.collective in wanted and cell.trait is None


def uneven(*wanted: Collective) -> Covers:
    return lambda cell: cell.collective in wanted and cell.trait is TensorTrait.UNEVEN
