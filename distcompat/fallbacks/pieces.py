"""Splits a call that the backend gets wrong above some size into smaller calls.

The call's tensors must be flat.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from distcompat.fallbacks import layout
from distcompat.fallbacks.pending import Pending, Send, together
from distcompat.plan.calls import Call
from distcompat.plan.cells import ALL_TO_ALLS, Collective, Op
from distcompat.plan.size_limits import SizeLimits

_WHOLE_INPUT = (Collective.REDUCE_SCATTER_TENSOR, Collective.ALL_TO_ALL_SINGLE)
_WHOLE_OUTPUT = (Collective.ALL_GATHER_TENSOR, Collective.ALL_TO_ALL_SINGLE)


def may_exceed(limits: SizeLimits, call: Call) -> bool:
    """Return whether a call may be over its size limit. Every rank gets the same answer.

    An all-to-all that has a limit always counts, since no rank knows the other ranks' sizes.
    """
    for cell in call.cells:
        most = limits.longest_part(cell, call.size)
        if most is not None and (
            call.collective in ALL_TO_ALLS or sum(map(_longest, call.uncoalesced())) > most
        ):
            return True
    return False


def _longest(call: Call) -> int:
    """Return the number of elements in the longest part that this rank sends or receives."""
    if call.collective is Collective.ALL_TO_ALL_SINGLE:
        sides = (call.inputs[0], call.input_splits), (call.outputs[0], call.output_splits)
        return max(max(splits, default=whole.numel() // call.size) for whole, splits in sides)
    if call.collective in (*_WHOLE_INPUT, *_WHOLE_OUTPUT):
        return min(map(Tensor.numel, call.tensors))
    return max(map(Tensor.numel, call.tensors))


def below(limits: SizeLimits, send: Send, repaired: Send, call: Call) -> Pending:
    """Send a call whole if it is within its size limit, and otherwise in pieces that are.

    For an all-to-all, the ranks first agree on the longest part by an all-reduce. That goes through
    ``repaired``, which applies whatever fallback the all-reduce needs.
    """
    most = limits.longest_part(call.cell, call.size)
    if most is None:
        return send(call)
    longest = _longest(call)
    if call.collective in ALL_TO_ALLS:
        both = [torch.tensor([longest], dtype=torch.int64, device=call.device)]
        repaired(Call(Collective.ALL_REDUCE, call.rank, call.size, both, both, Op.MAX)).finish()
        longest = int(both[0])
    if longest <= most:
        return send(call)

    def start(offset: int) -> Pending:
        return _piece(call, slice(offset, offset + most), send)

    return together(start, range(0, longest, most))


def _piece(call: Call, piece: slice, send: Send) -> Pending:
    """Send the same slice of every part. A tensor that holds several parts needs a copy."""
    part = layout.mapped(call, lambda tensor: tensor[piece])
    copy_back: Callable[[], object] | None = None
    if call.collective in _WHOLE_INPUT:
        sources = _cut(call.inputs[0], call.size, call.input_splits, piece)
        part.inputs = [layout.joined(sources)]
        part.input_splits = tuple(map(len, sources)) if call.input_splits else ()
    if call.collective in _WHOLE_OUTPUT:
        targets = _cut(call.outputs[0], call.size, call.output_splits, piece)
        lengths = tuple(map(len, targets))
        part.outputs = [arrived := layout.blank(targets[0], [sum(lengths)])]
        part.output_splits = lengths if call.output_splits else ()

        def copy_back() -> None:
            for result, target in zip(arrived.split_with_sizes(lengths), targets, strict=True):
                layout.copy(result, target)

    pending = send(part)
    pending.buffers += call.tensors
    return pending if copy_back is None else pending.then(copy_back)


def _cut(whole: Tensor, size: int, splits: tuple[int, ...], piece: slice) -> list[Tensor]:
    return [part[piece] for part in layout.parts_of(whole, size, splits)]
