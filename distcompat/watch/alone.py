"""Reports what one rank can find by itself, when the store is absent, gone or frozen."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from distcompat.watch import processes
from distcompat.watch.census import Census
from distcompat.watch.findings import Finding, FindingId, call_at
from distcompat.watch.hangs import stack_lines
from distcompat.watch.judge import judge
from distcompat.watch.snapshot import Silence, Snapshot

_ABOUT_THE_HOST = (FindingId.ENDED_RANK, FindingId.SILENT_RANK, FindingId.CALLS_DIFFER)
_AFTER_THE_SPEAKER = 2.0
"""Extra seconds before a rank reports its own stall, so that a report on rank 0 comes first."""


def limit(reason: str) -> str:
    """Return the message that says why the watch cannot compare the ranks."""
    return (
        f"the watch cannot compare the ranks, because {reason}. It can no longer name a rank at "
        "fault, but a rank that stalls will print its own call and stack."
    )


def census_of(rank: int, size: int, own: Snapshot, host: Snapshot | None) -> Census:
    """Build a census from this rank's snapshot alone, and from what it knows of rank 0.

    ``host`` is the last snapshot seen from rank 0, if rank 0 held the store.
    """
    if host is None:
        return Census(size, {rank: own})
    if host.ended:
        return Census(size, {0: host, rank: own})
    state = processes.state_of(host.process, own.process)
    return Census(size, {rank: own}, {0: Silence(host, state)})


def findings(
    census: Census, rank: int, reason: str, reported: Collection[str]
) -> Iterator[tuple[Finding, bool]]:
    """Yield each finding, and whether this rank is the one to print it.

    A finding about rank 0 is printed by the group's lowest other rank, or by a rank that waits in a
    send or recv. Each rank prints its own stall.
    """
    own = census.snapshots[rank]
    step = own.awaited_call()
    if step is None:
        return
    is_speaker = False
    if 0 in census.snapshots.keys() - {rank} or census.silent:
        others = (other for other in census.members(step.track) if other != 0)
        is_speaker = step.source != step.target or next(others, None) == rank
        for finding in judge(census):
            if finding.id in _ABOUT_THE_HOST:
                if finding.id is FindingId.SILENT_RANK:
                    note = f"Rank 0 holds the store, so no other rank can be asked: {reason}."
                    finding = replace(finding, lines=[*finding.lines, note])
                yield finding, is_speaker
                if is_speaker:
                    return
    patience = census.stall + _AFTER_THE_SPEAKER if census.silent else census.stall
    if own.has_failed or own.waited >= patience:
        finding = _stalled(census, rank, reason)
        if finding.key not in reported:
            yield finding, True


def _stalled(census: Census, rank: int, reason: str) -> Finding:
    """Build the finding that shows this rank's own call and stack."""
    own = census.snapshots[rank]
    step = own.awaited_call() or own.latest
    label = own.tracks[step.track].label
    what = "has waited in vain" if own.has_failed else f"has waited {own.waited:.0f} s"
    return census.finding(
        FindingId.STALLED_RANK,
        step.call.site or step.call.text,
        [],
        f"rank {rank} {what} in group {label}, and cannot ask the others, because {reason}.",
        {rank: f"call {step.index:,}: {call_at(step.call)}"},
        *([] if own.ended else stack_lines(rank, census.details(rank).stack)),
        "Compare this with the other ranks' lines. A rank that has none is the one to look at.",
    )
