"""Works out which ranks each rank is waiting for."""

import bisect
import graphlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from distcompat.watch.census import Census
from distcompat.watch.snapshot import ANY_PEER, Call, Channel, Place, Step, Track

_NONE = Channel()


class Wait(NamedTuple):
    """A call that a rank has made, and that some others have yet to match."""

    track: str
    call: Call
    ranks: frozenset[int]
    """The ranks waited for. A silent rank counts, unless it was last seen to have made the call."""
    is_latest: bool
    """Whether this is the last call that the waiting rank has made."""


class Waits:
    """The graph of waits in one census. ``by_rank`` holds each rank's waits."""

    def __init__(self, census: Census) -> None:
        self._census = census
        self._queues: dict[str, list[tuple[tuple[int, int], int]]] = {}
        self._behind: dict[tuple[str, tuple[int, int]], frozenset[int]] = {}
        self.by_rank = {rank: self._of(rank) for rank in sorted(census.snapshots)}

    def reached_from(self, ranks: Iterable[int]) -> set[int]:
        """Return these ranks, those that they wait for, those that those wait for, and so on."""
        found, followed = set(ranks), set[frozenset[int]]()
        pending = list(found)
        while pending:
            for wait in self.by_rank.get(pending.pop(), ()):
                if wait.ranks not in followed:  # Thousands may wait for the same thousands.
                    followed.add(wait.ranks)
                    pending += wait.ranks - found
                    found |= wait.ranks
        return found

    def _of(self, rank: int) -> list[Wait]:
        """Return a rank's waits, with the one for its latest call first."""
        snapshot = self._census.snapshots[rank]
        waits: list[Wait] = []
        for name, track in snapshot.tracks.items():
            if self._census.may_wait_on(rank, track):
                waits += self._for_collectives(rank, name, track)
                waits += self._for_peers(rank, name, track)
            elif snapshot.ended and track.count > 1:
                waits += self._for_collectives(rank, name, track)  # Its call is never matched.
        waits = sorted((wait for wait in waits if wait.ranks), key=lambda wait: not wait.is_latest)
        # A rank that is inside a call on the host waits for that call alone.
        if snapshot.place is Place.CALL and not any(t.is_queued for t in snapshot.tracks.values()):
            return [wait for wait in waits if wait.is_latest] or waits
        return waits

    def _for_collectives(self, rank: int, name: str, track: Track) -> Iterator[Wait]:
        """Yield the rank's wait for the ranks that are behind it on this track, if it may wait."""
        snapshot = self._census.snapshots[rank]
        latest = snapshot.latest
        is_latest = latest.track == name and latest.source == latest.target
        has_failed_in_it = snapshot.has_failed and not track.is_in_ddp
        is_in_it = is_latest and (snapshot.place is Place.CALL or has_failed_in_it)
        call = track.latest
        if (not is_in_it or track.count == 1) and track.is_in_ddp:
            is_latest = snapshot.place is Place.BACKWARD
            call = track.ddp_call
        elif track.count == 1 and not is_in_it:
            return  # On most backends, new_group waits for nobody.
        if not track.is_replayed or is_in_it:
            yield Wait(name, call, self._behind_on(name, track.progress), is_latest)

    def _behind_on(self, name: str, progress: tuple[int, int]) -> frozenset[int]:
        """Return the ranks that have made less progress than ``progress`` on a track."""
        if name not in self._queues:
            known = ((self._track_of(rank, name), rank) for rank in self._census.members(name))
            self._queues[name] = sorted((track.progress, rank) for track, rank in known if track)
        if (name, progress) not in self._behind:
            queue = self._queues[name]
            end = bisect.bisect_left(queue, (progress, -1))
            self._behind[name, progress] = frozenset(rank for _, rank in queue[:end])
        return self._behind[name, progress]

    def _track_of(self, rank: int, name: str) -> Track | None:
        """Return a rank's track: an empty one if it has made no call there, or None if unknown."""
        census = self._census
        snapshot = census.snapshots.get(rank)
        if snapshot is None and rank not in census.silent:
            return None
        snapshot = snapshot or census.silent[rank].last
        if snapshot and (name in snapshot.tracks or snapshot.has_more_tracks):
            return snapshot.tracks.get(name)
        return Track("", [])

    def _for_peers(self, rank: int, name: str, track: Track) -> Iterator[Wait]:
        """Yield a wait for each peer that has yet to match one of the rank's sends or recvs."""
        latest = self._census.snapshots[rank].latest
        pair = (latest.source, latest.target) if latest.track == name else None
        for peer, sent in track.sent.items():
            if theirs := self._track_of(peer, name):
                posted = sum(theirs.received.get(key, _NONE).count for key in (rank, ANY_PEER))
                if sent.count > posted:
                    yield Wait(name, sent.latest, frozenset([peer]), pair == (rank, peer))
        for peer, received in track.received.items():
            peers, count = [peer], received.count
            if peer == ANY_PEER:
                peers = [other for other in self._census.members(name) if other != rank]
                count = sum(channel.count for channel in track.received.values())
            senders = [self._track_of(other, name) for other in peers]
            sent_so_far = sum(one.sent.get(rank, _NONE).count for one in senders if one)
            if all(senders) and count > sent_so_far:
                yield Wait(name, received.latest, frozenset(peers), pair == (peer, rank))


def crossed_calls(census: Census, ranks: Iterable[int]) -> dict[int, tuple[Step, Step]]:
    """Find a cycle of calls that all ranks have queued, but in orders that exclude each other.

    A stream runs nothing until the sync call before it has ended. For each rank in the cycle, the
    result has such a call, and the call that it holds up.
    """
    Node = tuple[str, int, int, int]
    earlier: dict[Node, dict[Node, list[tuple[int, Step, Step]]]] = {}
    for rank in ranks:
        tracks, blocker = census.snapshots[rank].tracks, None
        for step in census.details(rank).steps:
            if step.track not in tracks or not tracks[step.track].is_queued or not step.index:
                continue
            if blocker is not None:
                edges = earlier.setdefault(_node(step), {})
                edges.setdefault(_node(blocker), []).append((rank, blocker, step))
            if step.call.is_sync:
                blocker = step
    try:
        graphlib.TopologicalSorter(earlier).prepare()
    except graphlib.CycleError as error:
        cycle: list[Node] = error.args[1]
    else:
        return {}
    found: dict[int, tuple[Step, Step]] = {}
    for before, after in itertools.pairwise(cycle):
        for rank, blocker, step in earlier[after][before]:
            found[rank] = found.get(rank, (blocker, step))[0], step
    return dict(sorted(found.items()))


def _node(step: Step) -> tuple[str, int, int, int]:
    return step.track, step.index, step.source, step.target
