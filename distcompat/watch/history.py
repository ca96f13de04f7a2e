"""Keeps the history of this rank's calls, track by track."""

import collections
import itertools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from distcompat.watch.kinds import Kind, Role
from distcompat.watch.series import Series, Timetable
from distcompat.watch.snapshot import Channel, Details, Step, Track, as_runs, channel_name

_MOST_STEPS, _MOST_TRACKS, _MOST_CHANNELS, _MOST_TIMED, _MOST_DESCRIBED = 64, 128, 16, 6, 4096
_MOVES_NO_GRADIENT = ("barrier", "monitored_barrier", "creation", "DDP's")

Record = tuple[Kind, int, float, int]
"""One recorded call: its kind, the backend's call count when it began, the time and the thread."""


@dataclass(eq=False)
class Log:
    """This rank's calls on one track, which is one backend of one process group."""

    name: str
    label: str
    members: list[int]
    """The group's global ranks, indexed by group rank."""
    backend: str = ""
    counter: Callable[[], int] = int
    """Returns the backend's own count of calls, or always 0 if it has none."""
    skew: int = 0
    """How much of the backend's count is not for recorded collectives, such as for sends."""
    is_counted: bool = False
    is_queued: bool = False
    is_traced: bool = False
    is_destroyed: bool = False
    has_ddp: bool = False
    ddp: str = ""
    forwards: int = 0
    """DDP's forward passes, which stand in for its C++ calls if the backend has no count."""
    collectives: Series = field(default_factory=Series)
    channels: dict[tuple[Role, int], Series] = field(default_factory=dict)
    timetable: Timetable = field(default_factory=Timetable)

    def __post_init__(self) -> None:
        self._runs = as_runs(self.members)

    def use_counter(self, counter: Callable[[], int]) -> None:
        """Use the backend's count from now on, with the group's creation as the first call."""
        self.skew, self.counter, self.is_counted = counter() - 1, counter, True

    def release(self) -> None:
        """Freeze the count and drop the counter, which keeps the backend alive."""
        last = self.counter()
        self.counter, self.is_destroyed = lambda: last, True

    def add_message(self, kind: Kind) -> int:
        """Record a send or a recv, and return how many its channel now has.

        A message's ``at`` encodes its tag and the tags before it. If that is equal on both sides,
        the send and the recv with this number belong together.
        """
        series = self.channels.get((kind.role, kind.peer))
        if series is None:
            # Keep few messages for each peer, because a rank may have many peers.
            series = self.channels[kind.role, kind.peer] = Series(kept=1024)
        tag = zlib.crc32(b"%d" % kind.tag) % (1 << 30)
        earlier = series.ats[-1] >> 30 if series.ats else 0
        series.add(kind, (earlier + tag) % (1 << 30) << 30 | tag)
        return series.count

    def track(self, is_replayed: bool) -> Track:
        """Summarize this log for a snapshot."""
        channels: dict[Role, dict[int, Channel]] = {Role.SEND: {}, Role.RECV: {}}
        for (role, peer), series in self.channels.items():
            latest = series.kinds[-1]
            channels[role][peer] = Channel(series.digests(), latest.call, latest.tag)
        at = self.collectives.ats[-1]
        return Track(
            self.label,
            self._runs,
            self.collectives.digests(),
            latest=self.collectives.kinds[-1].call,
            at=at,
            since=self.counter() - self.skew + self.forwards - at,
            ddp=self.ddp,
            is_counted=self.is_counted,
            is_queued=self.is_queued,
            is_replayed=is_replayed and self.is_queued,
            is_traced=self.is_traced,
            is_destroyed=self.is_destroyed,
            sent=channels[Role.SEND],
            received=channels[Role.RECV],
            sums=self.timetable.sums(),
        )


class History:
    """The logs of this rank's most recently used tracks, and the order of its latest calls."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.logs: dict[str, Log] = {}
        """The logs by name, with the most recently used last."""
        self.has_forgotten = False
        self.serial = 0
        """The number of records added so far."""
        self.thread = 0
        """The thread that made the latest call."""
        self.callers: set[int] = set()
        self.families: set[str] = set()
        """The names, such as "all_reduce", of the calls that moved tensors to or from other ranks.
        """
        self._steps: collections.deque[tuple[Kind, int]] = collections.deque(maxlen=_MOST_STEPS)

    def add(self, records: list[Record]) -> None:
        """Add each record to the log of its track."""
        if not records:
            return
        for kind, at, time, _ in records:
            log, role = kind.log, kind.role
            if role is Role.COLLECTIVE:
                self._steps.append((kind, log.collectives.count))
                log.collectives.add(kind, at + log.forwards)
                log.timetable.add(kind, at + log.forwards, time)
            elif role is Role.DDP:
                log.timetable.add(kind, at + log.forwards, time)
                log.ddp = kind.call.site or "its forward pass"
                log.forwards += not log.is_counted
            elif role is not Role.NONE:
                self._steps.append((kind, log.add_message(kind)))
        kinds, _, _, threads = zip(*records, strict=True)
        self.serial, self.thread = self.serial + len(records), threads[-1]
        self.callers.update(threads)
        self._note_use(dict.fromkeys(kinds))

    def _note_use(self, kinds: Iterable[Kind]) -> None:
        """Mark these calls' logs as recently used, note their families, and drop old logs."""
        for kind in kinds:
            self.logs[kind.log.name] = self.logs.pop(kind.log.name, kind.log)
            text = kind.call.text
            is_data = not text.startswith(_MOVES_NO_GRADIENT) and "_object" not in text
            if is_data and kind.call.signature != "creation" and len(kind.log.members) > 1:
                self.families.add(text.partition(" ")[0])
        for name in list(itertools.islice(self.logs, max(0, len(self.logs) - _MOST_TRACKS))):
            self.has_forgotten = True
            del self.logs[name]

    def backend_calls(self) -> int:
        """Return a number that changes whenever DDP makes a call from C++."""
        return sum(log.counter() for log in self.logs.values() if log.ddp)

    def has_async_calls(self) -> bool:
        is_ddp = any(log.ddp for log in self.logs.values())
        return is_ddp or not all(kind.call.is_sync for kind, _ in self._steps)

    def note_answer(self) -> None:
        for log in self.logs.values():
            for series in (log.collectives, *log.channels.values()):
                series.note_answer()

    def tell(self, is_replayed: bool) -> tuple[dict[str, Track], Details]:
        """Return the tracks and the details for this rank's snapshot."""
        kinds: dict[Kind, int] = {}

        def index_of(kind: Kind) -> int:
            if len(kinds) >= _MOST_DESCRIBED:  # Sizes may never repeat.
                return kinds.get(kind, -1)
            return kinds.setdefault(kind, len(kinds))

        logs = [log for log in reversed(self.logs.values()) if len(log.members) > 1]
        logs = [log for log in logs if log.collectives.count]
        windows = {log.name: log.collectives.window(index_of) for log in logs}
        channels = [(log, *one) for log in logs for one in log.channels.items()]
        channels.sort(key=lambda channel: -channel[2].count)
        for log, (role, peer), series in channels[:_MOST_CHANNELS]:
            windows[channel_name(log.name, *self._ends(role, peer))] = series.window(index_of)
        details = Details(
            windows=windows,
            arrivals={log.name: log.timetable.arrivals(index_of) for log in logs[:_MOST_TIMED]},
            steps=[
                Step(kind.log.name, index, kind.call, *self._ends(kind.role, kind.peer))
                for kind, index in self._steps
            ],
        )
        calls, origins = [kind.call for kind in kinds], [kind.origin for kind in kinds]
        tracks = {log.name: log.track(is_replayed) for log in logs}
        return tracks, replace(details, calls=calls, origins=origins)

    def _ends(self, role: Role, peer: int) -> tuple[int, int]:
        """Return a message's source and target ranks, or (0, 0) for a collective."""
        return {Role.SEND: (self._rank, peer), Role.RECV: (peer, self._rank)}.get(role, (0, 0))
