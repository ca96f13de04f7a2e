"""Chooses this rank's device and its backend, for ``init()`` and the doctor."""

import os
import sys

import torch
import torch.distributed as dist

from distcompat.c10d import devices, no_device
from distcompat.environment import backend_string
from distcompat.errors import SettingsError
from distcompat.faults.traits import traits_of

_DEFAULT_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl", "xla": "xla"}


def best_device(backend: str | None = None) -> str:
    """Return the device type that ``backend`` is for, or the best that this machine has."""
    entries = backend_string.parse(backend or "")
    if named := [entry.device for entry in entries if entry.device]:
        return next((device for device in named if device != "cpu"), "cpu")
    name = entries[0].backend
    if device := traits_of(name).device:
        # A stack with only ccl serves a script that asks for xccl, also on a CPU.
        return "cpu" if device == "xpu" and not devices.is_available(device) else device
    if not name and "torch_xla" in sys.modules and os.environ.get("PJRT_DEVICE", "CPU") != "CPU":
        return "xla"
    served = dist.Backend.backend_capability.get(name)
    candidates = ["cuda", "xpu", torch._C._get_privateuse1_backend_name(), "hpu", "mtia"]
    fitting = (kind for kind in candidates if kind in (served or [kind]))
    return next(filter(devices.is_available, fitting), "cpu")


def backend_for(device_type: str) -> str:
    known = getattr(dist.Backend, "default_device_backend_map", {})
    if backend := _DEFAULT_BACKENDS.get(device_type) or known.get(device_type):
        return str(backend)
    raise SettingsError(f"No backend is registered for {device_type} devices. Pass backend=.")


def set_device(device: torch.device) -> torch.device:
    """Make a device current and return it. One with no index is chosen by LOCAL_RANK."""
    if not devices.is_available(device.type):
        why = no_device.reason(device.type)
        raise SettingsError(f"This process sees no {device.type} device. {why}".strip())
    count, local_rank = devices.count(device.type), os.environ.get("LOCAL_RANK", "")
    if device.index is None and count > 1 and not local_rank.isdecimal():
        raise SettingsError(
            f"This process sees {count} {device.type} devices, and the launcher gives no local "
            "rank. Set LOCAL_RANK, or pass device=."
        )
    if device.index is not None:
        index = device.index
    elif count > 1:
        index = int(local_rank)
    else:
        index = 0  # The launcher has made only this rank's device visible.
    if index >= count:
        raise SettingsError(
            f"This rank needs {device.type}:{index}, but sees only {count} devices. Start at most "
            f"{count} ranks on each node."
        )
    chosen = torch.device(device.type, index)
    devices.set_device(chosen)
    return chosen
