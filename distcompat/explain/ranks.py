"""Which rank a line of a log is from, and which ranks it speaks of."""

import functools
import re
from typing import NamedTuple

_NUMBER = r"(\d{1,6})"
MARK = (
    r" *\d{1,6}:(?: |$)|\[rank\d+\]: ?|\[default\d+\]:|\[[\d,]+\](?:<std\w+>:| )"
    r"|[a-z][\w.-]{0,64}\d[\w.-]{0,64} \d+: |\(\w+ [^()]{0,64}pid=[^()]{0,64}\) "
)
"""What torch or a launcher puts at the start of a rank's lines."""
# A log collector puts the time before each line, and pdsh the host. Neither tells ranks apart.
_STAMP = r".{0,120}?(?=\[rank\d+\]:)|\d{4}-\d\d-\d\dT[\d:.+-]{8,24}Z? (?:std\w+ [FP] )?"
_MARGIN = re.compile(rf"(?:{_STAMP})?((?:{MARK}){{0,4}})")

# Surest first. `[PG 1 Rank 0]` counts within a group, and some tools number the lines as `[7]`.
_RANKS = [
    re.compile(pattern)
    for pattern in (
        rf"\[rank{_NUMBER}\]",
        rf"^\s*{_NUMBER}: (?!\[default)",  # srun --label, unless it labels a node's torchrun
        rf"^\[(?:\d+,)?{_NUMBER}\]<std",  # Open MPI's --tag-output, and horovodrun
        rf"^[a-z][\w.-]{{0,64}}\d[\w.-]{{0,64}} {_NUMBER}: ",  # PALS's --label
        rf"(?i)\[rank[ =:_]+{_NUMBER}\]",
        rf"\(default_pg\) Rank {_NUMBER}\]|\[PG 0 Rank {_NUMBER}\]",
        rf"^\(\w+ rank={_NUMBER} pid=",  # vLLM's workers
        # Hydra's -prepend-rank. Just before NCCL's own words, the number is a device's.
        rf"^\[{_NUMBER}\] (?!(?:\S+:\d+ )?NCCL )",
        # What a launcher says of a rank.
        rf"\btasks? {_NUMBER}(?:-\d+)?: |\brank {_NUMBER} (?:with PID|died|exited)",
        rf"\b[pP]rocess {_NUMBER} terminated with",
        # These count within a node, so they serve only where nothing else does.
        rf"^(?!\s*[1-9]\d*: ).*?\[default{_NUMBER}\]|\) local_rank: {_NUMBER}",
    )
]
_BLAMED = re.compile(
    rf"Ranks? (\d[\d, ]{{0,400}}) failed to pass monitoredBarrier|detected from rank: {_NUMBER}"
)
_RUN = re.compile(rf"{_NUMBER}(?:-{_NUMBER})?")
_PREFIX = re.compile(rf"\[rank{_NUMBER}\]")
_LABEL = re.compile(rf"\n *{_NUMBER}: ")
_SIZES = [
    re.compile(rf"""{name}["']?(?: ?[=:] ?| ){_NUMBER}\b(?!\.\d)""")
    for name in ("orld[_ ]size", "WORLD_SIZE", "anks(?<=n[rR]anks)")
]


@functools.lru_cache(maxsize=1024)
def rank_of(line: str) -> int | None:
    """Return the rank that wrote a line, or of which a launcher's line speaks."""
    for mark in _RANKS:
        if found := mark.search(line):
            return int(found[found.lastindex or 0])
    return None


def split_margin(line: str) -> tuple[str, str]:
    """Split the marks at the start of a line from what the rank itself wrote."""
    margin = _MARGIN.match(line)
    if margin is None:
        return "", line
    return margin[1], line[margin.end() :]


def blamed_in(line: str) -> list[int]:
    """List the other ranks that a rank's message says are at fault."""
    found = _BLAMED.search(line)
    if found is None:
        return []
    return listed(found[1] or found[2])


def listed(text: str) -> list[int]:
    """List the ranks in a text such as ``0-2, 7``."""
    runs = (range(int(first), int(last or first) + 1) for first, last in _RUN.findall(text))
    return sorted({rank for run in runs for rank in run})


class Sizes(NamedTuple):
    """The least number of ranks that the job has, by each kind of evidence."""

    by_prefix: int = 0
    by_label: int = 0
    stated: int = 0


def sizes_in(text: str) -> Sizes:
    """Find the highest ranks that a text labels, and the largest world size that it states."""

    def largest(*patterns: re.Pattern[str]) -> int:
        return max((int(n) for pattern in patterns for n in {*pattern.findall(text)}), default=-1)

    return Sizes(largest(_PREFIX) + 1, largest(_LABEL) + 1, largest(*_SIZES))
