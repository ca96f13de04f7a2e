"""Keeping a fallback in the order in which the backend runs a group's calls.

NCCL and MPI run a group's calls one after another, and scripts lean on that: they chain async calls
with no wait between. A fallback may have a step before the backend's call (scale, widen, copy) and
a step after it (divide, narrow, copy back), and the backend orders neither. One rule does:

    When a repaired collective returns, distcompat has nothing left to do.

So the step before first waits for the group's latest calls, which `Order` remembers, and the step
after is run or queued at once, by `finish`. Every later call then follows with no help.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from distcompat.c10d import devices, user_code
from distcompat.errors import UnsupportedError
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.registered_work import RegisteredWork
from distcompat.faults.traits import BackendTraits


class _Latest(NamedTuple):
    work: Any
    """None if the call itself is on the stream."""
    stream: Any
    """The one that was current at the call. None on a CPU."""


class Order:
    """The latest calls of one group on one device type, whichever thread made them.

    ``orders_sends``: the backend also runs a single send or recv in its turn.
    """

    def __init__(self, traits: BackendTraits, orders_sends: bool = False) -> None:
        self._traits = traits
        self.orders_sends = orders_sends
        self.is_batching = False
        self._batch_device: torch.device | None = None
        self._is_captured = False
        self.forget()

    def forget(self) -> None:
        """Call this at each end of a graph capture, across which nothing can be waited for."""
        # Two, since XCCL does not put a sync call after the async ones.
        self._async: _Latest | None = None
        self._sync: _Latest | None = None
        self._steps: Any = None
        """The stream that has a step after, until a later call stands for that step."""

    def native(
        self,
        device: torch.device,
        is_p2p: bool,
        is_async: bool,
        call: Callable[..., Any],
        *args: Any,
    ) -> Any:
        """Make a call that needs no repair, on the caller's stream, and return its Work."""
        self.follow_steps(device)
        work = call(*args)
        if is_p2p and not self.covers_sends:
            return work
        if work is not None and device.type == "cpu" and not self._traits.catalogue_decides:
            work = self._waited_for_once(work)
        self.remember(work, device, is_async)
        return work

    @property
    def covers_sends(self) -> bool:
        return self.orders_sends or self.is_batching

    def _waited_for_once(self, work: Any) -> Any:
        """A Work with no future may copy its result at every wait, as gloo's reduce-scatter does.

        The script may have changed that result by the time of our wait, so it gets a Work of ours.
        """
        if self.is_batching or Pending([work]).futures() is not None:
            return work
        return HostWork(Pending([work]), [], queue=self)

    def remember(self, work: Any, device: torch.device, is_async: bool) -> None:
        """Note a call that the backend has been given. It stands for those that it follows."""
        if self.is_batching:  # Only the batch's own Work means anything.
            self._batch_device = device
            return
        latest = _Latest(work, self._current_stream(device))
        if is_async and work is not None:
            self._async, self._steps = latest, None
        else:
            self._sync = latest
        if self._traits.orders_sync_calls and latest is self._sync:
            self._async = self._steps = None
        elif self._traits.orders_sync_calls:
            self._sync = None
        if type(work) is HostWork:
            work.after_finish = lambda: self._release(work)

    def remember_steps(self, stream: Any) -> None:
        """Note the stream on which a step after has been queued."""
        self._steps = stream

    def end_batch(self, work: Any) -> None:
        device, self._batch_device, self.is_batching = self._batch_device, None, False
        if device is not None:
            self.remember(work, device, is_async=True)

    def _release(self, work: HostWork) -> None:
        """Let go of a finished Work, which holds a fallback's scratch memory."""
        if self._async is not None and self._async.work is work:
            self._async = None
        if self._sync is not None and self._sync.work is work:
            self._sync = None

    def follow_steps(self, device: torch.device) -> None:
        """Put the caller's stream after the last step, if the script has changed streams since."""
        if self._steps is None:
            return
        current = self._current_stream(device)  # At the edge of a capture, this forgets them.
        if self._steps is not None and self._steps != current:
            current.wait_stream(self._steps)

    def wait(self, device: torch.device) -> None:
        """Put the caller after all the group's calls. That blocks the host where ``wait`` does."""
        current = self._current_stream(device)
        self.follow_steps(device)
        # A future's callback may make another call while this thread waits.
        while latest := self._async or self._sync:
            if current is None:
                _wait_on_the_host(latest.work)
            else:
                _wait_on_a_stream(latest, current, device)
            if self._async is latest:
                self._async = None
            elif self._sync is latest:
                self._sync = None

    def _current_stream(self, device: torch.device) -> Any:
        stream = devices.current_stream(device)
        if stream is not None and devices.is_capturing(device.type) != self._is_captured:
            self._is_captured = not self._is_captured
            self.forget()
        return stream


def _wait_on_a_stream(latest: _Latest, current: Any, device: torch.device) -> None:
    if latest.work is not None:
        # On the call's own stream: a wait lets the allocator reuse the call's tensors there.
        with devices.on_stream(latest.stream, device):
            _wait_for(latest.work)
    if latest.stream != current:
        current.wait_stream(latest.stream)


def _wait_on_the_host(work: Any) -> None:
    # With its future done, this thread may be running its callbacks, which its wait would wait for.
    if work is None or _has_result(work):
        return
    refuse_to_block_a_backend()
    _wait_for(work)


def _has_result(work: Any) -> bool:
    if isinstance(work, HostWork):
        return work.has_result
    return Pending([work]).has_futures_done()


def _wait_for(work: Any) -> None:
    if isinstance(work, HostWork):
        work.wait_for_result()
    elif isinstance(work, RegisteredWork):
        work.wait()  # Its error would be raised nowhere else.
    else:
        with contextlib.suppress(Exception):  # The script's own wait will raise it.
            work.wait()


def refuse_to_block_a_backend() -> None:
    """Raise on a backend's own thread, which would wait for a call that only it can make."""
    if user_code.is_in_a_callback():
        raise UnsupportedError(
            "This call needs a fallback that must wait for the backend, but it is made from a "
            "future's callback, on the backend's own thread, where that wait would never end. Make "
            "it from one of the script's threads, or with an op, dtype and layout that need none."
        )
