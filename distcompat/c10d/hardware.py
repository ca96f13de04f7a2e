"""The faults' conditions that depend on this rank's accelerator. Asking never starts one."""

import contextlib
import os
from typing import Any

import torch

from distcompat.faults.fault import Condition


def conditions(device: torch.device | None) -> list[Condition]:
    """Return those that hold here. The members of a group take the union of theirs."""
    found = [condition for condition, holds in by_name(device).items() if holds]
    if getattr(_properties(device), "major", 0) < 9:
        found.append(Condition.BELOW_SM90)
    return found


def by_name(device: torch.device | None) -> dict[Condition, bool]:
    """Judge the conditions that name a product. Empty if the device does not give its name."""
    name = str(getattr(_properties(device), "name", ""))
    if not name:
        return {}
    uses_ring = os.environ.get("CCL_ALLREDUCE", "").lower() == "ring"
    return {
        Condition.GH200_LL128: "GH200" in name and _may_use_ll128(),
        Condition.ARC_B60: "B60" in name and not uses_ring,
    }


def _properties(device: torch.device | None) -> Any:
    if device is not None and device.type != "cpu":
        with contextlib.suppress(Exception):  # A vendor's module may have neither function.
            module = getattr(torch, device.type)
            return module.get_device_properties(device) if module.is_initialized() else None
    return None


def _may_use_ll128() -> bool:
    if os.environ.get("NCCL_LL128_C2C") == "0":
        return False
    protocols = os.environ.get("NCCL_PROTO", "").upper()
    return not protocols or ("LL128" in protocols) != protocols.startswith("^")
