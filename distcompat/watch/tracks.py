"""Names each of this rank's groups in the same way on all ranks, and keeps the group's logs."""

import hashlib
import re
import weakref
from collections import Counter
from collections.abc import Sequence

import torch

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.errors import name_ranks
from distcompat.faults.traits import traits_of
from distcompat.watch import sites
from distcompat.watch.history import Log
from distcompat.watch.recorder import GroupKey, Recorder
from distcompat.watch.snapshot import Call, Creation

_MOST_CREATIONS = 16


class GroupTracks:
    """Maps process groups to their logs.

    A group is named by its ranks, and by how many groups of those ranks came before it. torch's own
    name may differ between the group's ranks, or be shared with a sibling of the same split.
    """

    def __init__(self, recorder: Recorder, rank: int) -> None:
        self.rank = rank
        self._recorder = recorder
        self._named: Counter[str] = Counter()
        self._logs: weakref.WeakKeyDictionary[Group, dict[str, Log]] = weakref.WeakKeyDictionary()
        """Each group's logs, by device type.

        A call with no device, such as a barrier, uses the first.
        """
        self._traced: dict[tuple[int, ...], Log] = {}
        self._begun: Log | None = None
        self.created: dict[str, Creation] = {}

    def begin(self, members: Sequence[int], name: str, backend: str, is_world: bool) -> None:
        """Note that this rank has begun to create a group, which torch will call ``name``."""
        self._adopt_new_groups()
        text = "init_process_group" if is_world else f"new_group of {name_ranks(members)}"
        call = Call("creation", text, sites.here(), is_sync=True)
        self._begun = self._new_log(members, "default_pg" if is_world else name, call)
        if not is_world and re.fullmatch(r"[0-9]{1,9}", name):
            shares_keys = traits_of(backend).family == "gloo"
            latest = list(self.created.items())[1 - _MOST_CREATIONS :]
            self.created = {**dict(latest), name: Creation(self._begun.name, call, shares_keys)}

    def _new_log(self, members: Sequence[int], label: str, call: Call) -> Log:
        """Create the log of the next group of these ranks, with ``call`` as its first call."""
        ranks = _digest(members)
        self._named[ranks] += 1
        log = Log(f"{ranks}/{self._named[ranks]}", label, list(members))
        self._recorder.note(log, call)
        return log

    def bind(self, group: Group) -> None:
        """Start recording a group's calls. All of its ranks have been through the same set-up."""
        if group in self._logs:
            return
        self._logs[group] = logs = {}
        self._recorder.forget_groups()
        if not is_watchable(group):
            return
        members, first, self._begun = process_groups.members(group), self._begun, None
        if first is None or sorted(first.members) != sorted(members):
            first = self._new_log(members, "", Call("creation", "the group's creation"))
        first.members, first.label = members, _label(group)
        by_backend: dict[str, Log] = {}
        backends = process_groups.backends(group)
        for kind in sorted(backends, key=lambda kind: kind == "cpu"):
            backend = backends[kind]
            if backend not in by_backend:
                log = first
                if by_backend:  # Each backend has an order of its own.
                    log = Log(f"{first.name}/{kind}", f"{first.label} on {backend}", members)
                    self._recorder.note(log, Call("creation", "the group's creation"))
                log.backend, by_backend[backend] = backend, log
                counter = process_groups.call_counter(group, kind)
                if counter and traits_of(backend).counts_calls:
                    log.use_counter(counter)
            logs[kind] = by_backend[backend]
        weakref.finalize(group, self._release, list(by_backend.values())).atexit = False

    def _release(self, logs: list[Log]) -> None:
        self._recorder.forget_groups()
        for log in logs:
            log.release()

    def release(self, group: Group | None) -> None:
        """Drop the logs of a group that is being destroyed, or of all groups if it is None."""
        for one, logs in list(self._logs.items()):
            if group is None or one is group:
                self._release(list(logs.values()))
                logs.clear()

    def _adopt_new_groups(self) -> None:
        """Bind the groups whose creation we did not see, in the order in which they were made."""
        self._begun = None
        for group in process_groups.live_groups():
            self.bind(group)

    def _traced_log(self, replicas: tuple[int, ...]) -> Log:
        """Return the log for XLA's calls among these replicas.

        XLA has no communicators, so calls among the same replicas pair up, whatever their group.
        """
        if replicas not in self._traced:
            label = f"XLA ({name_ranks(replicas)})"
            log = Log(f"{_digest(replicas)}/xla", label, list(replicas), "xla")
            log.is_queued = log.is_traced = True
            self._recorder.note(log, Call("creation", "the start of the job"))
            self._traced[replicas] = log
        return self._traced[replicas]

    def log_for(self, group: GroupKey, device: torch.device | None) -> Log | None:
        """Return the log for a call on this group and device, or None if it is not watched."""
        if isinstance(group, tuple):
            return self._traced_log(group)
        found = process_groups.find(group)
        if found is not None and found not in self._logs and self._begun is None:
            self._adopt_new_groups()
        logs = self._logs.get(found) if found is not None else None
        if not logs:
            return None
        first = next(iter(logs.values()))
        if device is None:
            return first
        # A call on a device that has no backend is staged through the CPU's.
        log = logs.get(device.type) or logs.get("cpu", first)
        if device.type != "cpu" and device.type in logs:
            log.is_queued = not traits_of(log.backend).wait_blocks_host
        return log


def is_watchable(group: Group) -> bool:
    """Whether torch made the group, and the watch supports all of its backends.

    The ranks of a group made by hand may belong to another job, with another store.
    """
    names = process_groups.backends(group).values()
    return process_groups.is_made_by_torch(group) and all(map(is_watchable_backend, names))


def is_watchable_backend(name: str) -> bool:
    traits = traits_of(name)
    return traits.moves_data and not traits.is_traced and not traits.is_reconfigurable


def _digest(members: Sequence[int]) -> str:
    return hashlib.sha256(repr(sorted(members)).encode()).hexdigest()[:12]


def _label(group: Group) -> str:
    if group is process_groups.default_group():
        return "default_pg"
    name, _, description = process_groups.name_of(group).partition(" ")
    ranks = name_ranks(process_groups.members(group))
    return f"{description.strip(chr(39)) or name[:8]} ({ranks})"
