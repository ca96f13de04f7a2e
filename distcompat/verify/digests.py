"""Computes digests: numbers that change if a tensor's bits change or two elements swap places.

The elements are laid out in rows. The sum of each row and of each column gets a random odd weight,
and the products are added modulo 2^64. Integer sums are the same in any order, and so on any
device.
"""

import functools
import random

import torch
from torch import Tensor

from distcompat.c10d import transfers

_WIDTH = 1021
"""The length of a row. It is odd because sums wrap: one change to 2^n elements could add to 0."""
_BLOCK = 511 * _WIDTH
"""Elements that are read at once. This bounds the scratch memory."""
_MOST_PARTS = 128
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def bits(tensor: Tensor) -> Tensor:
    """View the tensor as signed integers, which every device can index and copy."""
    return tensor.view(integer_like(tensor.dtype))


def flat_bits(tensor: Tensor, begin: int, end: int) -> Tensor:
    """Return the `bits` of elements ``begin`` to ``end``, in row-major order for any strides."""
    words = bits(tensor)
    if words.is_contiguous():
        return words.view(-1)[begin:end]
    return words.take(torch.arange(begin, end, device=words.device))


def integer_like(dtype: torch.dtype) -> torch.dtype:
    return _INTEGERS[dtype.itemsize]


def constant(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a flat CPU tensor to the device and wait for the copy, so that any stream may use it."""
    if device.type == "cpu":
        return tensor
    copy = transfers.to_device(tensor, device)
    transfers.to_host([copy[:1]], device)
    return copy


@functools.cache
def weights(device: torch.device) -> Tensor:
    generator = random.Random(0)  # Python's generator leaves the job's torch random state alone.
    odd = [(generator.getrandbits(64) | 1) - (1 << 63) for _ in range(2 * _WIDTH)]
    return constant(torch.tensor(odd, dtype=torch.int64, device="cpu"), device)


def digests(tensor: Tensor, parts: int = 1, rows: slice | None = None) -> Tensor:
    """Return one digest for each equal part of ``tensor``, or of ``tensor[rows]``.

    The digests do not depend on the tensor's strides.
    """
    tensor = real(tensor if rows is None else tensor[rows])
    length = tensor.numel() // parts
    found = torch.zeros(parts, dtype=torch.int64, device=tensor.device)
    if not length:
        return found
    step = min(length, _BLOCK)
    together = min(_MOST_PARTS, _BLOCK // step)
    for first in range(0, parts, together):
        count = min(together, parts - first)
        for start in range(0, length, step):
            begin, columns = first * length + start, min(step, length - start)
            block = _block_digests(tensor, begin, count, columns)
            found[first : first + count].add_(block, alpha=2 * (start // step) + 1)
    return found


def _block_digests(tensor: Tensor, begin: int, count: int, length: int) -> Tensor:
    """Return the digests of ``count`` consecutive runs of ``length`` elements from ``begin``."""
    words = flat_bits(tensor, begin, begin + count * length)
    width = min(length, _WIDTH)
    height = -(-length // width)
    scratch = words.new_empty(count, height * width)
    words, filled = words.view(count, length), scratch[:, :length]
    if tensor.is_floating_point():
        # Count -0.0, whose bits are the lowest integer, as 0.0. A fallback that moves data by
        # summing it with zeros turns one into the other.
        torch.threshold(words, torch.iinfo(words.dtype).min, 0, out=filled)
    elif tensor.dtype is torch.bool:
        # torch.empty can leave any byte in a bool, and a backend's copy may turn it into 1.
        filled.copy_(words != 0)
    else:
        filled.copy_(words)
    if length % width:
        scratch[:, length:].zero_()
    grid = scratch.view(count, height, width)
    # Sum in the words' own dtype, and let it wrap. For a wider dtype torch would first convert the
    # whole block.
    sums = torch.cat([grid.sum(1, dtype=words.dtype), grid.sum(2, dtype=words.dtype)], 1)
    if sums.dtype is torch.int64:
        sums ^= sums >> 29  # Otherwise two changes of the top bit would cancel.
    return sums.to(torch.int64).mul_(weights(words.device)[: width + height]).sum(1)
