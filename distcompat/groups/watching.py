"""Starts and stops the watch with the default group, and registers each other group with it."""

import contextlib
import faulthandler
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from distcompat import xla
from distcompat.c10d import devices, process_groups
from distcompat.c10d.process_groups import Group
from distcompat.environment import backend_string
from distcompat.faults import catalogue
from distcompat.faults.traits import traits_of
from distcompat.groups import exiting
from distcompat.groups.report_file import ReportFile
from distcompat.groups.services import Services
from distcompat.integrations import optimizers
from distcompat.intercept.changes import Change, Narrowing
from distcompat.intercept.creation import Request
from distcompat.intercept.ledger import Patch
from distcompat.probe.result import situations
from distcompat.watch import last_words
from distcompat.watch.findings import Results
from distcompat.watch.recorder import GroupKey
from distcompat.watch.tracks import is_watchable, is_watchable_backend
from distcompat.watch.watch import Watch

if TYPE_CHECKING:
    from distcompat.groups.replica_watches import ReplicaWatches

_LOCK = threading.Lock()
_REASON = "to watch that the ranks stay in step"
_PATIENCE = 60.0


class Watching:
    """Connects the watch to the creation, change and destruction of process groups."""

    def __init__(
        self, services: Services, results: Results, report: Callable[[], dict[str, Any]]
    ) -> None:
        self._services = services
        self._results = results
        self._report = report
        self._watch: Watch | None = None
        self._replicas: ReplicaWatches | None = None
        forget = weakref.WeakMethod(self._forget)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: (method := forget()) and method())

    @property
    def replicas(self) -> "ReplicaWatches":
        """The watches of XLA's replicas, created on first use. Several threads may ask at once."""
        from distcompat.groups.replica_watches import ReplicaWatches

        with _LOCK:
            if self._replicas is None:
                self._replicas = ReplicaWatches(self._services, self._results, lambda: self._watch)
            return self._replicas

    def _forget(self) -> None:
        """Drop the watch in a forked child, which has none of its threads and is not the rank."""
        self._watch = self._replicas = None
        self._services.registry.recorder.start(None)

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        """Stop the watch if the block raises, so that its error never fails the job."""
        try:
            yield
        except Exception as error:
            if self._watch:
                self._watch.give_up(error)

    @contextlib.contextmanager
    def creating(self, request: Request, name: str) -> Iterator[None]:
        """Watch the creation of a group, from the start of ``init_process_group`` or ``new_group``.

        Every rank enters this, even one that is not in the new group.
        """
        if request.rank is not None and process_groups.is_named_by_torch(name):
            with self._harmlessly():
                self._begin(request, request.rank, name)
        elif self._watch and not name.startswith("distcompat"):
            self._watch.observer.has_other_groups |= request.rank is not None
        try:
            with self._services.registry.recorder.making_a_group():
                yield
        except BaseException as error:
            if process_groups.default_group() is None:
                self._end("could not init", error)
                self.leave()
            raise

    def _begin(self, request: Request, rank: int, name: str) -> None:
        """Start the watch if this is the default group, and record the group's creation."""
        world, backends = process_groups.default_group(), backend_string.names(request.backend)
        is_traced = any(traits_of(backend).is_traced for backend in backends)
        if world is None:
            self.leave()
            # MPI's ranks learn their numbers only from the group.
            has_store = all(traits_of(backend).has_store for backend in backends)
            if has_store and (is_traced or all(map(is_watchable_backend, backends))):
                self._start(rank, request.size, request.store)
        # On XLA each rank may create only its own subgroups, since that waits for nobody.
        if self._watch and (world is None or (request.ranks and not is_traced)):
            members = request.ranks or range(request.size)
            self._watch.tracks.begin(members, name, request.backend, is_world=world is None)

    def _start(self, rank: int, size: int, store: Any) -> None:
        """Start this process's watch unless it is off, and on rank 0 the report file too."""
        services = self._services
        if process_groups.has_a_world_for_each_thread():
            return
        if rank == 0 and services.settings().report:
            self._keep_report(services.settings().report)
        if services.settings().watch == "off":
            return
        exiting.at_exit(services.ledger, _REASON, self._at_exit)
        services.when_destroying(_REASON, self._destroying)
        if __name__ not in services.ledger:
            services.ledger.record(__name__, Patch("threads", _REASON, self.leave))
        recorder = services.registry.recorder
        self._watch = Watch(recorder, rank, size, services.settings(), self._results)
        self._watch.start(store)

    def _keep_report(self, path: str) -> None:
        """Write the report at each finding, when the default group is destroyed, and at exit."""
        services, reason = self._services, "to write DISTCOMPAT_REPORT"
        file = ReportFile(path, self._report, self._results, services.warn)
        self._results.on_finding = file.write
        self._results.hosts.setdefault(0, socket.gethostname())

        def destroying(group: Group | None, destroy: Callable[[], None]) -> None:
            if group is None or group is process_groups.default_group():
                self._results.on_finding()  # Write now, while the verdicts can still be read.
            destroy()

        services.when_destroying(reason, destroying)
        exiting.at_exit(services.ledger, reason, lambda: self._results.on_finding())

    def created(self, group: Group) -> None:
        """Start recording a group's calls. Each of its ranks calls this after its set-up."""
        with self._harmlessly():
            is_world = group is process_groups.default_group()
            is_traced = _is_traced(group)
            if is_world and not (is_watchable(group) or is_traced):
                self.leave(says_goodbye=False)
            elif is_world and not self._watch:
                has_store = process_groups.read_info(group).has_store
                store = process_groups.store(group) if has_store else None
                self._start(group.rank(), group.size(), store)
            if self._watch and self._watch.is_on:
                if is_watchable(group):
                    with self._services.ledger.all_or_nothing():
                        self._patch(group)
                self._watch.tracks.bind(group)
                if is_world:
                    self._learn_of_world(self._watch)
            if is_world and is_traced and xla.MODEL in sys.modules:
                self.replicas.current()  # A replica that is a thread starts its own.

    def _patch(self, group: Group) -> None:
        """Install the wrappers and hooks that record a group's calls and the optimizer's steps."""
        services = self._services

        def capture_begin(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._watch:
                self._watch.observer.replays = True
            original(*args, **kwargs)

        optimizers.before_each_step(services.ledger, _REASON, self._before_step)
        services.methods.record_monitored_barrier(type(group), _REASON)
        for device, backend in process_groups.backends(group).items():
            services.patch_all(group, device, _REASON, only_records=True)
            if graph := devices.graph_class(device):
                services.ledger.wrap(graph, "capture_begin", _REASON, capture_begin)
            if traits_of(backend).aborts_on_a_longer_message and last_words.dump_on_abort():
                services.ledger.record(
                    "faulthandler", Patch("faulthandler", _REASON, faulthandler.disable)
                )

    def _before_step(self, optimizer: Any) -> None:
        watch = self._watch
        try:
            if watch and watch.is_on and watch.size > 1:
                watch.observer.replicas.before_step(optimizer)
        except Exception as error:
            if watch:
                watch.give_up(error)

    def check(self, group: Group | None, uses_xla: bool) -> None:
        """Raise `MismatchError` on every rank of the group if their calls or replicas differ."""
        group = process_groups.default_group() if group is None else group
        watch, patience = self._watch, _PATIENCE
        key: GroupKey = id(group)
        if group is None or _is_traced(group):
            watch = self.replicas.current() if uses_xla else None
            replicas = range(watch.size if watch else 0)
            key = tuple(replicas if group is None else sorted(process_groups.members(group)))
        else:
            # A rank that has not arrived may be waiting for this one in a collective, so give up
            # before that collective times out.
            patience = min(patience, process_groups.timeout_of(group) / 2)
        log = watch.tracks.log_for(key, None) if watch and watch.is_on else None
        if watch is None or log is None:
            return
        patience = self._services.settings().timeout or patience
        if not watch.check(log, patience):
            self._services.warn(
                f"Not every rank came to distcompat.check() within {patience:g} s, so the ranks "
                "were not compared. Call it on all ranks. DISTCOMPAT_TIMEOUT allows more time.",
                True,
            )

    def _learn_of_world(self, watch: Watch) -> None:
        """Give the watch the job's token, and the known hangs that its versions may have."""
        world = self._services.job.world
        config = world.config if world else None
        if world and config:
            found = [
                situation
                for device, backend in world.backends.items()
                for situation in situations(config, backend, device)
            ]
            watch.known_hangs = tuple(
                f"Known hang {fault.id}: {fault.symptom} {fault.cure}"
                for fault in catalogue.hangs(found)
            )
        watch.token = (world and world.token) or "unagreed"

    def _destroying(self, group: Group | None, destroy: Callable[[], None]) -> None:
        """Call ``destroy``, and stop the watch only afterwards, in case this rank hangs there."""
        world = process_groups.default_group()
        is_world = group is None or group is world
        if not self._watch or world is None:
            return destroy()
        # Keep the store alive: if this rank hosts it, the server ends with its last reference.
        store = process_groups.store(world) if self._watch.has_store else None
        with self._harmlessly():
            if is_world:
                self._end("has called destroy_process_group", _current_error())
            self._watch.tracks.release(None if is_world else group)
        del world
        try:
            return destroy()
        finally:
            if is_world:
                self.leave()
            del store

    def _end(self, how: str, error: BaseException | None) -> None:
        if self._watch:
            self._watch.observer.end(how, error)

    def _at_exit(self) -> None:
        with self._harmlessly():
            error = _current_error()
            has_raised = error is not None and not isinstance(error, SystemExit)
            self._end("has raised" if has_raised else "has exited", error)
        self.leave()

    def changing(self, change: Change) -> None:
        """Tell the watch of a group's change. Stop it if the default group shrinks.

        Shrinking gives the ranks new numbers, which the watch cannot follow.
        """
        if self._watch:
            self._watch.observer.has_other_groups = True
            is_world = change.parent is process_groups.default_group()
            if is_world and isinstance(change, Narrowing) and change.ends_parent:
                self.leave(says_goodbye=False)
                self._results.limit = "the default group has been shrunk"

    def leave(self, says_goodbye: bool = True) -> None:
        """Stop this process's watch, if it has one."""
        with self._harmlessly():
            if self._watch:
                self._watch.leave(says_goodbye)
                self._watch.tracks.release(None)
        self._watch = None


def _is_traced(group: Group) -> bool:
    names = process_groups.backends(group).values()
    return process_groups.is_made_by_torch(group) and any(traits_of(n).is_traced for n in names)


def _current_error() -> BaseException | None:
    """Return the error that is being handled, or the uncaught one that is ending the process.

    In an interactive session the last uncaught error does not count, since it ended nothing.
    """
    is_interactive = hasattr(sys, "ps1")
    uncaught = None
    if not is_interactive and exiting.is_exiting():
        uncaught = vars(sys).get("last_value")
    return sys.exc_info()[1] or uncaught
