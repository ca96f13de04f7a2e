"""Finishes the last verification checks in ``destroy_process_group``, or at exit.

Stock torch waits for no other rank at those points. So the ranks first meet in the store, and make
no collective unless all have arrived. Every wait has a deadline, and only a wrong result raises.
"""

import contextlib
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distcompat.c10d import process_groups, stores
from distcompat.c10d.process_groups import Group
from distcompat.errors import ProbeError, WrongResultError, summarize
from distcompat.groups import exiting
from distcompat.groups.services import Services
from distcompat.groups.state import GroupState
from distcompat.intercept import verifying
from distcompat.probe import attendance
from distcompat.probe.deadline import Deadline
from distcompat.probe.interruptible import Interruptible
from distcompat.verify.verifier import Verifier

_PATIENCE = 30.0
"""The seconds to wait for the other ranks, and then again for the checks."""
_FOR_AN_ANSWER = 5.0
"""Seconds after which the store counts as frozen."""


def groups_made_by_torch() -> list[Group]:
    return list(filter(process_groups.is_made_by_torch, process_groups.live_groups()))


def before_destroying(services: Services, group: Group | None) -> None:
    """Finish the checks of the groups that ``destroy_process_group(group)`` is about to destroy.

    This may raise `WrongResultError`, and the caller must still destroy the groups if it does.
    """
    if (world := process_groups.default_group()) is None:
        return
    try:
        _part(services, world, world if group is None else group)
    except WrongResultError as error:
        if not exiting.is_exiting():  # As after atexit.register(destroy_process_group).
            raise
        traceback.print_exception(type(error), error, None)
        exiting.fail()


def at_exit(services: Services) -> None:
    """Finish the checks of torch's groups, and warn if an attached group has some left."""
    before_destroying(services, None)
    attached = (g for g in process_groups.live_groups() if not process_groups.is_made_by_torch(g))
    if any(verifying.unsettled(services.registry, attached)) and not exiting.is_failing():
        _warn(services, "A group was attached", "distcompat.check(group) on all its members")


def _part(services: Services, world: Group, leaving: Group) -> None:
    """Meet the other ranks in the store, and settle each group whose ranks have all arrived."""
    groups = groups_made_by_torch()
    for live in groups:  # The creation of those from split_group was not seen.
        services.job.name(live, "split")
    chosen = [group for group in groups if leaving is world or group is leaving]
    pending = list(verifying.unsettled(services.registry, chosen))
    # The others may be waiting for this rank in a call on another group, which must not time out.
    patience = min(_PATIENCE, services.settings().timeout or process_groups.timeout_of(world) / 4)
    # A rank that is failing has not made the calls that the others have, and must not linger.
    deadline = None if exiting.is_failing() else time.monotonic() + patience
    with contextlib.closing(_meetings.setdefault(world, _Meetings())) as meetings:
        states = {group: state for group, state, _ in pending}
        present = [g for g in states if meetings.all_come(services, g, states[g], deadline)]
        if leaving is world and (pending or process_groups.has_had_subgroups()):
            meetings.leave(services, world, deadline)
    if len(present) < len(states) and deadline is not None:
        _warn(services, "Not every rank came in time, or the store did not answer")
    errors = [_settle(services, *one) for one in pending if one[0] in present]
    if error := next(filter(None, errors), None):
        raise error


def _settle(
    services: Services, group: Group, state: GroupState, verifier: Verifier
) -> WrongResultError | None:
    """Finish one verifier's checks under a deadline, and return its wrong result if it has one."""
    deadline = Deadline(stall=_PATIENCE)
    link = verifying.link_for(services.methods.send, group, state, verifier)

    def send(call: Any) -> Any:
        deadline.progress()  # Once this rank has given up, it makes no more calls.
        return link.send(call)

    def settle() -> WrongResultError | None:
        try:
            verifier.settle(replace(link, send=send))
        except WrongResultError as error:
            return error.with_traceback(None)  # A traceback would keep the group alive.
        return None

    try:
        return deadline.run(link.device, settle)
    except (ProbeError, RuntimeError) as error:
        _warn(services, f"The ranks could not exchange their checks ({summarize(error)})")
        return None


def _warn(services: Services, cause: str, cure: str = "distcompat.check() on all ranks") -> None:
    services.warn(
        f"{cause}, so the last calls are not verified. Call {cure} before they part.", True
    )


class _Meetings:
    """One job's meetings in its store. Once the store has frozen, nothing waits for it again."""

    def __init__(self) -> None:
        self._calls = Interruptible()
        self._held: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
        """How many meetings each group has had.

        There can be several, since an exit handler may make more calls and then destroy the group.
        """
        self._has_left = False

    def close(self) -> None:
        self._calls.close()

    def all_come(
        self, services: Services, group: Group, state: GroupState, deadline: float | None
    ) -> bool:
        """Return whether all the group's ranks arrive by the deadline, with equal call counts.

        If ``deadline`` is None this rank declines, which makes the answer False for every rank.
        """
        if (key := _key_of(state)) is None:
            return deadline is not None and not _is_mpi_finalized()  # MPI's ranks all end together.
        held = self._held.get(group, 0)
        store = process_groups.prefixed(f"{key}/{held}", services.job.store_for(group))
        # Ranks that have made different numbers of calls cannot settle them.
        calls, size = "/".join(str(v.calls) for v in state.verifiers.values()), group.size()
        own = stores.padded(calls.encode())
        first = self._ask(lambda: bytes(store.compare_set("calls", "", own)).decode().strip())
        if first is None:
            return False
        seconds = None  # This rank declines.
        if deadline is not None and first == calls:
            seconds = deadline - time.monotonic()
        have_come = bool(self._ask(lambda: attendance.all_come(store, size, seconds), seconds))
        self._held[group] = held + have_come
        return have_come

    def leave(self, services: Services, world: Group, deadline: float | None) -> None:
        """Leave the store. If rank 0 hosts it, rank 0 waits until the others have left too."""
        state = services.registry.bound(world)
        key = _key_of(state) if state and state.verifiers else None
        if key is None or self._has_left or stores.is_the_launchers():
            return
        self._has_left = True
        store, size = process_groups.prefixed(key, services.job.store_for(world)), world.size()
        left = self._ask(lambda: store.add("left", 1))
        while world.rank() == 0 and left and left < size and time.monotonic() < (deadline or 0):
            time.sleep(0.01)
            left = self._ask(lambda: store.add("left", 0))

    def _ask(self, action: Callable[[], Any], seconds: float | None = None) -> Any:
        """Return the result of a call to the store, or None if its host has left or is frozen.

        ``seconds`` is how long the call itself is allowed to wait.
        """
        deadline = time.monotonic() + max(seconds or 0, 0) + _FOR_AN_ANSWER
        with contextlib.suppress(RuntimeError):
            return self._calls.call(action, deadline, tick=lambda: None)
        return None


_meetings: "weakref.WeakKeyDictionary[Group, _Meetings]" = weakref.WeakKeyDictionary()


def _key_of(state: GroupState) -> str | None:
    return next(iter(state.verifiers.values())).store_key


def _is_mpi_finalized() -> bool:
    """Return whether the script has called ``MPI.Finalize()``, after which a call would abort."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and bool(mpi.Is_finalized())
