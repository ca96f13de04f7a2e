"""Exchanges the ranks' snapshots through the store, in rounds that any rank can open.

Each rank reads the notice once a period, and answers an open round with its snapshot. The rank that
opened the round gathers the answers, judges them, and publishes its findings. No call waits in the
store, and no rank has a lasting role. So the exchange survives the loss of any rank except the one
that hosts the store.
"""

import math
import threading
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Protocol

from distcompat.c10d.stores import Address, StoreGoneError
from distcompat.watch import board, processes
from distcompat.watch.board import DONE, HELLO, Board, Notice, Published, Verdict
from distcompat.watch.census import Census
from distcompat.watch.clock import BEAT, ClockEstimate
from distcompat.watch.findings import Finding, Results
from distcompat.watch.gathering import Gathering
from distcompat.watch.schedule import tick_for
from distcompat.watch.snapshot import Clock, Silence, Snapshot

_CALLS_A_SECOND = 185
"""The limit on all ranks' calls to the store, apart from rank 0's postings of its time."""
_GRACE = 3.0
"""Seconds by which an answer may be overdue."""
_LONGEST_GOODBYE = 15.0
_FEW = 64
_MOST_VERDICTS = 64


def period_for(size: int, age: float = 0.0) -> float:
    """Return the seconds between a rank's looks at the store.

    In a period, each rank makes at most two calls, and a round's leader a few for each 1,024 ranks.
    """
    return max(2 * tick_for(age), (2.1 * size + 24) / _CALLS_A_SECOND)


@dataclass
class Check:
    """A call of ``check()``, which waits until every rank of the group has made it."""

    track: str
    members: list[int]
    number: int
    deadline: float
    verdict: Verdict | None = None
    is_over: threading.Event = field(default_factory=threading.Event)


class RankWatch(Protocol):
    """What `Rounds` needs from the rank's watch."""

    rank: int
    size: int
    token: str
    results: Results

    def snapshot(self, is_answer: bool = False) -> Snapshot: ...

    def wants_round(self) -> bool: ...

    def judge(self, census: Census) -> list[Finding]: ...

    def keys_to_raise(self, census: Census, found: list[Finding]) -> list[str]: ...

    def learn(self, finding: Finding, is_own: bool) -> None: ...


class Rounds:
    """One rank's part in the exchange. `run` is the body of the thread that talks to the store."""

    _board: Board

    def __init__(self, watch: RankWatch, address: Address) -> None:
        self._watch, self._rank, self._size = watch, watch.rank, watch.size
        # Do not keep the address. A FileStore removes its file only when its last reference goes.
        self._is_on_rank_0, self._only_grows = address.is_on_rank_0, address.only_grows
        self._is_host = address.is_on_rank_0 and self._rank == 0
        self._process = processes.own_process()
        self._began = time.monotonic()
        self.others: dict[int, Snapshot] = {}
        """The last snapshots seen from rank 0 and from this rank's neighbours."""
        self._notice, self._noticed = Notice(), time.monotonic()
        self._answered = self._greeted = ""
        self._known_findings: set[tuple[str, str]] = set()
        self._estimate, self._turns, self._beats = ClockEstimate(), 0, False
        self._wake, self._is_leaving = threading.Event(), False
        self._says_goodbye = True
        self._check: Check | None = None

    @property
    def period(self) -> float:
        """The seconds between two reads of the notice. It is about the same on every rank."""
        return period_for(self._size, time.monotonic() - self._began)

    def leave(self, says_goodbye: bool = True) -> None:
        """Make `run` return. Any thread may call this."""
        self._says_goodbye &= says_goodbye
        self._is_leaving = True
        self._wake.set()

    def ask(self, check: Check) -> None:
        """Make `run` settle a ``check()``. Any thread may call this."""
        self._check = check
        self._wake.set()

    def clock(self) -> Clock:
        return Clock(is_known=True) if self._shares_rank_0s_clock else self._estimate.clock()

    @property
    def _shares_rank_0s_clock(self) -> bool:
        theirs = self.others[0].process.machine if 0 in self.others else ""
        return self._rank == 0 or (bool(theirs) and theirs == self._process.machine)

    def _pause(self, seconds: float) -> None:
        """Sleep, while posting rank 0's time if needed. Return early to leave or for a check."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not (self._is_leaving or self._check):
            to_beat = -time.monotonic() % BEAT if self._beats else math.inf
            if not self._wake.wait(min(left, to_beat)) and to_beat <= left:
                self._board.post_time()
            self._wake.clear()

    def run(self, board: Board) -> None:
        """Take part until this rank leaves. Raise `StoreGoneError` if the store goes first."""
        self._board, began = board, time.monotonic()
        board.is_host_dead = self._is_host_dead
        while not board.is_laid_out():
            waited = time.monotonic() - began
            if self._is_leaving and (waited > _GRACE or not self._says_goodbye):
                return
            time.sleep(min(max(waited, 0.005), self.period))
        # What is there already belongs to an earlier init.
        self._known_findings = {(one.round, one.finding.key) for one in board.findings()}
        self._post(HELLO)
        self._pause(self.period * self._rank / self._size)  # The ranks' calls spread over a period.
        while not self._is_leaving:
            began = time.monotonic()
            if check := self._check:
                self._settle(check)
            elif not self._take_turn() and self._watch.wants_round():
                self._lead(self.period + _GRACE)
            self._pause(self.period - (time.monotonic() - began))
        if self._says_goodbye:
            self._say_goodbye()

    def _is_host_dead(self) -> bool:
        """Whether /proc shows that the store's host has died.

        A dying process keeps its sockets open for a moment, so a call to its store would hang.
        """
        host = self.others.get(0) if self._is_on_rank_0 else None
        return host is not None and self._is_dead(host)

    def _is_dead(self, other: Snapshot) -> bool:
        return processes.state_of(other.process, self._process) == processes.DEAD

    def _post(self, answers: str) -> None:
        is_answer = answers != self._answered and answers != HELLO
        self._greeted = self._watch.token
        self._board.post(self._rank, answers, self._watch.snapshot(is_answer))

    def _take_turn(self) -> bool:
        """Read the notice, and answer it. Return whether a round is open."""
        self._turns += 1
        if self._reads_clock():
            time.sleep(self._estimate.until_next_reading())
            notice, posts = self._board.posts(["clock"])
            self._estimate.read(posts["clock"])
        else:
            notice = self._board.notice()
        self._see(notice)
        is_open = self._is_open(notice)
        if is_open and notice.round != self._answered:
            self._post(notice.round)
            self._answered = notice.round
            if self._rank == 1:  # If rank 0 freezes, this rank says where it was last seen.
                self._meet_others()
        elif self._greeted != self._watch.token:
            self._post(self._answered or HELLO)
        knows_rank_0 = self._rank == 0 or 0 in self.others
        if not (knows_rank_0 and self.others) and self._turns % 64 < 8:
            self._meet_others()
        return is_open

    def _reads_clock(self) -> bool:
        """Whether to read rank 0's posted time in this turn."""
        if self._shares_rank_0s_clock or self._only_grows or self._check or not self._watch.token:
            return False
        return self._estimate.readings < 16 or not self._turns % 16

    def _meet_others(self) -> None:
        """Save the posts of rank 0 and the neighbours, in case they or the store stop answering."""
        near = {0, (self._rank - 1) % self._size, (self._rank + 1) % self._size} - {self._rank}
        for rank, post in self._board.posts(near)[1].items():
            snapshot = board.snapshot_in(post)
            if snapshot and self._is_of_this_init(snapshot):
                self.others[rank] = replace(snapshot, details="") if rank else snapshot
                self._beats |= self._needs_beats(snapshot)

    def _is_of_this_init(self, other: Snapshot) -> bool:
        if other.token:
            return other.token == self._watch.token
        return not other.ended and not self._is_dead(other)

    def _needs_beats(self, other: Snapshot) -> bool:
        """Whether this is rank 0 and must post its time, because ``other`` has another clock."""
        is_elsewhere = other.process.machine != self._process.machine or not other.process.machine
        return self._rank == 0 and is_elsewhere and not self._only_grows

    def _see(self, notice: Notice) -> Notice:
        """Take in a notice's findings and verdicts.

        Raise `StoreGoneError` if the store is closing.
        """
        earlier, self._notice = self._notice, notice
        if notice != earlier:
            self._noticed = time.monotonic()
            self._watch.results.shares = notice.shares
        if notice.findings != earlier.findings:
            for published in self._board.findings():
                self._learn(published, is_own=False)
        if self._check and (verdict := self._verdict_on(self._check)):
            self._check.verdict = verdict
        if notice.closing and notice.closing == self._watch.token and not self._is_host:
            self._meet_others()
            self._post(DONE)
            raise StoreGoneError("rank 0, which held the store, has ended")
        return notice

    def _learn(self, published: Published, is_own: bool) -> None:
        if (published.round, published.finding.key) not in self._known_findings:
            self._known_findings.add((published.round, published.finding.key))
            self._watch.learn(published.finding, is_own)

    def _is_open(self, notice: Notice) -> bool:
        """Whether a round is open. One that has lasted too long has lost its leader, and is not."""
        return notice.is_open and time.monotonic() - self._noticed < self.period + _GRACE + 2

    def _open(self, closing: str = "") -> Notice | None:
        """Open a round and return its notice, or None if another rank has opened one first."""
        notice = replace(self._notice, round=uuid.uuid4().hex[:16], is_open=True, closing=closing)
        if not self._board.replace_notice(notice):
            return None
        self._answered = notice.round
        return self._see(notice)

    def _lead(self, seconds: float, closing: str = "") -> bool:
        """Open a round, gather snapshots for up to ``seconds``, and publish the findings.

        Return False if another rank has opened a round first.
        """
        notice = self._open(closing)
        if notice is None:
            return False

        def accepts(post: bytes) -> Snapshot | None:
            # A host that leaves must know that the others have made their last calls to it.
            is_answer = not closing and board.answers(post, notice.round)
            return board.snapshot_in(post) if is_answer else None

        # Taken now, so that no snapshot is older than the round.
        own = self._watch.snapshot(is_answer=True)
        others = (rank for rank in range(self._size) if rank != self._rank)
        gathering, was_leaving = Gathering(others, self._watch.token, accepts), self._is_leaving
        while gathering.awaited and gathering.elapsed < seconds:
            if was_leaving:
                time.sleep(min(self.period / 8, max(0.002, gathering.elapsed)))
            else:
                self._pause(self.period / 6)
            if self._is_leaving != was_leaving or (self._check and not was_leaving):
                self._close(notice, None)
                return True
            latest, posts = self._board.posts(gathering.awaited)
            if self._see(latest) != notice:
                return True  # Another rank has taken over.
            gathering.take(posts)
            if gathering.elapsed > self.period or (was_leaving and self._size <= _FEW):
                gathering.give_up(only_on_the_dead=True)
        if seconds > self.period + 1:
            gathering.give_up(only_on_the_dead=False)
        self._close(notice, self._census(gathering, own))
        return True

    def _census(self, gathering: Gathering, own: Snapshot) -> Census:
        census = gathering.census(self._size, self._rank, own)
        # While it starts the store, rank 0 waits for all the others and has no watch yet. So do not
        # blame it if another rank is missing too.
        is_starting = self._is_on_rank_0 and not own.token
        if is_starting and len(census.silent) > 1 and not census.silent.get(0, Silence()).last:
            census.silent = {rank: one for rank, one in census.silent.items() if rank}
        self._watch.results.hosts |= census.hosts
        self._beats |= any(map(self._needs_beats, census.snapshots.values()))
        return census

    def _close(self, notice: Notice, census: Census | None, check: Check | None = None) -> None:
        """Judge the census if there is one, publish the results, and end the round."""
        found = self._watch.judge(census) if census else []
        closed = replace(notice, is_open=False, shares=self._watch.results.shares)
        published = [Published(notice.round, finding) for finding in found]
        if published:
            self._board.publish([*self._board.findings(), *published])
            closed = replace(closed, findings=notice.round)
        if check and census:
            name = f"{self._watch.token}/{check.track}"
            kept = [one for one in notice.verdicts.items() if one[0] != name][-_MOST_VERDICTS:]
            verdict = Verdict(check.number, self._watch.keys_to_raise(census, found))
            closed = replace(closed, verdicts={**dict(kept), name: verdict})
        is_closed = self._board.replace_notice(closed)
        for one in published:
            self._learn(one, is_own=True)
        if is_closed:
            self._see(closed)

    def _verdict_on(self, check: Check) -> Verdict | None:
        verdict = self._notice.verdicts.get(f"{self._watch.token}/{check.track}")
        return verdict if verdict and verdict.number >= check.number else None

    def _settle(self, check: Check) -> None:
        """Wait for the verdict on a ``check()``. The lowest rank gives it once all have come."""

        def accepts(post: bytes) -> Snapshot | None:
            snapshot = board.snapshot_in(post)
            is_ours = snapshot is not None and snapshot.token == self._watch.token
            has_come = snapshot and snapshot.checks.get(check.track, 0) >= check.number
            return snapshot if is_ours and has_come else None

        others = (rank for rank in check.members if rank != self._rank)
        gathering = Gathering(others, self._watch.token, accepts)
        try:
            self._post(self._answered or HELLO)
            while time.monotonic() < check.deadline and not self._is_leaving:
                is_open = self._take_turn()
                if check.verdict is None and self._rank == min(check.members):
                    gathering.take(self._board.posts(gathering.awaited)[1])
                    if (
                        not gathering.awaited
                        and not is_open
                        and self._board.notice() == self._notice
                    ):
                        self._give_verdict(check, gathering)
                if check.verdict:
                    if self._is_on_rank_0 and self._rank and 0 in check.members:
                        self._board.count_readers(1)
                    break
                shortest = len(check.members) / 2000
                time.sleep(min(self.period, max(shortest, gathering.elapsed / 2)))
        finally:
            self._check = None
            check.is_over.set()

    def _give_verdict(self, check: Check, gathering: Gathering) -> None:
        """Judge the snapshots of a ``check()``. The store's host then waits for them to be read."""
        if notice := self._open():
            census = self._census(gathering, self._watch.snapshot(is_answer=True))
            began = time.monotonic()
            census.is_checking = True
            readers = self._board.count_readers(0) + len(census.snapshots) - 1
            readers -= sum(bool(one.ended) for one in census.snapshots.values())
            self._close(notice, census, check)
            # The verdict may end this process, and the store with it.
            while self._is_host and self._board.count_readers(0) < readers:
                if (waited := time.monotonic() - began) > self.period + _GRACE:
                    break
                time.sleep(min(waited / 2, self.period / 8))

    def _say_goodbye(self) -> None:
        """Take part in a last round, so that the last calls are compared and our exit is seen."""
        is_patient = self._is_host and not self._watch.snapshot().error
        seconds = min(self.period + _GRACE, _LONGEST_GOODBYE if is_patient else _GRACE)
        deadline, self._beats = time.monotonic() + seconds, False
        if self._is_host:
            self._post(DONE)  # The others read this when they see that the store is closing.
        while (seconds := deadline - time.monotonic()) > 0:
            notice = self._see(self._board.notice())
            if self._is_host or not self._is_open(notice):
                closing = self._watch.token if self._is_host else ""
                if self._lead(seconds, closing=closing):
                    break
            elif notice.round != self._answered:
                break  # Its leader is waiting for this rank, and takes the last post.
            else:
                time.sleep(self.period / 16)
        if not self._is_host:
            self._post(DONE)
