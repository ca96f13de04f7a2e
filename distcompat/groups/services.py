"""What the set-up of every group shares: the patches, the job's earlier results, and logging."""

import functools
import hashlib
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from distcompat.c10d import devices, nccl, process_groups, spelling
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.environment.settings import Settings
from distcompat.fallbacks.order import Order
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.integrations import ddp, functional_autograd
from distcompat.intercept import (
    backend_calls,
    coverage,
    creation,
    functional,
    observing,
    other_devices,
    waits,
)
from distcompat.intercept.ledger import Ledger
from distcompat.intercept.methods import Methods
from distcompat.plan.cells import Collective
from distcompat.plan.notices import NoticeKind
from distcompat.plan.plan import Plan
from distcompat.probe.collective_consensus import CollectiveConsensus
from distcompat.probe.config import ProbeConfig
from distcompat.probe.consensus import Consensus
from distcompat.probe.in_place import Shape
from distcompat.probe.messages import announcements, fault_warnings
from distcompat.probe.result import ProbeResult, situations
from distcompat.probe.store_consensus import StoreConsensus

logger = logging.getLogger("distcompat")

Destroying = Callable[[Group, Callable[[], None]], None]
"""A wrapper around ``destroy_process_group``.

Its arguments are the group, or None for all groups, and a function that does the destroying.
"""


@dataclass(frozen=True)
class Agreement:
    """What a group's ranks had agreed on by the end of its creation."""

    backends: dict[str, str]
    config: ProbeConfig | None = None
    """The shared configuration. None if the group is left alone, or is XLA's."""
    results: dict[str, ProbeResult] = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    token: str = ""
    """A name that is the same on all ranks, and new with each check-in."""


@dataclass
class Job:
    """What is remembered for as long as a default group lasts."""

    store: Any = None
    """The store to meet in after the job's ranks have changed. None means the default group's."""
    world: Agreement | None = None
    subgroups: dict[object, Agreement] = field(default_factory=dict)
    """The agreement that each kind of subgroup inherits from the default group."""
    private: dict[tuple[str, str], ProbeResult] = field(default_factory=dict)
    in_place: dict[tuple[str, str], dict[Shape, ProbeResult]] = field(default_factory=dict)
    """The results of in-place probes. Like ``private``, this is by backend and device type."""
    _names: "weakref.WeakKeyDictionary[Group, str]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _named: Counter[str] = field(default_factory=Counter)

    def name(self, group: Group, series: str) -> None:
        """Name a group by its ranks, and by how many groups of those ranks came before it.

        torch's own name may differ between a group's ranks, or be shared with a sibling group.
        Every rank must name the groups of one ``series`` in the same order. A group keeps its first
        name.
        """
        if group not in self._names:
            ranks = repr(sorted(process_groups.members(group))).encode()
            kind = f"{series}/{hashlib.sha256(ranks).hexdigest()[:16]}"
            self._names[group] = f"{kind}/{self._named[kind]}"
            self._named[kind] += 1

    def store_for(self, group: Group) -> Any:
        """Return the store in which a group's ranks meet.

        For a subgroup that has been given a `name`, that is a prefix of the default group's store.
        """
        world = process_groups.default_group()
        if group is not world and group not in self._names:
            return process_groups.store(group)
        store = process_groups.store(world) if self.store is None else self.store
        if group is world:
            return store
        return process_groups.prefixed(f"distcompat/{self._names[group]}", store)


@dataclass
class Services:
    """The objects and operations that every group's set-up uses. Each installation has one."""

    ledger: Ledger
    registry: Registry
    settings: Callable[[], Settings]
    warn: Callable[..., None]
    thorough: bool

    def __post_init__(self) -> None:
        self.methods = Methods(self.ledger, self.registry)
        self._jobs: weakref.WeakKeyDictionary[Group, Job] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()
        self._has_looked = False
        self._around_destroying: dict[str, Destroying] = {}

    @property
    def job(self) -> Job:
        world = process_groups.default_group()
        return Job() if world is None else self._jobs.setdefault(world, Job())

    def start_job(self, earlier_world: Group, store: Any) -> Job:
        """Start a new `Job` after the ranks have changed, keeping only the probes' results."""
        earlier = self._jobs.get(earlier_world, Job())
        job = Job(store, private=earlier.private, in_place=earlier.in_place)
        self._jobs[process_groups.default_group()] = job
        return job

    def timeout(self, info: GroupInfo) -> float:
        """Return how many seconds to wait for the group's other ranks."""
        return self.settings().timeout or info.timeout

    def consensus(
        self, group: Group, info: GroupInfo, advice: str, is_mid_job: bool = False
    ) -> Consensus:
        """Return a `Consensus` through the store or, if there is none, the group's collectives."""
        if info.has_store:
            has_died = functools.partial(process_groups.is_connection_closed, group, info)
            store, members = self.job.store_for(group), info.members
            return StoreConsensus(
                store, info.rank, members, info.backend_names, has_died, is_mid_job, advice
            )
        start = functools.partial(self.methods.send, group)
        place = info.rank, info.size, device_for_consensus(info)
        return CollectiveConsensus(start, *place, info.backend_names, advice)

    def patch(self, group: Group, plans: Iterable[Plan], probes_later: Iterable[str] = ()) -> None:
        """Install the wrappers that a group's plans need, either all of them or none.

        On the device types in ``probes_later`` every collective is wrapped, since any may turn out
        to need repair.
        """
        process_groups.free_backends_last(group)
        plans = list(plans)
        with self.ledger.all_or_nothing():
            for plan in plans:
                is_later = plan.device in probes_later
                wrapped = [c for c in spelling.METHODS if is_later or c in plan.wrapped]
                reason = f"{plan.backend} on {plan.device} has gaps there"
                if is_later:
                    reason = f"to probe {plan.backend} on {plan.device}, and repair its gaps"
                self.methods.wrap(type(group), wrapped, reason)
                self._wrap_functional(plan.device, wrapped, reason)
                if is_later or ddp.has_gaps(plan):
                    ddp.patch(self.ledger, self.registry, reason)
                functional_autograd.expect(self.ledger, self.registry, plan.device)
                if plan.traits.is_called_directly:
                    backend_calls.patch(self.ledger, self.registry, group, plan.device)
            for kind in other_devices.unserved(group, [plan.device for plan in plans]):
                reason = f"to stage {kind} tensors, for which the group has no backend"
                self.patch_all(group, kind, reason)
                other_devices.patch_batches(self.ledger, self.registry)
                functional_autograd.expect(self.ledger, self.registry, kind)

    def patch_all(self, group: Group, device: str, reason: str, only_records: bool = False) -> None:
        """Wrap every collective, so that distcompat sees each call on this device type."""
        self.methods.wrap(type(group), spelling.METHODS, reason, only_records)
        self._wrap_functional(device, spelling.METHODS, reason)
        ddp.patch(self.ledger, self.registry, reason)

    def when_destroying(self, reason: str, around: Destroying) -> None:
        """Wrap ``destroy_process_group`` in ``around``, outside any wrappers added earlier."""
        self._around_destroying.setdefault(reason, around)

        def destroy(original: Callable[..., None], group: Group = None) -> None:
            call = functools.partial(original, group)
            for outer in self._around_destroying.values():
                call = functools.partial(outer, group, call)
            call()

        creation.hook_destruction(self.ledger, reason, destroy)

    def orders_for(self, group: Group, plans: dict[str, Plan]) -> dict[str, Order]:
        """Return a new `Order` for each device type on which the backend runs calls in order."""

        def capture_end(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.registry.forget_orders()
            original(*args, **kwargs)

        orders = {}
        for kind, plan in plans.items():
            if plan.traits.orders_calls and plan.traits.moves_data and not plan.traits.is_traced:
                orders[kind] = Order(plan.traits, nccl.orders_sends(group, kind))
                waits.patch(self.ledger, kind)
                if graph := devices.graph_class(kind):
                    reason = "a call in one capture cannot be waited for in the next"
                    self.ledger.wrap(graph, "capture_end", reason, capture_end)
        return orders

    def warn_of_unknown_collectives(self) -> None:
        if not self._has_looked:
            self._has_looked = True
            if names := coverage.unknown():
                self.warn(
                    f"torch {torch.__version__} has collectives that this release of distcompat "
                    f"does not know, and so does not repair: {', '.join(names)}."
                )

    def observe(self, state: GroupState) -> None:
        """Make a group count its repairs without making them. Rank 0 lists them at exit."""
        state.observes = True
        if process_groups.is_first_rank():
            observing.list_at_exit(self.ledger, self.registry)

    def _wrap_functional(self, device: str, wrapped: Iterable[Collective], reason: str) -> None:
        functional.register(self.ledger, self.registry, self.methods, device, set(wrapped), reason)

    def announce(self, result: ProbeResult, plan: Plan, info: GroupInfo) -> list[str]:
        """Log the messages about a probe's result on the group's rank 0, and return them."""
        messages = list(announcements(result, plan))
        for level, message in messages:
            self.say(message, info.rank == 0, level)
        return [message for _, message in messages]

    def warn_of_faults(self, info: GroupInfo, config: ProbeConfig) -> None:
        for device, backend in info.backends.items():
            for message in fault_warnings(situations(config, backend, device)):
                self.warn(message, info.rank == 0, NoticeKind.KNOWN_FAULT)

    def say(self, message: str, logs: bool, level: int = logging.WARNING) -> None:
        """Log a message once, if ``logs`` is true, without adding it to the report's warnings."""
        if message not in self._said:
            self._said.add(message)
            if logs:
                logger.log(level, "distcompat: %s", message)


def device_for_consensus(info: GroupInfo) -> torch.device:
    """Return the device on which a group that has no store exchanges its messages."""
    if "cpu" in info.backends:
        return torch.device("cpu")
    kind = next(iter(info.backends))
    return devices.chosen_device(kind, info.bound_device) or torch.device(kind)
