"""Passes each of a group's calls to its verifier, which counts it and may check it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import arguments, devices, dynamo, user_code
from distcompat.c10d.process_groups import Group
from distcompat.fallbacks.pending import Pending
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.plan.calls import DTYPE_NAMES, Call
from distcompat.plan.cells import POINT_TO_POINT, Cell, Collective
from distcompat.verify.check import Check
from distcompat.verify.exchange import Link
from distcompat.verify.verifier import Verifier

SendOn = Callable[[Group, Call], Pending]
Start = Callable[[Check | None], Any]

_UNCHECKED = (*POINT_TO_POINT, Collective.BARRIER)


def counted(send: SendOn, group: Group, state: GroupState, call: Call, start: Start) -> Any:
    """Count a call, and make it by ``start``, which is given the call's check or None."""
    if call.collective in _UNCHECKED:
        return start(None)
    tensors = call.outputs + call.inputs
    cell = Cell(call.collective, call.op, DTYPE_NAMES[tensors[0].dtype])
    return _counted(send, group, state, cell, tensors, start)


def counted_unread(
    send: SendOn,
    group: Group,
    state: GroupState,
    cell: Cell,
    given: list[Any],
    native: Callable[[], Any],
) -> Any:
    """Count and make a call that cannot be parsed, since other ranks' calls may be plain."""
    if cell.collective in _UNCHECKED:
        return native()
    return _counted(send, group, state, cell, arguments.tensors_in(given), lambda _: native())


class Tally(NamedTuple):
    """Counts plain native calls of one kind on the fast path, when no check or turn is due.

    Those are nearly all of a job's calls, and parsing them would cost more than all its checks.
    """

    state: GroupState
    cell: Cell
    device: torch.device

    def admit(self, tensor: Any, first: Any) -> Callable[[], None] | None:
        """Return what to call once the call has started, or None if it must go to `counted`.

        ``tensor`` is the call's input. ``first`` is its first argument, which may be a larger
        output.
        """
        state, cell, device = self
        verifier = state.verifiers.get(device.type)
        if verifier is None or verifier.is_due or state.batch or devices.is_capturing(device.type):
            return None
        elements = max(tensor.numel(), first.numel() if type(first) is Tensor else 0)
        if verifier.wants(cell, elements):
            return None
        return functools.partial(verifier.count, cell, elements, None)


def tally_for(state: GroupState, call: Call) -> Tally | None:
    if not state.verifiers or call.collective in _UNCHECKED:
        return None
    return Tally(state, call.cell._replace(trait=None), call.device)


@dynamo.untraced
def _counted(
    send: SendOn,
    group: Group,
    state: GroupState,
    cell: Cell,
    tensors: list[Tensor],
    start: Start,
) -> Any:
    """Take the verifier's turn if one is due, then make the call and count it."""
    device = tensors[0].device
    verifier = state.verifiers.get(device.type)
    if verifier is None or devices.is_capturing(device.type):
        # A captured call is left out, because a graph's replays cannot be counted.
        return start(None)
    if not verifier.takes_any_device:
        verifier.device = device
    if state.batch is not None:
        state.batch.has_counted_calls = True
    elif verifier.is_due:
        verifier.take_turn(link_for(send, group, state, verifier))
    # Only the root of a gather has the whole.
    sized = tensors[-1:] if cell.collective is Collective.GATHER_TENSOR else tensors
    elements = max(map(Tensor.numel, sized))
    check = verifier.choose(cell, elements)
    # A check waits for the group's earlier calls. Where it cannot, this rank makes no record.
    work = start(check if check and _may_block(state, device.type) else None)
    # A call that raised is not counted, because this rank alone may try it again.
    verifier.count(cell, elements, check)
    return work


def after_batch(send: SendOn, group: Group, state: GroupState) -> None:
    """Take the turns that fell due during a coalesced batch."""
    for verifier in list(state.verifiers.values()):
        if verifier.is_due:
            verifier.take_turn(link_for(send, group, state, verifier))


def unsettled(
    registry: Registry, groups: Iterable[Group]
) -> Iterator[tuple[Group, GroupState, Verifier]]:
    """Yield each verifier of these groups that has checks left to settle, with its group."""
    for group in groups:
        if (state := registry.bound(group)) and not state.has_changed(group):
            for verifier in dict.fromkeys(state.verifiers.values()):
                if verifier.has_checks:
                    yield group, state, verifier


def _may_block(state: GroupState, device_type: str) -> bool:
    """Whether this thread may wait for a collective. A backend's only worker thread may not."""
    return not (state.plans[device_type].traits.orders_calls and user_code.is_in_a_callback())


def link_for(send: SendOn, group: Group, state: GroupState, verifier: Verifier) -> Link:
    device = verifier.device
    rank, size = state.place_in(group)
    plan, order = state.plans[device.type], state.orders.get(device.type)
    may_block = _may_block(state, device.type)
    return Link(plan, rank, size, device, functools.partial(send, group), order, may_block)


dynamo.never_trace(Tally.admit)
