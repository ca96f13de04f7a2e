"""Copies tensors between the host and a device, with as little waiting on the host as possible.

``tensor.cpu()`` and ``tensor.to(device)`` each wait for the stream, and raise under
``torch.cuda.set_sync_debug_mode("error")``. The functions here wait at most once, for an event,
which that mode allows.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from distcompat.c10d import devices

_PINS_MEMORY = ("cuda", "xpu")  # Without pinned memory, a copy to the host blocks on these.
_ALIGNMENT = 16


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a CPU tensor on the current stream. Keep ``tensor`` until that has run."""
    return tensor.to(device, non_blocking=devices.stream_module(device.type) is not None)


def to_host(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy these tensors from ``device`` to the CPU, and wait once for the current stream."""
    if devices.stream_module(device.type) is None or not tensors:
        return [tensor.cpu() for tensor in tensors]
    padded = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    pins = device.type in _PINS_MEMORY
    buffer = torch.empty(sum(padded), dtype=torch.uint8, device="cpu", pin_memory=pins)
    copies = []
    for tensor, start in zip(tensors, itertools.accumulate(padded, initial=0), strict=False):
        copy = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        copies.append(copy.copy_(tensor, non_blocking=True))
    devices.wait_for_stream(device)
    return copies


class HostCopy:
    """A copy of a small tensor to the host, which is started without waiting for it."""

    def __init__(self, tensor: Tensor) -> None:
        self._device, self._event = tensor.device, None
        stream = devices.current_stream(tensor.device)
        if stream is None:
            self._copy = tensor.cpu()
            return
        pins = tensor.device.type in _PINS_MEMORY
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pins)
        self._copy.copy_(tensor, non_blocking=True)
        self._event = stream.record_event()

    def result(self, waits: bool = False) -> Tensor | None:
        """Return the copy, or None if it has not arrived or a graph is being captured.

        With ``waits``, wait for it to arrive.
        """
        if self._event is None:
            return self._copy
        if devices.is_capturing(self._device.type):
            return None
        if waits:
            self._event.synchronize()
        return self._copy if waits or self._event.query() else None
