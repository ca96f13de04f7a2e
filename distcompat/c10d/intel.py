"""Chooses between ``ccl`` and ``xccl``, Intel's two oneCCL backends. A stack usually has one."""

import importlib
from collections.abc import Callable

import torch

from distcompat.c10d.backend_names import is_ready, serves
from distcompat.environment import backend_string, packages
from distcompat.environment.backend_string import Entry
from distcompat.environment.components import Component
from distcompat.environment.versions import differs_from_torch
from distcompat.errors import summarize

_OTHER = {"ccl": "xccl", "xccl": "ccl"}


def existing(backend: str, warn: Callable[[str], None]) -> str:
    """Return the backend string, with ``ccl`` or ``xccl`` replaced if only the other exists."""
    entries = backend_string.parse(backend)
    chosen = [
        Entry(device, _choice(name, device, warn) if name in _OTHER else name)
        for device, name in entries
    ]
    return backend if chosen == list(entries) else backend_string.join(chosen)


def _choice(name: str, device: str, warn: Callable[[str], None]) -> str:
    other = _OTHER[name]
    if not is_ready(name) and not is_ready(other):
        _load_bindings(warn)
    if is_ready(name) or not is_ready(other):
        return name
    return "gloo" if device == "cpu" and not serves(other, device) else other


def _load_bindings(warn: Callable[[str], None]) -> None:
    """Import oneCCL's bindings, which registers ``ccl``, or warn of why that is not possible.

    They must match torch's release (ccl-bindings-mismatch). IPEX is never imported, because a
    mismatched one ends the process (ipex-mismatch).
    """
    found = packages.installed([Component.CCL_BINDINGS])
    if not found:
        return
    if differs_from_torch({**found, Component.TORCH: torch.__version__}, Component.CCL_BINDINGS):
        cause = f"they are release {found[Component.CCL_BINDINGS]}, and torch {torch.__version__}"
    else:
        try:
            importlib.import_module("oneccl_bindings_for_pytorch")
            return
        except (Exception, SystemExit) as error:
            cause = summarize(error)
    warn(f"oneccl_bindings_for_pytorch cannot be used ({cause}), so there is no backend 'ccl'.")
