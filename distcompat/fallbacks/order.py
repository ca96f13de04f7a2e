"""Keeps a fallback in the order in which the backend runs a group's calls.

NCCL and MPI run a group's calls one after another, and scripts rely on that: they chain async calls
with no wait between them. A fallback may have a step before the backend's call (scale, widen, copy)
and a step after it (divide, narrow, copy back). The backend orders neither step, so we keep one
rule:

    When a repaired collective returns, distcompat has nothing left to do.

The step before first waits for the group's latest calls, which `Order` remembers. The step after is
run or queued at once, by `finish`. Later calls are then ordered by the backend alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distcompat.c10d import devices
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.latest import Latest
from distcompat.fallbacks.pending import Pending
from distcompat.faults.traits import BackendTraits


class Order:
    """Tracks the latest calls of one group on one device type, whichever thread made them.

    ``orders_sends`` says that the backend also orders a send or recv that is not in a batch.
    """

    def __init__(self, traits: BackendTraits, orders_sends: bool = False) -> None:
        self._traits = traits
        self.orders_sends = orders_sends
        self.is_batching = False
        self._batch_device: torch.device | None = None
        self._batch_given: list[Any] = []
        self._is_captured = False
        self.forget()

    def forget(self) -> None:
        """Forget the tracked calls.

        Call this when a graph capture begins or ends, since a call on one side of that boundary
        cannot be waited for from the other.
        """
        # Async and sync calls are tracked apart, since XCCL does not order a sync call after the
        # async ones.
        self._async: Latest | None = None
        self._sync: Latest | None = None
        self._steps: Latest | None = None
        """The latest step after a call, kept until a later call is known to be ordered after it."""

    def native(
        self,
        device: torch.device,
        is_p2p: bool,
        is_async: bool,
        call: Callable[..., Any],
        given: Sequence[Any],
    ) -> Any:
        """Make a call that needs no repair as ``call(*given)``, track it, and return its Work."""
        self.follow_steps(device)
        work = call(*given)
        if is_p2p and not self.covers_sends:
            return work
        if work is not None and device.type == "cpu" and not self._traits.catalogue_decides:
            work = self._waited_for_once(work)
        self.remember(work, device, is_async, given)
        return work

    @property
    def covers_sends(self) -> bool:
        return self.orders_sends or self.is_batching

    def _waited_for_once(self, work: Any) -> Any:
        """Wrap a Work that has no future, so that the backend's ``wait`` runs only once.

        Such a Work may copy its result out at every wait, as gloo's reduce-scatter does
        (gloo-reduce-scatter-no-future). Our later wait would then overwrite whatever the script has
        written to the result since its own.
        """
        if self.is_batching or Pending([work]).futures() is not None:
            return work
        return HostWork(Pending([work]), [], queue=self)

    def remember(
        self, work: Any, device: torch.device, is_async: bool, given: Sequence[Any] = ()
    ) -> None:
        """Track a call that the backend has been given, in place of those it is ordered after.

        If ``work`` is None, the call is on the current stream. ``given`` holds the call's
        arguments, or just its tensors.
        """
        if self.is_batching:  # Inside a batch, only the Work of the whole batch can be waited for.
            self._batch_device = device
            self._batch_given += given
            return
        self._notice_a_capture(device)
        latest = work if isinstance(work, Latest) else Latest(device, work, given)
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

    def remember_steps(self, device: torch.device) -> None:
        """Record that a fallback's step after has just been queued on the current stream."""
        self._steps = Latest(device)

    def end_batch(self, work: Any) -> None:
        """End a batch, and track its Work as one async call if the batch held any calls."""
        device, given = self._batch_device, self._batch_given
        self._batch_device, self._batch_given, self.is_batching = None, [], False
        if device is not None:
            self.remember(work, device, True, [given])

    def _release(self, work: HostWork) -> None:
        """Drop the reference to a finished Work, which holds a fallback's scratch memory."""
        if self._async is not None and self._async.work is work:
            self._async = None
        if self._sync is not None and self._sync.work is work:
            self._sync = None

    def follow_steps(self, device: torch.device) -> None:
        """Make the current stream wait for the latest step, if that was queued on another one."""
        if self._steps is not None:
            self._notice_a_capture(device)
        if (steps := self._steps) is not None:
            steps.follow()

    def wait(self, device: torch.device) -> None:
        """Wait for the group's tracked calls. This blocks the host if the backend's wait does."""
        self._notice_a_capture(device)
        self.follow_steps(device)
        # This is a loop because a future's callback may make another call while this thread waits.
        while latest := self._async or self._sync:
            latest.follow()
            if self._async is latest:
                self._async = None
            elif self._sync is latest:
                self._sync = None

    def _notice_a_capture(self, device: torch.device) -> None:
        if devices.is_capturing(device.type) != self._is_captured:
            self._is_captured = not self._is_captured
            self.forget()
