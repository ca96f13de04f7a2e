"""How far a floating-point reduction may be from its exact result, for the oracle."""

import functools
import itertools
import math

import torch

NCCLS_OWN = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
"""NCCL reduces these in the dtype itself, and a complex dtype as its two parts."""


@functools.cache
def _fits(value, dtype):
    if isinstance(value, complex):
        return _fits(value.real, dtype) and _fits(value.imag, dtype)
    return torch.tensor(float(value), dtype=torch.float64).to(dtype).double().item() == value


def _real(dtype):
    return {torch.complex64: torch.float32, torch.complex128: torch.float64}.get(dtype, dtype)


def is_exact(op, terms, dtype):
    """Whether no order of combining these terms has to round. They have been scaled already."""
    if op in ("MIN", "MAX"):
        return True
    if op == "AVG" and len(terms).bit_count() > 1:  # 1/n itself is rounded.
        return False
    fold = math.prod if op == "PRODUCT" else sum
    sizes = range(1, len(terms) + 1)
    subsets = (subset for size in sizes for subset in itertools.combinations(terms, size))
    return all(_fits(fold(subset), _real(dtype)) for subset in subsets)


def nccls_error(op, terms, dtype):
    """The most that NCCL may be off by. It rounds 1/n, each scaled term and each partial sum."""
    if str(_real(dtype)).removeprefix("torch.") not in NCCLS_OWN:
        return 0
    roundings = len(terms) - 1 + 2 * (op == "AVG")
    size = abs(math.prod(terms)) if op == "PRODUCT" else sum(map(abs, terms))
    # The exact result is known here only as a float64, which takes one more.
    unit, known = torch.finfo(_real(dtype)).eps / 2, torch.finfo(torch.float64).eps
    return size * (math.expm1(roundings * math.log1p(unit)) + known)
