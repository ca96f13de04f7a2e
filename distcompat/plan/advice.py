"""What a job learns about one backend from the saved report that ``DISTCOMPAT_FROM`` names.

The form is compact, because every rank sends its own copy to the others.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from distcompat.environment import backend_string
from distcompat.plan.cells import DTYPES, Cell, Collective, Grid, in_subgroups
from distcompat.plan.size_limits import SizeLimits
from distcompat.plan.verdicts import REPORT, Status, Verdict

_DETAIL = "by the report that DISTCOMPAT_FROM names"
_SURE = 8
"""How many wrong calls we would have expected at the smaller sizes before we trust those sizes."""
_LEAST_BYTES = 64
"""The smallest usable size limit. A call that needs smaller pieces counts as wrong."""


@functools.cache
def _positions() -> dict[Cell, int]:
    """Return a number for each cell, which is the same on every rank and every torch release."""
    of_xla = [Cell(Collective.PERMUTE), *map(in_subgroups, Collective)]
    cells = dict.fromkeys([*Grid(tuple(Collective), tuple(DTYPES)).cells(), *of_xla])
    return {cell: position for position, cell in enumerate(cells)}


@dataclass(frozen=True)
class Advice:
    """The calls that a report found refused, wrong, or right only below some size."""

    refused: int = 0
    wrong: int = 0
    """A bit mask, like ``refused``, with a bit at the position of each such cell."""
    limits: tuple[tuple[int, int], ...] = ()
    """`SizeLimits.swept`, with each cell as its position."""
    ranks: int = 1

    def overrule(self, verdicts: dict[Cell, Verdict]) -> None:
        """Mark in ``verdicts`` the cells that the report found wrong or refused.

        A verdict can only get worse, and one that is already a gap stays as it is.
        """
        for status, cells in ((Status.WRONG, self.wrong), (Status.REFUSED, self.refused)):
            for cell, verdict in verdicts.items():
                if cells >> _positions()[cell] & 1 and not verdict.is_gap:
                    verdicts[cell] = Verdict(status, _DETAIL, REPORT)

    def wrong_collectives(self, leave_out: Collection[Cell]) -> list[str]:
        """Return the names of the collectives that have given wrong values at any size."""
        limited = {position for position, most in self.limits if most}
        found = (
            str(cell.collective)
            for cell, position in _positions().items()
            if (self.wrong >> position & 1 or position in limited) and cell not in leave_out
        )
        return list(dict.fromkeys(found))

    def size_limits(self) -> SizeLimits:
        cells = list(_positions())
        return SizeLimits({cells[position]: most for position, most in self.limits}, self.ranks)


def merged(advices: Iterable[Advice]) -> Advice:
    """Combine the ranks' advice: every gap that any of them has, and the lowest of their limits."""
    advices, limits = list(advices), defaultdict(set)
    for advice in advices:
        for position, most in advice.limits:
            limits[position].add(most)
    return Advice(
        functools.reduce(operator.or_, (advice.refused for advice in advices)),
        functools.reduce(operator.or_, (advice.wrong for advice in advices)),
        tuple((at, min(found - {0}, default=0)) for at, found in sorted(limits.items())),
        max(advice.ranks for advice in advices),
    )


def advice_in(report: Mapping[str, Any], backend: str, device: str) -> Advice | None:
    """Return a report's advice on a backend and device type, or None if it has none.

    A damaged report raises an ordinary error, such as ``KeyError`` or ``TypeError``.
    """
    place, gaps = (backend, device), {Status.REFUSED: 0, Status.WRONG: 0}
    entries = [entry for group in report["capabilities"] for entry in group["backends"]]
    entries = [entry for entry in entries if (entry["backend"], entry["device"]) == place]
    for row in (row for entry in entries for row in entry["verdicts"]):
        cell = Cell.of(row["collective"], row["op"], row["dtype"], row["trait"])
        if row["status"] in gaps and cell in _positions():
            gaps[row["status"]] |= 1 << _positions()[cell]
    over_subgroups = report.get("subgroup_sweep")
    if over_subgroups and (over_subgroups["backend"], over_subgroups["device"]) == place:
        for row in (row for row in over_subgroups["rows"] if row["wrong_calls"]):
            gaps[Status.WRONG] |= 1 << _positions()[in_subgroups(Collective(row["collective"]))]
    sweep = report.get("sweep")
    if not sweep or sweep["device"] != device or not _serves(sweep["backend"], device, backend):
        return Advice(gaps[Status.REFUSED], gaps[Status.WRONG]) if entries else None
    series, limits = defaultdict(list), []
    for row in sorted(sweep["rows"], key=lambda row: row["bytes"]):
        series[Cell.of(row["collective"], row["op"], row["dtype"], None)].append(row)
    for cell, rows in series.items():
        most = right_up_to(rows)
        if most is not None:
            limits.append((_positions()[cell], most // DTYPES[str(cell.dtype)].size))
        elif any(row["wrong_calls"] for row in rows):
            gaps[Status.WRONG] |= 1 << _positions()[cell]
    ranks = max(1, operator.index(sweep["ranks"]))
    return Advice(gaps[Status.REFUSED], gaps[Status.WRONG], tuple(limits), ranks)


def _serves(given: str, device: str, backend: str) -> bool:
    """Return whether the doctor's ``--backend``, which may be compound, names this backend."""
    return any(entry in ((device, backend), ("", backend)) for entry in backend_string.parse(given))


def right_up_to(rows: list[Mapping[str, Any]]) -> int | None:
    """Return the largest size in bytes up to which a swept call can be trusted.

    ``rows`` holds the sweep's rows for one call, in order of size. The result is 0 if the call was
    right at every size, and None if it can be trusted at none.
    """
    failed = [index for index, row in enumerate(rows) if row["wrong_calls"] or row.get("refused")]
    if not failed:
        return 0
    below, span = rows[: failed[0]], rows[failed[0] : failed[-1] + 1]
    calls, wrong = (sum(row[key] for row in span) for key in ("calls", "wrong_calls"))
    is_rare = 0 < 2 * wrong < calls
    if is_rare and sum(row["calls"] for row in below) * wrong < _SURE * calls:
        return None
    if below and below[-1]["bytes"] >= _LEAST_BYTES:
        return operator.index(below[-1]["bytes"])
    return None
