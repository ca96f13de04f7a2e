"""Starts verifying a group's results, and finishes its pending checks on request."""

import functools
from collections.abc import Callable

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.errors import WrongResultError
from distcompat.groups import exiting, parting
from distcompat.groups.services import Services
from distcompat.groups.state import GroupState
from distcompat.intercept import verifying
from distcompat.probe.config import ProbeConfig
from distcompat.verify.messages import Place
from distcompat.verify.verifier import Verifier


def start(
    services: Services, group: Group, info: GroupInfo, state: GroupState, config: ProbeConfig
) -> None:
    """Give a group its verifiers, and arrange for their last checks to run as the ranks part."""
    shared: dict[str, Verifier] = {}
    warn = functools.partial(services.warn, logs=info.rank == 0)
    for device, plan in state.plans.items():
        place = Place(process_groups.name_of(group), plan.backend, info.members)
        verifier = Verifier(config.verify, place, services.registry.verified, warn)
        verifier.store_key = f"distcompat/{config.token}/settle" if info.has_store else None
        if plan.traits.family == "gloo" and "cpu" in state.plans:
            # On gloo, ranks may keep their tensors on different devices, so one verifier counts the
            # calls on all of them.
            verifier = shared.setdefault(plan.backend, verifier)
            verifier.takes_any_device = True
        state.verifiers[device] = verifier
        services.patch_all(group, device, "to verify its results")
    reason = "to settle the last checks"
    services.when_destroying(reason, functools.partial(_destroy, services))
    exiting.at_exit(services.ledger, reason, functools.partial(parting.at_exit, services))


def groups_of(group: Group | None) -> list[Group]:
    """Return the groups to check: ``group``, or by default all those that torch created.

    Groups that were made by hand are left out, since their other ranks may belong to another job.
    """
    return parting.groups_made_by_torch() if group is None else [group]


def settle(services: Services, groups: list[Group]) -> None:
    """Finish the pending checks of these groups, and raise the first `WrongResultError`.

    Every group is settled even after an error, since its other ranks would wait for this one.
    """
    errors = []
    for group, state, verifier in verifying.unsettled(services.registry, groups):
        try:
            verifier.settle(verifying.link_for(services.methods.send, group, state, verifier))
        except WrongResultError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _destroy(services: Services, group: Group | None, destroy: Callable[[], None]) -> None:
    try:
        parting.before_destroying(services, group)
    finally:
        destroy()
