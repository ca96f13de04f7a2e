"""Running a function on real ranks, each a new process, under a deadline.

The processes are forked from a server that has imported torch, so starting them is cheap.
"""

import contextlib
import faulthandler
import functools
import gc
import inspect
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
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version

import distcompat

TORCH = Version(torch.__version__).release[:2]
ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
DEADLINE = 90

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rank_server"])


def needs_torch(*release):
    return pytest.mark.skipif(release > TORCH, reason=f"needs torch {release[0]}.{release[1]}")


def run(function, size, *args, deadline=DEADLINE, env=None, lost=(), until=None):
    """Return what ``function(rank, *args)`` returns on each of ``size`` new ranks.

    Ranks in ``lost`` need not return. With ``until``, the ranks are ended as soon as that returns
    true, and none need return.
    """
    with contextlib.closing(_Ranks(size, env)) as ranks:
        return ranks.call(function, args, deadline, lost, until)


def on_ranks(size, run=run, **keywords):
    """Decorate a test, so that its body runs on each of ``size`` new ranks.

    The test's first parameter is ``rank``. The others are pytest's parameters and fixtures, whose
    values must pickle. ``size`` may be the name of one of them. The keywords are those of `run`.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run(_body_of, arguments.get(size, size), test, arguments, **keywords)

        rank, *others = inspect.signature(body).parameters.values()
        if rank.name != "rank":
            raise TypeError(f"the first parameter of {body.__name__} must be rank")
        test.__signature__ = inspect.Signature(others)
        return test

    return decorate


def on_shared_ranks(size, deadline=DEADLINE):
    """Decorate a test as `on_ranks` does, but reuse ranks on which `init` has been called.

    This saves the rendezvous and the probe. The tests of one file share the ranks, so such a test
    must only check values: it may not count fallbacks, change settings or leave calls in flight.
    """
    return on_ranks(size, run=_run_on_shared, deadline=deadline)


def _body_of(rank, test, arguments):
    test.__wrapped__(rank, **arguments)


_shared = {}


def _run_on_shared(function, size, *args, deadline):
    try:
        if size not in _shared:
            _shared[size] = _Ranks(size)
            _shared[size].call(_init, (), deadline)
        _shared[size].call(function, args, deadline)
    except BaseException:
        end_shared_ranks()  # They may be out of step, which would fail the next test too.
        raise


def _init(rank):
    init()


def end_shared_ranks():
    while _shared:
        _shared.popitem()[1].close()


class _Ranks:
    """The processes of one job. They start at the first call, and live until they are closed."""

    def __init__(self, size, env=None):
        # As under torchrun, the launcher hosts the store.
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._variables = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._store.port),
            "WORLD_SIZE": str(size),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
            **(env or {}),
        }
        self._size, self._pipes, self._processes = size, [], []

    def call(self, function, args, deadline, lost=(), until=None):
        for pipe in self._pipes:
            pipe.send((function, args))
        if not self._pipes:
            self._start(function, args)
        results = [None] * self._size
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in lost}
        end = time.monotonic() + deadline
        while not until() if until else waiting:
            left = end - time.monotonic()
            assert left > 0, f"ranks {sorted(waiting.values())} did not finish in {deadline} s"
            for pipe in wait(list(waiting), 0.05 if until else left):
                rank = waiting.pop(pipe)
                results[rank] = self._result(rank)
        return results

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def _start(self, function, args):
        # The server finds the module that it preloads only through this variable.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SUPPORT)]))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            forkserver.ensure_running()
        for rank in range(self._size):
            ours, theirs = _context.Pipe()
            given = function, rank, args, self._variables, theirs
            process = _context.Process(target=_main, args=given)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _result(self, rank):
        try:
            error, result = self._pipes[rank].recv()
        except EOFError:
            self._processes[rank].join()
            error = f"it died with exit code {self._processes[rank].exitcode}"
        if error:
            pytest.fail(f"rank {rank} of {self._size} failed:\n{error}", pytrace=False)
        return result


def _main(function, rank, args, variables, pipe):
    os.environ.update(variables, RANK=str(rank))
    if seconds := os.environ.get("TEST_STACKS_AFTER"):
        faulthandler.dump_traceback_later(float(seconds))
    while True:
        try:
            pipe.send((None, function(rank, *args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
        try:
            function, args = pipe.recv()  # The others may still need this rank's sockets.
        except EOFError:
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
