"""Carrying out a plan: whether a call needs repair, and running it through its fallbacks."""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.errors import UnsupportedError
from distcompat.fallbacks import IMPLEMENTATIONS, coalesced, layout, pieces, shapes
from distcompat.fallbacks.pending import Pending, Send
from distcompat.plan.calls import Call
from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    MEANINGFUL,
    UNCOALESCED,
    Cell,
    Collective,
    Op,
    TensorTrait,
)
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan, Route
from distcompat.plan.rewrites import sums_in_halves
from distcompat.plan.verdicts import Status, Verdict, verdict_of, worst


class Repair(NamedTuple):
    """What is to be done with a call."""

    fallbacks: tuple[Fallback, ...]
    route: Route = ()
    copies: bool = False
    flattens: bool = False
    singles: tuple[tuple[coalesced.Bucket, "Repair"], ...] = ()
    """For a coalesced call that is taken apart."""
    limited: Plan | None = None
    """The plan, if what is sent may have to go in pieces."""
    cell: Cell | None = None
    divides_first: bool = False
    has_step_before: bool = False
    """Whether it may read or write a tensor before the backend does."""


_ONLY_VIEWS = {
    *(Fallback.AS_BYTES, Fallback.AS_REAL, Fallback.BOOL_AS_UINT8),
    *(Fallback.AS_LIST, Fallback.FLATTEN),
}
_NOWHERE = torch.device("meta")

NONE = Repair(())
_SKIP = Repair((Fallback.SKIP_EMPTY,))


def cache_key(call: Call) -> Hashable:
    """Return all that `choose_repair` reads, of a call on a given group.

    Choosing costs more than a small collective does, and training repeats its calls.
    """
    tensors = call.inputs if call.inputs is call.outputs else call.inputs + call.outputs
    return (
        call.collective,
        call.op,
        call.peer,
        call.input_splits,
        call.output_splits,
        len(call.inputs),
        len(call.outputs),
        *[
            (t.dtype, t.shape, t.is_cpu or t.device, layout.is_plain(t) or t.stride())
            for t in tensors
        ],
    )


def mixes_dtypes(plan: Plan, collective: Collective, tensors: list[Tensor]) -> bool:
    """NCCL takes several dtypes in a coalesced gather or reduce-scatter. CPU backends may not."""
    return (
        collective in UNCOALESCED
        and collective is not Collective.ALL_REDUCE_COALESCED
        and plan.device == "cpu"
        and plan.is_agreed
        and Fallback.ONE_BY_ONE not in plan.skip
        and len({tensor.dtype for tensor in tensors}) > 1
    )


def choose_repair(plan: Plan, call: Call) -> Repair:
    """Return what is to be done with a call, which is `NONE` if it needs nothing.

    Raises, before anything is sent or written, if the call cannot be made right.
    """
    for cell in call.cells:
        _raise_if_unrepairable(plan, cell, call)
    needs_repair = (
        any(map(plan.touches, call.cells))
        or mixes_dtypes(plan, call.collective, call.inputs)
        or _needs_contiguous(plan, call)
        or _needs_flattening(plan, call)
        or _skips_empty(plan, call)
        or pieces.may_exceed(plan.limits, call)
    )
    if not needs_repair:
        return NONE
    shapes.check(call)
    return _choose_repair(plan, call)._replace(cell=call.cell)


def start(repair: Repair, call: Call, send: Send, counts: Counter[str]) -> Pending:
    """``send`` is the way to the backend."""
    if repair is NONE:
        return send(call)
    if not torch.is_inference_mode_enabled():
        return _start(repair, layout.aliased(call), send, counts)
    # Scratch made in inference mode could not be written by a backend's thread, or a later wait.
    with torch.inference_mode(False):
        return _start(repair, layout.aliased(call), send, counts)


def repair(plan: Plan, call: Call, send: Send, counts: Counter[str]) -> Pending:
    return start(choose_repair(plan, call), call, send, counts)


def _choose_repair(plan: Plan, call: Call) -> Repair:
    if _skips_empty(plan, call):
        return _SKIP
    if call.collective in UNCOALESCED and (
        any(cell in plan.routes for cell in call.cells)
        or mixes_dtypes(plan, call.collective, call.inputs)
        or pieces.may_exceed(plan.limits, call)
    ):
        singles = tuple(
            (bucket, _choose_repair(plan, coalesced.call_of(call, bucket, _NOWHERE)))
            for bucket in coalesced.buckets(call)
        )
        return Repair((Fallback.ONE_BY_ONE,), singles=singles, has_step_before=True)

    route = plan.routes.get(call.cell, ())
    reshapes = _needs_flattening(plan, call)
    is_plain = all(map(layout.is_plain, call.tensors))
    is_large = pieces.may_exceed(plan.limits, call)
    copies = not is_plain and bool(route or reshapes or is_large or _needs_contiguous(plan, call))
    if copies and Fallback.CONTIGUOUS in plan.skip:
        cause = worst(plan.verdicts[Cell(call.collective, trait=trait)] for trait in LAYOUTS)
        raise _unsupported(plan, f"{call.cell} of a non-contiguous tensor", cause, call)
    fallbacks = [step.fallback for step in route]
    if reshapes and not route:
        fallbacks.append(Fallback.FLATTEN)
    if is_large:
        fallbacks.append(Fallback.IN_PIECES)
    flattens = bool(fallbacks) and not all(map(layout.is_flat, call.tensors))
    if copies:
        fallbacks.append(Fallback.CONTIGUOUS)
    limited = plan if is_large or (route and plan.limits) else None
    divides_first = plan.traits.divides_first and call.op is Op.AVG
    steps = set(fallbacks) - _ONLY_VIEWS
    only_divides_after = (
        steps == {Fallback.AVG} and not divides_first and route[-1].target.dtype == call.cell.dtype
    )
    only_divides_after &= not sums_in_halves(call.cell)
    return Repair(
        *(tuple(fallbacks), route, copies, flattens),
        limited=limited,
        divides_first=divides_first,
        has_step_before=limited is not None or (bool(steps) and not only_divides_after),
    )


def _start(repair: Repair, call: Call, send: Send, counts: Counter[str]) -> Pending:
    fallbacks, route, copies, flattens, singles, limited, _, divides_first, _ = repair
    for fallback in fallbacks:
        counts[fallback] += 1
    if fallbacks is _SKIP.fallbacks:
        return Pending()
    if singles:
        single = functools.partial(_start, send=send, counts=counts)
        return coalesced.start(call, [(b, functools.partial(single, r)) for b, r in singles])

    if divides_first:
        call = call.but(divides_first=True)
    if limited is not None:
        repaired = functools.partial(_repaired, limited, send)
        send = functools.partial(pieces.below, limited.limits, send, repaired)
    if not copies and not flattens:
        return _follow(route, send, call)

    def onwards(dense: Call) -> Pending:
        return _follow(route, send, layout.flattened(dense) if flattens else dense)

    if not copies:
        return onwards(call)
    pending = layout.contiguous(call, onwards)
    pending.buffers += call.tensors
    return pending


def _repaired(plan: Plan, send: Send, call: Call) -> Pending:
    return repair(plan, call, send, Counter())


def _follow(route: Route, send: Send, call: Call) -> Pending:
    if not route:
        return send(call)
    fallback, target = route[0]
    onwards = functools.partial(_follow, route[1:], send) if len(route) > 1 else send
    pending = IMPLEMENTATIONS[fallback](call, target, onwards)
    pending.buffers += call.inputs + call.outputs
    return pending


def _needs_contiguous(plan: Plan, call: Call) -> bool:
    return call.collective in plan.needs_contiguous and not keeps_layout(plan, call.tensors)


def keeps_layout(plan: Plan, tensors: list[Tensor]) -> bool:
    """Whether these go to the backend as they are, in a call that needs nothing else."""
    return all(map(layout.is_plain if plan.is_agreed else layout.is_dense, tensors))


def _needs_flattening(plan: Plan, call: Call) -> bool:
    if not shapes.is_reshaped(call):
        return False
    stacked = verdict_of(plan.verdicts, Cell(call.collective, trait=TensorTrait.STACKED))
    if Fallback.FLATTEN in plan.skip:
        if stacked.is_broken:
            raise _unsupported(plan, f"{call.cell} with stacked parts", stacked, call)
        return False
    if not plan.is_agreed:
        return stacked.is_gap
    return stacked.status is not Status.NATIVE or Fallback.FLATTEN in plan.force


def _skips_empty(plan: Plan, call: Call) -> bool:
    """Only on request. A rank that skipped a call which its peers make would pair all later ones
    wrongly, and being empty is a rank's private fact.
    """
    return Fallback.SKIP_EMPTY in plan.force and shapes.is_empty(call)


def _raise_if_unrepairable(plan: Plan, cell: Cell, call: Call) -> None:
    if plan.is_meaningless(cell):
        ops = ", ".join(MEANINGFUL[DTYPES[str(cell.dtype)].kind]) or "none"
        raise UnsupportedError(
            f"Cannot use ReduceOp.{cell.op} with {cell.dtype} tensors in {cell.collective}: it has "
            f"no meaning for that dtype. The ops that do: {ops}."
        )
    if cell in plan.broken:
        raise _unsupported(plan, str(cell), verdict_of(plan.verdicts, cell), call)


def _unsupported(plan: Plan, what: str, verdict: Verdict, call: Call) -> UnsupportedError:
    cure = "No fallback passed the probe here; use another op, dtype or backend."
    if plan.skip:
        cure = f"DISTCOMPAT_SKIP={','.join(sorted(plan.skip))} may rule out its fallback; unset it."
    return UnsupportedError(
        f"{plan.backend} on {plan.device} cannot do {what} (group rank {call.rank} of "
        f"{call.size}). The verdict: {verdict}. {cure}"
    )
