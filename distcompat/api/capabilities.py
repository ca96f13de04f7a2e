"""``capabilities()``: what is known about a group's backends, to query or to print."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distcompat.api import install
from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.c10d.spelling import LOCAL_GRID, read_op
from distcompat.errors import DistCompatError
from distcompat.groups.state import GroupState
from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    REDUCTIONS,
    Cell,
    Collective,
    Name,
    Op,
    TensorTrait,
)
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan, make_plan
from distcompat.plan.verdicts import TRIED, UNTESTED, Status, Verdict, verdict_of

N = TypeVar("N", bound=Name)

_RENAMED = {
    "reduce_scatter_single": Collective.REDUCE_SCATTER_TENSOR,
    "all_gather_single": Collective.ALL_GATHER_TENSOR,
    "gather_single": Collective.GATHER_TENSOR,
}


@dataclass(frozen=True)
class Capabilities:
    """The verdicts on one group's backends. Print it to see every gap and its fallback."""

    plans: Mapping[str, Plan]
    """The plan for each device type."""
    notes: tuple[str, ...]

    @property
    def backends(self) -> dict[str, str]:
        """The backend's name for each device type."""
        return {device: plan.backend for device, plan in self.plans.items()}

    def supports(
        self,
        collective: str,
        op: Any = None,
        dtype: torch.dtype | str = torch.float32,
        *,
        trait: str | None = None,
        device: torch.device | str | None = None,
    ) -> bool:
        """Return whether the backend itself is known to get this call right, with no fallback.

        The arguments and errors are those of `verdict`. An untested call gives False.
        """
        return (
            self.verdict(collective, op, dtype, trait=trait, device=device).status is Status.NATIVE
        )

    def verdict(
        self,
        collective: str,
        op: Any = None,
        dtype: torch.dtype | str = torch.float32,
        *,
        trait: str | None = None,
        device: torch.device | str | None = None,
    ) -> Verdict:
        """Return what is known about one kind of call.

        Args:
            collective: The name of its function in ``torch.distributed``, such as "all_reduce".
            op: For a reduction, a ``ReduceOp`` or its name. The default is SUM.
            dtype: The tensors' dtype, or its name.
            trait: "strided", "transposed", "stacked", "uneven" or, on XLA, "subgroup".
            device: The tensors' device or device type. By default, an accelerator that has been
                probed, or else the CPU.

        Returns:
            A `Verdict`, with a ``status``, a ``detail`` and the ``evidence`` for it.

        Raises:
            ValueError: A name is unknown, or the group has no backend for the device.
        """
        cell = _cell(collective, op, dtype, trait)
        if not cell.has_meaning:
            return Verdict(Status.REFUSED, f"{cell.op} has no meaning for {cell.dtype}")
        return verdict_of(self._plan(device).verdicts, cell)

    def _plan(self, device: torch.device | str | None) -> Plan:
        if device is None:
            return max(self.plans.values(), key=_precedence)
        device_type = device.type if isinstance(device, torch.device) else device.split(":")[0]
        if device_type not in self.plans:
            raise ValueError(f"This group serves {', '.join(self.plans)}, not {device_type}.")
        return self.plans[device_type]

    def to_dict(self) -> dict[str, Any]:
        """Return every verdict, with its fallbacks, as plain data that JSON can hold."""
        return {
            "backends": [
                {
                    "backend": plan.backend,
                    "device": plan.device,
                    "verdicts": [_entry(plan, cell) for cell in plan.verdicts],
                }
                for plan in self.plans.values()
            ],
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        lines = [line for plan in self.plans.values() for line in _lines(plan)]
        if self.notes:
            lines += ["Notes", *map(wrapped, self.notes)]
        return "\n".join(lines)

    __repr__ = __str__


def capabilities(group: "dist.ProcessGroup | None" = None) -> Capabilities:
    """Return the verdicts on a group's backends.

    This does not communicate, so one rank may call it alone.

    Args:
        group: The group to ask about. By default, the default group.

    Returns:
        A `Capabilities`, which can be queried or printed.

    Raises:
        DistCompatError: There is no process group yet, this rank is not in ``group``, or ``group``
            has been destroyed.
    """
    installation = install.current()
    is_member = isinstance(group, dist.ProcessGroup)
    attached = installation and is_member and installation.registry.bound(group)
    if attached and not process_groups.is_as_registered(group):
        return Capabilities(_plans(group, attached), _notes(attached))
    if not dist.is_initialized():
        if state := installation and installation.xla_state():
            return Capabilities(state.plans, state.notes)  # A script that uses xm alone.
        raise DistCompatError("There are no verdicts yet: call init_process_group first.")
    asked: Group = process_groups.default_group() if group is None else group
    if not process_groups.is_registered(asked):
        raise DistCompatError("This rank is not in that group, or the group has been destroyed.")
    state = installation and installation.registry.state_of(asked)
    state = state or GroupState({}, notes=("Not probed: distcompat is off.",))
    if installation and "xla" in state.plans and (probed := installation.xla_state()):
        state = probed  # On XLA the verdicts belong to the replica, and not to any one group.
    return Capabilities(_plans(asked, state), _notes(state))


def _plans(group: Group, state: GroupState) -> dict[str, Plan]:
    """Return the group's plan for each device type, with all cells untested where it has none."""
    untested = dict.fromkeys(LOCAL_GRID.cells(), UNTESTED)
    return {
        device: state.plans.get(device) or make_plan(backend, device, untested)
        for device, backend in process_groups.backends(group).items()
    }


def _notes(state: GroupState) -> tuple[str, ...]:
    return (*state.notes, *state.prober.notes()) if state.prober else state.notes


def wrapped(text: str) -> str:
    return textwrap.fill(
        text, 100, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False
    )


def fallbacks_of(plan: Plan, cell: Cell) -> list[str]:
    """Return the names of the fallbacks that repair a cell, outermost first."""
    if cell.trait in (None, TensorTrait.SUBGROUP):
        return [str(step.fallback) for step in plan.routes.get(cell, ())]
    if cell.trait is TensorTrait.UNEVEN:
        op = Op.SUM if cell.collective in REDUCTIONS else None
        typical = plan.routes.get(cell._replace(op=op, dtype="float32"), ())
        return [str(step.fallback) for step in typical]
    name = Fallback.CONTIGUOUS if cell.trait in LAYOUTS else Fallback.FLATTEN
    return [str(name)] if plan.verdicts[cell].is_gap and name not in plan.skip else []


def _precedence(plan: Plan) -> tuple[bool, bool]:
    """Rank a plan as the default one: a probed accelerator, then the CPU, then the rest."""
    was_probed = any(verdict.status is Status.NATIVE for verdict in plan.verdicts.values())
    return was_probed, was_probed == (plan.device != "cpu")


def _cell(collective: str, op: Any, dtype: torch.dtype | str, trait: str | None) -> Cell:
    """Return the cell for a user's query. Raises ``ValueError`` if a name is unknown."""
    named = _RENAMED.get(collective) or _member(Collective, collective, "collective")
    if named in (Collective.BARRIER, Collective.PERMUTE):
        return Cell(named)
    if trait == TensorTrait.SUBGROUP:
        return Cell(named, trait=TensorTrait.SUBGROUP)
    if isinstance(op, torch.dtype) and named not in REDUCTIONS:
        op, dtype = None, op
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype_name not in DTYPES:
        raise ValueError(f"There is no verdict on dtype {dtype!r}. Use one of: {', '.join(DTYPES)}")
    reduces = None
    if named in REDUCTIONS:
        op = Op.SUM if op is None else op
        reduces = _member(Op, op.upper(), "op") if isinstance(op, str) else read_op(op)[0]
    if named is Collective.ALL_REDUCE and Cell(named, reduces, dtype_name).has_meaning:
        dtype_name = DTYPES[dtype_name].real or dtype_name  # dist.all_reduce passes a real view.
    return Cell(named, reduces, dtype_name, _member(TensorTrait, trait, "trait") if trait else None)


def _member(kind: type[N], name: str, what: str) -> N:
    try:
        return kind(name)
    except ValueError:
        raise ValueError(f"There is no {what} {name!r}. Use one of: {', '.join(kind)}") from None


def _entry(plan: Plan, cell: Cell) -> dict[str, Any]:
    verdict = plan.verdicts[cell]
    return {
        **{field: part and str(part) for field, part in cell._asdict().items()},
        "status": str(verdict.status),
        "detail": verdict.detail,
        "evidence": verdict.evidence,
        "fallbacks": fallbacks_of(plan, cell),
    }


def _lines(plan: Plan) -> Iterator[str]:
    """Yield a plan's text: a tally of its verdicts, and then its gaps, grouped by cause."""
    statuses = [verdict.status for verdict in plan.verdicts.values()]
    tally = ", ".join(f"{statuses.count(s)} {s}" for s in Status if s in statuses)
    tried = sum(verdict.evidence == TRIED for verdict in plan.verdicts.values())
    yield f"{plan.backend} on {plan.device}: {tally}; {tried} of these were tried"
    # One paragraph for each cause. Wrong results all differ in their values, so they are grouped
    # coarsely and only one is shown.
    causes: dict[object, list[Cell]] = {}
    for cell, verdict in plan.verdicts.items():
        if verdict.is_gap:
            is_wrong = verdict.status is Status.WRONG
            cause = (cell.trait is None, cell.dtype == "bool") if is_wrong else verdict
            causes.setdefault(cause, []).append(cell)
    for cells in causes.values():
        best = next((c for c in cells if plan.verdicts[c].evidence == TRIED), cells[0])
        yield wrapped(str(plan.verdicts[best]))
        repairs = [name for cell in cells for name in fallbacks_of(plan, cell) or ["none"]]
        collectives, ops, dtypes, traits = zip(*cells, strict=True)
        rows = {"in": collectives, "for": (*ops, *traits), "on": dtypes, "fallback": repairs}
        for label, values in rows.items():
            if text := ", ".join(dict.fromkeys(str(value) for value in values if value)):
                yield textwrap.fill(
                    text, 100, initial_indent=f"      {label:<9}", subsequent_indent=" " * 15
                )
