"""Gives a group its new state when it is shrunk, split, merged or reconfigured.

The ranks of a shrunk or split group have agreed already, so nothing is sent. New ranks may join in
a merge or a reconfiguration. If they all turn out to have distcompat they check in, and if not, the
group gets only the repairs that need no agreement.
"""

import contextlib
from dataclasses import replace

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.groups import unagreed
from distcompat.groups.services import Agreement, Services
from distcompat.groups.setup import GroupSetup
from distcompat.groups.state import GroupState
from distcompat.intercept.changes import Change, Narrowing, Regrouping

_UNAGREED = (
    "The members of a group have changed, and they cannot all be seen to have distcompat. It is "
    "not probed or verified, and only what stock is sure to refuse or get wrong is repaired. "
    "Call distcompat.attach(group) on all of them for the rest."
)


def begin(groups: GroupSetup, change: Change) -> None:
    """Prepare for a change, just before torch makes it.

    Before a merge or a reconfiguration, this rank counts itself in the store as having distcompat.
    """
    registry = groups.services.registry
    state = registry.state_of(change.parent)
    if change.parent is process_groups.default_group():
        # Adopt every group now, while its ranks still refer to this default group.
        for group in process_groups.live_groups():
            registry.state_of(group)
    if state is None or not state.backends:
        return  # The group is detached, or only other groups are attached.
    if isinstance(change, Narrowing):
        if change.ends_parent:  # Its last checks would wait for the ranks that have left.
            state.verifiers = {}
    elif change.store is not None and state.plans:
        # If the store has failed and that matters, the change itself will raise.
        with contextlib.suppress(RuntimeError):
            change.store.add("members", 1)


def end(groups: GroupSetup, group: Group, change: Change) -> None:
    """Set up the group that results from a change, just after torch has made it."""
    services = groups.services
    state = services.registry.bound(change.parent)
    if state is None:
        return
    if not state.backends:
        services.registry.bind(group, GroupState({}, notes=state.notes))
    elif isinstance(change, Narrowing) and (agreed := groups.agreed(change.parent)):
        _inherit(groups, group, change, *agreed)
    elif isinstance(change, Regrouping) and state.plans and _all_came(group, change):
        try:
            _check_in(groups, group, change)
        except BaseException:  # A rank has died, and the job will reconfigure the group again.
            _leave_unagreed(services, group)
            raise
    elif _leave_unagreed(services, group).plans:
        services.warn(_UNAGREED, group.rank() == 0)


def _leave_unagreed(services: Services, group: Group) -> GroupState:
    process_groups.changed_members[group] = None
    state = unagreed.state_for(services, group)
    services.registry.bind(group, state)
    return state


def _inherit(
    groups: GroupSetup, group: Group, change: Narrowing, parent: GroupInfo, agreement: Agreement
) -> None:
    """Give a shrunk or split group its parent's agreement, without communicating."""
    is_world, kept = group is process_groups.default_group(), change.kept
    if kept[group.rank()] != parent.rank:  # Some releases sort the ranks of a split.
        kept = sorted(kept)
    members = list(range(len(kept))) if is_world else [parent.members[rank] for rank in kept]
    served = process_groups.device_types(group)
    info = replace(
        parent,
        rank=group.rank(),
        members=members,
        backends={kind: name for kind, name in parent.backends.items() if kind in served},
        timeout=change.timeout.total_seconds() if change.timeout else parent.timeout,
        has_store=parent.has_store and process_groups.is_registered(group),
        is_subgroup=not is_world and (parent.is_subgroup or len(kept) < parent.size),
    )
    process_groups.changed_members[group] = members
    if not is_world:
        groups.inherit(group, info, agreement)
        return
    # torch gives a shrunk default group the old store, and a name that may differ between ranks. So
    # choose a prefix that all of them can compute.
    prefix = f"distcompat/shrunk/{kept[0]}/{len(kept)}"
    store = process_groups.prefixed(prefix, process_groups.store(group))
    job = groups.services.start_job(change.parent, store)
    job.world = groups.inherit(group, info, agreement)


def _all_came(group: Group, change: Regrouping) -> bool:
    """Return whether every rank has counted itself in `begin`. The first to ask decides for all.

    No rank has to wait, since gloo and NCCL finish a change only once every rank has begun it.
    """
    with contextlib.suppress(RuntimeError):  # The store's host may have left.
        if change.store is not None:
            proposal = "all" if change.store.add("members", 0) == group.size() else "not all"
            return bytes(change.store.compare_set("decision", "", proposal)) == b"all"
    return False


def _check_in(groups: GroupSetup, group: Group, change: Regrouping) -> None:
    """Set up a merged or reconfigured group as a new one, with a check-in."""
    if group is process_groups.default_group():
        process_groups.changed_members[group] = list(range(group.size()))
        groups.services.start_job(group, change.store)
        groups.created(group, None, is_in_use=False)
    else:
        process_groups.changed_members[group] = None
        groups.attach(group)
