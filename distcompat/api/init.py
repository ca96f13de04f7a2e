"""``init()``: sets the device and creates the default process group, under any launcher."""

import inspect
import os
from typing import Any

import torch
import torch.distributed as dist

from distcompat.api import install
from distcompat.c10d import backend_names
from distcompat.c10d.placement import backend_for, best_device, set_device
from distcompat.environment import rendezvous
from distcompat.faults.traits import traits_of
from distcompat.groups import backend_choice


def init(
    backend: str | None = None, *, device: torch.device | str | int | None = None, **keywords: Any
) -> torch.device:
    """Turn distcompat on, set this rank's device, and call ``init_process_group``.

    The rank, world size and address are read from the launcher's environment. If the default group
    already exists, it is kept.

    Args:
        backend: The backend's name. By default, the one that serves the device.
        device: A device, a device type or an index. By default, the best that this machine has.
        **keywords: Passed on to ``init_process_group``.

    Returns:
        The device that this rank should use.

    Raises:
        SettingsError: The launcher's variables are incomplete, a ``DISTCOMPAT_`` variable is
            invalid, or the device is not available or has no backend.
        MissingRanksError: Some rank did not take part in the probe.
    """
    install.install()
    asked = keywords.pop("device_id", None) if device is None else device
    # ``existing`` only helps to choose the device. init_process_group gets the name that the script
    # gave, and warns if it has to use another backend.
    existing = backend and backend_names.of_this_build(backend)
    is_for_a_device = backend and traits_of(backend).device not in ("", "cpu")
    if existing == "gloo" and is_for_a_device and backend_choice.has_accelerator():
        existing = None  # As on Windows: gloo stands in for NCCL, and the GPU is still the device.
    if isinstance(asked, int):
        asked = torch.device(best_device(existing), asked)
    chosen = torch.device(asked or best_device(existing))
    backend = backend or backend_for(chosen.type)
    if chosen.type == "xla":  # XLA's runtime knows the ranks, and chooses the device.
        __import__("torch_xla.distributed.xla_backend")
        keywords.setdefault("init_method", None if "store" in keywords else "xla://")
    elif traits_of(backend).has_store and not dist.is_initialized():
        _find_the_others(keywords)
        rendezvous.initialize_mpi_for_oneccl(os.environ)
    if chosen.type not in ("cpu", "xla"):
        chosen = set_device(chosen)
        if "device_id" in inspect.signature(dist.init_process_group).parameters:
            keywords["device_id"] = chosen
    if not dist.is_initialized():
        with backend_choice.with_own_device():
            dist.init_process_group(backend, **keywords)
    return chosen


def _find_the_others(keywords: dict[str, Any]) -> None:
    """Fill in the rank, world size and address from the launcher, where the caller gave none.

    This updates ``keywords``, and sets the environment variables that are missing.
    """
    given = {name.upper(): keywords.get(name, -1) for name in ("rank", "world_size")}
    method = keywords.get("init_method") or "env://"
    address = keywords.get("store") is None and method.startswith("env://")
    if address or -1 in given.values():
        env = {**os.environ, **{name: str(value) for name, value in given.items() if value != -1}}
        rendezvous.fill(env, address=address)
        keywords.update(rank=int(env["RANK"]), world_size=int(env["WORLD_SIZE"]))
        os.environ.update({name: v for name, v in env.items() if not os.environ.get(name) and v})
