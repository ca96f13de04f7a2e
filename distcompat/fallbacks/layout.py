"""Local changes to the layout and shape of a call's tensors.

The backend is asked for the same collective on the same elements, so one rank can make such a
change while another does not.
"""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distcompat.c10d import arguments, devices, modes
from distcompat.fallbacks.pending import Pending, Send
from distcompat.plan.calls import TORCH_DTYPES, Call
from distcompat.plan.cells import Collective

_ALWAYS_CAT = {torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int32, torch.int64}
_BYTE_FLOATS = {d for d in TORCH_DTYPES.values() if d.is_floating_point and d.itemsize == 1}


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is contiguous, with no lazy conjugation or negation."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor fills one block of memory, in any order, with no gaps or overlaps."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return not tensor.numel()
        expected *= size
    return True


def extent(tensor: Tensor) -> int:
    """Return the bytes from the start of a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def is_flat(tensor: Tensor) -> bool:
    """Return whether `flattened` would leave this tensor as it is, once it is contiguous."""
    return tensor.dim() == 1 and tensor.numel() > 1


def mapped(call: Call, view: Callable[[Tensor], Tensor]) -> Call:
    """Return the same call with ``view`` applied to each tensor."""
    inputs = list(map(view, call.inputs))
    outputs = inputs if call.in_place else list(map(view, call.outputs))
    return call.but(inputs=inputs, outputs=outputs)


def aliased(call: Call) -> Call:
    """Return the same call on aliases of its tensors, which a fallback can safely write to.

    A collective can write to a leaf that requires grad or to an inference tensor, and does not bump
    the version counter. ``copy_`` and ``mul_`` behave that way only on an alias.
    """
    return mapped(call, alias)


def alias(tensor: Tensor) -> Tensor:
    """Return a plain tensor on the same memory, with no autograd history or inference flag."""
    if type(tensor) is Tensor and not tensor.is_inference():
        return tensor.data
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_neg():
        alias = alias._neg_view()
    return alias.conj() if tensor.is_conj() else alias


def record_stream(tensors: list[Tensor], device: torch.device) -> None:
    """Keep the memory of the tensors on ``device`` from reuse until its current stream is done."""
    if (stream := devices.current_stream(device)) is not None:
        with modes.unobserved(), torch.inference_mode(False):
            for tensor in filter(arguments.is_data, tensors):
                if tensor.device == device:
                    devices.record_stream(alias(tensor), stream)


def contiguous(call: Call, send: Send) -> Pending:
    """Send contiguous copies of the non-contiguous tensors, and copy the results back."""
    inputs = [tensor if is_plain(tensor) else _copied(tensor) for tensor in call.inputs]
    make = _copied if call.may_write_a_part else blank
    if call.in_place:
        outputs = inputs
    else:
        outputs = [tensor if is_plain(tensor) else make(tensor) for tensor in call.outputs]
    all_copied = not any(map(operator.is_, inputs, call.inputs))

    def copy_back() -> None:
        for result, output in zip(outputs, call.outputs, strict=True):
            if result is not output:
                copy(result, output)

    pending = send(call.but(inputs=inputs, outputs=outputs, owns_inputs=all_copied))
    if all(map(operator.is_, outputs, call.outputs)):
        return pending
    return pending.then(copy_back)


def _copied(tensor: Tensor) -> Tensor:
    return copy(tensor, blank(tensor))


def blank(
    template: Tensor, shape: Sequence[int] | None = None, device: torch.device | None = None
) -> Tensor:
    """Return an uninitialized tensor with another's dtype and, by default, shape and device."""
    shape = template.shape if shape is None else shape
    if template.dtype in _BYTE_FLOATS:
        # In deterministic mode torch fills new tensors, and some releases cannot fill these.
        return template.new_empty(shape, dtype=torch.uint8, device=device).view(template.dtype)
    return template.new_empty(shape, device=device)


def copy(source: Tensor, target: Tensor) -> Tensor:
    """Copy ``source`` into ``target`` and return ``target``, even where ``copy_`` would refuse."""
    written = target
    if 0 in target.stride() and target.numel():
        # An expanded tensor has one element for a whole dimension, and copy_ refuses it.
        first = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        source, written = source[first], target[first]
    if source.dtype in _BYTE_FLOATS:  # Some releases cannot copy float4, or a strided float8.
        source, written = source.view(torch.uint8), written.view(torch.uint8)
    written.copy_(source)
    return target


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a tensor of any dtype.

    ``reshape`` may have to copy, which some torch releases cannot do for float8 or float4.
    """
    if tensor.dtype in _BYTE_FLOATS:
        return tensor.view(torch.uint8).reshape(shape).view(tensor.dtype)
    return tensor.reshape(shape)


def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenate with autocast off. With it on, ``torch.cat`` refuses other narrow floats."""
    with modes.without_autocast():
        return torch.cat(tensors, dim)


def joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate flat tensors into a new one, which is always a copy.

    Some torch releases have no ``cat`` for the rare dtypes, so those are concatenated as bytes.
    """
    if tensors[0].dtype in _ALWAYS_CAT:
        return cat(tensors)
    return cat([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)


def parts_of(tensor: Tensor, count: int, sizes: tuple[int, ...]) -> list[Tensor]:
    """Split a flat tensor into views of these sizes, or into ``count`` equal ones if none given."""
    return list(tensor.split_with_sizes(sizes or [tensor.numel() // count] * count))


def flattened(call: Call) -> Call:
    """Return the same call on one-dimensional views, with all-to-all splits counted in elements."""
    flat = mapped(call, _flat)
    if call.collective is Collective.ALL_TO_ALL_SINGLE:
        flat.input_splits = _in_elements(call.input_splits, call.inputs[0])
        flat.output_splits = _in_elements(call.output_splits, call.outputs[0])
    return flat


def _flat(tensor: Tensor) -> Tensor:
    # view(-1) would keep the odd stride of a one-element tensor, which view(dtype) then refuses.
    return tensor.as_strided((tensor.numel(),), (1,))


def _in_elements(splits: tuple[int, ...], tensor: Tensor) -> tuple[int, ...]:
    row = tensor.shape[1:].numel()
    return tuple(rows * row for rows in splits)
