"""The numbers that the probe reduces, and their results in plain Python."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from distcompat.plan.calls import TORCH_DTYPES
from distcompat.plan.cells import DTYPES, SUMS, Kind, Op

Number = Any

# The factors of PREMUL_SUM differ by rank. None is 1, which would pass a backend that ignores them.
_FACTORS = (2.0, 0.25, 4.0)

_RANKS = 3

_FOLDS: dict[Op, Callable[[Number, Number], Number]] = {
    Op.PRODUCT: operator.mul,
    Op.MIN: min,
    Op.MAX: max,
    Op.BAND: operator.and_,
    Op.BOR: operator.or_,
    Op.BXOR: operator.xor,
}


def factor(rank: int) -> float:
    return _FACTORS[rank % len(_FACTORS)]


def operands(op: Op, dtype: str, rank: int, size: int, positions: range) -> list[Number]:
    """Return the values that a rank contributes to a reduction at these positions.

    Only three ranks contribute a real value at each position, so that no result overflows however
    large the group. Which three they are changes with the position. Every other rank contributes a
    value that leaves the result unchanged.
    """
    columns = _columns(dtype, op is Op.AVG)
    values = []
    for position in positions:
        column, holders = columns[position % len(columns)], _holders(position, size)
        if rank in holders:
            values.append(column[holders.index(rank)])
        elif op in (*SUMS, Op.BXOR):
            values.append(0)
        else:
            values.append(1 if op is Op.PRODUCT else column[rank % _RANKS])
    return values


def _holders(position: int, size: int) -> list[int]:
    """Return the ranks that contribute a real value at this position."""
    if size <= _RANKS:
        return list(range(size))
    # Start from the last rank, so that it counts even in a trial that has only one position.
    return [(_RANKS * position + slot - 1) % size for slot in range(_RANKS)]


def results(op: Op, dtype: str, size: int, positions: range) -> list[Number]:
    """Return the expected results at these positions, at a cost independent of ``size``."""
    columns = _columns(dtype, op is Op.AVG)
    return [
        _result(op, DTYPES[dtype].kind, columns[at % len(columns)][:size], _holders(at, size), size)
        for at in positions
    ]


def _result(op: Op, kind: Kind, values: list[Number], holders: list[int], size: int) -> Number:
    if op in _FOLDS:
        return functools.reduce(_FOLDS[op], values)
    if op is Op.PREMUL_SUM:
        return sum(map(operator.mul, values, map(factor, holders)))
    total = sum(values)
    if op is Op.SUM:
        return int(total > 0) if kind is Kind.BOOL else total
    if kind is Kind.FLOAT:
        return total / size
    return abs(total) // size * (-1 if total < 0 else 1)


def tolerance(dtype: str, size: int) -> float:
    """Return the relative tolerance for a result.

    It leaves room for rounding after each of a few additions, but not for the result of another op.
    """
    facts = DTYPES[dtype]
    if facts.kind is not Kind.FLOAT:
        return 0
    # NCCL's AVG multiplies each value by 1 / size, which it has rounded too.
    return min(0.4, math.ldexp(2 if size <= _RANKS else 4, -facts.mantissa))


@functools.cache
def _columns(dtype: str, is_mean: bool) -> list[list[Number]]:
    """Return the values of the three contributing ranks at each position.

    The values are chosen so that no two ops give the same result at every position.
    """
    facts = DTYPES[dtype]
    if facts.kind is Kind.BOOL:
        return [[1, 1, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 1, 1], [0, 0, 0], [1, 0, 1]]
    small = [[6, 3, 5], [1, 6, 2], [3, 7, 1], [5, 2, 7]]
    if facts.kind is Kind.FLOAT:
        # The last column needs every bit of the mantissa.
        wanted = [*small, [-2, -3, -0.5], [-6, 1, -1.5], [4 / 3, 0.7, 1.1]]
        # Add values whose mean fits the dtype although their sum does not. Leave that out for
        # dtypes with float32's range, where no job has such values.
        if is_mean and (largest := torch.finfo(TORCH_DTYPES[dtype]).max) < 1e38:
            wanted[3] = [0.625 * largest, 0.875 * largest, 0.75 * largest]
        exact = torch.tensor(wanted, dtype=torch.float64, device="cpu")
        return list(exact.to(TORCH_DTYPES[dtype]).double().tolist())
    top = 1 << (8 * facts.size - 1)
    high = [top // 8 + 1, 1, 2]  # Too many bits for a narrower integer, or for a float.
    if is_mean:  # The mean fits where the sum does not.
        most = top if facts.kind is Kind.SIGNED else 2 * top
        small[3] = [most // 8 * 5, most // 8 * 7, most // 8 * 6]
    if facts.kind is Kind.SIGNED:
        return [*small, high, [-7, 2, -2], [3, -4, 5]]
    return [*small, high, [top + 2, 1, 1], [2, 9, 4]]
