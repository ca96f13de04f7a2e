"""What is kept of this rank's calls: for each track, a bounded log and a running digest."""

import collections
import itertools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum

from distcompat.watch.snapshot import Call, Channel, Details, Step, Track, Window, as_runs

_KEPT = 16_384
"""Calls of one track. Up to twice as many are held."""
_SMALLEST_WINDOW, _MOST_DIGESTS, _MOST_STEPS, _MOST_TRACKS = 512, 32, 64, 128
_MOST_DESCRIBED = 4096


class Role(Enum):
    COLLECTIVE = 0
    SEND = 1
    RECV = 2
    DDP = 3
    """No call, but a sign that DDP's C++ is about to make some."""
    NONE = 4
    """Nothing that another rank has to match."""


@dataclass(eq=False, slots=True)
class Kind:
    """All that the calls of one kind, from one line, have in common."""

    log: "Log"
    call: Call
    role: Role = Role.COLLECTIVE
    peer: int = 0
    tag: int = 0
    last_words: bytes = b""
    moves_count: bool = False
    """It moves the backend's count on some members only, as a send does on gloo."""
    codes: object = None
    """Those whose ids are in its key, so that no other code gets these ids."""


Record = tuple[Kind, int, float, int]
"""A call's kind, the backend's count as it began, the time, and the thread."""


@dataclass(eq=False)
class Log:
    """The calls of one track."""

    name: str
    label: str
    members: list[int]
    """The global ranks, by group rank."""
    backend: str = ""
    counter: Callable[[], int] = int
    """The backend's own count of calls, or always 0."""
    skew: int = 0
    """How much of that count is not for collectives."""
    is_queued: bool = False
    is_destroyed: bool = False
    has_ddp: bool = False
    ddp: str = ""
    forwards: int = 0
    """DDP's, where the backend has no count. They stand in for its calls from C++."""
    count: int = 0
    kinds: list[Kind] = field(default_factory=list)
    ats: list[int] = field(default_factory=list)
    digests: list[int] = field(default_factory=lambda: [0])
    """Before each call that is kept, and after the last."""
    channels: dict[tuple[Role, int], tuple[int, Kind]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._runs = as_runs(self.members)
        self._counts_told = collections.deque([0], maxlen=4)
        self.is_counted = False

    def use_counter(self, counter: Callable[[], int]) -> None:
        """From now on, with the group's creation as the first call."""
        self.skew, self.counter, self.is_counted = counter() - 1, counter, True

    def release(self) -> None:
        """Let go of the backend, which its counter keeps alive."""
        last = self.counter()
        self.counter, self.is_destroyed = lambda: last, True

    def add(self, kind: Kind, at: int) -> int:
        """Return the call's index among the collectives, or among the messages of its channel."""
        if kind.role is not Role.COLLECTIVE:
            count = self.channels.get((kind.role, kind.peer), (0,))[0] + 1
            self.channels[kind.role, kind.peer] = count, kind
            return count
        self.kinds.append(kind)
        self.ats.append(at + self.forwards)
        self.digests.append(zlib.crc32(kind.call.signature.encode(), self.digests[-1]))
        self.count += 1
        if len(self.kinds) > 2 * _KEPT:
            del self.kinds[:_KEPT], self.ats[:_KEPT], self.digests[:_KEPT]
        return self.count - 1

    def tell(self, is_replayed: bool, index_of: Callable[[Kind], int]) -> tuple[Track, Window]:
        """Describe the calls since a few rounds ago, since the ranks answer at different times."""
        recent = min(self.count - self._counts_told[0], len(self.kinds))
        self._counts_told.append(self.count)
        stride = 1 << (recent // _MOST_DIGESTS).bit_length()
        marks = self.digests[-1 - self.count % stride :: -stride][:_MOST_DIGESTS]
        channels: dict[Role, dict[int, Channel]] = {Role.SEND: {}, Role.RECV: {}}
        for (role, peer), (count, kind) in self.channels.items():
            channels[role][peer] = Channel(count, kind.call, kind.tag)
        track = Track(
            self.label,
            self._runs,
            self.count,
            digest=self.digests[-1],
            stride=stride,
            digests="".join(f"{mark:08x}" for mark in reversed(marks)),
            latest=self.kinds[-1].call,
            at=self.ats[-1],
            since=self.counter() - self.skew + self.forwards - self.ats[-1],
            ddp=self.ddp,
            is_counted=self.is_counted,
            is_queued=self.is_queued,
            is_replayed=is_replayed and self.is_queued,
            is_destroyed=self.is_destroyed,
            sent=channels[Role.SEND],
            received=channels[Role.RECV],
        )
        kinds = self.kinds[-max(recent, _SMALLEST_WINDOW) :]
        indices = {kind: index_of(kind) for kind in dict.fromkeys(reversed(kinds))}
        calls = list(map(indices.__getitem__, kinds))
        return track, Window(self.count - len(kinds), calls, self.ats[-len(kinds) :])


class History:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.logs: dict[str, Log] = {}
        """By name, the most recently used last."""
        self.has_forgotten = False
        self.serial = 0
        """How many records there have been."""
        self.thread = 0
        """The one that made the latest call."""
        self.callers: set[int] = set()
        self._steps: collections.deque[tuple[Kind, int]] = collections.deque(maxlen=_MOST_STEPS)

    def add(self, records: Iterable[Record]) -> None:
        used: dict[Log, None] = {}
        for kind, at, _, thread in records:
            self.serial += 1
            self.thread, used[kind.log] = thread, None
            self.callers.add(thread)
            if kind.role is Role.DDP:
                kind.log.ddp = kind.call.site or "its forward pass"
                kind.log.forwards += not kind.log.is_counted
            elif kind.role is not Role.NONE:
                self._steps.append((kind, kind.log.add(kind, at)))
        for log in used:
            self.logs.pop(log.name, None)
            self.logs[log.name] = log
        for name in list(itertools.islice(self.logs, max(0, len(self.logs) - _MOST_TRACKS))):
            self.has_forgotten = True
            del self.logs[name]

    def backend_calls(self) -> int:
        """Return a number that moves whenever DDP's C++ makes a call."""
        return sum(log.counter() for log in self.logs.values() if log.ddp)

    def has_async_calls(self) -> bool:
        is_ddp = any(log.ddp for log in self.logs.values())
        return is_ddp or not all(kind.call.is_sync for kind, _ in self._steps)

    def tell(self, is_replayed: bool, stack: list[str]) -> tuple[dict[str, Track], Details]:
        calls: dict[Call, int] = {}

        def index_of(kind: Kind) -> int:
            if len(calls) >= _MOST_DESCRIBED:  # Sizes may never repeat.
                return calls.get(kind.call, -1)
            return calls.setdefault(kind.call, len(calls))

        tracks, windows = {}, {}
        for name, log in reversed(self.logs.items()):
            if len(log.members) > 1 and log.kinds:
                tracks[name], windows[name] = log.tell(is_replayed, index_of)
        steps = [self._step(kind, index) for kind, index in self._steps]
        return tracks, Details(list(calls), windows, steps, stack)

    def _step(self, kind: Kind, index: int) -> Step:
        ends = {Role.SEND: (self._rank, kind.peer), Role.RECV: (kind.peer, self._rank)}
        return Step(kind.log.name, index, kind.call, *ends.get(kind.role, (0, 0)))
