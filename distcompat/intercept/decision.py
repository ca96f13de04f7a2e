"""Decides whether a call needs a fallback on its group, and which one."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from distcompat.c10d.process_groups import Group
from distcompat.environment.components import Component
from distcompat.errors import UnsupportedError
from distcompat.fallbacks import executor
from distcompat.fallbacks.executor import Repair
from distcompat.fallbacks.order import Order
from distcompat.faults.catalogue import BY_ID
from distcompat.faults.fault import Situation
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.intercept import silent
from distcompat.plan.calls import Call
from distcompat.plan.cells import REDUCE_SCATTERS, Collective
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan

if TYPE_CHECKING:
    from distcompat.intercept.verifying import Tally

WRITES_OUTSIDE_INFERENCE = BY_ID["gloo-inference-mode"].may_affect(
    Situation("gloo", "cpu", {Component.TORCH: torch.__version__})
)
"""Whether this torch's gloo fails to write to inference tensors (gloo-inference-mode)."""

_COPIED_INTO = (
    *(Collective.ALL_GATHER, Collective.ALL_GATHER_COALESCED),
    *(Collective.GATHER, Collective.ALL_REDUCE_COALESCED),
)


class Decision(NamedTuple):
    """How to run a call."""

    repair: Repair
    """The fallbacks to use. `executor.NONE` for a call that goes to the backend as it is."""
    order: Order | None
    device: torch.device
    holds_for_kind: bool
    """Whether every call of this kind on contiguous tensors is native too, and can skip parsing."""
    tally: "Tally | None" = None
    """Counts such calls for verification, if the group is verified."""


def decide(
    registry: Registry, group: Group, state: GroupState, call: Call, is_async: bool
) -> Decision:
    """Run any probe that is due, and choose the call's repair. The decision is cached."""
    tensors = executor.cache_key(call) if call.inputs or call.outputs else call.barrier_device
    is_inference = WRITES_OUTSIDE_INFERENCE and any(map(Tensor.is_inference, call.outputs))
    key = id(group), tensors, is_async, is_inference
    decision: Decision | None = registry.decisions.get(key)
    if decision is not None:
        return decision
    device, cells = call.device, call.cells
    state.probe_if_due(group, device, cells)
    plan, order = state.plans.get(device.type), state.orders.get(device.type)
    if plan is not None and state.observes:
        observe(registry, plan, call)
    if plan is None or state.observes:
        return Decision(executor.NONE, None, device, holds_for_kind=False)
    repair = _repair(plan, call, is_async, is_inference)
    if repair is not executor.NONE:
        silent.warn_of_repair(registry.warned, plan, call)
    holds_for_kind = not (
        repair is not executor.NONE
        or any(state.may_repair(device.type, cell) for cell in cells)
        # Another call's tensor may be a lazy conjugate.
        or any(map(Tensor.is_complex, call.tensors))
    )
    decision = Decision(repair, order, device, holds_for_kind)
    # Do not cache while a probe is still due, as it is when a batch has put it off.
    if not any(state.is_probe_due(device.type, cell) for cell in cells):
        registry.remember(key, decision, 1 + len(call.tensors) + len(call.input_splits))
    return decision


def _repair(plan: Plan, call: Call, is_async: bool, is_inference: bool) -> Repair:
    """Return the call's repair according to the plan, or `executor.NONE`."""
    repair = executor.NONE
    if call.collective in plan.wrapped:
        repair = executor.choose_repair(plan, call)
    if repair is not executor.NONE:
        return repair
    # These two faults are cured by what every repair gets: aliases of the tensors, and our own
    # Work.
    fallback = None
    if is_inference and plan.traits.family == "gloo" and call.collective in _COPIED_INTO:
        fallback = Fallback.INFERENCE_ALIAS  # gloo-inference-mode
    elif is_async and plan.traits.reduce_scatter_copies and call.collective in REDUCE_SCATTERS:
        fallback = Fallback.ADD_FUTURE  # gloo-reduce-scatter-no-future
    if fallback is None or fallback in plan.skip:
        return executor.NONE
    return Repair((fallback,), cell=call.cell)


def observe(registry: Registry, plan: Plan, call: Call) -> None:
    """Count the repair that the call would get, for ``DISTCOMPAT=observe``."""
    fallbacks: tuple[Fallback, ...] = ()
    try:
        repair = _repair(plan, call, is_async=False, is_inference=False)
        if repair is executor.NONE:
            return
        fallbacks = repair.fallbacks
    except UnsupportedError:
        pass
    registry.counts.update(fallbacks)
    registry.count_site(fallbacks, call.cell)
    silent.warn_of_repair(registry.warned, plan, call, silent.OBSERVED)
