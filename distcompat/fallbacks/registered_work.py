"""Waiting for a functional collective's Work, which torch keeps out of Python's sight."""

import weakref
from datetime import timedelta
from typing import Any

from torch import Tensor

from distcompat.c10d import devices, work_registry
from distcompat.errors import UnsupportedError
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.work import QueuedWork

_not_waited_for: "weakref.WeakValueDictionary[int, RegisteredWork]" = weakref.WeakValueDictionary()
"""By the address of the storage's object."""


class RegisteredWork:
    """The Works that torch keeps under the storage of a result. ``wait_tensor`` takes them away.

    This does not keep that storage alive. While a call is in flight, the backend does.
    ``is_ours``: the script never sees the result, and so will not wait for it.
    """

    def __init__(self, result: Tensor, is_ours: bool = False) -> None:
        self._is_ours, self._device = is_ours, result.device
        self._storage = weakref.ref(result.untyped_storage())
        self._is_taken = False
        self._taken_on: Any = None

    @classmethod
    def of(cls, result: Tensor) -> "RegisteredWork":
        """Return the one for a result that the script will wait for."""
        storage = result.untyped_storage()
        work = _not_waited_for.get(storage._cdata)
        if work is None or work._storage() is not storage:
            work = _not_waited_for[storage._cdata] = cls(result)
        return work

    @staticmethod
    def note_wait(tensor: Tensor) -> None:
        """Note that ``wait_tensor`` has put the current stream after this tensor's calls."""
        if work := _not_waited_for.pop(tensor.untyped_storage()._cdata, None):
            work._is_taken, work._taken_on = True, devices.current_stream(work._device)

    def wait(self, *timeout: timedelta) -> None:
        storage, stream = self._storage(), devices.current_stream(self._device)
        if self._is_taken and self._taken_on != stream:
            stream.wait_stream(self._taken_on)
        if self._is_taken or storage is None:
            return
        if not work_registry.wait(storage):
            self._wait_for_another_thread(stream)
        self._is_taken, self._taken_on = True, stream
        if stream is not None and not self._is_ours:
            # The script's own wait_tensor would now do nothing, and it may be on another stream.
            rest = QueuedWork.up_to_now(Pending(), [], stream, self._device)
            work_registry.register(work_registry.tensor_on(storage), rest)

    def _wait_for_another_thread(self, stream: Any) -> None:
        if stream is None:
            raise UnsupportedError(
                "This call needs a fallback that must wait for the group's latest functional "
                "collective, but this torch lets only the thread that made that one wait for it. "
                "Call wait_tensor on its result in that thread first."
            )
        devices.stream_module(self._device.type).synchronize(self._device)
