"""Parses the arguments of a ``ProcessGroup`` method, in any of its overloads, into a `Call`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.c10d.spelling import read_op
from distcompat.plan.calls import DTYPE_NAMES, Call
from distcompat.plan.cells import POINT_TO_POINT, REDUCTIONS, Cell, Collective, Op

_bindings: Any = torch._C._distributed_c10d

_OUTPUT = {"output", "outputs", "outputTensor", "output_tensor", "output_tensors", "output_lists"}
_INPUT = {"input", "inputs", "inputTensor", "input_tensor", "input_tensors", "input_list"}
_TENSOR = {"tensor", "tensors"}
_SPLITS = ({"output_split_sizes"}, {"input_split_sizes"})
ROOTED = {
    Collective.REDUCE,
    Collective.BROADCAST,
    Collective.GATHER,
    Collective.GATHER_TENSOR,
    Collective.SCATTER,
}
OPTIONS = {kind for name, kind in vars(_bindings).items() if name.endswith("Options")}


class _Foreign(Exception):
    """The call cannot be parsed, so the backend gets it unchanged, to run or to refuse."""


class _Form(NamedTuple):
    """How to parse one collective's arguments. ``fill`` puts the tensors into the `Call`."""

    parameters: tuple[set[str], ...]
    """For each parameter before the options, the names that torch's overloads give it."""
    fill: Callable[[Call, tuple[Any, ...]], None]


def parse(
    collective: Collective,
    method: str,
    place: tuple[int, int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Call, Any] | None:
    """Return the call and its options, or None for an unknown overload or unusual tensors.

    ``place`` holds this rank's group rank and the group's size. `is_data` says which tensors are
    accepted.
    """
    call = Call(collective, *place, [], [])
    try:
        if collective in POINT_TO_POINT:
            _point_to_point(call, method, _Arguments(args, kwargs))
            return call, None
        parameters, fill = _FORMS[collective]
        if kwargs or len(args) != len(parameters) + 1 or type(args[-1]) not in OPTIONS:
            args = in_order(collective, args, kwargs)
        options = args[-1]
        if collective in REDUCTIONS:
            op = options.reduceOp
            call.op, call.factor = (Op.SUM, 1.0) if op is None else read_op(op)
        if collective in ROOTED:
            call.peer = _rank(options.rootRank)
        fill(call, args)
    except (_Foreign, AttributeError, KeyError, TypeError):
        return None
    return (call, options) if call.inputs or call.outputs or not parameters else None


class _Arguments:
    """A call's arguments, from which parameters are taken in order, by position or by name."""

    def __init__(self, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.positional = list(positional)
        self.named = dict(named)

    def take(self, names: set[str], optional: bool = False) -> Any:
        if self.positional:
            return self.positional.pop(0)
        for name in names & self.named.keys():
            return self.named.pop(name)
        if not optional:
            raise _Foreign
        return None

    def finish(self) -> None:
        if self.positional or self.named:
            raise _Foreign


def in_order(
    collective: Collective, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Return the arguments as ``torch.distributed`` passes them: by position, options last.

    Some overloads take the options' fields as separate arguments. Those are put into one object.
    """
    given = _Arguments(args, kwargs)
    leading = [given.take(names) for names in _FORMS[collective].parameters]
    candidate = given.positional[0] if given.positional else given.named.get("opts")
    if type(candidate).__name__.endswith("Options"):
        options = given.take({"opts"})
    else:
        options = SimpleNamespace(
            rootRank=(given.take({"root"}, optional=True) or 0) if collective in ROOTED else None,
            reduceOp=given.take({"op"}, optional=True) if collective in REDUCTIONS else None,
            timeout=given.take({"timeout"}, optional=True),
        )
    given.finish()
    return *leading, options


def _point_to_point(call: Call, method: str, given: _Arguments) -> None:
    side = call.inputs if call.collective is Collective.SEND else call.outputs
    side += _single(given.take(_TENSOR))
    if method != "recv_anysource":
        call.peer = _rank(given.take({"dstRank", "srcRank"}))
    call.tag = given.take({"tag"})
    given.finish()


def _all_reduce(call: Call, args: tuple[Any, ...]) -> None:
    call.inputs = call.outputs = _single(args[0])


def _all_reduce_coalesced(call: Call, args: tuple[Any, ...]) -> None:
    call.inputs = call.outputs = _many(args[0])


def _reduce(call: Call, args: tuple[Any, ...]) -> None:
    call.inputs = _single(args[0])
    call.outputs = call.inputs if call.peer == call.rank else []


def _broadcast(call: Call, args: tuple[Any, ...]) -> None:
    side = call.inputs if call.peer == call.rank else call.outputs
    side.extend(_single(args[0]))


def _scatter(call: Call, args: tuple[Any, ...]) -> None:
    call.outputs, call.inputs = _single(args[0]), _parts(args[1])


def _gather(call: Call, args: tuple[Any, ...]) -> None:
    call.outputs, call.inputs = _parts(args[0]), _single(args[1])


def _pair(call: Call, args: tuple[Any, ...]) -> None:
    outputs, call.inputs = [_plain(args[0])], [_plain(args[1])]
    if call.peer is None or call.peer == call.rank:
        call.outputs = outputs


def _split_pair(call: Call, args: tuple[Any, ...]) -> None:
    _pair(call, args)
    call.output_splits, call.input_splits = tuple(map(int, args[2])), tuple(map(int, args[3]))


def _lists(call: Call, args: tuple[Any, ...]) -> None:
    call.outputs, call.inputs = _many(args[0]), _many(args[1])
    if len(call.outputs) != len(call.inputs):
        raise _Foreign


def _gather_coalesced(call: Call, args: tuple[Any, ...]) -> None:
    call.inputs = _many(args[1])
    call.outputs = [tensor for part in args[0] for tensor in _many(part)]
    if any(len(part) != len(call.inputs) for part in args[0]):
        raise _Foreign


_BOTH = (_OUTPUT, _INPUT)
_FORMS = {
    Collective.BARRIER: _Form((), lambda call, args: None),
    Collective.ALL_REDUCE: _Form((_TENSOR,), _all_reduce),
    Collective.ALL_REDUCE_COALESCED: _Form((_TENSOR,), _all_reduce_coalesced),
    Collective.REDUCE: _Form((_TENSOR,), _reduce),
    Collective.BROADCAST: _Form((_TENSOR,), _broadcast),
    Collective.REDUCE_SCATTER: _Form(_BOTH, _scatter),
    Collective.SCATTER: _Form(_BOTH, _scatter),
    Collective.ALL_GATHER: _Form(_BOTH, _gather),
    Collective.GATHER: _Form(_BOTH, _gather),
    Collective.REDUCE_SCATTER_TENSOR: _Form(_BOTH, _pair),
    Collective.ALL_GATHER_TENSOR: _Form(_BOTH, _pair),
    Collective.GATHER_TENSOR: _Form(_BOTH, _pair),
    Collective.ALL_TO_ALL_SINGLE: _Form((*_BOTH, *_SPLITS), _split_pair),
    Collective.ALL_TO_ALL: _Form(_BOTH, _lists),
    Collective.REDUCE_SCATTER_TENSOR_COALESCED: _Form(_BOTH, _lists),
    Collective.ALL_GATHER_TENSOR_COALESCED: _Form(_BOTH, _lists),
    Collective.ALL_GATHER_COALESCED: _Form(_BOTH, _gather_coalesced),
}


def _rank(given: Any) -> int:
    if not isinstance(given, int):
        raise _Foreign
    return given


def _single(given: Any) -> list[Tensor]:
    """Return a list of the one tensor, which is given bare or in a list.

    A longer list is torch's multi-GPU form, which is left to the backend.
    """
    if type(given) is not list and isinstance(given, Tensor):
        return [_plain(given)]
    if len(given) != 1:
        raise _Foreign
    return [_plain(given[0])]


def _parts(given: Any) -> list[Tensor]:
    """Return a list of tensors, which is given bare or as the only item of another list."""
    if len(given) == 1 and type(given[0]) is list:  # isinstance is slow on Tensor's metaclass.
        return list(map(_plain, given[0]))
    is_nested = len(given) == 1 and not isinstance(given[0], Tensor)
    return _many(given[0] if is_nested else given)


def _many(given: Any) -> list[Tensor]:
    if type(given) is not list and isinstance(given, Tensor):
        raise _Foreign
    return list(map(_plain, given))


def _plain(tensor: Any) -> Tensor:
    """Return the plain tensor, unwrapping an ``AsyncCollectiveTensor``, or raise `_Foreign`."""
    if type(tensor) is not Tensor and type(tensor).__name__ == "AsyncCollectiveTensor":
        # Wait as its own dispatch would, which would then call the backend without passing through
        # us.
        tensor.trigger_wait()
        tensor = tensor.elem
    if not is_data(tensor):
        raise _Foreign
    plain: Tensor = tensor
    return plain


def _is_inert_subclass(tensor: Any) -> bool:
    """Whether this is a subclass with no ``__torch_dispatch__`` of its own, like ``Parameter``."""
    return isinstance(tensor, Tensor) and (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def is_data(tensor: Any) -> bool:
    """Whether this is dense memory that a fallback can work on: not sparse, fake or a DTensor."""
    return (
        (type(tensor) is Tensor or _is_inert_subclass(tensor))
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.dtype in DTYPE_NAMES
    )


def tensors_in(given: Any) -> list[Tensor]:
    """Return every tensor among a method's arguments, whatever the overload."""
    found = []
    for item in given:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


def foreign_cell(collective: Collective, given: list[Any]) -> tuple[torch.device, Cell] | None:
    """Return the device and cell of a call that `parse` rejects, unless it is only being traced.

    One rank may pass a tensor subclass while the others pass plain tensors, and all of them must
    still probe together.
    """
    tensors = tensors_in(given)
    if not tensors or tensors[0].dtype not in DTYPE_NAMES or _is_traced(tensors[0]):
        return None
    op = None
    if collective in REDUCTIONS:
        ops = [item.reduceOp for item in given if hasattr(item, "reduceOp")]
        op = read_op(ops[0])[0] if ops else Op.SUM
    return tensors[0].device, Cell(collective, op, DTYPE_NAMES[tensors[0].dtype])


def _is_traced(tensor: Tensor) -> bool:
    from torch._guards import detect_fake_mode

    return type(tensor).__name__ == "FunctionalTensor" or detect_fake_mode(tensor) is not None


def read_group(name: Any) -> Any:
    """Return the group that a functional collective has been given."""
    if isinstance(name, str):
        return _bindings._resolve_process_group(name)
    return name if isinstance(name, _bindings.ProcessGroup) else _bindings.ProcessGroup.unbox(name)


def read_named_op(op: Any) -> tuple[Op, float | Tensor]:
    """Return the op that a functional collective has been given, and its factor."""
    if isinstance(op, str):
        # functional_autograd passes a PREMUL_SUM as "name:factor".
        name, _, factor = op.partition(":")
        return Op[name.upper()], float(factor or 1)
    return read_op(_bindings.ReduceOp.unbox(op) if isinstance(op, torch.ScriptObject) else op)
