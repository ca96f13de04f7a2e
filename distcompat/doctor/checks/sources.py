"""The doctor's report on this machine, or on the ranks of a real job."""

import contextlib
import os
import platform
import site
import socket
from collections.abc import Callable, Mapping

import distcompat
from distcompat.doctor.checks import (
    diagnosis,
    gate,
    privacy,
    probe_findings,
    version_findings,
    wheel_findings,
)
from distcompat.doctor.checks.judging import backends_of, judge_variables, judge_versions
from distcompat.doctor.report.model import DoctorReport, Finding, Severity
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.relay import RelayClient, RelayServer, ports_after
from distcompat.doctor.run.stages import Stage
from distcompat.doctor.run.supervisor import Supervisor
from distcompat.environment import backend_string, packages, rendezvous
from distcompat.environment.components import Component
from distcompat.environment.launcher import Launch, read_launch
from distcompat.environment.settings import is_switched_on
from distcompat.errors import InputError, SettingsError
from distcompat.faults.fault import Condition
from distcompat.faults.traits import traits_of

_EXTENSIONS = {
    Component.IPEX: "intel_extension_for_pytorch",
    Component.CCL_BINDINGS: "oneccl_bindings_for_pytorch",
    Component.TORCH_XLA: "torch_xla",
}
_OF_A_JOB = (
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_NO_PTH_FILE = Finding(
    "distcompat-off",
    Severity.WARNING,
    "DISTCOMPAT and DISTCOMPAT_VERIFY cannot turn distcompat on here: no site-packages folder has "
    "its distcompat.pth.",
    "Install it with pip, without --target. Or add `import distcompat.auto`, or use "
    "`distcompat run`.",
)


def of_this_machine(
    supervisor: Supervisor | None, size: int | None, backend: str | None, is_alone: bool = False
) -> DoctorReport:
    """Check this machine. Without a ``supervisor``, no child is started.

    With ``is_alone``, start a rank for each device, and ignore any job around this process.
    """
    report = _own_facts("this machine")
    launch, env = read_launch(os.environ), dict(os.environ)
    if is_alone:
        launch, env = None, {name: value for name, value in env.items() if name not in _OF_A_JOB}
    if supervisor is None:
        diagnosis.skip_stages(report, "--no-probe")
        if Component.TORCH not in report.versions:
            message = "torch is not installed in this environment."
            report.add(
                Finding("torch-missing", Severity.ERROR, message, "Install torch 2.1 or later.")
            )
    else:
        if is_alone and size is None:
            supervisor.start_a_rank_for_each_device()
        else:
            supervisor.start_local_ranks(size)
        supervisor.start_imports(
            name for part, name in _EXTENSIONS.items() if part in report.versions
        )
        supervisor.watch()
    _conclude(report, supervisor, backend, env, launch, launch.spans_nodes if launch else None)
    return report


def of_the_job(
    supervisor: Supervisor, launch: Launch, conclude: Callable[[DoctorReport], int]
) -> int:
    """Check a job as one of its ranks, and return the exit code.

    ``conclude`` shows a report and gives its exit code. Rank 0 calls it, and another rank does only
    if it cannot reach rank 0.
    """
    report = _own_facts(f"a job started by {launch.launcher}")
    try:
        if trouble := _find_the_others(supervisor, launch):
            report.add(trouble)
            diagnosis.skip_stages(report, "the ranks did not find each other")
            return conclude(report)
        rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    except (SettingsError, ValueError) as error:
        raise InputError(f"Cannot find the job's other ranks. {error}") from None
    if not (0 <= rank < size and 0 < port < 1 << 16):
        raise InputError(
            f"RANK={rank}, WORLD_SIZE={size} and MASTER_PORT={port} do not make a job."
        )
    address, job = os.environ["MASTER_ADDR"], f"distcompat doctor {port}"
    first = rank - (launch.local_rank or 0)
    hello = {
        "kind": "hello",
        "job": job,
        "rank": rank,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "node": list(range(first, first + min(launch.local_size or 0, 256))),
        "versions": report.versions,
        "variables": privacy.that_matter(os.environ),
    }
    if rank:
        with contextlib.closing(RelayClient(address, port, hello)) as client:
            supervisor.start_own_rank(hello)
            if verdict := supervisor.follow(client):
                return int(verdict["code"])
            report.add(
                _no_rank_0(rank, supervisor.ranks[rank], client.has_connected, address, port)
            )
            diagnosis.skip_stages(report, "rank 0 keeps the results")
            return conclude(report)
    task = supervisor.task
    with contextlib.closing(RelayServer(address, port, job, size, task.deadline)) as server:
        supervisor.ranks.update({other: Progress() for other in range(size)})
        supervisor.start_own_rank(hello)
        supervisor.start_imports(
            name for part, name in _EXTENSIONS.items() if part in report.versions
        )
        supervisor.watch(server)
        nodes = supervisor.ranks[0].results.get(Stage.RENDEZVOUS, {}).get("nodes", 0)
        hosts = {progress.host for progress in supervisor.ranks.values() if progress.host}
        is_spread: bool | None = bool(nodes > 1 or len(hosts) > 1 or launch.spans_nodes)
        if not is_spread and not nodes:
            is_spread = None  # The ranks never met, so it is not known.
        report.add(*diagnosis.rivals(server.claims))
        report.add(*diagnosis.differences(supervisor.ranks))
        report.add(*diagnosis.garbled(supervisor.garbled, supervisor.ranks))
        _conclude(report, supervisor, task.backend, os.environ, launch, is_spread)
        code = conclude(report)
        server.tell_all({"kind": "verdict", "code": code})
        return code


def _find_the_others(supervisor: Supervisor, launch: Launch) -> Finding | None:
    """Fill in the rendezvous variables, or return a finding on why that failed.

    MPI is asked in a child process, since it waits for every rank and may abort.
    """
    try:
        rendezvous.fill(os.environ, mpi=False)
    except SettingsError as error:
        # A rank may start MPI only once, and torch's MPI backend needs that once.
        names = backend_string.names(supervisor.task.backend or "")
        if not rendezvous.could_ask_mpi(launch) or not all(traits_of(n).has_store for n in names):
            raise
        asked = supervisor.ask_mpi()
        if not asked.is_finished:
            message = f"Asking MPI for the job's ranks {diagnosis.what_happened(asked)}."
            return Finding("ranks-missing", Severity.ERROR, message, str(error))
        os.environ.update(asked.results["mpi"])
    return None


def _no_rank_0(rank: int, own: Progress, had_it: bool, address: str, port: int) -> Finding:
    ports = ports_after(port)
    return Finding(
        "ranks-missing",
        Severity.ERROR,
        f"Rank {rank} (on {own.host}) {'lost' if had_it else 'never reached'} rank 0 at {address}, "
        f"{f'at the stage `{own.stage}`' if own.stage else 'after its last stage'}.",
        f"Check that rank 0 runs, and that ports {port} and {ports[0]} to {ports[-1]} are open.",
    )


def _own_facts(source: str) -> DoctorReport:
    versions = {"distcompat": distcompat.__version__, "python": platform.python_version()}
    report = DoctorReport(source, versions | packages.installed())
    report.add(*version_findings.oneccl_copies(packages.oneccl_copies()))
    report.add(*wheel_findings.of_this_machine())
    return report


def _starts_with_python() -> bool:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    return any(os.path.exists(os.path.join(folder, "distcompat.pth")) for folder in folders)


def _conditions(supervisor: Supervisor | None, spans_nodes: bool | None) -> dict[Condition, bool]:
    """Return what is known of the faults' conditions. A product counts if any rank has it."""
    known: dict[Condition, bool] = {}
    for progress in supervisor.ranks.values() if supervisor else ():
        found = progress.results.get(Stage.DEVICE, {}).get("hardware", {})
        for condition in (condition for condition in Condition if condition in found):
            known[condition] = known.get(condition, False) or found[condition]
    if spans_nodes is not None:
        known[Condition.MULTI_NODE] = spans_nodes
    if spans_nodes is False:
        known[Condition.GH200_LL128] = False
    return known


def _conclude(
    report: DoctorReport,
    supervisor: Supervisor | None,
    backend: str | None,
    env: Mapping[str, str],
    launch: Launch | None,
    spans_nodes: bool | None,
) -> None:
    backends, cleared = backends_of(report.versions, backend), set()
    in_use: dict[str, str] = {}
    results = supervisor.ranks[0].results if supervisor else {}
    if "backend" in (chosen := results.get(Stage.DEVICE, {})):
        report.versions |= chosen["versions"]
        in_use = backends_of({}, chosen["backend"])
        backends = in_use | {name: kind for name, kind in backends.items() if name != "gloo"}
    elif supervisor is None and not backend:
        backends.setdefault("gloo", "cpu")
    if "capabilities" in (probe := results.get(Stage.PROBE, {})):
        cleared = probe_findings.judge_capabilities(report, probe)
    judge_versions(report, backends, _conditions(supervisor, spans_nodes), cleared, in_use)
    # With no launcher, nothing says that loopback is meant for a job of several nodes.
    judge_variables(report, env, launch.launcher if launch else None, bool(spans_nodes))
    if is_switched_on() and not _starts_with_python():
        report.add(_NO_PTH_FILE)
    if supervisor:
        for module, progress in supervisor.imports.items():
            diagnosis.judge_import(report, module, progress)
        report.add(*gate.missing_devices(supervisor.ranks))
        report.add(*diagnosis.crashes(supervisor.first_crash, supervisor.losses))
        diagnosis.judge_ranks(
            report, supervisor.ranks, supervisor.was_terminated, supervisor.losses.stages
        )
