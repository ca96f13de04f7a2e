"""Consensus through a store. Every rank but rank 0 makes a fixed number of calls to it."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

from distcompat.c10d.stores import batches, padded
from distcompat.errors import MissingRanksError, ProbeError, name_ranks, summarize
from distcompat.probe.consensus import AT_CHECK_IN, Decide, decided, decision_in, pack, unpack
from distcompat.probe.interruptible import FrozenError, Interruptible

logger = logging.getLogger("distcompat")

_GRACE = 3.0
_FOR_AN_ANSWER = 1.0
_GAVE_UP = 1 << 32
# In a group of more ranks than this, polling would load the store. They call its wait instead,
# which holds their connection to it.
_MOST_POLLING = 256
_LOOK_EVERY, _FIRST_REMINDER, _LONGEST_SILENCE = 2.0, 30.0, 300.0
_STALLED = "Look at the log there. DISTCOMPAT_PROBE=0 turns the probe off."


class _Waiting:
    """The timers of one round: when to look for dead ranks, and when to warn that we still wait."""

    def __init__(self, timeout: float) -> None:
        self._began = time.monotonic()
        self.deadline = self._began + timeout
        self._look, self._reminder = _LOOK_EVERY, _FIRST_REMINDER

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def is_time_to_look(self) -> bool:
        if self.elapsed < self._look:
            return False
        self._look = self.elapsed + _LOOK_EVERY
        return True

    def is_time_to_remind(self) -> bool:
        if self.elapsed < self._reminder:
            return False
        self._reminder += min(self._reminder, _LONGEST_SILENCE)
        return True


class StoreConsensus:
    """A `Consensus` in which rank 0 collects the messages from a store and publishes the decision.

    A store outlives a group, so it may hold keys from an earlier init, or from an attempt that was
    killed half-way. Nothing is therefore read under a name that could have been used before. Each
    rank draws a new ticket number, and rank 0 answers every ticket with a random name, which then
    prefixes all the other keys.

    Args:
        store: The store that the ranks share.
        rank: This rank, within the group.
        members: The global rank of each group rank.
        what: What is being probed, for error messages.
        has_died: Returns whether a group rank's connection has closed, if the backend can tell.
        is_mid_job: Whether the job is already running. If so, other threads may need the store's
            one connection, and the store's host may have exited.
        advice: What to tell the user if a rank does not arrive for the first round.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        members: Sequence[int],
        what: str,
        has_died: Callable[[int], bool] = lambda rank: False,
        is_mid_job: bool = False,
        advice: str = AT_CHECK_IN,
    ) -> None:
        self._advice = advice
        self._store = store
        self._is_mid_job = is_mid_job
        self._calls = Interruptible()
        self._watched = [0]
        self._rank = rank
        self._members = members
        self._what = what
        self._has_died = has_died
        self.name = ""
        self._rounds = 0
        self._answered = 0
        self._listeners = 0
        self._failure = ""
        self._waiting = _Waiting(0)

    def agree(
        self, message: Any, decide: Decide, timeout: float, among: Collection[int] | None = None
    ) -> Any:
        self._rounds += 1
        self._waiting = _Waiting(timeout)
        expected = range(len(self._members)) if among is None else among
        self._watched = [*(among or ()), 0]  # The team is small, and rank 0 may be stuck with it.
        try:
            if self._rank == 0:
                outcome = self._lead(message, decide, expected)
            else:
                outcome = self._follow(message, self._rank in expected)
        except MissingRanksError:
            raise
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or "pure virtual" in str(error):
                raise  # The store is written in Python, and lacks a method that we need.
            if self._is_mid_job and self._rounds == 1 and self._waiting.elapsed < timeout:
                # No other rank can get past the next round either, so none will start a trial.
                raise ProbeError(f"the store has gone: {summarize(error)}") from None
            raise self._without_an_answer(error, timeout) from None
        if "dead" in outcome:
            raise self._dead(outcome["dead"])
        if "missing" in outcome:
            raise self._missing(outcome["missing"], timeout)
        return decision_in(outcome)

    def abandon(self, reason: str, timeout: float) -> None:
        self._failure = f"on rank {self._members[self._rank]}: {reason}"
        with contextlib.suppress(ProbeError, RuntimeError):
            while True:  # Repeat until a round that waits for this rank, as the last one does.
                self.agree(None, list, timeout)

    def close(self) -> None:
        """Leave the consensus. Rank 0 may host the store, so it waits for the others to finish."""
        self._waiting = _Waiting(_GRACE)
        with contextlib.suppress(RuntimeError):
            if self._rank != 0 and self.name:
                self._call("add", self._key("left"), 1)
            elif self._listeners:
                self._poll(lambda: self._count("left") >= self._listeners)
        self._calls.close()

    def raise_if_dead(self, ranks: Collection[int]) -> None:
        """Raise `MissingRanksError` if any of these group ranks has died."""
        others = (rank for rank in ranks if rank != self._rank and self._has_died(rank))
        # Name the highest rank, since rank 0 may have left only because another had died.
        if dead := sorted(set(others), reverse=True)[:1]:
            raise self._dead(dead)

    def _call(self, method: str, *args: Any, until: float = 0) -> Any:
        """Call a method of the store on another thread, so that a frozen store cannot hang us."""
        deadline = max(until, self._waiting.deadline, time.monotonic()) + _FOR_AN_ANSWER
        action = functools.partial(getattr(self._store, method), *args)
        return self._calls.call(action, deadline, self._while_waiting)

    def _while_waiting(self) -> None:
        if self._rank == 0:
            return
        if self._waiting.is_time_to_look():
            self.raise_if_dead(self._watched)
        # Rank 0 cannot report its own absence. Only ranks that are powers of two do, so that a
        # large job does not log it thousands of times.
        if not self.name and self._rank.bit_count() == 1 and self._waiting.is_time_to_remind():
            self._remind([0])

    def _key(self, suffix: str) -> str:
        return f"distcompat/{self.name}/{suffix}"

    def _count(self, suffix: str) -> int:
        return int(self._call("add", self._key(suffix), 0))

    def _has(self, key: str) -> bool:
        """Return whether a key is set, without waiting or writing.

        This uses ``compare_set`` because Ascend's store has no ``check``. For an absent key,
        torch's stores return the expected value, and Ascend's returns nothing.
        """
        return self._call("compare_set", key, "?", "?") not in (b"?", b"")

    def _follow(self, message: Any, is_expected: bool) -> Any:
        """Run a round on a rank other than 0: send any expected message, and read the outcome."""
        deadline = self._waiting.deadline
        if not self.name:
            ticket = self._call("add", "distcompat/tickets", 1)
            self.name = self._get(f"distcompat/tickets/{ticket}", deadline).decode().strip()
        count, outcome = self._key(f"{self._rounds}/count"), self._key(f"{self._rounds}/outcome")
        if is_expected:
            key = self._key(f"{self._rounds}/{self._rank}")
            self._call("set", key, padded(pack([self._failure, message])))
            self._call("add", count, 1)
        try:
            return unpack(self._get(outcome, deadline + (0.1 if is_expected else _GRACE)))
        except MissingRanksError:
            raise
        except RuntimeError:
            # This rank's time is up before rank 0's: ask it who is missing.
            self._call("add", count, _GAVE_UP)
            return unpack(self._get(outcome, time.monotonic() + _GRACE))

    def _get(self, key: str, deadline: float) -> bytes:
        if self._is_mid_job and len(self._members) <= _MOST_POLLING:

            def has_come() -> bool:
                self._while_waiting()
                return self._has(key)

            self._poll(has_come, deadline)
        timeout = timedelta(seconds=max(0.05, deadline - time.monotonic()))
        self._call("wait", [key], timeout, until=deadline)
        return bytes(self._call("get", key))

    def _lead(self, message: Any, decide: Decide, expected: Collection[int]) -> Any:
        """Run a round on rank 0: collect the messages, decide, and publish the outcome."""
        self.name = self.name or uuid.uuid4().hex[:16]
        keys = {rank: self._key(f"{self._rounds}/{rank}") for rank in expected if rank != 0}
        outcome = self._wait_for(keys) if keys else {}
        absent = sum(map(len, outcome.values()))
        self._listeners = len(self._members) - 1 - absent
        if not outcome:
            parts = batches(list(keys.values()))
            packed = [data for batch in parts for data in self._call("multi_get", batch)]
            envelopes = map(unpack, [pack([self._failure, message]), *packed])
            outcome = decided(dict(zip([0, *keys], envelopes, strict=True)), decide)
        data = pack(outcome)
        if len(self._members) > 1:
            self._call("set", self._key(f"{self._rounds}/outcome"), padded(data))
        return unpack(data)

    def _wait_for(self, keys: dict[int, str]) -> dict[str, list[int]]:
        """Wait for the ranks' keys, and return an empty dict once all are set.

        Otherwise return the ranks that did not arrive, under "dead" or "missing".
        """
        count, earlier, dead, awaited = 0, 0, list[int](), list(keys)

        def still_missing() -> list[int]:
            awaited[:] = [rank for rank in awaited if not self._has(keys[rank])]
            return awaited

        def is_over() -> bool:
            nonlocal count, earlier
            if self._rounds == 1:
                self._answer_tickets()
            count = self._count(f"{self._rounds}/count")
            if count < len(keys) and self._waiting.is_time_to_look():
                # Looking takes a call for each awaited rank, so not while they are still coming in.
                is_stalled, earlier = count == earlier, count
                is_overdue = self._waiting.is_time_to_remind()
                if is_stalled or is_overdue:
                    dead.extend(filter(self._has_died, still_missing()))
                if is_overdue and awaited:
                    self._remind(awaited)
            return count >= len(keys) or bool(dead)

        self._poll(is_over)
        if dead:
            return {"dead": dead}
        arrived = count % _GAVE_UP  # A rank that gives up adds _GAVE_UP to the count.
        if arrived < len(keys) and still_missing():
            return {"missing": awaited}
        return {}

    def _poll(self, is_over: Callable[[], bool], until: float = 0) -> None:
        pause = 0.0005
        while not is_over() and time.monotonic() < (until or self._waiting.deadline):
            time.sleep(pause)
            pause = min(pause * 1.1, 0.05)

    def _answer_tickets(self) -> None:
        """Give the name of this consensus to each rank that has newly drawn a ticket."""
        drawn = self._call("add", "distcompat/tickets", 0)
        if drawn > self._answered:
            keys = [f"distcompat/tickets/{n}" for n in range(self._answered + 1, drawn + 1)]
            for batch in batches(keys):
                self._call("multi_set", batch, [padded(self.name.encode()).decode()] * len(batch))
            self._answered = drawn

    def _remind(self, ranks: Sequence[int]) -> None:
        logger.warning(
            "distcompat: still waiting for %s to join the probe of %s, after %.0f s. %s",
            name_ranks(self._members[rank] for rank in ranks),
            self._what,
            self._waiting.elapsed,
            self._advice if self._rounds == 1 else _STALLED,
        )

    def _without_an_answer(self, error: RuntimeError, timeout: float) -> MissingRanksError:
        """Return the error for a store call that timed out, or whose host has frozen or exited."""
        if self._rank != 0 and self._has_died(0):
            return self._dead([0])
        if self._rank != 0 and not isinstance(error, FrozenError):
            return self._missing([0], timeout, f" ({summarize(error)})")
        return MissingRanksError(
            f"The store has stopped answering during distcompat's probe of {self._what} "
            f"({summarize(error)}). Its host, which is rank 0 or the launcher, has frozen or died.",
            [] if self._rank == 0 else [self._members[0]],
        )

    def _dead(self, ranks: Sequence[int]) -> MissingRanksError:
        dead = [self._members[rank] for rank in ranks]
        event = "did not join" if self._rounds == 1 else "died or stalled during"
        return MissingRanksError(
            f"{name_ranks(dead)} {event} distcompat's probe of {self._what}. The connection there "
            "has closed, so the process has died or exited. Look at its log.",
            dead,
        )

    def _missing(self, ranks: Sequence[int], timeout: float, cause: str = "") -> MissingRanksError:
        missing = [self._members[rank] for rank in ranks]
        if self._rounds == 1:
            event, advice = "did not join", self._advice
        else:
            event, advice = "died or stalled during", _STALLED
        return MissingRanksError(
            f"{name_ranks(missing)} {event} distcompat's probe of {self._what}; this rank waited "
            f"up to {timeout:g} s{cause}. {advice}",
            missing,
        )
