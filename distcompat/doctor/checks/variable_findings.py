"""Findings from the variables: harmful, contradictory or outdated settings. Pure."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from distcompat.doctor.report.model import Finding, Severity
from distcompat.environment.components import Component
from distcompat.environment.secrets import HIDDEN
from distcompat.environment.settings import is_switched_off, read_settings
from distcompat.environment.versions import Release, Versions, release
from distcompat.errors import SettingsError
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation

ERROR, WARNING, INFO = Severity

_MPI = ("mpiexec", "Hydra", "PALS", "Open MPI", "MVAPICH", "jsrun", "Flux", "PMI", "PMIx")
_FITS = {
    "hydra": ("Hydra", "mpiexec"),
    "pmix": (*_MPI, "Slurm"),
    "torchrun": ("torchrun",),
    "torch": ("torchrun",),
}
"""The launchers whose variables each CCL_PROCESS_LAUNCHER reads."""
_RENAMED = ("NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING", "NCCL_DESYNC_DEBUG")
_MISREAD = {
    ("WORLD_SIZE", "PALS_LOCAL_SIZE"): "counts the ranks of one node only",
    ("WORLD_SIZE", "OMPI_UNIVERSE_SIZE"): "counts slots, not ranks",
    ("NODE_RANK", "OMPI_COMM_WORLD_NODE_RANK"): "is a rank within the node, not the node's index",
    ("LOCAL_RANK", "SLURM_LOCAL_ID"): "does not exist: the name is SLURM_LOCALID",
}
_THE_IMPORT = "`import distcompat.auto`, which uses SUM"
_KEEP_RING = f"Add {_THE_IMPORT}. On Arc Pro B60 keep the variable: it cures a hang."
_LONGEST_TMPDIR = 75  # A socket's path has 107 bytes, and multiprocessing adds 32.


@dataclass(frozen=True)
class Setting:
    """A job's variables, with what else is known of the job."""

    variables: Mapping[str, str]
    launcher: str | None
    versions: Versions
    spans_nodes: bool | None = None
    reported: Mapping[str, str] = field(default_factory=dict)
    """The values as the report has them. Only these go into a message."""

    def __getitem__(self, name: str) -> str:
        """Return a value in lower case, or nothing if it is unset or cannot be worked out."""
        value = self.variables.get(name, "").strip().lower()
        return "" if "$" in value or "`" in value else value

    def is_on(self, name: str) -> bool:
        return self[name] not in ("", "0", "false")

    def shown(self, *names: str) -> str:
        return " with ".join(f"{name}={self.reported.get(name, HIDDEN)}" for name in names)

    def release(self, component: Component) -> Release | None:
        return release(self.versions.get(component, ""))


def judge(setting: Setting) -> Iterator[Finding]:
    checks: list[Callable[[Setting], Iterator[Finding]]]
    checks = [
        _transport,
        _ccl_launcher,
        _ccl_paths,
        _outdated,
        _blocking_wait,
        _nccl,
        _loopback,
        _rendezvous,
        _debug_detail,
        _own,
    ]
    return (finding for check in checks for finding in check(setting))


def _transport(env: Setting) -> Iterator[Finding]:
    transport, is_torchrun = env["CCL_ATL_TRANSPORT"], env.launcher == "torchrun"
    is_unset = "CCL_ATL_TRANSPORT" not in env.variables
    if env["CCL_KVS_MODE"] == "mpi" and (transport == "ofi" or (is_unset and is_torchrun)):
        yield Finding(
            "ccl-kvs-needs-mpi-transport",
            ERROR,
            "CCL_KVS_MODE=mpi needs CCL_ATL_TRANSPORT=mpi, and this job would use OFI.",
            "Set CCL_ATL_TRANSPORT=mpi and start the ranks with mpiexec, or unset CCL_KVS_MODE.",
        )
    if transport == "mpi" and is_torchrun:
        yield Finding(
            "ccl-mpi-transport-without-mpi",
            WARNING,
            "CCL_ATL_TRANSPORT=mpi has failed under torchrun, whose ranks are not MPI's.",
            "Set CCL_ATL_TRANSPORT=ofi, or start each rank with mpiexec.",
        )
    if transport == "ofi" and env["FI_PROVIDER"].startswith("cxi"):
        yield Finding(
            "ccl-ofi-on-cxi",
            WARNING,
            f"{env.shown('CCL_ATL_TRANSPORT', 'FI_PROVIDER')} has segfaulted, by one report.",
            "Set CCL_ATL_TRANSPORT=mpi, as ALCF advises.",
        )


def _ccl_launcher(env: Setting) -> Iterator[Finding]:
    chosen, name = env["CCL_PROCESS_LAUNCHER"], "CCL_PROCESS_LAUNCHER"
    right = {"torchrun": "torchrun", "Hydra": "hydra"}.get(env.launcher or "", "pmix")
    problem = ""
    if chosen and chosen not in (*_FITS, "none"):
        problem = "is not a value that oneCCL knows: hydra, pmix, torchrun or none"
    elif chosen == "none" and not {"CCL_LOCAL_RANK", "CCL_LOCAL_SIZE"} <= env.variables.keys():
        if Component.CCL_BINDINGS not in env.versions:  # The bindings set both.
            problem = "reads CCL_LOCAL_RANK and CCL_LOCAL_SIZE, which are not both set"
    elif chosen in _FITS and env.launcher in (*_MPI, "Slurm", "torchrun"):
        by_hand = (
            right != "torchrun"
            and chosen.startswith("torch")
            and "LOCAL_WORLD_SIZE" in env.variables
        )
        if env.launcher not in _FITS[chosen] and not by_hand:
            problem = f"reads variables that {env.launcher} does not set"
    if problem:
        yield Finding(
            "ccl-launcher-mismatch",
            WARNING,
            f"{env.shown(name)} {problem}, so oneCCL must guess the local rank.",
            f"Set {name}={right}." if env.launcher else f"Set {name} to match your launcher.",
        )


def _ccl_paths(env: Setting) -> Iterator[Finding]:
    usual = {"CCL_ALLREDUCE": "topo", "CCL_WORKER_COUNT": "1", "CCL_ENABLE_SYCL_KERNELS": "1"}
    for name, value in usual.items():
        if env[name] not in ("", value):
            yield Finding(
                "ccl-scheduler-path",
                WARNING,
                f"{env.shown(name)} puts oneCCL on its scheduler path, where AVG raises.",
                _KEEP_RING if env[name] == "ring" else f"Unset {name}, or add {_THE_IMPORT}.",
                repaired=True,
            )
    oneccl = env.release(Component.ONECCL)
    for name in ("CCL_ALLREDUCE", "CCL_ALLREDUCE_SCALEOUT"):
        if "rabenseifner" in env[name] and (oneccl is None or oneccl < (2021, 17)):
            yield Finding(
                "ccl-rabenseifner",
                INFO if oneccl is None else WARNING,
                f"{name} names rabenseifner, which has failed with oneCCL below 2021.17.",
                "On such a stack, use direct, and set CCL_OP_SYNC=1.",
            )


def _outdated(env: Setting) -> Iterator[Finding]:
    torch, unread = env.release(Component.TORCH), {}
    unread["CCL_SKIP_SCHEDULER"] = "no current oneCCL reads it", "Unset it."
    if Component.CCL_BINDINGS not in env.versions:
        only = "only oneccl_bindings_for_pytorch reads it, and XCCL does not"
        unread |= dict.fromkeys(("TORCH_LLM_ALLREDUCE", "CCL_SAME_STREAM"), (only, "Unset it."))
        unread["CCL_BLOCKING_WAIT"] = (
            only,
            "Unset it. From torch 2.12, use TORCH_XCCL_BLOCKING_WAIT.",
        )
    if torch and not (2, 11) <= torch < (2, 14):
        unread["USE_CCL_V2"] = "only torch 2.11 to 2.13 read it", "Unset it."
    if torch is None or torch >= (2, 2):
        unread |= {name: ("torch 2.2 renamed it", f"Use TORCH_{name}.") for name in _RENAMED}
    for name, (why, fix) in unread.items():
        if name in env.variables:
            yield Finding("variable-outdated", WARNING, f"{name} is outdated: {why}.", fix)


def _blocking_wait(env: Setting) -> Iterator[Finding]:
    fault = catalogue.BY_ID["xccl-blocking-wait"]
    may_apply = Component.TORCH not in env.versions or fault.may_affect(
        Situation("xccl", "xpu", env.versions)
    )
    if env.is_on("TORCH_XCCL_BLOCKING_WAIT") and may_apply:
        message = f"On {fault.versions[0]}: {fault.symptom}"
        yield Finding(fault.id, WARNING, message, fault.cure, link=fault.link)


def _nccl(env: Setting) -> Iterator[Finding]:
    pairs = [
        ("TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
        ("NCCL_IB_DISABLE", "NCCL_IB_HCA"),
    ]
    if env["NCCL_NET"] == "ib":
        pairs.append(("NCCL_IB_DISABLE", "NCCL_NET"))
    for first, second in pairs:
        if env.is_on(first) and env.is_on(second):
            message = f"{env.shown(first, second)}: the first rules out the second."
            yield Finding("nccl-contradiction", WARNING, message, "Unset one of them.")
    for name, road in (("P2P", "NVLink and PCIe"), ("SHM", "shared memory"), ("IB", "InfiniBand")):
        if env.is_on(variable := f"NCCL_{name}_DISABLE"):
            message = f"{env.shown(variable)} keeps NCCL off {road}, which is slow where it exists."
            yield Finding(
                "nccl-transport-disabled",
                WARNING,
                message,
                "Unset it, unless it works round a fault.",
            )


def _loopback(env: Setting) -> Iterator[Finding]:
    if env.spans_nodes is False:
        return
    loopback = [
        name
        for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "FI_TCP_IFACE")
        if env[name].lstrip("=") == "lo"
    ]
    if env["MASTER_ADDR"] in ("localhost", "127.0.0.1", "::1"):
        loopback.append("MASTER_ADDR")
    for name in loopback:
        yield Finding(
            "loopback-across-nodes",
            WARNING,
            f"{env.shown(name)} stays inside one node, so a job on several nodes cannot connect.",
            "For such a job, name rank 0's host and the cluster's interface.",
        )


def _rendezvous(env: Setting) -> Iterator[Finding]:
    rank, size, port = (env[name] for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    limits = {
        "RANK": (rank, 0, max(0, _number(size)) or 1 << 31),
        "WORLD_SIZE": (size, 1, 1 << 31),
        "MASTER_PORT": (port, 0, 1 << 16),
    }
    for name, (value, low, high) in limits.items():
        if value and _number(value) not in range(low, high):
            bound = f"from {low}" + (f" to {high - 1}" if high < 1 << 31 else "")
            yield Finding(
                "rendezvous-invalid",
                ERROR,
                f"{env.shown(name)} is not valid.",
                f"Use a whole number {bound}.",
            )
    for (name, source), why in _MISREAD.items():
        if re.fullmatch(rf"\$\{{?{source}(:?-[^}}]*)?\}}?", env.variables.get(name, "")):
            message = f"{name} is taken from {source}, which {why}."
            yield Finding(
                "launcher-variable-misread",
                ERROR,
                message,
                "Drop that line, and start the script with `distcompat run`.",
            )
    if len(env["TMPDIR"]) > _LONGEST_TMPDIR:
        message = "TMPDIR is so long that data loaders fail with `AF_UNIX path too long`."
        yield Finding("tmpdir-too-long", WARNING, message, "Set TMPDIR=/tmp.")


def _number(text: str) -> int:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else -1


def _debug_detail(env: Setting) -> Iterator[Finding]:
    has_the_fault = (env.release(Component.TORCH) or ()) >= (2, 8)
    if env["TORCH_DISTRIBUTED_DEBUG"] == "detail" and has_the_fault:
        message = "TORCH_DISTRIBUTED_DEBUG=DETAIL makes DDP on gloo end in a segmentation fault."
        fix = "Add `import distcompat.auto`, or set it to INFO."
        yield Finding("ddp-debug-detail-crash", WARNING, message, fix, repaired=True)


def _own(env: Setting) -> Iterator[Finding]:
    known = {n: value for n, value in env.variables.items() if "DISTCOMPAT" in n and env[n]}
    if _refusal(known):
        # The error quotes the value, so it is raised again for what the report may show.
        shown = {
            name: value if env.reported.get(name) == value else HIDDEN
            for name, value in known.items()
            if _refusal({name: value})
        }
        message = _refusal(shown or known)
        yield Finding("distcompat-setting", ERROR, message, "Correct or unset it.")
    elif is_switched_off(known):
        message = "DISTCOMPAT=0 is set, so a job here gets none of the repairs."
        yield Finding("distcompat-off", WARNING, message, "Unset DISTCOMPAT.")


def _refusal(variables: Mapping[str, str]) -> str:
    try:
        read_settings(variables)
        is_switched_off(variables)
    except SettingsError as error:
        return str(error)
    return ""
