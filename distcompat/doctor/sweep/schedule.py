"""The sweep's sizes, and how often each is repeated in the time that there is. Pure."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from distcompat.doctor.sweep.orders import WORLD, Leader, Reading, Series
from distcompat.doctor.sweep.table import CELLS, Row, bus_bandwidth, bytes_of
from distcompat.plan.cells import Cell

MAX_SIZE = 64 << 20
REPEATS = 25
SMALL_PARTS = (1, 7)
"""The two smallest lengths, in elements. The probe tries the same two."""

_BYTES_ON_A_CPU = 32 << 20
"""The bytes that each call moves at each size by default, since a CPU is slow at large ones."""

Step = dict[Cell, int]
"""One size: the elements in a part, for each call."""


def steps(max_size: int, ranks: int, cells: Iterable[Cell] = CELLS) -> list[Step]:
    """Return the sizes: one element, seven, and then the powers of two.

    Every other one is made odd, so that the backend must handle a tail.
    """
    powers = [1 << n for n in (6, 8, *range(10, max_size.bit_length())) if 1 << n < max_size]
    targets = [(size, size.bit_length() % 2 == 0) for size in powers] + [(max_size, False)]
    found: list[Step] = [{} for _ in range(len(SMALL_PARTS) + len(targets))]
    for cell in cells:
        unit, last = bytes_of(cell, 1, ranks), 0
        parts = [*SMALL_PARTS, *(_rounded(size // unit, is_odd) for size, is_odd in targets)]
        for step, part in zip(found, parts, strict=True):
            if last < part <= max(1, max_size // unit):
                step[cell] = last = part
    return [step for step in found if step]


def _rounded(part: int, is_odd: bool) -> int:
    """Make a length odd, or else aligned.

    A power of two over three ranks is odd, and would never take a backend's aligned path.
    """
    if is_odd:
        return part | 1
    return part - part % 16 if part > 256 else part


def default_repeats(size: int, device: str) -> int:
    return max(1, min(REPEATS, round(_BYTES_ON_A_CPU / size))) if device == "cpu" else REPEATS


@dataclass
class Schedule:
    steps: list[Step]
    ranks: int
    device: str
    repeats: int | None
    """The calls at each size, or None for the default."""
    seconds_left: Callable[[], float]
    keep: Callable[[list[Row]], None]
    """A function that is given each size's rows as they come, so that a hang loses none."""
    rows: dict[tuple[Cell, int], Row] = field(default_factory=dict)

    def lead(self) -> Leader[bool]:
        """Order every size once, and then the repeats. Return whether all fitted in the time."""
        costs: list[float] = []
        for step in self.steps:
            if len(costs) >= len(SMALL_PARTS) and 2 * costs[-1] > self.seconds_left():
                break
            costs.append((yield from self._run(step, 1)))
        is_whole = len(costs) == len(self.steps)
        # A first call may also have to connect, so a larger size can have cost less.
        costs = [max(1e-6, min(costs[index:])) for index in range(len(costs))]
        reached = self.steps[: len(costs)]
        wanted = [
            (self.repeats or default_repeats(self._size(s), self.device)) - 1 for s in reached
        ]
        needs = [count * cost for count, cost in zip(wanted, costs, strict=True)]
        for index, step in enumerate(reached):
            share = _fair_share(needs[index:], max(0, self.seconds_left()))
            repeats = wanted[index] if needs[index] <= share else int(share / costs[index])
            is_whole &= repeats == wanted[index]
            served = {c: part for c, part in step.items() if self.rows[c, part].calls}
            if repeats and served:
                yield from self._run(served, repeats)
        return is_whole

    def _size(self, step: Step) -> int:
        return max(bytes_of(cell, part, self.ranks) for cell, part in step.items())

    def _run(self, step: Step, repeats: int) -> Leader[float]:
        readings = yield {WORLD: [Series(cell, part, repeats) for cell, part in step.items()]}
        for index, key in enumerate(step.items()):
            by_rank = {rank: found[index] for rank, found in sorted(readings.items())}
            self.rows[key] = row_of(*key, by_rank, self.rows.get(key))
        self.keep([self.rows[key] for key in step.items()])
        return max(sum(reading.elapsed for reading in found) for found in readings.values())


def _fair_share(needs: list[float], seconds: float) -> float:
    """Return the most seconds that one size may take, if the others' spare time is shared out."""
    for served, need in enumerate(sorted(needs)):
        if need > seconds / (len(needs) - served):
            return seconds / (len(needs) - served)
        seconds -= need
    return max(needs)


def row_of(cell: Cell, part: int, by_rank: Mapping[int, Reading], before: Row | None = None) -> Row:
    """Join the ranks' readings of one call into a row.

    ``before`` is the row of the first call, whose time counts only if there is no other.
    """
    readings, ranks = by_rank.values(), len(by_rank)
    size = bytes_of(cell, part, ranks)
    before = before or Row(cell.collective, cell.op, str(cell.dtype), size, 0, 0)
    calls = max(reading.calls for reading in readings)
    time, best, bandwidth = before.time_us, before.best_us, before.bus_gb_per_s
    if calls:
        seconds = max(1e-9, statistics.fmean(reading.median for reading in readings))
        time = round(1e6 * seconds, 1)
        best = min(round(1e6 * max(reading.best for reading in readings), 1), best or float("inf"))
        bandwidth = float(f"{bus_bandwidth(cell.collective, size, ranks, seconds):.4g}")
    examples = (f"on rank {rank}, {r.example}" for rank, r in by_rank.items() if r.example)
    return Row(
        cell.collective,
        cell.op,
        str(cell.dtype),
        size,
        calls=before.calls + calls,
        wrong_calls=before.wrong_calls + len({n for r in readings for n in r.wrong_calls}),
        wrong_values=before.wrong_values + sum(reading.wrong_values for reading in readings),
        time_us=time,
        best_us=best,
        bus_gb_per_s=bandwidth,
        example=before.example or next(examples, ""),
        refused=before.refused or next((r.refused for r in readings if r.refused), ""),
    )
