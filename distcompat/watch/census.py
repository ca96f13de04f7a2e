"""Holds the snapshots of one round, with the lookups that the judge needs."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from distcompat.watch import wire
from distcompat.watch.findings import Finding, FindingId, hosts_of, sides
from distcompat.watch.snapshot import Call, Details, Origin, Place, Silence, Snapshot, Track

SOON = 6.0
"""Seconds of waiting after which a hang is reported, if it is one that cannot end by itself."""


class Made(NamedTuple):
    """One call in a rank's history. ``at`` is the backend's own call count when it began."""

    call: Call
    origin: Origin
    at: int


@dataclass
class Census:
    """All ranks' snapshots from one round, and the settings by which to judge them."""

    size: int
    snapshots: Mapping[int, Snapshot]
    silent: Mapping[int, Silence] = field(default_factory=dict)
    """The ranks that did not answer. A rank in neither this nor ``snapshots`` was not asked."""
    delays: Mapping[int, float] = field(default_factory=dict)
    """For each rank, the most seconds into the round at which its snapshot was taken."""
    stall: float = 60.0
    known_hangs: tuple[str, ...] = ()
    """Descriptions of the catalogue's hangs that affect this job's backends and versions."""
    is_checking: bool = False
    """Whether the ranks are inside ``check()``."""
    rank: int = 0
    """The rank that is judging."""
    parameter_name: Callable[[str, int], str] = lambda key, index: ""

    def __post_init__(self) -> None:
        self._details: dict[int, Details] = {}

    @functools.cached_property
    def tracks(self) -> dict[str, dict[int, Track]]:
        """Every rank's tracks, keyed by the track's name and then by rank."""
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
        """Return a rank's details, which are unpacked on first use. Unreadable ones are empty."""
        if rank not in self._details:
            try:
                self._details[rank] = wire.unpack(Details, self.snapshots[rank].details)
            except wire.UnreadableError:
                self._details[rank] = Details()
        return self._details[rank]

    def history(self, rank: int, name: str) -> dict[int, Made]:
        """Return a rank's latest calls on a track or a channel, keyed by their numbers."""
        details = self.details(rank)
        window = details.windows.get(name)
        if window is None:
            return {}
        known = dict(enumerate(zip(details.calls, details.origins, strict=False)))
        made = zip(itertools.count(window.first), window.calls, window.ats)
        return {index: Made(*known[call], at) for index, call, at in made if call in known}

    def may_wait_on(self, rank: int, track: Track) -> bool:
        """Whether the rank could be waiting for this track's calls, given where it has stopped."""
        snapshot = self.snapshots[rank]
        if snapshot.has_failed or snapshot.place in (Place.CALL, Place.WAIT):
            return True
        if snapshot.place is Place.BACKWARD and track.ddp:
            return True
        return track.is_queued and snapshot.place is not Place.NOWHERE

    def is_at_rest(self, rank: int) -> bool:
        """Whether the rank has ended, is in ``check()`` or is waiting, and so makes no calls."""
        return bool(self.snapshots[rank].ended or self.is_checking or self.has_waited(rank, SOON))

    def is_complete(self, ranks: Collection[int], expected: int) -> bool:
        """Whether to report on these ranks now, rather than wait for all ``expected`` ones.

        The ranks that are still to come would show which one is the odd one out.
        """
        return len(ranks) >= expected or any(map(self.is_at_rest, ranks))

    def have_all_made(self, name: str, index: int) -> bool:
        """Whether enough ranks have made call ``index`` to report on it. See `is_complete`."""
        have_come = [rank for rank, track in self.tracks[name].items() if track.count > index]
        return self.is_complete(have_come, len(set(self.members(name)) - self.silent.keys()))

    def has_waited(self, rank: int, seconds: float) -> bool:
        """Whether the rank has waited for ``seconds``, or for the stall limit if that is less.

        A rank whose call has failed always counts, because it will never wait any longer.
        """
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
        """Build a finding from a summary, a line for each of ``states``, and ``more`` lines."""
        lines = [summary, *sides(states, self.hosts), *more]
        hosts = hosts_of(ranks, self.hosts)
        return Finding(finding_id, f"{finding_id}/{key}", sorted(ranks), hosts, lines, is_proved)
