"""Checks, without parsing a call, that its tensors are plain: contiguous, and alike.

Parsing is slow beside a small collective, and the decision for one plain call can hold for all
calls of its kind. The readers here accept arguments only as ``torch.distributed`` passes them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from distcompat.intercept.decision import WRITES_OUTSIDE_INFERENCE
from distcompat.plan.cells import Collective

Reader = Callable[[tuple[Any, ...]], Tensor | None]
"""Takes a method's arguments, and returns one of its tensors if all are plain, or else None.

For another overload, or a sparse or nested tensor, it may raise one of `OTHER_OVERLOAD`.
"""
OTHER_OVERLOAD = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def _is_dense(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_neg()


def _one(args: tuple[Any, ...]) -> Tensor | None:
    """Read a call whose first argument is a list of one tensor."""
    if type(args[0]) is not list:
        return None
    (tensor,) = args[0]
    is_dense = type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_neg()
    return tensor if is_dense else None


def _pair(args: tuple[Any, ...]) -> Tensor | None:
    """Read a call with an output and an input, whose shapes may differ only in dimension 0."""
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
    """Read a call with a list of every rank's part, and this rank's own tensor."""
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
    Collective.ALL_GATHER: lambda args: _list_and_one(args[0], args[1]),
    Collective.GATHER: lambda args: _list_and_one(args[0], args[1]),
    Collective.REDUCE_SCATTER: lambda args: _list_and_one(args[1], args[0]),
    Collective.SCATTER: lambda args: _list_and_one(args[1], args[0]),
}
