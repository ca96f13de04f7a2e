"""Choosing a rank's backend and device, and meeting the other ranks. Only in the doctor's child."""

import os
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous as find_store

from distcompat.c10d import backend_names, devices, intel, placement, process_groups, spelling
from distcompat.doctor.run.stages import NO_SUCH_BACKEND
from distcompat.doctor.run.task import Task
from distcompat.environment import backend_string, rendezvous
from distcompat.environment.components import Component
from distcompat.errors import SettingsError
from distcompat.fallbacks.pending import Pending
from distcompat.faults.traits import traits_of
from distcompat.plan.calls import Call
from distcompat.probe.collective_consensus import CollectiveConsensus
from distcompat.probe.consensus import Consensus, Decide, decided, decision_in
from distcompat.probe.store_consensus import StoreConsensus


class Connection:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        # Longer than the doctor's own, so that a rank that waits is still there to be asked where.
        self.timeout = 2 * task.timeout + 60
        kind = placement.best_device(task.backend)
        self.backend = intel.existing(task.backend or placement.backend_for(kind), print)
        self.names = backend_string.names(self.backend)
        self.traits = [traits_of(name) for name in self.names]
        if kind == "xla":
            raise SettingsError("these ranks have XLA's devices. Pass --backend xla")
        # Now, on stock torch: distcompat would put the machine's own in its place.
        if missing := [name for name in self.names if not backend_names.is_ready(name)]:
            raise SettingsError(f"{NO_SUCH_BACKEND} {missing[0]!r}")
        self.has_store = all(traits.has_store for traits in self.traits)
        if task.is_local and not self.has_store:
            self.size = 1  # MPI's ranks come from its launcher.
        self.device = torch.device(kind)
        if kind != "cpu":
            if task.takes_every_device and self.has_store:
                self.size = max(1, devices.count(kind))
                os.environ.update(WORLD_SIZE=str(self.size), LOCAL_WORLD_SIZE=str(self.size))
            elif task.may_shrink:
                self.size = min(self.size, max(1, devices.count(kind)))
            if self.rank < self.size:
                self.device = placement.set_device(self.device)

    def open(self) -> Consensus:
        """Make the default group, and return the means by which the ranks agree."""
        timeout = timedelta(seconds=self.timeout)
        if not self.has_store:
            return self._open_mpi(timeout)
        if any(Component.ONECCL in traits.libraries for traits in self.traits):
            rendezvous.initialize_mpi_for_oneccl(os.environ)
        method, rank, size = self._task.init_method, self.rank, self.size
        if attempt := self._task.attempt:
            # A launcher's store still has the keys of the attempt that aborted.
            store = next(find_store(method, rank, size, timeout=timeout))[0]
            store.set_timeout(timeout)
            store = dist.PrefixStore(f"attempt {attempt}", store)  # type: ignore[attr-defined]
            dist.init_process_group(self.backend, None, timeout, size, rank, store)
        else:
            dist.init_process_group(self.backend, method, timeout, size, rank)
        shared = process_groups.store(process_groups.default_group())
        own = process_groups.prefixed("doctor", shared)
        return StoreConsensus(own, rank, range(size), self.backend)

    def _open_mpi(self, timeout: timedelta) -> Consensus:
        dist.init_process_group(self.backend, timeout=timeout)
        if (dist.get_rank(), dist.get_world_size()) != (self.rank, self.size):
            raise SettingsError(
                f"MPI does not see the job's {self.size} ranks, but {dist.get_world_size()}. Start "
                "the doctor with the mpiexec of the MPI that torch was built with."
            )

        def start(call: Call) -> Pending:
            name, args = spelling.spell(call)
            return Pending([getattr(process_groups.default_group(), name)(*args)], [], call.tensors)

        place = self.rank, self.size, torch.device("cpu")
        return _LedByRankZero(start, *place, self.backend, "Every rank must run the doctor.")


class _LedByRankZero(CollectiveConsensus):
    """A consensus in which only rank 0 decides, since the decisions depend on its state."""

    def agree(
        self, message: Any, decide: Decide, timeout: float, among: Collection[int] | None = None
    ) -> Any:
        envelopes = self.exchange(["", message], timeout)
        outcome = decided(dict(enumerate(envelopes)), decide) if self._rank == 0 else None
        return decision_in(self.exchange(outcome, timeout)[0])
