"""Finds the cause of a hang, by following which ranks wait for which."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from distcompat.errors import name_ranks
from distcompat.watch.census import SOON, Census
from distcompat.watch.findings import Finding, FindingId, call_at
from distcompat.watch.processes import DEAD
from distcompat.watch.snapshot import ANY_PEER, FROM_ANY, Call, Place, Silence, Snapshot, Step
from distcompat.watch.waits import Wait, Waits, crossed_calls

_TO_START = 20.0
_SAME_ORDER = (
    "Make calls on different groups in the same order on every rank. Where two ranks exchange "
    "tensors, let one receive first, or use batch_isend_irecv."
)
_ON_ITS_WAY = (
    "If it is only slow, the job will go on, and DISTCOMPAT_STALL sets how many seconds are too "
    "long. If it has skipped the call, look for a branch on the rank."
)
_NO_ANSWER = (
    "Look at its log and its host. A rank does not answer if it has been killed (as for lack of "
    "memory), is stopped or cut off, or holds the GIL; py-spy dump shows where a live one is."
)
_GLOO_ABORTS = (
    "If its log has gloo's EnforceNotMet, its call had another size than its peer's, and the dump "
    "that follows names the call."
)
_BELOW_TORCH = (
    "The calls match, so look below torch: at the network, the driver and the backend's own log. "
    "distcompat doctor, run on the same hosts, tests them."
)


class Hang:
    """The possible causes of a hang. Each public method returns a finding if its cause applies."""

    def __init__(self, census: Census) -> None:
        self._census = census
        self._snapshots = census.snapshots
        self._waits = Waits(census)
        self._waiting = {rank: waits for rank, waits in self._waits.by_rank.items() if waits}

    def _held_up(self, seconds: float) -> tuple[set[int], set[int]]:
        """Follow the waits of the ranks that have waited for ``seconds``.

        Return the waiting ranks on the way, and the ranks at the ends, which wait for nobody.
        """
        patient = [rank for rank in self._waiting if self._census.has_waited(rank, seconds)]
        reached = self._waits.reached_from(patient)
        return reached & self._waiting.keys(), reached - self._waiting.keys()

    def _label(self, name: str) -> str:
        return self._census.any_of(name).label if name in self._census.tracks else name

    def _in_group(self, call: Call, name: str) -> str:
        return call_at(replace(call, text=f"{call.text} in group {self._label(name)}"))

    def _wait_for(self, rank: int, culprits: Collection[int]) -> Wait:
        """Return the rank's wait for one of the ``culprits``, or else its first wait."""
        waits = self._waiting[rank]
        return next((wait for wait in waits if not wait.ranks.isdisjoint(culprits)), waits[0])

    def _waiters(self, ranks: Iterable[int], culprits: set[int]) -> dict[int, str]:
        """Describe the waiting ranks. Those that wait for the culprits themselves come first."""
        direct, others = {}, {}
        also = (
            r for r in self._waiting if not self._wait_for(r, culprits).ranks.isdisjoint(culprits)
        )
        for rank in sorted({*ranks, *also} - culprits):
            wait = self._wait_for(rank, culprits)
            state = self._in_group(wait.call, wait.track) + self._standing(rank, wait.call)
            if wait.ranks.isdisjoint(culprits):
                others[rank] = f"waiting in turn, in {state}"
            else:
                direct[rank] = f"waiting in {state}"
        return direct | others

    def _standing(self, rank: int, call: Call) -> str:
        """Return a phrase that says where a rank's thread is now, if it has gone past its call."""
        snapshot = self._snapshots[rank]
        has_moved = snapshot.site not in ("", call.site) and not snapshot.has_failed
        return f"; now at {snapshot.site}" if has_moved else ""

    def _first_wait(self, ranks: Iterable[int], culprits: set[int]) -> Wait:
        """Return the first of these ranks' waits that is for a culprit, or else the first."""
        waits = [self._wait_for(rank, culprits) for rank in sorted(ranks)]
        return next((wait for wait in waits if not wait.ranks.isdisjoint(culprits)), waits[0])

    def _has_left(self, rank: int, name: str) -> bool:
        """Whether the rank has ended or destroyed this group, other than after a failed call."""
        snapshot = self._snapshots.get(rank)
        if snapshot is None or snapshot.has_failed:
            return False
        track = snapshot.tracks.get(name)
        return bool(snapshot.ended or (track and track.is_destroyed))

    def ended(self) -> Finding | None:
        """Find ranks that others wait for, but that have exited or destroyed the group."""
        census, awaited = self._census, dict[tuple[str, frozenset[int]], list[int]]()
        for rank, waits in self._waiting.items():
            if self._snapshots[rank].ended or census.has_waited(rank, SOON):
                for wait in waits:
                    if self._is_sure_of(rank, wait):
                        awaited.setdefault((wait.track, wait.ranks), []).append(rank)
        for (name, ranks), waiters in awaited.items():
            gone = {rank for rank in ranks if self._has_left(rank, name)}
            call = self._wait_for(waiters[0], ranks).call
            if not gone or (call.signature == FROM_ANY and gone != ranks):
                continue
            states = {rank: self._ending(rank, name) for rank in sorted(gone)}
            if any(self._snapshots[rank].error for rank in gone):
                advice = "Mend that error: the other ranks' errors only follow from it."
            else:
                advice = (
                    "Every rank must make the same number of calls. Look for an early return, or "
                    "for ranks with different numbers of batches."
                )
            return census.finding(
                FindingId.ENDED_RANK,
                "",
                list(gone),
                f"group {self._label(name)} waits for {name_ranks(gone)}, which will never come.",
                states | self._waiters(waiters, gone),
                advice,
                is_proved=any(self._is_held_by(rank, gone) for rank in waiters),
            )
        return None

    def _is_sure_of(self, rank: int, wait: Wait) -> bool:
        """Whether a wait is certain enough to report.

        A rank that has itself ended is not waiting, so its counts must prove that it made an extra
        call.
        """
        snapshot = self._snapshots[rank]
        if snapshot.has_failed or self._census.has_waited(rank, SOON):
            return True
        tracks = self._census.tracks[wait.track]
        own, others = tracks[rank], [tracks[other] for other in wait.ranks if other in tracks]
        if own.is_counted:
            is_ahead = all(own.at + own.since > other.at + other.since for other in others)
            return is_ahead and all(own.count > other.count for other in others)
        return all(own.count > other.count for other in others)

    def _is_held_by(self, rank: int, culprits: Collection[int]) -> bool:
        """Whether the rank's thread is certainly waiting for ``culprits``, and for nothing else."""
        snapshot, wait = self._snapshots[rank], self._wait_for(rank, culprits)
        if snapshot.ended or snapshot.has_failed:
            return False  # It is not hanging, and what it does next is up to its script.
        if snapshot.tracks[wait.track].is_queued and snapshot.place is not Place.CALL:
            return wait.call.is_sync
        return wait.is_latest and snapshot.place is not Place.WAIT

    def _ending(self, rank: int, name: str) -> str:
        """Describe how a rank has left, with its error or its last call."""
        snapshot = self._snapshots[rank]
        state = snapshot.ended or "has destroyed the group"
        if snapshot.error:
            return f"{state}, with {snapshot.error}"
        track = snapshot.tracks.get(name)
        return f"{state}, after {call_at(track.latest)}" if track else state

    def _is_blocked(self, rank: int) -> bool:
        """Whether a rank that waits for nobody is stuck in a call all the same."""
        snapshot = self._snapshots[rank]
        is_in_a_call = snapshot.place in (Place.CALL, Place.WAIT)
        return snapshot.has_failed or (is_in_a_call and self._census.has_waited(rank, SOON))

    def late(self, calls_differ: bool = False) -> Finding | None:
        """Find ranks that are alive but elsewhere, while others wait past the stall limit."""
        waiters, ends = self._held_up(self._census.stall)
        answered = ends & self._snapshots.keys()
        late = {r for r in answered if not self._snapshots[r].ended and not self._is_blocked(r)}
        if calls_differ:  # A rank that waits for its device is then blocked too, and not late.
            late = {rank for rank in late if self._snapshots[rank].awaited_call() is None}
        if not late or not self._has_stalled(waiters, ends):
            return None
        wait, first = self._first_wait(waiters, late), min(late)
        states = {rank: _doing(self._snapshots[rank]) for rank in sorted(late)}
        states |= dict.fromkeys(sorted(ends - answered), "does not answer")
        finding = self._census.finding(
            FindingId.LATE_RANK,
            wait.call.site or wait.call.text,
            list(late),
            f"group {self._label(wait.track)} {self._duration(waiters)} for {name_ranks(late)}.",
            states | self._waiters(waiters, late),
            *stack_lines(first, self._census.details(first).stack),
            _ON_ITS_WAY,
        )
        name = self._first_wait(waiters, {first}).track
        track = self._snapshots[first].tracks.get(name)
        return replace(finding, awaited={name: track.calls_made if track else 0})

    def _has_stalled(self, waiters: set[int], ends: set[int]) -> bool:
        """Whether the waiting ranks have reached the stall limit, or have really timed out.

        When a rank dies, its peers' calls fail at once. Ranks still on their way are then not late.
        """
        if any(self._snapshots[rank].waited >= self._census.stall for rank in waiters):
            return True
        is_timeout = any(self._snapshots[rank].has_timed_out for rank in waiters)
        return is_timeout and not any(self._state_of(rank) == DEAD for rank in ends)

    def _duration(self, waiters: Iterable[int]) -> str:
        snapshots = [self._snapshots[rank] for rank in waiters]
        if any(snapshot.has_failed for snapshot in snapshots):
            return "has waited in vain"
        return f"has waited {max(snapshot.waited for snapshot in snapshots):.0f} s"

    def _state_of(self, rank: int) -> str:
        """Return what /proc says of a silent rank, as seen by any rank on its host."""
        if rank not in self._census.silent:
            return ""
        seen = (snapshot.neighbours.get(rank) for snapshot in self._snapshots.values())
        return self._census.silent[rank].state or next(filter(None, seen), "")

    def silent(self) -> Finding | None:
        """Find ranks that others wait for, and that do not answer the watch."""
        census = self._census
        for seconds in (SOON, census.stall):
            waiters, ends = self._held_up(seconds)
            states = {rank: self._state_of(rank) for rank in sorted(ends & census.silent.keys())}
            dead = {rank for rank, state in states.items() if state == DEAD}
            if dead:
                break  # There is no point in waiting longer.
        silent = dead or set(states)
        if not silent:
            return None
        wait, advice = self._first_wait(waiters, silent), [_NO_ANSWER]
        if any("gloo" in self._snapshots[rank].error.lower() for rank in waiters):
            advice.append(_GLOO_ABORTS)
        return census.finding(
            FindingId.SILENT_RANK,
            wait.call.site or wait.call.text,
            list(silent),
            f"group {self._label(wait.track)} {self._duration(waiters)} for {name_ranks(silent)}, "
            "with no answer from there.",
            {rank: _last_seen(census.silent[rank], states[rank]) for rank in sorted(silent)}
            | self._waiters(waiters, silent),
            *advice,
            is_proved=bool(dead) and any(self._is_held_by(rank, dead) for rank in waiters),
        )

    def _is_settled(self, rank: int, seconds: float) -> bool:
        """Whether the rank has waited for ``seconds``, and since before the round began.

        Two such ranks were waiting at the same moment, although their snapshots were not taken
        together.
        """
        snapshot, delay = self._snapshots[rank], self._census.delays.get(rank, 0.0)
        is_together = snapshot.has_failed or snapshot.waited >= delay
        return is_together and self._census.has_waited(rank, seconds)

    def cycle(self) -> Finding | None:
        """Find a deadlock: ranks that all wait for each other."""
        census = self._census
        # In a large job's long round, the last answers show that the first ones' waits have lasted.
        soon = 1.0 if max(census.delays.values(), default=0) > SOON else SOON
        knot = {rank for rank in self._waiting if self._is_settled(rank, soon)}
        # Keep only the ranks from which every wait leads to a rank that is waiting too.
        while loose := _waiting_outside(knot, self._waiting):
            knot -= loose
        if not knot:
            return self._crossed()
        while True:  # Drop the ranks that nobody waits for. They are not in the cycle.
            awaited = frozenset().union(*{w.ranks for rank in knot for w in self._waiting[rank]})
            if knot <= awaited:
                break
            knot &= awaited
        is_alone = not any(self._snapshots[rank].has_other_threads for rank in knot)
        is_plain = all(self._waiting[rank][0].is_latest for rank in knot)
        is_held = all(self._is_held_by(rank, knot) for rank in knot)
        if not (is_alone and (is_plain or is_held)) and not self._all_waited(knot, census.stall):
            return None
        states = {}
        for rank in sorted(knot):
            wait = self._waiting[rank][0]
            call = self._in_group(wait.call, wait.track) + self._standing(rank, wait.call)
            states[rank] = f"waiting for {name_ranks(wait.ranks)} in {call}"
        return self._deadlock(states, is_alone, is_proved=is_alone and is_held)

    def _all_waited(self, ranks: Iterable[int], seconds: float) -> bool:
        return all(self._census.has_waited(rank, seconds) for rank in ranks)

    def _crossed(self) -> Finding | None:
        """Find a deadlock between calls that ranks have queued on streams in conflicting orders."""
        settled = [
            rank
            for rank, snapshot in self._snapshots.items()
            if self._is_settled(rank, SOON) and any(t.is_queued for t in snapshot.tracks.values())
        ]
        crossed = crossed_calls(self._census, settled)
        states = {
            rank: f"queued {self._step(first)}; and behind it {self._step(second)}"
            for rank, (first, second) in crossed.items()
        }
        return self._deadlock(states, is_alone=True, is_proved=False) if states else None

    def _step(self, step: Step) -> str:
        return self._in_group(step.call, step.track)

    def _deadlock(self, states: dict[int, str], is_alone: bool, is_proved: bool) -> Finding:
        summary = f"{name_ranks(states)} wait for each other"
        summary += "." if is_alone else ", and only another of their threads could end that."
        key = self._snapshots[min(states)].latest.call.site
        return self._census.finding(
            FindingId.DEADLOCK, key, list(states), summary, states, _SAME_ORDER, is_proved=is_proved
        )

    def stuck(self) -> Finding | None:
        """Find a call that has not completed although every rank has made it."""
        census, stuck = self._census, dict[int, Step]()
        for rank, snapshot in sorted(self._snapshots.items()):
            step = snapshot.awaited_call()
            is_cut_off = snapshot.has_failed and not snapshot.has_timed_out
            waits_for_nobody = rank not in self._waiting and not is_cut_off
            # On a busy host, connecting and probing may take a while.
            is_starting = step is not None and not step.index and snapshot.waited < _TO_START
            if (
                step
                and waits_for_nobody
                and self._is_settled(rank, census.stall)
                and not is_starting
            ):
                stuck[rank] = step
        for name in dict.fromkeys(step.track for step in stuck.values()):
            steps = {rank: step for rank, step in stuck.items() if step.track == name}
            found = self._different_tags(name, list(steps)) or self._stuck_in(name, steps, stuck)
            if found:
                return found
        return None

    def _stuck_in(
        self, name: str, steps: dict[int, Step], stuck: Collection[int]
    ) -> Finding | None:
        """Build the finding for a stuck call on one track, if all ranks involved are known."""
        census, (first, step) = self._census, next(iter(steps.items()))
        involved = set(census.members(name))
        if step.source != step.target:
            involved = {step.source, step.target} - {ANY_PEER}
        # A long kernel on one rank is not a hang. And nothing can be said if a rank has not
        # answered.
        is_in_the_call = self._snapshots[first].place is Place.CALL
        accounted_for = self._snapshots.keys() if is_in_the_call else {*stuck, *self._waiting}
        if not involved <= accounted_for:
            return None
        if not self._all_waited(involved & self._waiting.keys(), SOON):
            return None  # Their calls may yet turn out to differ.
        more = [_BELOW_TORCH, *census.known_hangs]
        if census.any_of(name).is_queued:
            more.insert(
                0, "That is the last call queued. An earlier one, or a kernel, may be stuck."
            )
        return census.finding(
            FindingId.BACKEND_STUCK,
            step.call.site or step.call.text,
            list(steps),
            f"group {self._label(name)} {self._duration(steps)} for a call that all have made.",
            {r: call_at(one.call) + self._standing(r, one.call) for r, one in steps.items()},
            *more,
        )

    def _different_tags(self, name: str, ranks: list[int]) -> Finding | None:
        """Find a send and a recv that wait for each other because their tags differ."""
        tracks = self._census.tracks[name]
        for rank in ranks:
            for peer, sent in tracks[rank].sent.items():
                received = tracks[peer].received.get(rank) if peer in ranks else None
                if received and received.count == sent.count and received.tag != sent.tag:
                    return self._census.finding(
                        FindingId.CALLS_DIFFER,
                        f"{name}/tags",
                        [rank, peer],
                        f"a send and its recv in group {self._label(name)} have different tags.",
                        {
                            rank: f"tag {sent.tag} for {call_at(sent.latest)}",
                            peer: f"tag {received.tag} for {call_at(received.latest)}",
                        },
                        "A recv takes only a message with its own tag.",
                    )
        return None


def _waiting_outside(knot: set[int], waiting: dict[int, list[Wait]]) -> set[int]:
    """Return the ranks in ``knot`` that wait for some rank outside it."""
    awaited = {wait.ranks for rank in knot for wait in waiting[rank]}
    outside = {ranks for ranks in awaited if not ranks <= knot}
    return {rank for rank in knot if any(wait.ranks in outside for wait in waiting[rank])}


def _doing(snapshot: Snapshot) -> str:
    state = f"at {snapshot.site}" if snapshot.site else "outside your code"
    return f"{state}, handling {snapshot.error}" if snapshot.error else state


def stack_lines(rank: int, stack: list[str]) -> list[str]:
    if not stack:
        return []
    return [f"The stack of rank {rank}, innermost last:", *(f"  {line}" for line in stack[-24:])]


def _last_seen(silence: Silence, state: str) -> str:
    if silence.last is None:
        return state or "has not reached init_process_group, or runs without the watch"
    step = silence.last.latest
    return f"{state or 'does not answer'}; last seen after {call_at(step.call)}"
