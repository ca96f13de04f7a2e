"""Makes calls to a store in such a way that they can time out, or be interrupted by Ctrl-C.

TCPStore's own timeout does not cover a host that has frozen, and its calls ignore signals. So the
calls are made on another thread, while the caller waits in Python.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from distcompat.c10d import daemon_threads

_TICK = 0.5


class FrozenError(RuntimeError):
    """The store has not answered."""


class Interruptible:
    """Runs calls one at a time on a background thread, which lasts until `close`."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_busy = False

    def call(self, action: Callable[[], Any], deadline: float, tick: Callable[[], None]) -> Any:
        """Return the result of ``action``, or raise `FrozenError` once ``deadline`` has passed.

        ``deadline`` is a ``time.monotonic`` value. ``tick`` is called at intervals during the wait,
        and may raise to end it.
        """
        if self._is_busy:
            raise FrozenError("an earlier call to the store has not returned")
        if self._thread is None:
            self._thread = daemon_threads.start("distcompat-store", self._serve)
        self._is_busy = True
        self._requests.put(action)
        while True:
            try:
                result, error = self._answers.get(timeout=_TICK)
                break
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise FrozenError("the store's host does not answer") from None
                tick()
        self._is_busy = False
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._thread is not None:
            self._requests.put(None)
            if not self._is_busy:
                self._thread.join()
                self._thread = None

    def _serve(self) -> None:
        for action in iter(self._requests.get, None):
            try:
                self._answers.put((action(), None))
            except Exception as error:
                self._answers.put((None, error.with_traceback(None)))
