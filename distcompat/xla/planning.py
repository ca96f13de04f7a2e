"""Makes one plan for all replicas, from the probe's results and every replica's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from distcompat.c10d import spelling
from distcompat.environment.settings import Settings
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation
from distcompat.groups.state import GroupState
from distcompat.plan.advice import Advice
from distcompat.plan.calls import TORCH_DTYPES
from distcompat.plan.cells import REDUCTIONS, Cell, Collective, Grid, Op
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan, Step, make_plan
from distcompat.plan.verdicts import CATALOGUE, Status, Verdict
from distcompat.xla import probe, runtime
from distcompat.xla.collectives import OP_FALLBACKS

SUM = Cell(Collective.ALL_REDUCE, Op.SUM, "float32")
_REDUCTIONS = Grid(tuple(c for c in spelling.METHODS if c in REDUCTIONS), tuple(TORCH_DTYPES))
_DOUBTED = Verdict(Status.DISTRUSTED, "another replica knows of a fault", CATALOGUE)


@dataclass(frozen=True)
class Votes:
    """One replica's settings and doubts. The probe ORs all replicas' flags, so that they agree."""

    doubted: frozenset[Cell]
    forced: frozenset[Fallback]
    allowed: frozenset[Fallback]
    observes: bool
    has_report: bool
    has_bad_report: bool

    def flags(self) -> list[bool]:
        return [
            *(cell in self.doubted for cell in probe.CELLS),
            *(name in self.forced for name in Fallback),
            *(name in self.allowed for name in Fallback),
            self.observes,
            self.has_report,
            self.has_bad_report,
        ]

    @classmethod
    def from_flags(cls, flags: Sequence[bool]) -> "Votes":
        remaining = iter(flags)
        return cls(
            frozenset(cell for cell in probe.CELLS if next(remaining)),
            frozenset(name for name in Fallback if next(remaining)),
            frozenset(name for name in Fallback if next(remaining)),
            *remaining,
        )


@dataclass
class Knowledge:
    """What one replica knows of the backend, from the catalogue, the settings and the probe.

    The permute is probed separately, and only in a job that makes one.
    """

    situation: Situation
    votes: Votes
    advice: Advice
    """The advice from the report that ``DISTCOMPAT_FROM`` names."""
    measured: dict[Cell, Verdict] = field(default_factory=dict)
    failing: set[Cell] = field(default_factory=set)
    """The cells whose fallback has failed the probe."""
    skipped: str = ""
    has_tried_permute: bool = False
    state: GroupState = field(default_factory=lambda: GroupState({"xla": "xla"}))

    @classmethod
    def before_the_probe(
        cls, situation: Situation, settings: Settings, advice: Advice | None, is_report_bad: bool
    ) -> "Knowledge":
        """Start from the catalogue, this replica's settings and the saved report's advice."""
        listed = catalogue.judge(probe.CELLS, {}, [situation])
        (advice or Advice()).overrule(listed)
        needless = set() if runtime.has_numeric_token() else {Fallback.XLA_TOKEN}
        votes = Votes(
            frozenset(cell for cell in probe.CELLS if listed[cell].is_gap),
            frozenset(map(Fallback, settings.force)),
            frozenset(Fallback) - settings.skip - needless,
            settings.observe,
            advice is not None,
            is_report_bad,
        )
        return cls(situation, votes, advice or Advice())

    def plan(self) -> Plan:
        """Route each faulty or forced cell to its fallback, if that is allowed and works."""
        force, skip = self.votes.forced, frozenset(Fallback) - self.votes.allowed
        cells = [*probe.CELLS, *_REDUCTIONS.cells()]
        verdicts = catalogue.judge(cells, self.measured, [self.situation])
        doubted = {cell: verdicts[cell] for cell in self.votes.doubted}
        self.advice.overrule(doubted)
        verdicts |= {cell: one if one.is_gap else _DOUBTED for cell, one in doubted.items()}
        routes = {
            cell: (Step(fallback, SUM),)
            for cell, verdict in verdicts.items()
            if (fallback := fallback_for(cell)) not in skip and cell not in self.failing
            if verdict.is_gap or (fallback in force and cell in probe.CELLS)
        }
        broken = frozenset(c for c, v in verdicts.items() if v.is_broken and c not in routes)
        empty = make_plan("xla", "xla", {}, force, skip)
        return replace(empty, verdicts=verdicts, routes=routes, broken=broken)


def fallback_for(cell: Cell) -> Fallback:
    if cell.op in OP_FALLBACKS:
        return OP_FALLBACKS[cell.op]
    return Fallback.XLA_PERMUTE if cell == probe.PERMUTE else Fallback.XLA_EXPAND_GROUPS
