"""Sets the variables that ``init_process_group`` reads, under any launcher."""

import contextlib
import importlib
import importlib.util
import logging
import re
import socket
import zlib
from collections.abc import Mapping, MutableMapping

from distcompat.environment.launcher import BY_HAND, Launch, read_launch
from distcompat.errors import SettingsError, summarize

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500
_PORTS = range(20000, 29000)  # Below the ephemeral ports.
_JOB_IDS = {
    "Slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "PALS": ("PALS_APID",),
    "Flux": ("FLUX_JOB_ID",),
    "jsrun": ("PMIX_NAMESPACE", "LSB_JOBID"),
    "MVAPICH": ("MPIRUN_ID",),
    "Open MPI": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "PMIx": ("PMIX_NAMESPACE",),
}
_ADVICE = {
    "RANK": "RANK to this process's number, from 0",
    "WORLD_SIZE": "WORLD_SIZE to the number of ranks on all nodes together",
    "MASTER_ADDR": "MASTER_ADDR to the host of rank 0 (under PBS: $(head -n 1 $PBS_NODEFILE))",
}


def fill(
    env: MutableMapping[str, str], required: bool = True, address: bool = True, mpi: bool = True
) -> None:
    """Set RANK, LOCAL_RANK and WORLD_SIZE in ``env`` where they are missing.

    With ``address``, also set MASTER_ADDR and MASTER_PORT. With no launcher, raise `SettingsError`
    if ``required``, and otherwise set nothing. With ``mpi`` this may call MPI collectives, so every
    rank must call it.
    """
    launch = read_launch(env)
    if launch is None:
        if required:
            raise SettingsError(
                "No launcher started this process. Use torchrun, mpiexec or srun; or, for a single "
                "process, set RANK=0 WORLD_SIZE=1."
            )
        return
    if launch.launcher == BY_HAND and not required and None in (launch.rank, launch.world_size):
        return
    outer = read_launch({n: v for n, v in env.items() if n not in ("RANK", "WORLD_SIZE")})
    if launch.launcher == BY_HAND and outer and launch.local_rank is None:
        logging.getLogger("distcompat").warning(
            "distcompat: RANK=%s and WORLD_SIZE=%s are set, but %s says rank %s of %s. If the job "
            "script exports them before it starts the ranks, remove those lines.",
            *(launch.rank, launch.world_size, outer.launcher, outer.rank, outer.world_size),
        )
    found = _from_launcher(launch, env) | {name: v for name, v in env.items() if v.strip()}
    needed = [name for name in _ADVICE if name not in found and (address or name != "MASTER_ADDR")]
    has_mpi = could_ask_mpi(launch)
    trouble = ""
    if mpi and has_mpi and (needed or "LOCAL_RANK" not in found):
        try:
            found = _from_mpi(launch) | found
        except Exception as error:
            trouble = f" mpi4py did not help: {summarize(error)}"
    if missing := [name for name in needed if name not in found]:
        offer = "" if has_mpi or launch.launcher == BY_HAND else ", or install mpi4py"
        raise SettingsError(
            f"{launch.launcher[0].upper()}{launch.launcher[1:]} gives no {' or '.join(missing)}. "
            f"Set {' and '.join(_ADVICE[name] for name in missing)}{offer}.{trouble}"
        )
    found.setdefault("MASTER_PORT", str(_port(launch, env)))
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE"]
    if address:
        names += ["MASTER_ADDR", "MASTER_PORT"]
    env.update({name: found[name] for name in names if name in found})


def initialize_mpi_for_oneccl(env: Mapping[str, str]) -> None:
    """Initialize MPI if CCL_KVS_MODE=mpi, or else oneCCL would abort (oneccl-kvs-needs-mpi)."""
    launch = read_launch(env)
    is_mpi_job = launch is not None and launch.launcher not in ("torchrun", BY_HAND)
    if env.get("CCL_KVS_MODE", "").strip().lower() != "mpi" or not is_mpi_job:
        return
    try:
        importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        # Not an error: the script may initialize MPI in another way, or not use oneCCL.
        logging.getLogger("distcompat").warning(
            "distcompat: CCL_KVS_MODE=mpi makes oneCCL abort unless MPI is initialized, and mpi4py "
            "cannot do that here (%s). Install mpi4py, or unset CCL_KVS_MODE.",
            summarize(error),
        )


def could_ask_mpi(launch: Launch) -> bool:
    return launch.launcher not in ("torchrun", BY_HAND) and bool(importlib.util.find_spec("mpi4py"))


def _from_launcher(launch: Launch, env: Mapping[str, str]) -> dict[str, str]:
    """Return the rendezvous variables that follow from the launcher's own."""
    is_alone = launch.world_size == 1
    host = _LOOPBACK if is_alone or launch.spans_nodes is False else None
    if host is None and launch.launcher == "Slurm":
        host = first_host(env.get("SLURM_STEP_NODELIST", ""))
    found = {
        "RANK": launch.rank,
        "LOCAL_RANK": 0 if is_alone else launch.local_rank,
        "WORLD_SIZE": launch.world_size,
        "MASTER_ADDR": host,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def first_host(hostlist: str) -> str | None:
    """Return the first host of a Slurm host list: ``node007`` for ``node[007-010,012],other``."""
    firsts = re.sub(r"\[([^,\-\]]+)[^\]]*\]", r"\1", hostlist.strip())
    return firsts.partition(",")[0] or None


def _from_mpi(launch: Launch) -> dict[str, str]:
    """Return the rendezvous variables, as agreed through mpi4py. Every rank must call this.

    MPI is left initialized, because a process cannot initialize it twice and the job may need it.
    """
    mpi = importlib.import_module("mpi4py.MPI")
    world = mpi.COMM_WORLD
    rank, size = world.Get_rank(), world.Get_size()
    # An mpi4py built for another MPI than the launcher's makes each process a world of its own.
    least = launch.world_size or max(2, launch.local_size or 0)
    if launch.rank not in (None, rank) or size < least or launch.world_size not in (None, size):
        raise SettingsError(f"it sees rank {rank} of {size}, so it is not this launcher's MPI.")
    node = world.Split_type(mpi.COMM_TYPE_SHARED, key=rank)
    local_rank, is_one_node = node.Get_rank(), node.Get_size() == size
    node.Free()
    with socket.socket() as unused:
        unused.bind((_LOOPBACK, 0))
        own = _LOOPBACK if is_one_node else socket.gethostname(), unused.getsockname()[1]
    host, port = world.bcast(own)
    found = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": size}
    return {
        name: str(v) for name, v in (found | {"MASTER_ADDR": host, "MASTER_PORT": port}).items()
    }


def _port(launch: Launch, env: Mapping[str, str]) -> int:
    """Derive a port from the job's id, so that its ranks agree and other jobs likely differ."""
    job = "/".join(env.get(name, "") for name in _JOB_IDS.get(launch.launcher, ())).strip("/")
    if launch.launcher == "Hydra" and launch.spans_nodes is False:
        job = _hydra_proxy(env)
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)] if job else _DEFAULT_PORT


def _hydra_proxy(env: Mapping[str, str]) -> str:
    """Identify the Hydra process that this node's ranks talk to, as Hydra sets no job id."""
    with (
        contextlib.suppress(KeyError, ValueError, OSError, AttributeError),
        socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as line,
    ):
        return str(line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED))
    return env.get("PMI_PORT", "")
