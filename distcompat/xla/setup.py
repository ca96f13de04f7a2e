"""Sets distcompat up on XLA: patches torch_xla as it is imported, and probes at the first call.

The probe cannot run earlier. ``xmp.spawn`` refuses a runtime that has started, and
``xr.initialize_cache`` refuses one that has compiled.
"""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import process_groups, versions
from distcompat.c10d.process_groups import Group
from distcompat.environment.components import Component
from distcompat.environment.settings import Settings
from distcompat.environment.versions import release
from distcompat.errors import MissingRanksError, ProbeError, SettingsError, summarize
from distcompat.faults.fault import Situation
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.integrations import ddp
from distcompat.intercept import observing
from distcompat.intercept.ledger import Ledger
from distcompat.plan.cells import Cell, Collective
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.notices import NoticeKind
from distcompat.plan.verdicts import NATIVE, Status
from distcompat.probe import attendance, from_report
from distcompat.probe.deadline import Deadline
from distcompat.probe.from_report import Reading
from distcompat.probe.messages import announcements, fault_warnings
from distcompat.probe.result import TURNED_OFF, ProbeResult
from distcompat.probe.store_consensus import StoreConsensus
from distcompat.xla import MODEL, functional, model, probe, process_group, runtime
from distcompat.xla.context import Context
from distcompat.xla.fallbacks import Replica
from distcompat.xla.meshes import Meshes
from distcompat.xla.planning import SUM, Knowledge, Votes, fallback_for
from distcompat.xla.replica_groups import ReplicaGroups

logger = logging.getLogger("distcompat")

_DEFAULT_TIMEOUT = 1800.0
_THREAD_TIMEOUT = 30.0
_PARTIAL_TIMEOUT = 60.0
_CPU = torch.device("cpu")
Record = Callable[[Callable[[], Any], Callable[[], Any]], Any]


class XlaSetup:
    """Owns the XLA patches and each replica's plan. It is the wrappers' `context.Hooks`."""

    def __init__(
        self,
        ledger: Ledger,
        registry: Registry,
        settings: Callable[[], Settings],
        warn: Callable[..., None],
        record: Record,
    ) -> None:
        self.record = record
        self.meshes = Meshes()
        self._ledger = ledger
        self._registry = registry
        self._settings = settings
        self._warn = warn
        self._groups = process_group.GroupPatch(self.meshes, self, lambda: bool(self._native))
        self._native: dict[str, Callable[..., Tensor]] = {}
        self._replicas: dict[tuple[str, int], Knowledge] = {}
        """What each replica knows, by device and world size.

        A process may have several replicas.
        """
        self._with_store: weakref.WeakKeyDictionary[Group, str] = weakref.WeakKeyDictionary()
        """For each default group whose store works, a prefix for keys that no earlier one used."""
        self._has_a_group = False
        self._barriers: dict[int, threading.Barrier] = {}

    def patch(self, module: ModuleType) -> None:
        """Patch xm or the backend's module.

        A failure is a warning, so the user's import succeeds.
        """
        try:
            with self._ledger.all_or_nothing():
                if module.__name__ == MODEL:
                    self._patch_model(module)
                else:
                    self._patch_backend(module)
        except Exception as error:
            self._warn(f"{module.__name__} is not repaired ({summarize(error)}).", None)

    def observes(self) -> bool:
        return self._settings().observe

    def token_of(self, world: Group) -> str:
        """Return a string that all ranks of a default group share, and is new at each init."""
        return self._with_store.get(world, "")

    def is_in_use(self) -> bool:
        """Whether the script has done more than import torch_xla, as some libraries do."""
        return bool(self._replicas or self._has_a_group or (self._native and runtime.is_spmd()))

    def state(self) -> GroupState | None:
        """Return this replica's state, or None before its first collective."""
        known = self._replicas and self._replicas.get((runtime.device(), runtime.size()))
        return known.state if known else None

    def set_up(self, world: Group, timeout: float) -> GroupState:
        """Set up a new XLA process group.

        Until the probe has run, the catalogue decides its plan.
        """
        if not self._native:
            return GroupState(
                process_groups.backends(world), notes=("Left alone: it is not torch_xla's.",)
            )
        self._has_a_group = True
        with self._ledger.all_or_nothing():
            functional.register(self._ledger, self._groups, self)
            ddp.patch(self._ledger, self._registry, "its buckets' views may miss XLA's all-reduce")
        if world is process_groups.default_group():
            self._check_in(world, timeout)
        plan = self._own_knowledge()[0].plan()
        note = "xla on xla will be probed at the first collective."
        return GroupState(process_groups.backends(world), {"xla": plan}, (note,))

    def _patch_model(self, xm: ModuleType) -> None:
        names = ("all_gather", "reduce_scatter", "all_to_all", "collective_permute")
        native = {name: getattr(xm, name) for name in names}
        model.patch(self._ledger, xm, self)
        self._native = native

    def _patch_backend(self, backend: ModuleType) -> None:
        def uses() -> bool:
            self._registry.count(Fallback.XLA_NEW_GROUP)
            return Fallback.XLA_NEW_GROUP not in self._settings().skip and not self.observes()

        self._groups.apply(self._ledger, backend)
        process_group.patch_new_group(self._ledger, backend, uses)

    def context(self, collective: Collective, is_partial: bool) -> Context:
        """Return the context for a call. The first call probes, and so does the first permute."""
        key = runtime.device(), runtime.size()
        if key not in self._replicas:
            self._replicas[key] = self._first_call(is_partial)
        known = self._replicas[key]
        if collective is Collective.PERMUTE and not known.has_tried_permute:
            known.has_tried_permute = True
            for message in fault_warnings([self._situation]):
                self._warn(message, runtime.rank() == 0, NoticeKind.KNOWN_FAULT)
            if not known.skipped or runtime.only_compiles():
                self._learn(known, [probe.PERMUTE], is_partial)
        plan, observes = known.state.plans["xla"], known.state.observes
        return Context(plan, self._registry, self._native, Cell(collective), observes)

    def _first_call(self, is_partial: bool) -> Knowledge:
        """Probe the collectives in subgroups, and report any trouble with the settings."""
        known, problem = self._own_knowledge()
        logs = runtime.rank() == 0
        if self._settings().verify:
            self._warn("DISTCOMPAT_VERIFY is not available on XLA: no call is checked.", logs)
        self._learn(known, probe.GROUPED, is_partial)
        if known.votes.has_bad_report and not known.votes.has_report:
            raise SettingsError(f"DISTCOMPAT_FROM: {problem or 'another replica cannot read it.'}")
        if problem:
            self._warn(f"DISTCOMPAT_FROM: {problem}", logs)
        if wrong := known.advice.wrong_collectives(leave_out=probe.CELLS):
            self._warn(
                f"The report that DISTCOMPAT_FROM names has wrong values from {', '.join(wrong)} "
                "over all replicas. On XLA nothing repairs that.",
                logs,
            )
        if known.state.observes and logs:
            observing.list_at_exit(self._ledger, self._registry)
        return known

    def _own_knowledge(self) -> tuple[Knowledge, str]:
        """Return what this replica knows by itself, and what is wrong with its saved report."""
        settings, found = self._settings(), Reading()
        if settings.from_report:
            stack = {str(name): version for name, version in self._situation.versions.items()}
            found = from_report.read(settings.from_report, stack, {"xla": "xla"})
        advice = found.advice.get("xla")
        known = Knowledge.before_the_probe(self._situation, settings, advice, found.is_bad)
        return known, found.problem

    @functools.cached_property
    def _situation(self) -> Situation:
        return Situation("xla", "xla", versions.versions_for(["xla"]))

    def _check_in(self, world: Group, timeout: float) -> None:
        """Meet the other ranks through the store, to name any that runs without distcompat.

        The probe's graph would only hang waiting for such a rank.
        """
        store = process_groups.store(world)
        if runtime.local_replicas() > 1 and not process_groups.is_in_process(store):
            return  # The threads share one connection to the store, which a wait would block.
        consensus = StoreConsensus(store, world.rank(), process_groups.members(world), "xla")
        try:
            with contextlib.closing(consensus):
                consensus.agree(None, len, timeout)
        except MissingRanksError:
            raise
        except (RuntimeError, TypeError):
            return  # torch_xla's DummyStore holds nothing.
        self._with_store[world] = consensus.name

    def _learn(self, known: Knowledge, cells: Sequence[Cell], is_partial: bool) -> None:
        """Probe these cells if that is possible, update the plan, and log what has changed."""
        logs, timeout = runtime.rank() == 0, self._settings().timeout or _DEFAULT_TIMEOUT
        skipped = self._obstacle() or self._absence(cells[0], is_partial, timeout)
        # Under neuron_parallel_compile, build the probe's graph anyway, so that the real run finds
        # it compiled.
        compiles = runtime.only_compiles() and runtime.real_size() > 1 and self._settings().probe
        if not skipped or compiles:
            try:
                self._probe(known, cells, timeout)
            except MissingRanksError:
                raise
            except Exception as error:
                if not skipped:
                    skipped = f"the probe failed ({summarize(error)}), so the catalogue decides."
                    self._warn(f"On XLA, {skipped}", logs)
        if not known.measured:
            known.skipped = skipped
        plan = known.plan()
        withdrawn = frozenset(
            (cell, fallback_for(cell)) for cell in known.failing if plan.verdicts[cell].is_gap
        )
        notices = list(
            announcements(ProbeResult(known.measured, withdrawn, 0, known.skipped), plan)
        )
        for level, message in notices:
            if logs and message not in known.state.notes:
                logger.log(level, "distcompat: %s", message)
        notes, observes = tuple(text for _, text in notices), known.votes.observes
        known.state = GroupState({"xla": "xla"}, {"xla": plan}, notes, observes=observes)

    def _absence(self, topic: Cell, is_partial: bool, timeout: float) -> str:
        """Return why not every replica will run the probe's graph, or "" if all will.

        A graph that some replica does not run would never end.
        """
        world, wants_probe = process_groups.default_group(), self._settings().probe
        if world is not None and world in self._with_store:
            wait = min(timeout, _PARTIAL_TIMEOUT) if is_partial else timeout
            prefix = f"distcompat/{self._with_store[world]}/{topic}"
            store = process_groups.prefixed(prefix, process_groups.store(world))
            all_come = attendance.all_come(store, world.size(), wait if wants_probe else None)
        else:
            # Only Neuron runs a graph in which some replicas have no group.
            all_come = wants_probe and not (is_partial and runtime.kind() == "NEURON")
        if not wants_probe:
            return TURNED_OFF
        if not all_come:
            return "not every replica made that call, so the catalogue decides."
        size = runtime.real_size()
        if runtime.local_replicas() == size and not self._threads_meet(size, timeout):
            self._warn("Not every XLA replica in this process has a thread, so no probe ran.", True)
            return "some replicas have no thread, so the catalogue decides."
        return ""

    def _obstacle(self) -> str:
        """Return why there can be no probe, or "". The answer is the same on every replica."""
        size = runtime.real_size()
        if runtime.size() == 1 < size:
            self._warn(
                f"torch_xla was asked for the world size before its {size} replicas started. It "
                "has kept 1, so xm.all_reduce does nothing. Ask inside the spawned function.",
                runtime.rank() == 0,
            )
        if size == 1 or runtime.size() == 1:
            return "there is only one replica."
        if runtime.only_compiles():
            return "graphs are only compiled, so the catalogue decides."
        version = release(self._situation.versions[Component.TORCH_XLA])
        if runtime.kind() == "CPU" and version and version < (2, 2):
            return "this release cannot run replicas on a CPU, so the catalogue decides."
        return ""

    def _threads_meet(self, size: int, timeout: float) -> bool:
        """Wait for a thread of every replica in this process, and return whether all came."""
        barrier = self._barriers.setdefault(size, threading.Barrier(size))
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(min(timeout, _THREAD_TIMEOUT) if threading.active_count() > 1 else 0)
            return True
        return False

    def _probe(self, known: Knowledge, cells: Sequence[Cell], timeout: float) -> None:
        """Run the trials for these cells, natively and by fallback, and store the verdicts."""
        size, skip_risky = runtime.size(), runtime.kind() == "NEURON"
        native = runtime.Unrepaired(self._native, pin_layout=False)
        natively = functools.partial(_natively, native)
        by_fallback = functools.partial(_by_fallback, Replica(runtime.rank(), size, native, True))
        batch = [
            t
            for implementation in (natively, by_fallback)
            for t in probe.trials(size, implementation, skip_risky)
            if t.cell in cells
        ]
        graphs = probe.GraphRunner(
            runtime.rank(),
            size,
            torch.device(runtime.device()),
            lambda tensor: native.all_reduce("sum", [tensor], [])[0],
            functools.partial(self._execute, timeout=timeout),
        )
        verdicts, flags = graphs.run(batch, known.votes.flags())
        known.votes = Votes.from_flags(flags)
        measured = probe.by_cell(batch, verdicts, natively)
        failing = {c for c, v in probe.by_cell(batch, verdicts, by_fallback).items() if v.is_gap}
        if measured.get(probe.ALL_TO_ALL, NATIVE).status is Status.REFUSED:
            # Then its fallback is built on all_gather's, and not on an all_to_all over the world.
            if probe.ALL_GATHER in failing:
                failing.add(probe.ALL_TO_ALL)
            else:
                failing.discard(probe.ALL_TO_ALL)
        known.measured |= measured | {SUM: NATIVE}
        known.failing |= failing

    def _execute(self, build: Callable[[], Tensor], timeout: float) -> list[float]:
        """Run the probe's graph and return its numbers. Raise if it does not finish in time."""

        def read(result: Tensor) -> list[float] | RuntimeError:
            try:
                return list(result.cpu().tolist())
            except RuntimeError as error:
                return error

        with runtime.launched(build) as result:
            if runtime.only_compiles():
                raise ProbeError("nothing is run")
            try:
                numbers = Deadline(timeout).run(_CPU, functools.partial(read, result))
            except ProbeError:
                raise MissingRanksError(
                    f"distcompat's probe of XLA did not finish in {timeout:g} s on replica "
                    f"{runtime.rank()}. Every replica must `import distcompat.auto`, and take part "
                    "in the first collective. If they are only slow, raise DISTCOMPAT_TIMEOUT."
                ) from None
        if isinstance(numbers, RuntimeError):
            raise numbers
        return numbers


def _natively(
    native: runtime.Unrepaired, cell: Cell, tensor: Tensor, groups: ReplicaGroups
) -> list[Tensor]:
    if cell == probe.ALL_REDUCE:
        single = runtime.bindings()._xla_all_reduce("sum", tensor, 1.0, groups, False)
        return [single, *native.all_reduce("sum", [tensor], groups)]
    if cell == probe.ALL_GATHER:
        return [native.all_gather(tensor, groups)]
    if cell == probe.REDUCE_SCATTER:
        return [native.reduce_scatter("sum", tensor, groups)]
    if cell == probe.ALL_TO_ALL:
        return [native.all_to_all(tensor, groups)]
    return [native.originals["collective_permute"](tensor, groups)]


def _by_fallback(
    replica: Replica, cell: Cell, tensor: Tensor, groups: ReplicaGroups
) -> list[Tensor]:
    if cell == probe.ALL_REDUCE:
        return replica.all_reduce("sum", [tensor], groups)
    if cell == probe.ALL_GATHER:
        return [replica.all_gather(tensor, 0, groups)]
    if cell == probe.REDUCE_SCATTER:
        return [replica.reduce_scatter("sum", tensor, 0, groups)]
    if cell == probe.ALL_TO_ALL:
        return [replica.all_to_all(tensor, (0, 0), groups, by_gathering=False)]
    return [replica.permute(tensor, groups)]
