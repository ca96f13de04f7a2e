"""The watch of one rank, from ``init_process_group`` until the rank leaves.

One thread looks at the rank, and another talks to the store, which may freeze.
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

from distcompat.c10d import process_groups, stores
from distcompat.c10d.stores import Address, StoreGoneError
from distcompat.environment.settings import Settings
from distcompat.errors import summarize
from distcompat.watch import alone, judge, last_words, processes, stacks
from distcompat.watch.board import Board
from distcompat.watch.census import SOON, Census
from distcompat.watch.findings import Finding, FindingId, Results
from distcompat.watch.observer import Observer
from distcompat.watch.recorder import Recorder
from distcompat.watch.rounds import Rounds, period_for
from distcompat.watch.snapshot import Snapshot
from distcompat.watch.tracks import GroupTracks

logger = logging.getLogger("distcompat")

_TICK = 0.1
_FOR_A_NAME = 1.0
_FROZEN_AFTER = 5.0
_ROUTINE, _WHILE_WAITING = 5.0, 10.0
"""The most seconds between rounds, while calls are being made and while a rank waits."""
_MOST_FINDINGS = 100


class Watch:
    def __init__(
        self, recorder: Recorder, rank: int, size: int, settings: Settings, results: Results
    ) -> None:
        self.rank, self.size, self.token = rank, size, ""
        self.known_hangs: tuple[str, ...] = ()
        self.tracks = GroupTracks(recorder, rank)
        self.observer = Observer(recorder, rank)
        self._recorder, self._settings, self._results = recorder, settings, results
        self._pid, self._began = os.getpid(), time.monotonic()
        self._address: Address | None = None
        self._board: Board | None = None
        self._rounds: Rounds | None = None
        self._threads: list[threading.Thread] = []
        self._leaving, self._stopped = threading.Event(), threading.Event()
        self._reported: set[str] = set()
        self._awaited: list[Finding] = []
        self._told: tuple[object, float, bool] = (None, 0.0, False)
        """This rank's progress, wait and failure as of its last snapshot."""
        self._lock, self._leave_lock = threading.RLock(), threading.RLock()
        self._fatal_at = 0.0
        results.limit, results.hosts = "", {rank: self.observer.process.host}

    def start(self, store: Any) -> None:
        self._recorder.start(self.tracks)
        self._spawn("watch", lambda: last_words.run_under_name(self._keep_looking))
        if self.size == 1:
            return
        try:
            self._address = address = stores.address_of(store, self.size)
        except StoreGoneError as error:
            self._lose_store(str(error))
            return
        is_named, held = threading.Event(), [store]
        self._spawn("exchange", lambda: self._exchange(held, address, is_named))
        # The job's own connection serves that one call, and init is about to hold it.
        is_named.wait(_FOR_A_NAME)

    @property
    def has_store(self) -> bool:
        return self._address is not None

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self.give_up(error)

        thread = threading.Thread(
            target=guarded, name=f"{stacks.THREAD_PREFIX}-{name}", daemon=True
        )
        thread.start()
        self._threads.append(thread)

    def give_up(self, error: Exception) -> None:
        """Say so once, and stop. The job goes on."""
        if not self._stopped.is_set():
            self._stop()
            self._results.limit = f"it has stopped on this rank ({summarize(error)})"
            logger.warning(
                "distcompat: the watch has stopped on rank %d (%s).", self.rank, summarize(error)
            )

    def _stop(self) -> None:
        self._stopped.set()
        self._leaving.set()
        if self._recorder.tracks is self.tracks:
            self._recorder.start(None)

    def _exchange(self, held: list[Any], address: Address, is_named: threading.Event) -> None:
        """``held``: the job's store, which is let go of at once, as its server may end with it."""
        try:
            # Several jobs may share a store under prefixes, which a new connection does not have.
            drawn, key = uuid.uuid4().hex[:16], f"distcompat/watch/{self.size}"
            name = bytes(held.pop().compare_set(key, "", drawn)).hex()[:32]
            is_named.set()
            with contextlib.closing(address.connect()) as connection:
                self._board = board = Board(connection, name)
                if name == drawn.encode().hex():
                    board.lay_out(self.size)
                self._rounds = Rounds(self, board, address, self.rank, self.size)
                self._results.hosts = self._rounds.hosts = self._results.hosts
                self._rounds.run()
        except StoreGoneError as error:
            self._lose_store(str(error))
        except (RuntimeError, OSError) as error:
            self._lose_store(f"the store cannot be reached ({summarize(error)})")
        finally:
            is_named.set()
            self._board = None

    def _lose_store(self, reason: str) -> None:
        self._results.limit = reason
        if self.rank == (1 if self._address and self._address.is_on_rank_0 else 0):
            logger.info("distcompat: %s", alone.limit(reason))

    # What the exchange asks of its rank.

    def pause(self, seconds: float) -> bool:
        return self._leaving.wait(seconds)

    def snapshot(self) -> Snapshot:
        own = self.observer.snapshot()
        self._told = self.observer.progress, own.waited, own.has_failed
        neighbours = {}
        if self._rounds and (own.waited or own.has_failed):
            for rank, other in list(self._rounds.others.items()):
                neighbours[rank] = processes.state_of(other.process, own.process)
        return replace(own, token=self.token, created=self.tracks.created, neighbours=neighbours)

    def wants_round(self, idle: float) -> bool:
        observer, (progress, waited, has_failed) = self.observer, self._told
        is_new = observer.progress != progress
        if observer.has_failed and (is_new or not has_failed):
            return True
        only_grows = bool(self._address and self._address.only_grows)
        if observer.may_be_waiting:
            told, marks = 0.0 if is_new else waited, (SOON, self._settings.stall)
            if any(told < mark <= observer.waited for mark in marks):
                return True
            gap = max(_WHILE_WAITING, observer.waited if only_grows else 0)
            if observer.waited > min(marks) and idle > gap:
                return True
        # Most faults are there from the first step, so the first calls are compared soonest.
        age = time.monotonic() - self._began
        return is_new and idle >= (age / 2 if only_grows else min(age / 100, _ROUTINE))

    def judge(self, census: Census) -> list[Finding]:
        census.stall, census.known_hangs = self._settings.stall, self.known_hangs
        if self._stopped.is_set() or len(self._reported) >= _MOST_FINDINGS:
            return []
        return judge.judge(census, self._reported)

    def learn(self, finding: Finding, is_own: bool) -> None:
        with self._lock:
            is_new = finding.key not in self._reported
            if is_new and len(self._reported) < _MOST_FINDINGS:
                self._reported.add(finding.key)
                self._results.findings = [*self._results.findings, finding][-_MOST_FINDINGS:]
                if is_own:
                    logger.warning("distcompat: %s", finding)
                self._results.on_finding()
                if finding.ranks[:1] == [self.rank] and finding.id in _AWAY:
                    self._awaited.append(finding)
            if finding.is_proved and self._settings.watch == "abort" and not self._fatal_at:
                if is_own:
                    logger.error("distcompat: ending the job, as DISTCOMPAT_WATCH=abort asks.")
                # The others must have read of it before the store, or this rank's log, goes.
                is_host = self.rank == 0 and self._address and self._address.is_on_rank_0
                delay = period_for(self.size) + 1 if is_host else _TICK
                self._fatal_at = time.monotonic() + delay

    # The thread that looks.

    def _keep_looking(self) -> None:
        judged = 0.0
        while not self._stopped.wait(_TICK):
            if self._recorder.failure:
                raise self._recorder.failure
            if self.token and not self.observer.ended and process_groups.default_group() is None:
                self.observer.end("has destroyed or aborted the group", None)  # Past our wrapper.
                self.leave()
            self.observer.look()
            self._announce_arrival()
            if self._fatal_at and time.monotonic() > self._fatal_at:
                _abort()
            is_held = self.observer.waited >= min(SOON, self._settings.stall)
            if (is_held or self.observer.has_failed) and time.monotonic() > judged + 1:
                judged = time.monotonic()
                self._judge_alone()

    def _announce_arrival(self) -> None:
        with self._lock:
            for finding in list(self._awaited):
                own = self.observer.snapshot() if finding.awaited else None
                counts = finding.awaited.items()
                if own is None or any(own.calls_made(name) > n for name, n in counts):
                    self._awaited.remove(finding)
                    what = "has arrived" if own else "answers again"
                    logger.warning("distcompat: rank %d %s.", self.rank, what)

    @property
    def _frozen_for(self) -> float:
        since = self._board.calling_since if self._board else 0.0
        return time.monotonic() - since if since else 0.0

    def _judge_alone(self) -> None:
        reason = self._results.limit
        if not reason and self._frozen_for > min(_FROZEN_AFTER, self._settings.stall):
            reason = "the store does not answer"
        if reason and self.size > 1:
            is_on_rank_0 = bool(self._address and self._address.is_on_rank_0)
            host = self._rounds.others.get(0) if self._rounds and is_on_rank_0 else None
            census = alone.census_of(self.rank, self.size, self.snapshot(), host)
            census.stall = self._settings.stall
            for finding, is_own in alone.findings(census, self.rank, reason, self._reported):
                self.learn(finding, is_own)

    # The rank's own threads.

    def leave(self) -> None:
        """Tell the others, have the last calls compared, and end both threads."""
        with self._leave_lock:
            if self._pid == os.getpid() and not self._stopped.is_set():
                self._leave()
        for thread in self._threads[:1]:
            if thread is not threading.current_thread():
                thread.join(_FROZEN_AFTER)
        self._rounds = self._address = None

    def _leave(self) -> None:
        try:
            self.observer.end("has left the job", None)
            self._leaving.set()
            for thread in self._threads[1:]:
                while thread.is_alive() and self._is_worth_waiting():
                    thread.join(_TICK)
            self._announce_arrival()
            if self.observer.has_failed:
                self._judge_alone()
            if self._fatal_at:
                _abort()
        finally:
            self._stop()

    def _is_worth_waiting(self) -> bool:
        if self._board is None:  # It is still connecting, or has just ended.
            return time.monotonic() < self._began + _FROZEN_AFTER or self._rounds is not None
        return self._frozen_for < _FROZEN_AFTER / 2


_AWAY = (FindingId.LATE_RANK, FindingId.SILENT_RANK)


def _abort() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The job's own thread may be stuck while it holds the stream's lock.
        flushing = threading.Thread(target=stream.flush, daemon=True)
        with contextlib.suppress(RuntimeError):
            flushing.start()
            flushing.join(1)
    os._exit(1)
