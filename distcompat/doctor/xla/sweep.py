"""Runs one replica's part of the sweep on XLA. Each row is a compile, so there are few sizes."""

import math
import statistics
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.doctor.run.aborts import LEFT_OUT, Kind
from distcompat.doctor.sweep import schedule, table
from distcompat.doctor.sweep.orders import Reading
from distcompat.doctor.sweep.table import Row
from distcompat.doctor.sweep.values import Values
from distcompat.doctor.xla.calls import traced
from distcompat.errors import summarize
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.plan.cells import Cell, Collective, Op
from distcompat.xla import replica_groups, runtime
from distcompat.xla.launch import Replicas
from distcompat.xla.replica_groups import ReplicaGroups

_CELLS = [
    cell
    for cell in table.CELLS
    if cell.op in (Op.SUM, None) and cell.collective is not Collective.BROADCAST
]
"""The cells to sweep. XLA has no AVG, and builds its broadcast from an all-reduce."""
_REPEATS = 2
_CPU = torch.device("cpu")


class Case(NamedTuple):
    """One collective at one size. ``members`` is the number of replicas in each group."""

    cell: Cell
    part: int
    """Elements in each replica's part."""
    layouts: list[ReplicaGroups]
    """The lists of groups that one graph tries. An empty list means all replicas."""
    members: int

    @property
    def is_in_subgroups(self) -> bool:
        return bool(self.layouts[0])

    @property
    def kind(self) -> Kind:
        size = table.bytes_of(self.cell, self.part, self.members)
        names = [str(part or "") for part in self.cell[:3]]
        trait = "subgroup" if self.is_in_subgroups else ""
        return Kind._make([*names, trait, size])


def cases(max_size: int, size: int, only_neighbours: bool) -> Iterator[Case]:
    """Yield every call at 7 elements, then at an odd middle size, then at ``max_size``."""
    teams: list[tuple[list[ReplicaGroups], int]] = [([[]], size)]
    if size > 1:
        layouts = replica_groups.to_try(size, only_neighbours)
        teams.append((layouts, len(layouts[0][0])))
    for step in range(3):
        for layouts, members in teams:
            for cell in _CELLS:
                most = max(1, max_size // table.bytes_of(cell, 1, members))
                least = min(most, schedule.SMALL_PARTS[-1])
                parts = sorted({least, min(most, math.isqrt(least * most) | 1), most})
                if step < len(parts):
                    yield Case(cell, parts[step], layouts, members)


@dataclass
class Sweeper:
    """Runs cases on a replica, and combines all replicas' results into rows."""

    replicas: Replicas
    xm: Any
    """The module whose collectives are tried: the stock ones, or the repaired ones."""
    repeats: int | None
    left_out: list[Kind]

    def row(self, case: Case, has_time: Callable[[], bool]) -> tuple[Row, bool]:
        """Return a case's row, which is the same on every replica, and whether to go on."""
        own = _Tally()
        if any(lost.covers(case.kind) for lost in self.left_out):
            own.refused = LEFT_OUT
        calls = 0 if own.refused else 1 + (self.repeats or _REPEATS)
        for number in range(calls):
            try:
                self._call(case, number, own)
            except Exception as error:
                own.refused = summarize(error)
                break
        by_replica = self.replicas.exchange([has_time(), *own.as_numbers()])
        readings = {rank: own.reading_of(numbers[1:]) for rank, numbers in enumerate(by_replica)}
        return _row(case, readings), all(numbers[0] for numbers in by_replica)

    def _call(self, case: Case, number: int, tally: "_Tally") -> None:
        """Run a case once, with the values for repeat ``number``, and add it to the tally."""
        pairs = [self._tensors(case, groups, number) for groups in case.layouts]

        def trace(inputs: Tensor) -> list[Tensor]:
            return [
                traced(self.xm, case.cell.collective, inputs[index], groups, case.members)
                for index, groups in enumerate(case.layouts)
            ]

        step = self.replicas.step(trace, torch.stack([given for given, _ in pairs]))
        tally.add(step.seconds, torch.cat(step.results), torch.cat([right for _, right in pairs]))

    def _tensors(self, case: Case, groups: ReplicaGroups, number: int) -> tuple[Tensor, Tensor]:
        """Return this replica's input and its right result. Each group has values of its own."""
        members = replica_groups.group_of(groups, runtime.rank(), self.replicas.size)
        dtype, place = TORCH_DTYPES[str(case.cell.dtype)], members.index(runtime.rank())
        values = Values(dtype, case.cell.op, place, len(members), _CPU)
        given, right = values.tensors(case.cell.collective, case.part, number + 101 * members[0])
        return torch.cat(given), torch.cat(right)


class _Tally:
    """The results of one replica's calls of one case."""

    _EXAMPLE = struct.Struct("iff")

    def __init__(self) -> None:
        self.refused = ""
        self._times: list[float] = []
        self._wrong_calls = self._wrong_values = 0
        self._example = 0, 0.0, 0.0

    def add(self, seconds: float, got: Tensor, right: Tensor) -> None:
        self._times.append(seconds)
        if got.shape != right.shape:
            raise ValueError(f"the result has {got.numel()} elements, and not {right.numel()}")
        if not torch.equal(got, right):
            is_wrong = got != right
            if not self._wrong_calls:
                at = int(is_wrong.byte().argmax())
                self._example = at, got[at].item(), right[at].item()
            self._wrong_calls += 1
            self._wrong_values += int(is_wrong.sum())

    def as_numbers(self) -> list[int]:
        """Encode the tally as int32 values, since only numbers can be sent to other replicas."""
        times = self._times[1:] or self._times or [0.0]  # The first call also compiles.
        micros = [round(1e6 * seconds) for seconds in (statistics.median(times), min(times))]
        counts = [bool(self.refused), len(self._times), self._wrong_calls, self._wrong_values]
        example = struct.unpack("iii", self._EXAMPLE.pack(*self._example))
        return [*(min(number, (1 << 31) - 1) for number in (*counts, *micros)), *example]

    def reading_of(self, numbers: list[int]) -> Reading:
        """Decode any replica's `as_numbers`. An error's text is taken from this replica."""
        has_raised, calls, wrong_calls, wrong_values, median, best, *packed = numbers
        at, got, right = self._EXAMPLE.unpack(struct.pack("iii", *packed))
        example = f"element {at} is {got:.8g}, expected {right:.8g}" if wrong_calls else ""
        refused = (self.refused or "it raised on another replica") if has_raised else ""
        wrong = list(range(wrong_calls))
        return Reading(calls, wrong, wrong_values, median / 1e6, best / 1e6, 0.0, example, refused)


def _row(case: Case, readings: dict[int, Reading]) -> Row:
    row = schedule.row_of(case.cell, case.part, readings)
    if not case.is_in_subgroups:
        return row
    # The graph has several calls, so its time is not that of any one of them.
    return replace(row, bytes=case.kind.size, time_us=None, best_us=None, bus_gb_per_s=None)
