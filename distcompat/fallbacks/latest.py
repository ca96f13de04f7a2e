"""Waits for an earlier call of the script's, without changing what the script sees of that call.

The only way to order something after a Work is its ``wait``, which has two side effects: NCCL
releases the call's tensors, and ``wait_tensor`` no longer finds the Work. This module makes up for
both, by ``record_stream`` and by registering the Work again.
"""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import arguments, devices, user_code, work_registry
from distcompat.errors import UnsupportedError
from distcompat.fallbacks import layout
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.work import QueuedWork

not_waited_for: "weakref.WeakValueDictionary[Any, Latest]" = weakref.WeakValueDictionary()
"""The tracked calls, by the ``id`` of the Work or, for a functional collective, `storage_key`."""


class Latest:
    """A tracked call in flight. Once the script has waited for it, only an event is kept.

    If ``work`` is None, this stands for all that is now queued on the current stream. ``given``
    holds the call's arguments, or just its tensors, with the outputs first.
    """

    def __init__(self, device: torch.device, work: Any = None, given: Sequence[Any] = ()) -> None:
        self.device, self.work, self._given = device, work, given
        self._end: tuple[Any, Any] | None = None
        if work is None:
            self.note_wait()
        else:
            not_waited_for[id(work)] = self

    def note_wait(self) -> None:
        """Record that the current stream is now ordered after the call, and release its tensors."""
        if (stream := devices.current_stream(self.device)) is not None:
            self._end = stream, stream.record_event()
        self.work, self._given = None, ()

    def follow(self) -> None:
        """Order the caller after the call. This blocks the host if the backend's ``wait`` does."""
        work, given, stream = self.work, self._given, devices.current_stream(self.device)
        if work is not None:
            self._wait(work, given, stream)
        elif self._end is not None and self._end[0] != stream:
            stream.wait_event(self._end[1])

    def _wait(self, work: Any, given: Sequence[Any], stream: Any) -> None:
        if stream is None:
            # Do not wait for a call that has its result. This thread may be running the future's
            # callbacks, and the wait would wait for those.
            if _has_result(work):
                return
            refuse_to_block_a_backend()
        if isinstance(work, HostWork):
            work.wait_for_result()
            return
        registered = work_registry.size()
        with contextlib.suppress(Exception):  # The script's own wait will raise it.
            work.wait()
        layout.record_stream(arguments.tensors_in(given), self.device)
        if work_registry.size() < registered:
            for output in arguments.tensors_in(given[:1]):
                work_registry.register(output, work)


class LatestFunctional(Latest):
    """A tracked functional collective, whose Work torch keeps under the storage of its result.

    Storages are held by weak references, since the backend keeps them alive while the call is in
    flight. ``is_ours`` says that the script never sees the result, and so will not wait for it.
    """

    def __init__(self, result: Tensor, inputs: Sequence[Tensor], is_ours: bool = False) -> None:
        self.device, self._end, self._is_ours = result.device, None, is_ours
        self.work = weakref.ref(result.untyped_storage())
        self._given = [weakref.ref(tensor.untyped_storage()) for tensor in (result, *inputs)]
        self._sharing: Iterable[Latest] = ()
        """Other groups' calls on this storage. One ``wait_tensor`` waits for them all."""
        earlier = not_waited_for.get(key := storage_key(result))
        if isinstance(earlier, LatestFunctional) and earlier.work == self.work:
            self._sharing = weakref.WeakSet([earlier, *earlier._sharing])
        not_waited_for[key] = self

    def note_wait(self) -> None:
        super().note_wait()
        for latest in self._sharing:
            latest._end, latest.work = self._end, None

    def wait(self, *timeout: object) -> None:
        """Wait for the call, so that this object can be used as a Work in a `Pending`."""
        self.follow()

    def _wait(self, work: Any, given: Sequence[Any], stream: Any) -> None:
        if (storage := work()) is None:
            return
        used = [work_registry.tensor_on(alive) for ref in given if (alive := ref()) is not None]
        if not work_registry.wait(storage):
            _wait_for_another_thread(self.device)
        self.note_wait()
        layout.record_stream(used, self.device)
        if stream is not None and not self._is_ours:
            # Our wait has unregistered the Work, so the script's own wait_tensor, which may be on
            # another stream, would do nothing. Give it an event to wait for.
            work_registry.register(
                used[0], QueuedWork.up_to_now(Pending(), [], stream, self.device)
            )


def storage_key(tensor: Tensor) -> tuple[int]:
    return (tensor.untyped_storage()._cdata,)


def _has_result(work: Any) -> bool:
    if isinstance(work, HostWork):
        return work.has_result
    return Pending([work]).has_futures_done()


def _wait_for_another_thread(device: torch.device) -> None:
    """Synchronize the device, to wait for a functional collective that another thread made.

    Before torch 2.13, ``wait_tensor`` finds only the calling thread's Works. Raises
    `UnsupportedError` on a device with no streams.
    """
    if (module := devices.stream_module(device.type)) is None:
        raise UnsupportedError(
            "This call needs a fallback that must wait for the group's latest functional "
            "collective, but this torch lets only the thread that made that one wait for it. "
            "Call wait_tensor on its result in that thread first."
        )
    module.synchronize(device)


def refuse_to_block_a_backend() -> None:
    """Raise `UnsupportedError` in a future's callback, where waiting for the backend would hang.

    A callback runs on the backend's own thread, which is the one that has to make the call.
    """
    if user_code.is_in_a_callback():
        raise UnsupportedError(
            "This call needs a fallback that must wait for the backend, but it is made from a "
            "future's callback, on the backend's own thread, where that wait would never end. Make "
            "it from one of the script's threads, or with an op, dtype and layout that need none."
        )
