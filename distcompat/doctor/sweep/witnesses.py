"""Choosing which of the sweep's calls to run again, on pairs or through distcompat. Pure."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from distcompat.doctor.sweep import table
from distcompat.doctor.sweep.orders import Series
from distcompat.doctor.sweep.schedule import SMALL_PARTS
from distcompat.doctor.sweep.table import Row
from distcompat.plan.cells import Cell, Collective

# A sign of slowness only starts the search. It takes the pairs' evidence to call anything slow.
_LATENCY, _BYTES_A_SECOND = 0.01, 50e6
_LONGEST_CALL, _LONGEST_ROUTINE_CALL = 0.3, 0.12


class Witness(NamedTuple):
    """A call that shows a fault on the whole job."""

    cell: Cell
    part: int
    ranks: int
    repeats: int
    seconds: float
    """The time of one call."""
    is_slow: bool = False
    is_routine: bool = False
    """Whether it is run with no sign of a fault, since only other pairs show what is normal."""

    def __str__(self) -> str:
        return f"{self.cell} at {table.size_text(table.bytes_of(self.cell, self.part, self.ranks))}"

    def on(self, ranks: int, repeats: int) -> Series:
        """Return the same call for a group of ``ranks``.

        Its tensor is no smaller, since faults go by size, and its length is odd if it was.
        """
        part = self.part
        if part > max(SMALL_PARTS):
            whole = part * table.parts_in(self.cell.collective, self.ranks)
            part = -(-whole // table.parts_in(self.cell.collective, ranks)) | self.part % 2
        return Series(self.cell, part, repeats)


def _of(row: Row, ranks: int, repeats: int) -> Witness:
    part = row.bytes // table.bytes_of(row.cell, 1, ranks)
    return Witness(row.cell, part, ranks, repeats, _seconds(row))


def _seconds(row: Row) -> float:
    return (row.best_us or 0) / 1e6


def wrong(rows: Iterable[Row], ranks: int) -> list[Witness]:
    """Return each wrong call, at its first wrong size and at its last."""
    found = []
    for series in table.by_cell(rows).values():
        if span := table.wrong_span(series):
            found.append(_of(span[0], ranks, table.calls_to_see_again(series)))
            found += [_of(row, ranks, 2) for row in span[1:][-1:]]
    return found


def for_pairs(rows: Iterable[Row], ranks: int, hosts: int) -> list[Witness]:
    """Return the surest wrong call of each collective, and the slowest calls."""
    series = table.by_cell(rows).values()
    surest: dict[Collective, Witness] = {}
    for one in series:
        repeats = table.calls_to_see_again(one) if table.wrong_span(one) else 0
        seen = [_of(row, ranks, repeats) for row in one if row.wrong_calls]
        # The smallest keep their parts on a pair, so the tensor shrinks, perhaps below the fault.
        for witness in ([w for w in seen if w.part > max(SMALL_PARTS)] or seen)[:1]:
            known = surest.setdefault(witness.cell.collective, witness)
            if witness.repeats < known.repeats:
                surest[witness.cell.collective] = witness
    # At two sizes in a row: one large call may just have met other load.
    neighbours = (two for one in series for two in itertools.pairwise(one))
    slow = [row for two in neighbours if min(map(_lag, two)) > 1 for row in two]
    slow.sort(key=lambda row: -_lag(row) / max(1, _seconds(row) / _LONGEST_CALL))
    if slow:
        # An all-reduce too: on a pair it sends the most, and both ways, so it shows a link best.
        both_ways = [row for row in slow if row.collective is Collective.ALL_REDUCE]
        chosen = dict.fromkeys([*both_ways[:1], slow[0]])
        return [*surest.values(), *(_of(row, ranks, 0)._replace(is_slow=True) for row in chosen)]
    timed = [row for row in next(iter(series), []) if 0 < _seconds(row) < _LONGEST_ROUTINE_CALL]
    if hosts > 2 and timed:
        return [*surest.values(), _of(timed[-1], ranks, 0)._replace(is_slow=True, is_routine=True)]
    return list(surest.values())


def _lag(row: Row) -> float:
    return _seconds(row) / (_LATENCY + row.bytes / _BYTES_A_SECOND)


def seconds_a_call(rows: Iterable[Row]) -> float:
    """Return the least time of a small call, averaged over the kinds of call."""
    series = table.by_cell(row for row in rows if row.calls).values()
    return sum(min(map(_seconds, one)) for one in series) / max(1, len(series))
