"""Replaces torch_xla's kernels for the functional collectives, which all ignore their group.

See xla-subgroups-dropped. The other functional ops have no XLA kernel, and call the group's
methods.
"""

import contextlib
import functools
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import dynamo, process_groups
from distcompat.c10d.arguments import read_group, read_named_op
from distcompat.c10d.outline import functional_reader
from distcompat.errors import UnsupportedError
from distcompat.intercept.ledger import Ledger, Patch
from distcompat.plan.calls import Call
from distcompat.plan.cells import Collective, Op
from distcompat.plan.fallback_names import Fallback
from distcompat.xla import outlines, runtime
from distcompat.xla.context import Context, Hooks
from distcompat.xla.process_group import GroupPatch

_COLLECTIVES = {
    "all_reduce": Collective.ALL_REDUCE,
    "all_gather_into_tensor": Collective.ALL_GATHER_TENSOR,
    "reduce_scatter_tensor": Collective.REDUCE_SCATTER_TENSOR,
    "all_to_all_single": Collective.ALL_TO_ALL_SINGLE,
    "broadcast": Collective.BROADCAST,
}
_NEWER_NAMES = {"tag": "group_name", "reduceOp": "reduce_op"}
_NATIVE_OPS = ("sum", "min", "max")


def register(ledger: Ledger, groups: GroupPatch, hooks: Hooks) -> None:
    """Put our kernel in the place of each functional collective's XLA kernel."""
    if hooks.observes() and not hasattr(torch.library, "get_kernel"):
        return  # Our kernel could not call torch_xla's, as observing requires.
    for namespace in ("_c10d_functional", "c10d_functional"):
        for name, collective in _COLLECTIVES.items():
            qualified = f"{namespace}::{name}"
            packet = getattr(getattr(torch.ops, namespace), name, None)
            if (qualified, "xla") in ledger or packet is None:
                continue
            if not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "XLA"):
                continue
            kernel = _Kernel(packet.default, collective, groups, hooks)
            library = torch.library.Library(namespace, "IMPL")
            undo = getattr(library, "_destroy", functools.partial(_drop, [library]))
            ledger.record(
                (qualified, "xla"), Patch(f"{qualified}[XLA]", "it drops its group", undo)
            )
            # torch refuses a second Python kernel, and warns when one overrides another. The first
            # kernel comes back when ours is undone.
            torch.library._impls.discard(f"{namespace}/{name}/XLA")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                library.impl(name, kernel, "XLA")


def _drop(holder: list[Any]) -> None:
    """Drop the last reference to a library, which is how torch 2.1 removes its kernels."""
    holder.clear()


class _Kernel:
    """The XLA kernel of one functional collective. It calls torch_xla's own where that is right."""

    def __init__(self, op: Any, collective: Collective, groups: GroupPatch, hooks: Hooks) -> None:
        self._parameters = [argument.name for argument in op._schema.arguments]
        self._collective = collective
        self._groups = groups
        self._hooks = hooks
        get_kernel = getattr(torch.library, "get_kernel", None)  # From torch 2.9.
        self._stock = get_kernel and get_kernel(op, "XLA")

    def __call__(self, *args: Any) -> Any:
        given = dict(zip(self._parameters, args, strict=True))
        group = self._group(given)
        traced = functools.partial(self._traced, group, args)
        return self._hooks.record(traced, functools.partial(self._run, group, given, args))

    def _traced(self, group: Any, args: tuple[Any, ...]) -> outlines.Traced:
        # Before torch 2.3 a group is passed by a tag instead of a name. Neither is read here.
        names = [_NEWER_NAMES.get(name, name) for name in self._parameters]
        return outlines.of_group(group, functional_reader(self._collective, names), args, {})

    def _is_native(self, context: Context, group: Any, op: str, tensor: Tensor) -> bool:
        """Whether torch_xla's own kernel is right for this call."""
        if group is None:
            return True
        if context.observes and op == "avg":
            context.uses(Fallback.AVG)
        if op not in _NATIVE_OPS or self._collective is Collective.BROADCAST or not tensor.dim():
            return False
        if group.size() < runtime.size() and context.uses(Fallback.XLA_SUBGROUPS):
            return False
        return self._collective is Collective.ALL_REDUCE or not context.guards_token([tensor])

    def _run(self, group: Any, given: dict[str, Any], args: tuple[Any, ...]) -> Any:
        """Run the call by torch_xla's kernel if that is right, and otherwise by `Collectives`."""
        tensor = args[0]
        op = given.get("reduce_op", given.get("reduceOp", "sum"))
        is_subgroup = group is not None and group.size() < runtime.size()
        context = self._hooks.context(self._collective, is_subgroup)
        if self._is_native(context, group, op, tensor) or (context.observes and self._stock):
            runtime.pinning[runtime.device()] |= self._collective is Collective.ALL_REDUCE
            if self._stock:
                return self._stock.call_boxed(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.XLA), *args
                )
            if self._collective is Collective.ALL_REDUCE:
                return runtime.bindings()._xla_all_reduce(op, tensor, 1.0, [], True)
        group = process_groups.default_group() if group is None else group
        call = Call(self._collective, group.rank(), group.size(), [], [tensor])
        if self._collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER_TENSOR):
            call.op, call.factor = (Op.PRODUCT, 1.0) if op == "mul" else read_named_op(op)
        using = replace(self._groups.using(group, call, context), pins=True)
        with torch.no_grad():
            match self._collective:
                case Collective.ALL_REDUCE:
                    return using.all_reduce([tensor])[0]
                case Collective.REDUCE_SCATTER_TENSOR:
                    return using.reduce_scatter([tensor])[0]
                case Collective.BROADCAST:
                    return using.broadcast(tensor, given["src"])
                case Collective.ALL_GATHER_TENSOR:
                    rows = call.size * (tensor.shape[0] if tensor.dim() else 1)
                    return using.all_gather([tensor])[0].reshape(rows, *tensor.shape[1:])
            if len({*given["input_split_sizes"], *given["output_split_sizes"]}) > 1:
                raise UnsupportedError("XLA's all_to_all_single needs equal parts. Pad them.")
            return using.all_to_all(tensor)

    @staticmethod
    def _group(given: dict[str, Any]) -> Any:
        """Return the XLA process group that the call names, or None, which means all replicas.

        ``xm.all_reduce`` passes an empty name.
        """
        with contextlib.suppress(RuntimeError):
            if given.get("group_name"):
                group = read_group(given["group_name"])
                return group if "xla" in process_groups.backends(group).values() else None
            if given.get("ranks"):
                return process_groups.group_by_tag(
                    given["tag"], given["ranks"], given["group_size"]
                )
        return None


dynamo.never_trace(_Kernel.__call__)
