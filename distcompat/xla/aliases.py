"""Writes a collective's result to an XLA tensor, and to the tensors that share its data.

XLA has no real views. torch's functionalization keeps the ops that made a view from its base, and
a write runs their inverses. That is not safe for every view, and strides cannot tell which: an
expanded XLA tensor calls itself contiguous.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from distcompat.xla import runtime

_OVERLAPPING = ("expand", "unfold")
"""The inverses of these add up the elements that overlap, which would corrupt the result."""
_RUNS_THE_GRAPH = ("view_dtype",)
"""The inverse of this falls back to the CPU, in the middle of the step."""


def overwrite(target: Tensor, value: Tensor) -> None:
    """Write ``value`` to ``target`` as a collective does.

    That works on a leaf or an inference tensor too, and autograd does not see it. A target that
    overlaps itself, or has another size, gets the value as its own, as from torch_xla.
    """
    if value is target:
        return
    if value.numel() != target.numel():
        _replace(target, value)
        return
    with torch.no_grad():
        value = viewable(value).reshape(target.shape)
    if any(op.startswith(_OVERLAPPING) for op in _view_ops(target) or ()):
        _replace(target, value)
    else:
        _copy(target, value)


def pass_on(tensors: list[Tensor]) -> None:
    """Write again what torch_xla has just written, so that every alias sees it.

    torch_xla's write bypasses functionalization (xla-views-not-written). We cannot ask whether a
    tensor has aliases, but writing it again adds nothing to the graph if it has none. A view that
    may not be safe to write is left as torch_xla has left it.
    """
    safe = list(filter(_is_safe_to_write, tensors))
    with torch.no_grad():
        # Read them all first, because writing one view would refresh its siblings from their
        # stale base.
        values = [tensor.clone() for tensor in safe]
    for tensor, value in zip(safe, values, strict=True):
        _copy(tensor, value)


def viewable(tensor: Tensor) -> Tensor:
    """Return a tensor whose views can be taken in the current mode.

    torch_xla can view an inference tensor only in inference mode, and any other only outside it.
    """
    is_viewable = tensor.is_inference() == torch.is_inference_mode_enabled()
    return tensor if is_viewable else tensor.clone()


def _is_safe_to_write(tensor: Tensor) -> bool:
    ops = _view_ops(tensor)
    return ops is not None and not any(op.startswith(_OVERLAPPING + _RUNS_THE_GRAPH) for op in ops)


def _copy(target: Tensor, value: Tensor) -> None:
    with _unseen_by_autograd(target):
        target.copy_(value)


def _replace(target: Tensor, value: Tensor) -> None:
    with _unseen_by_autograd(target):
        runtime.bindings()._replace_xla_tensor(target, value.clone())


@contextlib.contextmanager
def _unseen_by_autograd(target: Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if target.is_inference():
            stack.enter_context(torch.inference_mode())
        else:
            stack.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(target))
        stack.enter_context(torch.no_grad())
        yield


def _view_ops(tensor: Tensor) -> list[str] | None:
    """Return the names of the ops that made a view from its base, or None if they are unknown.

    From torch 2.9, functionalization lists them. Before that only autograd can replay them, and it
    knows nothing of a view that has been detached or was made in inference mode.
    """
    if not torch._is_functional_tensor(tensor):
        return []  # Under XLA_DISABLE_FUNCTIONALIZATION, torch_xla has views of its own.
    if listed := getattr(vars(torch._C).get("_functionalization"), "get_view_meta_sequence", None):
        return [type(meta).__name__ for meta in listed(tensor)]
    base = tensor if tensor._base is None else tensor._base
    if base.nbytes != base.untyped_storage().nbytes():
        return None
    if base is tensor:
        return []
    with torch.inference_mode(False), torch.no_grad():
        stand_in, names = torch.empty_like(base), _Names()
        with names, contextlib.suppress(_Overlaps):
            if tensor._view_func(stand_in) is None:  # type: ignore[attr-defined]
                return None
    return names.seen


class _Overlaps(Exception):
    """Ends a replay before an op that overlaps, since unfold would run a graph."""


class _Names(TorchDispatchMode):
    """Collects the names of the ops that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(op.__name__.replace(".", "_"))
        if self.seen[-1].startswith(_OVERLAPPING):
            raise _Overlaps
        return op(*args, **(kwargs or {}))
