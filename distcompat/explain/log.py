"""Read a log of any size, and find its errors and the failure that came first."""

import functools
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from distcompat.explain import known, lines, matching, ranks, surroundings
from distcompat.explain.known import KnownError, Role
from distcompat.explain.lines import LONGEST_LINE, Block
from distcompat.explain.matching import UNKNOWN_ERROR, Match
from distcompat.explain.readings import watchdog
from distcompat.explain.readings.findings import Finding, Findings
from distcompat.explain.readings.sides import Comparison
from distcompat.explain.readings.stacks import Stacks
from distcompat.explain.readings.trace import Trace
from distcompat.explain.signs import Sign, digest_of, squeezed
from distcompat.explain.surroundings import LINES_AFTER, LINES_BEFORE, OWN_LINES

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


class Standing(IntEnum):
    """The order within one role. The watch has seen the job, and a comparison only its log."""

    FINDING = 0
    MESSAGE = 1
    COMPARISON = 2


@dataclass
class Sighting:
    """Every line on which one error shows."""

    match: Match
    role: Role
    """The error's own role, unless it came only after its rank had failed."""
    line: int
    rank: int | None
    text: str
    """The first such line. `line` and `rank` are its number and its rank."""
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    sequel: Sequence[str] = ()
    """The lines after a general error's first, which may hold its reason."""
    named: Sequence[int] = ()
    """The ranks that the first line says are at fault."""
    standing: Standing = Standing.MESSAGE


@dataclass
class Log:
    """What a log holds, in a form that does not grow with its length."""

    sightings: dict[tuple[str, bool, Role], Sighting] = field(default_factory=dict)
    timeouts: watchdog.Watchdog = field(default_factory=watchdog.Watchdog)
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    blamed_by_launcher: int | None = None
    size: int = 0
    """The job has at least so many ranks."""
    failed: set[int] = field(default_factory=set)

    def in_order(self) -> list[Sighting]:
        """List one sighting of each error, the first failure first.

        Ranks' lines arrive in any order, so an error's role counts before its place in the log.
        """
        causes = [one for one in self.sightings.values() if one.role is Role.CAUSE]
        is_marked = any("[rank" in one.text for one in causes)

        def precedence(one: Sighting) -> tuple[int, int, bool, bool, int]:
            # torch marks each error that ends a rank. So one with no mark was caught, and logged.
            was_caught = is_marked and one.rank is None and one.match.subject is UNKNOWN_ERROR
            is_suspect = isinstance(one.match.subject, KnownError) and one.match.subject.is_suspect
            return _ORDER.index(one.role), one.standing, was_caught, not is_suspect, one.line

        best: dict[str, Sighting] = {}
        for one in sorted(self.sightings.values(), key=precedence):
            if one.match.subject is not UNKNOWN_ERROR:
                best.setdefault(one.match.subject.id, one)
            elif not any(_continues(one, other) for other in self.sightings.values()):
                best[one.role] = one
        return list(best.values())


def _continues(error: Sighting, other: Sighting) -> bool:
    """Return whether ``other`` is a later line of the message of ``error``."""
    is_near = 0 < other.line - error.line <= LINES_AFTER and other.rank in (error.rank, None)
    is_a_signal = isinstance(other.match.subject, KnownError) and other.match.subject.is_a_signal
    begins_anew = is_a_signal or _ENDS_A_TRACEBACK.search(other.text)
    return is_near and other.role is Role.CAUSE and not begins_anew


def read(chunks: Iterable[str]) -> Log:
    """Read a log in one pass, for its errors, the watch's findings, NCCL's trace and stacks."""
    reader, findings, trace, stacks = _Reader(), Findings(), Trace(), Stacks()
    sizes = ranks.Sizes()
    for block in lines.blocks(chunks):
        reader.read(block, skipped=findings.read(block))
        trace.read(block)
        stacks.read(block)
        sizes = ranks.Sizes(*map(max, sizes, ranks.sizes_in(block.text)))
    log = reader.finish()
    # Numbered lines that are no ranks, such as a model's classes, look like srun's labels.
    seen = sizes.by_prefix
    if not seen and log.failed:
        seen = sizes.by_label
    log.timeouts.set_size(seen, sizes.stated)
    log.size = log.timeouts.size
    log.findings = findings.distinct()
    log.comparisons = [one for one in (trace.comparison(log.size), stacks.comparison()) if one]
    found = [*map(_of_a_finding, findings.by_line.values())]
    found += [_of_a_comparison(one) for one in log.comparisons if one.kind]
    for one in found:
        key = one.match.subject.id, one.match.is_sure, one.role
        if key not in log.sightings or log.sightings[key].standing > one.standing:
            log.sightings[key] = one
        log.sightings[key].count += 1
    return log


def _of_a_finding(finding: Finding) -> Sighting:
    """Count a finding of the watch as a line of the ranks that it names, whoever printed it."""
    error, named = known.errors()[finding.id], finding.ranks
    return Sighting(
        Match(error),
        Role.WARNING if finding.is_over else error.role,
        finding.line,
        named[0] if len(named) == 1 else None,
        f"distcompat: {finding.lines[0]}",
        ranks=set(named),
        sequel=finding.lines[1:],
        named=named,
        standing=Standing.FINDING,
    )


def _of_a_comparison(comparison: Comparison) -> Sighting:
    """Count a comparison of ranks as a line of the odd one out."""
    error = next(error for error in known.errors().values() if error.reading == comparison.kind)
    side = comparison.sides[0]
    named = side.ranks if comparison.has_odd_one else []
    return Sighting(
        Match(error, comparison.sure),
        error.role,
        comparison.line,
        named[0] if len(named) == 1 else None,
        f"{side.who}: {side.state}",
        ranks=set(named),
        named=named,
        standing=Standing.COMPARISON,
    )


class _Matched(NamedTuple):
    """A line of the log, with what it may mean."""

    number: int
    line: str
    matches: Sequence[Match]
    """The likeliest first."""
    is_a_reason: bool
    """True for the "what():" or the "Last error:" of an error that began on an earlier line."""
    sequel: Sequence[str]

    def is_explained_by(self, later: "_Matched") -> bool:
        """Return whether this is a general error whose own reason is a time-out or a lost peer.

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
    """The search for known errors, which goes through a log block by block."""

    def __init__(self) -> None:
        self.log = Log()
        self._before: list[str] = []
        self._held: list[_Matched] = []
        self._backends: frozenset[str] = frozenset()
        self._failed_processes: deque[str] = deque(maxlen=_MOST_PROCESSES)
        self._seen: set[str] = set()
        self._has_error = self._launcher_has_spoken = False

    def read(self, block: Block, skipped: set[int]) -> None:
        """Record the errors in a block, except on the lines whose indices are in ``skipped``."""
        flat, own = squeezed(block.text), block.lines
        lines, start = self._before + own, len(self._before)
        digest = digest_of(flat)
        self._backends |= surroundings.backends_in(digest)
        neighbours = surroundings.Neighbours(lines, self._backends)
        for index, found in matching.finder().in_lines(flat, digest):
            line = _part_with(own[index], found[0][0])
            is_source = _SOURCE_LINE.search(line) and not _ENDS_A_TRACEBACK.search(line)
            if index in skipped or is_source:
                continue
            around = functools.partial(neighbours.around, start + index, line)
            previous = lines[start + index - 1][:LONGEST_LINE] if start + index else ""
            is_a_reason = "what():" in line or "Last error:" in previous
            if matches := matching.matches(line, found, around):
                sequel = own[index + 1 : index + 1 + LINES_AFTER]
                self._add(_Matched(block.numbers[index], line, matches, is_a_reason, sequel))
        self._read_summary("\n".join([*self._before[-OWN_LINES:], block.text]))
        self._before = [line[:LONGEST_LINE] for line in lines[-LINES_BEFORE:]]

    def _add(self, new: _Matched) -> None:
        """Record a line, but hold back a general error and what follows until its reason is due."""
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
        """Take global ranks from torchrun's summary. Its other lines have only local ranks."""
        if "(local_rank" not in block:
            return
        if self.log.blamed_by_launcher is None and (blamed := _ROOT_CAUSE.search(block)):
            self.log.blamed_by_launcher = int(blamed[1])
        for rank, pid in _PROCESS.findall(block):
            for one in self.log.sightings.values():
                if pid in one.text:
                    one.rank, one.ranks = int(rank), {int(rank)}

    def _note(self, matched: _Matched) -> None:
        """Add a line to the sighting of each error that it matches."""
        number, line, matches, _, sequel = matched
        rank, sightings = ranks.rank_of(line), self.log.sightings
        if matches[0].role in (Role.WAITING, Role.AFTERMATH):
            self.log.timeouts.read(line, rank)
        if (signaller := watchdog.signalled_by(line)) is not None:
            rank = signaller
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
                sighting.named = ranks.blamed_in(line)
                if match.role is Role.GENERAL:
                    own = (one for one in sequel if ranks.rank_of(one) in (rank, None))
                    sighting.sequel = [one[:LONGEST_LINE] for one in own]
            sighting.count += 1
            if rank is not None:
                sighting.ranks.add(rank)

    def _learn(self, id: str, role: Role, rank: int | None, line: str) -> None:
        """Remember what this line shows that bears on the roles of later lines."""
        self._launcher_has_spoken |= "failed (exitcode" in line
        self._seen.add(id)
        self._has_error |= role in (Role.CAUSE, Role.GENERAL)
        if rank is not None and role not in (Role.WARNING, Role.SUMMARY):
            self.log.failed.add(rank)
        if role is Role.GENERAL and "NCCL WARN" in line and (process := _HOST_AND_PID.search(line)):
            self._failed_processes.append(process[1])

    def _role(self, match: Match, rank: int | None, line: str) -> Role:
        """Return an error's role on this line, given what the log has shown so far."""
        error = match.subject if isinstance(match.subject, KnownError) else None
        if (error and error.aftermath_of in self._seen) or watchdog.is_hearsay(line):
            return Role.AFTERMATH
        if match.role not in (Role.CAUSE, Role.GENERAL):
            return match.role
        if _WARNING.search(line) and not _RAISED.search(line):
            return Role.WARNING
        if rank in self.log.timeouts.timeouts:  # The watchdog's abort breaks whatever runs.
            return Role.AFTERMATH
        if match.subject is UNKNOWN_ERROR:
            # A rank that has failed raises more as it unwinds, and so does its parent.
            is_parents = rank is None and (self._has_error or bool(self.log.failed))
            return Role.AFTERMATH if rank in self.log.failed or is_parents else match.role
        # torchrun kills the ranks that linger, and lists them with the one that failed.
        if self._launcher_has_spoken and re.search(r"exitcode +:|traceback +:", line):
            return Role.SUMMARY
        if error and error.is_a_signal and self._had_failed(rank, line):
            return Role.AFTERMATH
        return match.role

    def _had_failed(self, rank: int | None, line: str) -> bool:
        if rank in self.log.failed:
            return True
        process = _HOST_AND_PID.search(line) if self._failed_processes else None
        return process is not None and process[1] in self._failed_processes


def _part_with(line: str, sign: Sign) -> str:
    """Cut a long line down to the part with the sign. A progress bar can make it a megabyte."""
    if len(line) <= LONGEST_LINE:
        return line
    anchor, step = max(sign.parts, key=len), LONGEST_LINE // 3
    for start in range(0, len(line), step):
        if anchor in squeezed(line[start : start + 2 * step]):
            return line[max(0, start - step // 2) : start + LONGEST_LINE - step // 2]
    return line[:LONGEST_LINE]
