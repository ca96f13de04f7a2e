"""Running a function on real ranks, each a new process, under a deadline.

The processes are forked from a server that has imported torch, so starting them is cheap.
"""

import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version

import distcompat

TORCH = Version(torch.__version__).release[:2]
ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "distcompat.groups.setup",
        "distcompat.api.report",
    ]
)


def needs_torch(*release):
    return pytest.mark.skipif(release > TORCH, reason=f"needs torch {release[0]}.{release[1]}")


def run(function, size, *args, deadline=90, env=None, lost=(), until=None):
    """What ``function(rank, *args)`` returns on each rank. Ranks in ``lost`` need not return.

    With ``until``, the ranks are ended as soon as that returns true, and none need return.
    """
    # As under torchrun, the launcher hosts the store.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        **(env or {}),
    }
    pipes = [_context.Pipe() for _ in range(size)]
    processes = [
        _context.Process(target=_main, args=(function, rank, args, variables, pipes[rank][1]))
        for rank in range(size)
    ]
    results = [None] * size
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        waiting = {pipes[rank][0]: rank for rank in range(size) if rank not in lost}
        end = time.monotonic() + deadline
        while not until() if until else waiting:
            left = end - time.monotonic()
            assert left > 0, f"ranks {sorted(waiting.values())} did not finish in {deadline} s"
            ready = wait(list(waiting), 0.05 if until else left)
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    error, results[rank] = pipe.recv()
                except EOFError:
                    processes[rank].join()
                    error = f"it died with exit code {processes[rank].exitcode}"
                if error:
                    pytest.fail(f"rank {rank} failed:\n{error}", pytrace=False)
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()
                process.join()
    return results


def _main(function, rank, args, variables, pipe):
    gc.freeze()  # A pass over the server's objects would copy their pages.
    os.environ.update(variables, RANK=str(rank))
    if seconds := os.environ.get("TEST_STACKS_AFTER"):
        faulthandler.dump_traceback_later(float(seconds))
    try:
        pipe.send((None, function(rank, *args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    with contextlib.suppress(EOFError):
        pipe.recv()  # The others may still need this rank's sockets.
    os._exit(0)


def init(backend="gloo", on=True, **kwargs):
    if on:
        distcompat.install()
    dist.init_process_group(backend, **{"timeout": timedelta(seconds=60), **kwargs})


def share_one_gpu(rank):
    """NCCL refuses two ranks on one device of one host, so then each claims a host of its own."""
    if torch.cuda.is_available() and torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ |= {"NCCL_IB_DISABLE": "1"}


def on_hosts(rank, per_host):
    """Make this rank believe that the job has several hosts."""
    socket.gethostname = lambda: f"node{rank // per_host}"


def captured_log():
    """The list that distcompat's ``(level name, message)`` records go to from now on."""
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append((record.levelname, record.getMessage()))
    logging.getLogger("distcompat").addHandler(handler)
    logging.getLogger("distcompat").setLevel(logging.INFO)
    return records


def premul(factor):
    return torch._C._distributed_c10d._make_nccl_premul_sum(factor)


def premul_works(group=None):
    """A call that no release of gloo can make by itself."""
    tensor = torch.ones(3)
    dist.all_reduce(tensor, premul(0.5), group)
    return tensor.tolist() == [dist.get_world_size(group) / 2] * 3


class Holdings(NamedTuple):
    memory: int
    threads: int
    descriptors: int
    tensors: int


_WATCHS_THREADS = ("distcompat-watch", "distcompat-exchange")


def holdings():
    """What this process holds, once its garbage is gone. Linux only."""
    for thread in threading.enumerate():
        if thread.name.startswith("distcompat") and thread.name not in _WATCHS_THREADS:
            thread.join(10)
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Holdings(
        pages * os.sysconf("SC_PAGE_SIZE"),
        len(os.listdir("/proc/self/task")),
        len(os.listdir("/proc/self/fd")),
        sum(type(thing) is torch.Tensor for thing in gc.get_objects()),
    )


_reserved = []


def free_port():
    """The first of ten, for the doctor. The tenth stays bound, which keeps other test runs off.

    They lie below the ports that the kernel hands out, where any connection might take them.
    """
    for first in range(20000 + os.getpid() % 50 * 200, 32000, 10):
        with contextlib.suppress(OSError), contextlib.ExitStack() as block:
            sockets = [block.enter_context(socket.socket()) for _ in range(10)]
            for offset in reversed(range(10)):
                sockets[offset].bind(("127.0.0.1", first + offset))
            _reserved.append(sockets[-1].dup())
            return first
    raise OSError("no ten free ports")


def run_script(arguments, size, deadline=120, env=None, python=sys.executable, cwd=None):
    """Run ``python *arguments`` on new interpreters, rank 0 hosting the store, until they exit."""
    variables = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(size),
        **(env or {}),
    }
    processes = [
        subprocess.Popen(
            [python, *arguments],
            env={**variables, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        outputs = [process.communicate(timeout=deadline)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [(p.returncode, output) for p, output in zip(processes, outputs, strict=True)]


def launchers_store():
    return dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=False)
