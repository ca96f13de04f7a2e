"""The ``Work`` of a repaired call on an accelerator."""

import functools
import threading
import time
from collections.abc import Hashable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from distcompat.c10d import devices
from distcompat.fallbacks import watchers
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.work import FallbackWork, QueueKey, passing_errors


class StreamWork(FallbackWork):
    """Its steps run on a side stream, which waits for the backend in the caller's place.

    Works share a stream only if they share a key: one that waits for a late peer must not hold up
    a call that the backend would run beside it.
    """

    def __init__(
        self, pending: Pending, results: list[Tensor], device: torch.device, key: QueueKey
    ) -> None:
        super().__init__(pending, results)
        self.device = device
        self._module = getattr(torch, device.type)
        self.stream = side_stream(self._module, device, key)
        self._started, self.finished = self._module.Event(), self._module.Event()
        self._started.record(self._module.current_stream(device))
        self._lock = threading.Lock()
        self._is_queued = False
        self._key = key
        self.needs_a_watcher = False
        """Whether the backend's Work completes only once someone waits for it."""

    def queue_steps(self) -> None:
        """This blocks the host only if the backend's own ``wait`` does."""
        if self.before_steps is not None and not self._is_queued:
            self.before_steps()
        with self._lock:
            if not self._is_queued:
                try:
                    self._keeping_errors(self._queue)
                finally:
                    self._is_queued = True

    def _queue(self) -> None:
        self.stream.wait_event(self._started)
        with devices.on_stream(self.stream, self.device):
            for buffer in self.pending.buffers:
                buffer.record_stream(self.stream)
            self.pending.finish()
            self.finished.record(self.stream)

    def finish(self, seconds: float = 0) -> None:
        if seconds:
            deadline = time.monotonic() + seconds
            for work in self.pending.works:
                work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
        self.queue_steps()
        if self._error is None:
            self._module.current_stream(self.device).wait_event(self.finished)
        if self.after_finish is not None:
            self.after_finish()

    def block_current_stream(self) -> None:
        self.wait()

    def can_finish_at_once(self) -> bool:
        return self._is_queued or self.pending.is_completed()

    def is_completed(self) -> bool:
        if not self.can_finish_at_once():
            if self.needs_a_watcher:
                self.needs_a_watcher = False
                watchers.submit(self._key, self.queue_steps)
            return False
        self.queue_steps()
        return self._error is not None or bool(self.finished.query())

    def get_future(self) -> Future[list[Tensor]]:
        self.queue_steps()
        future: Future[list[Tensor]] = Future(devices=[self.device])
        with devices.on_stream(self.stream, self.device):  # The future records an event there.
            self._resolve(future)
        return future if self._error is None else passing_errors(future)


@functools.lru_cache(maxsize=256)
def side_stream(module: Any, device: torch.device, key: Hashable) -> Any:
    return module.Stream(device)
