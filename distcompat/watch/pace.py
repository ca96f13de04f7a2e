"""Finds a rank that keeps the others waiting, from the times at which the ranks made calls.

The watch does not see when a wait ends. But if one rank came to a call late, and another made no
further call until then, the second is taken to have waited.
"""

import math
from collections import Counter
from typing import NamedTuple

from distcompat.watch.census import Census
from distcompat.watch.findings import Finding, FindingId, Share, call_at
from distcompat.watch.snapshot import BLOCK, Call, Sums

_MOST_TRACKS, _MOST_SHARES = 2, 3
_ADDS = 0.2
"""A rank is slow only if it adds at least this share to the job's time."""
_MOSTLY = 0.8
_NOTICEABLE = 0.008
"""Seconds of lateness that count. A busy host's scheduler can cause less, call after call."""
_ENOUGH_CALLS, _ENOUGH_LONG_CALLS, _LONG = 40, 10, 30.0
_ADVICE = (
    "Look at what it does before that line, and at its host: its data, its share of the work, its "
    "CPU cores and its device's clocks."
)


class _Arrival(NamedTuple):
    call: Call
    at: int
    time: float


class _Delay(NamedTuple):
    """How one rank has held up another."""

    seconds: float
    span: float
    """Seconds from the rank's first late call to the last call that both have made."""
    call: Call
    """The call at which the most time was lost."""
    late: int
    """How often the rank was late for that call."""
    made: int
    """How often the rank made that call."""


def pace(census: Census) -> tuple[list[Share], Finding | None]:
    """Return the worst few ranks' shares of the waiting, and a finding if the worst is slow."""
    lateness = {name: _lateness(census, name) for name in census.tracks}
    spreads = {name: max(by.values()) - min(by.values()) for name, by in lateness.items() if by}
    seconds: Counter[int] = Counter()
    found = None
    for name in sorted(spreads, key=lambda name: -spreads[name])[:_MOST_TRACKS]:
        ranks = sorted(lateness[name], key=lateness[name].__getitem__)
        usual, worst = ranks[(len(ranks) - 1) // 2], ranks[-1]
        for rank in ranks[-_MOST_SHARES:]:
            delay = _delay(census, name, rank, worst if rank == usual else usual)
            seconds[rank] += delay.seconds if delay else 0  # type: ignore[assignment]
            if rank == worst and delay and _is_slow(delay) and not found:
                # A rank that is late only because it has waited in another group is not the cause.
                behind = [max(by.values()) - by[rank] for by in lateness.values() if rank in by]
                if max(behind) < spreads[name] / 2 and not _passes_messages(census, rank):
                    found = _finding(census, name, rank, delay)
    total = sum(seconds.values()) or 1.0
    worst_few = seconds.most_common(_MOST_SHARES)
    return [Share(rank, round(s, 3), round(s / total, 3)) for rank, s in worst_few], found


def _passes_messages(census: Census, rank: int) -> bool:
    """Whether the rank sends or receives, as pipeline stages do, which are late by design."""
    return any(track.sent or track.received for track in census.snapshots[rank].tracks.values())


def _lateness(census: Census, name: str) -> dict[int, float]:
    """Return each rank's average lateness in seconds, without unpacking any rank's details."""
    clocks = {rank: census.snapshots[rank].clock for rank in census.tracks[name]}
    sums = {r: track.sums for r, track in census.tracks[name].items() if clocks[r].is_known}
    if len(sums) < 2:
        return {}
    ranks = sorted(sums, key=lambda rank: sums[rank].last)
    middle = ranks[len(ranks) // 2]
    found = {}
    for rank, own in sums.items():
        first, last = max(own.first, sums[middle].first), min(own.last, sums[middle].last)
        if first < last:
            # The totals wrap around, but their difference is small.
            difference = _total(own, first, last) - _total(sums[middle], first, last)
            micros = (difference + (1 << 63)) % (1 << 64) - (1 << 63)
            found[rank] = micros / 1e6 / (last - first) / BLOCK - clocks[rank].offset
        elif sums[middle].last == 0:
            found[rank] = 0.0  # The job has only begun.
    return found if len(found) > 1 else {}


def _total(sums: Sums, first: int, last: int) -> int:
    return sums.at(last) - sums.at(first)


def _arrivals(census: Census, name: str, rank: int) -> dict[int, _Arrival]:
    """Return a rank's latest calls on a track by number, with their times on rank 0's clock."""
    details, offset = census.details(rank), census.snapshots[rank].clock.offset
    own, known = details.arrivals.get(name), range(len(details.calls))
    if own is None:
        return {}
    return {
        index: _Arrival(details.calls[call], at, micros / 1e6 - offset)
        for index, (call, at, micros) in enumerate(
            zip(own.calls, own.ats, own.times, strict=False), own.first
        )
        if call in known
    }


def _delay(census: Census, name: str, rank: int, other: int) -> _Delay | None:
    """Measure how long ``rank`` has kept ``other`` waiting. Return None if it has not."""
    ours, theirs = _arrivals(census, name, rank), _arrivals(census, name, other)
    error = census.snapshots[rank].clock.error + census.snapshots[other].clock.error
    lost: dict[str, float] = {}
    late, made, calls = Counter[str](), Counter[str](), dict[str, Call]()
    began, ended = math.inf, 0.0
    for index, own in ours.items():
        if not index or index not in theirs or index + 1 not in theirs:
            continue
        peer, line = theirs[index], f"{own.call.site} {own.call.text.partition(' ')[0]}"
        seconds = own.time - peer.time - error
        has_waited = theirs[index + 1].time >= own.time - error
        is_same = (own.at, own.call.signature) == (peer.at, peer.call.signature)
        if seconds > 0 and has_waited and is_same:
            lost[line], calls[line] = lost.get(line, 0.0) + seconds, own.call
            if seconds >= _NOTICEABLE:
                late[line] += 1
                began = min(began, peer.time)
        if own.time >= began:
            made[line] += 1
        ended = theirs[index + 1].time
    if not lost:
        return None
    line = max(lost, key=lost.__getitem__)
    return _Delay(sum(lost.values()), ended - began, calls[line], late[line], made[line])


def _is_slow(delay: _Delay) -> bool:
    """Whether the lateness is both regular and large enough to report."""
    enough = _ENOUGH_LONG_CALLS if delay.span >= _LONG else _ENOUGH_CALLS
    is_regular = delay.late >= max(enough, _MOSTLY * delay.made)
    return is_regular and delay.seconds > _ADDS * (delay.span - delay.seconds)


def _finding(census: Census, name: str, rank: int, delay: _Delay) -> Finding:
    share = min(delay.seconds / delay.span, 1.0)
    return census.finding(
        FindingId.SLOW_RANK,
        str(rank),
        [rank],
        f"group {census.any_of(name).label} has waited for rank {rank} for {delay.seconds:.1f} s "
        f"of the last {delay.span:.1f} s, which is {share:.0%} of its time.",
        {rank: f"late {delay.late} times in {delay.made} for {call_at(delay.call)}"},
        _ADVICE,
    )
