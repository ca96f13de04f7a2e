"""Checks a reduction by its samples and block sums, and an all-reduce by whether ranks agree."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distcompat.errors import name_ranks
from distcompat.plan.cells import SUMS, Op
from distcompat.verify import blocks, bounds
from distcompat.verify.blocks import LARGEST, NORM, Region
from distcompat.verify.bounds import Bound
from distcompat.verify.outcome import Outcome
from distcompat.verify.samples import Segment

_FAR = 0.1
"""A relative error above this gets a warning, even if rounding could explain it."""


def judge_samples(
    op: Op,
    segments: list[Segment],
    inputs: Tensor,
    outputs: Tensor,
    factors: Tensor,
    ranks: Sequence[int],
) -> Outcome | None:
    """Compare the sampled results with their bounds, and return an error, a warning or None.

    ``inputs`` and ``outputs`` hold the recorded bits, with one row for each rank.
    """
    at, wrong, warning = 0, [], None
    with_results: set[int] = set()
    for segment in segments:
        begin, at, width = at, at + segment.count, len(segment.columns)
        if not bounds.can_bound(op, segment.dtype):
            continue
        given = bounds.values(inputs[:, begin:at], segment.dtype).view(len(ranks), -1, width)
        bound = bounds.bound(op, segment.dtype, given, factors)
        owners = segment.owners or range(len(ranks))
        own = outputs[owners.start : owners.stop : owners.step, begin : begin + width]
        got = bounds.values(
            own.bool().long() if segment.dtype is torch.bool else own, segment.dtype
        )
        with_results.update(owners)
        if (missed := bound.is_missed_by(got)).any():
            wrong.append((segment, owners, bound, got, missed))
        warning = warning or _far_off(segment, bound, got)
    if not wrong:
        return warning
    owners_at_fault = {
        owners[row] for _, owners, _, _, missed in wrong for row in _true(missed.any(1))
    }
    segment, owners, bound, got, missed = wrong[0]
    row = _true(missed.any(1))[0]
    part = Bound(*(_row(field, row) for field in bound))  # type: ignore[arg-type]
    text = _described(segment, ranks[owners[row]], part, got[row], missed[row])
    if (absent := _absent(part, got[row])) is not None and len(ranks) > 2:
        text += f" It is the sum without rank {ranks[absent]}'s input."
        return Outcome(True, text, (ranks[absent],))
    text += _scale(part, got[row])
    if owners_at_fault == with_results:
        return Outcome(True, text)
    return Outcome(True, text, tuple(ranks[owner] for owner in sorted(owners_at_fault)))


def _true(flags: Tensor) -> list[int]:
    return list(flags.nonzero().view(-1).tolist())


def _row(field: Tensor | None, row: int) -> Tensor | None:
    """Select one rank's part of a field of a `Bound`. In an all-reduce all ranks share one part."""
    return None if field is None else field.select(-2, min(row, field.shape[-2] - 1))


def _described(segment: Segment, rank: int, bound: Bound, got: Tensor, missed: Tensor) -> str:
    """Describe the first wrong sample of one rank, and say how many are wrong."""
    columns = _true(missed)
    first, within = columns[0], ""
    shown: list[object] = [got[first].item(), bound.expected[first].item()]
    if got.is_floating_point():
        digits = 17 if segment.dtype is torch.float64 else 9
        shown = [f"{value:.{digits}g}" for value in shown]
        within = f" give or take {bound.slack[first].item():.2g}"
    count = len({segment.position(column) for column in columns})
    sampled = len(set(map(segment.position, range(len(got)))))
    return (
        f"At element {segment.position(first)}, rank {rank} got {shown[0]}, expected {shown[1]}"
        f"{within}. {count} of its {sampled} samples are wrong."
    )


def _absent(bound: Bound, got: Tensor) -> int | None:
    """Return the index of the one rank whose input is missing from the sum, if there is one."""
    if bound.terms is None:
        return None
    without = bound._replace(expected=bound.expected - bound.terms)
    candidates = _true(~without.is_missed_by(got).any(1))
    return candidates[0] if len(candidates) == 1 else None


def _scale(bound: Bound, got: Tensor) -> str:
    """Return a sentence that gives the factor, if ``got`` is a multiple of the right result."""
    if not got.is_floating_point() or int(bound.is_known.sum()) < 4:
        return ""
    expected = bound.expected[bound.is_known]
    scale = float((got[bound.is_known] * expected).sum() / expected.square().sum())
    scaled = bound._replace(expected=bound.expected * scale, slack=bound.slack * max(1, scale))
    if scaled.is_missed_by(got).any():
        return ""
    return f" It is {scale:.3g} times the right result."


def _far_off(segment: Segment, bound: Bound, got: Tensor) -> Outcome | None:
    """Return a warning if a sum is within its bound but far from the true result.

    With hundreds of ranks, the bound for a narrow float is wider than the result itself.
    """
    if bound.terms is None:
        return None
    most = max(_FAR, 8 * bounds.unit_roundoff(segment.dtype))
    if (len(bound.terms) + 3) * bounds.unit_roundoff(segment.dtype) < most / 2:
        return None
    # Measure the error against the size that the sum would have if terms cancelled only by chance.
    usual = torch.maximum(bound.expected.abs(), bound.terms.square().sum(0).sqrt())
    counts = bound.is_known & (usual > torch.finfo(segment.dtype).tiny * len(bound.terms))
    errors = ((got - bound.expected) / usual).where(counts, 0)
    error = float((errors.square().sum(1) / counts.sum(1).clamp(min=1)).sqrt().max())
    if not error > most:
        return None
    return Outcome(False, f"The result is off by {error:.0%} of its size.")


def judge_blocks(
    op: Op,
    regions: list[Region],
    inputs: Tensor,
    outputs: Tensor,
    is_wide: Tensor,
    factors: Tensor,
    ranks: Sequence[int],
) -> Outcome | None:
    """Compare the block sums of the inputs and the outputs, and return an error or None.

    ``inputs`` and ``outputs`` hold one recorded table for each rank.
    """
    for dtype in dict.fromkeys(region.dtype for region in regions):
        alike = [region for region in regions if region.dtype is dtype]
        columns = alike[0].columns
        given, got = (side[..., columns.start : columns.stop] for side in (inputs, outputs))
        if dtype.is_floating_point:
            given, got = blocks.floats_of(given, is_wide), blocks.floats_of(got, is_wide)
        if alike[0].source.first_owner is not None:
            # Each rank has filled in only the blocks of its own part.
            got = torch.cat([got[:, :LARGEST].sum(0), got[:, LARGEST:].amax(0)])[None]
        sum_dtype = torch.float64 if is_wide.all() else torch.float32
        for missed, text in _block_faults(op, alike, given, got, factors, sum_dtype):
            if missed.any():
                return _located(alike, missed, text, ranks)
    return None


def _block_faults(
    op: Op,
    regions: list[Region],
    given: Tensor,
    got: Tensor,
    factors: Tensor,
    sum_dtype: torch.dtype,
) -> Iterator[tuple[Tensor, str]]:
    """Yield a mask of the wrong blocks in ``got``, and a description, for each kind of fault."""
    dtype, differs = regions[0].dtype, "does not add up to the inputs"
    if not dtype.is_floating_point:
        errors = got[:, blocks.SUMS] - given[:, blocks.SUMS].sum(0)
        yield (errors << (64 - 8 * dtype.itemsize) != 0).any(1), differs
        return
    excludes_nan = bounds.excludes_nan(op, dtype, given[:, LARGEST], factors)
    yield excludes_nan & got[:, LARGEST].isnan(), "has a NaN that no input had"
    if op in SUMS:
        rows = given[:, blocks.SUMS], given[:, NORM], given[:, LARGEST]
        bound = bounds.of_weighted_sums(
            op, dtype, rows, factors, blocks.shape_of(regions), sum_dtype
        )
        missed = bound.is_missed_by(got[:, blocks.SUMS]).any(1)
        yield missed, f"{differs}, by more than rounding can explain"
    elif op is not Op.PRODUCT:
        largest = given[:, LARGEST].amax(0) + bounds.underflow(dtype)
        yield got[:, LARGEST] > largest, "has a number that no input had"


def _located(regions: list[Region], missed: Tensor, text: str, ranks: Sequence[int]) -> Outcome:
    """Build the error for the wrong blocks in ``missed``, naming elements and ranks if possible."""
    wrong = {regions[0].columns[column] for column in _true(missed.any(0))}
    places = [
        (region, part, block)
        for region in regions
        for part in range(region.source.parts)
        for block, column in enumerate(region.columns_of(part))
        if column in wrong
    ]
    region, _, block = places[0]
    if len(places) > len(wrong):
        return Outcome(True, f"The result {text}. There are too many parts to tell in which.")
    if region.source.first_owner is None:
        column = region.columns_of(0)[block] - region.columns.start
        owners, with_results = _true(missed[:, column]) + _true(missed.any(1)), len(ranks)
    else:
        owners = [(one.source.first_owner or 0) + part for one, part, _ in places]
        with_results = sum(one.source.parts for one in regions)
    width = region.runs * region.run_length
    text = (
        f"Among elements {block * width} to {min((block + 1) * width, region.length) - 1}, the "
        f"result on rank {ranks[owners[0]]} {text}."
    )
    suspects = tuple(ranks[owner] for owner in sorted(set(owners)))
    some_are_right = len(suspects) < min(with_results, len(ranks))
    return Outcome(True, text, suspects if some_are_right else ())


def judge_agreement(digests: list[int], is_float: bool, ranks: Sequence[int]) -> Outcome | None:
    """Return an error if the ranks' digests of an all-reduce's result differ."""
    (common, count), *others = Counter(digests).most_common()
    if not others:
        return None
    differing = [rank for rank, digest in zip(ranks, digests, strict=True) if digest != common]
    rest = sorted(set(ranks) - set(differing))
    text = (
        f"The result on {name_ranks(differing)} differs from that on {name_ranks(rest)}: got "
        f"digest {others[0][0] % (1 << 64):016x}, expected {common % (1 << 64):016x}."
    )
    return Outcome(True, text, tuple(differing) if count > others[0][1] else (), is_float)
