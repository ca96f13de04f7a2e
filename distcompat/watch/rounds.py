"""The exchange of snapshots, in rounds that any rank can open.

Each rank reads the notice once a period, and answers an open round with its snapshot. The rank that
opened it gathers the answers, judges them, and publishes what it has found. No call waits in the
store, and no rank has a lasting role, so the exchange survives the loss of any rank but the host.
"""

import time
import uuid
from dataclasses import replace
from typing import Protocol

from distcompat.c10d.stores import Address, StoreGoneError
from distcompat.watch import board, processes
from distcompat.watch.board import DONE, HELLO, Board, Notice, Published
from distcompat.watch.census import Census
from distcompat.watch.findings import Finding
from distcompat.watch.snapshot import Process, Silence, Snapshot

_CALLS_A_SECOND = 190
_SHORTEST_PERIOD = 0.2
_GRACE = 3.0
"""Seconds by which an answer may be overdue."""
_LONGEST_GOODBYE = 15.0
_NOT_YET = "has not reached this init_process_group, or runs without the watch"
_MOVED_ON = "has left this group for another init_process_group"


def period_for(size: int) -> float:
    """Return the seconds between a rank's looks at the store.

    In a period, each rank makes at most two calls, and a judge a few for each 1,024 ranks.
    """
    return max(_SHORTEST_PERIOD, (2.02 * size + 20) / _CALLS_A_SECOND)


class Member(Protocol):
    """What the exchange needs of its rank."""

    token: str

    def snapshot(self) -> Snapshot: ...

    def wants_round(self, idle: float) -> bool:
        """``idle``: the seconds since it last saw one."""

    def judge(self, census: Census) -> list[Finding]: ...

    def learn(self, finding: Finding, is_own: bool) -> None: ...

    def pause(self, seconds: float) -> bool:
        """Return True, at once, if the rank is leaving."""


class Rounds:
    def __init__(self, member: Member, board: Board, address: Address, rank: int, size: int):
        self._member, self._board, self._rank, self._size = member, board, rank, size
        self._is_host = address.is_on_rank_0 and rank == 0
        self._is_speaker = address.is_on_rank_0 and rank == 1
        self.period = period_for(size)
        self.others: dict[int, Snapshot] = {}
        """The last that is known of rank 0, and of this rank's neighbours."""
        self.hosts: dict[int, str] = {}
        self._notice, self._noticed = Notice(), time.monotonic()
        self._answered = self._greeted = ""
        self._known_findings: set[tuple[str, str]] = set()

    def run(self) -> None:
        """Take part until this rank leaves. Raise `StoreGoneError` if the store goes first."""
        while not self._board.is_laid_out():
            if self._member.pause(self.period):
                return
        # What is there already belongs to an earlier init.
        self._known_findings = {(one.round, one.finding.key) for one in self._board.findings()}
        self._board.post(self._rank, HELLO, self._member.snapshot())
        pause = self.period * self._rank / self._size  # The ranks' calls spread over a period.
        while not self._member.pause(pause):
            began = time.monotonic()
            self._take_turn()
            pause = max(self.period / 2, self.period - (time.monotonic() - began))
        self._leave()

    def _take_turn(self) -> None:
        notice = self._see(self._board.notice())
        if self._greeted != self._member.token:
            self._greeted = self._member.token
            self._board.post(self._rank, self._answered or HELLO, self._member.snapshot())
        if len(self.others) < min(2, self._size - 1) or not self._knows_rank_0():
            self._meet_others()
        if self._is_open(notice):
            if notice.round != self._answered:
                self._answered = notice.round
                self._board.post(self._rank, notice.round, self._member.snapshot())
                if self._is_speaker:  # If rank 0 freezes, this rank says where it was last seen.
                    self._meet_others()
        elif self._member.wants_round(time.monotonic() - self._noticed):
            self._lead(self.period + _GRACE)

    def _knows_rank_0(self) -> bool:
        return self._rank == 0 or 0 in self.others

    def _meet_others(self) -> None:
        """Read the posts that may be needed once the store or their rank no longer answers."""
        near = {0, (self._rank - 1) % self._size, (self._rank + 1) % self._size} - {self._rank}
        for rank, post in self._board.posts(near)[1].items():
            snapshot = board.snapshot_in(post)
            is_in_init = snapshot is not None and not snapshot.token and not snapshot.ended
            if snapshot and (is_in_init or (snapshot.token or None) == self._member.token):
                self.others[rank] = replace(snapshot, details="") if rank else snapshot

    def _see(self, notice: Notice) -> Notice:
        earlier, self._notice = self._notice, notice
        if notice != earlier:
            self._noticed = time.monotonic()
        if notice.findings != earlier.findings:
            for published in self._board.findings():
                self._learn(published, is_own=False)
        if notice.closing and notice.closing == self._member.token and not self._is_host:
            self._meet_others()
            self._board.post(self._rank, DONE, self._member.snapshot())
            raise StoreGoneError("rank 0, which held the store, has ended")
        return notice

    def _learn(self, published: Published, is_own: bool) -> None:
        if (published.round, published.finding.key) not in self._known_findings:
            self._known_findings.add((published.round, published.finding.key))
            self._member.learn(published.finding, is_own)

    def _is_open(self, notice: Notice) -> bool:
        """A round whose leader has died or frozen is open no longer."""
        return notice.is_open and time.monotonic() - self._noticed < self.period + _GRACE + 2

    def _leave(self) -> None:
        """Have the last calls compared, and this rank's end noticed by any that waits for it."""
        own = self._member.snapshot()
        patience = _LONGEST_GOODBYE if self._is_host and not own.error else _GRACE
        deadline = time.monotonic() + min(self.period + _GRACE, patience)
        if self._is_host:
            self._board.post(self._rank, DONE, own)  # The others read it as they are dismissed.
        while (seconds := deadline - time.monotonic()) > 0:
            notice = self._see(self._board.notice())
            if self._is_host or not self._is_open(notice):
                if self._lead(seconds, is_leaving=True):
                    break
            elif notice.round != self._answered:
                break  # Its leader is waiting for this rank, and takes the last post.
            else:
                time.sleep(self._pace)
        self._board.post(self._rank, DONE, own)

    @property
    def _pace(self) -> float:
        return self.period / 8

    def _lead(self, seconds: float, is_leaving: bool = False) -> bool:
        """Hold a round. Return False if another rank has opened one first."""
        closing = self._member.token if is_leaving and self._is_host else ""
        notice = Notice(uuid.uuid4().hex[:16], True, closing, self._notice.findings)
        if not self._board.replace_notice(notice):
            return False
        self._answered = self._see(notice).round
        census = self._gather(notice, seconds, is_leaving)
        found = self._member.judge(census) if census else []
        if self._notice != notice:
            return True  # Another rank has taken over.
        published = [Published(notice.round, finding) for finding in found]
        if published:
            self._board.publish([*self._board.findings(), *published])
        closed = replace(notice, is_open=False, findings=notice.round if found else notice.findings)
        if self._board.replace_notice(closed):
            for one in published:
                self._learn(one, is_own=True)
            self._see(closed)
        return True

    def _gather(self, notice: Notice, seconds: float, is_leaving: bool) -> Census | None:
        """Return None if the round is cut short."""
        own_process, began = processes.own_process(), time.monotonic()
        awaited = dict.fromkeys((rank for rank in range(self._size) if rank != self._rank), b"")
        snapshots, delays, silent = {}, {}, {}
        while awaited:
            latest, posts = self._board.posts(awaited)
            if self._see(latest) != notice:
                return None
            elapsed = time.monotonic() - began
            for rank, post in posts.items():
                awaited[rank] = post
                if snapshot := self._answer_in(post, notice):
                    snapshots[rank], delays[rank] = snapshot, elapsed
                    del awaited[rank]
            # A rank that is overdue, or one of a few on a small job, may be seen to be dead.
            if elapsed >= self.period or self._size <= 64:
                for rank, post in list(awaited.items()):
                    silence = self._silence(post, own_process)
                    is_overdue = elapsed >= seconds and seconds > self.period
                    if is_overdue or silence.state == processes.DEAD:
                        silent[rank] = silence
                        del awaited[rank]
            if elapsed >= seconds or not awaited:
                break
            if is_leaving:
                time.sleep(min(self._pace, max(0.002, elapsed)))
            elif self._member.pause(self._pace):
                return None
        snapshots[self._rank], delays[self._rank] = self._member.snapshot(), 0.0
        for rank in [r for r, one in snapshots.items() if one.token != self._member.token]:
            silent[rank] = Silence(None, _MOVED_ON if self._member.token else _NOT_YET)
            del snapshots[rank]
        census = Census(self._size, snapshots, silent, delays)
        self.hosts |= census.hosts
        return census

    def _answer_in(self, post: bytes, notice: Notice) -> Snapshot | None:
        """A rank's last post answers every later round of its init. The host takes no other."""
        if not board.answers(post, DONE, *([] if notice.closing else [notice.round])):
            return None
        snapshot = board.snapshot_in(post)
        if snapshot and board.answers(post, DONE):
            return snapshot if snapshot.token and snapshot.token == self._member.token else None
        return snapshot

    def _silence(self, post: bytes, own_process: Process) -> Silence:
        last = board.snapshot_in(post)
        if last is None or last.ended or last.token not in ("", self._member.token):
            return Silence(None, _NOT_YET)
        state = processes.state_of(last.process, own_process)
        # Before init has ended, the post may be that of a process from before a restart.
        is_stale = state == processes.DEAD and not self._member.token
        return Silence(None, _NOT_YET) if is_stale else Silence(last, state)
