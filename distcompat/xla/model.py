"""The wrappers on ``xm``'s collectives. A call with no gap reaches the original as it was."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import dynamo
from distcompat.errors import UnsupportedError
from distcompat.intercept.ledger import Ledger
from distcompat.plan.cells import Cell, Collective
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.verdicts import Status
from distcompat.xla import fallbacks, replica_groups, runtime
from distcompat.xla.context import Context, GetContext, grouped

Native = Callable[..., Any]
Arguments = Any
"""A call's arguments, as attributes with the names of the original's parameters."""

_OPS = ("sum", "mul", "min", "max", "and", "or")


def patch(ledger: Ledger, xm: ModuleType, context: GetContext) -> None:
    """``context`` probes, the first time."""
    for name, (collective, repair) in _REPAIRS.items():
        around = _Wrapper(name, inspect.signature(getattr(xm, name)), collective, repair, context)
        ledger.wrap(xm, name, "to honour its groups, lists and scale", around.call)
    for function in (reduce_scatter_bucketized, all_gather_bucketized):
        if not hasattr(xm, function.__name__):
            ledger.add(xm, function.__name__, "this release lacks it", function)
    ledger.rebind(xm, _REPAIRS)


class _Wrapper:
    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        collective: Collective,
        repair: Callable[[Context, Native, Arguments], Any],
        context: GetContext,
    ) -> None:
        self._name = name
        self._signature = signature
        self._parameters = tuple(signature.parameters)
        self._collective = collective
        self._repair = repair
        self._context = context

    def call(self, original: Native, /, *args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing() and self._is_plain(args, kwargs):
            return original(*args, **kwargs)
        return self._eagerly(original, args, kwargs)

    def _is_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """The forms that dynamo can trace. Any other breaks the graph on stock too."""
        given = {**{self._parameters[index]: arg for index, arg in enumerate(args)}, **kwargs}
        return (
            self._name in ("all_reduce", "all_gather")
            and isinstance(given.get("inputs", given.get("value")), Tensor)
            and not given.get("groups")
            and given.get("scale", 1) == 1
            and given.get("output") is None
        )

    def _eagerly(self, original: Native, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        bound.apply_defaults()
        given = SimpleNamespace(**bound.arguments)
        has_channel = getattr(given, "channel_id", None) is not None
        if runtime.is_spmd() or has_channel or runtime.between_two.get():
            return original(*args, **kwargs)
        size = runtime.size() if runtime.size() > 1 else None  # One device runs any script.
        if self._collective is Collective.PERMUTE:
            given.pairs = replica_groups.checked_pairs(given.pairs, size)
        else:
            given.groups = replica_groups.checked(given.groups, size, f"xm.{self._name}")
        context = self._context(self._collective, _is_partial(given))
        if self._collective is not Collective.PERMUTE:
            given.groups = context.complete(given.groups)

        def native(**changes: Any) -> Any:
            arguments = vars(given) | changes
            if "groups" in arguments and not arguments["groups"]:
                arguments["groups"] = None
            return original(**arguments)

        return self._repair(context, native, given)


def _is_partial(given: Arguments) -> bool:
    """Whether its groups or pairs leave a replica out, which then need not make the call."""
    lists = given.pairs if hasattr(given, "pairs") else given.groups
    return 0 < len({rank for ranks in lists for rank in ranks}) < runtime.size()


def _all_reduce(context: Context, native: Native, given: Arguments) -> Any:
    is_single = isinstance(given.inputs, Tensor)
    tensors, op = [given.inputs] if is_single else list(given.inputs), given.reduce_type
    if not isinstance(given.inputs, Tensor | list | tuple):
        given.inputs = tensors  # An iterator is now used up.
    if op not in _OPS or not _are_tensors(tensors):
        return native() if tensors else given.inputs
    is_lone = runtime.size() == 1 and not runtime.always_reduces()
    folds = not is_lone and _folds(context, op, tensors)
    expands = context.expands(Collective.ALL_REDUCE, given.groups)
    widens = not is_lone and any(runtime.must_widen(t, given.pin_layout) for t in tensors)
    widens = widens and context.uses(Fallback.WIDEN)
    runtime.pinning[runtime.device()] = given.pin_layout
    if not (_rescales(context, given.scale, tensors, is_lone) or folds or expands or widens):
        return native()
    if is_lone and is_single:
        return fallbacks.scaled(native(), given.scale)  # There, xm's result is differentiable.
    replica = context.replica(given.pin_layout, expands)
    with torch.no_grad():
        if folds:
            count = len(replica.members(given.groups))
            counts = replica.all_reduce("sum", [*map(fallbacks.bits, tensors)], given.groups)
            pairs = zip(counts, tensors, strict=True)
            totals = [fallbacks.from_bits(op, total, count, t.dtype) for total, t in pairs]
        else:
            totals = replica.all_reduce(op, tensors, given.groups)
        totals = [fallbacks.scaled(total, given.scale) for total in totals]
    if is_single:
        return _result(totals[0], tensors[0], None)
    for tensor, total in zip(tensors, totals, strict=True):
        runtime.overwrite(tensor, total)
    return given.inputs


def _reduce_scatter(context: Context, native: Native, given: Arguments) -> Any:
    is_single = isinstance(given.input, Tensor)
    tensors, op = [given.input] if is_single else given.input, given.reduce_type
    if op not in _OPS or not _are_tensors(tensors, empty=True):
        return native()
    dim, count, groups = given.scatter_dim, given.shard_count, given.groups
    _check_parts("reduce_scatter", tensors, dim, count, groups)
    folds = _folds(context, op, tensors)
    expands = context.expands(Collective.REDUCE_SCATTER, groups)
    rescales = _rescales(context, given.scale, tensors, False)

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

    if is_single:
        if not repairs:
            return native()
        with torch.no_grad():
            return _result(single(given.input, dim), given.input, given.output)
    has_lists = _has("_xla_reduce_scatter_coalesced", given.output)
    is_gap = not has_lists or given.pin_layout or not tensors
    if not repairs and not _coalesces(context, is_gap, has_lists and given.pin_layout):
        return native()
    _check_outputs(tensors, given.output)
    with torch.no_grad():
        flat = functools.partial(single, dim=0)
        return _results(
            fallbacks.coalesced_reduce_scatter(flat, tensors, dim, count), tensors, given
        )


def _all_gather(context: Context, native: Native, given: Arguments) -> Any:
    is_single = isinstance(given.value, Tensor)
    tensors, groups = [given.value] if is_single else given.value, given.groups
    if not _are_tensors(tensors, empty=True):
        return native()
    # Pinned and without an output, xm pads the tensor and calls all_reduce.
    pads = is_single and given.pin_layout and given.output is None
    count = 0 if pads else replica_groups.common_size(groups, runtime.size(), "xm.all_gather")
    _check_dim("all_gather", tensors, given.dim)
    collective = Collective.ALL_REDUCE if pads else Collective.ALL_GATHER
    expands = len({len(group) for group in groups}) == 1 and context.expands(collective, groups)

    def single(tensor: Tensor, dim: int) -> Tensor:
        if expands and pads:
            runtime.pinning[runtime.device()] = True
            return context.replica(True, expands).padded_all_gather(tensor, dim, groups)
        if expands:
            return context.replica(given.pin_layout).all_gather(tensor, dim, groups)
        return runtime.Unrepaired(context.originals, given.pin_layout).all_gather(tensor, groups)

    if is_single and expands:
        with torch.no_grad():
            return _result(single(given.value, given.dim), given.value, given.output)
    if is_single:
        gathered = native()
        if given.output is not None:
            runtime.overwrite(given.output, gathered)  # On Neuron, 2.1 returns a new tensor.
        return gathered
    has_lists = _has("_xla_all_gather_coalesced", given.output)
    is_mixed = len({tensor.dtype for tensor in tensors}) != 1
    is_gap = not has_lists or given.pin_layout or is_mixed
    if not expands and not _coalesces(context, is_gap, has_lists and is_mixed):
        return native()
    _check_outputs(tensors, given.output)
    with torch.no_grad():
        flat = functools.partial(single, dim=0)
        return _results(
            fallbacks.coalesced_all_gather(flat, tensors, given.dim, count), tensors, given
        )


def _all_to_all(context: Context, native: Native, given: Arguments) -> Any:
    if not _are_tensors([given.value]):
        return native()
    dims, groups = (given.split_dimension, given.concat_dimension), given.groups
    _check_parts("all_to_all", [given.value], dims[0], given.split_count, groups)
    if not context.expands(Collective.ALL_TO_ALL, groups):
        return native()
    verdict = context.plan.verdicts[grouped(Collective.ALL_TO_ALL)]
    is_missing = verdict.status is Status.REFUSED or runtime.kind() == "NEURON"
    with torch.no_grad():
        received = context.replica(given.pin_layout).all_to_all(
            given.value, dims, groups, is_missing
        )
    return _result(received, given.value, None)


def _permute(context: Context, native: Native, given: Arguments) -> Any:
    if runtime.size() == 1 or not context.reroutes(Cell(Collective.PERMUTE)):
        return native()
    with torch.no_grad():
        received = context.replica(False).permute(given.value, given.pairs)
    return _result(received, given.value, None)


def _broadcast(context: Context, native: Native, given: Arguments) -> Any:
    tensors, root = list(given.tensors), given.root_ordinal
    if runtime.size() == 1 or not _are_tensors(tensors) or not context.uses(Fallback.XLA_BROADCAST):
        return native(tensors=tensors)
    replica_groups.checked([[root]], runtime.size(), "xm.collective_broadcast's root")
    replica = context.replica(
        given.pin_layout, context.expands(Collective.ALL_REDUCE, given.groups)
    )
    runtime.pinning[runtime.device()] = given.pin_layout
    with torch.no_grad():
        received = replica.broadcast(tensors, root, given.groups)
    for tensor, value in zip(tensors, received, strict=True):
        runtime.overwrite(tensor, value)
    return None


_REPAIRS = {
    "all_reduce": (Collective.ALL_REDUCE, _all_reduce),
    "reduce_scatter": (Collective.REDUCE_SCATTER, _reduce_scatter),
    "all_gather": (Collective.ALL_GATHER, _all_gather),
    "all_to_all": (Collective.ALL_TO_ALL, _all_to_all),
    "collective_permute": (Collective.PERMUTE, _permute),
    "collective_broadcast": (Collective.BROADCAST, _broadcast),
}


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: list[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Any = None,
    output: list[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    def call(inputs: list[Tensor], outputs: list[Tensor] | None) -> Any:
        shards = scatter_dim, shard_count
        return runtime.xm().reduce_scatter(
            reduce_type, inputs, scale, *shards, groups, outputs, pin_layout
        )

    return _in_buckets(call, input_list, output, bucket_cap_mb)


def all_gather_bucketized(
    input_list: list[Tensor],
    dim: int = 0,
    groups: Any = None,
    output: list[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    def call(inputs: list[Tensor], outputs: list[Tensor] | None) -> Any:
        return runtime.xm().all_gather(inputs, dim, groups, outputs, pin_layout)

    return _in_buckets(call, input_list, output, bucket_cap_mb)


def _in_buckets(
    call: Native, inputs: list[Tensor], outputs: list[Tensor] | None, megabytes: float
) -> list[Tensor]:
    if not _are_tensors(inputs, empty=True):
        raise TypeError(f"input_list must be a list of XLA tensors, not {type(inputs).__name__}.")
    _check_outputs(inputs, outputs)
    parts = fallbacks.buckets(inputs, megabytes * (1 << 20))
    return [result for part in parts for result in call(inputs[part], outputs and outputs[part])]


def _are_tensors(given: Any, empty: bool = False) -> bool:
    """If not, the original says what is wrong."""
    is_list = isinstance(given, list | tuple) and (empty or len(given) > 0)
    return is_list and all(isinstance(t, Tensor) and t.device.type == "xla" for t in given)


def _has(binding: str, output: Any) -> bool:
    return hasattr(runtime.bindings(), binding if output is None else f"{binding}_out")


def _coalesces(context: Context, is_gap: bool, would_abort: bool) -> bool:
    chosen = context.uses(Fallback.XLA_COALESCE, is_gap)
    if would_abort and not chosen:
        raise UnsupportedError(
            "torch_xla would abort on this list, and DISTCOMPAT_SKIP rules out xla_coalesce. Pass "
            "pin_layout=False and one dtype, or unset it."
        )
    return chosen


def _folds(context: Context, op: str, tensors: list[Tensor]) -> bool:
    if op not in fallbacks.BITWISE:
        return False
    if floats := [t.dtype for t in tensors if t.is_floating_point() or t.is_complex()]:
        raise UnsupportedError(f"Cannot reduce {floats[0]} with {op!r}: it has no meaning.")
    is_refused = runtime.kind() == "CPU" and any(t.dtype is not torch.bool for t in tensors)
    return context.uses(Fallback.XLA_BITWISE, is_refused)


def _rescales(context: Context, scale: float, tensors: list[Tensor], is_ignored: bool) -> bool:
    """torch_xla casts the scale to float32, and then to the tensor's dtype."""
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
    _check_dim(name, tensors, dim)
    members = replica_groups.common_size(groups, runtime.size(), f"xm.{name}")
    if count < 1 or (count != members and runtime.size() > 1):
        raise UnsupportedError(f"xm.{name} got {count} parts for groups of {members} replicas.")
    for tensor in tensors:
        if tensor.shape[dim] % count:
            raise UnsupportedError(
                f"xm.{name}: dimension {dim} of shape {list(tensor.shape)} does not divide into "
                f"{count} parts."
            )


def _check_outputs(tensors: list[Tensor], outputs: Any) -> None:
    if outputs is not None and not _are_tensors(outputs, empty=True):
        raise TypeError(f"output must be a list of XLA tensors, not {type(outputs).__name__}.")
    if outputs is not None and len(outputs) != len(tensors):
        raise ValueError(f"output has {len(outputs)} tensors, and the input {len(tensors)}.")


def _result(value: Tensor, source: Tensor, output: Tensor | None) -> Tensor:
    if output is not None:
        runtime.overwrite(output, value)
        return output
    # A view would keep its base alive, and make that an output of the graph too.
    return value.detach().clone().requires_grad_(source.requires_grad)


def _results(values: list[Tensor], sources: list[Tensor], given: Arguments) -> list[Tensor]:
    outputs: list[Any] = [None] * len(values) if given.output is None else given.output
    results = [_result(*triple) for triple in zip(values, sources, outputs, strict=True)]
    return results if given.output is None else outputs


dynamo.never_trace(_Wrapper._eagerly)
