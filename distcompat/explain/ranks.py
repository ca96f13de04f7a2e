"""Which rank a line of a log is from, by the marks that torch and the launchers put there."""

import functools
import re
from typing import NamedTuple

_NUMBER = r"(\d{1,6})"
# Surest first. `[PG 1 Rank 0]` counts within a group, and some tools number the lines as `[7]`.
_MARKS = [
    re.compile(pattern)
    for pattern in (
        rf"\[rank{_NUMBER}\]",
        rf"^\s*{_NUMBER}: ",  # srun --label
        rf"^\[(?:\d+,)?{_NUMBER}\]<std",  # Open MPI's --tag-output, and horovodrun
        rf"^[a-z][\w.-]*\d[\w.-]* {_NUMBER}: ",  # PALS's --label
        rf"(?i)\[rank[ =:_]+{_NUMBER}\]",
        rf"\(default_pg\) Rank {_NUMBER}\]|\[PG 0 Rank {_NUMBER}\]",
        rf"^\(\w+ rank={_NUMBER} pid=",  # vLLM's workers
        # Hydra's -prepend-rank. Just before NCCL's own words, the number is a device's.
        rf"^\[{_NUMBER}\] (?!(?:\S+:\d+ )?NCCL )",
        # What a launcher says of a rank.
        rf"\btasks? {_NUMBER}(?:-\d+)?: |\brank {_NUMBER} (?:with PID|died|exited)",
        rf"\b[pP]rocess {_NUMBER} terminated with",
    )
]
# These count within a node, so they serve only where nothing else does.
_LOCAL = re.compile(rf"\[default{_NUMBER}\]|\) local_rank: {_NUMBER}")
_PREFIX = re.compile(rf"\[rank{_NUMBER}\]")
_LABEL = re.compile(rf"\n *{_NUMBER}: ")
_SIZES = [
    re.compile(rf"""{name}["']?(?: ?[=:] ?| ){_NUMBER}\b(?!\.\d)""")
    for name in ("world_size", "WORLD_SIZE", "orld size", "nranks", "nRanks")
]


@functools.lru_cache(maxsize=1024)
def rank_of(line: str) -> int | None:
    for mark in (*_MARKS, _LOCAL):
        if found := mark.search(line):
            return int(found[found.lastindex or 0])
    return None


class Sizes(NamedTuple):
    """The job has at least so many ranks, by each kind of evidence."""

    by_prefix: int = 0
    by_label: int = 0
    stated: int = 0


def sizes_in(text: str) -> Sizes:
    def largest(*patterns: re.Pattern[str]) -> int:
        return max((int(n) for pattern in patterns for n in {*pattern.findall(text)}), default=-1)

    return Sizes(largest(_PREFIX) + 1, largest(_LABEL) + 1, largest(*_SIZES))
