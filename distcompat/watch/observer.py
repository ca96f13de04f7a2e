"""Keeps this rank's history up to date, and finds out what the rank is doing now."""

import re
import sys
import threading
import time
import traceback
from dataclasses import replace

from distcompat.c10d import process_groups, user_code
from distcompat.environment.secrets import clean
from distcompat.watch import processes, sites, stacks, wire
from distcompat.watch.history import History, Record
from distcompat.watch.recorder import Recorder
from distcompat.watch.replicas import Replicas
from distcompat.watch.snapshot import Place, Snapshot, Step
from distcompat.watch.stacks import Standing, Threads

_LONGEST_TICK = 1.0
"""The most seconds that one look adds to a wait.

A longer gap means that the job was suspended or that our thread did not run, and is not waiting.
"""
_UNDER_WAY = 1.0
"""Seconds after which a call that has not returned counts as made."""
_LONGEST_ERROR = 300
_SYMPTOM = re.compile(r"(?i)connection (closed|reset)|read error|broken pipe|timed? ?out")


class Observer:
    """Observes one rank. Several threads use it, but none of the job's collectives does."""

    def __init__(self, recorder: Recorder, rank: int, thread: int | None = None) -> None:
        """``thread`` is the rank's own thread, if the process has several ranks."""
        self._thread = thread
        self._main = thread or threading.main_thread().ident or 0
        self._recorder = recorder
        self._history = History(rank)
        self._lock = threading.RLock()
        self._early: list[Record] = []
        self._progress, self._looked = (0, 0), time.monotonic()
        self._standing = Standing()
        self.process = processes.own_process()
        self.waited = 0.0
        self.is_quiet = self.has_failed = False
        self.ended = ""
        self._error = ""
        self.replicas = Replicas(recorder)
        self.has_other_groups = False
        """Whether the rank has built a process group by hand, whose calls are not recorded."""
        self.omits_tracks = False
        """Whether the rank takes part in calls that other ranks record and it does not."""
        self.replays = False
        """Whether this process has captured a graph."""

    @property
    def progress(self) -> object:
        """A value that changes whenever this rank makes a call or measures its parameters."""
        return self._progress, self.replicas.serial

    @property
    def may_be_waiting(self) -> bool:
        """Whether the rank's thread has stopped at a place where it could be waiting for a call."""
        place = self._standing.place
        if place in (Place.CALL, Place.WAIT, Place.BACKWARD):
            return True
        with self._lock:
            logs = self._history.logs.values()
            return place is not Place.NOWHERE and any(log.is_queued for log in logs)

    def departure(self) -> str:
        """Return how the rank has left without telling the watch, or "" if it has not."""
        if self._thread:
            return "has ended" if Threads(self._main).has_left_the_script() else ""
        is_gone = process_groups.default_group() is None
        return "has destroyed or aborted the group" if is_gone else ""

    def look(self) -> None:
        """Take in the new calls.

        If there are none, update where and how long the rank has waited.
        """
        with self._lock:
            now, earlier, progress = time.monotonic(), self._standing, self._progress
            elapsed, self._looked = min(now - self._looked, _LONGEST_TICK), now
            self._take_records()
            self.is_quiet = self._progress == progress
            if not self.is_quiet:
                return
            has_run, threads = stacks.has_main_thread_run(), Threads(self._main)
            found = threads.standing(self._history.thread, self._recorder.threads_in_calls)
            if found.place is Place.WAIT and not self._history.has_async_calls():
                found = found._replace(place=Place.OTHER)  # It waits for something else.
            is_main = found.thread == threading.main_thread().ident
            has_moved = found != earlier or (found.spot is not None and is_main and has_run)
            self._standing = found
            self.waited = 0.0 if has_moved or not found.place.value else self.waited + elapsed
            if not self.ended:
                self._note_error(threads.error(found.thread))
                # The interpreter may be waiting for the script's threads, so no exit handler runs.
                if not threading.main_thread().is_alive() and hasattr(sys, "last_value"):
                    self.end("has raised", sys.last_value)

    def _take_records(self) -> None:
        """Move the recorder's calls into the history, including any that is slow to return."""
        recorder, now = self._recorder, time.monotonic()
        made = [recorder.made.popleft() for _ in range(len(recorder.made))]
        if self._early:
            made = [one for one in made if not any(one is early for early in self._early)]
        if len(made) == recorder.made.maxlen:
            raise OverflowError("its thread has fallen too far behind the job's calls")
        for record in list(recorder.inside.values()):
            if now - record[2] > _UNDER_WAY and not any(record is one for one in self._early):
                self._early = [*self._early[-63:], record]
                made.append(record)
        self._history.add(made)
        progress = self._history.serial, self._history.backend_calls()
        if progress != self._progress:
            self._progress, self._standing, self.waited = progress, Standing(), 0.0
            if not self.ended:
                self._note_error(None)

    def end(self, how: str, error: BaseException | None) -> None:
        """Note that the rank has ended, and with which error. Only the first call has an effect."""
        with self._lock:
            if not self.ended:
                self._take_records()
                self._note_error(error)
                self.ended = how

    def _note_error(self, error: BaseException | None) -> None:
        """Describe the rank's exception, and note whether it is a timeout or a lost connection."""
        # torch.multiprocessing.spawn ends a failed rank with SystemExit.
        if isinstance(error, SystemExit):
            error = error.__context__ or (error if error.code else None)
        self._error, self.has_failed = "", False
        if error is not None:
            lines = list(traceback.walk_tb(error.__traceback__))
            frames = [frame for frame, _ in lines]
            text = "".join(traceback.format_exception_only(error)[-1:]).strip()
            text = clean(text[: 8 * _LONGEST_ERROR].partition("\n")[0])[:_LONGEST_ERROR]
            own = [one for one in lines if sites.owner_of(one[0]) == sites.USER]
            self._error = f"{text} (at {sites.line_of(*own[-1])})" if own else text
            is_torchs = bool(frames) and sites.package_of(frames[-1]) in ("torch", "distcompat")
            is_in_c10d = is_torchs and any(map(user_code.is_in_c10d, frames))
            is_in_a_call = is_in_c10d or "gloo" in text.lower()
            self.has_failed = is_in_a_call and _SYMPTOM.search(text) is not None

    def calls_made(self, name: str) -> int:
        with self._lock:
            log = self._history.logs.get(name)
            return log.track(self.replays).calls_made if log else 0

    def note_answer(self) -> None:
        """Call this once a snapshot has gone into a round."""
        with self._lock:
            self._history.note_answer()
            self.replicas.note_answer()

    def snapshot(self) -> Snapshot:
        """Return this rank's state, for the other ranks."""
        with self._lock:
            self._take_records()
            threads, history = Threads(self._main), self._history
            thread = self._standing.thread
            if not thread:
                thread = threads.standing(history.thread, self._recorder.threads_in_calls).thread
            tracks, details = history.tell(self.replays)
            digests, measures = self.replicas.tell()
            details = replace(details, stack=threads.stack(thread), measures=measures)
            # What the backend has counted beyond the calls that we have seen came from C++.
            unseen = (one.ddp or one.at + one.since > 2 * one.count for one in tracks.values())
            snapshot = Snapshot(
                self.process,
                tracks=tracks,
                latest=details.steps[-1] if details.steps else Step(),
                ended=self.ended,
                error=self._error,
                has_failed=self.has_failed,
                has_more_tracks=history.has_forgotten or self.omits_tracks,
                steps=self.replicas.steps,
                step_site=self.replicas.site,
                families=sorted(history.families),
                has_unseen_calls=self.has_other_groups
                or self._recorder.models.exist
                or any(unseen)
                or "torch_xla" in sys.modules,  # Under SPMD, its compiler adds the collectives.
                replicas=digests,
                checked_replicas=self.replicas.checked,
                details=wire.pack(details),
            )
            if self.ended:
                return snapshot
            return replace(
                snapshot,
                site=threads.site(thread),
                place=self._standing.place,
                waited=round(self.waited, 2),
                has_other_threads=threads.could_others_call(thread, history.callers),
            )
