"""Finding the first place at which a group's members made different calls."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from distcompat.watch.census import SOON, Census
from distcompat.watch.findings import Finding, FindingId, call_at
from distcompat.watch.snapshot import DDP, Call, Creation, Place, Track

_SAME_ORDER = "Every rank must make the same calls in the same order."
_BRANCH = f"{_SAME_ORDER} Look for a branch on the rank."
_ARGUMENTS = "Every rank must give a collective the same op, root, dtype and size."
_STEPS = (
    f"{_SAME_ORDER} Under DDP, that includes each backward pass: look for a skipped batch, or for "
    "ranks with different numbers of batches (DDP's join() allows those)."
)
_LISTS = (
    "Every rank must call new_group with the same lists in the same order, even for groups that it "
    "is not in. Or pass use_local_synchronization=True."
)


class _Made(NamedTuple):
    call: Call
    at: int


def differences(census: Census, reported: Collection[str]) -> Iterator[Finding]:
    """``reported``: the keys of earlier findings, which only a hang makes worth finding again."""
    yield from itertools.islice(_different_lists(census), 1)
    for name, tracks in census.tracks.items():
        if len(tracks) < 2 or any(track.is_replayed for track in tracks.values()):
            continue
        is_stuck = any(_is_stuck(census, rank, track) for rank, track in tracks.items())
        if is_stuck or f"{FindingId.CALLS_DIFFER}/{name}" not in reported:
            found = _in_ddp(census, name) if is_stuck else None
            if found := found or _in_calls(census, name):
                yield found


def _is_stuck(census: Census, rank: int, track: Track) -> bool:
    return census.has_waited(rank, SOON) and census.may_wait_on(rank, track)


def _one_of_each(tracks: Mapping[int, Track], is_exact: bool) -> list[int]:
    """Return a rank for each history that the digests tell apart.

    While the job runs, the ranks are seen at different moments. They are then compared only as far
    as all have come, which spares the judge from opening everyone's details in every round.
    """
    stride = max(1, *(track.stride for track in tracks.values()))
    common = min(track.count for track in tracks.values()) // stride * stride
    kinds: dict[object, int] = {}
    for rank, track in tracks.items():
        digest = "" if is_exact else track.digest_at(common)
        kinds.setdefault(digest or (track.count, track.digest), rank)
    return list(kinds.values())


def _history(census: Census, name: str, rank: int) -> dict[int, _Made]:
    details = census.details(rank)
    window = details.windows.get(name)
    if window is None:
        return {}
    made = zip(itertools.count(window.first), window.calls, window.ats)
    known = range(len(details.calls))
    return {index: _Made(details.calls[call], at) for index, call, at in made if call in known}


def _in_calls(census: Census, name: str) -> Finding | None:
    tracks = census.tracks[name]
    is_at_rest = any(census.snapshots[r].ended or census.has_waited(r, 1.0) for r in tracks)
    is_level = len({track.count for track in tracks.values()}) == 1
    chosen = _one_of_each(tracks, is_exact=is_at_rest or is_level)
    if len(chosen) < 2:
        return None
    first: dict[int, _Made] = {}
    clashes = [
        (index, made.at == first[index].at)
        for rank in chosen
        for index, made in _history(census, name, rank).items()
        if made.call.signature
        and first.setdefault(index, made).call.signature != made.call.signature
    ]
    if not clashes:
        return None
    # If the backend's own counts differ there, some C++ has made calls on some members only. The
    # calls that we have seen may then be right, and merely out of step.
    index, is_sure = min(clashes)
    if not is_sure and not all(_is_stuck(census, r, track) for r, track in tracks.items()):
        return None
    histories = ((rank, _history(census, name, rank)) for rank in tracks)
    calls = {rank: history[index].call for rank, history in histories if index in history}
    return _finding(census, name, f"at its call {index:,}", calls, is_sure)


def _in_ddp(census: Census, name: str) -> Finding | None:
    """DDP's C++ made a call on some members, where the others made one of their own."""
    tracks = census.tracks[name]
    if not any(track.ddp for track in tracks.values()):
        return None
    gaps = {rank: _gaps(census, name, rank) for rank in tracks}
    fewest: dict[int, int] = {}
    for rank, track in tracks.items():
        for index, gap in gaps[rank].items():
            if index < track.count:  # The last gap may yet grow.
                fewest[index] = min(gap, fewest.get(index, gap))
    extra = [
        index
        for rank, track in tracks.items()
        for index, gap in gaps[rank].items()
        if track.ddp and gap > fewest.get(index, gap)
    ]
    if not extra:
        return None
    index, calls = min(extra), {}
    for rank, track in tracks.items():
        snapshot = census.snapshots[rank]
        if gaps[rank].get(index, 0) > fewest[index]:
            calls[rank] = track.ddp_call
            if snapshot.place is Place.BACKWARD and index == track.count:
                calls[rank] = replace(track.ddp_call, site=snapshot.site or track.ddp)
        elif made := _history(census, name, rank).get(index):
            calls[rank] = made.call
    # The count is exact unless sends move it too, or a forward pass stands in for a backward.
    is_sure = all(t.is_counted and not t.sent and not t.received for t in tracks.values())
    is_level = len({track.count for track in tracks.values()}) == 1
    patience = census.stall if is_level and not is_sure else SOON
    if not all(census.has_waited(r, patience) or census.snapshots[r].ended for r in calls):
        return None
    return _finding(census, name, f"after its call {index - 1:,}", calls, is_sure)


def _gaps(census: Census, name: str, rank: int) -> dict[int, int]:
    """Return how far the backend's count moved before each call, and since the latest."""
    history, track = _history(census, name, rank), census.tracks[name][rank]
    gaps = {i: made.at - history[i - 1].at for i, made in history.items() if i - 1 in history}
    return {**gaps, track.count: track.since}


def _finding(
    census: Census, name: str, where: str, calls: dict[int, Call], is_sure: bool
) -> Finding:
    advice = _BRANCH
    if any(call.signature == DDP for call in calls.values()):
        advice = _STEPS
    elif len({call.site for call in calls.values()}) == 1:
        advice = _ARGUMENTS
    summary = f"the ranks of group {census.any_of(name).label} made different calls, {where}."
    states = {rank: call_at(call) for rank, call in calls.items()}
    odd = minority({rank: call.signature for rank, call in calls.items()})
    return census.finding(
        FindingId.CALLS_DIFFER, name, odd, summary, states, advice, is_proved=is_sure
    )


def minority(values: Mapping[int, object]) -> list[int]:
    """Return the ranks that differ from the commonest value, or all if no one value is that."""
    (commonest, most), *rest = Counter(values.values()).most_common(2)
    is_tied = bool(rest) and rest[0][1] == most
    return [rank for rank, value in values.items() if is_tied or value != commonest]


def _different_lists(census: Census) -> Iterator[Finding]:
    """torch names groups by counting, so members with different lists give two groups one name."""
    by_name: dict[str, dict[int, Creation]] = {}
    for rank in sorted(census.snapshots):
        for name, creation in census.snapshots[rank].created.items():
            by_name.setdefault(name, {})[rank] = creation
    for name, made in by_name.items():
        if len({creation.track for creation in made.values()}) < 2:
            continue
        is_stuck = any(
            census.has_waited(rank, SOON) and census.snapshots[rank].latest.track == creation.track
            for rank, creation in made.items()
        )
        if is_stuck or all(creation.shares_keys for creation in made.values()):
            yield census.finding(
                FindingId.CALLS_DIFFER,
                "new_group",
                minority({rank: creation.track for rank, creation in made.items()}),
                f"the ranks gave new_group different lists, for group {name}.",
                {rank: call_at(creation.call) for rank, creation in made.items()},
                _LISTS,
                is_proved=is_stuck and all(census.has_waited(rank, SOON) for rank in made),
            )
