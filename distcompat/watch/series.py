"""Keeps bounded logs of calls, with running digests and totals that are cheap to compare."""

import collections
import zlib
from collections.abc import Callable

from distcompat.watch.kinds import Kind
from distcompat.watch.snapshot import BLOCK, Arrivals, Digests, Sums, Window

_SMALLEST_WINDOW, _MOST_DIGESTS, _MOST_ARRIVALS = 256, 32, 2048

IndexOf = Callable[[Kind], int]


def _indices(kinds: list[Kind], index_of: IndexOf) -> list[int]:
    known = {kind: index_of(kind) for kind in dict.fromkeys(reversed(kinds))}
    return list(map(known.__getitem__, kinds))


class Series:
    """Calls that other ranks must match one for one: a track's collectives, or a channel's."""

    def __init__(self, kept: int = 16_384) -> None:
        """Hold at least the latest ``kept`` calls, and at most twice as many."""
        self._kept = kept
        self.count = 0
        self.kinds: list[Kind] = []
        self.ats: list[int] = []
        self._digests = [0]
        """The running digest before each call that is kept, and after the last."""
        self._answered = collections.deque([0], maxlen=3)

    def add(self, kind: Kind, at: int) -> None:
        self.kinds.append(kind)
        self.ats.append(at)
        self._digests.append(zlib.crc32(kind.identity, self._digests[-1]))
        self.count += 1
        if len(self.kinds) > 2 * (kept := self._kept):
            del self.kinds[:kept], self.ats[:kept], self._digests[:kept]

    def note_answer(self) -> None:
        self._answered.append(self.count)

    @property
    def _recent(self) -> int:
        """The number of calls in the last three rounds. Ranks answer a round at different times."""
        return min(self.count - self._answered[0], len(self.kinds))

    def digests(self) -> Digests:
        """Return the current digest, and earlier ones at even intervals over the recent calls."""
        stride = 1 << (self._recent // _MOST_DIGESTS).bit_length()
        marks = self._digests[-1 - self.count % stride :: -stride][:_MOST_DIGESTS]
        text = "".join(f"{mark:08x}" for mark in reversed(marks))
        return Digests(self.count, self._digests[-1], stride, text)

    def window(self, index_of: IndexOf) -> Window:
        kinds = self.kinds[-max(self._recent, _SMALLEST_WINDOW) :]
        return Window(self.count - len(kinds), _indices(kinds, index_of), self.ats[-len(kinds) :])


class Timetable:
    """The times at which this rank reached a track's collectives and DDP's forward passes."""

    def __init__(self) -> None:
        self._count = self._total = 0
        self._latest: collections.deque[tuple[Kind, int, int]]
        self._latest = collections.deque(maxlen=_MOST_ARRIVALS)
        self._totals = collections.deque([0], maxlen=_MOST_ARRIVALS // BLOCK)

    def add(self, kind: Kind, at: int, time: float) -> None:
        micros = int(time * 1e6)
        self._latest.append((kind, at, micros))
        self._count += 1
        self._total += micros
        if not self._count % BLOCK:
            self._totals.append(self._total % (1 << 64))

    def sums(self) -> Sums:
        return Sums(self._count // BLOCK, "".join(f"{total:016x}" for total in self._totals))

    def arrivals(self, index_of: IndexOf) -> Arrivals:
        kinds, ats, times = map(list, zip(*self._latest, strict=True))
        return Arrivals(self._count - len(kinds), _indices(kinds, index_of), ats, times)
