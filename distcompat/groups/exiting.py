"""Runs a last step as a rank exits, and can make the process exit with a failing status."""

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable

from distcompat.intercept.ledger import Ledger, Patch

_LAST = -1000
"""A priority that makes our finalizer run after multiprocessing's own."""


def at_exit(ledger: Ledger, reason: str, step: Callable[[], None]) -> None:
    """Run ``step`` once at exit, after the script's threads have ended, and in no forked child."""
    pid, has_run = os.getpid(), False
    key = __name__, reason, pid  # A forked child may become a rank of its own.
    if key in ledger:
        return

    def run() -> None:
        nonlocal has_run
        if has_run or os.getpid() != pid:
            return
        has_run = True
        if not is_failing():
            # Join the script's threads now, which multiprocessing would do only after us. One may
            # still make collectives, as the thread of async_save does.
            threading._shutdown()  # type: ignore[attr-defined]
        step()

    def cancel() -> None:
        atexit.unregister(run)
        finalizer.cancel()

    atexit.register(run)
    # A rank that multiprocessing has forked does not run atexit's handlers.
    finalizer = multiprocessing.util.Finalize(None, run, exitpriority=_LAST)
    ledger.record(key, Patch("exit", reason, cancel))


def is_exiting() -> bool:
    """Return whether the script has ended, so that an error would only be printed and ignored."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def is_failing() -> bool:
    """Return whether this rank is handling an error, or has ended with one."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or hasattr(sys, "last_value")


def fail() -> None:
    """Make the exiting process end with status 1, which Python gives an exit handler no way to do.

    ``os._exit`` would skip the script's other handlers, and lose what its open files hold. So the
    C library is asked to call ``_exit(1)`` once Python has finished.
    """
    if os.name == "posix" and not _is_forked():
        libc = ctypes.CDLL(None)
        for function, argument in ((libc._exit, 1), (libc.fflush, None)):  # The last runs first.
            libc.__cxa_atexit(function, ctypes.c_void_p(argument), None)
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)


def _is_forked() -> bool:
    """Return whether multiprocessing forked this process, and so will end it by ``os._exit``."""
    if multiprocessing.parent_process() is None:
        return False
    method = getattr(multiprocessing.current_process(), "_start_method", None)
    return (method or multiprocessing.get_start_method()) != "spawn"
