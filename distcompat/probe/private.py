"""The probe of gloo: a few ranks try hundreds of calls on a private group.

If a call hangs, the private group can be abandoned without harm to the job. Every rank goes through
the same rounds of consensus, whatever fails on it: a rank puts its error in its message, and the
shared decision says what follows from that error.
"""

import contextlib
import functools
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from distcompat.c10d import devices, process_groups
from distcompat.c10d.process_groups import Group, GroupInfo
from distcompat.errors import MissingRanksError, ProbeError, summarize
from distcompat.fallbacks import executor
from distcompat.fallbacks.pending import Pending
from distcompat.faults import catalogue
from distcompat.faults.traits import traits_of
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import TRIED, UNTESTED, Status, Verdict, doubt, worst
from distcompat.probe import quiet, runner, selection
from distcompat.probe.cases import Case, Trial
from distcompat.probe.config import ProbeConfig
from distcompat.probe.consensus import Consensus, errors_by_rank
from distcompat.probe.deadline import Deadline
from distcompat.probe.interruptible import Interruptible
from distcompat.probe.result import (
    NO_DATA,
    ProbeResult,
    decode_withdrawn,
    encode_withdrawn,
    situations,
)
from distcompat.probe.store_consensus import StoreConsensus

# The seconds that the trials may take. DISTCOMPAT_TIMEOUT is often half an hour, which is too long
# to hold up a job for a probe that is stuck.
_LEAST_BUDGET, _CPU_BUDGET, _ACCELERATOR_BUDGET = 10.0, 30.0, 180.0
_CPU_STALL = 10.0
_SLACK = 2.0
_MOST_REPLANS = 4

_ONLY_ON_THE_HOST = (
    "it copies these tensors to the host, so its gaps there count here too, with the catalogue's."
)


@dataclass
class PrivateProbe:
    """Probes a backend on private groups of a few ranks, the teams, and shares the result.

    Every rank of the job's group runs this. A rank that is in no team only waits for the result.
    """

    create_group: Callable[[list[int], str, float], Group]
    """Creates a private group, given the team's ranks, a name and a timeout."""
    send: Callable[[Group, Call], Pending]
    info: GroupInfo
    consensus: Consensus
    config: ProbeConfig
    timeout: float
    """The seconds to wait for the other ranks."""
    thorough: bool

    def __post_init__(self) -> None:
        self._backends = {kind: self.info.backends[kind] for kind in self.info.private_devices}
        self._chosen = [kind for kind in self.config.devices if kind in self._backends]
        if not self.thorough:
            # Most jobs give gloo no CUDA tensor. Each call with one makes the host wait, and in
            # torch 2.10 gloo's threads then open a context on GPU 0. So only the doctor tries them.
            self._chosen = [kind for kind in self._chosen if kind == "cpu"]
        self._team = next((t for t in self.config.teams if self.info.rank in t), None)
        self._probers = [rank for team in self.config.teams for rank in team]
        self._is_cpu_only = set(self._chosen) <= {"cpu"}
        most = _CPU_BUDGET if self._is_cpu_only else _ACCELERATOR_BUDGET
        self._budget = min(max(self.timeout, _LEAST_BUDGET), most)
        self.consensus_timeout = max(self.timeout, self._budget) + _SLACK
        self._private: Group = None
        self._lacking: list[str] = []
        self.failures: list[str] = []

    def run(self, known: dict[str, ProbeResult]) -> dict[str, tuple[ProbeResult, Plan]]:
        """Probe the device types that are not in ``known``, and return each one's result and plan.

        Errors that did not stop the probe are left in ``failures``.
        """
        results = {
            kind: ProbeResult({}, skipped=_ONLY_ON_THE_HOST) for kind in self._backends
        } | known
        wanted = [kind for kind in self._chosen if kind not in known]
        is_stuck = True
        try:
            with (
                quiet.quietly(),
                quiet.without_preemption() if wanted == ["cpu"] else nullcontext(),
            ):
                if wanted:
                    self._find_lacking([kind for kind in wanted if kind != "cpu"])
                    results |= self._measure(wanted)
                results = {kind: self._with_gaps_of_the_cpu(kind, results) for kind in results}
                found = {kind: (r, self._plan(kind, r)) for kind, r in results.items()}
                for kind in wanted:
                    if results[kind].was_probed and not self.failures:
                        found[kind] = self._verify(*found[kind])
            is_stuck = bool(self.failures)
        finally:
            if self._private is not None:
                process_groups.destroy_private_group(self._private, is_stuck)
            self._private = None
        return found

    def _find_lacking(self, accelerators: list[str]) -> None:
        """Agree on the dtypes that the device of some rank in a team cannot hold.

        This must come after the check-in, which tells us whether each rank has a device of its own.
        """
        if not accelerators:
            return
        dtypes = [name for name in self.config.dtypes if name not in selection.EXPERIMENTAL]
        own: list[str] = []
        if self._team:
            for kind in accelerators:
                if device := devices.chosen_device(kind, self.info.bound_device):
                    own += runner.dtypes_lacking(device, dtypes)
        self._lacking = self.consensus.agree(
            own,
            lambda messages: sorted(set().union(*messages.values())),
            self.consensus_timeout,
            self._probers,
        )

    def _with_gaps_of_the_cpu(self, device: str, results: dict[str, ProbeResult]) -> ProbeResult:
        """Return a device's result, with the untried cells distrusted if they failed on the CPU.

        This applies only if the same backend serves both.
        """
        result, on_a_cpu = results[device], results.get("cpu")
        if on_a_cpu is None or self._backends["cpu"] != self._backends[device]:
            return result
        gaps = {
            cell: doubt("not tried, and a gap on cpu", cell)
            for cell, verdict in on_a_cpu.measured.items()
            if verdict.is_gap
        }
        return replace(result, measured=gaps | result.measured)

    def _scope(self, device: str, team: list[int], thorough: bool) -> selection.Scope:
        grid, is_cpu = self.config.grid, device == "cpu"
        avoided = () if thorough else traits_of(self._backends[device]).not_probed_at_init
        lacks = [] if is_cpu else self._lacking
        never = frozenset(cell for cell in grid.cells() if cell.dtype in lacks)
        return selection.Scope(grid, len(team), thorough, not is_cpu, avoided, never)

    def _plan(self, device: str, result: ProbeResult) -> Plan:
        return result.plan(self.config, self._backends[device], device)

    def _measure(self, wanted: list[str]) -> dict[str, ProbeResult]:
        """Run the trials on these device types, and agree on the verdicts."""

        def tiers(team: list[int]) -> list[tuple[str, list[Trial]]]:
            both = {d: selection.tiers(self._scope(d, team, self.thorough)) for d in wanted}
            return [
                (device, both[device][tier]) for tier in range(selection.TIERS) for device in wanted
            ]

        def decide(messages: dict[int, Any]) -> Any:
            by_team = [self._tried(tiers(team), team, messages) for team in self.config.teams]
            results = {device: self._result(device, by_team).encoded(grid) for device in wanted}
            return results, self._errors(messages)

        grid = self.config.grid
        batches = tiers(self._team) if self._team else []
        message = self._attempt([(device, trials, None) for device, trials in batches])
        results, errors = self.consensus.agree(
            message, decide, self.consensus_timeout, self._probers
        )
        self.failures += errors
        return {device: ProbeResult.decoded(data, grid) for device, data in results.items()}

    @staticmethod
    def _tried(
        tiers: list[tuple[str, list[Trial]]], team: list[int], messages: dict[int, Any]
    ) -> list[tuple[str, Trial, Verdict]]:
        """Return each trial of the tiers that the whole team finished, with its worst verdict."""
        finished = zip(tiers, *(messages[rank]["results"] for rank in team), strict=False)
        read = functools.cache(lambda status, detail: Verdict(Status(status), detail, TRIED))
        return [
            (device, trial, worst([read(*row) for row in rows]))
            for (device, trials), *results in finished
            for trial, *rows in zip(trials, *results, strict=True)
        ]

    def _result(self, device: str, by_team: list[list[tuple[str, Trial, Verdict]]]) -> ProbeResult:
        """Merge the teams' trials on one device type. Raises `ProbeError` if all were refused."""
        measured: dict[Cell, Verdict] = {}
        for team, rows in zip(self.config.teams, by_team, strict=True):
            tried = [(trial, verdict) for kind, trial, verdict in rows if kind == device]
            if failure := selection.shared_failure(tried):
                if failure.status is Status.REFUSED:
                    raise ProbeError(
                        f"{self._backends[device]} failed every call: {failure.detail}"
                    )
                return ProbeResult({}, skipped=NO_DATA)
            for cell, verdict in selection.conclude(self.config.grid, tried).items():
                if len(team) == 1 < self.info.size and not verdict.is_gap:
                    verdict = UNTESTED  # A pass on one rank says nothing of a larger group.
                measured[cell] = worst([measured.get(cell, verdict), verdict])
        measured = {cell: v for cell, v in measured.items() if v.status is not Status.UNTESTED}
        return ProbeResult(measured | self._avoided(device, measured), reach=self.config.reach)

    def _avoided(self, device: str, measured: dict[Cell, Verdict]) -> dict[Cell, Verdict]:
        """Return verdicts that distrust the collectives that we avoided trying.

        Such a collective may be missing altogether, as it is in torch 2.6's debug mode.
        """
        avoided = self._scope(device, [], self.thorough).avoided
        cells = [
            cell
            for cell in self.config.grid.cells()
            if cell.collective in avoided and cell not in measured
        ]
        listed = catalogue.judge(cells, {}, situations(self.config, self._backends[device], device))
        untried = Verdict(Status.DISTRUSTED, "not tried, so its calls are made one by one")
        return {cell: untried for cell in cells if not listed[cell].is_gap}

    def _verify(self, result: ProbeResult, plan: Plan) -> tuple[ProbeResult, Plan]:
        """Try a sample of the routes. If any fails, try all, and withdraw those at fault."""
        thorough = self.thorough
        for _ in range(_MOST_REPLANS + 1):
            failed = self._failing_routes(plan, thorough)
            if not failed:
                break
            if thorough:
                result = replace(result, withdrawn=result.withdrawn | failed)
                plan = self._plan(plan.device, result)
            thorough = True
        else:
            # Still failing: give up on the cells whose routes have changed since they were tried.
            cells = {cell for cell, _ in result.withdrawn}
            result = replace(result, withdrawn=selection.all_fallbacks(cells))
            plan = self._plan(plan.device, result)
        return result, plan

    def _failing_routes(self, plan: Plan, thorough: bool) -> frozenset[Any]:
        """Run trials through the plan's routes, and agree on the cells and fallbacks that fail."""
        sample = functools.cache(functools.partial(selection.verification, plan))

        def trials(team: list[int]) -> list[Trial]:
            return sample(self._scope(plan.device, team, thorough))

        def decide(messages: dict[int, Any]) -> Any:
            failed = {
                trial.cell
                for team in self.config.teams
                for _, trial, verdict in self._tried([(plan.device, trials(team))], team, messages)
                if verdict.is_gap
            }
            return encode_withdrawn(selection.to_blame(plan, failed)), self._errors(messages)

        if not plan.routes:
            return frozenset()
        message = self._attempt([(plan.device, trials(self._team), plan)] if self._team else [])
        blamed, errors = self.consensus.agree(
            message, decide, self.consensus_timeout, self._probers
        )
        self.failures += errors
        return frozenset() if errors else decode_withdrawn(blamed)

    def _attempt(self, batches: list[tuple[str, list[Trial], Plan | None]]) -> Any:
        """Run the batches of trials, and return this rank's message for the next round.

        The message has the verdicts of the batches that finished, and the error that stopped the
        rest. A batch with a plan runs through that plan's fallbacks, and one without runs natively.
        """
        message: dict[str, Any] = {"results": [], "error": ""}
        deadline = Deadline(self._budget, _CPU_STALL if self._is_cpu_only else math.inf)
        try:
            for device_type, trials, plan in batches:
                group = self._private_group()
                device = devices.chosen_device(device_type, self.info.bound_device)
                assert device is not None
                start = functools.partial(self._start, group, plan)
                place = group.rank(), group.size(), device
                work = functools.partial(runner.run_trials, trials, start, *place, deadline)
                verdicts = deadline.run(device, work)
                message["results"].append([(v.status, v.detail) for v in verdicts])
        except MissingRanksError:
            raise
        except Exception as error:
            message["error"] = summarize(error)
        return message

    def _start(self, group: Group, plan: Plan | None, case: Case) -> Pending:
        def send(call: Call) -> Pending:
            sent = self.send(group, call)
            sent.most_in_flight = traits_of(self._backends[call.device.type]).most_in_flight
            return sent

        if plan is None:
            return send(case.call)
        return executor.repair(plan, case.call, send, Counter())

    def _private_group(self) -> Group:
        if self._private is None:
            assert self._team is not None
            name = f"distcompat-{self.consensus.name}-{self._team[0]}"
            create = functools.partial(self.create_group, self._team, name, self._budget)
            self._private = self._while_all_live(create)
        return self._private

    def _while_all_live(self, connect: Callable[[], Group]) -> Group:
        """Call ``connect``, but raise `MissingRanksError` soon after a rank of the team dies.

        gloo alone would wait out its whole timeout for a rank that has died since the check-in.
        """
        consensus, team = self.consensus, self._team or []
        if process_groups.has_a_world_for_each_thread():
            return connect()
        assert isinstance(consensus, StoreConsensus)
        with contextlib.closing(Interruptible()) as calls:
            deadline = time.monotonic() + self._budget + _SLACK
            return calls.call(connect, deadline, lambda: consensus.raise_if_dead(team))

    def _errors(self, messages: dict[int, Any]) -> list[str]:
        errors = {rank: message["error"] for rank, message in messages.items()}
        return errors_by_rank(errors, self.info.members)
