"""What rank 0 tells the ranks to run, and what they measured. Plain tuples: both go as JSON."""

from collections.abc import Generator, Mapping
from typing import NamedTuple, TypeVar

from distcompat.plan.cells import Cell

T = TypeVar("T")

Members = tuple[int, ...]


class Series(NamedTuple):
    """The same call, several times over."""

    cell: Cell
    part: int
    """The length of each rank's part."""
    repeats: int


class Reading(NamedTuple):
    """What one rank measured in one series."""

    calls: int
    wrong_calls: list[int]
    """The numbers of the wrong calls, since ranks may see different ones go wrong."""
    wrong_values: int
    median: float
    best: float
    """The median and the best are in seconds, and of the call alone."""
    elapsed: float
    """The seconds of the whole series, with filling and checking."""
    example: str = ""
    refused: str = ""


Order = Mapping[Members, list[Series]]
"""Disjoint groups, which run at the same time. The empty tuple is the job's default group."""

Readings = Mapping[int, list[Reading]]
"""Each rank's readings, one for each series of its group."""

Leader = Generator[Order, Readings, T]

WORLD: Members = ()
