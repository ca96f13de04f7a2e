"""Leaves a rank's last call in the log when gloo aborts the process.

A message that is longer than its buffer makes gloo abort on a thread of its own, where no Python
can run. Only faulthandler can still write, and it writes only the names of each thread's functions.
So the watch's thread runs in a function whose name is a writable buffer, and each call copies its
description there.
"""

import contextlib
import ctypes
import faulthandler
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType

_LENGTH = 200
_FATAL = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")

_name = "distcompat: no call has been made".ljust(_LENGTH)
_address = id(_name) + sys.getsizeof("") - 1  # Where CPython keeps an ASCII string's characters.
_characters = (ctypes.c_char * _LENGTH).from_address(_address)
if _characters.raw != _name.encode():
    _characters = ctypes.create_string_buffer(_LENGTH)

buffer = memoryview(_characters).cast("B")
"""The function's name. Overwrite the whole of it with what `spell` returns."""


def spell(text: str) -> bytes:
    """Encode ``text`` as ASCII of exactly the buffer's length."""
    return text.encode("ascii", "replace")[:_LENGTH].ljust(_LENGTH)


def _call(function: Callable[[], None]) -> None:
    function()


run_under_name = FunctionType(_call.__code__.replace(co_name=_name), globals())
"""Calls a function, inside a frame that faulthandler prints with the buffer's text as its name."""


def dump_on_abort() -> bool:
    """Enable faulthandler and return True, unless fatal signals have a handler, as in a JVM."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        status = Path("/proc/self/status").read_text(errors="replace")
        (caught,) = re.findall(r"SigCgt:\s*(\w+)", status)
        if not any(int(caught, 16) >> (getattr(signal, name) - 1) & 1 for name in _FATAL):
            faulthandler.enable(2)
            return True
    return False
