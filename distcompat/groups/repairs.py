"""Counts the repairs that this rank has made, by kind of call and line of the user's code."""

from collections import Counter
from typing import NamedTuple

from distcompat.c10d import user_code
from distcompat.groups.registry import Registry


class RepairCount(NamedTuple):
    """How many times one kind of call, at one line, was repaired in one way."""

    call: str
    """The kind of call. Empty for a patch to FSDP2, DDP or another layer above the collectives."""
    fallbacks: tuple[str, ...]
    """The fallbacks used. Empty for an observed call that no fallback could have repaired."""
    line: str
    times: int

    def __str__(self) -> str:
        how = ", ".join(self.fallbacks) or "an error, as no fallback fits"
        what = f"{self.call} by {how}" if self.call else how
        where = f" at {self.line}" if self.line else ""
        return f"{self.times:>7,} x {what}{where}"


def repairs_of(registry: Registry) -> list[RepairCount]:
    """Return this rank's repairs, with the commonest first."""
    found: Counter[tuple[str, tuple[str, ...], str]] = Counter()
    for (fallbacks, cell, site), times in list(registry.sites.items()):
        found[str(cell or ""), tuple(map(str, fallbacks)), user_code.name_of(site)] += times
    return [RepairCount(*key, times) for key, times in found.most_common()]
