"""Starting to verify a group, and settling its checks on request or as it is destroyed."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.errors import WrongResultError
from distcompat.groups.services import Services
from distcompat.groups.state import GroupState
from distcompat.intercept import verifying
from distcompat.probe import attendance
from distcompat.probe.config import ProbeConfig
from distcompat.verify.messages import Place
from distcompat.verify.verifier import Verifier

_PATIENCE = 30.0
"""Seconds to wait for the other members as a group is destroyed. Stock torch may not wait."""


def start(
    services: Services, group: Group, info: GroupInfo, state: GroupState, config: ProbeConfig
) -> None:
    shared: dict[str, Verifier] = {}
    warn = functools.partial(services.warn, logs=info.rank == 0)
    for device, plan in state.plans.items():
        place = Place(process_groups.name_of(group), plan.backend, info.members)
        verifier = Verifier(config.verify, place, services.registry.verified, warn)
        verifier.store_key = f"distcompat/{config.token}/settle" if info.has_store else None
        if plan.traits.family == "gloo" and "cpu" in state.plans:
            # Its members may differ in where their tensors are, so all its calls count as one.
            verifier = shared.setdefault(plan.backend, verifier)
            verifier.takes_any_device = True
        state.verifiers[device] = verifier
        services.patch_all(group, device, "to verify its results")
    verifying.before_destroying(services.ledger, functools.partial(_destroy, services))


def groups_of(group: Group | None) -> list[Group]:
    """By default not those that were attached: their members may be of another job."""
    if group is not None:
        return [group]
    return list(filter(process_groups.is_made_by_torch, process_groups.live_groups()))


def settle(services: Services, groups: list[Group]) -> None:
    """All of them, even after an error: another group's members would wait for this rank."""
    errors = []
    for group, state, verifier in _unsettled(services, groups):
        try:
            verifying.settle(services.methods.send, group, state, verifier)
        except WrongResultError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _unsettled(
    services: Services, groups: list[Group]
) -> Iterator[tuple[Group, GroupState, Verifier]]:
    for group in groups:
        if (state := services.registry.bound(group)) and not state.has_changed(group):
            for verifier in list(state.verifiers.values()):
                if verifier.has_checks:
                    yield group, state, verifier


def _destroy(services: Services, original: Callable[..., Any], group: Any = None) -> Any:
    is_world = group is None or group is process_groups.default_group()
    for live in groups_of(None):  # The creation of those from split_group was not seen.
        services.job.name(live, "split")
    chosen = [g for g in groups_of(None) if is_world or g is group]
    is_failing, world = _is_failing(), process_groups.default_group()
    # The others may be waiting for this rank in a call on another group, which must not time out.
    share = process_groups.timeout_of(world) / 4 if world is not None else _PATIENCE
    deadline = time.monotonic() + min(_PATIENCE, services.settings().timeout or share)
    pending = {group: state for group, state, _ in _unsettled(services, chosen)}
    present = [
        one
        for one, state in pending.items()
        if _all_come(services, one, state, deadline, is_failing)
    ]
    if len(present) < len(pending) and not is_failing:
        services.warn(
            "Not every rank came to destroy_process_group, so the last calls are not verified. "
            "Call distcompat.check() on all ranks before they part.",
            True,
        )
    try:
        settle(services, present)
    finally:
        original(group)


def _is_failing() -> bool:
    """Then this rank has not made the calls that the others have, and must not hold up its exit."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or hasattr(sys, "last_value")


def _all_come(
    services: Services, group: Group, state: GroupState, deadline: float, declines: bool
) -> bool:
    key = next(iter(state.verifiers.values())).store_key
    if key is None:
        return not declines  # MPI, whose ranks must all come to its own end anyway.
    # Members that have made different numbers of calls could not settle them.
    calls = "/".join(str(verifier.calls) for verifier in state.verifiers.values())
    with contextlib.suppress(RuntimeError):  # The store's host may have left.
        store = process_groups.prefixed(key, services.job.store_for(group))
        declines |= bytes(store.compare_set("calls", "", calls)).decode() != calls
        seconds = None if declines else deadline - time.monotonic()
        return attendance.all_come(store, group.size(), seconds)
    return False
