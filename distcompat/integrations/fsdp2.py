"""Makes FSDP2 use SUM where its own ReduceOp is not native, and repairs fsdp2-double-division.

The group's fallback would make up for a missing op too, but it must copy the gradients to scale
them. FSDP2 knows that the factor is the same on all ranks, so it can use SUM and divide its shard.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from distcompat.c10d import dynamo, process_groups, spelling
from distcompat.c10d.process_groups import Group
from distcompat.environment.versions import release
from distcompat.errors import summarize
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.integrations import fsdp2_check
from distcompat.intercept import silent
from distcompat.intercept.ledger import Ledger
from distcompat.plan.calls import DTYPE_NAMES
from distcompat.plan.cells import Cell, Collective, Op
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import Status, verdict_of

_FUNCTION = "_get_gradient_divide_factors"
_PARAMETERS = [
    "reduce_scatter_group",
    "all_reduce_group",
    "reduce_dtype",
    "device_type",
    "factor",
    "force_sum_reduction_for_comms",
]
# In torch 2.6 and 2.7 the function chooses no op. FSDP2 then uses AVG, whose fallback needs no
# copy.
_WITHOUT_A_FACTOR = (_PARAMETERS[:3], _PARAMETERS[:4])
_SEEN_TO_DIVIDE_TWICE = ((2, 10), (2, 11), (2, 12), (2, 13))

_DIVIDES_TWICE = "FSDP2 would silently divide these gradients twice (fsdp2-double-division)."

Choice = tuple[float | None, float | None, Any, Any]
"""FSDP2's divisors before and after the reduction, its reduce-scatter op and its all-reduce op."""


def patch(
    module: ModuleType, ledger: Ledger, registry: Registry, warn: Callable[[str], None]
) -> None:
    """Wrap the function that chooses FSDP2's divisors and ops, if we know its signature."""
    function = getattr(module, _FUNCTION, None)
    parameters = function and list(inspect.signature(function).parameters)
    if parameters in _WITHOUT_A_FACTOR:
        return
    if parameters != _PARAMETERS:
        warn(
            f"FSDP2 in torch {torch.__version__} is not one that distcompat knows. Its "
            "collectives are still repaired, at the cost of a copy of the gradients."
        )
        return
    reason = "to use SUM where FSDP2's op is not native, and to divide only once"
    ledger.wrap(module, _FUNCTION, reason, _Chooser(module, registry, warn))
    names = list(inspect.signature(module.foreach_reduce).parameters)
    if "all_reduce_hook" in names:
        reason = "so that an all-reduce hook sees divided gradients, also where FSDP2 gets SUM"
        around = functools.partial(_with_divided_hook, names.index("all_reduce_hook"))
        # The calling module has already imported the function by name, or is about to.
        caller = sys.modules.get(f"{module.__package__}._fsdp_param_group")
        owner = caller if hasattr(caller, "foreach_reduce") else module
        ledger.wrap(owner, "foreach_reduce", reason, around)


class _Deferred(threading.local):
    divisor: float | None = None
    """The divisor that this thread's latest reduction applies after its hook, or None.

    This is set only where stock FSDP2 would have divided before the hook.
    """


_deferred = _Deferred()


def _with_divided_hook(position: int, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call ``foreach_reduce`` so that its all-reduce hook sees divided gradients, as on stock.

    With SUM forced, FSDP2 divides only after the hook. So we divide before the hook, and undo that
    after it.
    """
    hook = args[position] if len(args) > position else None
    if hook is None or dynamo.is_tracing():
        return reduce(*args, **kwargs)

    def on_divided(gradients: torch.Tensor) -> None:
        if (divisor := _deferred.divisor) is None:
            hook(gradients)
        else:
            hook(gradients.div_(divisor))
            gradients.mul_(divisor)

    return reduce(*args[:position], on_divided, *args[position + 1 :], **kwargs)


class _Chooser:
    """Wraps ``_get_gradient_divide_factors``, and corrects the `Choice` that it returns.

    It forces SUM if the op is not trusted on the backend. It also drops the divisors if torch will
    divide a one-rank shard by the factor anyway.
    """

    def __init__(self, module: ModuleType, registry: Registry, warn: Callable[[str], None]) -> None:
        self._module = module
        self._registry = registry
        self._warn = warn

    def __call__(
        self,
        original: Callable[..., Choice],
        reduce_scatter_group: Group,
        all_reduce_group: Group,
        reduce_dtype: torch.dtype,
        device_type: str = "",
        factor: float | None = None,
        force_sum_reduction_for_comms: bool = False,
    ) -> Choice:
        groups = reduce_scatter_group, all_reduce_group
        choose = functools.partial(original, *groups, reduce_dtype, device_type, factor)
        choice = choose(force_sum_reduction_for_comms)
        if dynamo.is_tracing() or isinstance(reduce_scatter_group, fsdp2_check.LoneGroup):
            return choice
        stock = choice
        states = [None if group is None else self._registry.state_of(group) for group in groups]
        observes = any(state and state.observes for state in states)
        outcome = silent.OBSERVED if observes else silent.REPAIRED
        warned, logs = self._registry.warned, process_groups.is_first_rank()
        plans = _plans(groups, states, device_type)
        skipped = {name for plan in plans if plan for name in plan.skip}
        one_shard = reduce_scatter_group is None or reduce_scatter_group.size() == 1
        # Only then does the division inside torch's one-shard branch matter.
        divides_itself = one_shard and factor not in (None, 1) and self._branch_divides
        may_cancel = Fallback.FSDP2_DIVIDE_ONCE not in skipped

        collectives = Collective.REDUCE_SCATTER_TENSOR, Collective.ALL_REDUCE
        wants_sum = False
        for plan, collective, torch_op in zip(plans, collectives, choice[2:], strict=True):
            if plan and (op := spelling.read_op(torch_op)[0]) is not Op.SUM:
                cell = Cell(collective, op, DTYPE_NAMES[reduce_dtype])
                status = verdict_of(plan.verdicts, cell).status
                # Nearly every backend has AVG, and few have PREMUL_SUM.
                trusted = status is Status.NATIVE or (status is Status.UNTESTED and op is Op.AVG)
                # With no agreement, only a sure gap may change the op.
                trusted |= not plan.is_agreed
                forced = Fallback.FSDP2_FORCE_SUM in plan.force
                if Fallback.FSDP2_FORCE_SUM not in skipped:
                    silent.warn(warned, plan, cell, logs, outcome)
                wants_sum |= not trusted or forced or plan.touches(cell)
        # Do not force SUM if that could cause a double division that we would not cancel.
        is_safe = divides_itself is False or (divides_itself and may_cancel)
        if wants_sum and is_safe and Fallback.FSDP2_FORCE_SUM not in skipped:
            self._registry.count(Fallback.FSDP2_FORCE_SUM)
            choice = choose(True)
        if divides_itself and may_cancel and choice[:2] != (None, None):
            self._registry.count(Fallback.FSDP2_DIVIDE_ONCE)
            # Otherwise only our forcing of SUM led to it, and stock would have been right.
            if force_sum_reduction_for_comms or not wants_sum:
                silent.say_once(warned, _DIVIDES_TWICE, f"{_DIVIDES_TWICE} {outcome}", logs)
            choice = (None, None, *choice[2:])
        if observes:
            choice = stock
        _deferred.divisor = choice[1] if stock[1] is None else None
        return choice

    @functools.cached_property
    def _branch_divides(self) -> bool | None:
        """Whether torch also divides a one-rank shard by the factor, or None if we cannot tell."""
        try:
            return fsdp2_check.divides_twice(self._module)
        except Exception as error:
            if (release(torch.__version__) or ())[:2] in _SEEN_TO_DIVIDE_TWICE:
                return True
            self._warn(
                f"Could not check whether FSDP2 in torch {torch.__version__} divides twice when a "
                f"shard group has one rank ({summarize(error)}). Its divisors are left as they are."
            )
            return None


def _plans(
    groups: tuple[Group, Group], states: list[GroupState | None], device_type: str
) -> list[Plan | None]:
    """Return the plans of the shard group and the replica group, with None for a missing one.

    Under HSDP every rank of the mesh must make the same choice, so we use the plans from before the
    groups' own probes. A gap that only those probes found is repaired by the group's fallback.
    """
    is_mesh = all(group is not None and group.size() > 1 for group in groups)
    if is_mesh:
        return [state.mesh_plans.get(device_type) if state else None for state in states]
    return [state.plans.get(device_type) if state else None for state in states]
