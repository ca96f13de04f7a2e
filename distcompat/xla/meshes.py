"""Finds the full list of replica groups, or mesh, that a process group belongs to."""

import weakref
from dataclasses import dataclass, field

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.xla import replica_groups
from distcompat.xla.replica_groups import ReplicaGroups


@dataclass
class _World:
    """The rank lists passed to ``new_group`` under one default group, in order."""

    created: ReplicaGroups = field(default_factory=list)
    meshes: dict[int, ReplicaGroups] = field(default_factory=dict)
    """A cache of each group's mesh, by its index in ``created``."""


class Meshes:
    """Infers meshes from the calls of ``new_group``. Every rank sees them all, so all agree."""

    def __init__(self) -> None:
        self._worlds: weakref.WeakKeyDictionary[Group, _World] = weakref.WeakKeyDictionary()
        self._indices: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()

    def record(self, ranks: list[int]) -> None:
        """Note a call of ``new_group``, whether or not this rank is in ``ranks``."""
        if ranks:
            world = self._worlds.setdefault(process_groups.default_group(), _World())
            world.created.append(list(ranks))
            world.meshes.clear()

    def bind(self, group: Group) -> None:
        """Link a new group to the latest `record`. Call this as the group's creation ends."""
        world = self._worlds.get(process_groups.default_group())
        if world and world.created[-1:] == [process_groups.members(group)]:
            self._indices[group] = len(world.created) - 1

    def of(self, group: Group, completes: bool = True) -> ReplicaGroups:
        """Return the replica groups to pass to XLA for ``group``. Empty for the default group.

        With ``completes``, the list covers every replica. torch_xla's own ``_mesh`` is used where
        it is right, but a group from torch's own ``new_group`` has none.
        """
        members, size = process_groups.members(group), process_groups.default_group().size()
        own: ReplicaGroups = [list(ranks) for ranks in getattr(group, "_mesh", [])]
        if not own and members == list(range(size)):
            return own
        # torch_xla gives a group of one rank a mesh of single ranks, whatever groups the others are
        # in.
        is_whole = len(members) > 1 and sum(map(len, own)) == size
        if members in own and is_whole:
            return own
        if not completes:
            # The mesh need not contain this group. neuronx-distributed gives every rank the first
            # one's.
            return own or [members]
        if (index := self._indices.get(group)) is None:
            return replica_groups.completed([members], size)
        world = self._worlds[process_groups.default_group()]
        if index not in world.meshes:
            world.meshes[index] = replica_groups.among(world.created, index, size)
        return world.meshes[index]
