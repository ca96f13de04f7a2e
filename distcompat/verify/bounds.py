"""Computes the range in which a reduction's result must lie, given every rank's inputs.

No order of the operations can give a result outside these bounds, so there is no false alarm.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.plan.calls import DTYPE_NAMES
from distcompat.plan.cells import DTYPES, SUMS, Kind, Op
from distcompat.verify.digests import integer_like

_FOLDS = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
_ON_BOOLS = {Op.SUM: Op.MAX, Op.PRODUCT: Op.MIN}
_TOP_BIT = -(1 << 63)
_EXTRA_ROUNDINGS = 3
"""Roundings beyond one for each rank: of the factor, of the product with it, and of a last cast."""
_DEVIATIONS = 9
"""Standard deviations that a weighted sum may be off.

The chance of exceeding this is 2 exp(-9^2 / 2), or 5e-18, even if every element has the largest
possible rounding error.
"""


class Bound(NamedTuple):
    """The expected result of a reduction and its tolerance, element by element."""

    expected: Tensor
    slack: Tensor
    """How far a correct result can be from ``expected``."""
    is_known: Tensor
    """False where any result is acceptable, as after an overflow or a NaN."""
    terms: Tensor | None = None
    """Each rank's contribution, if the reduction is a sum of floats."""

    def is_missed_by(self, got: Tensor) -> Tensor:
        """Return a mask of the elements of ``got`` that are outside the bound."""
        if not got.is_floating_point():  # Subtracting integers could overflow.
            return self.is_known & (got != self.expected) & (got != self.expected + self.slack)
        return self.is_known & ~((got - self.expected).abs() <= self.slack)


class Shape(NamedTuple):
    """Upper limits on the runs that make up one block, which its error bound depends on."""

    run_length: int
    roots: float
    """The sum of the square roots of the runs' lengths."""
    additions: int
    """The number of roundings that an element can go through on its way into the block's sum."""


def can_bound(op: Op, dtype: torch.dtype) -> bool:
    """Whether `bound` can say what ``op`` must give for this dtype."""
    facts = DTYPES[DTYPE_NAMES[dtype]]
    if facts.kind is Kind.FLOAT:
        return op not in _FOLDS and not DTYPE_NAMES[dtype].endswith("fnu")  # Those lack a zero.
    is_on_bools = facts.kind is Kind.BOOL and op is Op.AVG
    return facts.kind is not Kind.PACKED and op is not Op.PREMUL_SUM and not is_on_bools


def values(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert recorded bits of ``dtype`` to float64 or int64 values. A uint64 keeps its bits."""
    kind, size = DTYPES[DTYPE_NAMES[dtype]][:2]
    if kind is Kind.FLOAT:
        return words.to(integer_like(dtype)).contiguous().view(dtype).to(torch.float64)
    return words & ((1 << 8 * size) - 1) if kind is Kind.UNSIGNED and size < 8 else words


def bound(op: Op, dtype: torch.dtype, inputs: Tensor, factors: Tensor) -> Bound:
    """Return the bound for reducing ``inputs`` along dimension 0, which indexes the ranks.

    ``inputs`` comes from `values`. ``factors`` holds each rank's PREMUL_SUM factor.
    """
    if not dtype.is_floating_point:
        return _of_integers(op, dtype, inputs)
    if op in SUMS:
        return _of_sum(op, dtype, inputs, factors)
    if op is Op.PRODUCT:
        return _of_product(dtype, inputs)
    expected = inputs.amin(0) if op is Op.MIN else inputs.amax(0)
    slack = torch.full_like(expected, underflow(dtype))
    return Bound(expected, slack, inputs.isfinite().all(0))


def of_weighted_sums(
    op: Op,
    dtype: torch.dtype,
    tables: Sequence[Tensor],
    factors: Tensor,
    shape: Shape,
    sum_dtype: torch.dtype,
) -> Bound:
    """Return the bound for the weighted sums of each block, which we computed in ``sum_dtype``.

    `_of_sum` limits each element's error by a linear form of the inputs' magnitudes, so the same
    form of their norms limits the norm of the errors. The errors do not depend on our random signs.
    So by Hoeffding's inequality, their weighted sum is within `_DEVIATIONS` times that norm.
    """
    sums, norms, largest = tables
    roundoff = unit_roundoff(sum_dtype)
    own_error = shape.additions * roundoff + len(sums) * unit_roundoff(torch.float64)
    # A norm is itself rounded, and the squares in it may underflow.
    usual = norms / shape.roots * (1 + (shape.run_length + shape.additions) * roundoff)
    usual += math.sqrt(torch.finfo(sum_dtype).tiny)
    each = _of_sum(op, dtype, usual, factors, extra=0 if op is Op.SUM else _EXTRA_ROUNDINGS)
    assert each.terms is not None
    # Our own errors do depend on the signs. Both the inputs' sums and the result's have them.
    summed = math.sqrt(shape.run_length) * (2 * each.terms.abs().sum(0) + each.slack)
    slack = shape.roots * (_DEVIATIONS * each.slack + 2 * own_error * summed)
    is_known = excludes_nan(op, dtype, largest, factors)
    is_known &= shape.roots * summed < torch.finfo(sum_dtype).max
    return Bound(_of_sum(op, dtype, sums, factors).expected, slack, is_known)


def excludes_nan(op: Op, dtype: torch.dtype, largest: Tensor, factors: Tensor) -> Tensor:
    """Return where inputs no larger than ``largest`` cannot give a NaN, as by an overflow."""
    if op in (Op.MIN, Op.MAX):
        return ~largest.isnan().any(0)
    return bound(op, dtype, largest if op in SUMS else largest.clamp(min=1), factors).is_known


def unit_roundoff(dtype: torch.dtype) -> float:
    return math.ldexp(0.5, -DTYPES[DTYPE_NAMES[dtype]].mantissa)


def _growth(dtype: torch.dtype, group_size: int, extra: int = _EXTRA_ROUNDINGS) -> float:
    """Return the largest relative error after one rounding for each rank and ``extra`` more."""
    # In float64 our own arithmetic rounds as much as the backend's, so count both.
    roundings = (group_size + extra) * (2 if dtype is torch.float64 else 1)
    return math.expm1(min(700, roundings * math.log1p(unit_roundoff(dtype))))


def underflow(dtype: torch.dtype) -> float:
    """Return the most that one operation can lose to underflow.

    Some hardware flushes float32's subnormals to zero.
    """
    tiny = torch.finfo(dtype).tiny
    return tiny if tiny < 1e-30 else 2 * tiny * unit_roundoff(dtype)


def _of_sum(
    op: Op, dtype: torch.dtype, inputs: Tensor, factors: Tensor, extra: int = _EXTRA_ROUNDINGS
) -> Bound:
    """Return the bound for SUM, AVG or PREMUL_SUM of floats."""
    group_size, least = len(inputs), underflow(dtype)
    if op is not Op.PREMUL_SUM:
        factors = torch.full_like(factors, 1 / group_size if op is Op.AVG else 1)
    factors = factors.view(group_size, *[1] * (inputs.dim() - 1))
    terms, growth = inputs * factors, _growth(dtype, group_size, extra)
    total, unscaled = terms.abs().sum(0), inputs.abs().sum(0)
    floor = (2 * group_size + 1) * least * max(1, float(factors.abs().max()))
    slack = growth * total + floor
    if op is not Op.SUM:  # A small factor is itself rounded to a subnormal, or flushed.
        is_small = factors.abs() < torch.finfo(dtype).tiny
        slack += least * (inputs.abs() * is_small).sum(0)
    # AVG may add before it divides, and a backend may apply equal factors after the sum.
    reach = torch.maximum(total, unscaled).clamp(min=float(factors.abs().max()))
    is_known = reach * (1 + min(growth, group_size)) < torch.finfo(dtype).max
    return Bound(terms.sum(0), slack, is_known, terms)


def _of_product(dtype: torch.dtype, inputs: Tensor) -> Bound:
    expected, growth, limits = inputs.prod(0), _growth(dtype, len(inputs)), torch.finfo(dtype)
    largest, smallest = inputs.abs().clamp(min=1).prod(0), inputs.abs().clamp(max=1).prod(0)
    is_known = (largest * (1 + growth) < limits.max) & (smallest > limits.tiny * (1 + growth))
    return Bound(expected, growth * expected.abs(), is_known)


def _of_integers(op: Op, dtype: torch.dtype, inputs: Tensor) -> Bound:
    """Return the exact result for integers or bools. Only AVG has two acceptable results."""
    kind, size = DTYPES[DTYPE_NAMES[dtype]][:2]
    slack = torch.zeros_like(inputs[0])
    is_known = slack == 0
    if kind is Kind.BOOL:
        # torch.empty can leave any byte in a bool. Two such true values may add up to 0.
        op, is_known = _ON_BOOLS.get(op, op), ((inputs == 0) | (inputs == 1)).all(0)
    if op in _FOLDS:
        expected = functools.reduce(_FOLDS[op], inputs)
    elif op in (Op.MIN, Op.MAX):
        # Flipping the top bit makes int64 comparisons give uint64's order.
        bias = _TOP_BIT if kind is Kind.UNSIGNED else 0
        expected = ((inputs ^ bias).amin(0) if op is Op.MIN else (inputs ^ bias).amax(0)) ^ bias
    elif op is Op.AVG:
        # Backends differ where the sum wraps, and in which way they round a negative mean.
        total = inputs.sum(0)
        expected = total.div(len(inputs), rounding_mode="floor")
        slack = total.div(len(inputs), rounding_mode="trunc") - expected
        is_known = inputs.to(torch.float64).abs().sum(0) < 0.999 * 2.0 ** (8 * size - 1)
        if kind is Kind.UNSIGNED:
            is_known &= (inputs >= 0).all(0)
    else:
        exact = inputs.sum(0) if op is Op.SUM else inputs.prod(0)
        expected = values(exact.to(integer_like(dtype)).to(torch.int64), dtype)
    return Bound(expected, slack, is_known)
