"""What the lines around an error show, for words that do not tell by themselves.

A log may repeat such words on every line. So each line is searched once, for all the evidence that
any rule asks for, and not again for each error near it.
"""

import functools
import re
from collections import defaultdict, deque
from typing import NamedTuple

from distcompat.explain import known, ranks
from distcompat.explain.known import COLLECTIVE
from distcompat.explain.lines import LONGEST_LINE
from distcompat.explain.signs import squeezed

# A traceback's innermost two frames, among the lines that other ranks print meanwhile.
OWN_LINES, LINES_BEFORE, LINES_AFTER = 6, 200, 3

# How each backend shows in a traceback or a message.
_BACKEND_NAMES = {
    "nccl": (b"nccl",),
    "gloo": (b"gloo",),
    "xccl": (b"xccl", b"+xpu", b"torch.xpu", b"device=xpu"),
    "ccl": (b"processgroupccl", b"oneccl_bind", b"torch_ccl", b"backend=ccl", b"backend:ccl"),
    "mpi": (b"processgroupmpi", b"backend=mpi", b"backend:mpi", b"mpibackend", b"group(mpi"),
    "ucc": (b"processgroupucc", b"backend=ucc"),
    "hccl": (b"hccl", b"torch_npu"),
    "xla": (b"torch_xla",),
    "mooncake": (b"mooncake",),
}
FRAME = r'(?-i:File "|File \S+:\d+|Traceback \(most|-> ?\d+ )'
BACKWARD = "backward"
IGNORED = "Exception ignored"
_NUMBER = re.compile(r"\b\d+")
_NATIVE_FRAME = re.compile(r"frame #|raised from|@ +0x")


class Surroundings(NamedTuple):
    """What a line and its rank's nearest lines show, such as a traceback's innermost frames."""

    evidence: frozenset[str]
    """The patterns that these lines match."""
    named_here: frozenset[str]
    """The backends that these lines name."""
    named_in_log: frozenset[str]
    """The backends that the log has named so far."""

    def show(self, pattern: str) -> bool:
        return pattern in self.evidence


def backends_in(flat: bytes) -> frozenset[str]:
    """Return the backends that a squeezed text names."""
    return frozenset(
        backend for backend, names in _BACKEND_NAMES.items() for name in names if name in flat
    )


class _Line(NamedTuple):
    """What a line shows. Most lines show nothing, so there are few distinct values."""

    evidence: frozenset[str]
    backends: frozenset[str]


@functools.cache
def _patterns() -> list[re.Pattern[str]]:
    wanted = {COLLECTIVE, FRAME, BACKWARD, IGNORED}
    for generic in known.generic_strings().values():
        wanted.update(generic.beside)
    wanted.update(error.beside for error in known.errors().values() if error.beside)
    return [re.compile(pattern, re.I) for pattern in wanted]


@functools.lru_cache(maxsize=1024)
def _read(line: str) -> _Line:
    # Repeats often differ only in a time or a step, and no rule asks for a certain number.
    return _search(_NUMBER.sub("0", line))


@functools.lru_cache(maxsize=1024)
def _search(line: str) -> _Line:
    evidence = [pattern.pattern for pattern in _patterns() if pattern.search(line)]
    return _Line(frozenset(evidence), backends_in(squeezed(line)))


@functools.lru_cache(maxsize=1024)
def _together(lines: frozenset[_Line], named_in_log: frozenset[str]) -> Surroundings:
    named_here = frozenset(backend for line in lines for backend in line.backends)
    names = _read(" ".join(sorted(named_here or named_in_log)))
    evidence = names.evidence.union(*(line.evidence for line in lines))
    return Surroundings(evidence, named_here, named_in_log)


class Neighbours:
    """Each rank's latest lines in one block of a log. Ask for lines in their order."""

    def __init__(self, lines: list[str], named_in_log: frozenset[str]) -> None:
        self._lines = lines
        self._named_in_log = named_in_log
        self._next = 0
        self._latest: defaultdict[int | None, deque[int]] = defaultdict(
            lambda: deque(maxlen=OWN_LINES)
        )

    def around(self, index: int, line: str) -> Surroundings:
        """Return the surroundings of the line at ``index``. ``line`` is its part with the error."""
        first = max(0, index - LINES_BEFORE)
        for at in range(max(self._next, first), index):
            self._remember(at)
        self._next = index
        rank = ranks.rank_of(line)
        # A line with no rank may be any rank's.
        earlier = [at for writer in {None, rank} for at in self._latest[writer]]
        near = {line}
        for at in sorted(earlier, reverse=True)[:OWN_LINES]:
            other = self._lines[at][:LONGEST_LINE]
            # The frames of an earlier error say nothing of this one.
            if at < first or "Error: " in other or "Exception: " in other:
                break
            near.add(other)
        # Only C++ prints its frames after the message.
        for other in self._lines[index + 1 : index + 1 + LINES_AFTER]:
            if _NATIVE_FRAME.search(other):
                near.add(other[:LONGEST_LINE])
        return _together(frozenset(map(_read, near)), self._named_in_log)

    def _remember(self, at: int) -> None:
        line = self._lines[at][:LONGEST_LINE]
        if line.strip():
            self._latest[ranks.rank_of(line)].append(at)
