"""Wrapping a backend after an abort, to announce each call and refuse those that would abort.

The guard lies below distcompat, so the probe finds a refusal there and plans around it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from distcompat.c10d import arguments, spelling
from distcompat.doctor.run.aborts import LEFT_OUT, Kind
from distcompat.doctor.sweep.table import CELLS
from distcompat.intercept.ledger import Ledger
from distcompat.plan.calls import Call
from distcompat.plan.cells import MAY_BE_STACKED, POINT_TO_POINT, Collective, TensorTrait


def stand_guard(cls: type, left_out: list[Kind], announce: Callable[[Kind | None], None]) -> None:
    """Wrap the collectives of a group's class. ``announce`` is given None as a call comes back."""

    def guarded(
        collective: Collective, name: str, method: Any, group: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        parsed = arguments.parse(collective, name, (group.rank(), group.size()), args, kwargs)
        if parsed is None:
            return method(group, *args, **kwargs)
        kind = _kind(parsed[0])
        if any(lost.covers(kind) for lost in left_out):
            raise RuntimeError(LEFT_OUT)
        announce(kind)
        if collective in POINT_TO_POINT:  # To wait would stop a ring of sends.
            return method(group, *args, **kwargs)
        try:
            # An abort on the backend's own thread must come while this call is the last.
            if (work := method(group, *args, **kwargs)) is not None:
                work.wait()
            return work
        finally:
            announce(None)

    ledger = Ledger()  # Not distcompat's own, which wraps the same methods later.
    for collective, names in spelling.METHODS.items():
        for name in names:
            # pybind would take a function in a subclass for an override, and call it without end.
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if cls is dist.ProcessGroup or owner is not dist.ProcessGroup:
                around = functools.partial(guarded, collective, name)
                ledger.wrap(owner, name, "a call has aborted the process", around)


def _kind(call: Call) -> Kind:
    """Return a call's kind, which for the doctor's calls is the same on every member."""
    cell = call.cell
    trait = cell.trait or next(filter(None, map(_layout, call.tensors)), None)
    if cell.collective in MAY_BE_STACKED and len({t.dim() for t in call.tensors if t.dim()}) > 1:
        trait = trait or TensorTrait.STACKED
    size = max(t.numel() * t.element_size() for t in call.tensors) if cell in CELLS else 0
    collective = Collective.SEND if cell.collective is Collective.RECV else cell.collective
    parts = [str(part or "") for part in (collective, cell.op, cell.dtype, trait)]
    return Kind._make([*parts, 0 if trait else size])


def _layout(tensor: torch.Tensor) -> TensorTrait | None:
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=lambda d: -strides[d]))
    return TensorTrait.TRANSPOSED if in_memory_order.is_contiguous() else TensorTrait.STRIDED
