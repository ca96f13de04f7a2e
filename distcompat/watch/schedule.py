"""Decides when a rank should open a round."""

import time

from distcompat.watch.census import SOON
from distcompat.watch.observer import Observer

_ROUTINE, _LONGEST_GAP, _WHILE_WAITING = 5.0, 15.0, 10.0
_ALLOWANCE, _SHARE = 0.05, 0.002
"""Routine rounds may take this many seconds of a rank's CPU, and this share of the job's time."""


def tick_for(age: float) -> float:
    """Return the seconds between two looks at a rank, in a job that is ``age`` seconds old.

    Each look costs CPU time, so looks are frequent only in a young job, where most faults show.
    """
    return min(max(age / 50, 0.1), 0.4)


class Schedule:
    """Asks for a round when the rank fails, waits for long, or has made progress."""

    def __init__(self, observer: Observer, stall: float) -> None:
        self._observer = observer
        self._marks = (SOON, stall)
        self._began = self._answered = time.monotonic()
        self._at_last_answer: tuple[object, float, bool] = (None, 0.0, False)
        """This rank's progress, seconds waited and failure, as of its last answer."""
        self.only_grows = False
        """Whether each round makes the store's file longer, so that rounds must become rare."""

    def note_answer(self) -> None:
        self._answered = time.monotonic()
        self._at_last_answer = (
            self._observer.progress,
            self._observer.waited,
            self._observer.has_failed,
        )

    def wants_round(self) -> bool:
        """Whether to open a round now. Call this on the thread that answers rounds."""
        idle = time.monotonic() - self._answered
        observer, (progress, waited, has_failed) = self._observer, self._at_last_answer
        is_new = observer.progress != progress
        if observer.has_failed and (is_new or not has_failed):
            return True
        if observer.may_be_waiting:
            already_reported = 0.0 if is_new else waited
            if any(already_reported < mark <= observer.waited for mark in self._marks):
                return True
            gap = max(_WHILE_WAITING, observer.waited if self.only_grows else 0)
            if observer.waited > min(self._marks) and idle > gap:
                return True
        return is_new and idle >= self._routine_gap()

    def _routine_gap(self) -> float:
        """Return the seconds between routine rounds.

        Most faults are there from the first step, so a young job is compared most often.
        """
        age = time.monotonic() - self._began
        if self.only_grows:
            return age / 4
        if time.thread_time() > _ALLOWANCE + _SHARE * age:
            return _LONGEST_GAP
        return min(age / (100 if self._observer.is_quiet else 10), _ROUTINE)
