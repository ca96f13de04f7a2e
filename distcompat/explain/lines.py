"""Recover the lines that ranks wrote, from text that a terminal has wrapped or a pipe mixed."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from distcompat.explain import ranks

CHUNK = 1 << 18
LONGEST_LINE = 1500
_TERMINAL_WIDTHS = range(60, 400)
_LONG_WORD = 8
_MOST_ROWS = 30
"""A wrapped line has at most so many rows."""

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_RANK_MARK = re.compile(r"\[rank\d+\]:")
# How the lines of torch, NCCL, Python and the launchers begin. The rest of a wrapped line may
# begin with anything else.
_BEGINNING = re.compile(
    rf"{ranks.MARK}|\[?[EWIF]\d{{3,4}} \d\d:|\[[EWIF] |\[?\d{{4}}-\w+-\d\d|[\w.-]+:\d+:\d+ \["
    r"|(?:ERROR|WARNING|INFO|srun|slurmstepd|distcompat):|\s\s|[\w.]*[a-z](?:Error|Exception)\b"
    r"|Traceback|Thread |frame #|terminate called|Exception raised|Last error|[-=*]{4}|\s*$"
)
_MID_SENTENCE = re.compile(r" ?[a-z_]+(?:[ ,=(]|\.?$)")
# The watchdog's messages end in a full stop or a call's number, so one that does not was cut.
_CUT_REPORT = re.compile(
    r"(?:NCCL\.cpp:\d+\]|WorkNCCL\()(?!.{0,1500}(?:\.|completed work: -?\d+) *$)"
)


class _Wrapping(NamedTuple):
    """How the long lines of a text were broken into rows."""

    width: int
    is_at_spaces: bool
    """A mail breaks a line at a space, and drops that. A terminal breaks it at its last column."""

    def joint(self, row: str, following: str) -> str | None:
        """Return what stood between two rows, or None if the first was not full."""
        if self.is_at_spaces and (" " in row or len(row) < self.width):
            is_full = len(row) + 1 + len(following.partition(" ")[0]) > self.width
            return " " if is_full else None
        # Copying from a terminal may drop a space at the end of a row.
        return {0: "", 1: " "}.get(self.width - len(row))


class Block(NamedTuple):
    """Some consecutive lines of a log."""

    lines: list[str]
    numbers: Sequence[int]
    """The number of the row on which each line begins, as `grep -n` counts."""
    text: str


def blocks(chunks: Iterable[str]) -> Iterator[Block]:
    """Yield a log in blocks of whole lines, without colour codes and with broken lines mended."""
    first = 1
    for text in _pieces(chunks):
        text = _ESCAPES.sub("", text).replace("\xa0", " ").replace("\r\n", "\n")
        rows = text.removesuffix("\n").split("\n")
        wrapping = _wrapping(rows)
        is_mixed = max(map(str.count, rows, itertools.repeat("[rank"))) > 1
        is_cut = "NCCL" in text and any(_CUT_REPORT.search(row) for row in rows if "NCCL" in row)
        if wrapping or is_mixed or is_cut:
            yield _mended(rows, first, wrapping)
        else:
            yield Block(rows, range(first, first + len(rows)), text)
        first += text.count("\n")


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Yield whole lines. Only one that is longer than a chunk comes in parts, which overlap."""
    rest, is_one_line = "", True
    for chunk in chunks:
        rest += chunk
        is_one_line &= "\n" not in rest and len(rest) <= CHUNK
        if len(rest) <= CHUNK:
            continue
        if end := _last_beginning(rest):
            yield rest[:end]
            rest = rest[end:]
        else:
            yield rest
            rest = rest[-LONGEST_LINE:]
    # Elsewhere a carriage return is a progress bar's, and does not count as a line.
    yield rest.replace("\r", "\n") if is_one_line else rest


def _last_beginning(text: str) -> int:
    """Find where the text can be cut without parting the rows of a wrapped line."""
    last = at = text.rfind("\n")
    for _ in range(_MOST_ROWS):
        if at < 0:
            break
        if at < last and _BEGINNING.match(text, at + 1):
            return at + 1
        at = text.rfind("\n", 0, at)
    return last + 1


def _wrapping(rows: list[str]) -> _Wrapping | None:
    """Work out how the rows were wrapped, or return None if they were not.

    In a wrapped text, most of the widest rows go on in the next row.
    """
    lengths = list(map(len, rows))
    width = max(lengths)
    if width not in _TERMINAL_WIDTHS:
        return None
    is_wide = map(operator.gt, lengths, itertools.repeat(width - _LONG_WORD))
    widest = list(itertools.islice(itertools.compress(itertools.pairwise(rows), is_wide), 100))
    broken = [pair for pair in widest if _may_go_on(*pair)]
    # Every text has a widest row, so a single one proves nothing unless it ends in mid-sentence.
    is_chance = len(broken) == 1 and not _MID_SENTENCE.match(broken[0][1])
    if 2 * len(broken) <= len(widest) or is_chance:
        return None
    at_the_edge = sum(len(row) >= width - 1 for row, _ in broken)
    return _Wrapping(width, is_at_spaces=at_the_edge < 0.8 * len(broken))


def _may_go_on(row: str, following: str) -> bool:
    """Return whether the following row could be the rest of this one."""
    is_a_new_sentence = row.endswith(".") and following[:1].isupper()
    return not (is_a_new_sentence or row[:4] == following[:4] or _BEGINNING.match(following))


def _mended(rows: list[str], first: int, wrapping: _Wrapping | None) -> Block:
    """Join the rows of each wrapped line, and split the lines that ranks wrote into one row."""
    lines: list[str] = []
    numbers: list[int] = []
    previous = ""
    interrupted = None  # The index of the line into which another rank wrote.
    for number, row in enumerate(rows, first):
        is_resumed = interrupted is not None and previous.endswith(".")
        joint = _joint(previous, row, lines[-1], wrapping) if lines and not is_resumed else None
        previous = row
        if joint is not None:
            row, number = lines.pop() + joint + row, numbers.pop()
        elif interrupted is not None and _may_go_on(lines[interrupted], row):
            lines[interrupted] += row
            previous, interrupted = "", None
            continue
        else:
            interrupted = None
        parts = _parts(row) if row.count("[rank") > 1 else [row]
        if len(parts) > 1:
            interrupted = len(lines)
        lines += parts
        numbers += [number] * len(parts)
    return Block(lines, numbers, "\n".join(lines))


def _parts(row: str) -> list[str]:
    cuts = [mark.start() for mark in _RANK_MARK.finditer(row)][1:]
    return [row[start:end] for start, end in itertools.pairwise([0, *cuts, len(row)])]


def _joint(previous: str, row: str, line: str, wrapping: _Wrapping | None) -> str | None:
    """Return what joins a row to the line that ends in the row before, or None if it is no part."""
    if not (wrapping or "NCCL" in line) or not previous or len(line) > LONGEST_LINE:
        return None
    if not _may_go_on(previous, row):
        return None
    joint = wrapping.joint(previous, row) if wrapping else None
    if joint is not None and _BEGINNING.match(line):
        return joint
    return "" if _CUT_REPORT.search(line) else None
