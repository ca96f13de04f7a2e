"""Finds who is making a call: which line of the user's code, and on what kind of thread."""

import sys
import threading
from types import FrameType
from typing import Any

import torch

_LIBRARIES = {"distcompat", "torch", "torch_xla", "torchft", "typing_extensions", "contextlib"}

Site = tuple[str, int] | None
"""A file and a line. None on a thread of torch's own, as in an accelerator's backward pass."""

_is_library: dict[object, bool] = {}


def site() -> Site:
    """Return the file and line of the user's call. This is cheaper than `line`, and hashable."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        is_library = _is_library.get(module)
        if is_library is None:
            is_library = _is_library[module] = str(module).partition(".")[0] in _LIBRARIES
        if not is_library:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def is_in_a_callback() -> bool:
    """Whether this is a backend's thread: one started by C++, and not for a backward pass."""
    is_foreign = threading.current_thread().name.startswith("Dummy-")
    return is_foreign and torch._C._current_graph_task_id() == -1


def is_in_c10d(frame: Any) -> bool:
    """Whether the frame belongs to ``distributed_c10d.py``, as ``dist.all_reduce``'s does."""
    return str(frame.f_code.co_filename).endswith("distributed_c10d.py")


def name_of(found: Site) -> str:
    return f"{found[0]}:{found[1]}" if found else ""


def line() -> str:
    return name_of(site())
