"""Reads the few facts about a call that the watch records, cheaply and with no side effect."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from distcompat.c10d import arguments
from distcompat.plan.cells import POINT_TO_POINT, REDUCTIONS, Collective


class Outline(NamedTuple):
    """The facts about one call. Readers return them as a plain tuple, which is quicker to make."""

    what: str
    """A collective's name, or a description of another kind of call."""
    tensor_type: type | None = None
    dtype: torch.dtype | None = None
    size: int = 0
    """Bytes in the whole of an all-gather or reduce-scatter, or in this rank's part otherwise."""
    device: torch.device | bool | None = None
    """The tensors' device, or True for the CPU."""
    op: int | str | None = None
    """The reduce op's code or name."""
    peer: int | None = None
    """The root or the peer, as a rank of the group."""
    tag: int = 0
    detail: str = ""
    """More that all ranks must agree on, such as "along dimension 1"."""


DDP_FORWARD = "DDP's forward pass"
MONITORED_BARRIER = "monitored_barrier"
BATCH = "the start or end of a batch"

Reader = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]
"""Takes a call's arguments, and returns its group's id or name, then an `Outline`'s fields."""

_SIZED_BY_INPUT = {
    Collective.REDUCE_SCATTER,
    Collective.REDUCE_SCATTER_TENSOR,
    Collective.REDUCE_SCATTER_TENSOR_COALESCED,
    Collective.GATHER,
    Collective.GATHER_TENSOR,
}
_UNSIZED = (Collective.ALL_TO_ALL, Collective.ALL_TO_ALL_SINGLE)
"""Collectives whose size is not read.

With a mixture of experts each call has a new size, which the watch would cache as a new kind of
call but never compare.
"""
_SUM = hash(torch.distributed.ReduceOp.SUM)


def method_reader(collective: Collective, method: str) -> Reader:
    """Return the reader for a ``ProcessGroup`` method, whose first argument is the group."""
    what, index = str(collective), 2 if collective in _SIZED_BY_INPUT else 1
    reduces, is_rooted = collective in REDUCTIONS, collective in arguments.ROOTED
    is_sized = collective not in _UNSIZED
    if collective is Collective.BARRIER:
        return reader_of(what)
    if collective in POINT_TO_POINT:
        peer = {"send": ["dstRank"], "recv": ["srcRank"]}.get(method, [])
        return _message_reader(what, ["tensors", *peer, "tag"])

    def read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            given = args
            if kwargs or type(args[-1]) not in arguments.OPTIONS:
                given = args[0], *arguments.in_order(collective, args[1:], kwargs)
            tensor, options = given[index], given[-1]
            if type(tensor) is list and len(tensor) == 1:
                tensor = tensor[0]
            if type(tensor) is list:
                tensor, size = _first_and_bytes(tensor)
            else:
                size = tensor.nbytes
        except Exception:  # A sparse tensor has no nbytes. The other ranks' calls may be plain.
            tensor, *_ = arguments.tensors_in([*args, *kwargs.values()])
            return id(args[0]), what, type(tensor), None, 0, tensor.device
        op = None
        if reduces:
            op = _SUM if (named := options.reduceOp) is None else hash(named)
        root = options.rootRank if is_rooted else None
        device = tensor.is_cpu or tensor.device
        return id(args[0]), what, type(tensor), tensor.dtype, size * is_sized, device, op, root

    return read


def _message_reader(what: str, names: list[str]) -> Reader:
    def read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if kwargs:
            args = *args, *(kwargs[name] for name in names[len(args) - 1 :])
        (tensor,) = args[1]
        device, peer = tensor.is_cpu or tensor.device, args[2] if len(args) > 3 else None
        facts = type(tensor), tensor.dtype, tensor.nbytes, device
        return id(args[0]), what, *facts, None, peer, args[-1]

    return read


def reader_of(what: str) -> Reader:
    """Return the reader for a call of which only the group matters."""
    return lambda args, kwargs: (id(args[0]), what)


def functional_reader(collective: Collective, parameters: list[str]) -> Reader:
    """Return the reader for a functional op with parameters of these names."""
    what = str(collective)
    places = {name: index for index, name in enumerate(parameters)}
    group, op = places["group_name"], places.get("reduce_op")
    root = places.get("src", places.get("dst"))
    parts = places.get("group_size") if collective is Collective.ALL_GATHER_TENSOR else None
    is_sized = collective not in _UNSIZED

    def read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        tensor = args[0]
        if type(tensor) is list:
            tensor, size = _first_and_bytes(tensor)
        else:
            size = tensor.nbytes
        name = args[group]
        reduce_op = op and args[op]
        if op and type(reduce_op) is not str:
            reduce_op = str(arguments.read_named_op(reduce_op)[0])
        return (
            name if type(name) is str else id(arguments.read_group(name)),
            what,
            type(tensor),
            tensor.dtype,
            size * (args[parts] if parts else is_sized),
            tensor.is_cpu or tensor.device,
            reduce_op,
            root and args[root],
        )

    return read


def _first_and_bytes(given: list[Any]) -> tuple[Any, int]:
    tensors = arguments.tensors_in(given) if type(given[0]) is list else given
    return tensors[0], sum([tensor.nbytes for tensor in tensors])
