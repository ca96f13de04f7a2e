"""The probe that runs on the job's own group, on every rank, when the backend connects.

A rank that left out a call would leave the group stuck. So whatever can fail on one rank alone is
done before a round of consensus, and the calls are made only once all ranks are ready for them.
"""

import functools
import hashlib
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from distcompat.errors import ProbeError, summarize
from distcompat.fallbacks import executor
from distcompat.fallbacks.pending import Pending
from distcompat.faults import catalogue
from distcompat.faults.coverage import COMMON_DTYPES
from distcompat.faults.traits import traits_of
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import TRIED, Status, Verdict, worst
from distcompat.probe import ordinary, runner, selection
from distcompat.probe.cases import Case, Trial
from distcompat.probe.config import ProbeConfig
from distcompat.probe.consensus import Consensus, abandoning, pack
from distcompat.probe.deadline import Deadline, StuckError
from distcompat.probe.result import NO_DATA, ProbeResult

Shape = tuple[int, int]
"""A group's numbers of ranks and of hosts. A group of another shape may run other kernels."""

_SYNC = SimpleNamespace(asyncOp=False)
_MOST_REPLANS = 3


@dataclass(frozen=True)
class Target:
    """What is being probed: one backend of a group, on this rank's device."""

    backend: str
    device: torch.device
    rank: int
    size: int
    config: ProbeConfig
    send: Callable[[Call, Any], Pending]
    """Sends a call to the backend, past our wrappers. Its second argument gives ``asyncOp``."""
    is_blocking: bool
    """Whether the backend is in blocking mode, where async calls may fail (xccl-blocking-wait)."""

    def natively(self, case: Case) -> Pending:
        """Start a trial with no fallback.

        Some trials are sync and some async, since a backend may use a different stream for each.
        """
        is_sync = self.is_blocking or case.trial.length <= 1
        return self.send(case.call, _SYNC if is_sync else None)

    def through(self, plan: Plan, call: Call) -> Pending:
        """Start a call through the plan's fallbacks."""

        def send(own: Call) -> Pending:
            return self.send(own, _SYNC if self.is_blocking else None)

        return executor.repair(plan, call, send, Counter())

    def case(self, trial: Trial) -> Case:
        return Case(trial, self.rank, self.size, self.device)

    def plan(self, result: ProbeResult) -> Plan:
        return result.plan(self.config, self.backend, self.device.type)


@dataclass
class InPlaceProbe:
    """Probes one backend on the job's own group. Every rank of the group must run it."""

    target: Target
    consensus: Consensus
    timeout: float
    """The seconds to wait for the other ranks."""
    deadline: Deadline
    thorough: bool
    fixed: Mapping[Cell, Verdict]
    """Verdicts that must not change, whatever the trials find."""

    def __post_init__(self) -> None:
        self._traits = traits_of(self.target.backend)
        self._grid = self.target.config.grid
        self.lacking: set[str] = set()
        """The dtypes that some rank's device cannot hold."""

    def run(
        self, remembered: dict[Shape, ProbeResult], calls_made: int | None
    ) -> tuple[ProbeResult, Plan]:
        """Probe the backend, or reuse a ``remembered`` result, and return the result and its plan.

        `ProbeError` is raised on every rank or on none. ``calls_made`` is given if the job has
        already used the group. If it differs between ranks the probe fails, since one of them has a
        call in flight that the first trial would be matched with.
        """
        with abandoning(self.consensus, self.timeout):
            shape, known = self._greet(remembered, calls_made)
            result = known or self._measure()
            result = replace(result, measured={**result.measured, **self.fixed})
            result, plan = self._check_fallbacks(result, is_checked=known is not None)
        remembered[shape] = result
        return result, plan

    def _greet(
        self, remembered: dict[Shape, ProbeResult], calls_made: int | None
    ) -> tuple[Shape, ProbeResult | None]:
        """Return the group's shape, and a result for that shape if any rank already has one."""
        size = self.target.size
        known = {
            str(hosts): result.encoded(self._grid)
            for (ranks, hosts), result in list(remembered.items())
            if ranks == size
        }
        digests = {
            hosts: hashlib.sha256(pack(one)).hexdigest()[:16] for hosts, one in known.items()
        }
        dtypes = [name for name in self._grid.dtypes if name not in selection.EXPERIMENTAL]
        wanted = dtypes if self.thorough else sorted(COMMON_DTYPES)
        lacking = self._on_thread(lambda: runner.dtypes_lacking(self.target.device, wanted))
        message = socket.gethostname(), lacking, calls_made, digests
        hosts, lacking, source, all_have_it = self.consensus.agree(message, _greeted, self.timeout)
        self.lacking = set(lacking)
        found = known.get(str(hosts))
        if source is not None and not all_have_it:
            offered = found if self.target.rank == source else None
            found = self.consensus.agree(offered, lambda offers: offers[source], self.timeout)
        return (size, hosts), found and ProbeResult.decoded(found, self._grid)

    def _measure(self) -> ProbeResult:
        """Run the native trials, and return the verdicts that they give or imply."""
        listed = self.target.plan(ProbeResult({})).verdicts
        distrusted = {cell for cell, verdict in listed.items() if verdict.is_gap}
        if self.thorough:
            never = {cell for cell in distrusted if self._is_unsafe(listed[cell])}
            trials = [trial for tier in selection.tiers(self._scope(never)) for trial in tier]
        else:
            trials = [
                trial
                for trial in ordinary.trials(self.target.size, self._traits)
                if trial.cell not in distrusted and trial.cell.dtype not in self.lacking
            ]
        tried = self._try(trials, self.target.natively)
        if failure := selection.shared_failure(tried):
            if failure.status is Status.REFUSED:
                raise ProbeError(f"{self.target.backend} failed every call: {failure.detail}")
            return ProbeResult({}, skipped=NO_DATA)
        conclude = selection.conclude if self.thorough else ordinary.conclude
        found = ordinary.precautions(self._grid, self._traits)
        for cell, verdict in conclude(self._grid, tried).items():
            if verdict.evidence == TRIED or cell not in found:
                found[cell] = verdict
        # A cell that the catalogue distrusts is cleared only by a trial of that very cell.
        measured = {
            cell: verdict
            for cell, verdict in found.items()
            if verdict.status is not Status.UNTESTED
            if verdict.evidence == TRIED or cell not in distrusted
        }
        return ProbeResult(measured, reach=self.target.config.reach)

    def _is_unsafe(self, listed: Verdict) -> bool:
        return self._traits.aborts_on_refusal or catalogue.BY_ID[listed.detail].is_unsafe_to_try

    def _scope(self, never: set[Cell]) -> selection.Scope:
        never = never | {cell for cell in self._grid.cells() if cell.dtype in self.lacking}
        skip_risky = self.target.device.type != "cpu" or self._traits.skip_risky
        return selection.Scope(self._grid, self.target.size, True, skip_risky, (), frozenset(never))

    def _check_fallbacks(self, result: ProbeResult, is_checked: bool) -> tuple[ProbeResult, Plan]:
        """Try the plan's fallbacks, and plan again without those that fail.

        Each pass begins with a round of consensus, which also shows that every rank has its plan.
        """
        calls_left = 0 if is_checked or result.skipped else ordinary.MOST_CHECKS
        passed: set[Cell] = set()
        for replans in range(_MOST_REPLANS + 1):
            plan = self.target.plan(result)
            trials = [] if replans == _MOST_REPLANS else self._checks(plan, calls_left, passed)
            tried = self._try(trials, lambda case: self.target.through(plan, case.call))  # noqa: B023
            failed = {trial.cell for trial, verdict in tried if verdict.is_gap}
            if not failed:
                break
            if not self.thorough:
                calls_left -= sum(ordinary.calls_in(plan, t, self.target.size) for t in trials)
            passed |= {trial.cell for trial in trials} - failed
            # Too few calls are left to find out where else these fail, so withdraw them from every
            # cell that has not passed.
            blamed = {fallback for _, fallback in selection.to_blame(plan, failed)}
            withdrawn = {
                (cell, route[0].fallback)
                for cell, route in plan.routes.items()
                if route[0].fallback in blamed and cell not in passed and cell not in self.fixed
            }
            result = replace(result, withdrawn=result.withdrawn | withdrawn)
        return result, plan

    def _checks(self, plan: Plan, most: int, passed: set[Cell]) -> list[Trial]:
        def may_call(cell: Cell) -> bool:
            is_known = self._traits.catalogue_decides or plan.verdicts[cell].evidence == TRIED
            return cell.dtype not in self.lacking and (is_known or cell in plan.routes)

        if self.thorough and most:
            trials = selection.verification(plan, self._scope(set()))
        else:
            trials = ordinary.checks(plan, self.target.size, may_call, most)
        return [trial for trial in trials if trial.cell not in passed]

    def _try(self, trials: list[Trial], start: runner.Start) -> list[tuple[Trial, Verdict]]:
        """Run trials on all ranks, and return each with the worst verdict that any rank gave it."""
        cases = self._on_thread(lambda: list(map(self.target.case, trials)))
        health = self._on_thread(lambda: self.target.case(runner.HEALTH_CHECK))
        self.consensus.agree(None, len, self.timeout)
        if not trials:
            return []
        verdicts = self._on_thread(functools.partial(self._run, cases, health, start))
        gaps = [(index, v.status, v.detail) for index, v in enumerate(verdicts) if v.is_gap]
        found = [Verdict(Status.NATIVE, "", TRIED)] * len(verdicts)
        for index, status, detail in self.consensus.agree(gaps, _worst_gaps, self.timeout):
            found[index] = Verdict(Status(status), detail, TRIED)
        return list(zip(trials, found, strict=False))

    def _run(self, cases: list[Case], health: Case, start: runner.Start) -> list[Verdict]:
        """Make the trials' calls one at a time, and return this rank's verdicts.

        The start-up trials stop early if the opening ones are all refused. Native trials that open
        with the health check's call also end with it, to notice a group that has stopped working.
        """
        is_probe = start == self.target.natively and not self.thorough
        refusals = []
        for case in cases:
            refusals.append(runner.make_call(case, start, self.deadline))
            if is_probe and len(refusals) == len(ordinary.OPENING) and all(refusals):
                return runner.judge(cases[: len(refusals)], refusals)
        if start != self.target.natively or cases[0].trial.cell != health.trial.cell:
            return runner.judge(cases, refusals)
        refusals.append(runner.make_call(health, start, self.deadline))
        verdicts = runner.judge([*cases, health], refusals)
        runner.check_health(verdicts[0], verdicts.pop())
        return verdicts

    def _on_thread(self, work: Callable[[], Any]) -> Any:
        """Run ``work`` under the deadline. If it raises, make the other ranks raise too."""
        try:
            return self.deadline.run(self.target.device, work)
        except StuckError:
            raise
        except ProbeError as error:
            # The error may be on this rank alone.
            self.consensus.abandon(summarize(error), self.timeout)
            raise


def _greeted(messages: dict[int, Any]) -> Any:
    """Make the decision of the first round from the ranks' messages.

    The decision has the number of hosts, the dtypes that some device lacks, the first rank that has
    a result for this shape, and whether all ranks have that same result.
    """
    names, lacking, counts, digests = zip(
        *(messages[rank] for rank in sorted(messages)), strict=True
    )
    if len(set(counts)) > 1:
        raise ProbeError("some ranks have made more calls on this group than others")
    hosts = len(set(names))
    results = [by_hosts.get(str(hosts)) for by_hosts in digests]
    source = next((rank for rank, digest in enumerate(results) if digest), None)
    return hosts, sorted(set().union(*lacking)), source, len(set(results)) == 1


def _worst_gaps(messages: dict[int, Any]) -> Any:
    """Merge the ranks' failed trials, keeping the worst verdict on each."""
    merged: dict[int, Verdict] = {}
    for _, gaps in sorted(messages.items()):
        for index, status, detail in gaps:
            verdict = Verdict(Status(status), detail)
            merged[index] = worst([merged.get(index, verdict), verdict])
    return [(index, verdict.status, verdict.detail) for index, verdict in merged.items()]
