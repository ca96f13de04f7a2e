"""The full list of replica groups that a process group is one of."""

import weakref
from dataclasses import dataclass, field

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.xla import replica_groups
from distcompat.xla.replica_groups import ReplicaGroups


@dataclass
class _World:
    created: ReplicaGroups = field(default_factory=list)
    meshes: dict[int, ReplicaGroups] = field(default_factory=dict)
    """By index in ``created``."""


class Meshes:
    """Every rank sees every ``new_group``, so all arrive at the same list."""

    def __init__(self) -> None:
        self._worlds: weakref.WeakKeyDictionary[Group, _World] = weakref.WeakKeyDictionary()
        self._indices: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()

    def record(self, ranks: list[int]) -> None:
        if ranks:
            world = self._worlds.setdefault(process_groups.default_group(), _World())
            world.created.append(list(ranks))
            world.meshes.clear()

    def bind(self, group: Group) -> None:
        """Call it as the group's creation ends."""
        world = self._worlds.get(process_groups.default_group())
        if world and world.created[-1:] == [process_groups.members(group)]:
            self._indices[group] = len(world.created) - 1

    def of(self, group: Group, completes: bool = True) -> ReplicaGroups:
        """Empty for the default group. torch's own ``new_group`` sets no ``_mesh`` at all."""
        members, size = process_groups.members(group), process_groups.default_group().size()
        own: ReplicaGroups = [list(ranks) for ranks in getattr(group, "_mesh", [])]
        if not own and members == list(range(size)):
            return own
        # To a lone rank torch_xla gives a mesh of lone ranks, whatever groups the others are in.
        is_whole = len(members) > 1 and sum(map(len, own)) == size
        if members in own and is_whole:
            return own
        if not completes:
            # A mesh need not name this group: neuronx-distributed gives all ranks the first one's.
            return own or [members]
        if (index := self._indices.get(group)) is None:
            return replica_groups.completed([members], size)
        world = self._worlds[process_groups.default_group()]
        if index not in world.meshes:
            world.meshes[index] = replica_groups.among(world.created, index, size)
        return world.meshes[index]
