"""Tries a kind of call just before the job first makes it, on a backend with no full catalogue.

This way the probe risks nothing that the job was not about to do. The ranks agree through the
group's own collectives, since by now the store's host may have exited.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from distcompat.errors import summarize
from distcompat.faults.coverage import COMMON_DTYPES
from distcompat.plan.cells import ALL_TO_ALLS, UNCOALESCED, Cell, Collective, Op, TensorTrait
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import CATALOGUE, REPORT, TRIED, Status, Verdict, worst
from distcompat.probe import ordinary, runner
from distcompat.probe.cases import Trial
from distcompat.probe.consensus import Consensus
from distcompat.probe.deadline import Deadline
from distcompat.probe.in_place import Target
from distcompat.probe.result import ProbeResult
from distcompat.probe.selection import ODD

SUM = Cell(Collective.ALL_REDUCE, Op.SUM, "float32")


def is_due(plan: Plan, cell: Cell) -> bool:
    """Return whether something must be tried before the job makes a call of this kind."""
    return any(_next_untried(plan, form) for form in _forms(cell))


def _forms(cell: Cell) -> list[Cell]:
    """Return the cells to try for a call, which must be the same on every rank.

    In an all-to-all, one rank may see equal parts while another does not, and a rank with nothing
    to send may pass any dtype, so all those forms are tried. A rare dtype is moved as bytes, which
    may also be what the other ranks pass.
    """
    if cell.collective in ALL_TO_ALLS:
        forms = [Cell(cell.collective, None, dtype) for dtype in sorted(COMMON_DTYPES)]
        return [*forms, Cell(cell.collective, None, "float32", TensorTrait.UNEVEN)]
    if cell.op is None and cell.dtype is not None and cell.dtype not in COMMON_DTYPES:
        return [cell._replace(dtype="uint8")]
    return [cell]


def _next_untried(plan: Plan, cell: Cell) -> Cell | None:
    """Return the first untried cell that the call, or the end of its route, depends on."""
    ends = [step.target for step in plan.routes.get(cell, ())[-1:]]
    for part in (part for whole in (cell, *ends) for part in _parts(plan, whole)):
        if part in plan.verdicts and plan.verdicts[part].evidence not in (TRIED, CATALOGUE, REPORT):
            return part
    return None


def _parts(plan: Plan, cell: Cell) -> Iterator[Cell]:
    """Yield the cells whose verdicts make up this one's, stopping after a gap."""
    plain = cell._replace(collective=UNCOALESCED.get(cell.collective, cell.collective), trait=None)
    yield plain
    if plain != cell and plain in plan.verdicts and not plan.verdicts[plain].is_gap:
        yield cell if cell.trait is None else Cell(cell.collective, trait=cell.trait)


@dataclass
class LateTrials:
    """Runs the late trials for one backend of a group, and keeps its result and plan up to date."""

    target: Target
    consensus: Consensus
    timeout: float
    deadline: Deadline
    lacking: Collection[str]
    result: ProbeResult
    plan: Plan

    def run(self, cell: Cell) -> None:
        """Try a call, and then its fallbacks in turn, until one works or none is left."""
        for form in _forms(cell):
            has_changed = False
            while True:
                if untried := _next_untried(self.plan, form):
                    self._learn(untried, self._measure(untried))
                    has_changed = True
                elif has_changed and form in self.plan.routes and self._check(form).is_gap:
                    failed = form, self.plan.routes[form][0].fallback
                    if failed in self.result.withdrawn:
                        break  # The route is there only to match the call's other form.
                    self.result = replace(self.result, withdrawn=self.result.withdrawn | {failed})
                    self.plan = self.target.plan(self.result)
                else:
                    break

    def _learn(self, cell: Cell, verdict: Verdict) -> None:
        self.result = replace(self.result, measured={**self.result.measured, cell: verdict})
        if verdict.is_gap or self.plan.verdicts[cell].is_gap:
            self.plan = self.target.plan(self.result)
        else:  # The routes still hold, so do not pay for planning again.
            self.plan = replace(self.plan, verdicts={**self.plan.verdicts, cell: verdict})

    def _measure(self, cell: Cell) -> Verdict:
        if cell.dtype in self.lacking:
            return Verdict(Status.REFUSED, f"the device cannot hold {cell.dtype}", TRIED)
        return self._try(ordinary.late_trials(cell, self.target.size), self.target.natively)

    def _check(self, cell: Cell) -> Verdict:
        return self._try([Trial(cell, ODD)], lambda case: self.target.through(self.plan, case.call))

    def _try(self, trials: list[Trial], start: runner.Start) -> Verdict:
        """Run trials, and return the worst verdict, as the first rank that has it words it."""

        def run() -> Verdict:
            try:
                cases = list(map(self.target.case, trials))
            except Exception as error:
                return Verdict(Status.REFUSED, summarize(error))
            refusals = [runner.make_call(case, start, self.deadline) for case in cases]
            return worst(runner.judge(cases, refusals))

        own = self.deadline.run(self.target.device, run)
        status, detail = self.consensus.agree((own.status, own.detail), _worst, self.timeout)
        return Verdict(Status(status), detail, TRIED)


def _worst(messages: dict[int, Any]) -> Any:
    found = worst(Verdict(Status(status), detail) for status, detail in messages.values())
    return found.status, found.detail
