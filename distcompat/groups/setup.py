"""Sets up each new group: checks in, probes gloo, plans, patches, and schedules other probes."""

import functools
import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from distcompat.c10d import devices, process_groups, spelling
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.environment import backend_string
from distcompat.errors import DistCompatError, MissingRanksError, summarize
from distcompat.faults.traits import traits_of
from distcompat.groups import backend_choice, unagreed, verification
from distcompat.groups.prober import GroupProber, probe_failed
from distcompat.groups.services import Agreement, Services
from distcompat.groups.state import GroupState
from distcompat.integrations import debug_hooks
from distcompat.intercept.creation import Request
from distcompat.plan.notices import NoticeKind
from distcompat.plan.plan import Plan
from distcompat.probe import ordinary
from distcompat.probe.check_in import assumed_config, check_in
from distcompat.probe.config import ProbeConfig
from distcompat.probe.consensus import (
    AFTER_CHECK_IN,
    AT_ATTACH,
    AT_CHECK_IN,
    Consensus,
    abandoning,
    errors_by_rank,
)
from distcompat.probe.private import PrivateProbe
from distcompat.probe.rank_claims import RankClaims
from distcompat.probe.result import NO_DATA, TURNED_OFF, ProbeResult, for_subgroup

if TYPE_CHECKING:
    from distcompat.xla.setup import XlaSetup

_THREAD_TIMEOUT = 10.0
_LAZY_TIMEOUT = 1800.0


class GroupSetup:
    """Takes each group from its creation to a `GroupState` in the registry."""

    def __init__(self, services: Services, xla: Callable[[], "XlaSetup"]) -> None:
        self.services = services
        self.claims = RankClaims(lambda message: services.warn(message, True))
        self._xla = xla
        self._agreed: weakref.WeakKeyDictionary[Group, tuple[GroupState, GroupInfo, Agreement]]
        self._agreed = weakref.WeakKeyDictionary()

    def expect_any(self) -> None:
        """Wrap every collective, so that each group is adopted at its first call.

        This is for a torch release on which we cannot see a group being created.
        """
        reason = "the catalogue may have a fault"
        self.services.methods.wrap(dist.ProcessGroup, spelling.METHODS, reason)

    def choose(self, request: Request) -> Request:
        """Return the request that torch should create a group from, perhaps for another backend."""
        if any(traits_of(name).is_traced for name in backend_string.names(request.backend)):
            self._xla().meshes.record(request.ranks)
        return backend_choice.choose(self.services, request)

    def created(self, group: Group, timeout: timedelta | None, is_in_use: bool) -> None:
        """Set up a group that has just been created, or that existed before ``install()``.

        If torch created the group, all its ranks are making this call, so they can agree on a plan.
        Any other group gets only the repairs that need no agreement.
        """
        registry = self.services.registry
        registry.bind(group, GroupState({}))
        if not process_groups.is_made_by_torch(group):
            registry.bind(group, unagreed.state_for(self.services, group))
            return
        agreement = self.set_up(group, process_groups.read_info(group, timeout), is_in_use)
        if group is process_groups.default_group():
            self.services.job.world = agreement

    def attach(self, group: Group) -> None:
        """Probe and patch ``group``. Every rank in it must call this."""
        if process_groups.is_made_by_torch(group):
            info = process_groups.read_info(group)
        else:
            info = unagreed.find_members(self.services, group)
        self.services.registry.bind(group, GroupState({}))
        self.set_up(group, info, is_in_use=True, is_attached=True)

    def check(self, group: Group | None) -> None:
        verification.settle(self.services, verification.groups_of(group))

    def set_up(
        self, group: Group, info: GroupInfo, is_in_use: bool, is_attached: bool = False
    ) -> Agreement:
        """Agree on a group's plans or inherit them, patch torch, and run the probes that are due.

        A `DistCompatError` is passed on. After any other error in agreeing or patching, the group
        gets a plan from the catalogue alone, with a warning.
        """
        inherited = None
        try:
            if process_groups.is_made_by_torch(group):
                self.services.job.name(group, "set-up")
            if info.is_traced:
                self._xla().meshes.bind(group)
            inherited = None if is_attached else self._inherited(info)
            agreement = inherited or self._agree(group, info, is_attached)
            state = self._state(group, info, agreement, is_in_use, inherited is None)
        except DistCompatError:
            raise
        except Exception as error:
            agreement = self._from_catalogue(info)
            self.services.warn(probe_failed(summarize(error)), info.rank == 0)
            state = self._state(group, info, agreement, is_in_use)
        self.services.registry.bind(group, state)
        self.services.warn_of_unknown_collectives()
        if not isinstance(prober := state.prober, GroupProber):
            return agreement
        for device in _connected_devices(info, prober, is_inherited=inherited is not None):
            prober.probe(group, state, device, at_creation=True)
        if inherited is None:
            state.mesh_plans = dict(state.plans)
            for note in prober.notes():
                self.services.say(note, info.rank == 0, logging.INFO)
        results = agreement.results | prober.results
        agreement = replace(agreement, results=results, plans=dict(state.plans), notes=state.notes)
        self._agreed[group] = state, info, agreement
        return agreement

    def adopt(self, group: Group) -> GroupState:
        """Return the state for a group whose creation was not seen, without communicating."""
        if not process_groups.is_made_by_torch(group):
            return unagreed.state_for(self.services, group)
        info = process_groups.read_info(group)
        agreement = self._inherited(info) or self._from_catalogue(info)
        return self._state(group, info, agreement, is_in_use=False)

    def inherit(self, group: Group, info: GroupInfo, parents: Agreement) -> Agreement:
        """Give a group the agreement of its parent, whose ranks include all of its own."""
        agreement = _narrowed(parents, info)
        self.services.registry.bind(group, self._state(group, info, agreement, is_in_use=False))
        return agreement

    def agreed(self, group: Group) -> tuple[GroupInfo, Agreement] | None:
        """Return what a group's ranks agreed on at its set-up, or None if that no longer holds."""
        state = self.services.registry.state_of(group)
        found = self._agreed.get(group)
        return found[1:] if found and found[0] is state and found[0].plans else None

    def _inherited(self, info: GroupInfo) -> Agreement | None:
        """Return the default group's agreement, narrowed to this group, or None if it cannot serve.

        It serves if the default group has all of this group's backends. Every rank gets the same
        answer, so nothing is sent.
        """
        job = self.services.job
        world = job.world
        if world is None or not info.backends.items() <= world.backends.items():
            return None
        kind = tuple(info.backends), info.size == 1, info.is_subgroup
        if kind not in job.subgroups:
            job.subgroups[kind] = _narrowed(world, info)
        return job.subgroups[kind]

    def _agree(self, group: Group, info: GroupInfo, is_attached: bool) -> Agreement:
        """Check in with the other ranks, probe gloo, patch torch, and return the agreement."""
        services = self.services
        if process_groups.moves_no_data(group):
            return Agreement(info.backends, notes=("Left alone: a fake backend moves no data.",))
        timeout = services.timeout(info)
        if info.is_traced:
            state = self._xla().set_up(group, timeout)
            token = self._xla().token_of(group)
            return Agreement(info.backends, plans=state.plans, notes=state.notes, token=token)
        # Ranks that share a HashStore are either threads of this process, and so have distcompat,
        # or do not exist at all. So wait only briefly, and do not raise if they never arrive.
        in_process = info.has_store and process_groups.is_in_process(services.job.store_for(group))
        consensus = services.consensus(group, info, self._advice(is_attached))
        with abandoning(consensus, timeout):
            try:
                wait = _THREAD_TIMEOUT if in_process else math.inf
                wait = min(wait, self._lateness(info))
                settings, remembered = services.settings(), services.job.private
                config, known = check_in(info, settings, remembered, consensus, wait)
            except MissingRanksError:
                if not in_process:
                    raise
                return Agreement(info.backends, notes=("Left alone: its other ranks never came.",))
            # A subgroup may well have a backend that the doctor was not run on.
            if not info.is_subgroup:
                for problem in config.report_problems:
                    services.warn(problem, info.rank == 0)
            services.warn_of_faults(info, config)
            create = functools.partial(self._private_group, group, info)
            send = services.methods.send
            probe = PrivateProbe(create, send, info, consensus, config, timeout, services.thorough)
            found = probe.run(known) if config.probe and info.private_devices else {}
            for device in info.backends.keys() - found.keys():
                found[device] = _before_a_probe(config, info.backends[device], device)
            plans = {device: found[device][1] for device in info.backends}
            errors = self._patch_all(group, info, config, plans, consensus, probe.consensus_timeout)
        for difference in config.differences:
            message = f"{difference}. All ranks follow the cautious plan."
            services.warn(message, info.rank == 0, NoticeKind.RANKS_DIFFER)
        if errors:
            message = f"Nothing is repaired on this group ({'; '.join(errors)})."
            services.warn(message, info.rank == 0)
            return Agreement(info.backends, notes=tuple(errors))
        if probe.failures:
            services.warn(probe_failed("; ".join(probe.failures)), info.rank == 0)
        notes = self._conclude(info, config, found)
        results = {device: result for device, (result, _) in found.items()}
        notes += (*config.differences, *probe.failures)
        return Agreement(info.backends, config, results, plans, tuple(notes), config.token)

    def _private_group(self, group: Group, info: GroupInfo, *arguments: Any) -> Group:
        debug_hooks.patch(self.services.ledger)
        private = process_groups.create_private_group(group, info, *arguments)
        self.services.registry.bind(private, GroupState({}))
        return private

    def _advice(self, is_attached: bool) -> str:
        """Return what to tell the user if a rank does not check in."""
        if is_attached:
            return AT_ATTACH
        world = self.services.job.world
        return AFTER_CHECK_IN if world and world.results else AT_CHECK_IN

    def _lateness(self, info: GroupInfo) -> float:
        """Return how many seconds to wait for a rank to check in.

        Under lazy init, stock torch lets a rank arrive later than the group's timeout, so we do
        too.
        """
        if self.services.settings().timeout is None and process_groups.connects_lazily(info):
            return max(info.timeout, _LAZY_TIMEOUT)
        return self.services.timeout(info)

    def _patch_all(
        self,
        group: Group,
        info: GroupInfo,
        config: ProbeConfig,
        plans: dict[str, Plan],
        consensus: Consensus,
        timeout: float,
    ) -> list[str]:
        """Patch torch on this rank, and return the errors of all the ranks on which that failed.

        The ranks must share this outcome, since a patched rank and an unpatched one would make
        different calls.
        """
        failure = ""
        try:
            self.services.patch(group, plans.values(), _in_place_devices(info, config))
        except Exception as error:
            failure = f"patching torch: {summarize(error)}"
        return list(
            consensus.agree(failure, lambda errors: errors_by_rank(errors, info.members), timeout)
        )

    def _conclude(
        self, info: GroupInfo, config: ProbeConfig, found: dict[str, tuple[ProbeResult, Plan]]
    ) -> list[str]:
        """Remember the private probe's results for later groups, log them, and return the notes."""
        notes, remembered = [], self.services.job.private
        for device, (result, plan) in found.items():
            if device in _in_place_devices(info, config):
                continue
            if config.reach > 0 or (plan.backend, device) not in remembered:
                remembered[plan.backend, device] = result
            notes += self.services.announce(result, plan, info)
        return notes

    def _state(
        self,
        group: Group,
        info: GroupInfo,
        agreement: Agreement,
        is_in_use: bool,
        has_checked_in: bool = False,
    ) -> GroupState:
        """Build a group's state from an agreement, and install the patches that it needs."""
        config, plans = agreement.config, dict(agreement.plans)
        state = GroupState(info.backends, plans, agreement.notes)
        if config is None:
            state.observes = info.is_traced and self.services.settings().observe
            return state
        if type(group) is not dist.ProcessGroup:
            state.rank = None if info.rank == group.rank() else info.rank
            state.size = info.size
            unagreed.watch_reconfiguration(self.services, group)
        self._agreed[group] = state, info, agreement
        for kind in config.devices:
            if device := devices.chosen_device(kind, info.bound_device):
                state.devices[kind] = device
        in_place = _in_place_devices(info, config)
        self.services.patch(group, plans.values(), in_place)
        if config.observe:
            self.services.observe(state)
        if config.verify:
            verification.start(self.services, group, info, state, config)
        if not config.observe:
            state.orders = self.services.orders_for(group, plans)
        results = {device: agreement.results[device] for device in in_place}
        results = {device: one for device, one in results.items() if one.skipped != NO_DATA}
        if results:
            state.prober = GroupProber(
                self.services, info, config, results, is_in_use, has_checked_in
            )
        return state

    def _from_catalogue(self, info: GroupInfo) -> Agreement:
        """Build plans from the catalogue alone, without communicating."""
        config = assumed_config(info, self.services.settings())
        self.services.warn_of_faults(info, config)
        plans = {
            device: ProbeResult({}).plan(config, backend, device)
            for device, backend in info.backends.items()
            if not traits_of(backend).is_traced  # Lazy tensors have patches of their own.
        }
        return Agreement(info.backends, config, {}, plans, ("Not probed: the catalogue decides.",))


def _narrowed(parents: Agreement, info: GroupInfo) -> Agreement:
    """Return a parent's agreement, limited to a group's backends and adjusted to its size."""
    plans = {device: plan for device, plan in parents.plans.items() if device in info.backends}
    config = parents.config
    if config is not None:
        reach = 0 if info.size == 1 else config.reach
        config = replace(config, reach=reach, is_subgroup=info.is_subgroup)
        plans = {device: for_subgroup(plan, config) for device, plan in plans.items()}
    return Agreement(info.backends, config, parents.results, plans, parents.notes)


def _in_place_devices(info: GroupInfo, config: ProbeConfig) -> list[str]:
    """Return the device types that are probed on the group itself, and not on a private one."""
    if not config.probe:
        return []
    return [device for device in info.backends if device not in info.private_devices]


def _before_a_probe(config: ProbeConfig, backend: str, device: str) -> tuple[ProbeResult, Plan]:
    """Return the result and plan that apply until a probe has run, or if the probe is off."""
    result = ProbeResult({}, skipped=TURNED_OFF)
    plan = result.plan(config, backend, device)
    if config.probe:
        precautions = ordinary.precautions(config.grid, plan.traits)
        open_cells = {c: v for c, v in precautions.items() if not plan.verdicts[c].is_gap}
        result = ProbeResult(open_cells, skipped="not yet.")
        if open_cells:
            plan = result.plan(config, backend, device)
    return result, plan


def _connected_devices(
    info: GroupInfo, prober: GroupProber, is_inherited: bool
) -> list[torch.device]:
    """Return the devices on which the backend is connected, and so can be probed now.

    The others wait for the group's first collective, which is when a lazy backend connects. An
    accelerator always waits in a group that inherits its agreement: a mesh has many such subgroups,
    and an unused one must cost no device memory.
    """
    found = []
    for kind in prober.results:
        backend = info.backends[kind]
        if kind == "cpu":
            serves = [device for device, name in info.backends.items() if name == backend]
            is_connected = traits_of(backend).connects_at_creation or serves == ["cpu"]
        else:
            is_connected = kind in prober.config.devices and not is_inherited
        if is_connected and (device := devices.chosen_device(kind, info.bound_device)):
            found.append(device)
    return found
