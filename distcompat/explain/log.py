"""Reading a log of any size: what it holds, and which failure came first."""

import functools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.doctor.pasted import text
from distcompat.explain import known, matching, ranks, surroundings, watchdog
from distcompat.explain.known import Role
from distcompat.explain.matching import UNKNOWN_ERROR, Match
from distcompat.explain.signs import Sign, squeezed
from distcompat.explain.surroundings import (
    LINES_AFTER,
    LINES_BEFORE,
    LONGEST_LINE,
    OWN_LINES,
)

CHUNK = 1 << 18
_OVERLAP = LONGEST_LINE
_MOST_PROCESSES = 64

_SOURCE_LINE = re.compile(r"""\braise [\w.]+\(|\bassert .{1,200}, f["']""")
_ROOT_CAUSE = re.compile(r"first observed failure.{0,400}?\brank +: (\d{1,6}) \(local", re.S)
_ENDS_A_TRACEBACK = re.compile(r"(?:Error|Exception): ")
_WARNING = re.compile(r"NCCL INFO|\|CCL_(?:WARN|INFO)\||\w+Warning: |\[W\d* |\bINFO +[A-Z]+:")
_RAISED = re.compile(r"Error: |CCL_ERROR|NCCL WARN|what\(\)")
_PROCESS = re.compile(
    r"rank +: (\d{1,6}) \(local_rank.{0,200}?exitcode +: \S+ (\(pid: \d+\))", re.S
)
# NCCL's lines, and those of UCX's signal handler, have a host and a pid but no rank.
_HOST_AND_PID = re.compile(r"(?<![\w.-])([\w.-]+:\d+) ?:\d+(?: \[\d|:\d+\] Caught signal)")
_ORDER = list(Role)


@dataclass
class Sighting:
    """Every line on which one error shows."""

    match: Match
    role: Role
    """The error's own, unless it only came after its rank had failed."""
    line: int
    rank: int | None
    text: str
    """These three are of the first."""
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    sequel: Sequence[str] = ()
    """The lines after a general error's first, which may hold its reason."""


@dataclass
class Log:
    sightings: dict[tuple[str, bool, Role], Sighting] = field(default_factory=dict)
    timeouts: watchdog.Watchdog = field(default_factory=watchdog.Watchdog)
    blamed_by_launcher: int | None = None
    lines: int = 0
    size: int = 0
    """The job has at least so many ranks."""
    failed: set[int] = field(default_factory=set)

    def in_order(self) -> list[Sighting]:
        """Ranks' lines arrive in any order, so what an error says counts before where it is."""
        causes = [one for one in self.sightings.values() if one.role is Role.CAUSE]
        is_marked = any("[rank" in one.text for one in causes)

        def precedence(one: Sighting) -> tuple[int, bool, bool, int]:
            # torch marks each error that ends a rank. So one with no mark was caught, and logged.
            was_caught = is_marked and one.rank is None and one.match.subject is UNKNOWN_ERROR
            is_suspect = getattr(one.match.subject, "is_suspect", False)
            return _ORDER.index(one.role), was_caught, not is_suspect, one.line

        best: dict[str, Sighting] = {}
        for one in sorted(self.sightings.values(), key=precedence):
            if one.match.subject is not UNKNOWN_ERROR:
                best.setdefault(one.match.subject.id, one)
            elif not any(_continues(one, other) for other in self.sightings.values()):
                best[one.role] = one
        return list(best.values())


def _continues(error: Sighting, other: Sighting) -> bool:
    """Whether ``other`` is a later line of the message of ``error``."""
    is_near = 0 < other.line - error.line <= LINES_AFTER and other.rank in (error.rank, None)
    return is_near and other.role is Role.CAUSE and not _ENDS_A_TRACEBACK.search(other.text)


def read(chunks: Iterable[str]) -> Log:
    reader = _Reader()
    for block in _blocks(chunks):
        reader.read(block)
    log, sizes = reader.finish(), reader.sizes
    # Numbered lines that are no ranks, such as a model's classes, look like srun's labels.
    seen = sizes.by_prefix or (sizes.by_label if log.failed else 0)
    log.timeouts.set_size(seen, sizes.stated)
    log.size = log.timeouts.size
    return log


def _blocks(chunks: Iterable[str]) -> Iterator[str]:
    """Whole lines, but for one that is longer than a chunk. That comes in parts which overlap."""
    rest, is_one_line = "", True
    for chunk in chunks:
        whole, newline, rest = (rest + chunk).rpartition("\n")
        is_one_line &= not newline and len(rest) <= CHUNK
        if newline:
            yield whole + newline
        elif len(rest) > CHUNK:
            yield rest
            rest = rest[-_OVERLAP:]
    # Elsewhere a carriage return is a progress bar's, and lines count as they do for `grep -n`.
    yield rest.replace("\r", "\n") if is_one_line else rest


class _Matched(NamedTuple):
    number: int
    line: str
    matches: Sequence[Match]
    """The likeliest first."""
    is_a_reason: bool
    """It is the "what():" or the "Last error:" of an error that began on an earlier line."""
    sequel: Sequence[str]

    def is_explained_by(self, later: "_Matched") -> bool:
        """Whether this is a general error whose own reason is a time-out or a lost peer.

        "terminate called after throwing 'gloo::IoException'" would otherwise count as a failure
        of this rank, though its "what():" says that another had ended.
        """
        return (
            self.matches[0].role is Role.GENERAL
            and later.is_a_reason
            and later.matches[0].role in (Role.WAITING, Role.AFTERMATH)
            and later.number - self.number <= LINES_AFTER
            and ranks.rank_of(later.line) in (ranks.rank_of(self.line), None)
        )


class _Reader:
    def __init__(self) -> None:
        self.log = Log()
        self.sizes = ranks.Sizes()
        self._before: list[str] = []
        self._held: list[_Matched] = []
        self._backends: frozenset[str] = frozenset()
        self._failed_processes: deque[str] = deque(maxlen=_MOST_PROCESSES)
        self._seen: set[str] = set()
        self._has_error = self._launcher_has_spoken = False

    def read(self, block: str) -> None:
        block = text.ESCAPES.sub("", block).replace("\xa0", " ")
        flat, own = squeezed(block), block.split("\n")
        lines, start = self._before + own, len(self._before)
        self._backends |= surroundings.backends_in(flat)
        self.sizes = ranks.Sizes(*map(max, self.sizes, ranks.sizes_in(block)))
        neighbours = surroundings.Neighbours(lines, self._backends)
        for index, _, found in matching.finder().in_lines(flat):
            line = _part_with(own[index], found[0][0])
            if _ENDS_A_TRACEBACK.search(line) or not _SOURCE_LINE.search(line):
                around = functools.partial(neighbours.around, start + index, line)
                previous = lines[start + index - 1][:LONGEST_LINE] if start + index else ""
                is_a_reason = "what():" in line or "Last error:" in previous
                if matches := matching.matches(line, found, around):
                    number = self.log.lines + index + 1
                    sequel = own[index + 1 : index + 1 + LINES_AFTER]
                    self._add(_Matched(number, line, matches, is_a_reason, sequel))
        self._read_summary("\n".join([*self._before[-OWN_LINES:], block]))
        self.log.lines += len(own) - 1
        self._before = [line[:LONGEST_LINE] for line in lines[-LINES_BEFORE - 1 : -1]]

    def _add(self, new: _Matched) -> None:
        """A general error, and whatever follows it, is held back while its reason may come."""
        if not self._held and new.matches[0].role is not Role.GENERAL:
            self._note(new)
            return
        self._held = [one for one in self._held if not one.is_explained_by(new)] + [new]
        while self._held and (
            self._held[0].matches[0].role is not Role.GENERAL
            or new.number - self._held[0].number >= LINES_AFTER
        ):
            self._note(self._held.pop(0))

    def finish(self) -> Log:
        while self._held:
            self._note(self._held.pop(0))
        return self.log

    def _read_summary(self, block: str) -> None:
        """torchrun names a rank by its place in the node. Only its summary has the global rank."""
        if "(local_rank" not in block:
            return
        if self.log.blamed_by_launcher is None and (blamed := _ROOT_CAUSE.search(block)):
            self.log.blamed_by_launcher = int(blamed[1])
        for rank, pid in _PROCESS.findall(block):
            for one in self.log.sightings.values():
                if pid in one.text:
                    one.rank, one.ranks = int(rank), {int(rank)}

    def _note(self, matched: _Matched) -> None:
        number, line, matches, _, sequel = matched
        rank, sightings = ranks.rank_of(line), self.log.sightings
        if matches[0].subject.id == watchdog.ID:
            self.log.timeouts.read(line, rank)
        role = None
        for match in matches:
            id = match.subject.id
            # Faults that share a line share its role too, unless a known error leads them.
            if role is None or matches[0].subject.id in known.errors():
                role = self._role(match, rank, line)
                self._learn(id, role, rank, line)
            key = id, match.is_sure, role
            if (sighting := sightings.get(key)) is None:
                sighting = sightings[key] = Sighting(match, role, number, rank, line.strip())
                if match.role is Role.GENERAL:
                    own = (one for one in sequel if ranks.rank_of(one) in (rank, None))
                    sighting.sequel = [one[:LONGEST_LINE] for one in own]
            sighting.count += 1
            if rank is not None:
                sighting.ranks.add(rank)

    def _learn(self, id: str, role: Role, rank: int | None, line: str) -> None:
        """What bears on the roles of later lines."""
        self._launcher_has_spoken |= "failed (exitcode" in line
        self._seen.add(id)
        self._has_error |= role in (Role.CAUSE, Role.GENERAL)
        if rank is not None and role not in (Role.WARNING, Role.SUMMARY):
            self.log.failed.add(rank)
        if role is Role.GENERAL and "NCCL WARN" in line and (process := _HOST_AND_PID.search(line)):
            self._failed_processes.append(process[1])

    def _role(self, match: Match, rank: int | None, line: str) -> Role:
        if getattr(match.subject, "aftermath_of", "") in self._seen:
            return Role.AFTERMATH
        if match.role not in (Role.CAUSE, Role.GENERAL):
            return match.role
        if _WARNING.search(line) and not _RAISED.search(line):
            return Role.WARNING
        if rank in self.log.timeouts.calls:  # The watchdog's abort breaks whatever runs.
            return Role.AFTERMATH
        if match.subject is UNKNOWN_ERROR:
            # A rank that has failed raises more as it unwinds, and so does its parent.
            is_parents = rank is None and (self._has_error or bool(self.log.failed))
            return Role.AFTERMATH if rank in self.log.failed or is_parents else match.role
        # torchrun kills the ranks that linger, and lists them with the one that failed.
        if self._launcher_has_spoken and re.search(r"exitcode +:|traceback +:", line):
            return Role.SUMMARY
        is_signal = getattr(match.subject, "is_a_signal", False)
        return Role.AFTERMATH if is_signal and self._had_failed(rank, line) else match.role

    def _had_failed(self, rank: int | None, line: str) -> bool:
        if rank in self.log.failed:
            return True
        process = _HOST_AND_PID.search(line) if self._failed_processes else None
        return process is not None and process[1] in self._failed_processes


def _part_with(line: str, sign: Sign) -> str:
    """A progress bar can put a megabyte on the line of an error."""
    if len(line) <= LONGEST_LINE:
        return line
    anchor, step = max(sign.parts, key=len), LONGEST_LINE // 3
    for start in range(0, len(line), step):
        if anchor in squeezed(line[start : start + 2 * step]):
            return line[max(0, start - step // 2) : start + LONGEST_LINE - step // 2]
    return line[:LONGEST_LINE]
