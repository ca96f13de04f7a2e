"""Staging: a call on tensors that the group has no backend for is made on copies that it has.

The call on the wire stays the same, so members may differ in where their tensors are. Every copy
blocks the host, so a result that has arrived is there for any stream.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from distcompat.c10d import devices
from distcompat.core.calls import Call
from distcompat.fallbacks import layout
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.stream_work import StreamWork, side_stream
from distcompat.fallbacks.work import QueueKey

Results = list[tuple[Tensor, Tensor]]
"""Each of the staged call's outputs, with the tensor that it is to be copied to."""


@dataclass(frozen=True)
class Target:
    device: torch.device
    keeps_strides: bool
    """For a peer that may run stock torch, which sends a dense tensor's memory as it lies."""

    def blank(self, like: Tensor) -> Tensor:
        with torch.inference_mode(False):  # Another thread may write to it.
            blank = layout.blank(like, device=self.device)
        if self.keeps_strides and layout.is_dense(like):
            return blank.as_strided(like.shape, like.stride())
        return blank

    def copy(self, tensor: Tensor) -> Tensor:
        return layout.copy(writable(tensor), self.blank(tensor))

    def stage(self, call: Call) -> tuple[Call, Results]:
        inputs = list(map(self.copy, call.inputs))
        make = self.copy if call.may_write_a_part else self.blank
        outputs = inputs if call.in_place else list(map(make, call.outputs))
        factor = call.factor
        if isinstance(factor, Tensor) and factor.device.type != self.device.type:
            factor = factor.item()  # A copy would have to outlive the backend's kernel.
        results = list(zip(outputs, map(writable, call.outputs), strict=True))
        return call.but(inputs=inputs, outputs=outputs, factor=factor, owns_inputs=True), results


def writable(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return layout.alias(tensor)


def staged_work(
    inner: Any, results: Results, tensors: Sequence[Tensor], key: QueueKey, target: torch.device
) -> HostWork:
    """``inner`` is the Work of the call on ``target``, and ``tensors`` are the user's."""
    own = tensors[0].device
    accelerator = own if target.type == "cpu" else target
    arrival = _Arrival(inner, results, accelerator, key)
    pending = Pending([arrival], [arrival.copy_back])
    kind = _Threadless if arrival.module is None else _OnDevice if own == accelerator else HostWork
    return kind(pending, list(tensors), key, follows_futures=False)


class _Arrival:
    """The staged call as the host sees it, from whichever thread."""

    def __init__(self, inner: Any, results: Results, device: torch.device, key: QueueKey) -> None:
        self._inner, self._results, self._device = inner, results, device
        self._source: Any = inner if key.is_p2p else None
        """A recv may be asked for its source."""
        self.module = devices.stream_module(device.type)
        if isinstance(inner, StreamWork):
            # Not the caller's, which would be held up; nor the Work's, where later calls wait.
            self._stream = side_stream(self.module, device, ("staging", key))
        else:
            # The caller's earlier kernels may still use the memory that the result goes to.
            self._stream = self.module and self.module.current_stream(device)

    def _on_stream(self) -> Any:
        if self.module is None:
            return contextlib.nullcontext()
        return devices.on_stream(self._stream, self._device)

    def wait(self, *timeout: timedelta) -> None:
        with self._on_stream():
            self._inner.wait(*timeout)

    def is_completed(self) -> bool:
        return self._inner is None or bool(self._inner.is_completed())

    def _source_rank(self) -> int:
        return int(self._source._source_rank())

    def copy_back(self) -> None:
        with self._on_stream():
            for result, output in self._results:
                layout.copy(result, output)
        if not self._results and isinstance(self._inner, StreamWork):
            self._stream.synchronize()  # As for any CPU tensor, wait means that it has been sent.
        self._inner, self._results = None, []  # The user may keep the Work, but not the copies.


class _OnDevice(HostWork):
    def _new_future(self) -> Future[list[Tensor]]:
        return Future(devices=[self._results[0].device])  # So that callbacks order their streams.


class _Threadless(HostWork):
    """For a device with no streams. MPS crashes if two threads use it at once."""

    def finish(self, seconds: float = 0) -> None:
        if seconds and not self.can_finish_at_once():
            self.pending.wait(timedelta(seconds=seconds))
        super().finish()

    def is_completed(self) -> bool:
        if is_completed := self.can_finish_at_once():
            self.finish()
        return is_completed

    def get_future(self) -> Future[list[Tensor]]:
        self.finish()
        return super().get_future()
