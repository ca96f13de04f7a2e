"""Processes sorted into sides by what each is doing, with the odd one out first."""

from collections.abc import Mapping
from dataclasses import dataclass

from distcompat.errors import name_ranks

_MOST_NAMES = 4

Process = int | str
"""A rank, or another name for a process whose rank the log does not give."""


@dataclass(frozen=True)
class Side:
    """The processes that are in one state."""

    who: str
    ranks: list[int]
    """The ranks of those processes for which the log gives one."""
    count: int
    state: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of comparing the ranks' stacks, or their calls in NCCL's trace."""

    kind: str
    """The `reading` of the entry that explains this comparison, or "" if none does."""
    title: str
    sides: list[Side]
    has_odd_one: bool
    """Whether the first side stands out from the others."""
    line: int
    sure: bool = True
    note: str = ""


def sides_of(states: Mapping[Process, str]) -> list[Side]:
    """Group the processes by their states. Sides of one size keep the order given."""
    groups: dict[str, list[Process]] = {}
    for process, state in states.items():
        groups.setdefault(state, []).append(process)
    sides = [_side(processes, state) for state, processes in groups.items()]
    return sorted(sides, key=lambda side: side.count)


def _side(processes: list[Process], state: str) -> Side:
    ranks = sorted(one for one in processes if isinstance(one, int))
    names = [one for one in processes if isinstance(one, str)]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    if ranks:
        names.insert(0, name_ranks(ranks))
    return Side(", ".join(names), ranks, len(processes), state)
