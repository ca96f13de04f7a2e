"""Which accelerator this rank has chosen. Asking must never start one: that breaks later forks."""

import contextlib
import functools
import os
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch

_VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


def chosen_device(device_type: str, bound: torch.device | None) -> torch.device | None:
    if device_type == "cpu":
        return torch.device("cpu")
    if bound is not None and bound.type == device_type:
        return bound
    module = vars(torch).get(device_type)
    is_initialized = getattr(module, "is_initialized", None)
    if module is None or is_initialized is None or not is_initialized():
        return None
    try:
        return torch.device(device_type, module.current_device())
    except Exception:  # A vendor's module. Such a device is not probed.
        return None


def is_capturing(device_type: str) -> bool:
    """Whether a graph is being captured. NCCL requires that to be so on all ranks or on none."""
    ask = getattr(vars(torch).get(device_type), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def graph_class(device_type: str) -> Any:
    """Return ``torch.cuda.CUDAGraph`` or its like, or None."""
    graph = getattr(vars(torch).get(device_type), f"{device_type.upper()}Graph", None)
    return graph if graph is not None and "capture_end" in vars(graph) else None


def identity(device_type: str, bound: torch.device | None) -> str | None:
    """Equal on two ranks of one host if they may both be on device 0 only for want of a choice."""
    device = chosen_device(device_type, bound)
    if device is None:
        return None
    if device.type == "cpu":
        return "cpu"
    own = f"that of process {os.getpid()}, thread {threading.get_ident()}"
    if device == bound:
        return own
    module: Any = getattr(torch, device.type)
    with contextlib.suppress(Exception):  # A vendor's module may have neither.
        return str(module.get_device_properties(device).uuid)
    with contextlib.suppress(Exception):
        if module.device_count() == 1:
            return own  # The launcher has chosen for it.
    return "/".join([str(device.index), *(os.environ.get(name, "") for name in _VISIBILITY)])


def built_accelerators() -> list[str]:
    """The device types that this torch was built for, or that an extension has added.

    It looks for no device, so a broken driver changes nothing.
    """
    built = {
        torch._C._get_privateuse1_backend_name(): True,
        "cuda": torch.backends.cuda.is_built(),
        "xpu": getattr(torch._C, "_has_xpu", "xpu" in vars(torch)),
        "mps": torch.backends.mps.is_built(),
        "hpu": True,
    }
    return [kind for kind, is_built in built.items() if is_built and kind in vars(torch)]


def stream_module(device_type: str) -> Any:
    """``torch.cuda`` or its like. None where there are no streams, as on a CPU or MPS."""
    module = None if device_type == "cpu" else vars(torch).get(device_type)
    return module if hasattr(module, "stream") else None


@contextlib.contextmanager
def on_stream(stream: Any, device: torch.device) -> Iterator[None]:
    """Make a stream of ``device`` the current one, on any thread.

    A thread starts on device 0. Leaving ``torch.cuda.stream`` there would set that device's stream
    again, which opens a context of some 500 MB on a GPU that belongs to another rank.
    """
    module = stream_module(device.type)
    with contextlib.ExitStack() as contexts:
        if hasattr(module, "device"):
            contexts.enter_context(module.device(device))
        contexts.enter_context(module.stream(stream))
        yield


def current_stream(device: torch.device) -> Any:
    """Return this thread's current stream on ``device``, or None if it has no streams.

    Not ``torch.accelerator``'s, whose events open a context on the thread's current device too.
    """
    module = stream_module(device.type)
    return module and module.current_stream(device)


@functools.lru_cache(maxsize=256)
def side_stream(device: torch.device, key: Hashable) -> Any:
    """Return the stream that serves this key."""
    return stream_module(device.type).Stream(device)
