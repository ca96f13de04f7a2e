"""What a probe found on one device type, and how the ranks share it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from distcompat.faults import catalogue
from distcompat.faults.fault import Condition, Situation
from distcompat.plan.advice import Advice
from distcompat.plan.cells import Cell, Grid
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan, make_plan
from distcompat.plan.verdicts import Status, Verdict
from distcompat.probe.config import ProbeConfig

NO_DATA = "it moves no data in these tensors."
TURNED_OFF = "DISTCOMPAT_PROBE=0 is set, so the catalogue decides."


@dataclass(frozen=True)
class ProbeResult:
    """The verdicts from one probe of one backend on one device type."""

    measured: dict[Cell, Verdict]
    withdrawn: frozenset[tuple[Cell, Fallback]] = frozenset()
    """The fallbacks that failed when they were tried, each with its cell."""
    reach: int = 0
    skipped: str = ""
    """Why the probe was skipped. Empty if it ran, or if it failed."""

    @property
    def was_probed(self) -> bool:
        return bool(self.measured) and not self.skipped

    def serves(self, config: ProbeConfig) -> bool:
        """Return whether this result can be reused for a group with this configuration.

        A backend runs different code for one rank than for several, so neither serves the other.
        """
        fits = self.reach >= config.reach and (self.reach == 0) == (config.reach == 0)
        return self.was_probed and fits and len(config.teams) == 1

    def plan(self, config: ProbeConfig, backend: str, device: str) -> Plan:
        """Make the plan from this result, the catalogue, and any saved report's advice."""
        verdicts = catalogue.judge(
            config.grid.cells(), self.measured, situations(config, backend, device)
        )
        force, skip = frozenset(config.force), frozenset(config.skip)
        limits = None
        if device in config.advice:
            advice = Advice(**config.advice[device])
            advice.overrule(verdicts)
            limits = advice.size_limits()
        return make_plan(backend, device, verdicts, force, skip, self.withdrawn, limits)

    def encoded(self, grid: Grid) -> Any:
        """Return this result in a compact form for JSON, since every rank of the job reads it.

        The form is a list of the distinct verdicts, and an index into that list for each cell.
        """
        distinct: dict[tuple[str, str, str], int] = {}
        indices = []
        for cell in grid.cells():
            verdict = self.measured.get(cell)
            row = verdict and (verdict.status, verdict.detail, verdict.evidence)
            indices.append(distinct.setdefault(row, len(distinct) + 1) if row else 0)
        verdicts = list(distinct)
        return verdicts, indices, encode_withdrawn(self.withdrawn), self.reach, self.skipped

    @classmethod
    def decoded(cls, data: Any, grid: Grid) -> "ProbeResult":
        rows, indices, withdrawn, reach, skipped = data
        verdicts = [Verdict(Status(status), *rest) for status, *rest in rows]
        measured = {c: verdicts[i - 1] for c, i in zip(grid.cells(), indices, strict=True) if i}
        return cls(measured, decode_withdrawn(withdrawn), reach, skipped)


def situations(config: ProbeConfig, backend: str, device: str) -> list[Situation]:
    """Return the situations to match faults against, one for each set of versions in the group."""
    holds = {
        Condition.ONE_RANK: config.reach == 0,
        Condition.SUBGROUP: config.is_subgroup,
        Condition.MULTI_NODE: config.multi_node,
        Condition.NO_DEVICE: device not in config.devices,
    }
    holds |= dict.fromkeys(map(Condition, config.hardware), True)
    if not config.multi_node:
        holds[Condition.GH200_LL128] = False
    conditions = frozenset(condition for condition, is_so in holds.items() if is_so)
    return [Situation(backend, device, versions, conditions) for versions in config.versions]


def for_subgroup(plan: Plan, config: ProbeConfig) -> Plan:
    """Return the default group's plan, adjusted for faults of subgroups and one-rank groups."""
    own = situations(config, plan.backend, plan.device)
    conditions = (Condition.ONE_RANK, Condition.SUBGROUP)
    if not any(fault.when in conditions for fault in catalogue.affecting(own)):
        return plan
    verdicts = catalogue.judge(plan.verdicts, plan.verdicts, own)
    return make_plan(
        plan.backend, plan.device, verdicts, plan.force, plan.skip, plan.withdrawn, plan.limits
    )


def encode_withdrawn(withdrawn: Iterable[tuple[Cell, Fallback]]) -> Any:
    """Encode withdrawn fallbacks for JSON, sorted so that equal results have equal digests."""
    return sorted(([*cell, fallback] for cell, fallback in withdrawn), key=str)


def decode_withdrawn(data: Any) -> frozenset[tuple[Cell, Fallback]]:
    return frozenset((Cell.of(*row[:4]), Fallback(row[4])) for row in data)
