"""Gives access to devices, streams and events, in the same way for every vendor.

Asking which device a rank has chosen must never initialize one, since that breaks later forks.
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


# Use the generic interface from torch 2.11, where TorchTPU lets only torch call its own module.
# Before that, some vendors implement only a part of the generic interface.
_GENERIC = _Generic() if (release(torch.__version__) or (3,)) >= (2, 11) else None


def _interface(device_type: str) -> Any:
    """Return torch's generic interface to a device type, or else the vendor's own module.

    CUDA always gets ``torch.cuda``. If a generic event is used on a thread whose current device is
    another GPU, it opens a context of some 500 MB on that GPU, which belongs to another rank.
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
    """Make ``device`` this thread's current device from now on."""
    _interface(device.type).set_device(device.index)


def _is_started(device_type: str) -> bool:
    """Whether the device is initialized. Only the vendor's module can say."""
    return bool(getattr(vars(torch).get(device_type), "is_initialized", bool)())


def chosen_device(device_type: str, bound: torch.device | None) -> torch.device | None:
    """Return this rank's device of this type, or None if it has yet to initialize one.

    ``bound`` is the process group's ``device_id``.
    """
    if device_type == "cpu":
        return torch.device("cpu")
    if bound is not None and bound.type == device_type:
        return bound
    if not _is_started(device_type):
        return None
    try:
        return torch.device(device_type, _interface(device_type).current_device())
    except Exception:  # A vendor's module may raise anything. Such a device is not probed.
        return None


def properties(device: torch.device | None) -> Any:
    """Return the properties of an accelerator that is already initialized, or None."""
    if device is not None and device.type != "cpu":
        with contextlib.suppress(Exception):  # A vendor's module may not have the function.
            if _is_started(device.type):
                return vars(torch)[device.type].get_device_properties(device)
    return None


def is_capturing(device_type: str) -> bool:
    """Whether the current stream is capturing a graph.

    NCCL requires that to be so on all ranks or on none.
    """
    ask = getattr(vars(torch).get(device_type), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def graph_class(device_type: str) -> Any:
    """Return ``torch.cuda.CUDAGraph`` or this device type's equivalent, or None."""
    graph = getattr(vars(torch).get(device_type), f"{device_type.upper()}Graph", None)
    return graph if graph is not None and "capture_end" in vars(graph) else None


def identity(device_type: str, bound: torch.device | None) -> str | None:
    """Return a string that shows whether two ranks on one host may be sharing a device.

    Ranks that have not chosen a device yet are all on device 0, and get equal strings. A rank that
    was given its device gets a string of its own. Return None if no device is initialized.
    """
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
            return own  # The launcher has made only this rank's device visible.
    return "/".join([str(device.index), *(os.environ.get(name, "") for name in VISIBILITY)])


def built_accelerators() -> list[str]:
    """Return the device types that this torch was built for, or that an extension has added.

    No device is looked for, so a broken driver does not change the result.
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
    """Return an object with ``torch.cuda``'s stream functions, or None, as for a CPU or MPS."""
    has_streams = device_type != "cpu" and hasattr(vars(torch).get(device_type), "stream")
    return _interface(device_type) if has_streams else None


@contextlib.contextmanager
def on_stream(stream: Any, device: torch.device) -> Iterator[None]:
    """Make ``device`` current on this thread, and also ``stream`` unless that is None.

    A new thread starts on device 0. Leaving a plain ``torch.cuda.stream`` context there would
    restore device 0's stream, which opens a context on a GPU that belongs to another rank.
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
    # Every native call comes here, and torch.cuda reads an index much faster than a device.
    return module and module.current_stream(device.index if module is torch.cuda else device)


def new_stream(device: torch.device) -> Any:
    """Create a stream on ``device``, or return None if it has no streams."""
    module = stream_module(device.type)
    return module and module.Stream(device=device)  # Native Neuron's takes only keywords.


@functools.lru_cache(maxsize=256)
def side_stream(device: torch.device, key: Hashable) -> Any:
    """Return a stream on ``device`` that is the same for every use of ``key``."""
    return new_stream(device)


def wait_for_stream(device: torch.device) -> None:
    """Block until the current stream has caught up, by an event, which sync debug mode allows."""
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
    """Whether the device has a pool of streams, which a TPU does not.

    A future that is given a device takes a stream from that pool for each callback.
    """
    if _interface(device.type) is not _GENERIC:
        return True
    future: Future[None] = Future(devices=[device])
    try:
        future.set_result(None)
        future.add_done_callback(lambda _: None)
    except RuntimeError:
        return False
    return True
