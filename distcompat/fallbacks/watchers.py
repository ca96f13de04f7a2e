"""Background threads that wait for a ``Work`` that has no future, one for each queue of calls."""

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
    """Call ``wait`` on a background thread, after the earlier ones that have the same key.

    ``wait`` must not raise.
    """
    if threading.current_thread().name == _NAME:
        # The call comes from a future's callback on a watcher thread, and that callback may wait
        # for it. Give it a thread of its own, or it could be queued behind its own waiter.
        key = object()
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
    """Give the watcher threads time to run their last callbacks before the interpreter exits.

    The collectives have finished by now. A recv may never finish, so the wait has a deadline.
    """
    # A backend's thread wakes its waiter first, and then needs the GIL to free our callback or
    # scratch tensor. Asking for the GIL during interpreter shutdown would abort the process.
    time.sleep(_FOR_BACKENDS)
    deadline = time.monotonic() + _AT_EXIT
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join(max(0, deadline - time.monotonic()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queues.clear)
