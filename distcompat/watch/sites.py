"""Tells the user's code from torch's and other libraries', and names the line of a call."""

import os
import sys
from collections.abc import Iterator

from distcompat.watch.frames import Frame

TORCH, LIBRARY, USER = range(1, 4)
"""The possible owners of a frame. The standard library and distcompat count as torch."""

_TORCHS = {"distcompat", "torch", "torch_xla", "typing_extensions"}
_INSTALLED = ("site-packages", "dist-packages")
_MOST_FILES = 10_000

owners: dict[str, int] = {}
"""A cache of `owner_of`, by file name."""


def package_of(frame: Frame) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_standard(frame: Frame) -> bool:
    name = frame.f_code.co_filename
    return name.startswith(("<frozen", os.path.dirname(os.__file__))) and not _is_installed(name)


def _is_installed(file: str) -> bool:
    return any(part in _INSTALLED for part in file.split(os.sep))


def owner_of(frame: Frame) -> int:
    """Return whether a frame's code belongs to `TORCH`, an installed `LIBRARY` or the `USER`."""
    file = frame.f_code.co_filename
    if file not in owners:
        if len(owners) >= _MOST_FILES:
            owners.clear()
        package = package_of(frame)
        if package in _TORCHS or is_standard(frame) or file.startswith("<eval_with_key>"):
            owners[file] = TORCH
        else:
            owners[file] = LIBRARY if _is_installed(file) and package != "__main__" else USER
    return owners.get(file, USER)


def frames_from(frame: Frame | None) -> Iterator[Frame]:
    """Yield a frame and its callers, the innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def line_of(frame: Frame, line: int | None = None) -> str:
    """Name a line, as in ``train.py:88 in step``. An installed file keeps its package's name."""
    *folders, name = frame.f_code.co_filename.split(os.sep)
    if roots := [index for index, folder in enumerate(folders) if folder in _INSTALLED]:
        name = "/".join([*folders[roots[-1] + 1 :], name])
    return f"{name}:{line or frame.f_lineno} in {frame.f_code.co_name}"


def callers(frame: Frame | None) -> list[Frame]:
    """Return the first frame outside torch, and the first of the user's if that is another."""
    outside = (one for one in frames_from(frame) if owner_of(one) != TORCH)
    first = next(outside, None)
    if first is None:
        return []
    if owner_of(first) == USER:
        return [first]
    users = next((one for one in outside if owner_of(one) == USER), None)
    return [first] if users is None else [first, users]


def site_of(frame: Frame | None) -> str:
    """Name the user's line that led to ``frame``, and the library's line that it went through."""
    lines = [line_of(one) for one in callers(frame)]
    return f"{lines[1]} (through {lines[0]})" if len(lines) > 1 else "".join(lines)


def here() -> str:
    return site_of(sys._getframe(1))
