"""Finds which backends this build has, and which one to use in place of one that it lacks."""

import importlib.util
from typing import Any

import torch.distributed as dist

from distcompat.c10d import devices
from distcompat.environment import backend_string
from distcompat.environment.backend_string import Entry
from distcompat.faults.traits import family, traits_of

_c10d: Any = dist.distributed_c10d

_TORCHS_OWN = ("gloo", "nccl", "xccl", "mpi", "ucc")
_BY_DEVICE = {"cuda": ("nccl",), "xpu": ("xccl", "ccl")}


def is_ready(name: str) -> bool:
    """Whether ``init_process_group`` can create a backend of this name now."""
    plugin = dist.Backend._plugins.get(name.upper())
    # From 2.16 torch registers its own backends too, whether or not they were built.
    module = getattr(plugin and plugin.creator_fn, "__module__", None) or ""
    if plugin is not None and not module.startswith("torch."):
        return True
    if family(name) in _TORCHS_OWN:
        return bool(getattr(_c10d, f"is_{family(name)}_available", bool)())
    return plugin is not None


def serves(name: str, device: str) -> bool:
    return device in dist.Backend.backend_capability.get(name, ())


def is_absent(name: str) -> bool:
    """Whether this is a known backend that the build certainly lacks.

    An unknown name may be a typing error, and an installed plugin may only need importing, so
    neither counts as absent.
    """
    if is_ready(name):
        return False
    if plugins := traits_of(name).plugins:
        return not any(map(importlib.util.find_spec, plugins))
    return family(name) in _TORCHS_OWN and not traits_of(name).is_reconfigurable


def of_this_build(backend: str) -> str:
    """Return the backend string, with each absent backend replaced by one that this build has."""
    entries = backend_string.parse(backend)
    absent = [entry for entry in entries if is_absent(entry.backend)]
    # torchcomms brings backends of its own, under the same names.
    if not absent or getattr(_c10d, "_use_torchcomms_enabled", bool)():
        return backend
    host, accelerator = Entry("cpu", "gloo"), _accelerators_own()
    chosen = {entry.device: entry for entry in entries if entry not in absent}
    for device, name in absent:
        is_general = not device and name in ("mpi", "ucc")  # These take any device's tensors.
        if device == "cpu" or is_general or accelerator is None:
            chosen.setdefault(host.device, host)
        if device != "cpu" and accelerator is not None:
            chosen.setdefault(accelerator.device, accelerator)
    names = {entry.backend for entry in chosen.values()}
    if any(map(is_absent, names)):
        return backend
    return names.pop() if len(names) == 1 else backend_string.join(chosen.values())


def _accelerators_own() -> Entry | None:
    """Return this build's accelerator type with its best backend, or None if there is none."""
    defaults = getattr(dist.Backend, "default_device_backend_map", {})
    for kind in devices.built_accelerators():
        # As on Windows, gloo may be all that there is for CUDA.
        for name in (*_BY_DEVICE.get(kind, ()), defaults.get(kind), "gloo"):
            if name and is_ready(name) and serves(name, kind) and traits_of(name).moves_data:
                return Entry(kind, name)
    return None
