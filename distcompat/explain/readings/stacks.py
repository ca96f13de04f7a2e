"""Where each rank of a hung job is, from tracebacks and the dumps of faulthandler or py-spy."""

import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.environment.secrets import clean
from distcompat.explain import ranks
from distcompat.explain.lines import LONGEST_LINE, Block
from distcompat.explain.readings.sides import Comparison, Process, sides_of

_MOST_PROCESSES, _MOST_FRAMES = 1 << 13, 500

_OPENINGS = ("most recent call", '"MainThread"', "Fatal Python error")
_LINES_OF_A_HEADING = 6
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
_THREAD = re.compile(r"(?:[Tt]hread (0x\w+)(?: \[.*\])?|Stack) \(most recent call first\):")
_SPIED_THREAD = re.compile(r'Thread (\w+) \([\w+]+\): "MainThread"')
_HEADING = re.compile(r"\W*rank[ =:_]*(\d{1,6})(?: \(.*\))?\W*$", re.I)
_FRAME = re.compile(r' *File "(?P<file>[^"]+)", line (?P<line>\d+),? in (?P<function>\S+)')
_SPIED_FRAME = re.compile(r"\s+(?P<function>\S+) \((?P<file>[^()]+\.py|<[\w .]+>):(?P<line>\d+)\)")
# What ends a rank that was waiting. Any other exception is a failure in its own right.
_STOPPED = re.compile(r"KeyboardInterrupt|SystemExit")
_GAVE_UP = re.compile(r"(?i)timed? ?out|Connection (?:closed|reset)|communicator was aborted")
# These frames are of a launcher, or of a rank's helper process.
_NO_RANK = re.compile(
    r"distributed/(?:run|launch)\.py|launcher/|commands/launch\.py|compile_worker|resource_tracker"
    r"| in (?:_worker_loop|start_processes)$"
)
_INSTALLED = re.compile(r".*(?:-packages|/[Ll]ib(?:64)?/python[\d.]+t?)/")
_NOT_THE_USERS = {"torch", "distcompat", *sys.stdlib_module_names}
_COLLECTIVE = re.compile(r"(?:c10d|c10d_logger|_functional_collectives)\.py$")


class _Frame(NamedTuple):
    file: str
    """From its package down, if it is installed."""
    line: str
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"

    @property
    def is_the_users(self) -> bool:
        package = self.file.partition("/")[0].removesuffix(".py")
        return package not in _NOT_THE_USERS and not package.startswith("<")


class _Place(NamedTuple):
    """Where a process is, in the terms by which ranks are compared."""

    path: tuple[str, ...]
    """The user's frames, the innermost first. Ranks that wait together have the same ones."""
    inside: str
    """The function of torch or Python that the innermost of them has called."""
    is_a_collective: bool


class _Stack(NamedTuple):
    place: _Place
    rank: int | None
    name: str
    line: int
    is_a_snapshot: bool
    """True if someone stopped the rank or dumped its stack, as people do when a job hangs."""


@dataclass
class _Writer:
    """The state of the lines under one mark, which other ranks' lines may come between."""

    start: int = 0
    """The first line of the stack that is being read, or 0."""
    frames: list[_Frame] = field(default_factory=list)
    is_a_traceback: bool = False
    is_garbled: bool = False
    has_crashed: bool = False
    process: str = ""
    """What tells the latest stack's process from the others under this mark."""
    heading: int | None = None
    """The rank in a heading such as `== rank 3 ==`."""


class Stacks:
    """A reader that keeps the latest stack of each process in a log."""

    def __init__(self) -> None:
        self._writers: defaultdict[str, _Writer] = defaultdict(_Writer)
        self._open: set[str] = set()
        """The marks under which a stack is being read."""
        self._dumps: dict[tuple[str, int | None, str], _Stack] = {}
        self._tracebacks: dict[tuple[str, int | None, str], _Stack] = {}

    def read(self, block: Block) -> None:
        # Most lines of a log are far from any stack, and are passed over.
        near = {
            at
            for words in _OPENINGS
            if words in block.text
            for index, line in enumerate(block.lines)
            if words in line
            for at in range(index - _LINES_OF_A_HEADING, index + 1)
        }
        index = 0
        for start in sorted({0, *near}):
            index = max(index, start)
            while index < len(block.lines) and (self._open or index in near):
                self._read_line(block.lines[index][:LONGEST_LINE], block.numbers[index])
                index += 1
        self._end_all(before=block.numbers[0])

    def _end_all(self, before: int) -> None:
        """End the stacks that began before a line. Nothing may follow the last one of a rank."""
        for margin in sorted(self._open):
            if self._writers[margin].start < before:
                self._end(margin, self._writers[margin], "")

    def _read_line(self, line: str, number: int) -> None:
        margin, line = ranks.split_margin(line)
        margin = margin.strip()
        if margin not in self._writers and len(self._writers) == _MOST_PROCESSES:
            return
        writer = self._writers[margin]
        if writer.start:
            if frame := _FRAME.match(line) or _SPIED_FRAME.match(line):
                file = _INSTALLED.sub("", frame["file"].replace("\\", "/"), count=1)
                function = frame["function"].rpartition(".")[2]  # py-spy adds a method's class.
                writer.frames.append(_Frame(file, frame["line"], function))
                del writer.frames[_MOST_FRAMES:]
                return
            # A frame that cannot be read was cut, or another process wrote into it.
            writer.is_garbled |= line.startswith("  File ")
            # Source, a local variable or a native frame.
            if line.startswith(("  ", "\t")) or (writer.is_a_traceback and not line.strip()):
                return
            self._end(margin, writer, line)
        if thread := _THREAD.search(line) or _SPIED_THREAD.match(line):
            writer.start, writer.is_a_traceback, writer.process = number, False, thread[1] or ""
        elif _TRACEBACK in line:
            writer.start, writer.is_a_traceback = number, True
            writer.is_garbled |= line.count(_TRACEBACK) > 1
        elif heading := _HEADING.match(line):
            writer.heading = int(heading[1])
        elif line.startswith(_CHAINED):
            self._tracebacks.pop((margin, None, writer.process), None)  # The next one replaces it.
        elif "Fatal Python error" in line:
            writer.has_crashed = True
        if writer.start:
            self._open.add(margin)

    def _end(self, margin: str, writer: _Writer, last_line: str) -> None:
        """End the stack under a mark, and keep it if it shows where a rank was waiting."""
        frames, start, was_garbled = writer.frames, writer.start, writer.is_garbled
        writer.frames, writer.start = [], 0
        self._open.discard(margin)
        if writer.is_a_traceback:
            # With no marks, two ranks' tracebacks can run into each other.
            writer.is_garbled = _TRACEBACK in last_line
            is_a_snapshot = bool(_STOPPED.match(last_line))
            is_wanted = is_a_snapshot or bool(_GAVE_UP.search(last_line))
            frames.reverse()
        else:
            is_whole = bool(frames) and frames[-1].function.endswith(("<module>", "_as_main"))
            is_a_thread = bool(frames) and frames[-1].function.endswith("_bootstrap")
            writer.is_garbled = bool(_THREAD.search(last_line)) and not (is_whole or is_a_thread)
            is_a_snapshot = not writer.has_crashed
            is_wanted = is_whole or writer.process.isdecimal()
        place = _place(frames) if is_wanted and not was_garbled else None
        if place is None:
            return
        rank = ranks.rank_of(f"{margin} ")
        if rank is None:
            rank, writer.heading = writer.heading, None
        stacks, process = self._dumps, writer.process
        if writer.is_a_traceback:
            # With no mark, each traceback may be another process's.
            writer.process = process = "" if margin else str(start)
            stacks = self._tracebacks
        name = f"the stack at line {start}"
        if process.isdecimal() and not writer.is_a_traceback:
            name = f"process {process}"  # On Linux, a main thread has its process's id.
        if len(stacks) < _MOST_PROCESSES:
            stacks[margin, rank, process] = _Stack(place, rank, name, start, is_a_snapshot)

    def comparison(self) -> Comparison | None:
        """Group the processes by where they are, or return None if the stacks show nothing."""
        self._end_all(before=sys.maxsize)
        stacks = self._latest()
        # Of two sides of one size, the one that is not in a collective keeps the other waiting.
        order = sorted(stacks, key=lambda process: stacks[process].place.is_a_collective)
        states = _states([stack.place for stack in stacks.values()])
        sides = sides_of({process: states[stacks[process].place.path] for process in order})
        is_hung = any(stack.is_a_snapshot for stack in stacks.values())
        if len(stacks) < 2 or (len(sides) == 1 and not is_hung):
            return None
        first, *others = (
            next(stack for stack in stacks.values() if states[stack.place.path] == side.state)
            for side in sides[:2]
        )
        has_odd_one = bool(others) and (
            sides[0].count < sides[1].count
            or first.place.is_a_collective != others[0].place.is_a_collective
        )
        kind = ""
        if is_hung:
            kind = "different stacks" if others else "equal stacks"
        return Comparison(
            kind=kind,
            title="Where the ranks are" + (", the odd one out first" if has_odd_one else ""),
            sides=sides,
            has_odd_one=has_odd_one,
            line=first.line,
        )

    def _latest(self) -> dict[Process, _Stack]:
        """Choose one stack for each process. A dump shows more than a later traceback does."""
        dumps, tracebacks = list(self._dumps.values()), list(self._tracebacks.values())
        dumped = {stack.rank for stack in dumps}
        if None in dumped and len(dumps) > 1:
            tracebacks = []  # They may be of the same processes.
        if any(stack.rank is not None for stack in tracebacks):
            dumped.add(None)  # torch marks each rank's traceback, so the others are not of ranks.
        elif not any(stack.place.is_a_collective for stack in tracebacks):
            tracebacks = []  # They may be of any program's processes.
        stacks = dumps + [stack for stack in tracebacks if stack.rank not in dumped]
        # A mark that several processes share is a node's, or counts within a node.
        marks = Counter(stack.rank for stack in stacks if stack.rank is not None)
        has_ranks = max(marks.values(), default=0) == 1
        return {
            stack.rank if has_ranks and stack.rank is not None else stack.name: stack
            for stack in stacks
        }


def _place(frames: list[_Frame]) -> _Place | None:
    """Sum up a stack, whose innermost frame is the first."""
    own = [at for at, frame in enumerate(frames) if frame.is_the_users]
    if not own or any(_NO_RANK.search(f"{frame.file} in {frame.function}") for frame in frames):
        return None
    inner = frames[: own[0]]
    calls = [frame for frame in inner if _COLLECTIVE.search(frame.file)]
    # The decorator around each collective does not name it.
    named = [frame for frame in calls or inner if not frame.file.endswith("c10d_logger.py")]
    inside = named[-1].function if named else ""
    return _Place(tuple(sys.intern(str(frames[at])) for at in own), inside, bool(calls))


def _states(places: list[_Place]) -> dict[tuple[str, ...], str]:
    """Describe each path by as many of its frames as tell it from the others."""
    calls: dict[tuple[str, ...], set[str]] = {}
    for place in places:
        calls.setdefault(place.path, set()).add(place.inside)
    prefixes = Counter(path[:depth] for path in calls for depth in range(1, len(path)))
    prefixes.update(calls.keys())
    states = {}
    for path, names in calls.items():
        depth = next((d for d in range(1, len(path)) if prefixes[path[:d]] == 1), len(path))
        state = "at " + ", from ".join(path[:depth])
        if inside := " or ".join(sorted(names - {""})):
            state = f"in {inside}, {state}"
        states[path] = clean(state)
    return states
