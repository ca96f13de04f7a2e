"""Verdicts: what is known about how a backend handles each kind of call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from distcompat.plan.cells import Cell, Name


class Status(Name):
    """How a backend handles a kind of call, in order from best to worst."""

    NATIVE = "native"
    UNTESTED = "untested"
    DISTRUSTED = "distrusted"
    REFUSED = "refused"
    WRONG = "wrong"


_GAPS = frozenset((Status.DISTRUSTED, Status.REFUSED, Status.WRONG))


TRIED, CATALOGUE, REPORT = "tried", "catalogue", "report"


@dataclass(frozen=True)
class Verdict:
    """The status of one kind of call on one backend, with the reason for it."""

    status: Status
    detail: str = ""
    """The error if refused, the values if wrong, the fault's id if distrusted."""
    evidence: str = field(default="", compare=False)
    """How the status is known: `TRIED`, `CATALOGUE`, `REPORT`, "inferred from <cell>", or empty."""

    @property
    def is_gap(self) -> bool:
        """Whether the call needs a fallback, because it is refused, wrong or distrusted."""
        return self.status in _GAPS

    @property
    def is_broken(self) -> bool:
        """Whether the call is known to fail. `is_gap` also covers calls that are only suspect."""
        return self.status is Status.REFUSED or self.status is Status.WRONG

    def inferred_from(self, cell: Cell) -> "Verdict":
        """Return this verdict, which is on ``cell``, for use on a similar untried cell."""
        if self.evidence != TRIED:
            return self
        return Verdict(self.status, self.detail, f"inferred from {cell}")

    def __str__(self) -> str:
        text = f"{self.status}: {self.detail}" if self.detail else str(self.status)
        return f"{text} ({self.evidence})" if self.evidence else text


NATIVE = Verdict(Status.NATIVE, evidence=TRIED)
UNTESTED = Verdict(Status.UNTESTED)

Verdicts = Mapping[Cell, Verdict]

_SEVERITY = {status: position for position, status in enumerate(Status)}


def doubt(detail: str, similar: Cell) -> Verdict:
    """Return a verdict that distrusts a cell because a similar one has failed."""
    return Verdict(Status.DISTRUSTED, detail, f"inferred from {similar}")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: _SEVERITY[verdict.status])


def verdict_of(verdicts: Verdicts, cell: Cell) -> Verdict:
    """Return a cell's verdict, or `UNTESTED` if it has none.

    A cell with both a dtype and a tensor trait gets the worse of the verdicts on those two.
    """
    if cell.trait is None or cell.dtype is None:
        return verdicts.get(cell, UNTESTED)
    by_dtype = verdicts.get(Cell(cell.collective, cell.op, cell.dtype), UNTESTED)
    return worst([by_dtype, verdicts.get(Cell(cell.collective, trait=cell.trait), UNTESTED)])
