"""One rank's part in the sweep: fill two buffers, make a public call, and judge every element.

Every tensor is a short pattern over and over, so the right answer needs no third buffer. Its length
is prime, so data that lands in the wrong place does not fit; and it moves on with each call, so a
stale result does not either.
"""

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.doctor.sweep.orders import Reading, Series
from distcompat.doctor.sweep.table import parts_in
from distcompat.errors import summarize
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.plan.cells import Cell, Collective, Op

_PERIOD = 4099
_BY_RANK = 611
"""How far apart in the pattern two neighbouring ranks are."""
_ROWS = 32
"""Periods that are compared at once."""
_MOST_TERMS = 16
_EXACT = {"float32": 1 << 16, "bfloat16": 1 << 8}
"""No sum is larger. float32 could hold more, but would then round a small error away."""


class _Patterns(NamedTuple):
    """Each twice over, so that a period may start anywhere."""

    moved: Tensor
    operand: Tensor
    total: Tensor
    mean: Tensor


def _patterns(dtype: str, rank: int, size: int, device: torch.device) -> _Patterns:
    """Whole numbers, whose sum is exact in any order.

    In a large group only some ranks hold one at each position, and the others hold zero.
    """
    at = torch.arange(_PERIOD, device="cpu")
    noise = torch.randint(1 << 30, [_PERIOD], generator=torch.Generator().manual_seed(0))
    sign, terms = 1 - 2 * (at % 3 == 2), min(size, _MOST_TERMS)

    def term(slot: Tensor | int) -> Tensor:
        return sign * (1 + noise[(at + _BY_RANK * slot) % _PERIOD] % (_EXACT[dtype] // terms))

    slot = (rank + terms * at) % size
    total = torch.stack([term(other) for other in range(terms)]).sum(0)
    patterns = sign * (1 + noise % _EXACT[dtype]), term(slot) * (slot < terms), total, total / size
    return _Patterns(*(p.repeat(2).to(TORCH_DTYPES[dtype]).to(device) for p in patterns))


def _period(pattern: Tensor, start: int) -> Tensor:
    return pattern[start % _PERIOD :][:_PERIOD]


def _blocks(tensor: Tensor, period: Tensor, rows: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each block's position and its view, with what it should hold in every row."""
    whole = len(tensor) // _PERIOD * _PERIOD
    for start in range(0, whole, rows * _PERIOD):
        yield start, tensor[start : min(whole, start + rows * _PERIOD)].view(-1, _PERIOD), period
    if tail := len(tensor) - whole:
        yield whole, tensor[whole:], period[:tail]


def _fill(tensor: Tensor, period: Tensor) -> None:
    for _, block, values in _blocks(tensor, period, len(tensor)):
        block.copy_(values)


class Buffers:
    """An input and an output, of which every call uses the start."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._memory: list[Tensor] = []

    def views(self, dtype: torch.dtype, elements: int) -> list[Tensor]:
        size = elements * dtype.itemsize
        if not self._memory or len(self._memory[0]) < size:
            self._memory = []  # Freed first.
            # glibc would keep the copies that the backend made at the smaller sizes: up to 100 MiB.
            with contextlib.suppress(AttributeError, OSError):
                ctypes.CDLL(None).malloc_trim(0)
            # With room for the few bytes by which the calls of one size differ.
            room = size + min(size // 16, 1 << 16)
            self._memory = [torch.zeros(room, dtype=torch.uint8, device=self.device) for _ in "io"]
        return [memory[:size].view(dtype) for memory in self._memory]


class Caller:
    """For one group."""

    def __init__(self, group: Any, members: list[int], buffers: Buffers) -> None:
        self._group, self._members, self._buffers = group, members, buffers
        self._rank, self._size = members.index(dist.get_rank()), len(members)
        self._patterns = {
            dtype: _patterns(dtype, self._rank, self._size, buffers.device) for dtype in _EXACT
        }

    def run(self, series: Series, first: int) -> Reading:
        """Makes every call, whatever becomes of one, so that the members stay in step.

        ``first`` numbers the first call, and is the same on all members.
        """
        began, times = time.perf_counter(), []
        wrong_calls, wrong_values, example, refused = [], 0, "", ""
        for number in range(series.repeats):
            call, result, expected = self._prepare(series.cell, series.part, first + number)
            result[0].item()  # On an accelerator, this waits for the stream.
            start = time.perf_counter()
            try:
                call()
                result[0].item()
            except Exception as error:
                refused = refused or summarize(error)
                continue
            times.append(time.perf_counter() - start)
            count, text = self._judge(series.cell, result, expected)
            if count:
                wrong_calls.append(number)
                wrong_values, example = wrong_values + count, example or text
        median, best = (statistics.median(times), min(times)) if times else (0.0, 0.0)
        elapsed = time.perf_counter() - began
        return Reading(
            len(times), wrong_calls, wrong_values, median, best, elapsed, example, refused
        )

    def _prepare(
        self, cell: Cell, part: int, number: int
    ) -> tuple[Callable[[], object], Tensor, list[Tensor]]:
        """The call, its result, and the period that each of the result's equal parts must have."""
        group, rank, ranks = self._group, self._rank, range(self._size)
        patterns = self._patterns[str(cell.dtype)]
        elements = part * parts_in(cell.collective, self._size)
        given, result = self._buffers.views(TORCH_DTYPES[str(cell.dtype)], elements)

        def moved(source: int, start: int = 0) -> Tensor:
            return _period(patterns.moved, number + _BY_RANK * source + start)

        if cell.op is not None:
            op = getattr(dist.ReduceOp, cell.op)
            reduced = patterns.mean if cell.op is Op.AVG else patterns.total
            _fill(given, _period(patterns.operand, number))
            if cell.collective is Collective.ALL_REDUCE:
                return lambda: dist.all_reduce(given, op, group), given, [_period(reduced, number)]
            own, expected = result[:part], [_period(reduced, number + rank * part)]
            return lambda: dist.reduce_scatter_tensor(own, given, op, group), own, expected
        if cell.collective is Collective.BROADCAST:
            root = number % self._size
            _fill(given, moved(rank))
            return lambda: dist.broadcast(given, self._members[root], group), given, [moved(root)]
        if cell.collective is Collective.ALL_GATHER_TENSOR:
            own, expected = given[:part], [moved(source) for source in ranks]
            _fill(own, moved(rank))
            return lambda: dist.all_gather_into_tensor(result, own, group), result, expected
        _fill(given, moved(rank))
        expected = [moved(source, rank * part) for source in ranks]
        return lambda: dist.all_to_all_single(result, given, group=group), result, expected

    def _judge(self, cell: Cell, result: Tensor, expected: list[Tensor]) -> tuple[int, str]:
        """How many values are wrong, and the first."""
        tolerance = 0.0
        if cell.op is Op.AVG and self._size & (self._size - 1):
            # Only here is there rounding: NCCL multiplies each term by a rounded 1 / size.
            tolerance = (min(self._size, _MOST_TERMS) + 3) * torch.finfo(result.dtype).eps / 2
        count, example, parts = 0, "", result.view(len(expected), -1)
        for index, period in enumerate(expected):
            for start, block, right in _blocks(parts[index], period, _ROWS):
                error = (block - right).abs_()
                if tolerance:
                    error -= tolerance * right.abs()
                if error.max().item() <= 0:  # Not so for a NaN.
                    continue
                is_wrong = ~(error <= 0).view(-1)
                count += int(is_wrong.sum())
                if not example:
                    at = int(is_wrong.byte().argmax())
                    got, value = block.view(-1)[at].item(), right[at % _PERIOD].item()
                    position = index * parts.shape[1] + start + at
                    example = f"element {position} is {got:.8g}, expected {value:.8g}"
        return count, example
