"""Fallbacks for a collective that the backend lacks, or gets wrong for some op or shape."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from distcompat.fallbacks.layout import blank, copy, joined, parts_of
from distcompat.fallbacks.pending import Pending, Send, together
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell, Collective

_RELAY_BYTES = 1 << 20


def as_list(call: Call, target: Cell, send: Send) -> Pending:
    """Run a single-tensor collective as its list form, on views of the tensor's parts."""
    listed = call.but(collective=target.collective, input_splits=(), output_splits=())
    if call.collective in (Collective.REDUCE_SCATTER_TENSOR, Collective.ALL_TO_ALL_SINGLE):
        listed.inputs = parts_of(call.inputs[0], call.size, call.input_splits)
    if call.collective is not Collective.REDUCE_SCATTER_TENSOR and call.outputs:
        listed.outputs = parts_of(call.outputs[0], call.size, call.output_splits)
    return send(listed)


def as_single(call: Call, target: Cell, send: Send) -> Pending:
    """Run a list collective as its single-tensor form, on a concatenated copy of the list."""
    single = call.but(collective=target.collective)
    if call.collective is not Collective.ALL_GATHER:
        single.inputs, single.owns_inputs = [joined(call.inputs)], True
    if call.collective is Collective.REDUCE_SCATTER:
        return send(single)
    sizes = _sizes(call.outputs)
    received = blank(call.outputs[0], [sum(sizes)])
    single.outputs = [received]
    if call.collective is Collective.ALL_TO_ALL:
        single.input_splits, single.output_splits = _sizes(call.inputs), sizes

    def scatter() -> None:
        for output, part in zip(call.outputs, parts_of(received, call.size, sizes), strict=True):
            copy(part, output)

    return send(single).then(scatter)


def via_all_reduce(call: Call, target: Cell, send: Send) -> Pending:
    """Run a barrier, broadcast, reduce or reduce-scatter as one all-reduce."""

    def all_reduce(tensor: Tensor) -> Pending:
        both = [tensor]
        return send(
            call.but(
                collective=target.collective, inputs=both, outputs=both, op=target.op, peer=None
            )
        )

    if call.collective is Collective.BARRIER:
        # Reading the sum makes the host wait, also on an accelerator.
        token = torch.zeros(1, dtype=torch.float32, device=call.barrier_device)
        return all_reduce(token).then(token.item)
    if call.collective is Collective.BROADCAST:
        if call.inputs:  # This rank is the root.
            return all_reduce(call.inputs[0].clone())
        # The other ranks add zeros. The data is uint8 by now, so -0.0 and NaN keep their bits.
        return all_reduce(call.outputs[0].zero_())
    if call.in_place:
        return all_reduce(call.inputs[0])
    reusable = call.owns_inputs and len(call.inputs) == 1
    total = call.inputs[0] if reusable else joined(call.inputs)
    if call.collective is Collective.REDUCE:
        return all_reduce(total)
    sizes = _sizes(call.inputs) if call.collective is Collective.REDUCE_SCATTER else ()
    mine = parts_of(total, call.size, sizes)[call.rank]
    return all_reduce(total).then(lambda: copy(mine, call.outputs[0]))


def via_broadcast(call: Call, target: Cell, send: Send) -> Pending:
    """Run an all-gather, gather, scatter or ``all_to_all_single`` as a series of broadcasts.

    Each part is broadcast without padding, so scratch memory does not grow with the group.
    """

    def broadcast(tensor: Tensor, root: int) -> Pending:
        is_root = root == call.rank
        inputs = [tensor] if is_root else []
        outputs = [] if is_root else [tensor]
        return send(Call(target.collective, call.rank, call.size, outputs, inputs, peer=root))

    ranks = range(call.size)
    if call.collective is Collective.ALL_GATHER:
        copy(call.inputs[0], call.outputs[call.rank])
        return together(lambda rank: broadcast(call.outputs[rank], rank), ranks)

    if call.collective is Collective.ALL_TO_ALL_SINGLE:
        return _relay(call, broadcast)

    root = call.peer
    assert root is not None
    gathers = call.collective is Collective.GATHER
    if gathers:
        (own,), parts = call.inputs, call.outputs
    else:
        (own,), parts = call.outputs, call.inputs
    others = [rank for rank in ranks if rank != call.peer]
    if call.rank == call.peer:
        if gathers:
            copy(own, parts[call.rank])
        else:
            copy(parts[call.rank], own)
        return together(lambda rank: broadcast(parts[rank], rank if gathers else root), others)

    def relay(rank: int) -> Pending:
        # Every rank must join each broadcast, so another rank's part goes to scratch memory.
        tensor = own if rank == call.rank else blank(own)
        return broadcast(tensor, rank if gathers else root)

    return together(relay, others, in_turn=True)


def _relay(call: Call, broadcast: Callable[[Tensor, int], Pending]) -> Pending:
    """Run ``all_to_all_single`` by broadcasts, and return once they have finished.

    Each rank in turn broadcasts the offsets of its splits, and then its whole input in chunks.
    Every rank keeps the bytes that are meant for it.
    """
    (source,) = call.inputs
    sizes = _sizes(parts_of(source, call.size, call.input_splits))
    offsets = [0, *itertools.accumulate(sizes)]
    for root, output in enumerate(parts_of(call.outputs[0], call.size, call.output_splits)):
        header = torch.tensor(offsets, dtype=torch.int64, device=source.device)
        broadcast(header.view(torch.uint8), root).finish()
        theirs = header.tolist()
        begin, end = theirs[call.rank], theirs[call.rank + 1]
        for start in range(0, theirs[-1], _RELAY_BYTES):
            stop = min(start + _RELAY_BYTES, theirs[-1])
            piece = source[start:stop] if root == call.rank else source.new_empty(stop - start)
            broadcast(piece, root).finish()
            low, high = max(begin, start), min(end, stop)
            if low < high:
                output[low - begin : high - begin].copy_(piece[low - start : high - start])
    return Pending()


def _sizes(tensors: list[Tensor]) -> tuple[int, ...]:
    return tuple(map(Tensor.numel, tensors))
