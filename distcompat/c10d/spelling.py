"""Turns a `Call` into the name and arguments of the ``ProcessGroup`` method that makes it."""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
import torch.distributed as dist

from distcompat.plan.calls import TORCH_DTYPES, Call
from distcompat.plan.cells import POINT_TO_POINT, Collective, Grid, Op

_bindings: Any = torch._C._distributed_c10d

Work = torch._C._distributed_c10d.Work
"""torch's ``Work`` class, which ``torch.distributed`` exports only from torch 2.2."""

_METHOD_NAMES: dict[Collective, tuple[str, ...]] = {
    Collective.ALL_REDUCE: ("allreduce",),
    Collective.REDUCE: ("reduce",),
    Collective.REDUCE_SCATTER: ("reduce_scatter",),
    Collective.REDUCE_SCATTER_TENSOR: ("reduce_scatter_single", "_reduce_scatter_base"),
    Collective.BROADCAST: ("broadcast",),
    Collective.ALL_GATHER: ("allgather",),
    Collective.ALL_GATHER_TENSOR: ("all_gather_single", "_allgather_base"),
    Collective.GATHER: ("gather",),
    Collective.GATHER_TENSOR: ("gather_single", "gather_into_tensor"),
    Collective.SCATTER: ("scatter",),
    Collective.ALL_TO_ALL: ("alltoall",),
    Collective.ALL_TO_ALL_SINGLE: ("all_to_all_single", "alltoall_base"),
    Collective.SEND: ("send",),
    Collective.RECV: ("recv", "recv_anysource"),
    Collective.BARRIER: ("barrier",),
    Collective.ALL_REDUCE_COALESCED: ("allreduce_coalesced",),
    Collective.REDUCE_SCATTER_TENSOR_COALESCED: (
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ),
    Collective.ALL_GATHER_COALESCED: ("allgather_coalesced",),
    Collective.ALL_GATHER_TENSOR_COALESCED: (
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ),
}

METHODS: dict[Collective, tuple[str, ...]] = {
    collective: present
    for collective, names in _METHOD_NAMES.items()
    if (present := tuple(name for name in names if hasattr(dist.ProcessGroup, name)))
}
"""The methods that this torch has for each collective. ``torch.distributed`` calls the first."""

HAS_ASYNC_OP = hasattr(_bindings.AllreduceOptions, "asyncOp")
"""From torch 2.8 the options say whether a call is async."""

LOCAL_GRID = Grid(tuple(METHODS), tuple(TORCH_DTYPES))

_OPTIONS = {
    Collective.ALL_REDUCE: "AllreduceOptions",
    Collective.ALL_REDUCE_COALESCED: "AllreduceCoalescedOptions",
    Collective.REDUCE: "ReduceOptions",
    Collective.REDUCE_SCATTER: "ReduceScatterOptions",
    Collective.REDUCE_SCATTER_TENSOR: "ReduceScatterOptions",
    Collective.REDUCE_SCATTER_TENSOR_COALESCED: "ReduceScatterOptions",
    Collective.BROADCAST: "BroadcastOptions",
    Collective.GATHER: "GatherOptions",
    Collective.GATHER_TENSOR: "GatherOptions",
    Collective.SCATTER: "ScatterOptions",
    Collective.ALL_TO_ALL: "AllToAllOptions",
    Collective.ALL_TO_ALL_SINGLE: "AllToAllOptions",
    Collective.BARRIER: "BarrierOptions",
}

CODES = {op: int(getattr(dist.ReduceOp, op)) for op in Op}
_OPS = {code: op for op, code in CODES.items()}
_TORCH_OPS: dict[Op, Any] = {
    op: dist.ReduceOp(getattr(dist.ReduceOp, op)) for op in Op if op is not Op.PREMUL_SUM
}


def is_async(options: Any) -> bool:
    """Whether the options ask for an async call. Before torch 2.8 they cannot say, so assume so."""
    return not HAS_ASYNC_OP or getattr(options, "asyncOp", True)


def read_op(op: Any) -> tuple[Op, float | torch.Tensor]:
    """Return the `Op` of a ``ReduceOp`` or ``RedOpType``, and its PREMUL_SUM factor or 1.0."""
    name = _OPS[hash(op)]  # Both types hash as the op's code, which is the cheapest way to read it.
    if name is Op.PREMUL_SUM and hasattr(type(op), "op"):
        return name, op.__getstate__()[1]
    return name, 1.0


def with_config(call: Call, config: Any) -> Any:
    """Return the options of an async call that has this ``config=``, which may be None."""
    if config is None:
        return None
    (options,) = _options(call, None)
    options.config = config
    return options


def spell(call: Call, user_options: Any = None) -> tuple[str, tuple[Any, ...]]:
    """Return the name and the arguments of the ``ProcessGroup`` method that makes ``call``.

    The new options take their timeout, ``asyncOp`` and config from ``user_options``.
    """
    collective = call.collective
    if collective not in POINT_TO_POINT:
        return METHODS[collective][0], _TENSORS[collective](call) + _options(call, user_options)
    if call.peer is None:
        return "recv_anysource", (call.outputs, call.tag)
    return METHODS[collective][0], (call.tensors, call.peer, call.tag)


def _by_rank(call: Call) -> list[list[torch.Tensor]]:
    """Split a coalesced all-gather's flat list of outputs into one list for each rank."""
    count = len(call.inputs)
    return [call.outputs[start : start + count] for start in range(0, len(call.outputs), count)]


_FORMS: dict[tuple[Collective, ...], Callable[[Call], tuple[Any, ...]]] = {
    (Collective.BARRIER,): lambda c: (),
    (
        Collective.ALL_REDUCE,
        Collective.ALL_REDUCE_COALESCED,
        Collective.REDUCE,
        Collective.BROADCAST,
    ): lambda c: (c.inputs or c.outputs,),
    (Collective.REDUCE_SCATTER, Collective.SCATTER): lambda c: (
        c.outputs,
        [c.inputs] if c.inputs else [],
    ),
    (Collective.ALL_GATHER, Collective.GATHER): lambda c: (
        [c.outputs] if c.outputs else [],
        c.inputs,
    ),
    (Collective.REDUCE_SCATTER_TENSOR, Collective.ALL_GATHER_TENSOR, Collective.GATHER_TENSOR): (
        lambda c: (c.outputs[0] if c.outputs else c.inputs[0].new_empty(0), c.inputs[0])
    ),
    (Collective.ALL_TO_ALL_SINGLE,): lambda c: (
        c.outputs[0],
        c.inputs[0],
        list(c.output_splits),
        list(c.input_splits),
    ),
    (Collective.ALL_GATHER_COALESCED,): lambda c: (_by_rank(c), c.inputs),
    (
        Collective.ALL_TO_ALL,
        Collective.REDUCE_SCATTER_TENSOR_COALESCED,
        Collective.ALL_GATHER_TENSOR_COALESCED,
    ): lambda c: (c.outputs, c.inputs),
}
_TENSORS = {collective: form for alike, form in _FORMS.items() for collective in alike}
"""For each collective, builds the method's arguments that come before its options."""


@functools.cache
def _kind(collective: Collective, user_type: type) -> tuple[Any, tuple[str, ...]]:
    """Return the class of a collective's options, and the fields to copy from ``user_type``."""
    kind = getattr(_bindings, _OPTIONS.get(collective, "AllgatherOptions"))
    if collective not in _OPTIONS and not hasattr(kind, "asyncOp"):
        # torch 2.1 passes no options to the all-gathers, so a subclass need not take any.
        return None, ()
    if user_type is NoneType:
        return kind, ()
    # A backend may refuse the config of another collective, such as an algorithm that it lacks.
    names = ["timeout", "asyncOp"]
    if issubclass(user_type, kind):
        names.append("config")
    return kind, tuple(name for name in names if hasattr(kind, name))


def _options(call: Call, user_options: Any) -> tuple[Any, ...]:
    """Build the call's options, as a tuple that is empty if the method takes none."""
    kind, inherited = _kind(call.collective, type(user_options))  # type: ignore[arg-type]
    if kind is None:
        return ()
    options = kind()
    if call.op is not None:
        options.reduceOp = _TORCH_OPS.get(call.op) or _bindings._make_nccl_premul_sum(call.factor)
    elif call.collective is Collective.BARRIER and hasattr(options, "device"):
        options.device = call.barrier_device
    if call.peer is not None:
        options.rootRank = call.peer
    for name in inherited:
        if (value := getattr(user_options, name, None)) is not None:
            setattr(options, name, value)
    return (options,)
