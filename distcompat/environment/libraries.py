"""Finds the versions of native libraries, which HPC sites install without package metadata."""

import functools
import mmap
import os
import re
from pathlib import Path

from distcompat.environment.versions import UNKNOWN

_MAPPED_ONECCL = re.compile(r" (/.*/libccl\.so[.\d]*)(?: \(deleted\))?$", re.MULTILINE)
_PRODUCT_NAME = re.compile(rb"Gold-(20\d\d\.\d+(?:\.\d+)?)")


def text_of(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, ValueError):
        return ""


def loaded_oneccl() -> str | None:
    """Return the version of the oneCCL that this process has loaded, or None."""
    # From 2021.17, libccl.so.2 is a thin layer over libccl.so.1.
    paths = sorted(set(_MAPPED_ONECCL.findall(text_of(Path("/proc/self/maps")))))
    return _oneccl_library(Path(paths[0])) if paths else None


def oneccl_under(root: Path) -> str | None:
    """Return the version of the oneCCL installed at ``root``, or None if that is no folder."""
    root = Path(os.path.realpath(root))  # The path often ends in `latest`, a link.
    if not os.path.isdir(root):
        return None
    if header := oneccl_header(root):
        return header
    if re.fullmatch(r"20\d\d(\.\d+)+", root.name):
        return root.name
    return _oneccl_library(root / "lib" / "libccl.so.1")


def oneccl_header(root: Path) -> str | None:
    old = "CCL_MAJOR_VERSION", "CCL_MINOR_VERSION", "CCL_UPDATE_VERSION"
    new = "ONECCL_MAJOR", "ONECCL_MINOR", "ONECCL_PATCH"
    folder = root / "include" / "oneapi"
    return _defined(folder / "ccl" / "config.h", old) or _defined(folder / "ccl.h", new)


def rccl_header(root: Path) -> str | None:
    return _defined(root / "include/rccl/rccl.h", ("NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"))


def _defined(header: Path, names: tuple[str, ...]) -> str | None:
    """Join the values of a header's macros ``names`` into a version, if it defines them all."""
    numbers = dict(re.findall(r"#\s*define\s+(\w+)\s+\(?(\d+)\b", text_of(header)))
    return ".".join(numbers[name] for name in names) if numbers.keys() >= set(names) else None


@functools.cache
def _oneccl_library(path: Path) -> str:
    """Return the version of a oneCCL library.

    Its header is tried first, because the library is large and is often on a shared disk.
    """
    if header := oneccl_header(path.parent.parent):
        return header
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            found = _PRODUCT_NAME.search(data)
            return found[1].decode() if found else UNKNOWN
    except (OSError, ValueError):
        return UNKNOWN
