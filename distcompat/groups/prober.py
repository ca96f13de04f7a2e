"""Decides when to probe a group in place: as it is created, or inside one of the job's calls."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from distcompat.c10d import devices, hardware, process_groups
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.errors import MissingRanksError, ProbeError, name_ranks, summarize
from distcompat.faults.traits import is_listed, traits_of
from distcompat.groups.services import Services
from distcompat.groups.state import GroupState
from distcompat.plan.cells import POINT_TO_POINT, Cell, Collective
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import UNTESTED
from distcompat.probe import late, quiet
from distcompat.probe.collective_consensus import CollectiveConsensus
from distcompat.probe.config import ProbeConfig
from distcompat.probe.consensus import AFTER_CHECK_IN, Consensus
from distcompat.probe.deadline import Deadline, StuckError
from distcompat.probe.in_place import InPlaceProbe, Target
from distcompat.probe.result import ProbeResult

_FIRST_PROBE = (
    "Either a member has died, or the backend hangs on one of the probe's calls. "
    "DISTCOMPAT_PROBE=0 turns the probe off."
)
_LATE_TRIAL = (
    "This was the job's first {cell}, which distcompat tries before it lets it through. That trial "
    "waits for every member, even if the call is async. If a member makes the call only after "
    "hearing from one that has started it, this wait is the cause: make one such call earlier on "
    "all members, or set DISTCOMPAT_PROBE=0. Otherwise a member has died, or the backend hangs."
)


@dataclass
class GroupProber:
    """Runs the in-place probe and the late trials of one group, each when it is due.

    This keeps no reference to the group, so that a destroyed group can be freed.
    """

    services: Services
    info: GroupInfo
    config: ProbeConfig
    results: dict[str, ProbeResult]
    """The latest result for each device type that is probed in place."""
    is_in_use: bool
    """Whether the job had the group before distcompat did, and so may have calls in flight."""
    has_checked_in: bool
    """Whether the ranks checked in for this group, instead of inheriting a parent's agreement."""
    _lacking: dict[str, set[str]] = field(default_factory=dict)
    """For each device type that gets late trials, the dtypes that some rank's device lacks."""
    _was_put_off: bool = False
    _stuck: str = ""

    def __post_init__(self) -> None:
        self.waiting = set(self.results)
        """The device types whose probe is still to come."""

    def is_due(self, plan: Plan, cell: Cell) -> bool:
        """Return whether `run` must be called before a call of this kind."""
        if self._stuck:
            return True
        if cell.collective in POINT_TO_POINT:
            return False
        if plan.device in self.waiting:
            return cell.collective is not Collective.BARRIER  # A barrier names no device.
        if cell.collective is Collective.BARRIER and len(self.info.backends) > 1:
            return False  # Each rank chooses for itself which backend a barrier goes to.
        return plan.device in self._lacking and late.is_due(plan, cell)

    def notes(self) -> list[str]:
        return [
            f"{backend} on {device} will be probed at the group's first collective there."
            for device, backend in self.info.backends.items()
            if device in self.waiting
        ]

    def run(self, group: Group, state: GroupState, device: torch.device, cell: Cell) -> None:
        """Run the probe or the late trials that are due before a call of this kind.

        Raises `MissingRanksError` if a probe of this group is stuck, now or from before.
        """
        if self._stuck:
            raise MissingRanksError(self._stuck)
        if state.batch is not None or devices.is_capturing(device.type):
            self._was_put_off = True
            return  # A trial would not run until the batch or the capture ends.
        if self._was_put_off:
            devices.wait_for_stream(device)  # A trial must not overtake a graph's replay.
        self._was_put_off = False
        if device.type in self.waiting:
            self.probe(group, state, device, at_creation=False)
        if self.is_due(state.plans[device.type], cell):
            self._try_late(group, state, device, cell)

    def probe(
        self, group: Group, state: GroupState, device: torch.device, at_creation: bool
    ) -> None:
        """Probe the group on one device and adopt the plan. If the probe fails, only warn."""
        services, backend = self.services, self.info.backends[device.type]
        self.waiting.discard(device.type)
        if not is_listed(backend):
            services.say(_unlisted(backend), self.info.rank == 0)
        fixed = {}
        if not at_creation:
            # Keep the verdicts on send and recv. A send may be in flight whose recv comes after
            # this probe, and both must use the same fallback.
            earlier = self.results[device.type].measured
            cells = [c for c in self.config.grid.cells() if c.collective in POINT_TO_POINT]
            fixed = {cell: earlier.get(cell, UNTESTED) for cell in cells}
        target, deadline = self._target(group, device), Deadline(stall=self.info.timeout)
        # Agree through the store if the job has used the group, since a collective of ours could be
        # matched with one that is in flight.
        is_new_world = self.has_checked_in and group is process_groups.default_group()
        if self.info.has_store and (self.is_in_use or is_new_world):
            consensus = services.consensus(group, self.info, AFTER_CHECK_IN, not at_creation)
        else:
            consensus = self._through_the_group(target, state.plans[device.type], deadline)
        timeout = services.timeout(self.info)
        probe = InPlaceProbe(target, consensus, timeout, deadline, services.thorough, fixed)
        calls_made = process_groups.calls_made(group) if self.is_in_use else None
        remembered = services.job.in_place.setdefault((backend, device.type), {})
        try:
            with self._guarded(backend):
                result, plan = probe.run(remembered, calls_made)
        except ProbeError as error:
            services.warn(probe_failed(summarize(error)), self.info.rank == 0)
            state.notes = (*state.notes, summarize(error))
            return
        # The hardware was unknown at the check-in, unless the script had started its device.
        met = [str(condition) for condition in hardware.conditions(device)]
        services.warn_of_faults(self.info, replace(self.config, hardware=met))
        messages = services.announce(result, plan, self.info)
        state.notes = tuple(dict.fromkeys([*state.notes, *messages]))
        self._adopt(state, result, plan)
        if result.was_probed and not plan.traits.catalogue_decides and late.SUM not in plan.broken:
            self._lacking[device.type] = probe.lacking

    def _try_late(self, group: Group, state: GroupState, device: torch.device, cell: Cell) -> None:
        """Try a kind of call before the job first makes it, and adopt the resulting plan."""
        kind, deadline = device.type, Deadline(stall=self.info.timeout)
        before, target = state.plans[kind], self._target(group, device)
        consensus = self._through_the_group(target, before, deadline)
        known = self._lacking[kind], self.results[kind], before
        trials = late.LateTrials(target, consensus, self.info.timeout, deadline, *known)
        with self._guarded(before.backend, _LATE_TRIAL.format(cell=cell)):
            try:
                trials.run(cell)
            except ProbeError as error:
                raise StuckError(str(error)) from None  # The ranks could not agree.
            except MissingRanksError:
                raise StuckError("a member did not give its verdict") from None
        self._adopt(state, trials.result, trials.plan)

    def _through_the_group(self, target: Target, plan: Plan, deadline: Deadline) -> Consensus:
        start = functools.partial(target.through, plan)
        what = f"{target.backend} among {name_ranks(self.info.members)}"
        place = target.rank, target.size, target.device
        return CollectiveConsensus(start, *place, what, AFTER_CHECK_IN, deadline)

    def _adopt(self, state: GroupState, result: ProbeResult, plan: Plan) -> None:
        self.results[plan.device] = result
        state.set_plan(plan)

    def _target(self, group: Group, device: torch.device) -> Target:
        backend = self.info.backends[device.type]
        send = functools.partial(self.services.methods.send, group)
        is_blocking = traits_of(backend).is_in_blocking_mode(os.environ)
        return Target(
            backend, device, self.info.rank, self.info.size, self.config, send, is_blocking
        )

    @contextlib.contextmanager
    def _guarded(self, backend: str, advice: str = _FIRST_PROBE) -> Iterator[None]:
        """Mark the group as unusable if the probe in this block is stuck or interrupted.

        The job must not go on beside a thread that may still be inside the backend.
        """
        try:
            with quiet.quietly():
                yield
        except StuckError as error:
            self._stuck = (
                f"distcompat's probe of {backend} is stuck on rank "
                f"{self.info.members[self.info.rank]} ({error}; the group's timeout is "
                f"{self.info.timeout:g} s), so the group cannot be used. {advice}"
            )
            raise MissingRanksError(self._stuck) from None
        except ProbeError:
            raise
        except BaseException as error:
            self._stuck = f"distcompat's probe of {backend} did not finish ({summarize(error)})."
            raise


def probe_failed(cause: str) -> str:
    return (
        f"The probe failed ({cause}). Where it has no result, the catalogue's known faults are "
        "repaired and the rest runs natively. DISTCOMPAT_PROBE=0 turns the probe off."
    )


def _unlisted(backend: str) -> str:
    return (
        f"Probing the unlisted backend {backend!r} with small calls. If the job aborts or hangs "
        "here, set DISTCOMPAT_PROBE=0."
    )
