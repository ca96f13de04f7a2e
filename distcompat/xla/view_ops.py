"""Finds out whether a write to an XLA tensor can be passed on to the base that it is a view of.

XLA has no real views. torch's functionalization keeps the ops that made a view from its base, and
a write runs their inverses. Strides say nothing of those ops: an expanded XLA tensor calls itself
contiguous.
"""

import contextlib
import re
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.utils._python_dispatch import TorchDispatchMode


class Inverse(Enum):
    RIGHT = auto()
    WRONG = auto()
    """Overlapping elements are added up, and torch_xla misplaces those of a strided view."""
    UNKNOWN = auto()
    """The ops are not known, or one of them may run the graph early on the CPU."""


_RIGHT = re.compile(
    r"(_unsafe_)?view(?!_dtype|_copy_dtype|_as)|_reshape_alias|slice|select|split|unbind|permute|transpose|t_"
    r"|(un)?squeeze|diagonal|detach|alias|lift_fresh"
)
_WRONG = re.compile("expand|unfold|as_strided")


def inverse_of(tensor: Tensor) -> Inverse:
    """Say how a write to this tensor would reach its base. A tensor that is no view is `RIGHT`."""
    ops = _ops(tensor)
    if ops is None:
        is_expanded = tensor.nbytes > tensor.untyped_storage().nbytes()
        return Inverse.WRONG if is_expanded else Inverse.UNKNOWN
    if any(map(_WRONG.match, ops)):
        return Inverse.WRONG
    return Inverse.RIGHT if all(map(_RIGHT.match, ops)) else Inverse.UNKNOWN


def _ops(tensor: Tensor) -> list[str] | None:
    """Return the names of the ops that made a view from its base, or None if they are unknown.

    From torch 2.9, functionalization lists them. Before that only autograd can replay them, and it
    knows nothing of a view that has been detached or was made in inference mode.
    """
    if not torch._is_functional_tensor(tensor):
        return []  # Under XLA_DISABLE_FUNCTIONALIZATION, torch_xla has views of its own.
    if listed := getattr(vars(torch._C).get("_functionalization"), "get_view_meta_sequence", None):
        return [_name(meta) for meta in listed(tensor)]
    base = tensor if tensor._base is None else tensor._base
    if base.nbytes != base.untyped_storage().nbytes():
        return None
    return [] if base is tensor else _replayed(tensor, base)


def _name(meta: Any) -> str:
    """Return an op's name. A contiguous ``as_strided``, as of DDP's buckets, counts as a slice."""
    name = type(meta).__name__
    if name.startswith("as_strided"):
        size, stride = meta.as_tuple()[3:5]
        if tuple(stride) == make_contiguous_strides_for(size):
            return "slice"
    return name


def _replayed(view: Any, base: Tensor) -> list[str] | None:
    """Have autograd make the view again from a blank base, and return the ops that it runs.

    For one of the several results of an op such as ``split``, torch 2.1 raises, or makes up an
    ``as_strided`` that hides the ops before it.
    """
    with torch.inference_mode(False), torch.no_grad():
        blank, names = torch.empty_like(base), _Names()
        try:
            with names, contextlib.suppress(_Stop):
                view._view_func(blank)
        except RuntimeError:
            return None
    is_known = names.seen and not names.seen[-1].startswith("as_strided")
    return names.seen if is_known else None


class _Stop(Exception):
    """Ends a replay before an op that might run a graph, as ``unfold`` does."""


class _Names(TorchDispatchMode):
    """Collects the names of the ops that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.__name__.startswith("_has_same_storage_numel"):  # The replay's own check.
            self.seen.append(op.__name__.replace(".", "_"))
            if not _RIGHT.match(self.seen[-1]):
                raise _Stop
        return op(*args, **(kwargs or {}))
