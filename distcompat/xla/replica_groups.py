"""Checks XLA's replica groups, and completes a partial list of them. It needs no torch."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from distcompat.errors import GroupsError, name_ranks

ReplicaGroups = list[list[int]]


def checked(groups: Any, size: int | None, what: str) -> ReplicaGroups:
    """Return ``groups`` as lists of ints, or raise `GroupsError` if they are not valid.

    ``size`` is the number of replicas, or None to accept any replica number.
    """
    lists = _as_lists(groups, f"{what}: groups must be a list of lists of replicas")
    if not all(lists):
        raise GroupsError(f"{what}: one of the groups is empty: {_brief(lists)}.")
    _check([rank for group in lists for rank in group], size, f"{what}: the groups", lists)
    return lists


def checked_pairs(pairs: Any, size: int | None) -> ReplicaGroups:
    """Return a permute's pairs as lists of ints, or raise `GroupsError`."""
    shape = "collective_permute: pairs must be a list of [source, target]"
    lists = _as_lists(pairs, shape)
    if any(len(pair) != 2 for pair in lists):
        raise GroupsError(f"{shape}, not {_brief(lists)}.")
    for side, role in enumerate(("sources", "targets")):
        _check([pair[side] for pair in lists], size, f"collective_permute: the {role}", lists)
    return lists


def common_size(groups: ReplicaGroups, size: int, what: str) -> int:
    """Return the size that all the groups have, or raise `GroupsError` if they differ."""
    sizes = {len(group) for group in groups} or {size}
    if len(sizes) > 1:
        raise GroupsError(f"{what} needs groups of one size, not {_brief(groups)}.")
    return sizes.pop()


def completed(groups: ReplicaGroups, size: int) -> ReplicaGroups:
    """Add groups so that every replica is in one.

    The order does not depend on which groups were given. So replicas that each know only their own
    group still compile the same graph.
    """
    rest = sorted(set(range(size)).difference(*groups))
    if not groups or not rest:
        return groups
    if (mesh := _mesh_of(groups[0], size)) and all(group in mesh for group in groups):
        return mesh
    width = len(groups[0]) if len(rest) % len(groups[0]) == 0 else len(rest)
    return sorted(groups + [rest[start : start + width] for start in range(0, len(rest), width)])


def among(created: Sequence[list[int]], own: int, size: int) -> ReplicaGroups:
    """Return the run of consecutive groups around ``created[own]`` that partitions the world.

    If there is no such run, complete that one group instead.
    """
    runs = []
    for first in range(max(0, own - size), own + 1):
        end, taken = first, set[int]()
        while end < len(created) and taken.isdisjoint(created[end]):
            taken.update(created[end])
            end += 1
        if len(taken) == size and own < end:
            runs.append((first, end))
    if not runs:
        return completed([created[own]], size)
    # Runs overlap where groups of one size follow those of another. Prefer a run of equal groups.
    first, end = min(runs, key=lambda run: len({len(group) for group in created[slice(*run)]}))
    return sorted(created[first:end])


def to_try(size: int, only_neighbours: bool) -> list[ReplicaGroups]:
    """Return the layouts to test: groups of neighbours, and groups of strided replicas."""
    width = next((width for width in (2, 3, 5, 7) if size % width == 0 and width < size), 1)
    near = [list(range(start, start + width)) for start in range(0, size, width)]
    far = [list(range(start, size, size // width)) for start in range(size // width)]
    return [near] if only_neighbours or width == 1 else [near, far]


def group_of(groups: ReplicaGroups, rank: int, size: int) -> list[int]:
    """Return the group that contains ``rank``, or all replicas if none does."""
    return next((group for group in groups if rank in group), list(range(size)))


def _mesh_of(group: list[int], size: int) -> ReplicaGroups | None:
    """Return all groups along one dimension of a mesh, if ``group`` could be one of them."""
    stride = group[1] - group[0] if len(group) > 1 else 1
    if stride < 1 or size % (stride * len(group)):
        return None
    starts = (start for start in range(size) if start // stride % len(group) == 0)
    return [list(range(start, start + stride * len(group), stride)) for start in starts]


def _as_lists(given: Any, expected: str) -> ReplicaGroups:
    try:
        return [] if given is None else [[operator.index(r) for r in group] for group in given]
    except TypeError:
        raise GroupsError(f"{expected}, not {_brief(given)}.") from None


def _check(ranks: list[int], size: int | None, what: str, given: ReplicaGroups) -> None:
    if absent := {rank for rank in ranks if rank < 0 or (size is not None and rank >= size)}:
        exist = "" if size is None else f", but the replicas are 0 to {size - 1}"
        raise GroupsError(f"{what} name {name_ranks(absent)}{exist}: {_brief(given)}.")
    if len(set(ranks)) < len(ranks):
        twice = (rank for rank, count in Counter(ranks).items() if count > 1)
        raise GroupsError(f"{what} overlap in {name_ranks(twice)}: {_brief(given)}.")


def _brief(given: Iterable[Any]) -> str:
    text = repr(given)
    return text if len(text) <= 200 else f"{text[:200]}..."
