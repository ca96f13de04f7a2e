"""Evaluates the faults' conditions that depend on the accelerator, without initializing one."""

import os

import torch

from distcompat.c10d import devices
from distcompat.faults.fault import Condition


def conditions(device: torch.device | None) -> list[Condition]:
    """Return the conditions that hold on this rank. A group uses the union over its ranks."""
    found = [condition for condition, holds in by_name(device).items() if holds]
    if getattr(devices.properties(device), "major", 0) < 9:
        found.append(Condition.BELOW_SM90)
    return found


def by_name(device: torch.device | None) -> dict[Condition, bool]:
    """Evaluate the conditions that name a product. Empty if the device does not give its name."""
    name = str(getattr(devices.properties(device), "name", ""))
    if not name:
        return {}
    uses_ring = os.environ.get("CCL_ALLREDUCE", "").lower() == "ring"
    return {
        Condition.GH200_LL128: "GH200" in name and _may_use_ll128(),
        Condition.ARC_B60: "B60" in name and not uses_ring,
    }


def _may_use_ll128() -> bool:
    """Whether NCCL's variables let it use the LL128 protocol (nccl-gh200-ll128)."""
    if os.environ.get("NCCL_LL128_C2C") == "0":
        return False
    protocols = os.environ.get("NCCL_PROTO", "").upper()
    return not protocols or ("LL128" in protocols) != protocols.startswith("^")
