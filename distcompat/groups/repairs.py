"""The repairs that this rank has made, by call and by line of the user's code."""

from collections import Counter
from typing import NamedTuple

from distcompat.c10d import user_code
from distcompat.groups.registry import Registry


class RepairCount(NamedTuple):
    call: str
    """Empty for a patch above the collectives."""
    fallbacks: tuple[str, ...]
    """Empty for an observed call that none could have repaired."""
    line: str
    times: int

    def __str__(self) -> str:
        how = ", ".join(self.fallbacks) or "an error, as no fallback fits"
        what = f"{self.call} by {how}" if self.call else how
        return f"{self.times:>7,} x {what}{f' at {self.line}' if self.line else ''}"


def repairs_of(registry: Registry) -> list[RepairCount]:
    """The commonest first."""
    found: Counter[tuple[str, tuple[str, ...], str]] = Counter()
    for (fallbacks, cell, site), times in list(registry.sites.items()):
        found[str(cell or ""), tuple(map(str, fallbacks)), user_code.name_of(site)] += times
    return [RepairCount(*key, times) for key, times in found.most_common()]
