"""The snapshots of one round, arranged for the judge."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.watch import wire
from distcompat.watch.findings import Finding, FindingId, hosts_of, sides
from distcompat.watch.snapshot import Call, Details, Origin, Place, Silence, Snapshot, Track

SOON = 6.0
"""Seconds of waiting after which a hang that nothing can end is reported."""


class Made(NamedTuple):
    call: Call
    origin: Origin
    at: int


@dataclass
class Census:
    size: int
    snapshots: Mapping[int, Snapshot]
    silent: Mapping[int, Silence] = field(default_factory=dict)
    """A rank that is in neither was not asked."""
    delays: Mapping[int, float] = field(default_factory=dict)
    """By rank: its snapshot was taken no later than this many seconds into the round."""
    stall: float = 60.0
    known_hangs: tuple[str, ...] = ()
    """The catalogue's, for this job's backends and versions."""
    is_checking: bool = False
    """The ranks are in ``check()``."""
    rank: int = 0
    """The judge's own."""
    parameter_name: Callable[[str, int], str] = lambda key, index: ""

    def __post_init__(self) -> None:
        self._details: dict[int, Details] = {}

    @functools.cached_property
    def tracks(self) -> dict[str, dict[int, Track]]:
        """By name, and then by rank."""
        found: dict[str, dict[int, Track]] = {}
        for rank in sorted(self.snapshots):
            for name, track in self.snapshots[rank].tracks.items():
                found.setdefault(name, {})[rank] = track
        return found

    @functools.cached_property
    def hosts(self) -> dict[int, str]:
        earlier = {rank: one.last for rank, one in self.silent.items() if one.last}
        return {rank: one.process.host for rank, one in {**earlier, **self.snapshots}.items()}

    def any_of(self, name: str) -> Track:
        return next(iter(self.tracks[name].values()))

    def members(self, name: str) -> list[int]:
        return list(self.any_of(name).ranks(self.size))

    def details(self, rank: int) -> Details:
        if rank not in self._details:
            try:
                self._details[rank] = wire.unpack(Details, self.snapshots[rank].details)
            except wire.UnreadableError:
                self._details[rank] = Details()
        return self._details[rank]

    def history(self, rank: int, name: str) -> dict[int, Made]:
        """Return a rank's latest calls on a track or a channel, by their numbers."""
        details = self.details(rank)
        window = details.windows.get(name)
        if window is None:
            return {}
        known = dict(enumerate(zip(details.calls, details.origins, strict=False)))
        made = zip(itertools.count(window.first), window.calls, window.ats)
        return {index: Made(*known[call], at) for index, call, at in made if call in known}

    def may_wait_on(self, rank: int, track: Track) -> bool:
        """Whether the place at which this rank stands could be a wait for this track's calls."""
        snapshot = self.snapshots[rank]
        if snapshot.has_failed or snapshot.place in (Place.CALL, Place.WAIT):
            return True
        if snapshot.place is Place.BACKWARD and track.ddp:
            return True
        return track.is_queued and snapshot.place is not Place.NOWHERE

    def is_at_rest(self, rank: int) -> bool:
        """Whether its calls so far may be its last for a while."""
        return bool(self.snapshots[rank].ended or self.is_checking or self.has_waited(rank, SOON))

    def is_complete(self, ranks: Collection[int], expected: int) -> bool:
        """Whether to report on these ranks now. Those still to come would show the odd one."""
        return len(ranks) >= expected or any(map(self.is_at_rest, ranks))

    def have_all_made(self, name: str, index: int) -> bool:
        """Whether to report on a track's call now, as `is_complete` tells."""
        have_come = [rank for rank, track in self.tracks[name].items() if track.count > index]
        return self.is_complete(have_come, len(set(self.members(name)) - self.silent.keys()))

    def has_waited(self, rank: int, seconds: float) -> bool:
        """A rank whose call has timed out has waited as long as it ever will."""
        snapshot = self.snapshots[rank]
        return snapshot.has_failed or snapshot.waited >= min(seconds, self.stall)

    def finding(
        self,
        finding_id: FindingId,
        key: str,
        ranks: list[int],
        summary: str,
        states: Mapping[int, str],
        *more: str,
        is_proved: bool = False,
    ) -> Finding:
        lines = [summary, *sides(states, self.hosts), *more]
        hosts = hosts_of(ranks, self.hosts)
        return Finding(finding_id, f"{finding_id}/{key}", sorted(ranks), hosts, lines, is_proved)
