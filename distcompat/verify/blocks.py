"""Checks every element of a reduction, by weighted sums over blocks of its tensors.

A weighted sum of the result must equal the total of the same weighted sums of the inputs. The
weights have random signs, so rounding errors cancel, but a chunk in the wrong place does not.

An input has one part, or one part for each rank if it is scattered. A part is cut into blocks, and
a block into runs. Every run uses the same weights, multiplied by a number of its own.
"""

import functools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import devices
from distcompat.plan.calls import Call
from distcompat.plan.cells import Op
from distcompat.verify import bounds, samples
from distcompat.verify.digests import constant, flat_bits, real

ROWS = 6
SUMS, NORM, LARGEST = slice(4), 4, 5
"""The rows of a table, which has one column for each block.

Integers use only the sums. Each sum has different weights, because a fault may happen to change one
of them very little.
"""

_ROW = 128
"""A run is summed in rows of this length, which bounds the error of our own sum."""
_LONGEST_RUN = 1 << 18
_AT_ONCE_ON_A_CPU, _AT_ONCE = 1 << 18, 1 << 21
"""Elements read at once. This keeps the scratch memory within a CPU's cache, or within 16 MiB."""


class Region(NamedTuple):
    """How one input of a call is cut into blocks. All ranks cut it in the same way."""

    source: samples.Source
    dtype: torch.dtype
    length: int
    """The number of elements in a part."""
    blocks: int
    """The number of blocks in a part."""
    columns: range
    """The table's columns for this dtype. Parts share columns if there are too few."""
    first_block: int
    """The number of blocks of this dtype in the earlier inputs."""

    @property
    def runs(self) -> int:
        """The number of runs in a block."""
        return -(-self.length // (self.blocks * _LONGEST_RUN))

    @property
    def run_length(self) -> int:
        return _ROW * -(-self.length // (self.blocks * self.runs * _ROW))

    def columns_of(self, part: int) -> range:
        first = (self.first_block + part * self.blocks) % len(self.columns)
        return self.columns[first : first + self.blocks]


def cut(call: Call, columns: int) -> list[Region]:
    """Divide a table's columns among the call's dtypes, and each dtype's among its parts."""
    by_dtype: dict[torch.dtype, list[samples.Source]] = {}
    for source in samples.sources(call):
        dtype = real(call.inputs[source.source]).dtype
        if call.op is not None and _has_blocks(call.op, dtype):
            by_dtype.setdefault(dtype, []).append(source)
    regions = []
    for index, (dtype, sources) in enumerate(list(by_dtype.items())[:columns]):
        share = max(1, columns // len(by_dtype))
        own = range(index * share, (index + 1) * share)
        blocks, first_block = max(1, share // sum(source.parts for source in sources)), 0
        for source in sources:
            length = real(call.inputs[source.source]).numel() // source.parts
            regions.append(Region(source, dtype, length, blocks, own, first_block))
            first_block += source.parts * blocks
    return regions


def _has_blocks(op: Op, dtype: torch.dtype) -> bool:
    """Whether block sums can check this reduction.

    Floats get them under any op that has a bound, to catch NaNs. Integers get them only under SUM,
    because no other op on integers is linear.
    """
    is_linear = op is Op.SUM and dtype is not torch.bool
    return bounds.can_bound(op, dtype) and (dtype.is_floating_point or is_linear)


def sums_in_float64(call: Call) -> bool:
    """Whether to compute the block sums in float64 on the call's device.

    Many devices lack that dtype, and some silently use float32 instead.
    """
    if call.device.type == "xpu":
        return bool(getattr(devices.properties(call.device), "has_fp64", False))
    is_given = any(real(tensor).dtype is torch.float64 for tensor in call.inputs)
    return is_given or call.device.type in ("cpu", "cuda")


def record_inputs(regions: list[Region], call: Call, into: Tensor) -> None:
    pieces = ((r, call.inputs[r.source.source], range(r.source.parts)) for r in regions)
    _record(pieces, sums_in_float64(call), into)


def record_outputs(regions: list[Region], call: Call, into: Tensor) -> None:
    def pieces() -> Iterator[tuple[Region, Tensor, range]]:
        for region in regions:
            if region.source.target is not None:
                part = call.rank if region.source.parts > 1 else 0
                yield region, call.outputs[region.source.target], range(part, part + 1)

    _record(pieces(), sums_in_float64(call), into)


def _record(pieces: Iterator[tuple[Region, Tensor, range]], is_wide: bool, into: Tensor) -> None:
    """Add the block sums of ``pieces`` to ``into``, a table of int64 zeros.

    Floats are summed in float64 if ``is_wide``, or else in float32, and are stored as their bits.
    """
    floats = torch.zeros_like(into, dtype=torch.float64 if is_wide else torch.float32)
    for region, tensor, parts in pieces:
        table = floats if region.dtype.is_floating_point else into
        _add(region, parts, _by_run(region, real(tensor), len(parts), table.dtype), table)
    into.add_(floats.view(torch.int64 if is_wide else torch.int32))


def floats_of(tables: Tensor, is_wide: Tensor) -> Tensor:
    """Convert each rank's recorded table to float64. ``is_wide`` has one flag for each rank."""
    narrow = tables.to(torch.int32).view(torch.float32).to(torch.float64)
    return tables.contiguous().view(torch.float64).where(is_wide[:, None, None], narrow)


def _by_run(region: Region, tensor: Tensor, parts: int, dtype: torch.dtype) -> Tensor:
    """Return a table with a column for each run of each part."""
    length, width = region.length, region.run_length
    found = torch.zeros(ROWS, parts, region.blocks * region.runs, dtype=dtype, device=tensor.device)
    most_runs = (_AT_ONCE_ON_A_CPU if tensor.is_cpu else _AT_ONCE) // width
    at_once = min(-(-length // width), most_runs)
    together = min(parts, most_runs // at_once)
    scratch = found.new_empty(together * at_once * width)
    for first in range(0, parts, together):
        count = min(together, parts - first)
        for start in range(0, length, at_once * width):
            size = min(at_once * width, length - start)
            begin, runs = first * length + start, -(-size // width)
            words = flat_bits(tensor, begin, begin + count * size).view(count, size)
            tile = scratch[: count * runs * width].view(count, -1)
            tile[:, :size] = words.view(tensor.dtype) if dtype.is_floating_point else words
            if size % width:
                tile[:, size:].zero_()
            into = found[:, first : first + count, start // width : start // width + runs]
            _measure(tile.view(count, runs, width), into)
    return found


def _measure(runs: Tensor, into: Tensor) -> None:
    """Write each run's weighted sums to ``into``, and for floats its norm and largest magnitude.

    ``runs`` is overwritten.
    """
    if runs.is_floating_point():
        into[NORM] = torch.linalg.vector_norm(runs, dim=2)
        into[LARGEST] = torch.maximum(runs.amax(2), runs.amin(2).neg_())
    weights = _weights(runs.device, runs.dtype)
    in_one_row = runs.mul_(weights[: runs.shape[2]]).unflatten(2, (-1, _ROW)).sum(2)
    mixing = weights[-NORM * _ROW :].view(NORM, 1, 1, _ROW)
    into[SUMS] = (in_one_row * (mixing.sign() if runs.is_floating_point() else mixing)).sum(3)


def _add(region: Region, parts: range, by_run: Tensor, table: Tensor) -> None:
    """Add the runs of these parts to the columns of their blocks."""
    by_run, width = by_run.view(ROWS, -1), len(region.columns)
    first, count = region.first_block + parts.start * region.blocks, len(parts) * region.blocks
    positions = torch.arange(
        first * region.runs, (first + count) * region.runs, device=table.device
    )
    by_run[SUMS].mul_(_weights(table.device, table.dtype).take(positions % _LONGEST_RUN))
    first %= width
    padded = table.new_zeros(ROWS, -(-(first + count) // width) * width, region.runs)
    padded[:, first : first + count] = by_run.view(ROWS, count, -1)
    padded = padded.view(ROWS, -1, width, region.runs)
    own = table[:, region.columns.start : region.columns.stop]
    own[:LARGEST].add_(padded[:LARGEST].sum((1, 3)))
    own[LARGEST] = torch.maximum(own[LARGEST], padded[LARGEST].amax((0, 2)))


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the fixed random weights for sums in ``dtype``.

    Integer weights are odd. Float weights have either sign, have a magnitude of at most 1, and are
    exact in float32.
    """
    # Use Python's generator, so that the job's torch random state is left alone.
    noise = bytearray(random.Random(0).randbytes(4 * _LONGEST_RUN))
    odd = torch.frombuffer(noise, dtype=torch.int32) | 1
    if dtype.is_floating_point:
        return constant((odd.sign() * (3 << 20) + (odd >> 11)).to(dtype) / (1 << 22), device)
    return constant(odd.to(dtype), device)


def shape_of(regions: list[Region]) -> bounds.Shape:
    """Return upper limits on the runs in one column. The regions must all have one dtype."""
    last = regions[-1]
    sharing = -(-(last.first_block + last.source.parts * last.blocks) // len(last.columns))
    runs = sharing * max(region.runs for region in regions)
    length = max(region.run_length for region in regions)
    return bounds.Shape(length, runs * math.sqrt(length), _ROW + length // _ROW + runs + 3)
