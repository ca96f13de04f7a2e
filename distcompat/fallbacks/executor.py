"""Carries out a plan: decides whether a call needs repair, and runs it through its fallbacks."""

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
    """The decision about one call: the fallbacks that it goes through, and how to prepare it."""

    fallbacks: tuple[Fallback, ...]
    route: Route = ()
    copies: bool = False
    """Whether non-contiguous tensors are replaced by contiguous copies."""
    flattens: bool = False
    """Whether the tensors are replaced by one-dimensional views."""
    singles: tuple[tuple[coalesced.Bucket, "Repair"], ...] = ()
    """For a coalesced call that is split up, each bucket of its tensors with that bucket's repair.
    """
    limited: Plan | None = None
    """The plan, if its size limits may require the call to be sent in pieces."""
    cell: Cell | None = None
    divides_first: bool = False
    has_step_before: bool = False
    """Whether the repair may read or write a tensor before the backend does."""


_ONLY_VIEWS = {
    Fallback.AS_BYTES,
    Fallback.AS_REAL,
    Fallback.BOOL_AS_UINT8,
    Fallback.AS_LIST,
    Fallback.FLATTEN,
}
_NOWHERE = torch.device("meta")

NONE = Repair(())
_SKIP = Repair((Fallback.SKIP_EMPTY,))


def cache_key(call: Call) -> Hashable:
    """Return a key under which the result of `choose_repair` can be cached for one group.

    The key holds everything about the call that the choice depends on. Choosing costs more than a
    small collective does, and training repeats the same calls.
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
    """Return whether a coalesced call must be split up because its tensors differ in dtype.

    NCCL accepts several dtypes in a coalesced all-gather or reduce-scatter. CPU backends may not.
    """
    return (
        collective in UNCOALESCED
        and collective is not Collective.ALL_REDUCE_COALESCED
        and plan.device == "cpu"
        and plan.is_agreed
        and Fallback.ONE_BY_ONE not in plan.skip
        and len({tensor.dtype for tensor in tensors}) > 1
    )


def choose_repair(plan: Plan, call: Call) -> Repair:
    """Decide how to repair a call. Return `NONE` if the backend can take it as it is.

    Raises `UnsupportedError`, before anything is sent or written, if no repair gives the right
    result or the tensors do not fit together.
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
    """Run a call through the chosen repair, and return what is left to wait for.

    ``send`` passes a call to the backend. Each fallback that is used is counted in ``counts``.
    """
    if repair is NONE:
        return send(call)
    if not torch.is_inference_mode_enabled():
        return _start(repair, layout.aliased(call), send, counts)
    # Scratch made in inference mode could not be written by a backend's thread, or a later wait.
    with torch.inference_mode(False):
        return _start(repair, layout.aliased(call), send, counts)


def repair(plan: Plan, call: Call, send: Send, counts: Counter[str]) -> Pending:
    """Choose a call's repair and start it, with no caching."""
    return start(choose_repair(plan, call), call, send, counts)


def _choose_repair(plan: Plan, call: Call) -> Repair:
    """Build the `Repair` of a call, or of one bucket of a coalesced call."""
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
        fallbacks=tuple(fallbacks),
        route=route,
        copies=copies,
        flattens=flattens,
        limited=limited,
        divides_first=divides_first,
        has_step_before=limited is not None or (bool(steps) and not only_divides_after),
    )


def _start(repair: Repair, call: Call, send: Send, counts: Counter[str]) -> Pending:
    """Do the work of `start`, on tensors that are safe to write to."""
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
    """Run the route's first fallback, with the rest of the route as its ``send``."""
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
    """Return whether these tensors can go to the backend without a contiguous copy.

    This applies to a call that needs no other repair. If the ranks have not agreed on the plan, a
    peer may run stock torch, so any dense tensor is sent in the order of its memory.
    """
    is_sendable = layout.is_plain if plan.is_agreed else layout.is_dense
    return all(map(is_sendable, tensors))


def _needs_flattening(plan: Plan, call: Call) -> bool:
    """Return whether a call's parts have shapes that the backend is not known to handle.

    Raises `UnsupportedError` if the backend fails on them and ``DISTCOMPAT_SKIP`` forbids
    flattening.
    """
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
    """Return whether to skip a call whose tensors are all empty, as ``DISTCOMPAT_FORCE`` can ask.

    This is never the default, since a rank cannot know that its peers' tensors are empty too. If it
    skipped a call that they make, all its later calls would be matched with the wrong ones.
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
