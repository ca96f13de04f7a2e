"""Chooses and reads the elements at which a reduction is checked. All ranks choose the same."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from distcompat.plan.calls import Call
from distcompat.plan.cells import Collective
from distcompat.verify.digests import bits, real

T = TypeVar("T")


class Segment(NamedTuple):
    """The sampled positions in one input of a reduction.

    A reduce-scatter's input has one equal part for each rank, and the same columns are sampled in
    several of them. Any other input has a single part.
    """

    source: int
    """The input's index among the call's inputs."""
    target: int | None
    """The index of this rank's output for that input, if it has one."""
    dtype: torch.dtype
    length: int
    """The number of elements in a part."""
    parts: range
    owners: range | None
    """The rank that receives each of ``parts``. None means that every rank does."""
    columns: range
    """Positions in a part. The first and last lie outside it, and are clamped to its ends."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.parts) * len(self.columns)

    def position(self, column: int) -> int:
        return min(max(self.columns[column], 0), self.length - 1)


class Source(NamedTuple):
    """One input of a reduction. ``source`` and ``target`` are as in `Segment`.

    ``parts`` is the number of its parts, and ``first_owner`` is the rank that receives the first,
    or None if every rank does.
    """

    source: int
    target: int | None
    parts: int
    first_owner: int | None


def choose(call: Call, most: int, seed: int) -> list[Segment]:
    """Choose at most ``most`` positions, evenly spaced from an offset that depends on ``seed``."""
    most_parts = most // 3
    chosen = _some(list(sources(call)), most_parts, seed)
    segments = []
    for source, target, count, first_owner in chosen:
        tensor = real(call.inputs[source])
        length = tensor.numel() // count
        parts = range(count)[_stride(count, most_parts // len(chosen), seed)]
        inner = most // (len(chosen) * len(parts)) - 2
        step = -(-length // inner) | 1  # Odd, so that no power of two in the layout hides a fault.
        offset = seed % step
        owners = None
        if first_owner is not None:
            owners = range(first_owner + parts.start, first_owner + parts.stop, parts.step)
        columns = range(offset - step, length + step, step)
        segments.append(Segment(source, target, tensor.dtype, length, parts, owners, columns))
    return segments


def sources(call: Call) -> Iterator[Source]:
    """Yield a `Source` for each input of the call that is not empty."""
    for index, tensor in enumerate(call.inputs):
        if not tensor.numel():
            continue
        if call.collective is Collective.REDUCE_SCATTER:
            yield Source(index, 0 if index == call.rank else None, 1, index)
        elif call.collective is Collective.REDUCE:
            yield Source(index, 0 if call.outputs else None, 1, call.peer)
        elif call.collective in (Collective.ALL_REDUCE, Collective.ALL_REDUCE_COALESCED):
            yield Source(index, index, 1, None)
        else:
            yield Source(index, index, call.size, 0)


def _stride(count: int, most: int, seed: int) -> slice:
    step = max(1, -(-count // most))
    return slice(seed % step, None, step)


def _some(items: Sequence[T], most: int, seed: int) -> Sequence[T]:
    return items[_stride(len(items), most, seed)]


def record(segments: list[Segment], tensors: list[Tensor], into: Tensor, is_input: bool) -> None:
    """Copy the bits of the sampled elements into ``into``.

    The positions are computed on the device, so the host waits for nothing.
    """
    at = 0
    for segment in segments:
        index = segment.source if is_input else segment.target
        if index is not None:
            positions = _on_device(segment.columns, into).clamp_(0, segment.length - 1)
            if is_input and segment.parts != range(1):
                starts = _on_device(segment.parts, into).mul_(segment.length)
                positions = (starts[:, None] + positions).view(-1)
            into[at : at + len(positions)] = bits(real(tensors[index])).take(positions)
        at += segment.count


def _on_device(numbers: range, tensor: Tensor) -> Tensor:
    return torch.arange(numbers.start, numbers.stop, numbers.step, device=tensor.device)
