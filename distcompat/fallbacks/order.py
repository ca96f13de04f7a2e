"""Keeping a fallback in the order in which the backend runs a group's calls.

NCCL and MPI run a group's calls one after another, and scripts lean on that: they chain async calls
with no wait between. A fallback may have a step before the backend's call (scale, widen, copy) and
a step after it (divide, narrow, copy back), and the backend orders neither. One rule does:

    When a repaired collective returns, distcompat has nothing left to do.

So the step before first waits for the group's latest calls, which `Order` remembers, and the step
after is run or queued at once, by `finish`. Every later call then follows with no help.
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
    """The latest calls of one group on one device type, whichever thread made them.

    ``orders_sends``: the backend also runs a single send or recv in its turn.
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
        """Call this at each end of a graph capture, across which nothing can be waited for."""
        # Two, since XCCL does not put a sync call after the async ones.
        self._async: Latest | None = None
        self._sync: Latest | None = None
        self._steps: Latest | None = None
        """The last step after, until a later call stands for it."""

    def native(
        self,
        device: torch.device,
        is_p2p: bool,
        is_async: bool,
        call: Callable[..., Any],
        given: Sequence[Any],
    ) -> Any:
        """Make a call that needs no repair, with the arguments ``given``, and return its Work."""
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
        """A Work with no future may copy its result at every wait, as gloo's reduce-scatter does.

        The script may have changed that result by the time of our wait, so it gets a Work of ours.
        """
        if self.is_batching or Pending([work]).futures() is not None:
            return work
        return HostWork(Pending([work]), [], queue=self)

    def remember(
        self, work: Any, device: torch.device, is_async: bool, given: Sequence[Any] = ()
    ) -> None:
        """Note a call that the backend has been given. It stands for those that it follows.

        With no ``work``, it is on the current stream. ``given``: its arguments, or its tensors.
        """
        if self.is_batching:  # Only the batch's own Work means anything.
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
        """Note that a step after has just been queued on the current stream."""
        self._steps = Latest(device)

    def end_batch(self, work: Any) -> None:
        device, given = self._batch_device, self._batch_given
        self._batch_device, self._batch_given, self.is_batching = None, [], False
        if device is not None:
            self.remember(work, device, True, [given])

    def _release(self, work: HostWork) -> None:
        """Let go of a finished Work, which holds a fallback's scratch memory."""
        if self._async is not None and self._async.work is work:
            self._async = None
        if self._sync is not None and self._sync.work is work:
            self._sync = None

    def follow_steps(self, device: torch.device) -> None:
        """Put the caller's stream after the last step, if the script has changed streams since."""
        if self._steps is not None:
            self._notice_a_capture(device)
        if (steps := self._steps) is not None:
            steps.follow()

    def wait(self, device: torch.device) -> None:
        """Put the caller after all the group's calls. That blocks the host where ``wait`` does."""
        self._notice_a_capture(device)
        self.follow_steps(device)
        # A future's callback may make another call while this thread waits.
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
