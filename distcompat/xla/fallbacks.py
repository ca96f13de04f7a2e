"""Builds XLA's collectives from simpler ones.

The tensors are lazy, and all replicas should compile the same graph. So whatever depends on the
rank enters as device data, and nothing is read on the host. Masks use ``where``, because
multiplying by zero would turn ``inf`` into NaN. Nothing here writes to its arguments.

XLA refuses a graph in which only some all-reduces have a pinned layout. So only a call that was an
all-reduce is built from one.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from distcompat.fallbacks.layout import cat
from distcompat.xla.replica_groups import ReplicaGroups, group_of

_SCRATCH_BYTES = 64 << 20
_GUARD = 128
"""How many zeros go before a part. One would do, but a TPU wants parts in multiples of 128."""


class Native(Protocol):
    """The compiler's own collectives. All but ``all_reduce`` use every replica and dimension 0."""

    def all_reduce(self, op: str, tensors: list[Tensor], groups: ReplicaGroups) -> list[Tensor]: ...
    def all_gather(self, tensor: Tensor) -> Tensor: ...
    def reduce_scatter(self, op: str, tensor: Tensor) -> Tensor: ...
    def all_to_all(self, tensor: Tensor) -> Tensor: ...


def data(values: Sequence[Any], tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Put ``values`` on a tensor's device as data, so that they do not change the graph.

    Pass a list and never a scalar, because torch_xla compiles a scalar 0 or 1 into the graph.
    """
    return torch.tensor(values, dtype=dtype, device="cpu").to(tensor.device)


def either(condition: bool, one: Tensor, other: Tensor) -> Tensor:
    """Return ``one`` if ``condition`` and else ``other``, with the same graph in both cases."""
    return torch.where(data([condition], one).reshape(()), one, other)


def rows(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    """Select rows of a tensor, with the same graph whatever the indices are."""
    return tensor.index_select(0, data(indices, tensor))


def scaled(tensor: Tensor, scale: float) -> Tensor:
    """Multiply by ``scale`` without rounding it to the dtype first (xla-scale-lost).

    Integer results round towards zero.
    """
    if scale == 1:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor * scale
    if scale and round(1 / scale) and math.isclose(scale * round(1 / scale), 1):
        return divided(tensor, round(1 / scale))
    return (tensor.double() * scale).to(tensor.dtype)


def divided(tensor: Tensor, divisor: int) -> Tensor:
    """Divide by an integer. Integer results are exact, and round towards zero.

    torch_xla divides integers in float32, so the quotient is refined until it is right.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor / data([divisor], tensor, tensor.dtype).reshape(())
    whole = tensor if tensor.element_size() >= 4 else tensor.to(torch.int32)
    by = data([abs(divisor)], whole, whole.dtype).reshape(())
    size, quotient = whole.abs(), torch.zeros_like(whole)
    for _ in range(whole.element_size() // 3 + 1):  # Each pass gets 24 more bits right.
        correction = torch.div(size - quotient * by, by, rounding_mode="trunc")
        quotient = quotient + correction.to(whole.dtype)
    rest = size - quotient * by
    quotient = quotient + (rest >= by).to(whole.dtype) - (rest < 0).to(whole.dtype)
    is_negative = whole < 0 if divisor > 0 else whole > 0
    return torch.where(is_negative, -quotient, quotient).to(tensor.dtype)


@dataclass(frozen=True)
class Replica:
    """One replica's fallbacks, which build calls in subgroups from calls over all replicas."""

    rank: int
    size: int
    native: Native
    expands: bool
    """Whether the compiler cannot be trusted with an all-reduce's groups."""

    def members(self, groups: ReplicaGroups) -> list[int]:
        return group_of(groups, self.rank, self.size)

    def all_reduce(self, op: str, tensors: list[Tensor], groups: ReplicaGroups) -> list[Tensor]:
        """All-reduce within ``groups``.

        With ``expands``, use one slot of a buffer for each group.
        """
        if len(groups) < 2 or not self.expands:
            return self.native.all_reduce(op, tensors, [] if self.expands else groups)
        shared = [group for group in groups if len(group) > 1]
        if not shared:
            return tensors
        slot = next((index for index, group in enumerate(shared) if self.rank in group), None)
        results = self._through_slots(op, tensors, len(shared), slot, slot or 0)
        if len(shared) == len(groups):
            return results
        return [either(slot is None, *pair) for pair in zip(tensors, results, strict=True)]

    def all_gather(self, tensor: Tensor, dim: int, groups: ReplicaGroups) -> Tensor:
        """Gather from all replicas, and keep the parts of this replica's group."""
        members = self.members(groups)
        return tensor if len(members) == 1 else _joined(self._fetched(tensor, members), dim)

    def padded_all_gather(self, tensor: Tensor, dim: int, groups: ReplicaGroups) -> Tensor:
        """All-gather by summing zero-padded parts, for the form that xm itself builds that way."""
        members, flat = self.members(groups), tensor.reshape(1, -1)
        mine = data([[member == self.rank] for member in members], tensor)
        (total,) = self.all_reduce("sum", [torch.where(mine, flat, torch.zeros_like(flat))], groups)
        return _joined(total.reshape(len(members), *tensor.shape), dim)

    def reduce_scatter(self, op: str, tensor: Tensor, dim: int, groups: ReplicaGroups) -> Tensor:
        """Reduce-scatter over all replicas, sending the op's identity to those of other groups."""
        members = self.members(groups)
        if len(members) == 1 or not tensor.numel():
            return _parted(tensor, dim, len(members))[0]
        parts = _parted(tensor, dim, len(members))
        positions = self._positions(members)
        is_member = data([[position is not None] for position in positions], tensor)
        indices, identity = data([p or 0 for p in positions], tensor), _identity(op, tensor)
        spread = (
            _after_zeros(torch.where(is_member, piece.index_select(0, indices), identity))
            for piece in self._columns(parts.reshape(len(members), -1))
        )
        pieces = [self.native.reduce_scatter(op, buffer)[:, _GUARD:] for buffer in spread]
        return cat(pieces, 1).reshape(parts.shape[1:])

    def all_to_all(
        self, tensor: Tensor, dims: tuple[int, int], groups: ReplicaGroups, by_gathering: bool
    ) -> Tensor:
        """Exchange parts within groups, by an all-to-all or an all-gather over all replicas.

        ``dims`` holds the dimensions to split and to concatenate.
        """
        members = self.members(groups)
        parts = _parted(tensor, dims[0], len(members))
        if by_gathering:
            everything = self._fetched(parts, members).transpose(0, 1)
            return _joined(rows(everything, [members.index(self.rank)])[0], dims[1])
        # A replica of another group is sent the first part, and does not read it.
        sent = rows(parts, [position or 0 for position in self._positions(members)])
        received = rows(self.native.all_to_all(_after_zeros(sent.flatten(1))), members)
        return _joined(received[:, _GUARD:].reshape(parts.shape), dims[1])

    def permute(self, tensor: Tensor, pairs: ReplicaGroups) -> Tensor:
        """Do a permute by an all-gather. A replica that is no pair's target gets zeros."""
        source = next((source for source, target in pairs if target == self.rank), None)
        received = self._fetched(tensor, [source or 0])[0]
        if len(pairs) == self.size:
            return received
        return either(source is None, torch.zeros_like(tensor), received)

    def broadcast(self, tensors: list[Tensor], root: int, groups: ReplicaGroups) -> list[Tensor]:
        """Broadcast by summing masked tensors (xla-broadcast-masks-by-multiplying).

        A group that does not contain the root keeps what it has.
        """
        masked = [either(self.rank == root, tensor, torch.zeros_like(tensor)) for tensor in tensors]
        results = self.all_reduce("sum", masked, groups)
        if len(groups) < 2:
            return results
        has_root = root in self.members(groups)
        return [either(has_root, *pair) for pair in zip(results, tensors, strict=True)]

    def _positions(self, members: list[int]) -> list[int | None]:
        """Return each replica's position in the group, or None if it is not in the group."""
        positions = {member: position for position, member in enumerate(members)}
        return [positions.get(rank) for rank in range(self.size)]

    def _columns(self, matrix: Tensor) -> Sequence[Tensor]:
        """Split a matrix into pieces so narrow that a row for every replica fits in the scratch."""
        most = max(_SCRATCH_BYTES, _bytes(matrix)) // self.size
        return list(matrix.split(max(1, most // matrix.element_size()), 1))

    def _fetched(self, tensor: Tensor, sources: list[int]) -> Tensor:
        """Gather the tensors of the replicas in ``sources``, along a new first dimension."""
        indices = data(sources, tensor)
        pieces = [
            self.native.all_gather(_after_zeros(piece)).index_select(0, indices)[:, _GUARD:]
            for piece in self._columns(tensor.reshape(1, -1))
        ]
        return cat(pieces, 1).reshape(len(sources), *tensor.shape)

    def _through_slots(
        self, op: str, tensors: list[Tensor], slots: int, write: int | None, read: int
    ) -> list[Tensor]:
        """Write one slot of a buffer of the op's identity, all-reduce it, and read one slot."""
        mine = data([[slot == write] for slot in range(slots)], tensors[0])
        index = data([read], tensors[0])
        own = sum(_bytes(tensor) for tensor in tensors)
        pieces: list[list[Tensor]] = [[] for _ in tensors]
        for batch in _in_pieces(tensors, max(_SCRATCH_BYTES, own) // slots):
            buffers = [torch.where(mine, piece, _identity(op, piece)) for _, piece in batch]
            for (owner, _), total in zip(
                batch, self.native.all_reduce(op, buffers, []), strict=True
            ):
                pieces[owner].append(total.index_select(0, index))
        return [
            cat(parts, 1).reshape(tensor.shape) if parts else tensor
            for parts, tensor in zip(pieces, tensors, strict=True)
        ]


BITWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "and": lambda count, members: count == members,
    "or": lambda count, members: count > 0,
    "xor": lambda count, members: count % 2 == 1,
}
"""For each bitwise op: whether a bit of the result is set, given how many ranks have it set."""


def bits(tensor: Tensor) -> Tensor:
    """Unpack a tensor's bits along a new last dimension, as int32.

    The sum of these over a group of any size gives the result of any bitwise op.
    """
    return (tensor.unsqueeze(-1) & _places(tensor, tensor.dtype)).ne(0).to(torch.int32)


def from_bits(op: str, counts: Tensor, members: int, dtype: torch.dtype) -> Tensor:
    """Turn the summed `bits` of a group into the result of the bitwise ``op``."""
    places, is_set = _places(counts, dtype), BITWISE[op](counts, data([members], counts))
    return torch.where(is_set, places, torch.zeros_like(places)).sum(-1).to(dtype)


def _places(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the value of each bit of ``dtype``, on a tensor's device."""
    places = [1 << bit for bit in range(1 if dtype is torch.bool else 8 * dtype.itemsize)]
    if dtype.is_signed:
        places[-1] *= -1
    return data(places, tensor, dtype)


def coalesced_reduce_scatter(
    single: Callable[[Tensor], Tensor], tensors: list[Tensor], dim: int, count: int
) -> list[Tensor]:
    """Reduce-scatter a list with one call of ``single`` for each dtype, on a flat tensor."""
    parts = [_parted(tensor, dim, count) for tensor in tensors]
    results = list(tensors)
    for indices in _by_dtype(tensors):
        flat = [parts[index].flatten(1) for index in indices]
        whole = _after_zeros(cat(flat, 1))
        mine = _unpacked(single(whole.reshape(-1)), [part.shape[1] for part in flat])
        for index, piece in zip(indices, mine, strict=True):
            results[index] = piece.reshape(parts[index].shape[1:])
    return results


def coalesced_all_gather(
    single: Callable[[Tensor], Tensor], tensors: list[Tensor], dim: int, count: int
) -> list[Tensor]:
    """All-gather a list with one call of ``single`` for each dtype, on a flat tensor."""
    results = list(tensors)
    for indices in _by_dtype(tensors):
        sizes = [tensors[index].numel() for index in indices]
        flat = _after_zeros(cat([tensors[index].reshape(1, -1) for index in indices], 1))
        whole = single(flat.reshape(-1)).view(count, _GUARD + sum(sizes))
        for index, piece in zip(indices, _unpacked(whole, sizes), strict=True):
            results[index] = _joined(piece.reshape(count, *tensors[index].shape), dim)
    return results


def guarded_all_to_all(
    exchange: Callable[[Tensor], Tensor], tensor: Tensor, dims: tuple[int, int], count: int
) -> Tensor:
    """Do an all-to-all with zeros before each part (see `_after_zeros`).

    ``exchange`` sends one row of a matrix to each replica.
    """
    parts = _parted(tensor, dims[0], count)
    received = exchange(_after_zeros(parts.reshape(count, -1)))
    return _joined(received[:, _GUARD:].reshape(parts.shape), dims[1])


def guarded_permute(permute: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Call ``permute`` with zeros before the data (see `_after_zeros`)."""
    return permute(_after_zeros(tensor.reshape(1, -1)))[:, _GUARD:].reshape(tensor.shape)


def buckets(tensors: list[Tensor], most_bytes: float) -> Iterator[slice]:
    """Yield slices of the list, each of at most ``most_bytes`` or of one larger tensor."""
    start = filled = 0
    for index, tensor in enumerate(tensors):
        if filled and filled + _bytes(tensor) > most_bytes:
            yield slice(start, index)
            start, filled = index, 0
        filled += _bytes(tensor)
    if tensors:
        yield slice(start, len(tensors))


def _after_zeros(matrix: Tensor) -> Tensor:
    """Put zeros before each row, so that a collective's result begins with a finite number.

    torch_xla orders collectives by a token that it multiplies by that number, and adds to the next
    one's input (xla-token-spreads-nan). Python cannot reach the token's value, so it is kept clean.
    """
    return cat([matrix.new_zeros(len(matrix), _GUARD), matrix], 1)


def _unpacked(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """Return the pieces of these sizes that follow the zeros, along the last dimension.

    Inside a functional op's kernel, torch_xla's ``split`` by sizes takes the wrong elements.
    """
    starts = itertools.accumulate(sizes, initial=_GUARD)
    return [tensor.narrow(-1, start, size) for start, size in zip(starts, sizes, strict=False)]


def _by_dtype(tensors: list[Tensor]) -> list[list[int]]:
    """Group the tensors' indices by dtype."""
    indices: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        indices.setdefault(tensor.dtype, []).append(index)
    return list(indices.values())


def _in_pieces(tensors: list[Tensor], most_bytes: int) -> Iterator[list[tuple[int, Tensor]]]:
    """Cut the tensors into rows, and batch those. Each row comes with its tensor's index."""
    pieces = [
        (owner, piece)
        for owner, tensor in enumerate(tensors)
        if tensor.numel()
        for piece in tensor.reshape(1, -1).split(max(1, most_bytes // tensor.element_size()), 1)
    ]
    return (pieces[bucket] for bucket in buckets([piece for _, piece in pieces], most_bytes))


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _identity(op: str, tensor: Tensor) -> Tensor:
    """Return the value that ``op`` ignores, as a 1x1 tensor of the given tensor's dtype."""
    value: float = op in ("mul", "and", "min")
    if tensor.dtype is not torch.bool and op in ("min", "max", "and"):
        if tensor.is_floating_point():
            value = math.inf if op == "min" else -math.inf
        else:
            info = torch.iinfo(tensor.dtype)
            value = {"min": info.max, "max": info.min, "and": -1 if info.min else info.max}[op]
    return tensor.new_full((1, 1), value)


def _parted(tensor: Tensor, dim: int, count: int) -> Tensor:
    """Split ``dim`` into ``count`` equal parts, along a new first dimension."""
    dim, shape = dim % tensor.dim(), tensor.shape
    parts = tensor.reshape(*shape[:dim], count, shape[dim] // count, *shape[dim + 1 :])
    return parts.movedim(dim, 0)


def _joined(parts: Tensor, dim: int) -> Tensor:
    """Concatenate the parts along ``dim``. This is the inverse of `_parted`."""
    dim %= parts.dim() - 1
    return parts.movedim(0, dim).flatten(dim, dim + 1)
