"""One rank's part in the sweep: fill two buffers, make a public call, and judge every element.

Every tensor repeats a short pattern of `values`, so the right answer needs no third buffer.
"""

import contextlib
import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.doctor.sweep.orders import Reading, Series
from distcompat.doctor.sweep.values import PERIOD, Values
from distcompat.errors import summarize
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.plan.cells import Collective

_ROWS = 32
"""Periods that are compared at once."""


def _blocks(tensor: Tensor, period: Tensor, rows: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each block's position and its view, with what every row of it should hold."""
    whole = len(tensor) // PERIOD * PERIOD
    for start in range(0, whole, rows * PERIOD):
        yield start, tensor[start : min(whole, start + rows * PERIOD)].view(-1, PERIOD), period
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
    """Makes the sweep's calls on one group."""

    def __init__(self, group: Any, members: list[int], buffers: Buffers) -> None:
        self._group, self._members, self._buffers = group, members, buffers
        place = members.index(dist.get_rank()), len(members), buffers.device
        self._values = functools.cache(lambda dtype, op: Values(TORCH_DTYPES[dtype], op, *place))

    def run(self, series: Series, first: int) -> Reading:
        """Make and judge a series of calls.

        Every call is made, whatever became of the last, so that the members stay in step. ``first``
        numbers the first call, and is the same on all members.
        """
        began, times = time.perf_counter(), []
        wrong_calls, wrong_values, example, refused = [], 0, "", ""
        values = self._values(series.cell.dtype, series.cell.op)
        for number in range(series.repeats):
            call, result, expected = self._prepare(series, values, first + number)
            result[0].item()  # On an accelerator, this waits for the stream.
            start = time.perf_counter()
            try:
                call()
                result[0].item()
            except Exception as error:
                refused = refused or summarize(error)
                continue
            times.append(time.perf_counter() - start)
            count, text = judge(result, expected, values.tolerance)
            if count:
                wrong_calls.append(number)
                wrong_values, example = wrong_values + count, example or text
        median, best = (statistics.median(times), min(times)) if times else (0.0, 0.0)
        elapsed = time.perf_counter() - began
        return Reading(
            len(times), wrong_calls, wrong_values, median, best, elapsed, example, refused
        )

    def _prepare(
        self, series: Series, values: Values, number: int
    ) -> tuple[Callable[[], object], Tensor, list[Tensor]]:
        """Return the call, its result, and the period that each part of the result must repeat."""
        cell, length, group = series.cell, series.part, self._group
        inputs, outputs = values.parts(cell.collective, number)
        elements = length * max(len(inputs), len(outputs))
        given, result = self._buffers.views(TORCH_DTYPES[str(cell.dtype)], elements)
        given, result = given[: length * len(inputs)], result[: length * len(outputs)]
        # Each part of an input goes on where the one before it ends, so one fill does them all.
        _fill(given, values.period(inputs[0], length, number))
        expected = [values.period(part, length, number) for part in outputs]
        op, root = getattr(dist.ReduceOp, cell.op or "SUM"), self._members[values.root(number)]
        match cell.collective:
            case Collective.ALL_REDUCE:
                return lambda: dist.all_reduce(given, op, group), given, expected
            case Collective.BROADCAST:
                return lambda: dist.broadcast(given, root, group), given, expected
            case Collective.REDUCE_SCATTER_TENSOR:
                scatter = dist.reduce_scatter_tensor
                return lambda: scatter(result, given, op, group), result, expected
            case Collective.ALL_GATHER_TENSOR:
                return lambda: dist.all_gather_into_tensor(result, given, group), result, expected
        return lambda: dist.all_to_all_single(result, given, group=group), result, expected


def judge(result: Tensor, expected: list[Tensor], tolerance: float) -> tuple[int, str]:
    """Count the wrong values, and describe the first. `expected` has the period of each part."""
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
                got, value = block.view(-1)[at].item(), right[at % PERIOD].item()
                position = index * parts.shape[1] + start + at
                example = f"element {position} is {got:.8g}, expected {value:.8g}"
    return count, example
