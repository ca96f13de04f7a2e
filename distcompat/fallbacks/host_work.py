"""The ``Work`` of a repaired call whose steps after run when the host sees the backend finish."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from distcompat.c10d import devices, dynamo
from distcompat.errors import DistCompatError
from distcompat.fallbacks import watchers
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.work import RepairedWork

_in_background: set["HostWork"] = set()
"""The collectives that a background thread will finish."""


class HostWork(RepairedWork):
    """A Work that runs its steps exactly once, then its future's callbacks, and only then is done.

    A plain ``wait()`` does all this on the caller's thread. A wait with a timeout,
    ``is_completed()`` and ``get_future()`` may need another thread: the backend's, through its
    futures, or else a watcher thread. gloo's reduce-scatter, send and recv need the watcher, since
    they have no future and never report completion until they are waited for
    (gloo-reduce-scatter-no-future).

    Args:
        pending: The backend's calls, and the steps after them.
        results: The script's tensors, which become the future's value.
        queue: Calls with the same queue share a watcher thread. None for a send or a recv, which
            gets its own thread because it never ends if its peer does not arrive.
        stream: The stream on which the steps are queued, with its device.
        device: The accelerator that the results are on.
    """

    def __init__(
        self,
        pending: Pending,
        results: list[Tensor],
        queue: Hashable,
        stream: tuple[Any, torch.device] | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(pending, results)
        self._queue, self._stream, self._device = queue, stream, device
        self.may_follow_futures = False
        """Whether the steps may run in the callbacks of the backend's futures."""
        self.needs_an_event = True
        """Whether to record an event after the steps. A staged call's blocking copy needs none."""
        self.after_finish: Callable[[], object] | None = None
        self._error: BaseException | None = None
        self._lock, self._wait_lock = threading.Lock(), threading.Lock()
        self._has_result, self._done = threading.Event(), threading.Event()
        self._finisher: int | None = None
        """The id of the thread that runs the steps."""
        self._has_waited = self._is_watched = False
        self._event: Any = None
        self._source: Future[list[Tensor]] | None = None
        self._future: Future[list[Tensor]] | None = None

    @property
    def has_result(self) -> bool:
        return self._has_result.is_set()

    def follow_futures(self) -> bool:
        """Run the steps when the backend's futures complete. Return False if that is impossible."""
        futures = self.pending.futures() if self.may_follow_futures else None
        if futures is None:
            return False
        self._is_watched = True
        _in_background.add(self)

        def arrived(_: object) -> None:
            self._keeping_errors(lambda: [future.wait() for future in futures])
            self._complete()

        torch.futures.collect_all(futures).add_done_callback(arrived)
        return True

    def _watch(self) -> None:
        """Make sure that the call finishes in the background, even if nobody waits for it."""
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if was_watched or self._done.is_set() or self.follow_futures():
            return
        if self._queue is not None:
            _in_background.add(self)
        watchers.submit(self._queue or object(), self._wait_on_a_watcher)

    def _wait_on_a_watcher(self) -> None:
        if self._stream is not None:  # Not restored, since this thread may also free the events.
            devices.set_device(self._stream[1])
        self._wait_and_complete()

    def _wait_and_complete(self, *timeout: timedelta) -> None:
        if self._finisher is None:
            # Wait only once. On gloo, a second wait on a send blocks, and a second wait on a
            # reduce-scatter copies its result again.
            with self._wait_lock:
                if not self._has_waited:
                    self._keeping_errors(lambda: self.pending.wait(*timeout))
                    self._has_waited = True
            self._complete()

    def _complete(self) -> None:
        """Run the steps and complete the future, unless another thread has begun to."""
        with self._lock:
            if self._finisher is not None:
                return
            self._finisher = threading.get_ident()
        try:
            if self._error is None:
                self._keeping_errors(self._run_steps)
        finally:
            with self._lock:
                self._has_result.set()
                source = self._source
            try:
                if source is not None:
                    self._resolve(source)
            finally:
                if self.after_finish is not None:
                    self.after_finish()
                    self.after_finish = None
                self._done.set()
                _in_background.discard(self)

    def _run_steps(self) -> None:
        self.pending.run_steps()
        if self._device is not None and self.needs_an_event:
            self._event = devices.current_stream(self._device).record_event()

    def _on_stream(self) -> Any:
        return devices.on_stream(*self._stream) if self._stream else contextlib.nullcontext()

    def _keeping_errors(self, action: Callable[[], object]) -> None:
        """Run ``action`` on the steps' stream, and keep any error for ``wait`` to raise."""
        try:
            with self._on_stream():
                action()
        except Exception as error:
            self._error = error
        except BaseException as error:
            # After an interrupt between two steps, the result cannot be trusted.
            self._error = DistCompatError(f"The collective was interrupted: {error!r}")
            raise

    def _resolve(self, future: Future[Any]) -> None:
        if self._error is not None:
            future.set_exception(self._error)
            return
        with self._on_stream():  # A future with a device records an event there.
            devices.set_result(future, self._results, self._device)

    def finish(self, seconds: float = 0) -> None:
        """Wait as ``wait`` does, but keep the call's error for whoever asks for its result."""
        if self._finisher == threading.get_ident():
            return  # This thread has finished it already, or is in a callback of its future.
        if not seconds:
            self._wait_and_complete()
        elif self._queue is None and not self._is_watched:
            # The timeout goes to the backend, since it replaces the group's and may be longer.
            self._wait_and_complete(timedelta(seconds=seconds))
        else:
            self._watch()
            if not self._done.wait(seconds):
                raise DistCompatError(
                    f"Operation timed out after {seconds:g} s. It is still in flight: another "
                    "rank may not have made the call yet."
                )
        self._done.wait()

    def wait_for_result(self) -> None:
        """Wait for the steps, but not for the callbacks, which may need a lock the caller holds."""
        if not self._is_watched:
            self._wait_and_complete()
        if self._future is None:
            self._done.wait()
        else:
            self._has_result.wait()
        self._follow_event()

    def _wait(self, seconds: float) -> None:
        self.finish(seconds)
        if self._error is not None:
            raise self._error
        self._follow_event()

    def _follow_event(self) -> None:
        if self._event is not None and self._device is not None:
            devices.current_stream(self._device).wait_event(self._event)

    def is_completed(self) -> bool:
        if not self._is_watched and not self._done.is_set():
            if self.pending.is_completed():
                self.finish()
            else:
                self._watch()
                self._done.wait(0.002)  # Long enough for a finished call that only needed a wait().
        return self._done.is_set() and (self._event is None or bool(self._event.query()))

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is None:
                self._source = devices.new_future(self._device)
                # C++ sees set_exception as a value. An error raised in a callback is a real error
                # to it, so the script gets a chained future.
                self._future = self._source.then(lambda done: done.value())
                if self.has_result:
                    self._resolve(self._source)
        self._watch()
        return self._future

    def get_future_result(self) -> Future[Any]:
        """Return a future of the backend's own result, which completes after the steps have run."""
        own: Future[Any] = self.pending.works[-1].get_future_result()
        self.get_future()
        assert self._source is not None
        return torch.futures.collect_all([self._source, own]).then(lambda _: own.value())


class OneThreadWork(HostWork):
    """A `HostWork` that uses no background thread, for results on a device with no streams.

    MPS crashes if two threads use it at once.
    """

    def finish(self, seconds: float = 0) -> None:
        if seconds and not self.has_result:
            self._wait_and_complete(timedelta(seconds=seconds))
        super().finish()

    def is_completed(self) -> bool:
        if self.pending.is_completed():
            self.finish()
        return self.has_result

    def get_future(self) -> Future[list[Tensor]]:
        self.finish()
        return super().get_future()


@atexit.register
def _finish_all() -> None:
    """Finish the collectives that are still in the background when the interpreter exits.

    gloo's destructor would wait for them too, but running a step that late aborts the process.
    """
    for work in list(_in_background):
        work.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_background.clear)

dynamo.never_trace(HostWork.is_completed, HostWork.get_future)
