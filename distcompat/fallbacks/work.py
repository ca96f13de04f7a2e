"""The ``Work`` that a repaired call returns, with all the methods of the backend's own."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from distcompat.c10d import devices, dynamo
from distcompat.c10d.spelling import Work
from distcompat.fallbacks.pending import Pending

_boxed: set["RepairedWork"] = set()


class RepairedWork(Work):
    """The base class of a repaired call's ``Work``.

    Any method that a subclass does not define is forwarded to the backend's last ``Work``.
    """

    def __init__(self, pending: Pending, results: list[Tensor]) -> None:
        super().__init__()
        self.pending = pending
        self._results = results
        self.after_wait: Callable[[], object] | None = None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        try:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else (timeout or 0)
            self._wait(seconds)
        finally:
            _boxed.discard(self)
        if (after_wait := self.after_wait) is not None:
            self.after_wait = None
            after_wait()
        return True

    def _wait(self, seconds: float) -> None:
        """Wait for the call and its steps. If ``seconds`` is 0, the group's timeout applies."""
        raise NotImplementedError

    def boxed(self) -> Any:
        # Keep this object alive. The box holds only its C++ half, whose own wait would never
        # return.
        _boxed.add(self)
        return super().boxed()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def __getattr__(self, name: str) -> Any:
        """Forward an attribute that only this backend's ``Work`` has."""
        if name == "pending" or not self.pending.works:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.pending.works[-1], name)


def _passed_on(name: str) -> property:
    """Return a property that reads ``name`` from the backend's last ``Work``, if there is one."""

    def get(work: RepairedWork) -> Any:
        works = work.pending.works
        return getattr(works[-1] if works else super(RepairedWork, work), name)

    return property(get)


for _name in vars(Work).keys() - vars(RepairedWork).keys() - {"unbox", "_pybind11_conduit_v1_"}:
    if not _name.startswith("__"):
        setattr(RepairedWork, _name, _passed_on(_name))


class QueuedWork(RepairedWork):
    """The ``Work`` of a call on an accelerator whose steps, if any, are all queued on a stream."""

    def __init__(self, pending: Pending, results: list[Tensor]) -> None:
        """Wrap a call that has no step after it, so that ``wait`` only waits for the backend."""
        super().__init__(pending, results)
        self._needs_waiting = True
        self._end: tuple[Any, Any, torch.device] | None = None

    @classmethod
    def that_is_over(cls, pending: Pending, results: list[Tensor]) -> "QueuedWork":
        """Return the Work of a call that has finished, or of a sync call on the caller's stream."""
        work = cls(pending, results)
        work._needs_waiting = False
        return work

    @classmethod
    def up_to_now(
        cls, pending: Pending, results: list[Tensor], stream: Any, device: torch.device
    ) -> "QueuedWork":
        """Return a Work that completes when all that is now queued on ``stream`` has run."""
        work = cls.that_is_over(pending, results)
        work._end = stream.record_event(), stream, device
        return work

    def _wait(self, seconds: float) -> None:
        if seconds:
            deadline = time.monotonic() + seconds
            for work in self.pending.works:
                work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
        elif self._needs_waiting:
            self.pending.wait()
        if self._end is not None:
            event, _, device = self._end
            devices.current_stream(device).wait_event(event)

    def is_completed(self) -> bool:
        if self._end is not None:
            return bool(self._end[0].query())
        return not self._needs_waiting or all(work.is_completed() for work in self.pending.works)

    def get_future(self) -> Future[list[Tensor]]:
        results = self._results
        futures = self._needs_waiting and self.pending.futures()
        if futures and not _has_failed(futures[-1]):
            last: Future[Any] = futures[-1]
            return last.then(lambda done: (done.value(), results)[1])  # value() raises its error.
        if self._needs_waiting:  # The backend has no usable future, so wait now and make one.
            self.wait()
            device = results[0].device
            if (stream := devices.current_stream(device)) is not None:
                self._needs_waiting, self._end = False, (stream.record_event(), stream, device)
        if self._end is None:
            future: Future[list[Tensor]] = Future()
            future.set_result(results)
            return future
        _, stream, device = self._end
        future = devices.new_future(device)
        with devices.on_stream(stream, device):  # The future records an event there.
            devices.set_result(future, results, device)
        return future


def _has_failed(future: Future[Any]) -> bool:
    """Return whether a future has already completed with an error.

    On every rank but the root, NCCL's future for a gather holds an error from the start, although
    the gather succeeds.
    """
    try:
        if future.done():
            future.value()
    except RuntimeError:
        return True
    return False


dynamo.never_trace(RepairedWork.wait, QueuedWork.is_completed, QueuedWork.get_future)
