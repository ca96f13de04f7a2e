"""Leaving a rank's last call in the log when gloo aborts the process.

A message that is longer than its buffer makes gloo abort on a thread of its own, where no Python
can run. Only faulthandler can still write, and all that it writes is each thread's functions. So
the watch's thread runs in a function whose name is a buffer, and each call copies its text there.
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
"""Assign what `spell` returns to the whole of it."""


def spell(text: str) -> bytes:
    return text.encode("ascii", "replace")[:_LENGTH].ljust(_LENGTH)


def _call(function: Callable[[], None]) -> None:
    function()


run_under_name = FunctionType(_call.__code__.replace(co_name=_name), globals())
"""Call a function, in a frame that faulthandler shows under the buffer's text."""


def dump_on_abort() -> bool:
    """Turn faulthandler on, unless something handles those signals, as a JVM does."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        status = Path("/proc/self/status").read_text(errors="replace")
        (caught,) = re.findall(r"SigCgt:\s*(\w+)", status)
        if not any(int(caught, 16) >> (getattr(signal, name) - 1) & 1 for name in _FATAL):
            faulthandler.enable(2)
            return True
    return False
