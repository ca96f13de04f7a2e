"""Describes a call that is traced for XLA, so that the watch can record it."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import process_groups
from distcompat.c10d.outline import Outline, Reader
from distcompat.c10d.process_groups import Group
from distcompat.plan.cells import Collective
from distcompat.xla import replica_groups, runtime
from distcompat.xla.repairs import OPS, Arguments

_DIMENSIONS = ("dim", "scatter_dim", "split_dimension", "concat_dimension")
_MOST_PAIRS = 8


class Traced(NamedTuple):
    replicas: Sequence[int]
    """The replicas that must make the call, in ascending order."""
    outline: Outline


def tensors_of(given: Arguments) -> Any:
    """Return the tensor or the list that a call of ``xm`` was given."""
    arguments = vars(given)
    return next(arguments[n] for n in ("inputs", "input", "value", "tensors") if n in arguments)


def of_xm(collective: Collective, given: Arguments) -> Traced | None:
    """Describe a call of ``xm``, or return None if this replica takes no part in it."""
    found = tensors_of(given)
    tensors = [found] if isinstance(found, Tensor) else found
    if collective is Collective.PERMUTE:
        replicas = {
            rank for pair in replica_groups.checked_pairs(given.pairs, None) for rank in pair
        }
    elif groups := replica_groups.checked(given.groups, None, ""):
        replicas = {rank for group in groups if runtime.rank() in group for rank in group}
    else:
        replicas = set(range(runtime.size()))
    if runtime.rank() not in replicas or not isinstance(tensors, list | tuple) or not tensors:
        return None
    first, size = tensors[0], sum(tensor.nbytes for tensor in tensors)
    ordered, root = sorted(replicas), getattr(given, "root_ordinal", None)
    outline = Outline(
        str(collective),
        type(first),
        first.dtype,
        size * len(ordered) if collective is Collective.ALL_GATHER else size,
        first.device,
        OPS.get(getattr(given, "reduce_type", "")),
        ordered.index(root) if root in replicas else None,
        detail=_detail(given, first),
    )
    return Traced(ordered, outline)


def _detail(given: Arguments, tensor: Tensor) -> str:
    """Describe a call's pairs or dimensions. torch.distributed's calls all use dimension 0."""
    arguments = vars(given)
    if "pairs" in arguments:
        pairs = sorted((int(source), int(target)) for source, target in given.pairs)
        shown = ", ".join(f"{source} to {target}" for source, target in pairs[:_MOST_PAIRS])
        if len(pairs) > _MOST_PAIRS:
            shown += f" and more (checksum {zlib.crc32(repr(pairs).encode()):08x})"
        return f"from {shown}"
    dims = [arguments[name] % max(1, tensor.dim()) for name in _DIMENSIONS if name in arguments]
    return f"along dimension {' and '.join(map(str, dims))}" if any(dims) else ""


def of_group(group: Group | None, read: Reader, args: tuple[Any, ...], kwargs: Any) -> Traced:
    """Describe a call of torch.distributed. With no group, it is over all replicas."""
    replicas = range(runtime.size()) if group is None else sorted(process_groups.members(group))
    outline = Outline(*read(args, kwargs)[1:])
    if not isinstance(outline.device, torch.device):  # An object collective has CPU tensors.
        outline = outline._replace(device=torch.device(runtime.device()))
    return Traced(replicas, outline)
