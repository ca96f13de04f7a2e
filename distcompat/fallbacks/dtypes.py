"""Fallbacks for a dtype that the backend cannot move or reduce."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from distcompat.fallbacks.layout import mapped
from distcompat.fallbacks.pending import Pending, Send, cut, in_pieces
from distcompat.plan.calls import TORCH_DTYPES, Call
from distcompat.plan.cells import Cell, Collective, Op

_UINT64 = TORCH_DTYPES.get("uint64")
_SIGN_BIT = -(1 << 63)


def as_bytes(call: Call, target: Cell, send: Send) -> Pending:
    """Move the data as a uint8 view. All-to-all splits are scaled from elements to bytes."""
    raw = mapped(call, _bytes)
    if call.input_splits or call.output_splits:
        width = call.inputs[0].element_size()
        raw.input_splits = tuple(count * width for count in call.input_splits)
        raw.output_splits = tuple(count * width for count in call.output_splits)
    return send(raw)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def as_real(call: Call, target: Cell, send: Send) -> Pending:
    """Reduce complex tensors as views of their real and imaginary parts."""
    return send(mapped(call, lambda tensor: torch.view_as_real(tensor).view(-1)))


def bool_as_uint8(call: Call, target: Cell, send: Send) -> Pending:
    """Reduce bool tensors as uint8 views, with the target's op.

    SUM becomes MAX, as in NCCL, since a sum of bytes wraps at 256 (gloo-bool-sum-wraps).
    """
    return send(mapped(call, _bytes).but(op=target.op))


def widen(call: Call, target: Cell, send: Send) -> Pending:
    """Reduce in the target's wider dtype, and round to the call's own dtype once, at the end."""
    wide = TORCH_DTYPES[str(target.dtype)]
    if wide == call.inputs[0].dtype:
        return send(call)
    load = functools.partial(_load, wide=wide, call=call)
    return reduce_copies(call, send, load, functools.partial(_store, call=call), wide)


def reduce_copies(
    call: Call,
    send: Send,
    load: Callable[[Tensor], Tensor],
    store: Callable[[Tensor, Tensor], None],
    wide: torch.dtype,
    words: int = 1,
) -> Pending:
    """Reduce converted copies of the inputs, in pieces if the copies would be large.

    ``load(input)`` returns a flat tensor of the dtype ``wide``, with ``words`` values for each
    input element. ``store(result, output)`` converts a result back into the call's output.
    """
    # reduce_scatter_tensor's one input holds a part for each rank.
    rows = call.size if call.collective is Collective.REDUCE_SCATTER_TENSOR else 1

    def start(piece: slice | None) -> Pending:
        inputs = [load(cut(tensor, piece, rows)) for tensor in call.inputs]
        narrow = [cut(tensor, piece) for tensor in call.outputs]
        outputs = inputs
        if not call.in_place:
            outputs = [t.new_empty(t.numel() * words, dtype=wide) for t in narrow]

        def store_all() -> None:
            for result, output in zip(outputs, narrow, strict=True):
                store(result, output)

        return send(call.but(inputs=inputs, outputs=outputs, owns_inputs=True)).then(store_all)

    # Only the inputs' sizes are the same on every rank.
    sizes = [tensor.numel() for tensor in call.inputs]
    elements, length = sum(sizes), max(sizes) // rows
    own = elements * call.inputs[0].element_size()
    return in_pieces(length, elements * words * wide.itemsize, own, start)


def _load(tensor: Tensor, wide: torch.dtype, call: Call) -> Tensor:
    if tensor.dtype != _UINT64:
        return tensor.to(wide, memory_format=torch.contiguous_format).flatten()
    return (tensor.view(wide) ^ _bias(call)).reshape(-1)


def _store(result: Tensor, output: Tensor, call: Call) -> None:
    if output.dtype != _UINT64:
        output.copy_(result)
    else:
        torch.bitwise_xor(result, _bias(call), out=output.view(result.dtype))


def _bias(call: Call) -> int:
    """Return the mask to XOR with uint64 values so that they can be reduced as int64.

    No wider dtype holds uint64. int64 has the same wrapping arithmetic, and also the same order
    once the top bit is flipped, which MIN and MAX need.
    """
    return _SIGN_BIT if call.op in (Op.MIN, Op.MAX) else 0
