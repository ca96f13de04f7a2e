"""Warns of calls that stock torch gets silently wrong: once for each kind, with the user's line."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from distcompat.c10d import arguments, user_code
from distcompat.fallbacks import layout
from distcompat.faults import catalogue
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell, Collective, TensorTrait
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import CATALOGUE, Status, Verdict, verdict_of

logger = logging.getLogger("distcompat")

REPAIRED = "This call is repaired."
OBSERVED = "This call is NOT repaired, since DISTCOMPAT=observe is set."

# These move a dense tensor's memory as it lies, which is right if all ranks have the same strides.
_KEEP_MEMORY_ORDER = (Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST)


def is_silent(verdict: Verdict) -> bool:
    """Whether the fault gives a wrong result, rather than an error."""
    if verdict.evidence == CATALOGUE and verdict.detail in catalogue.BY_ID:
        return not catalogue.BY_ID[verdict.detail].errors
    return verdict.status is Status.WRONG


def warn_of_repair(warned: set[Hashable], plan: Plan, call: Call, outcome: str = REPAIRED) -> None:
    """Warn if a repaired call would have been silently wrong.

    The op and dtype are the same on all ranks, so only the group's rank 0 warns of those. Any rank
    may warn of its own tensors' layout.
    """
    for cell in call.cells:
        warn(warned, plan, cell, call.rank == 0, outcome)
    if cell_of_layout := _layout_cell(call.collective, call.tensors):
        warn(warned, plan, cell_of_layout, True, outcome)


def warn_of_stock(
    warned: set[Hashable], plans: Mapping[str, Plan], collective: Collective, given: list[Any]
) -> None:
    """Warn if a call may be silently wrong on a group that has no agreed plan to repair it."""
    found = arguments.foreign_cell(collective, given)
    if found is None or (plan := plans.get(found[0].type)) is None:
        return
    outcome = (
        "This call is NOT repaired, because this group's members have not agreed on a plan. Call "
        "distcompat.attach(group) on all of them."
    )
    tensors = list(filter(arguments.is_data, arguments.tensors_in(given)))
    for cell in filter(None, [found[1], _layout_cell(collective, tensors)]):
        warn(warned, plan, cell, True, outcome)


def warn(
    warned: set[Hashable], plan: Plan, cell: Cell, logs: bool, outcome: str = REPAIRED
) -> None:
    """Warn if this cell's fault is silent. ``logs`` says whether this rank should print."""
    verdict = verdict_of(plan.verdicts, cell)
    if is_silent(verdict):
        where = f"{plan.backend} on {plan.device}"
        what = f"The probe has seen {where} give silently wrong results for {cell}."
        if verdict.status is not Status.WRONG:
            what = f"{where} can give silently wrong results for {cell} ({verdict.detail})."
        say_once(warned, (plan.backend, plan.device, cell, outcome), f"{what} {outcome}", logs)


def say_once(warned: set[Hashable], kind: Hashable, message: str, logs: bool) -> None:
    """Log a warning with the user's line, unless one of this ``kind`` has been logged."""
    if logs and kind not in warned:
        warned.add(kind)
        line = user_code.line()
        logger.warning("distcompat: %s%s", line and f"{line}: ", message)


def _layout_cell(collective: Collective, tensors: list[Tensor]) -> Cell | None:
    """Return the cell for strided or transposed tensors, or None if their layout is harmless."""
    if not all(map(layout.is_dense, tensors)):
        return Cell(collective, trait=TensorTrait.STRIDED)
    if collective in _KEEP_MEMORY_ORDER or all(map(Tensor.is_contiguous, tensors)):
        return None
    return Cell(collective, trait=TensorTrait.TRANSPOSED)
