"""The watch on XLA: finds each replica's watch, and records the traced calls in it.

A replica with a process of its own uses that process's watch, which needs a process group. Where
replicas are threads, as on a CPU or an older TPU, each gets a watch of its own.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from distcompat.c10d import process_groups, stores
from distcompat.groups import exiting
from distcompat.groups.services import Services
from distcompat.intercept.ledger import Patch
from distcompat.watch import sites
from distcompat.watch.findings import Results
from distcompat.watch.recorder import Recorder
from distcompat.watch.watch import Watch
from distcompat.xla import runtime
from distcompat.xla.outlines import Traced

_REASON = "to watch that XLA's replicas stay in step"

_UNDER_SPMD = (
    "Under SPMD the compiler adds XLA's collectives, so none of them is probed, repaired, verified "
    "or watched."
)
_NOT_VERIFIED = "On XLA no result can be verified."


class ReplicaWatches:
    def __init__(
        self, services: Services, results: Results, of_process: Callable[[], Watch | None]
    ) -> None:
        self._services = services
        self._results = results
        self._of_process = of_process
        self._of_threads: dict[str, Watch] = {}
        """The watch of each replica that is a thread, by its device."""
        self._store, self._address = stores.in_process()

    def current(self, device: torch.device | None = None) -> Watch | None:
        """Return the watch of a device's replica, or by default of this thread's."""
        size = runtime.size()
        if size == 1 or size != runtime.real_size():
            return None
        if runtime.local_replicas() == 1:
            watch = self._of_process()
        else:
            watch = self._of_thread(str(device or runtime.device()), size)
        return watch if watch and watch.is_on and watch.size == size else None

    def _of_thread(self, device: str, size: int) -> Watch | None:
        """Return the watch of a replica that is a thread, starting it if this is that thread."""
        if device in self._of_threads or self._services.settings().watch == "off":
            return self._of_threads.get(device)
        if device != runtime.device() or not sites.callers(sys._getframe()):
            return None  # This is not the replica's own thread. It may be autograd's.
        world = process_groups.default_group()
        if runtime.local_replicas() == size:
            store, address = self._store, self._address
        elif world is not None and world.size() == size:
            store, address = process_groups.store(world), None
        else:
            return None
        services, thread = self._services, threading.get_ident()
        exiting.at_exit(services.ledger, _REASON, self._leave)
        if __name__ not in services.ledger:
            services.ledger.record(__name__, Patch("threads", _REASON, self._leave))
        watch = Watch(Recorder(), runtime.rank(), size, services.settings(), self._results, thread)
        self._of_threads[device], watch.token = watch, "threads"
        watch.start(store, address)
        return watch

    def unavailable(self) -> list[str]:
        """Return a sentence for each thing that distcompat cannot do for these replicas."""
        if runtime.is_spmd():
            return [_UNDER_SPMD]
        limit = self._results.limit
        if self._services.settings().watch == "off":
            limit = "it is turned off"
        elif runtime.size() > 1 and not (limit or self._of_threads or self.current()):
            limit = "they have no process group"
        if limit:
            return [_NOT_VERIFIED, f"The watch cannot compare the replicas, because {limit}."]
        return [_NOT_VERIFIED, "The watch compares the replicas' calls, but not their parameters."]

    def _leave(self) -> None:
        for watch in list(self._of_threads.values()):
            watch.leave()

    def record(self, read: Callable[[], Traced | None], call: Callable[[], Any]) -> Any:
        """Make a call and record it. An error in the recording must never reach the script."""
        try:
            traced = read()
        except Exception:
            traced = None  # The call itself will say what is wrong with its arguments.
        watch = self._watch_for(traced) if traced else None
        if traced is None or watch is None:
            return call()
        return watch.recorder.trace((tuple(traced.replicas), *traced.outline), call)

    def _watch_for(self, traced: Traced) -> Watch | None:
        """Return the watch in which to record a call, or None if it cannot be recorded."""
        device = traced.outline.device
        try:
            watch = self.current(device if isinstance(device, torch.device) else None)
        except Exception as error:
            self._results.limit = f"it could not start on XLA ({type(error).__name__})"
            return None
        if watch is None:
            return None
        if _is_for_dynamo(sys._getframe()):
            watch.observer.replays = True
            return None
        is_renumbered = runtime.local_replicas() == 1 and watch.rank != runtime.rank()
        if is_renumbered and len(traced.replicas) < watch.size:
            # A TPU numbers its replicas by the topology, and a launcher its ranks by the host.
            watch.observer.omits_tracks = True
            return None
        return watch


def _is_for_dynamo(frame: FrameType) -> bool:
    """Return whether torch.compile is tracing this graph, and will replay it without tracing."""
    return any(
        one.f_code.co_filename.endswith("dynamo_bridge.py") for one in sites.frames_from(frame)
    )
