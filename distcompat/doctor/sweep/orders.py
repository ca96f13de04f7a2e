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
    """Elements in each rank's part."""
    repeats: int


class Reading(NamedTuple):
    """One rank's, of one series."""

    calls: int
    wrong_calls: list[int]
    """Their numbers, since ranks may see different ones go wrong."""
    wrong_values: int
    median: float
    best: float
    """Both in seconds, of the call alone."""
    elapsed: float
    """Of the whole series, with filling and checking."""
    example: str = ""
    refused: str = ""


Order = Mapping[Members, list[Series]]
"""Disjoint groups, which run at the same time. The empty tuple is the job's default group."""

Readings = Mapping[int, list[Reading]]
"""By rank, one for each series of its group."""

Leader = Generator[Order, Readings, T]

WORLD: Members = ()
