"""Telling, without parsing them, that the commonest calls need no repair.

Parsing takes a good part of a small collective's time. These look only at the arguments as
``torch.distributed`` itself passes them, and say "native" only where the executor would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import spelling
from distcompat.core.calls import DTYPE_NAMES
from distcompat.core.cells import (
    ALL_TO_ALLS,
    REDUCE_SCATTERS,
    REDUCTIONS,
    Cell,
    Collective,
    Op,
    TensorTrait,
)
from distcompat.core.fallback_names import Fallback
from distcompat.environment.components import Component
from distcompat.fallbacks import executor
from distcompat.fallbacks.order import CallOrder
from distcompat.faults.catalogue import BY_ID
from distcompat.faults.fault import Situation
from distcompat.patches.registry import GroupState

WRITES_OUTSIDE_INFERENCE = BY_ID["gloo-inference-mode"].may_affect(
    Situation("gloo", "cpu", {Component.TORCH: torch.__version__})
)


class Native(NamedTuple):
    """What holds for every plain call of one collective, on one device and dtype."""

    is_always: bool
    ops: frozenset[int]
    """For a reduction, the codes of the ops with no gap."""
    lacks_a_future: bool
    """Then an async call needs a Work of ours."""
    order: CallOrder | None


_NEVER = Native(False, frozenset(), False, None)

Reader = Callable[[tuple[Any, ...]], Tensor | None]
"""From the arguments to a tensor that the others are like, if they are and all are contiguous.

For another overload, or a sparse or nested tensor, it may raise one of `OTHER_OVERLOAD`.
"""
OTHER_OVERLOAD = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def may_lack_a_future(state: GroupState, device_type: str) -> bool:
    """Whether an async reduce-scatter may be gloo's: gloo-reduce-scatter-no-future."""
    if state.has_scatter_futures or state.observes:
        return False
    plan = state.plans.get(device_type)
    return bool(plan and plan.traits.reduce_scatter_copies and Fallback.ADD_FUTURE not in plan.skip)


def native_for(state: GroupState, collective: Collective, tensor: Tensor) -> Native:
    name, kind = DTYPE_NAMES.get(tensor.dtype), tensor.device.type
    if name is None or tensor.is_complex():  # A complex tensor may be a lazy conjugate.
        return _NEVER
    if kind not in state.backends or state.verifiers:  # It may be staged, or checked.
        return _NEVER
    state.note_device(tensor.device)
    plan = state.plans.get(kind) or state.watched.get(kind)
    if plan is not None and Fallback.SKIP_EMPTY in plan.force:
        return _NEVER
    traits = (None, TensorTrait.UNEVEN) if collective in ALL_TO_ALLS else (None,)

    def is_native(op: Op | None) -> bool:
        return plan is None or not any(
            executor.is_gap(plan, cell)
            or plan.limits_size_of(cell)
            or state.is_probe_due(kind, cell)
            for cell in (Cell(collective, op, name, trait) for trait in traits)
        )

    order = state.orders.get(kind)
    if collective not in REDUCTIONS:
        return Native(is_native(None), frozenset(), False, order)
    ops = frozenset(spelling.CODES[op] for op in Op if is_native(op))
    return Native(
        False, ops, collective in REDUCE_SCATTERS and may_lack_a_future(state, kind), order
    )


def _is_dense(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_neg()


def _one(args: tuple[Any, ...]) -> Tensor | None:
    if type(args[0]) is not list:
        return None
    (tensor,) = args[0]
    is_dense = type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_neg()
    return tensor if is_dense else None


def _pair(args: tuple[Any, ...]) -> Tensor | None:
    output, tensor = args[0], args[1]
    if not (type(tensor) is type(output) is Tensor and tensor.is_contiguous()):
        return None
    if not output.is_contiguous() or tensor.is_neg() or output.is_neg():
        return None
    dims = tensor.ndim
    if dims == output.ndim and (dims == 1 or (dims and tensor.shape[1:] == output.shape[1:])):
        return tensor
    return None


def _list_and_one(parts: Any, own: Any) -> Tensor | None:
    tensor = _one((own,))
    if tensor is None or type(parts) is not list:
        return None
    if not parts:  # This rank is not the root.
        return tensor
    dtype, shape = tensor.dtype, tensor.shape
    for part in parts[0]:
        if part.shape != shape or not _is_dense(part) or part.dtype is not dtype:
            return None
    return None if WRITES_OUTSIDE_INFERENCE and any(map(Tensor.is_inference, parts[0])) else tensor


READERS: dict[Collective, Reader] = {
    Collective.ALL_REDUCE: _one,
    Collective.REDUCE: _one,
    Collective.BROADCAST: _one,
    Collective.SEND: _one,
    Collective.RECV: _one,
    Collective.REDUCE_SCATTER_TENSOR: _pair,
    Collective.ALL_GATHER_TENSOR: _pair,
    Collective.ALL_TO_ALL_SINGLE: _pair,
    Collective.ALL_TO_ALL: lambda args: None,  # Its cell depends on every part's size.
    Collective.ALL_GATHER: lambda args: _list_and_one(args[0], args[1]),
    Collective.GATHER: lambda args: _list_and_one(args[0], args[1]),
    Collective.REDUCE_SCATTER: lambda args: _list_and_one(args[1], args[0]),
    Collective.SCATTER: lambda args: _list_and_one(args[1], args[0]),
}
