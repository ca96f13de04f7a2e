"""Handles groups whose ranks have not agreed on a plan, such as one made by hand for a server.

Another rank may run stock torch, so we send nothing of our own on such a group, and change a call
only if stock is sure to refuse it or get it wrong. ``attach`` lets the ranks agree after all.
"""

import functools
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from distcompat.c10d import process_groups, spelling, versions
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.c10d.spelling import LOCAL_GRID
from distcompat.errors import DistCompatError
from distcompat.faults import catalogue
from distcompat.faults.fault import Condition, Situation
from distcompat.faults.traits import traits_of
from distcompat.groups.services import Services, device_for_consensus
from distcompat.groups.state import GroupState
from distcompat.plan.plan import Plan, make_plan
from distcompat.probe.collective_consensus import CollectiveConsensus
from distcompat.probe.consensus import AT_ATTACH

_SURE = (
    "Not probed, as its members have not agreed on a plan: only what stock is sure to refuse or "
    "get wrong is repaired. distcompat.attach(group) repairs the rest."
)
_STOCK = "Left stock, as its size need not be that of its registered ranks, until it is attached."


def state_for(services: Services, group: Group) -> GroupState:
    """Patch torch for a group with no agreement and return its state, without communicating."""
    backends = process_groups.backends(group)
    if process_groups.moves_no_data(group) or any(
        traits_of(n).is_traced for n in backends.values()
    ):
        return GroupState(backends)
    size = process_groups.size_of(group)
    plans = {kind: _plan(services, name, kind, size == 1) for kind, name in backends.items()}
    if not process_groups.is_as_registered(group) and not process_groups.is_open(group):
        wrapped = {c for plan in plans.values() for c in plan.wrapped if c in spelling.METHODS}
        services.methods.wrap(type(group), sorted(wrapped), "to warn of a silently wrong call")
        return GroupState(backends, notes=(_STOCK,), watched=plans)
    services.patch(group, plans.values())
    state = GroupState(backends, plans, (_SURE,), size=size)
    if services.settings().observe:
        services.observe(state)
    else:
        state.orders = services.orders_for(group, plans)
    return state


def _plan(services: Services, backend: str, device: str, is_alone: bool) -> Plan:
    """Return a plan that repairs only the sure gaps.

    ``DISTCOMPAT_FORCE`` is ignored, since it would change a call that the peer makes natively.
    """
    conditions = frozenset([Condition.ONE_RANK] if is_alone else [])
    situation = Situation(backend, device, versions.versions_for([backend]), conditions)
    verdicts = catalogue.sure_gaps(LOCAL_GRID.cells(), situation)
    plan = make_plan(backend, device, verdicts, skip=services.settings().skip)
    return replace(plan, is_agreed=False)


def find_members(services: Services, group: Group) -> GroupInfo:
    """Return this rank's place in a group that was made by hand. Every rank must call this."""
    size = process_groups.size_of(group)
    if size is None:
        raise DistCompatError(
            "This group has no size yet, so it cannot be attached. With torchft, call "
            "distcompat.attach(group) after each configure()."
        )
    info = process_groups.read_loose_info(group, group.rank(), size)
    if info.has_store:
        return info
    # A wrapper such as torchft's reports rank 0 on every rank. So gather a random token from each,
    # and take our token's position as our rank.
    send, token = functools.partial(services.methods.send, group), uuid.uuid4().hex
    device = device_for_consensus(info)
    consensus = CollectiveConsensus(send, 0, size, device, "this group", AT_ATTACH)
    return replace(info, rank=consensus.exchange(token, services.timeout(info)).index(token))


def watch_reconfiguration(services: Services, group: Group) -> None:
    """Stop repairing a Python subclass when its ``configure`` or ``reconfigure`` is called.

    Such a group, like torchft's, then has other ranks, even if its size stays the same.
    """

    def configure(original: Callable[..., Any], self: Group, *args: Any, **kwargs: Any) -> Any:
        if state := services.registry.bound(self):
            state.leave_stock()
        return original(self, *args, **kwargs)

    classes = type(group).__mro__
    subclasses = classes[: classes.index(dist.ProcessGroup)]
    for name in ("configure", "reconfigure"):
        if owner := next((cls for cls in subclasses if name in vars(cls)), None):
            services.ledger.wrap(owner, name, "its members change there", configure)
