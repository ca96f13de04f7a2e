"""Runs a coalesced call as ordinary calls, with the tensors of each dtype packed into buckets."""

import itertools

import torch
from torch import Tensor

from distcompat.fallbacks import layout
from distcompat.fallbacks.pending import SCRATCH_BYTES, Pending, Send, together
from distcompat.plan.calls import Call
from distcompat.plan.cells import UNCOALESCED, Collective

_MOST_WIDENING = 8

Bucket = tuple[int, ...]
"""The inputs that share a call, by index."""


def buckets(call: Call) -> list[Bucket]:
    """Group a coalesced call's inputs by dtype into buckets of bounded size.

    A large tensor gets a bucket of its own: sharing a call gains it nothing, and costs a copy.
    """
    found: list[list[int]] = []
    latest: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, single in enumerate(call.uncoalesced()):
        dtype, size = single.inputs[0].dtype, max(tensor.nbytes for tensor in single.tensors)
        if call.collective is Collective.ALL_GATHER_COALESCED:
            # gloo's own version joins the tensors whatever their size, and a peer may be using it.
            size = 0
        bucket, filled = latest.get(dtype, ([], 0))
        if not bucket or filled + size > SCRATCH_BYTES // _MOST_WIDENING:
            bucket, filled = [], 0
            found.append(bucket)
        bucket.append(index)
        latest[dtype] = bucket, filled + size
    return list(map(tuple, found))


def call_of(call: Call, bucket: Bucket, device: torch.device | None = None) -> Call:
    """Return the ordinary call for one bucket.

    A bucket of one tensor uses that tensor. A larger one gets new, uninitialized buffers.
    """
    first, collective = call.inputs[bucket[0]], UNCOALESCED[call.collective]
    if len(bucket) == 1:
        outputs = call.outputs[bucket[0] :: len(call.inputs)]
        return call.but(collective=collective, inputs=[first], outputs=outputs)
    length = sum(call.inputs[index].numel() for index in bucket)
    inputs = outputs = [layout.blank(first, [length], device)]
    if collective is Collective.REDUCE_SCATTER_TENSOR:
        outputs = [layout.blank(first, [length // call.size], device)]
    elif collective is Collective.ALL_GATHER_TENSOR:
        outputs = [layout.blank(first, [length * call.size], device)]
    elif collective is Collective.ALL_GATHER:
        outputs = list(layout.blank(first, [call.size, length], device))
    return call.but(collective=collective, inputs=inputs, outputs=outputs, owns_inputs=True)


def start(call: Call, sends: list[tuple[Bucket, Send]]) -> Pending:
    """Start a coalesced call. ``sends`` pairs each bucket with the function that sends it."""
    size = sum(tensor.nbytes for tensor in call.tensors)
    if size * call.size * _MOST_WIDENING <= SCRATCH_BYTES:
        return together(lambda pair: _start(call, call_of(call, pair[0]), *pair), sends)
    if call.in_place and (shared := _overlapping(call.inputs)):
        return _start_on_copies(call, shared, sends)
    return _start_large(call, sends)


def _start_large(call: Call, sends: list[tuple[Bucket, Send]]) -> Pending:
    """Start the buckets, waiting where needed to keep their fallbacks' scratch memory bounded.

    The buckets' own buffers do not count towards the bound. They are no larger than the call, and
    waiting for them would block an async call.
    """
    size = sum(tensor.nbytes for tensor in call.tensors)
    own, most = _memory(call.tensors), max(SCRATCH_BYTES, size // 2)
    in_flight, scratch = Pending(), 0
    for bucket, send in sends:
        if in_flight.is_full or (scratch >= most and in_flight.may_wait):
            in_flight.finish()
            in_flight, scratch = Pending(), 0
        joined = call_of(call, bucket)
        started, free = _start(call, joined, bucket, send), own.keys() | _memory(joined.tensors)
        scratch += sum(size for at, size in _memory(started.buffers).items() if at not in free)
        in_flight.absorb(started)
    return in_flight


def _overlapping(tensors: list[Tensor]) -> list[int]:
    """Return the indices of tensors to set aside so that the rest cannot share any memory."""
    found, reached = [], 0
    for index, tensor in sorted(enumerate(tensors), key=lambda pair: pair[1].data_ptr()):
        if not tensor.numel():
            continue
        if tensor.data_ptr() < reached:
            found.append(index)
        else:
            reached = tensor.data_ptr() + layout.extent(tensor)
    return found


def _start_on_copies(call: Call, shared: list[int], sends: list[tuple[Bucket, Send]]) -> Pending:
    """Start an in-place call, on copies of the overlapping tensors at the indices ``shared``.

    Memory that is listed twice, as with tied weights, must not be reduced twice.
    """
    tensors = list(call.inputs)
    for index in shared:
        tensors[index] = layout.copy(tensors[index], layout.blank(tensors[index]))
    pending = _start_large(call.but(inputs=tensors, outputs=tensors), sends)
    pending.buffers += call.tensors
    return pending.then(lambda: [layout.copy(tensors[i], call.inputs[i]) for i in shared])


def _start(call: Call, joined: Call, bucket: Bucket, send: Send) -> Pending:
    """Pack one bucket into the buffers of ``joined``, send that, and unpack the result later."""
    if len(bucket) == 1:
        return send(joined)
    inputs = [call.inputs[index] for index in bucket]
    scatters = joined.collective is Collective.REDUCE_SCATTER_TENSOR
    _copy(inputs, joined.inputs[0], call.size if scatters else 1, is_inwards=True)

    def copy_back() -> None:
        rows = call.size if joined.collective is Collective.ALL_GATHER_TENSOR else 1
        for first, result in zip(itertools.count(0, len(call.inputs)), joined.outputs):
            _copy([call.outputs[first + index] for index in bucket], result, rows, is_inwards=False)

    pending = send(joined)
    pending.buffers += call.tensors
    return pending.then(copy_back)


def _copy(tensors: list[Tensor], buffer: Tensor, rows: int, is_inwards: bool) -> None:
    """Copy tensors into a buffer, or out of it. Each row holds one rank's part of every tensor."""
    widths = [tensor.numel() // rows for tensor in tensors]
    places = buffer.view(rows, sum(widths)).split_with_sizes(widths, 1)
    for tensor, place in zip(tensors, places, strict=True):
        if is_inwards:
            layout.copy(layout.reshaped(tensor, place.shape), place)
        elif tensor.is_contiguous():
            layout.copy(place, tensor.view(place.shape))
        else:
            layout.copy(layout.reshaped(place, tensor.shape), tensor)


def _memory(tensors: list[Tensor]) -> dict[int, int]:
    """Return the size in bytes of each of the tensors' storages, by its address."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
