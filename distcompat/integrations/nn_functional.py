"""Repairs ``torch.distributed.nn.functional`` on subgroups (nn-functional-subgroup-ranks).

That module mistakes a group rank for a global rank. Wherever the two are equal, torch's own code
still runs.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.groups.registry import Registry
from distcompat.intercept.ledger import Ledger, Patch
from distcompat.plan.fallback_names import Fallback

_NO_GRADIENT = (
    "On this subgroup, torch.distributed.nn.functional.broadcast would silently give its gradient "
    "to the wrong rank or to none (nn-functional-subgroup-ranks). It is repaired."
)


class _Broadcast(Function):
    @staticmethod
    def forward(ctx: Any, src: int, group: Group, tensor: Tensor) -> Tensor:
        ctx.src, ctx.group = src, group
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.broadcast(result, src, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return None, None, _Reduce.apply(ctx.src, ctx.group, gradient)


class _Reduce(Function):
    """The backward of a broadcast: the sum on the root, and zeros on the other ranks."""

    @staticmethod
    def forward(ctx: Any, dst: int, group: Group, tensor: Tensor) -> Tensor:
        ctx.dst, ctx.group = dst, group
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.reduce(result, dst, group=group)
        return result if dist.get_rank() == dst else result.zero_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return None, None, _Broadcast.apply(ctx.dst, ctx.group, gradient)


class _Gather(Function):
    @staticmethod
    def forward(ctx: Any, dst: int, group: Group, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.dst, ctx.group = dst, group
        parts = [tensor.new_zeros(tensor.shape) for _ in range(group.size())]
        dist.gather(tensor.contiguous(), parts if dist.get_rank() == dst else None, dst, group)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, None, _Scatter.apply(ctx.dst, ctx.group, *gradients)


class _Scatter(Function):
    @staticmethod
    def forward(ctx: Any, src: int, group: Group, *tensors: Tensor) -> Tensor:
        ctx.src, ctx.group = src, group
        result, parts = tensors[0].new_zeros(tensors[0].shape), [t.contiguous() for t in tensors]
        dist.scatter(result, parts if dist.get_rank() == src else None, src, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return None, None, *_Gather.apply(ctx.src, ctx.group, gradient)


class _AlltoAll(Function):
    @staticmethod
    def forward(
        ctx: Any, group: Group, outputs: list[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.shapes = group, [tensor.shape for tensor in tensors]
        dist.all_to_all(outputs, [tensor.contiguous() for tensor in tensors], group=group)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        outputs = [gradients[0].new_empty(shape) for shape in ctx.shapes]
        return None, None, *_AlltoAll.apply(ctx.group, outputs, *gradients)


def _root_differs(root: int, group: Group, *_: Any) -> Group:
    """Return the group if the root's group rank differs from its global rank, or else None."""
    members = _members(group)
    return group if root in members and members.index(root) != root else None


def _ranks_differ(group: Group, *_: Any) -> Group:
    """Return the group if torch's all-to-all would use the wrong ranks on it, or else None.

    On gloo, torch builds it from one scatter from each of the global ranks 0, 1, 2 and so on.
    """
    members = _members(group)
    is_right = members == list(range(len(members))) or dist.get_backend(group) != "gloo"
    return None if is_right else group


def _members(group: Group) -> list[int]:
    is_subgroup = isinstance(group, dist.ProcessGroup) and process_groups.is_made_by_torch(group)
    return process_groups.members(group) if is_subgroup else []


_FUNCTIONS: dict[type[Function], tuple[list[str], Callable[..., Group]]] = {
    _Broadcast: (["ctx", "src", "group", "tensor"], _root_differs),
    _Gather: (["ctx", "dst", "group", "tensor"], _root_differs),
    _Scatter: (["ctx", "src", "group", "tensors"], _root_differs),
    _AlltoAll: (["ctx", "group", "out_tensor_list", "tensors"], _ranks_differ),
}
"""For each of our functions, the parameters that torch's version must have, and a test.

The test takes a call's arguments, and returns its group if torch gets that call wrong.
"""


def patch(module: ModuleType, ledger: Ledger, registry: Registry) -> None:
    """Repair the module's functions on subgroups, and the backward of ``_all_gather_base``."""
    for ours, (parameters, _) in _FUNCTIONS.items():
        theirs = getattr(module, ours.__name__, None)
        if theirs is None or list(inspect.signature(theirs.forward).parameters) != parameters:
            continue
        if ours is not _Broadcast or _loses_gradient(theirs):
            _replace(theirs, ours, ledger, registry)

    def gather_backward(original: Callable[..., Any], ctx: Any, gradient: Tensor) -> Any:
        try:
            return original(ctx, gradient)
        # torch's backward supports only NCCL and XCCL, and refuses before sending anything.
        except RuntimeError as error:
            group = ctx.group or process_groups.default_group()
            is_refusal = str(error) == "Backend not supported!"
            if not (is_refusal and registry.allows(group, Fallback.AUTOGRAD_BACKWARD)):
                raise
        part = gradient.new_empty(len(gradient) // group.size(), *gradient.shape[1:])
        group._reduce_scatter_base(part, gradient.contiguous(), dist.ReduceScatterOptions()).wait()
        return None, part, None

    if base := getattr(module, "_AllGatherBase", None):
        ledger.wrap(base, "backward", "it refuses every backend but two", gather_backward)


def _loses_gradient(broadcast: Any) -> bool:
    """Return whether torch's broadcast zeroes the root's gradient on a subgroup.

    This runs its code on stand-ins, as global rank 1, which is both rank 0 of its group and the
    root.
    """
    stand_ins = {
        "dist": SimpleNamespace(
            get_rank=lambda group=None: 1 if group is None else 0, broadcast=lambda *_, **__: None
        ),
        "_Reduce": SimpleNamespace(apply=lambda *args: args[-1]),
    }
    forward, backward = (
        FunctionType(function.__code__, function.__globals__ | stand_ins)
        for function in (broadcast.forward, broadcast.backward)
    )
    ctx, lost = SimpleNamespace(), []
    tensor = SimpleNamespace(clone=lambda **_: None, zero_=lambda: lost.append(True))
    try:
        forward(ctx, 1, "a subgroup", tensor)
        backward(ctx, tensor)
    except Exception:  # torch has rewritten it. Our version is right either way.
        return True
    return bool(lost)


def _replace(theirs: Any, ours: type[Function], ledger: Ledger, registry: Registry) -> None:
    """Make torch's function run ours instead, on just the calls that it would get wrong."""
    stock, wrong_on = theirs.apply, _FUNCTIONS[ours][1]

    def make(_: Any, patch: Patch) -> Any:
        def apply(*args: Any) -> Any:
            group = wrong_on(*args) if patch.active else None
            if group is None or not registry.allows(group, Fallback.AUTOGRAD_SUBGROUPS):
                return stock(*args)
            if ours is _Broadcast and args[2].requires_grad:
                from distcompat.intercept import silent

                silent.say_once(registry.warned, _NO_GRADIENT, _NO_GRADIENT, group.rank() == 0)
            return ours.apply(*args)

        return apply

    ledger.replace(theirs, "apply", "it takes a subgroup's ranks for global ones", make)
