"""Holds what the XLA wrappers need in order to decide whether to repair a call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from distcompat.errors import UnsupportedError
from distcompat.groups.registry import Registry
from distcompat.intercept import silent
from distcompat.plan.cells import Cell, Collective, TensorTrait, in_subgroups
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan
from distcompat.xla import replica_groups, runtime
from distcompat.xla.fallbacks import Replica
from distcompat.xla.replica_groups import ReplicaGroups


@dataclass(frozen=True)
class Context:
    """The plan and settings for one call. Its methods make the decisions, and count them."""

    plan: Plan
    registry: Registry
    originals: Mapping[str, Callable[..., Any]]
    cell: Cell
    """The call's cell, under which its repairs are counted."""
    observes: bool

    def uses(self, fallback: Fallback, is_needed: bool = True) -> bool:
        """Whether to use a fallback now, given DISTCOMPAT_FORCE and DISTCOMPAT_SKIP.

        Its use is counted. Under ``DISTCOMPAT=observe`` it is counted too, but this returns False.
        """
        chosen = (is_needed or fallback in self.plan.force) and fallback not in self.plan.skip
        if chosen:
            self.registry.count(fallback, self.cell)
        return chosen and not self.observes

    def reroutes(self, cell: Cell) -> bool:
        """Whether the plan sends this cell to a fallback. Raise if it is broken and has none."""
        if cell in self.plan.broken:
            self.registry.count_site((), cell)
            raise UnsupportedError(
                f"XLA cannot do {cell} here (replica {runtime.rank()} of {runtime.size()}). The "
                f"verdict: {self.plan.verdicts[cell]}. Its fallback failed the probe too, "
                "or DISTCOMPAT_SKIP rules it out."
            )
        if cell not in self.plan.routes:
            return False
        self.registry.count(self.plan.routes[cell][0].fallback, cell)
        outcome = silent.OBSERVED if self.observes else silent.REPAIRED
        silent.warn(self.registry.warned, self.plan, cell, runtime.rank() == 0, outcome)
        return not self.observes

    def guards_token(self, tensors: Sequence[Tensor]) -> bool:
        """Whether to keep these tensors' inf and NaN out of the token (xla-token-spreads-nan)."""
        is_needed = any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
        return is_needed and self.uses(Fallback.XLA_TOKEN)

    def expands(self, collective: Collective, groups: ReplicaGroups) -> bool:
        """Whether to run a call in subgroups over all replicas (neuron-groups-ignored)."""
        return len(groups) > 1 and runtime.size() > 1 and self.reroutes(in_subgroups(collective))

    def replica(self, pin_layout: bool, expands: bool = False) -> Replica:
        """Return the object that runs the fallbacks for this replica."""
        native = runtime.Unrepaired(self.originals, pin_layout)
        return Replica(runtime.rank(), runtime.size(), native, expands)

    def complete(self, groups: ReplicaGroups) -> ReplicaGroups:
        """Add groups for the replicas that ``groups`` leaves out, because XLA requires them all.

        Neuron does not, so its graphs stay as they are, unless its subgroups need a fallback.
        """
        full = replica_groups.completed(groups, runtime.size()) if runtime.size() > 1 else groups
        if full is groups or (runtime.kind() == "NEURON" and not self.mistrusts_groups):
            return groups
        return full if self.uses(Fallback.XLA_SUBGROUPS) else groups

    @property
    def mistrusts_groups(self) -> bool:
        """Whether the plan sends any collective in subgroups to a fallback."""
        return any(cell.trait is TensorTrait.SUBGROUP for cell in self.plan.routes)


class Hooks(Protocol):
    """What the wrappers need from `setup.XlaSetup`."""

    def context(self, collective: Collective, is_partial: bool) -> Context:
        """Return the context for a call, after running the probe if this is the first.

        ``is_partial`` says that some replicas may never make this call.
        """

    def observes(self) -> bool:
        """Whether this process has ``DISTCOMPAT=observe``. `Context` knows if any replica has."""

    def record(self, read: Callable[[], Any], call: Callable[[], Any]) -> Any:
        """Run ``call``, and give the watch the `outlines.Traced` that ``read`` returns."""
