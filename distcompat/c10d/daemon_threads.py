"""Starts daemon threads that may still be inside torch when the process exits.

During shutdown, Python ends a daemon thread that asks for the GIL by calling ``pthread_exit``.
glibc then unwinds the thread's stack, and torch's C++ frames answer that with ``std::terminate``.
So a rank that was exiting normally dies of SIGABRT. Such a thread cannot be joined first, since a
call that waits for a dead rank or a frozen store may take any time.

Python 3.14 leaves the thread asleep instead. This module does the same on older releases.
"""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator


def start(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread that the process can leave behind as it exits."""

    def run() -> None:
        with _sleeping_through_exit():
            target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def _sleeping_through_exit() -> Iterator[None]:
    """Make ``pthread_exit`` put this thread to sleep, with ``pause`` as its clean-up handler.

    If a handler's record is not on the stack, glibc runs it before it unwinds the first frame.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "_pthread_cleanup_push"):
        yield
        return
    record = (ctypes.c_void_p * 4)()  # A struct _pthread_cleanup_buffer.
    libc._pthread_cleanup_push(record, libc.pause, None)
    try:
        yield
    finally:
        libc._pthread_cleanup_pop(record, 0)
