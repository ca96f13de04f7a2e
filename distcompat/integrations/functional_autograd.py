"""Lets the functional collectives take a ``ReduceOp`` object, and gives AVG a backward.

``torch.distributed._functional_collectives`` refuses both before it reaches a kernel. Its public
functions are not wrapped, since ``torch.compile`` traces them in every DTensor program.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.c10d import arguments, process_groups, spelling
from distcompat.groups.registry import Registry
from distcompat.integrations import functional_gather
from distcompat.intercept import imports
from distcompat.intercept.ledger import Ledger, Patch
from distcompat.plan.cells import SUMS, Op
from distcompat.plan.fallback_names import Fallback

_MODULE = "torch.distributed._functional_collectives"
_REDUCTIONS = (
    "_c10d_functional::all_reduce",
    "_c10d_functional::all_reduce_coalesced",
    "_c10d_functional::reduce_scatter_tensor",
    "_c10d_functional::reduce_scatter_tensor_coalesced",
    "_c10d_functional_autograd::reduce_scatter_tensor",
)


def expect(ledger: Ledger, registry: Registry, device: str) -> None:
    """Patch the functional collectives for this device type, once their module is imported."""
    if (_MODULE, device) not in ledger:
        reason = "it may refuse a ReduceOp object, and AVG's backward"
        ledger.record((_MODULE, device), Patch(f"{_MODULE}[{device}]", reason, lambda: None))
        imports.when_imported(ledger, _MODULE, functools.partial(_patch, ledger, registry, device))


def _patch(ledger: Ledger, registry: Registry, device: str, module: ModuleType) -> None:
    functional_gather.patch(ledger, registry, module)
    all_reduce = getattr(torch.ops._c10d_functional, "all_reduce", None)
    if all_reduce is None or "str reduce_op" not in str(all_reduce.default._schema):
        return
    _take_op_objects(ledger, registry)
    for qualified in _REDUCTIONS:
        _add_backward(ledger, registry, module, qualified, device)


def _take_op_objects(ledger: Ledger, registry: Registry) -> None:
    """Give ``ReduceOp`` a ``lower`` attribute, so that the functional collectives accept it."""
    reason = "the functional collectives take only an op's name"
    for kind in (dist.ReduceOp, dist.ReduceOp.RedOpType):
        ledger.replace(kind, "lower", reason, lambda original, patch: _Lower(registry))


class _Lower:
    """A descriptor for ``ReduceOp.lower``, which returns the op's name as a kernel takes it.

    The functional collectives call ``reduceOp.lower()`` and pass the string on. Only code in
    ``torch.distributed`` can see the attribute, since a user's code may test for it to tell an op
    from a string.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def __get__(self, op: Any, owner: type) -> Callable[[], str]:
        is_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.")
        world, fallback = process_groups.default_group(), Fallback.FUNCTIONAL_OP_OBJECT
        if op is None or not is_torch or not self._registry.allows(world, fallback):
            raise AttributeError(f"'{owner.__module__}.{owner.__name__}' has no attribute 'lower'")
        name, factor = spelling.read_op(op)
        if name is not Op.PREMUL_SUM:
            return name.lower
        return lambda: "sum" if float(factor) == 1 else f"{name.lower()}:{float(factor)!r}"


def _add_backward(
    ledger: Ledger, registry: Registry, module: ModuleType, qualified: str, device: str
) -> None:
    """Register a backward that takes AVG and PREMUL_SUM (functional-avg-no-backward).

    Our autograd kernel is for one device type, and so takes precedence over torch's general one.
    """
    namespace, _, name = qualified.partition("::")
    stock = getattr(module, f"{name}_backward", None)
    setup_context = getattr(module, f"{name}_setup_context", None)
    if stock is None or setup_context is None or not _refuses_avg(stock):
        return
    from torch._library.autograd import Info, make_autograd_impl

    op = getattr(getattr(torch.ops, namespace), name).default
    key = f"Autograd{torch._C._dispatch_key_for_device(device)}"
    if op.has_kernel_for_dispatch_key(key):
        return  # The device's vendor has its own.

    def backward(ctx: Any, gradients: Any) -> Any:
        if ctx.reduce_op == "sum":
            return stock(ctx, gradients)
        # AVG and PREMUL_SUM are sums of scaled inputs, so their gradient is the sum's, scaled.
        op, factor = arguments.read_named_op(ctx.reduce_op)
        group = arguments.read_group(ctx.group_name)
        if op not in SUMS or not registry.allows(group, Fallback.AUTOGRAD_BACKWARD):
            return stock(ctx, gradients)
        as_sum = SimpleNamespace(**{**vars(ctx), "reduce_op": "sum"})
        if op is Op.AVG:  # Divide first, since the sum could overflow where the mean does not.
            return stock(as_sum, _times(gradients, 1 / group.size()))
        summed, *rest = stock(as_sum, gradients)
        return _times(summed, float(factor)), *rest

    library = torch.library.Library(namespace, "IMPL")
    reason = "its backward refuses every op but sum"
    ledger.record((qualified, key), Patch(f"{qualified}[{key}]", reason, library._destroy))
    library.impl(name, make_autograd_impl(op, Info(backward, setup_context)), key, with_keyset=True)


def _refuses_avg(backward: Callable[..., Any]) -> bool:
    """Return whether one of torch's backward functions refuses AVG, by calling it.

    Such a function checks the op first. One that accepts AVG then fails on the missing gradient.
    """
    with contextlib.suppress(AttributeError, TypeError):
        try:
            backward(SimpleNamespace(group_name="", group_size=1, reduce_op="avg"), None)
        except RuntimeError as error:
            return "only supports 'sum'" in str(error)
    return False


def _times(tensors: Tensor | list[Tensor], factor: float) -> Any:
    return tensors * factor if isinstance(tensors, Tensor) else [t * factor for t in tensors]
