"""Running commands and launchers under a deadline."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import free_port

MPIEXEC = Path(sys.executable).with_name("mpiexec")


def call(*command, **keywords):
    """Its exit code and output. The whole session is ended if it overruns."""
    process = subprocess.Popen(
        [*map(str, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **keywords,
    )
    try:
        output, errors = process.communicate(timeout=120)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return SimpleNamespace(code=process.returncode, output=output, errors=errors)


def torchrun(*arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", *address, "--nproc-per-node", 2, *arguments]


def mpiexec(*command, ranks=2, **env):
    env |= {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "UCX_TLS": "self,sm",
        "FI_PROVIDER": "shm",
    }
    return call(MPIEXEC, "-n", ranks, *command, env=os.environ | env)


needs_mpi = pytest.mark.skipif(
    not (MPIEXEC.exists() and "mpi4py" in " ".join(os.listdir(Path(torch.__file__).parents[1]))),
    reason="needs mpi4py, and MPICH or Open MPI in this environment",
)


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.02)
    return found
