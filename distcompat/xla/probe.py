"""Probes whether XLA honours groups and permutes, both natively and through the fallbacks.

Every replica builds the same graph, which compares the results on the device and sums the failures
over all replicas. So one compile gives all of them the same verdicts.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from distcompat.errors import ProbeError, summarize
from distcompat.plan.cells import Cell, Collective, TensorTrait
from distcompat.plan.verdicts import NATIVE, TRIED, Status, Verdict, worst
from distcompat.probe.parts import Part, parts_of
from distcompat.xla import replica_groups
from distcompat.xla.replica_groups import ReplicaGroups

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = (
    Cell(collective, trait=TensorTrait.SUBGROUP)
    for collective in (
        Collective.ALL_REDUCE,
        Collective.ALL_GATHER,
        Collective.REDUCE_SCATTER,
        Collective.ALL_TO_ALL,
    )
)
PERMUTE = Cell(Collective.PERMUTE)
GROUPED = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)
CELLS = (*GROUPED, PERMUTE)


class Implementation(Protocol):
    """The native calls, or the fallbacks. Reductions are sums, and tensors have one dimension."""

    def __call__(self, cell: Cell, tensor: Tensor, groups: ReplicaGroups) -> list[Tensor]:
        """Return the result of each form of the call. For a permute, ``groups`` holds its pairs."""


@dataclass(frozen=True)
class ReplicaTrial:
    """One call to try: a collective, its groups, and the implementation to run it with."""

    cell: Cell
    groups: ReplicaGroups
    implementation: Implementation

    def arguments(self, rank: int) -> tuple[list[int], list[int]]:
        """Return this replica's input and its expected result.

        The numbers are small, so that they stay exact even under XLA_USE_BF16.
        """
        if self.cell == PERMUTE:
            source = next(source for source, target in self.groups if target == rank)
            return _values([rank], Part(0)), _values([source], Part(0))
        members = next(group for group in self.groups if rank in group)

        def numbers(parts: list[Part]) -> list[int]:
            return [number for part in parts for number in _values(members, part)]

        given, right = parts_of(self.cell.collective, members.index(rank), len(members), root=0)
        return numbers(given), numbers(right)


def _values(members: list[int], part: Part) -> list[int]:
    """Return a part's two numbers. If it has no source, they are the sum over the group."""
    ranks = members if part.source is None else [members[part.source]]
    return [sum((3 * rank + 5 * part.target + at) % 17 + 1 for rank in ranks) for at in (1, 8)]


def trials(size: int, implementation: Implementation, skip_risky: bool) -> Iterator[ReplicaTrial]:
    """Yield the trials for a job of ``size`` replicas.

    ``skip_risky`` is for Neuron, which accepts only some groups, and whose compiler may abort on an
    all-to-all (neuron-all-to-all-compile-error).
    """
    layouts = replica_groups.to_try(size, skip_risky)
    cells = [cell for cell in GROUPED if not (skip_risky and cell == ALL_TO_ALL)]
    for cell in cells:
        for groups in layouts:
            yield ReplicaTrial(cell, groups, implementation)
    if len(layouts[0]) < size:
        yield ReplicaTrial(ALL_REDUCE, [[rank] for rank in range(size)], implementation)
    yield ReplicaTrial(PERMUTE, [[rank, (rank + 1) % size] for rank in range(size)], implementation)


@dataclass(frozen=True)
class GraphRunner:
    """Runs trials on one replica, all in one graph if possible."""

    rank: int
    size: int
    device: torch.device
    sum_over_the_world: Callable[[Tensor], Tensor]
    execute: Callable[[Callable[[], Tensor]], list[float]]
    """Builds a graph apart from the user's, runs it, and returns its result."""

    def run(
        self, batch: Sequence[ReplicaTrial], votes: Sequence[bool]
    ) -> tuple[list[Verdict], list[bool]]:
        """Return each trial's verdict, and for each of ``votes`` whether any replica has set it."""
        try:
            return self._in_one_graph(batch, votes)
        except RuntimeError:
            # The compiler has refused something, on every replica. Run each trial alone to find
            # what.
            _, agreed = self._in_one_graph([], votes)
            return [self._alone(trial) for trial in batch], agreed

    def _alone(self, trial: ReplicaTrial) -> Verdict:
        try:
            return self._in_one_graph([trial], [])[0][0]
        except RuntimeError as error:
            return Verdict(Status.REFUSED, summarize(error), TRIED)

    def _in_one_graph(
        self, batch: Sequence[ReplicaTrial], votes: Sequence[bool]
    ) -> tuple[list[Verdict], list[bool]]:
        """Do as `run` does, in one graph. Three known numbers also check the sum itself."""
        refusals: dict[int, Verdict] = {}

        def build() -> Tensor:
            flags, firsts = [self._data([1, 0, self.rank == self.size - 1, *votes])], []
            for index, trial in enumerate(batch):
                try:
                    is_wrong, first = self._compared(trial)
                except Exception as error:
                    refusals[index] = Verdict(Status.REFUSED, summarize(error), TRIED)
                    is_wrong, first = self._data([0]), self._data([0])
                flags.append(is_wrong)
                firsts.append(first)
            return torch.cat([self.sum_over_the_world(torch.cat(flags)).clamp(max=2), *firsts])

        numbers = self.execute(build)
        if numbers[:3] != [2, 0, 1]:
            raise ProbeError(f"a sum over all replicas gave {numbers[:3]} where [2, 0, 1] is right")
        agreed, rest = numbers[3 : 3 + len(votes)], numbers[3 + len(votes) :]
        verdicts = [
            refusals.get(index) or self._verdict(trial, rest[index], rest[len(batch) + index])
            for index, trial in enumerate(batch)
        ]
        return verdicts, [count > 0 for count in agreed]

    def _compared(self, trial: ReplicaTrial) -> tuple[Tensor, Tensor]:
        """Trace a trial. Return a flag that is 1 if it is wrong, and its result's first element."""
        given, right = map(self._data, trial.arguments(self.rank))
        results = trial.implementation(trial.cell, given, trial.groups)
        if shapes := [list(result.shape) for result in results if result.shape != right.shape]:
            raise ValueError(f"the result has shape {shapes[0]}, not {list(right.shape)}")
        is_wrong = functools.reduce(torch.logical_or, [(r != right).any() for r in results])
        return is_wrong.to(torch.float32).reshape(1), results[0][:1]

    def _verdict(self, trial: ReplicaTrial, failures: float, first: float) -> Verdict:
        if not failures:
            return NATIVE
        right = trial.arguments(self.rank)[1][0]
        seen = f"begins {first:g}, expected {right}" if first != right else "is wrong somewhere"
        return Verdict(
            Status.WRONG, f"with {str(trial.groups[:2])[:-1]}, ...] the result {seen}", TRIED
        )

    def _data(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu").to(self.device)


def by_cell(
    batch: Sequence[ReplicaTrial], verdicts: Sequence[Verdict], implementation: Implementation
) -> dict[Cell, Verdict]:
    """Return the worst verdict for each cell, among the trials of one implementation."""
    pairs = [
        (t.cell, verdict)
        for t, verdict in zip(batch, verdicts, strict=True)
        if t.implementation is implementation
    ]
    return {cell: worst(verdict for other, verdict in pairs if other == cell) for cell, _ in pairs}
