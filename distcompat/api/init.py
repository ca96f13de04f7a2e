"""``init()``: from any launcher to a process group, with the device set first."""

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

    The launcher gives the ranks and the address. ``backend`` and ``device`` default to the best
    that this machine has; other keywords go to ``init_process_group``. Returns the device.
    """
    install.install()
    asked = keywords.pop("device_id", None) if device is None else device
    # init_process_group is given the script's own name, and says so if it takes another.
    existing = backend and backend_names.of_this_build(backend)
    is_for_a_device = backend and traits_of(backend).device not in ("", "cpu")
    if existing == "gloo" and is_for_a_device and backend_choice.has_accelerator():
        existing = None  # As on Windows: gloo stands in for NCCL, and the GPU is still the device.
    asked = torch.device(best_device(existing), asked) if isinstance(asked, int) else asked
    chosen = torch.device(asked or best_device(existing))
    backend = backend or backend_for(chosen.type)
    if chosen.type == "xla":  # Its runtime knows the ranks, and chooses the device.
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
    given = {name.upper(): keywords.get(name, -1) for name in ("rank", "world_size")}
    method = keywords.get("init_method") or "env://"
    address = keywords.get("store") is None and method.startswith("env://")
    if address or -1 in given.values():
        env = {**os.environ, **{name: str(value) for name, value in given.items() if value != -1}}
        rendezvous.fill(env, address=address)
        keywords.update(rank=int(env["RANK"]), world_size=int(env["WORLD_SIZE"]))
        os.environ.update({name: v for name, v in env.items() if not os.environ.get(name) and v})
