"""Runs the object collectives, which give the XLA group CPU tensors (xla-no-object-collectives)."""

from collections.abc import Callable

import torch
from torch import Tensor

from distcompat.fallbacks import layout, shapes
from distcompat.plan.calls import Call
from distcompat.plan.cells import Collective
from distcompat.xla import runtime

_MOVES = (Collective.BROADCAST, Collective.ALL_GATHER, Collective.GATHER, Collective.SCATTER)


def is_move_on_the_cpu(call: Call) -> bool:
    return call.collective in _MOVES and all(t.is_cpu and t.numel() for t in call.tensors)


def move(call: Call, start: Callable[[Call], object]) -> None:
    """Copy the call's CPU tensors to the device, run it by ``start``, and copy the results back.

    The call gets a graph of its own. It moves bytes, because a TPU may narrow a 64-bit dtype.
    """
    shapes.check(call)

    def build() -> Tensor:
        staged = layout.mapped(call, lambda tensor: _bytes(tensor).to(runtime.device()))
        start(staged)
        # A broadcast's root must run the graph too.
        return torch.cat(staged.outputs or staged.inputs)

    with runtime.launched(build) as result:
        moved = result.cpu()
    parts = moved.split([output.nbytes for output in call.outputs]) if call.outputs else ()
    for part, output in zip(parts, call.outputs, strict=True):
        layout.copy(part.clone().view(output.dtype).view(output.shape), layout.alias(output))


def _bytes(tensor: Tensor) -> Tensor:
    return layout.copy(tensor.detach(), layout.blank(tensor)).view(-1).view(torch.uint8)
