"""Copies the other threads' stack frames, in a way that cannot harm those threads.

Up to Python 3.11, reading a frame's ``f_back`` may start a garbage collection, during which the
frame's thread runs on and pops it. The interpreter then writes to freed memory. Inside
``sys._current_frames``, a collection can deadlock. So both are done with the collector off.
"""

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

_call = operator.methodcaller("__call__")
_facts = operator.attrgetter("f_code", "f_lasti", "f_lineno", "f_globals")


class Copy(NamedTuple):
    """The fields that we need of a frame. Unlike the frame, a copy keeps no tensor alive."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int
    f_globals: dict[str, Any]
    f_back: "Copy | None"


Frame = FrameType | Copy


def _with_no_collection(*steps: Callable[[], Any]) -> list[Any]:
    """Call some C functions with the garbage collector off, and return their results.

    The calls are chained by ``map``, so no bytecode runs between checking the collector's state and
    restoring it. No other thread can run meanwhile, so none can find the collector off, or have its
    own ``gc.disable()`` undone. ``int`` stands in as a step that does nothing.
    """
    by_state = [(int, *steps, int), (gc.disable, *steps, gc.enable)]
    chosen = map(by_state.__getitem__, map(_call, [gc.isenabled]))
    return list(map(_call, itertools.chain.from_iterable(chosen)))[1:-1]


def of_all_threads() -> tuple[dict[int, Copy], dict[int, BaseException | None]]:
    """Return each thread's innermost frame, and the exception that each thread is handling."""
    frames, errors = _with_no_collection(sys._current_frames, sys._current_exceptions)
    try:
        stacks = _with_no_collection(*map(_reader, frames.values()))
        copies = {thread: _linked(stack) for thread, stack in zip(frames, stacks, strict=True)}
    finally:
        frames.clear()  # The dict holds this function's own frame, which makes a reference cycle.
    # Before Python 3.12, each is a tuple of type, value and traceback.
    return copies, {
        t: error[1] if isinstance(error, tuple) else error for t, error in errors.items()
    }


def _reader(frame: FrameType) -> Callable[[], list[Any]]:
    """Return a function that reads a whole stack, innermost first, without running bytecode."""
    steps: Any = itertools.chain([frame], itertools.repeat("f_back"))
    callers = itertools.takewhile(bool, itertools.accumulate(steps, getattr))
    return functools.partial(list, map(_facts, callers))


def _linked(stack: list[Any]) -> Copy:
    copy = None
    for code, offset, line, names in reversed(stack):
        copy = Copy(code, offset, line, names, copy)
    assert copy is not None
    return copy
