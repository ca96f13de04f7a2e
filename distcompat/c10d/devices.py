"""Devices, streams and events. No other module asks a vendor's ``torch.<device>`` for them.

Asking which device a rank has chosen must never start one, since that breaks later forks.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.futures import Future

from distcompat.environment.versions import release

VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


class _Generic:
    """``torch.accelerator`` and ``torch.Stream``, under the names that ``torch.cuda`` uses."""

    def __init__(self) -> None:
        accelerator = torch.accelerator
        self.is_available, self.device_count = accelerator.is_available, accelerator.device_count
        self.current_device = accelerator.current_device_index
        self.set_device = accelerator.set_device_index
        self.current_stream, self.synchronize = accelerator.current_stream, accelerator.synchronize
        self.Stream = torch.Stream

    def device(self, device: torch.device) -> Any:
        return torch.accelerator.device_index(device.index)

    @contextlib.contextmanager
    def stream(self, stream: torch.Stream) -> Iterator[None]:
        previous = torch.accelerator.current_stream(stream.device_index)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


# From 2.11, TorchTPU lets only torch call its own module. Before it, the generic interface is not
# whole on every vendor.
_GENERIC = _Generic() if (release(torch.__version__) or (3,)) >= (2, 11) else None


def _interface(device_type: str) -> Any:
    """Return the way to a type of device: torch's generic one, or else the vendor's own module.

    CUDA keeps its own. A generic event that is used on a thread whose current device is another
    opens a context of some 500 MB there, on a GPU that belongs to another rank.
    """
    if _GENERIC is not None and device_type not in ("cpu", "cuda", "mps"):
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is not None and accelerator.type == device_type:
            return _GENERIC
    return vars(torch).get(device_type)


def is_available(device_type: str) -> bool:
    """Whether this process sees a device of this type."""
    return bool(getattr(_interface(device_type), "is_available", bool)())


def count(device_type: str) -> int:
    return int(_interface(device_type).device_count())


def set_device(device: torch.device) -> None:
    """Make it this thread's current device, for good."""
    _interface(device.type).set_device(device.index)


def _is_started(device_type: str) -> bool:
    """The generic interface has no way to ask."""
    return bool(getattr(vars(torch).get(device_type), "is_initialized", bool)())


def chosen_device(device_type: str, bound: torch.device | None) -> torch.device | None:
    if device_type == "cpu":
        return torch.device("cpu")
    if bound is not None and bound.type == device_type:
        return bound
    if not _is_started(device_type):
        return None
    try:
        return torch.device(device_type, _interface(device_type).current_device())
    except Exception:  # A vendor's module. Such a device is not probed.
        return None


def properties(device: torch.device | None) -> Any:
    """Return what the vendor says of a device that has been started, or None."""
    if device is not None and device.type != "cpu":
        with contextlib.suppress(Exception):  # A vendor's module may not have the function.
            if _is_started(device.type):
                return vars(torch)[device.type].get_device_properties(device)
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
    if (uuid := getattr(properties(device), "uuid", None)) is not None:
        return str(uuid)
    with contextlib.suppress(Exception):  # A vendor's module may not have the function.
        if count(device_type) == 1:
            return own  # The launcher has chosen for it.
    return "/".join([str(device.index), *(os.environ.get(name, "") for name in VISIBILITY)])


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
    """Return what answers as ``torch.cuda`` does. None with no streams, as on a CPU or MPS."""
    has_streams = device_type != "cpu" and hasattr(vars(torch).get(device_type), "stream")
    return _interface(device_type) if has_streams else None


@contextlib.contextmanager
def on_stream(stream: Any, device: torch.device) -> Iterator[None]:
    """Make ``device`` the current one on any thread, and also its ``stream``, unless that is None.

    A thread starts on device 0. Leaving ``torch.cuda.stream`` there would set that device's stream
    again, which opens a context on a GPU that belongs to another rank.
    """
    interface: Any = None if device.type == "cpu" else _interface(device.type)
    with contextlib.ExitStack() as contexts:
        if hasattr(interface, "device"):
            contexts.enter_context(interface.device(device))
        elif hasattr(interface, "set_device") and device.index is not None:
            set_device(device)
        if stream is not None:
            contexts.enter_context(interface.stream(stream))
        yield


def current_stream(device: torch.device) -> Any:
    """Return this thread's current stream on ``device``, or None if it has no streams."""
    module = stream_module(device.type)
    return module and module.current_stream(device)


def new_stream(device: torch.device) -> Any:
    """Return None if the device has no streams."""
    module = stream_module(device.type)
    return module and module.Stream(device=device)  # Native Neuron's takes only keywords.


@functools.lru_cache(maxsize=256)
def side_stream(device: torch.device, key: Hashable) -> Any:
    """Return the stream that serves this key."""
    return new_stream(device)


def wait_for_stream(device: torch.device) -> None:
    """Block until the current stream has caught up. torch's sync debug mode allows this way."""
    if (stream := current_stream(device)) is not None:
        stream.record_event().synchronize()


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    """Keep the tensor's memory from being used again before ``stream`` has caught up.

    A device that lacks the op, as a TPU does, frees a buffer only after its last use.
    """
    with contextlib.suppress(RuntimeError):
        tensor.record_stream(stream)


def new_future(device: torch.device | None) -> "Future[Any]":
    """Return a future for results on ``device``. Give it its value with `set_result`."""
    return Future(devices=[device] if device and _has_stream_pool(device) else None)


def set_result(future: "Future[Any]", value: Any, device: torch.device | None) -> None:
    """Complete a `new_future`, so that whoever reads its value comes after the current stream."""
    if device and not _has_stream_pool(device):
        wait_for_stream(device)
    future.set_result(value)


@functools.cache
def _has_stream_pool(device: torch.device) -> bool:
    """A future with a device takes a stream from the pool for each callback. A TPU has none."""
    if _interface(device.type) is not _GENERIC:
        return True
    future: Future[None] = Future(devices=[device])
    try:
        future.set_result(None)
        future.add_done_callback(lambda _: None)
    except RuntimeError:
        return False
    return True
