"""Runs the watch of one rank, from ``init_process_group`` until the rank leaves.

One thread observes the rank and prints. Another talks to the store, because a store may freeze.
"""

import contextlib
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distcompat.c10d import daemon_threads, stores
from distcompat.c10d.stores import Address, StoreGoneError
from distcompat.environment.settings import Settings
from distcompat.errors import MismatchError, summarize
from distcompat.watch import alone, last_words, processes, stacks
from distcompat.watch.board import Board
from distcompat.watch.census import SOON, Census
from distcompat.watch.drift import different_replicas
from distcompat.watch.findings import Finding, FindingId, Results
from distcompat.watch.history import Log
from distcompat.watch.judge import judge
from distcompat.watch.observer import Observer
from distcompat.watch.pace import pace
from distcompat.watch.recorder import Recorder
from distcompat.watch.rounds import Check, Rounds
from distcompat.watch.schedule import Schedule, tick_for
from distcompat.watch.snapshot import Snapshot
from distcompat.watch.tracks import GroupTracks

logger = logging.getLogger("distcompat")

_TICK = 0.1
_FOR_A_NAME = 1.0
_FROZEN_AFTER = 3.0
_MOST_FINDINGS = 100
_AWAY = (FindingId.LATE_RANK, FindingId.SILENT_RANK)
_EXPLAIN_A_FAILURE = (*_AWAY, FindingId.CALLS_DIFFER, FindingId.ENDED_RANK, FindingId.DEADLOCK)
_MISMATCHES = (FindingId.CALLS_DIFFER, FindingId.REPLICAS_DIFFER)


class Watch:
    """The watch of one rank, for one ``init_process_group``."""

    def __init__(
        self,
        recorder: Recorder,
        rank: int,
        size: int,
        settings: Settings,
        results: Results,
        thread: int | None = None,
    ) -> None:
        """``thread`` is the rank's own thread, if the process has several ranks."""
        self.rank, self.size, self.token, self.results = rank, size, "", results
        self.known_hangs: tuple[str, ...] = ()
        self.tracks = GroupTracks(recorder, rank)
        self.observer = Observer(recorder, rank, thread)
        self._schedule = Schedule(self.observer, settings.stall)
        self.recorder, self._settings = recorder, settings
        self._board: Board | None = None
        self._rounds: Rounds | None = None
        self._is_store_on_rank_0 = False
        self._connecting_since = 0.0
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()
        self._reported: dict[str, Finding] = {}
        self._found_alone: set[str] = set()
        self._raised: set[str] = set()
        self._awaited: list[Finding] = []
        self._checks: dict[str, int] = {}
        self._lock, self._leave_lock = threading.RLock(), threading.RLock()
        self._fatal_at = 0.0
        results.limit, results.hosts = "", {rank: self.observer.process.host}

    @property
    def is_on(self) -> bool:
        return not self._stopped.is_set()

    @property
    def has_store(self) -> bool:
        return self._rounds is not None

    def start(self, store: Any, address: Address | None = None) -> None:
        """Start recording, and start both threads.

        ``address`` says how to reach the store, if it is not one of the usual kinds.
        """
        self.recorder.start(self.tracks)
        self._spawn("watch", lambda: last_words.run_under_name(self._keep_looking))
        if self.size == 1:
            return
        try:
            address = address or stores.address_of(store, self.size)
        except StoreGoneError as error:
            self._lose_store(str(error))
            return
        self._is_store_on_rank_0 = address.is_on_rank_0
        self._schedule.only_grows = address.only_grows
        self._rounds = rounds = Rounds(self, address)
        is_named, held = threading.Event(), [store]
        self._connecting_since = time.monotonic()
        self._spawn("exchange", lambda: self._exchange(rounds, held, address, is_named))
        # The thread makes its first call on the job's own connection, which init is about to block.
        is_named.wait(_FOR_A_NAME)

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self.give_up(error)

        self._threads.append(daemon_threads.start(f"{stacks.THREAD_PREFIX}-{name}", guarded))

    def give_up(self, error: Exception) -> None:
        """Stop the watch after an error of its own, and warn once. The job goes on."""
        if self.is_on:
            self._stop()
            self.results.limit = f"it has stopped on rank {self.rank} ({summarize(error)})"
            logger.warning("distcompat: the watch has failed, and %s.", self.results.limit)

    def _stop(self) -> None:
        self._stopped.set()
        if self._rounds:
            self._rounds.leave()
        if self.recorder.tracks is self.tracks:
            self.recorder.start(None)

    def _exchange(
        self, rounds: Rounds, held: list[Any], address: Address, is_named: threading.Event
    ) -> None:
        """Connect to the store and take part in rounds. This is the body of the second thread.

        ``held`` contains the job's store. It is removed after one call, so that this thread does
        not keep the store's server alive.
        """
        try:
            # Several jobs may share a store under prefixes, which a new connection does not have.
            drawn, key = uuid.uuid4().bytes.hex()[:16], f"distcompat/watch/{self.size}"
            name = bytes(held.pop().compare_set(key, "", stores.padded(drawn.encode())))[:16].hex()
            is_named.set()
            with contextlib.closing(address.connect()) as connection:
                self._board, self._connecting_since = Board(connection, name), 0.0
                if name == drawn.encode().hex():
                    self._board.lay_out(self.size)
                rounds.run(self._board)
        except StoreGoneError as error:
            self._lose_store(str(error))
        except (RuntimeError, OSError) as error:
            self._lose_store(f"the store cannot be reached ({summarize(error)})")
        finally:
            is_named.set()
            self._connecting_since = 0.0

    def _lose_store(self, reason: str) -> None:
        """Record why the store cannot be used, unless the rank has already ended normally."""
        if not self.observer.ended or self.observer.has_failed:
            self.results.limit = reason
            logging_rank = 1 if self._is_store_on_rank_0 else 0
            if self.rank == logging_rank:
                logger.info("distcompat: %s", alone.limit(reason))

    # Called by `Rounds`.

    def snapshot(self, is_answer: bool = False) -> Snapshot:
        """Return this rank's snapshot. ``is_answer`` says that it goes into a round."""
        if not self.is_on:  # What it has recorded is no longer whole.
            return Snapshot(self.observer.process, self.token, has_more_tracks=True)
        own, rounds = self.observer.snapshot(), self._rounds
        if is_answer:
            self.observer.note_answer()
            self._schedule.note_answer()
        own = replace(own, token=self.token, created=self.tracks.created, checks=self._checks)
        if rounds is None:
            return own
        near = dict(rounds.others) if own.waited or own.has_failed else {}
        states = {rank: processes.state_of(one.process, own.process) for rank, one in near.items()}
        return replace(own, neighbours=states, clock=rounds.clock())

    def wants_round(self) -> bool:
        return self._schedule.wants_round()

    def judge(self, census: Census) -> list[Finding]:
        """Return the findings of a census that have not been reported yet."""
        if not self.is_on or self._fatal_at or len(self._reported) >= _MOST_FINDINGS:
            return []
        census.stall, census.known_hangs = self._settings.stall, self.known_hangs
        census.parameter_name = self.observer.replicas.name
        shares, slow = pace(census)
        self.results.shares = shares or self.results.shares
        new_slow = [slow] if slow is not None and slow.key not in self._reported else []
        return judge(census, self._reported) + new_slow

    def keys_to_raise(self, census: Census, found: list[Finding]) -> list[str]:
        """Return the keys of the findings that ``check()`` must raise.

        Calls that differed are raised once. Replicas are raised for as long as they differ.
        """
        findings = self._unraised(found)
        if any(snapshot.checked_replicas for snapshot in census.snapshots.values()):
            findings = [one for one in findings if not _is_of_replicas(one)]
            if different_replicas(replace(census, parameter_name=lambda *_: ""), only_checked=True):
                findings += filter(_is_of_replicas, [*self._reported.values(), *found])
        return [finding.key for finding in findings]

    def _unraised(self, found: list[Finding]) -> list[Finding]:
        known = [*self._reported.values(), *found]
        return [
            f for f in known if f.id in _MISMATCHES and f.is_proved and f.key not in self._raised
        ]

    def learn(self, finding: Finding, is_own: bool) -> None:
        """Keep a finding, print it if this rank found it, and schedule an abort if that is on."""
        with self._lock:
            if finding.key not in self._reported and len(self._reported) < _MOST_FINDINGS:
                self._reported = {**self._reported, finding.key: finding}
                others = [one for one in self.results.findings if one != finding]
                self.results.findings = [*others, finding][-_MOST_FINDINGS:]
                if is_own:
                    logger.warning("distcompat: %s", finding)
                self.results.on_finding()
                if finding.ranks[:1] == [self.rank] and finding.id in _AWAY:
                    self._awaited.append(finding)
            if finding.is_proved and self._settings.watch == "abort" and not self._fatal_at:
                if is_own:
                    logger.error("distcompat: ending the job, as DISTCOMPAT_WATCH=abort asks.")
                # The others must have read of it before the store goes, and rank 0 must have
                # written its report before the launcher ends it.
                self._fatal_at = time.monotonic() + (self._rounds.period if self._rounds else 0) + 1

    # The thread that observes the rank.

    def _keep_looking(self) -> None:
        """Look at the rank at every tick, until the watch stops."""
        began, judged = time.monotonic(), 0.0
        while not self._stopped.wait(tick_for(time.monotonic() - began)):
            if self.recorder.failure:
                raise self.recorder.failure
            if self.token and not self.observer.ended and (how := self.observer.departure()):
                self.observer.end(how, None)
                return self.leave()
            self.observer.look()
            self._announce_arrival()
            if self._fatal_at and time.monotonic() > self._fatal_at:
                _abort()
            is_held = self.observer.waited >= min(SOON, self._settings.stall)
            if (is_held or self.observer.has_failed) and time.monotonic() > judged + 1:
                now = time.monotonic()
                judged = now if self._judge_alone() else 0.0
        return None

    def _announce_arrival(self) -> None:
        """Say that this rank is back, if it was reported as late or silent."""
        with self._lock:
            for finding in list(self._awaited):
                counts = finding.awaited.items()
                if not counts or any(self.observer.calls_made(name) > n for name, n in counts):
                    self._awaited.remove(finding)
                    what = "has arrived" if counts else "answers again"
                    logger.warning("distcompat: rank %d %s.", self.rank, what)

    @property
    def _frozen_for(self) -> float:
        """Seconds for which the current call or connection to the store has been waiting."""
        since = self._board.calling_since if self._board else self._connecting_since
        return time.monotonic() - since if since else 0.0

    def _judge_alone(self) -> bool:
        """Report what this rank can find without the store.

        Return False, and do nothing, if the store still works or the job is about to be aborted.
        """
        reason, rounds = self.results.limit, self._rounds
        if not reason and self._frozen_for > _FROZEN_AFTER:
            reason = "the store does not answer"
        if not reason or self._fatal_at:
            return False
        in_rounds = (one for key, one in self._reported.items() if key not in self._found_alone)
        if self.observer.has_failed and any(one.id in _EXPLAIN_A_FAILURE for one in in_rounds):
            return True
        host = rounds.others.get(0) if rounds and self._is_store_on_rank_0 else None
        census = alone.census_of(self.rank, self.size, self.snapshot(), host)
        census.stall = self._settings.stall
        for finding, is_own in alone.findings(census, self.rank, reason, self._reported):
            self.learn(finding, is_own)
            self._found_alone.add(finding.key)
        return True

    # Called on the job's own threads.

    def check(self, log: Log, patience: float) -> bool:
        """Compare what the group's ranks have done so far. Raise `MismatchError` if it differs.

        Return False if not all of them have called this within ``patience`` seconds.
        """
        number = self._checks.get(log.name, 0) + 1
        check = Check(log.name, log.members, number, time.monotonic() + patience)
        can_ask = self._rounds is not None and len(log.members) > 1 and self._threads[-1].is_alive()
        if self._rounds and can_ask:
            try:
                self.observer.replicas.measure_now(f"{log.name}/{number}")
            except Exception as error:
                self.give_up(error)
                return True
            self._checks = {**self._checks, log.name: number}
            self._rounds.ask(check)
            while not check.is_over.wait(_TICK) and self._is_worth_waiting():
                pass
        findings = self._unraised([])
        if check.verdict:
            findings = [self._reported[key] for key in check.verdict.keys if key in self._reported]
        if findings:
            self._raised.update(finding.key for finding in findings)
            raise MismatchError(str(findings[0]), findings[0].ranks)
        return bool(check.verdict or self.results.limit or not can_ask)

    def _is_worth_waiting(self) -> bool:
        return self._threads[-1].is_alive() and self._frozen_for < _FROZEN_AFTER

    def leave(self, says_goodbye: bool = True) -> None:
        """Tell the others, have the last calls compared, and end both threads."""
        with self._leave_lock:
            try:
                self.observer.end("has left the job", None)
                if self._rounds:
                    self._rounds.leave(says_goodbye)
                    while self._is_worth_waiting() and self._threads[-1] is not _this_thread():
                        self._threads[-1].join(_TICK)
                if self.is_on:
                    self._announce_arrival()
                if self.is_on and self.observer.has_failed:
                    self._judge_alone()
                if self._fatal_at:
                    _abort()
            finally:
                self._stop()
                self._rounds = self._board = None
        for thread in self._threads[:1]:
            if thread is not _this_thread():
                thread.join(_FROZEN_AFTER)


_this_thread = threading.current_thread


def _is_of_replicas(finding: Finding) -> bool:
    return finding.id is FindingId.REPLICAS_DIFFER and finding.is_proved


def _abort() -> None:
    """Flush the output streams if possible, and end the process at once."""
    for stream in (sys.stdout, sys.stderr):
        # The job's own thread may be stuck while it holds the stream's lock.
        with contextlib.suppress(RuntimeError, AttributeError):
            flushing = threading.Thread(target=stream.flush, daemon=True)
            flushing.start()
            flushing.join(1)
    os._exit(1)
