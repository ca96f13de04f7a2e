"""Context managers that change the process's settings for the trials, and then restore them."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator
from typing import Any

from distcompat.c10d import modes


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Turn off warnings, garbage collection and deterministic mode.

    A garbage collection over all of torch's objects would slow start-up. In deterministic mode,
    some torch releases cannot create a float8 tensor.
    """
    entry = ("ignore", None, Warning, None, 0)
    filters: Any = warnings.filters  # catch_warnings is not safe when the ranks are threads.
    filters.insert(0, entry)
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with modes.without_determinism():
            yield
    finally:
        if was_collecting:
            gc.enable()
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@contextlib.contextmanager
def without_preemption() -> Iterator[None]:
    """Keep threads started in this block from preempting others on waking (Linux's SCHED_BATCH).

    gloo's event thread spins on a lock held by the worker that it has just preempted, which slows
    small collectives on a machine with few cores. The affected threads end with their group.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
