"""Keeping a group's calls in order, although a fallback does part of its work outside the backend.

NCCL runs a group's calls one after another, and scripts lean on that: they chain async calls with
no wait between, or wait only for the last. So a fallback's first step must come after the earlier
calls on its tensors, and the group's next call after its last step.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import devices
from distcompat.fallbacks.memory import Memory
from distcompat.fallbacks.stream_work import StreamWork
from distcompat.fallbacks.work import FallbackWork


@dataclass
class _Queued:
    """The latest fallback whose steps are on the side stream, and the memory of all of those."""

    device: torch.device
    stream: Any
    finished: Any
    memory: Memory
    is_captured: bool


class CallOrder:
    """For the collectives of one group on one device type."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._queued: _Queued | None = None
        self._deferred = collections.OrderedDict[int, tuple[FallbackWork, Memory]]()
        """By number: fallbacks whose steps have yet to run, because waiting would block the host,
        and the async calls since, which must finish those when they are waited for."""
        self._deferred_memory = Memory()
        self._count = 0
        self._lock = threading.RLock()
        self._batched: list[Tensor] = []
        self._native: Any = None
        """The latest async native call's Work. It stands for the earlier ones too."""
        self._native_memory = Memory()
        self._thread = 0
        """The one that made the first async call. It is the script's, as the main thread is."""

    @property
    def has_steps(self) -> bool:
        """Whether some fallback's last step may still be to come."""
        return self._queued is not None or bool(self._deferred)

    @property
    def is_idle(self) -> bool:
        return self._native is None and self._queued is None and not self._deferred

    def add_native(self, work: Any, tensors: list[Tensor]) -> None:
        """``work`` may also be that of a fallback with no last step."""
        if work is not None and not devices.is_capturing(self._device_type):
            # A backend's own Work is not polled: that would touch jobs that need no repair.
            if isinstance(self._native, FallbackWork) and self._native.can_finish_at_once():
                self.forget_native()
            self._native, self._thread = work, self._thread or threading.get_ident()
            self._native_memory.add(tensors)

    def forget_native(self) -> None:
        """They are over, or a sync call has been made, which the backend has put after them."""
        if self._native is not None:
            self._native, self._native_memory = None, Memory()

    def add_queued(self, work: StreamWork, tensors: list[Tensor]) -> None:
        memory = self._queued.memory if self._queued else Memory()
        memory.add(tensors)
        is_captured = devices.is_capturing(self._device_type)
        self._queued = _Queued(work.device, work.stream, work.finished, memory, is_captured)
        if is_captured:
            work.after_wait = self._forget_queued  # Its event means nothing outside this graph.

    def _forget_queued(self) -> None:
        self._queued = None

    def add_deferred(self, work: FallbackWork, tensors: list[Tensor]) -> None:
        memory = Memory(tensors)
        with self._lock:
            self._count = number = self._count + 1
            self._deferred[number] = work, memory
            self._deferred_memory.absorb(memory)
        work.before_steps = functools.partial(self._finish_up_to, number - 1)
        work.after_finish = functools.partial(self._forget_deferred, number)

    def add_batched(self, tensors: list[Tensor]) -> None:
        """Those of a collective that the backend holds back. Its own Work means nothing."""
        self._batched += tensors

    def end_batch(self, work: Any) -> None:
        """``work`` is the backend's own, for the whole batch."""
        batched, self._batched = self._batched, []
        if batched:  # A batch of only sends and recvs does not follow the earlier calls.
            self.add_native(work, batched)

    def wait_for_native(self, tensors: list[Tensor]) -> None:
        """Before a fallback reads tensors that a native call may still be writing."""
        self._finish_deferred(tensors, for_a_fallback=True)
        if self._native is None or not self._native_memory.overlaps(Memory(tensors)):
            return
        is_cpu, work = self._device_type == "cpu", self._native
        if is_cpu and threading.get_ident() not in (self._thread, threading.main_thread().ident):
            return  # A future's callback runs on the very thread that must finish the Work.
        self.forget_native()
        if devices.is_capturing(self._device_type):
            return  # It ended before the capture began.
        with contextlib.suppress(Exception):  # Its own wait will raise.
            if isinstance(work, FallbackWork):
                work.finish()
            # With no future this raises. Such a Work, as gloo's reduce-scatter, copies its result
            # at every wait, and the script may have changed that since its own.
            elif not work.is_completed() and not (is_cpu and work.get_future().done()):
                work.wait()

    def wait_for_steps(self, tensors: list[Tensor] | None = None) -> None:
        """Put the caller after the steps that use these tensors; by default, after all steps."""
        self._finish_deferred(tensors)
        if self._queued and (tensors is None or self._queued.memory.overlaps(Memory(tensors))):
            self.wait_for_side_stream()

    def wait_for_side_stream(self) -> None:
        if queued := self._take_queued():
            module = getattr(torch, self._device_type)
            module.current_stream(queued.device).wait_event(queued.finished)

    def start_native(self, start: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """Start an async native call after the steps, without holding up the caller's stream."""
        self._finish_deferred(tensors)
        queued = self._take_queued()
        if queued is None:
            return start()
        # The backend puts a call after all that is on the current stream.
        module = getattr(torch, self._device_type)
        queued.stream.wait_stream(module.current_stream(queued.device))
        with devices.on_stream(queued.stream, queued.device):
            work = start()
        self.add_native(work, [])
        self._native_memory.absorb(queued.memory)  # That Work stands for those steps too.
        return work

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def _take_queued(self) -> _Queued | None:
        queued, self._queued = self._queued, None
        if queued is None or queued.is_captured != devices.is_capturing(self._device_type):
            return None  # An event cannot be waited for across a capture's beginning or end.
        return queued

    def _finish_deferred(self, tensors: list[Tensor] | None, for_a_fallback: bool = False) -> None:
        """Up to the last that uses these tensors, and then all that need no waiting."""
        if not self._deferred:
            return
        if tensors is None:
            self._finish_up_to(self._count)
        elif self._deferred_memory.overlaps(used := Memory(tensors)):
            with self._lock:
                entries = list(self._deferred.items())
            for number, (work, memory) in reversed(entries):
                # The backend itself puts a native call after one that has nothing more to it.
                if (for_a_fallback or work.has_local_steps) and memory.overlaps(used):
                    self._finish_up_to(number)
                    break
        while (first := self._first_deferred()) and first[1].can_finish_at_once():
            self._finish_up_to(first[0])

    def _finish_up_to(self, last: int) -> None:
        while (first := self._first_deferred()) and first[0] <= last:
            first[1].finish()
            self._forget_deferred(first[0])  # Even if it is a callback of that one that asks.

    def _first_deferred(self) -> tuple[int, FallbackWork] | None:
        with self._lock:
            return next(((number, work) for number, (work, _) in self._deferred.items()), None)

    def _forget_deferred(self, number: int) -> None:
        with self._lock:
            if self._deferred.pop(number, None) and not self._deferred:
                self._deferred_memory = Memory()
