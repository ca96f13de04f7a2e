"""Finds the first point at which the ranks of a group made different calls."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from distcompat.watch.census import SOON, Census, Made
from distcompat.watch.findings import Finding, FindingId, call_at, minority
from distcompat.watch.orders import different_sites
from distcompat.watch.snapshot import (
    ANY_PEER,
    DDP,
    Call,
    Creation,
    Digests,
    Place,
    Track,
    channel_name,
)

_MOST_OPENED = 16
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


def differences(census: Census, reported: Collection[str]) -> Iterator[Finding]:
    """Yield the findings about ranks whose calls differ.

    ``reported`` holds the keys of earlier findings. Those are looked for again only in a hang.
    """
    yield from itertools.islice(_different_lists(census), 1)
    for name, tracks in census.tracks.items():
        if len(tracks) < 2 or any(track.is_replayed for track in tracks.values()):
            continue
        is_stuck = any(_is_stuck(census, rank, track) for rank, track in tracks.items())
        if is_stuck or f"{FindingId.CALLS_DIFFER}/{name}" not in reported:
            found = _in_ddp(census, name) if is_stuck else None
            if found := found or _in_calls(census, name):
                yield found
        if is_stuck or f"{FindingId.CALLS_DIFFER}/{name}/messages" not in reported:
            yield from itertools.islice(_in_messages(census, name), 1)


def _is_stuck(census: Census, rank: int, track: Track) -> bool:
    return census.has_waited(rank, SOON) and census.may_wait_on(rank, track)


def _one_of_each(census: Census, series: Mapping[int, Digests]) -> list[int]:
    """Return one rank for each distinct history of calls, going by the ranks' digests.

    While the job runs, the ranks' snapshots are taken at different moments. They are then compared
    only as far as all have come, so that the judge need not unpack every rank's details.
    """
    is_level = len({digests.count for digests in series.values()}) == 1
    is_at_rest = any(census.is_at_rest(rank) for rank in series)
    stride = max(1, *(digests.stride for digests in series.values()))
    common = min(digests.count for digests in series.values()) // stride * stride
    kinds: dict[object, int] = {}
    for rank, digests in series.items():
        digest = "" if is_level or is_at_rest else digests.at(common)
        kinds.setdefault(digest or (digests.count, digests.last), rank)
    ranks = list(kinds.values())
    return ranks if is_at_rest else ranks[:_MOST_OPENED]


def _first_clash(histories: Iterable[Mapping[int, Made]]) -> tuple[int, bool] | None:
    """Return the number of the first call that differs, and whether the difference is certain.

    It is certain if the backend's own call counts are equal there. If they differ, C++ code has
    made calls on some ranks only, and the calls that we saw may be right but out of step.
    """
    first: dict[int, Made] = {}
    clashes = [
        (index, made.at == first[index].at)
        for history in histories
        for index, made in history.items()
        if made.call.signature
        and first.setdefault(index, made).call.signature != made.call.signature
    ]
    return min(clashes, default=None)


def _in_calls(census: Census, name: str) -> Finding | None:
    """Find the first collective on a track that differs between ranks, or is out of order."""
    tracks = census.tracks[name]
    chosen = _one_of_each(census, {rank: track.digests for rank, track in tracks.items()})
    if len(chosen) < 2:
        return None
    histories = {rank: census.history(rank, name) for rank in chosen}
    clash = _first_clash(histories.values())
    if clash is None:
        return different_sites(census, name, histories)
    index, is_sure = clash
    if not is_sure and not all(_is_stuck(census, r, track) for r, track in tracks.items()):
        return None
    made = {rank: census.history(rank, name).get(index) for rank in tracks}
    calls = {rank: one.call for rank, one in made.items() if one}
    if not census.have_all_made(name, index):
        return None
    return _finding(census, name, f"at its call {index:,}", calls, is_sure)


def _in_messages(census: Census, name: str) -> Iterator[Finding]:
    """Find sends whose matching recvs have a different size."""
    tracks = census.tracks[name]
    for source, track in tracks.items():
        for target, sent in track.sent.items():
            theirs = tracks[target].received if target in tracks else {}
            if source not in theirs or ANY_PEER in theirs:
                continue
            ends = {source: sent.digests, target: theirs[source].digests}
            if len(_one_of_each(census, ends)) < 2:
                continue
            channel = channel_name(name, source, target)
            histories = {rank: census.history(rank, channel) for rank in ends}
            index, is_sure = _first_clash(histories.values()) or (0, False)
            if is_sure:
                yield census.finding(
                    FindingId.CALLS_DIFFER,
                    f"{name}/messages",
                    list(ends),
                    f"a send and its recv in group {track.label} have different sizes, at message "
                    f"{index + 1:,} from rank {source} to rank {target}.",
                    {rank: call_at(history[index].call) for rank, history in histories.items()},
                    "Give a recv a tensor of its send's size. If that varies, send the size first.",
                    is_proved=True,
                )


def _in_ddp(census: Census, name: str) -> Finding | None:
    """Find a point where DDP made a call from C++ on some ranks, and the others made another."""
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
        elif made := census.history(rank, name).get(index):
            calls[rank] = made.call
    # The count is exact unless sends move it too, or a forward pass stands in for a backward.
    is_sure = all(t.is_counted and not t.sent and not t.received for t in tracks.values())
    is_level = len({track.count for track in tracks.values()}) == 1
    patience = census.stall if is_level and not is_sure else SOON
    if not all(census.has_waited(r, patience) or census.snapshots[r].ended for r in calls):
        return None
    return _finding(census, name, f"after its call {index - 1:,}", calls, is_sure)


def _gaps(census: Census, name: str, rank: int) -> dict[int, int]:
    """Return how far the backend's call count moved before each call, and since the latest."""
    history, track = census.history(rank, name), census.tracks[name][rank]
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


def _different_lists(census: Census) -> Iterator[Finding]:
    """Find calls of ``new_group`` in which the ranks passed different lists of ranks.

    torch names groups by counting them, so such calls give two different groups the same name.
    """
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
        are_mixed = all(creation.shares_keys for creation in made.values())
        if is_stuck or are_mixed:
            yield census.finding(
                FindingId.CALLS_DIFFER,
                "new_group",
                minority({rank: creation.track for rank, creation in made.items()}),
                f"the ranks gave new_group different lists, for group {name}.",
                {rank: call_at(creation.call) for rank, creation in made.items()},
                _LISTS,
                is_proved=are_mixed or all(census.has_waited(rank, SOON) for rank in made),
            )
