"""What the wrappers of one XLA call decide with."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from distcompat.errors import UnsupportedError
from distcompat.intercept import silent
from distcompat.plan.cells import Cell, Collective, TensorTrait
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan
from distcompat.xla import replica_groups, runtime
from distcompat.xla.fallbacks import Replica
from distcompat.xla.replica_groups import ReplicaGroups


def grouped(collective: Collective) -> Cell:
    return Cell(collective, trait=TensorTrait.SUBGROUP)


@dataclass(frozen=True)
class Context:
    plan: Plan
    counts: Counter[str]
    originals: Mapping[str, Callable[..., Any]]
    told: set[Hashable]

    def uses(self, fallback: Fallback, is_needed: bool = True) -> bool:
        """Whether to use a fallback now. It is counted if so."""
        chosen = (is_needed or fallback in self.plan.force) and fallback not in self.plan.skip
        if chosen:
            self.counts[fallback] += 1
        return chosen

    def reroutes(self, cell: Cell) -> bool:
        """Whether the probe or the catalogue has taken this call from the compiler."""
        if cell in self.plan.broken:
            raise UnsupportedError(
                f"XLA cannot do {cell} here (replica {runtime.rank()} of {runtime.size()}). The "
                f"probe's verdict: {self.plan.verdicts[cell]}. Its fallback failed the probe too, "
                "or DISTCOMPAT_SKIP rules it out."
            )
        if cell not in self.plan.routes or not self.uses(self.plan.routes[cell][0].fallback):
            return False
        silent.warn(self.told, self.plan, cell, runtime.rank() == 0)
        return True

    def expands(self, collective: Collective, groups: ReplicaGroups) -> bool:
        return len(groups) > 1 and runtime.size() > 1 and self.reroutes(grouped(collective))

    def replica(self, pin_layout: bool, expands: bool = False) -> Replica:
        native = runtime.Unrepaired(self.originals, pin_layout)
        return Replica(runtime.rank(), runtime.size(), native, expands)

    def complete(self, groups: ReplicaGroups) -> ReplicaGroups:
        """XLA wants every replica in a group. Neuron does not, so its graphs stay as they are."""
        full = replica_groups.completed(groups, runtime.size()) if runtime.size() > 1 else groups
        if full is groups or (runtime.kind() == "NEURON" and not self.mistrusts_groups):
            return groups
        return full if self.uses(Fallback.XLA_SUBGROUPS) else groups

    @property
    def mistrusts_groups(self) -> bool:
        return any(cell.trait is TensorTrait.SUBGROUP for cell in self.plan.routes)


GetContext = Callable[[Collective | None, bool], Context]
"""From a call's collective, and whether some replicas may not make it. The first call probes."""
