"""Counts the calls that have been verified, for the report."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Totals:
    """Counts of calls, over all of this rank's groups."""

    calls: int = 0
    checked: int = 0
    right: Counter[str] = field(default_factory=Counter)
    """The calls found correct, by collective, op and dtype."""
    wrong: int = 0
    skipped: int = 0
    """The checks that were dropped, as when a rank had no record of the call."""
