"""Inspects this process's other threads: where they are, and whether they have stopped."""

import ctypes
import dis
import functools
import threading
from collections.abc import Collection
from types import CodeType
from typing import NamedTuple

from distcompat.c10d import user_code
from distcompat.watch import sites
from distcompat.watch.frames import Frame, of_all_threads
from distcompat.watch.snapshot import Place

THREAD_PREFIX = "distcompat"

_WAITS = {"wait", "wait_tensor", "_rebuild_buckets", "wait_all"}
_POLLS = "is_completed"
_BACKWARD = {"run_backward"}
_SYNCS = {"synchronize", "item", "cpu", "tolist", "numpy", "float", "int", "nonzero", "equal"}
_SLEEPS = {"sleep", "input"}
_DEEPEST = 40


class Standing(NamedTuple):
    """Where a thread was at one look."""

    place: Place = Place.NOWHERE
    spot: object = None
    """The instruction, to compare with the next look's.

    None for a wait that keeps running Python.
    """
    thread: int = 0


class Threads:
    """The stacks of all other threads, copied at one moment."""

    def __init__(self, main: int) -> None:
        """``main`` is the thread that runs the rank's script."""
        self._frames, self._errors = of_all_threads()
        self._frames.pop(threading.get_ident(), None)
        self._main = main

    def has_left_the_script(self) -> bool:
        """Whether the rank's thread has ended, or has gone back to its pool."""
        return not sites.callers(self._frames.get(self._main))

    def standing(self, caller: int, inside: Collection[int]) -> Standing:
        """Return where the thread ``caller`` waits, or else where the main thread does.

        ``caller`` made the latest call. ``inside`` holds the threads that are inside a call.
        """
        for thread in (caller, self._main):
            frame = self._frames.get(thread)
            if frame is not None:
                found = Standing(Place.CALL) if thread in inside else _standing(frame)
                if found.place is not Place.NOWHERE:
                    return found._replace(thread=thread)
        is_the_users = sites.callers(self._frames.get(caller))
        return Standing(thread=caller if is_the_users else self._main)

    def site(self, thread: int) -> str:
        return sites.site_of(self._frames.get(thread)) or sites.site_of(
            self._frames.get(self._main)
        )

    def stack(self, thread: int) -> list[str]:
        """Return a thread's lines, the innermost last, with no source and no values."""
        frames = list(sites.frames_from(self._frames.get(thread)))
        outside = [i for i, frame in enumerate(frames) if sites.owner_of(frame) != sites.TORCH]
        kept = frames[: outside[-1] + 1] if outside else frames
        # Of torch's own frames, only the innermost few tell anything.
        shown = [frame for i, frame in enumerate(kept) if i < 4 or i in outside]
        return [sites.line_of(frame) for frame in reversed(shown[:_DEEPEST])]

    def error(self, thread: int) -> BaseException | None:
        """Return the exception that a thread is handling."""
        return self._errors.get(thread)

    def could_others_call(self, thread: int, callers: Collection[int]) -> bool:
        """Whether another thread has made calls, runs the user's code, or is a timer."""
        known = {one.ident: one for one in threading.enumerate()}
        for other, frame in self._frames.items():
            name = known[other].name if other in known else ""
            if other != thread and not name.startswith(THREAD_PREFIX):
                is_the_users = sites.USER in map(sites.owner_of, sites.frames_from(frame))
                if (
                    is_the_users
                    or other in callers
                    or isinstance(known.get(other), threading.Timer)
                ):
                    return True
        return False


def _standing(innermost: Frame) -> Standing:
    """Work out what a thread is waiting for, from the names on its innermost lines."""
    frames = []
    for frame in sites.frames_from(innermost):
        frames.append(frame)
        if sites.owner_of(frame) != sites.TORCH:
            break
    is_in_c10d = any(map(user_code.is_in_c10d, frames))
    if _POLLS in frames[-1].f_code.co_names and "sleep" in _names(frames[-1]):
        return Standing(Place.WAIT)
    # A wait in the standard library, such as Queue.get, is for a call only if distcompat made it.
    if sites.is_standard(innermost):
        outer = next((frame for frame in frames if not sites.is_standard(frame)), innermost)
        if sites.package_of(outer) != "distcompat" or outer.f_code.co_name == "check":
            return Standing()
        return Standing(Place.CALL if is_in_c10d else Place.WAIT)
    # An op's own frames, such as those of torch.ops, do not name it. Its caller's line does.
    names = {name for frame in frames[:6] for name in _names(frame)}
    place = Place.OTHER
    if _names(innermost) & _BACKWARD:
        place = Place.BACKWARD
    elif _names(innermost) & _SLEEPS:
        place = Place.NOWHERE
    elif names & _WAITS:
        place = Place.CALL if is_in_c10d else Place.WAIT
    elif names & _SYNCS:
        place = Place.DEVICE
    return Standing(place, (id(innermost.f_code), innermost.f_lasti, id(frames[-1].f_code)))


def _names(frame: Frame) -> frozenset[str]:
    return _names_on(frame.f_code, frame.f_lineno)


@functools.lru_cache(maxsize=64)
def _names_on(code: CodeType, line: int) -> frozenset[str]:
    """Return the functions and attributes that a line's bytecode names. Its file is not read."""
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    return frozenset(
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasname and any(instruction.offset in span for span in spans)
    )


_unanswered: set[int] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unanswered))  # It must outlive any pending call.


def has_main_thread_run() -> bool:
    """Whether the main thread has run any Python since this was last called.

    A loop that spends its time in ``.item()`` looks like a hang at every glance. To tell them apart
    we schedule a pending call, which the interpreter runs only between two of the main thread's
    instructions. That call empties a set, and runs no Python itself.
    """
    if _unanswered:
        return False
    _unanswered.add(0)
    if ctypes.pythonapi.Py_AddPendingCall(
        ctypes.pythonapi.PySet_Clear, ctypes.py_object(_unanswered)
    ):
        _unanswered.clear()  # The interpreter's queue is full.
    return True
