"""Carrying out rank 0's orders, on every rank. This runs only in the doctor's child."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distcompat.c10d import process_groups
from distcompat.doctor.sweep.calls import Buffers, Caller
from distcompat.doctor.sweep.orders import Leader, Reading, Series
from distcompat.doctor.sweep.table import bytes_of, size_text
from distcompat.plan.cells import Cell
from distcompat.probe.consensus import Consensus, Decide
from distcompat.probe.quiet import without_preemption

T = TypeVar("T")

_BY_ORDER = 37
"""How far the calls' numbers move on from one order to the next."""


@dataclass
class Team:
    """The job's ranks, which carry out rank 0's orders together.

    They agree through the store if there is one, and not through the backend under test.
    """

    rank: int
    size: int
    device: torch.device
    consensus: Consensus
    timeout: float
    tell: Callable[[str], None]
    """A function that is told what this rank is about to do."""
    has_store: bool = True

    def agree(self, message: Any, decide: Decide) -> Any:
        return self.consensus.agree(message, decide, self.timeout)

    def follow(self, leader: Leader[T]) -> T | None:
        """Carry out the orders of rank 0's ``leader``.

        Return its result there, and None elsewhere.
        """
        results: list[T] = []

        def decide(messages: dict[int, Any]) -> Any:
            readings = {r: [Reading(*one) for one in found] for r, found in messages.items()}
            try:
                return list((leader.send(readings) if number else next(leader)).items())
            except StopIteration as end:
                results.append(end.value)
                return []

        buffers, number = Buffers(self.device), 0
        order = self.agree([], decide)
        while order:
            number += 1
            with self.groups([members for members, _ in order]) as (index, group):
                readings = []
                if index is not None:
                    members, series = order[index]
                    caller = Caller(group, members or list(range(self.size)), buffers)
                    for cell, part, repeats in series:
                        one = Series(Cell.of(*cell), part, repeats)
                        size = bytes_of(one.cell, part, len(members) or self.size)
                        self.tell(f"{one.cell}, {size_text(size)}")
                        readings.append(caller.run(one, _BY_ORDER * number))
                # Before the group goes: another member may still be inside its last call.
                order = self.agree(readings, decide)
        return results[0] if results else None

    @contextlib.contextmanager
    def groups(self, partition: Sequence[Sequence[int]]) -> Iterator[tuple[int | None, Any]]:
        """Make a group of each part, and give the index and the group of this rank's part.

        A part with no members stands for the default group.
        """
        if not all(partition):
            yield 0, None
            return
        index = next((at for at, members in enumerate(partition) if self.rank in members), None)
        with without_preemption():
            if self.has_store:
                made = [dist.new_group(list(members)) for members in partition]
                group = None if index is None else made[index]
            else:
                # MPI_Comm_create needs every rank, and torch calls it only on the members, so the
                # usual way hangs. MPI lets each rank name another group in one and the same call.
                group = dist.new_group([self.rank] if index is None else list(partition[index]))
        yield index, group
        if group is not None:  # A communicator costs device memory, and distcompat would probe it.
            process_groups.free_backends_last(group)
            dist.destroy_process_group(group)
