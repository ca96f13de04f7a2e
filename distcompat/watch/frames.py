"""Copying the other threads' frames, in a way that cannot harm those threads.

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
    """What is needed of a frame. Unlike the frame, it keeps no tensor alive."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int
    f_globals: dict[str, Any]
    f_back: "Copy | None"


Frame = FrameType | Copy


def _with_no_collection(*steps: Callable[[], Any]) -> list[Any]:
    """Return the results of some C functions.

    No bytecode runs from the first look at the collector until it is as it was. So no other thread
    runs meanwhile, and none can find it off, or have its own ``gc.disable()`` undone.
    """
    by_state = [(int, *steps, int), (gc.disable, *steps, gc.enable)]
    chosen = map(by_state.__getitem__, map(_call, [gc.isenabled]))
    return list(map(_call, itertools.chain.from_iterable(chosen)))[1:-1]


def of_all_threads() -> tuple[dict[int, Copy], dict[int, BaseException | None]]:
    """Return by thread its innermost frame, and the exception that it is handling."""
    frames, errors = _with_no_collection(sys._current_frames, sys._current_exceptions)
    try:
        stacks = _with_no_collection(*map(_reader, frames.values()))
        copies = {thread: _linked(stack) for thread, stack in zip(frames, stacks, strict=True)}
    finally:
        frames.clear()  # It holds this very frame, which holds it.
    # Before Python 3.12, each is a tuple of type, value and traceback.
    return copies, {
        t: error[1] if isinstance(error, tuple) else error for t, error in errors.items()
    }


def _reader(frame: FrameType) -> Callable[[], list[Any]]:
    steps: Any = itertools.chain([frame], itertools.repeat("f_back"))
    callers = itertools.takewhile(bool, itertools.accumulate(steps, getattr))
    return functools.partial(list, map(_facts, callers))


def _linked(stack: list[Any]) -> Copy:
    copy = None
    for code, offset, line, names in reversed(stack):
        copy = Copy(code, offset, line, names, copy)
    assert copy is not None
    return copy
