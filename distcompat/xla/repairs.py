"""Decides whether a call of one of ``xm``'s collectives needs a repair, and traces it if so.

Each function makes all its decisions, through its context, before it traces anything. So under
``DISTCOMPAT=observe``, where the context chooses no fallback, it reaches ``native`` with nothing
changed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distcompat.errors import UnsupportedError, counted
from distcompat.plan.cells import Cell, Collective, in_subgroups
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.verdicts import Status
from distcompat.xla import aliases, fallbacks, replica_groups, runtime
from distcompat.xla.context import Context

Native = Callable[..., Any]
"""Calls the original with the user's arguments, except for those given as keywords."""
Arguments = Any
"""A call's arguments, as attributes with the names of the original's parameters."""

OPS = {"sum": "sum", "mul": "product", "min": "min", "max": "max", "and": "band", "or": "bor"}
"""torch's name for each of xm's reduce ops."""


def _all_reduce(context: Context, native: Native, given: Arguments) -> Any:
    """Run ``xm.all_reduce``, repairing its groups, scale, bitwise ops and bfloat16 as needed."""
    is_single = isinstance(given.inputs, Tensor)
    tensors, op = [given.inputs] if is_single else list(given.inputs), given.reduce_type
    if not isinstance(given.inputs, Tensor | list | tuple):
        given.inputs = tensors  # An iterator is now used up.
    if op not in OPS or not are_tensors(tensors):
        return native() if tensors else given.inputs
    is_lone = runtime.size() == 1 and not runtime.always_reduces()
    folds = not is_lone and _folds(context, op, tensors)
    expands = context.expands(Collective.ALL_REDUCE, given.groups)
    widens = not is_lone and any(runtime.must_widen(t, given.pin_layout) for t in tensors)
    widens = widens and context.uses(Fallback.WIDEN)
    runtime.pinning[runtime.device()] = given.pin_layout
    if not (_rescales(context, given.scale, tensors, is_lone) or folds or expands or widens):
        return _in_place(context, native, [] if is_single or is_lone else tensors)
    if is_lone and is_single:
        # On one replica, xm's result is differentiable. Keep it so.
        return fallbacks.scaled(native(), given.scale)
    replica = context.replica(given.pin_layout, expands)
    with torch.no_grad():
        operands = _viewable(tensors)
        if folds:
            count = len(replica.members(given.groups))
            counts = replica.all_reduce("sum", [*map(fallbacks.bits, operands)], given.groups)
            pairs = zip(counts, tensors, strict=True)
            totals = [fallbacks.from_bits(op, total, count, t.dtype) for total, t in pairs]
        else:
            totals = replica.all_reduce(op, operands, given.groups)
        totals = [fallbacks.scaled(total, given.scale) for total in totals]
    if is_single:
        return _result(totals[0], requires_grad=tensors[0].requires_grad)
    for tensor, total in zip(tensors, totals, strict=True):
        aliases.overwrite(tensor, total)
    return given.inputs


def _reduce_scatter(context: Context, native: Native, given: Arguments) -> Any:
    """Run ``xm.reduce_scatter``, repairing its groups, scale, op, lists and token as needed."""
    is_single = isinstance(given.input, Tensor)
    tensors, op = [given.input] if is_single else given.input, given.reduce_type
    if op not in OPS or not are_tensors(tensors, empty=True):
        return native()
    dim, count, groups = given.scatter_dim, given.shard_count, given.groups
    _check_parts("reduce_scatter", tensors, dim, count, groups)
    folds = _folds(context, op, tensors)
    expands = context.expands(Collective.REDUCE_SCATTER, groups)
    rescales = _rescales(context, given.scale, tensors, False)

    guards = not expands and context.guards_token(tensors)
    repairs = folds or expands or rescales

    def single(tensor: Tensor, dim: int) -> Tensor:
        operand, summing = (fallbacks.bits(tensor), "sum") if folds else (tensor, op)
        dim %= tensor.dim()
        if expands:
            part = context.replica(given.pin_layout).reduce_scatter(summing, operand, dim, groups)
        else:
            scale = 1.0 if repairs else given.scale
            part = native(
                reduce_type=summing, input=operand, scale=scale, scatter_dim=dim, output=None
            )
        part = fallbacks.from_bits(op, part, count, tensor.dtype) if folds else part
        return fallbacks.scaled(part, given.scale) if repairs else part

    def flattened() -> list[Tensor]:
        flat = functools.partial(single, dim=0)
        return fallbacks.coalesced_reduce_scatter(flat, _viewable(tensors), dim, count)

    if is_single:
        if not (repairs or guards):
            return _in_place(context, native, given.output)
        with torch.no_grad():
            part = flattened()[0] if guards else single(aliases.viewable(given.input), dim)
            return _result(part, given.output, given.input.requires_grad)
    has_lists = _has("_xla_reduce_scatter_coalesced", given.output)
    is_gap = not has_lists or given.pin_layout or not tensors
    would_abort = has_lists and given.pin_layout and not guards
    if not repairs and not _coalesces(context, is_gap, would_abort) and not guards:
        return _in_place(context, native, given.output)
    check_outputs(tensors, given.output)
    with torch.no_grad():
        return _results(flattened(), given)


def _all_gather(context: Context, native: Native, given: Arguments) -> Any:
    """Run ``xm.all_gather``, repairing its groups, lists and token as needed."""
    is_single = isinstance(given.value, Tensor)
    tensors, groups = [given.value] if is_single else given.value, given.groups
    if not are_tensors(tensors, empty=True):
        return native()
    # Pinned and without an output, xm pads the tensor and calls all_reduce.
    pads = is_single and given.pin_layout and given.output is None
    count = 0 if pads else replica_groups.common_size(groups, runtime.size(), "xm.all_gather")
    _check_dim("all_gather", tensors, given.dim)
    collective = Collective.ALL_REDUCE if pads else Collective.ALL_GATHER
    expands = len({len(group) for group in groups}) == 1 and context.expands(collective, groups)
    guards = not (pads or expands) and context.guards_token(tensors)

    def single(tensor: Tensor, dim: int) -> Tensor:
        if expands and pads:
            runtime.pinning[runtime.device()] = True
            return context.replica(True, expands).padded_all_gather(tensor, dim, groups)
        if expands:
            return context.replica(given.pin_layout).all_gather(tensor, dim, groups)
        return runtime.Unrepaired(context.originals, given.pin_layout).all_gather(tensor, groups)

    def flattened() -> list[Tensor]:
        flat = functools.partial(single, dim=0)
        return fallbacks.coalesced_all_gather(flat, _viewable(tensors), given.dim, count)

    if is_single and (expands or guards):
        with torch.no_grad():
            whole = flattened()[0] if guards else single(aliases.viewable(given.value), given.dim)
            return _result(whole, given.output)
    if is_single:
        gathered = _in_place(context, native, given.output)
        if given.output is not None:
            aliases.overwrite(given.output, gathered)  # On Neuron, 2.1 returns a new tensor.
        return gathered
    has_lists = _has("_xla_all_gather_coalesced", given.output)
    is_mixed = len({tensor.dtype for tensor in tensors}) != 1
    is_gap = not has_lists or given.pin_layout or is_mixed
    would_abort = has_lists and is_mixed and not guards
    if not expands and not _coalesces(context, is_gap, would_abort) and not guards:
        return _in_place(context, native, given.output)
    check_outputs(tensors, given.output)
    with torch.no_grad():
        return _results(flattened(), given)


def _all_to_all(context: Context, native: Native, given: Arguments) -> Any:
    """Run ``xm.all_to_all``, repairing its groups and token as needed."""
    if not are_tensors([given.value]):
        return native()
    dims, groups = (given.split_dimension, given.concat_dimension), given.groups
    _check_parts("all_to_all", [given.value], dims[0], given.split_count, groups)
    if not context.expands(Collective.ALL_TO_ALL, groups):
        if not context.guards_token([given.value]):
            return native()
        with torch.no_grad():
            received = fallbacks.guarded_all_to_all(
                lambda rows: native(value=rows, split_dimension=0, concat_dimension=0),
                aliases.viewable(given.value),
                dims,
                given.split_count,
            )
        return _result(received, requires_grad=given.value.requires_grad)
    verdict = context.plan.verdicts[in_subgroups(Collective.ALL_TO_ALL)]
    is_missing = verdict.status is Status.REFUSED or runtime.kind() == "NEURON"
    with torch.no_grad():
        received = context.replica(given.pin_layout).all_to_all(
            aliases.viewable(given.value), dims, groups, is_missing
        )
    return _result(received, requires_grad=given.value.requires_grad)


def _permute(context: Context, native: Native, given: Arguments) -> Any:
    """Run ``xm.collective_permute``, by an all-gather or with a guarded token as needed."""
    if not are_tensors([given.value]):
        return native()
    reroutes = runtime.size() > 1 and context.reroutes(Cell(Collective.PERMUTE))
    if not reroutes and not context.guards_token([given.value]):
        return native()
    with torch.no_grad():
        tensor = aliases.viewable(given.value)
        if reroutes:
            received = context.replica(False).permute(tensor, given.pairs)
        else:
            received = fallbacks.guarded_permute(lambda row: native(value=row), tensor)
    return _result(received, requires_grad=given.value.requires_grad)


def _broadcast(context: Context, native: Native, given: Arguments) -> Any:
    """Run ``xm.collective_broadcast`` by our own mask (xla-broadcast-masks-by-multiplying)."""
    tensors, root = list(given.tensors), given.root_ordinal
    if runtime.size() == 1 or not are_tensors(tensors) or not context.uses(Fallback.XLA_BROADCAST):
        return native(tensors=tensors)
    replica_groups.checked([[root]], runtime.size(), "xm.collective_broadcast's root")
    replica = context.replica(
        given.pin_layout, context.expands(Collective.ALL_REDUCE, given.groups)
    )
    runtime.pinning[runtime.device()] = given.pin_layout
    with torch.no_grad():
        received = replica.broadcast(_viewable(tensors), root, given.groups)
    for tensor, value in zip(tensors, received, strict=True):
        aliases.overwrite(tensor, value)
    return None


REPAIRS = {
    "all_reduce": (Collective.ALL_REDUCE, _all_reduce),
    "reduce_scatter": (Collective.REDUCE_SCATTER, _reduce_scatter),
    "all_gather": (Collective.ALL_GATHER, _all_gather),
    "all_to_all": (Collective.ALL_TO_ALL, _all_to_all),
    "collective_permute": (Collective.PERMUTE, _permute),
    "collective_broadcast": (Collective.BROADCAST, _broadcast),
}


def are_tensors(given: Any, empty: bool = False) -> bool:
    """Whether ``given`` is a list or tuple of XLA tensors. With ``empty``, it may have none.

    Anything else is left to the original function, which raises its own error.
    """
    is_list = isinstance(given, list | tuple) and (empty or len(given) > 0)
    return is_list and all(isinstance(t, Tensor) and t.device.type == "xla" for t in given)


def _viewable(tensors: list[Tensor]) -> list[Tensor]:
    return [aliases.viewable(tensor) for tensor in tensors]


def _in_place(context: Context, native: Native, written: Any) -> Any:
    """Make the native call, and let the aliases of what it has written see the result."""
    tensors = [written] if isinstance(written, Tensor) else written
    if not are_tensors(tensors):
        return native()
    context.uses(Fallback.XLA_VIEWS, any(tensor._is_view() for tensor in tensors))
    result = native()
    if Fallback.XLA_VIEWS not in context.plan.skip:
        aliases.pass_on(list(tensors))
    return result


def _has(binding: str, output: Any) -> bool:
    """Whether torch_xla has this binding, in its ``_out`` form if there is an output."""
    return hasattr(runtime.bindings(), binding if output is None else f"{binding}_out")


def _coalesces(context: Context, is_gap: bool, would_abort: bool) -> bool:
    """Whether to flatten a list into single calls. Raise if the native call would abort.

    See xla-no-coalesced-reduce-scatter and xla-coalesced-calls-abort.
    """
    chosen = context.uses(Fallback.XLA_COALESCE, is_gap)
    if would_abort and not chosen:
        raise UnsupportedError(
            "torch_xla would abort on this list, and DISTCOMPAT_SKIP rules out xla_coalesce. Pass "
            "pin_layout=False and one dtype, or unset it."
        )
    return chosen


def _folds(context: Context, op: str, tensors: list[Tensor]) -> bool:
    """Whether to run a bitwise op as a sum of bits, since XLA on a CPU takes only bools for it."""
    if op not in fallbacks.BITWISE:
        return False
    if floats := [t.dtype for t in tensors if t.is_floating_point() or t.is_complex()]:
        raise UnsupportedError(f"Cannot reduce {floats[0]} with {op!r}: it has no meaning.")
    is_refused = runtime.kind() == "CPU" and any(t.dtype is not torch.bool for t in tensors)
    return context.uses(Fallback.XLA_BITWISE, is_refused)


def _rescales(context: Context, scale: float, tensors: list[Tensor], is_ignored: bool) -> bool:
    """Whether to apply the scale ourselves, because torch_xla would lose it (xla-scale-lost).

    torch_xla casts the scale to float32, and then to the tensor's dtype. ``is_ignored`` says that
    it would not apply the scale at all, as in a world of one.
    """
    if scale == 1:
        return False
    is_rounded = torch.tensor(scale, dtype=torch.float32, device="cpu").item() != scale
    return context.uses(
        Fallback.XLA_SCALE,
        is_ignored
        or any(t.dtype is torch.float64 and is_rounded for t in tensors)
        or any(scale % 1 and not (t.is_floating_point() or t.is_complex()) for t in tensors),
    )


def _check_dim(name: str, tensors: list[Tensor], dim: int) -> None:
    for tensor in tensors:
        if not -tensor.dim() <= dim < tensor.dim():
            raise UnsupportedError(f"xm.{name}: shape {list(tensor.shape)} has no dimension {dim}.")


def _check_parts(name: str, tensors: list[Tensor], dim: int, count: int, groups: Any) -> None:
    """Raise unless ``dim`` of each tensor divides into ``count`` parts, one for each replica."""
    _check_dim(name, tensors, dim)
    members = replica_groups.common_size(groups, runtime.size(), f"xm.{name}")
    if count < 1 or (count != members and not runtime.may_trace_for_others()):
        raise UnsupportedError(
            f"xm.{name} got {count} parts for groups of {counted(members, 'replica')}."
        )
    for tensor in tensors:
        if tensor.shape[dim] % count:
            raise UnsupportedError(
                f"xm.{name}: dimension {dim} of shape {list(tensor.shape)} does not divide into "
                f"{count} parts."
            )


def check_outputs(tensors: list[Tensor], outputs: Any) -> None:
    if outputs is not None and not are_tensors(outputs, empty=True):
        raise TypeError(f"output must be a list of XLA tensors, not {type(outputs).__name__}.")
    if outputs is not None and len(outputs) != len(tensors):
        raise ValueError(f"output has {len(outputs)} tensors, and the input {len(tensors)}.")


def _result(value: Tensor, output: Tensor | None = None, requires_grad: bool = False) -> Tensor:
    """Return ``value`` in ``output``, or as a new leaf.

    torch_xla passes ``requires_grad`` on from the input, except in all-gathers and lists.
    """
    if output is not None:
        aliases.overwrite(output, value)
        return output
    # A view would keep its base alive, and make that an output of the graph too.
    return value.clone().detach_().requires_grad_(requires_grad)


def _results(values: list[Tensor], given: Arguments) -> list[Tensor]:
    outputs: list[Any] = [None] * len(values) if given.output is None else given.output
    results = [_result(*pair) for pair in zip(values, outputs, strict=True)]
    return results if given.output is None else outputs
