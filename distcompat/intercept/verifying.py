"""Bringing each of a group's calls before its verifier."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from distcompat.c10d import arguments, devices, dynamo
from distcompat.c10d.process_groups import Group
from distcompat.fallbacks.pending import Pending
from distcompat.groups.state import GroupState
from distcompat.intercept.ledger import Ledger
from distcompat.plan.calls import DTYPE_NAMES, Call
from distcompat.plan.cells import POINT_TO_POINT, Cell, Collective
from distcompat.verify.check import Check
from distcompat.verify.exchange import Link
from distcompat.verify.verifier import Verifier

SendOn = Callable[[Group, Call], Pending]
Start = Callable[[Check | None], Any]

_UNCHECKED = (*POINT_TO_POINT, Collective.BARRIER)


def counted(
    send: SendOn, group: Group, state: GroupState, call: Call, options: Any, start: Start
) -> Any:
    """``start`` makes the call, with its check if it gets one."""
    if call.collective in _UNCHECKED:
        return start(None)
    tensors = call.outputs + call.inputs
    cell = Cell(call.collective, call.op, DTYPE_NAMES[tensors[0].dtype])
    return _counted(send, group, state, cell, tensors, options, start)


def counted_unread(
    send: SendOn,
    group: Group,
    state: GroupState,
    cell: Cell,
    given: list[Any],
    native: Callable[[], Any],
) -> Any:
    """A call that cannot be read still counts, since the other members' may be plain."""
    if cell.collective in _UNCHECKED:
        return native()
    tensors = arguments.tensors_in(given)
    return _counted(send, group, state, cell, tensors, given[-1], lambda _: native())


@dynamo.untraced
def _counted(
    send: SendOn,
    group: Group,
    state: GroupState,
    cell: Cell,
    tensors: list[Tensor],
    options: Any,
    start: Start,
) -> Any:
    device = tensors[0].device
    verifier = state.verifiers.get(device.type)
    if verifier is None or devices.is_capturing(device.type):
        return start(None)  # Nobody could count a graph's replays.
    if not verifier.takes_any_device:
        verifier.device = device
    if state.batch is not None:
        state.batch.has_counted_calls = True
    elif verifier.is_due:
        take_turn(send, group, state, verifier, not getattr(options, "asyncOp", True))
    # Only the root of a gather has the whole.
    sized = tensors[-1:] if cell.collective is Collective.GATHER_TENSOR else tensors
    check = verifier.choose(cell, max(map(Tensor.numel, sized)))
    work = start(check)
    verifier.count(check)  # Not if it was refused: this rank alone may try again.
    return work


def after_batch(send: SendOn, group: Group, state: GroupState) -> None:
    for verifier in list(state.verifiers.values()):
        if verifier.is_due:
            take_turn(send, group, state, verifier, may_block=False)


def take_turn(
    send: SendOn, group: Group, state: GroupState, verifier: Verifier, may_block: bool
) -> None:
    verifier.take_turn(_link(send, group, state, verifier), may_block)


def settle(send: SendOn, group: Group, state: GroupState, verifier: Verifier) -> None:
    verifier.settle(_link(send, group, state, verifier))


def _link(send: SendOn, group: Group, state: GroupState, verifier: Verifier) -> Link:
    device = verifier.device
    rank, size = state.place_in(group)
    return Link(state.plans[device.type], rank, size, device, functools.partial(send, group))


def before_destroying(ledger: Ledger, around: Callable[..., Any]) -> None:
    module, name = dist.distributed_c10d, "destroy_process_group"
    if (module, name) not in ledger:
        ledger.wrap(module, name, "to settle the last checks", around)
        ledger.rebind(module, [name])
