"""Threads that wait for the calls that have no future of their own: one for each queue of calls."""

import atexit
import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable

from distcompat.c10d import daemon_threads

_NAME = "distcompat-work"
_AT_EXIT, _FOR_BACKENDS = 1.0, 0.05

_lock = threading.Lock()
_queues: dict[Hashable, collections.deque[Callable[[], None]]] = {}


def submit(key: Hashable, wait: Callable[[], None]) -> None:
    """Have ``wait`` called, after the others with this key. It must not raise."""
    if threading.current_thread().name == _NAME:
        key = object()  # A future's callback has made this call, and may wait for it.
    with _lock:
        if key not in _queues:
            _queues[key] = collections.deque()
            daemon_threads.start(_NAME, functools.partial(_drain, key))
        _queues[key].append(wait)


def _drain(key: Hashable) -> None:
    while True:
        with _lock:
            if not _queues[key]:
                del _queues[key]
                return
            wait = _queues[key].popleft()
        wait()


@atexit.register
def _join() -> None:
    """Let the watchers run their last callbacks.

    The collectives have been finished by now. A recv may never be, so it gets only a moment.
    """
    # A backend's thread wakes its waiter first, and then needs the GIL to free what we gave it:
    # a callback, or a scratch tensor. To ask for it during the shutdown would abort the process.
    time.sleep(_FOR_BACKENDS)
    deadline = time.monotonic() + _AT_EXIT
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(0, deadline - time.monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queues.clear)
