"""A thread for the probe's calls, so that the caller can give up on a backend that hangs."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from distcompat.c10d import daemon_threads, devices
from distcompat.errors import ProbeError, summarize

T = TypeVar("T")


class StuckError(ProbeError):
    """A call has not returned in time. Its thread may still be inside the backend."""


class Deadline:
    """Runs work on a new thread, and gives up on it if it takes too long.

    ``total`` limits the seconds in all, and ``stall`` the seconds between two calls of `progress`.

    No other kind of deadline holds on every backend: UCC's ``wait`` ignores its timeout, and NCCL
    blocks while it connects. A new thread is also free of the caller's grad mode, default device
    and dispatch modes. On an accelerator it has its own stream, so it never waits for the job's.
    """

    def __init__(self, total: float = math.inf, stall: float = math.inf) -> None:
        self._end = time.monotonic() + total
        self._stall = stall
        self._last = time.monotonic()
        self._gave_up = False
        self._streams: dict[torch.device, Any] = {}

    def with_stall(self, stall: float) -> "Deadline":
        """Return a new deadline, whose work runs on the same streams as this one's."""
        other = Deadline(stall=stall)
        other._streams = self._streams
        return other

    def progress(self) -> None:
        """Restart the stall timer. Raises `StuckError` if the caller has already given up."""
        if self._gave_up:
            raise StuckError("given up")  # Make no more calls on that group.
        self._last = time.monotonic()

    def check_refusal(self) -> None:
        """Raise `StuckError` if the call that has just failed took nearly the whole stall time.

        An error that late is the backend's own timeout, and not a refusal of the call.
        """
        if time.monotonic() - self._last > 0.9 * self._stall:
            self._gave_up = True
            raise StuckError("a collective timed out")

    def run(self, device: torch.device, work: Callable[[], T]) -> T:
        """Run ``work`` on a new thread, and return its result.

        Raises `StuckError` if the time runs out, and `ProbeError` if ``work`` raises.
        """
        results: list[T] = []
        errors: list[str] = []  # Only the text: a traceback would keep the group alive.

        def run() -> None:
            try:
                with devices.on_stream(self._stream(device), device):
                    results.append(work())
            except BaseException as error:
                errors.append(summarize(error))

        self.progress()
        thread = daemon_threads.start("distcompat-probe", run)
        try:
            while thread.is_alive() and (left := self._left()) > 0:
                thread.join(min(left, threading.TIMEOUT_MAX))
        finally:
            self._gave_up |= not results and not errors
        if results:
            return results[0]
        if self._gave_up:
            raise StuckError("a collective did not finish in time")
        raise ProbeError(errors[0])

    def _left(self) -> float:
        return min(self._end, self._last + self._stall) - time.monotonic()

    def _stream(self, device: torch.device) -> Any:
        if device not in self._streams:
            with devices.on_stream(None, device):
                self._streams[device] = devices.new_stream(device)
        return self._streams[device]
