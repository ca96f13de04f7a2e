"""Chooses where to stage tensors whose device type the group has no backend for."""

import os
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from distcompat.c10d import devices, process_groups
from distcompat.c10d.process_groups import Group
from distcompat.environment.launcher import read_launch
from distcompat.errors import UnsupportedError
from distcompat.fallbacks.staging import Target
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.intercept.ledger import Ledger
from distcompat.plan.fallback_names import Fallback

_NEVER_STAGED = ("meta", "xla", "lazy")


def unserved(group: Group, served: Collection[str]) -> list[str]:
    """Return the device types of this build whose tensors the group would refuse."""
    if type(group) is not dist.ProcessGroup or not served:
        return []  # A Python subclass may take any tensor.
    return [kind for kind in ("cpu", *devices.built_accelerators()) if kind not in served]


def fallback_for(target_type: str) -> Fallback:
    return Fallback.VIA_CPU if target_type == "cpu" else Fallback.VIA_ACCELERATOR


def target_type(group: Group, state: GroupState, device_type: str) -> str | None:
    """Return the device type through which to stage such tensors, or None if they need none."""
    return None if state.observes else _served_type(group, state, device_type)


def _served_type(group: Group, state: GroupState, device_type: str) -> str | None:
    if device_type in state.backends or device_type in _NEVER_STAGED or not state.plans:
        return None
    # A library may have registered another backend on the group since it was made.
    if type(group) is not dist.ProcessGroup or device_type in process_groups.device_types(group):
        return None
    kind = "cpu" if "cpu" in state.plans else next(iter(state.plans))
    plan = state.plans[kind]
    return None if plan.traits.is_traced or fallback_for(kind) in plan.skip else kind


def target(registry: Registry, group: Group, state: GroupState, device_type: str) -> Target | None:
    """Return the device through which to stage such tensors, or None if they need none.

    Raise if that must be an accelerator, and this rank has not chosen one.
    """
    kind = _served_type(group, state, device_type)
    if kind is None:
        return None
    if state.observes:
        registry.count(fallback_for(kind))
        return None
    plan = state.plans[kind]
    device = torch.device("cpu") if kind == "cpu" else _own_device(registry, group, state, kind)
    if device is None:
        raise UnsupportedError(
            f"{plan.backend} has no backend for {device_type} tensors, and this rank has not "
            f"chosen the {kind} device through which distcompat would send them. Call "
            f"torch.{kind}.set_device(local_rank) first, or give init_process_group a device_id, "
            f"or ask it for the backend 'cpu:gloo,{kind}:{plan.backend}'."
        )
    return Target(device, keeps_strides=not plan.is_agreed)


def _own_device(
    registry: Registry, group: Group, state: GroupState, kind: str
) -> torch.device | None:
    """Return this rank's device of type ``kind``, or None if it may not have chosen one.

    A device that is already in use comes first. A backend has a communicator for each device, and
    the current device is not to be trusted, since a new thread starts on device 0.
    """
    world = process_groups.default_group()
    for known in (state, registry.bound(world)):
        if known is not None and kind in known.devices:
            return known.devices[kind]
    bound = getattr(group, "bound_device_id", None) or getattr(world, "bound_device_id", None)
    device, count = devices.chosen_device(kind, bound), devices.count(kind)
    if count == 1:
        return torch.device(kind, 0)
    if device is None or device == bound or device.index:
        return device
    # A rank that never chose a device is also on device 0, so check that against its local rank.
    launch = read_launch(os.environ)
    local_rank = launch.local_rank if launch else None
    if local_rank is None:
        local_rank = dist.get_rank() if dist.is_initialized() else group.rank()
    return device if local_rank % count == 0 else None


def patch_batches(ledger: Ledger, registry: Registry) -> None:
    """Let ``batch_isend_irecv`` take tensors that must be staged.

    It asks for its tensors' backend before it makes any call, so ``_get_backend`` gives it the
    staging device's. It cannot be wrapped itself, because ``torch.compile`` knows it by identity.
    Other callers get the true answer, because libraries ask in order to find out whether a device
    is supported.
    """

    def get_backend(original: Callable[..., Any], group: Group, device: Any) -> Any:
        state = registry.bound(group)
        if state is not None and sys._getframe(2).f_code.co_name == "batch_isend_irecv":
            device = torch.device(target_type(group, state, device.type) or device)
        return original(group, device)

    reason = "to stage a batch of sends and recvs"
    ledger.wrap(dist.ProcessGroup, "_get_backend", reason, get_backend)
