"""The child's side: it goes through stages, and says when each begins and ends."""

import contextlib
import ctypes
import faulthandler
import functools
import importlib
import json
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from distcompat.doctor.run.stages import Skip, Stage
from distcompat.doctor.run.task import Task
from distcompat.doctor.xla.settings import is_xla
from distcompat.environment import rendezvous
from distcompat.environment.secrets import clean
from distcompat.errors import summarize

_PR_SET_PDEATHSIG = 1
_TICK = 0.01


def main(tasks: str, events: str, dump: str, parent: str) -> None:
    """Run a child. The arguments are three file descriptors, and the doctor's process id."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(int(dump))
    worker = _Worker(int(tasks), int(events), int(dump))
    worker.belong_to(int(parent))
    worker.run()


@dataclass
class _Worker:
    tasks: int
    events: int
    dump: int
    """The file descriptor for tracebacks. The two above are descriptors too."""
    attempt: int = 0
    _unread: bytes = b""

    def belong_to(self, parent: int) -> None:
        """Have this process die with its parent, and dump its stack on SIGUSR1."""
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            _leave()
        faulthandler.register(signal.SIGUSR1, self.dump)

    def say(self, **event: Any) -> None:
        os.write(self.events, json.dumps({**event, "attempt": self.attempt}).encode() + b"\n")

    def stage(self, name: str, action: Callable[[], dict[str, Any] | None]) -> None:
        self.say(kind="began", stage=name)
        try:
            self.say(kind="ended", stage=name, data=action() or {})
        except Skip as reason:
            self.say(kind="ended", stage=name, data={"skipped": str(reason)})
        except BaseException as error:
            details = clean("".join(traceback.format_exception(error)))[-4000:]
            self.say(kind="failed", stage=name, error=summarize(error), details=details)
            _leave()

    def run(self) -> None:
        task, began = self._newest_task(), time.monotonic()
        self.attempt = task.get("attempt", 0)
        if "mpi" in task:
            self.stage("mpi", _ask_mpi)
        else:
            self.stage(Stage.IMPORT, functools.partial(_import, "torch"))
            if "module" in task:
                self.stage(f"import {task['module']}", functools.partial(_import, task["module"]))
            else:
                seconds = time.monotonic() - began
                self._check(Task(**(self._fork_for_each(task) if self.attempt else task)), seconds)
        self.say(kind="finished")
        _leave()

    def _check(self, task: Task, import_seconds: float) -> None:
        if task.modules:
            sys.path.append(os.getcwd())  # Last, so that nothing there can stand in for torch.
        for module in task.modules:
            self.stage(f"import {module}", functools.partial(_import, module))
        stages: list[Any] = []

        def prepare() -> dict[str, Any]:
            from distcompat.doctor.checks.rank_checks import RankChecks
            from distcompat.doctor.xla.checks import ReplicaChecks

            checks: RankChecks | ReplicaChecks
            if is_xla(task.backend):
                checks = ReplicaChecks(task, self.say)
            else:
                checks = RankChecks(task, import_seconds, self.say)
            stages.extend(checks.stages())
            return checks.facts()

        self.stage(Stage.DEVICE, prepare)
        for name, action in stages:
            self.stage(name, action)
        _finalize_mpi()

    def _newest_task(self) -> dict[str, Any]:
        """Return the doctor's latest task, or an empty one if it has written none since."""
        while data := os.read(self.tasks, 1 << 20):
            self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return dict(json.loads(lines[-1])) if lines else {}

    def _fork_for_each(self, task: dict[str, Any]) -> dict[str, Any]:
        """Fork for each attempt, and return its task in the fork.

        So torch is imported only once, however often a call aborts.
        """
        parent, fork = os.getpid(), 0
        faulthandler.unregister(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda number, _: os.kill(fork, number) if fork else None)
        while True:
            if task := self._newest_task() or task:
                if stale := fork:
                    fork = 0
                    os.kill(stale, signal.SIGKILL)
                    os.waitpid(stale, 0)
                self.attempt = task["attempt"]
                if not (fork := os.fork()):
                    self.belong_to(parent)
                    return task
                task = {}
            time.sleep(_TICK)
            if fork and (ended := os.waitpid(fork, os.WNOHANG))[0]:
                fork = 0
                self.say(kind="fork ended", code=os.waitstatus_to_exitcode(ended[1]))


def _import(name: str) -> None:
    importlib.import_module(name)


def _ask_mpi() -> dict[str, Any]:
    env = dict(os.environ)
    try:
        rendezvous.fill(env)
    finally:
        _finalize_mpi()
    return dict(env.items() - os.environ.items())


def _finalize_mpi() -> None:
    """Finalize MPI, or else the launcher takes this child's end for the job's failure."""
    dist = sys.modules.get("torch.distributed")
    if mpi := sys.modules.get("mpi4py.MPI"):
        mpi.Finalize()
    elif dist and dist.is_initialized() and dist.get_backend() == "mpi":
        # torch leaves that to a handler at exit, which `_leave` skips. It loads MPI globally.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).MPI_Finalize()


def _leave() -> NoReturn:
    """Exit without running destructors, which can hang on a group that has failed."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
