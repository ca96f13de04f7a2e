"""Runs the doctor's stages on one process's XLA replicas, in the doctor's child process only."""

import contextlib
import functools
import logging
import os
import socket
import statistics
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from distcompat.api import install
from distcompat.c10d import versions
from distcompat.doctor.checks import probe_check
from distcompat.doctor.run.aborts import Kind
from distcompat.doctor.run.stages import NO_SUCH_BACKEND, Skip, Stage
from distcompat.doctor.run.task import Task
from distcompat.doctor.sweep.table import Row
from distcompat.doctor.xla import sweep
from distcompat.doctor.xla.calls import traced
from distcompat.environment.components import Component
from distcompat.environment.versions import release
from distcompat.errors import SettingsError, UnsupportedError
from distcompat.plan.cells import Cell
from distcompat.xla import launch, runtime

_TIMED_ELEMENTS, _TIMED_STEPS, _SLEEP = 1 << 16, 10, 0.005
_CALLS_IN_A_STEP = 16
"""Calls in each timed graph. The time of one would be lost in the time to launch the graph."""
_NO_DEVICE = "torch_xla has a plugin for a TPU or for Neuron, and has found no such device."

Data = dict[str, Any]


class ReplicaChecks:
    """The doctor's stages on XLA. ``say`` sends a message to the supervising process."""

    def __init__(self, task: Task, say: Callable[..., None]) -> None:
        self._task, self._say = task, say
        self._versions = versions.all_versions(["xla"])
        if Component.TORCH_XLA not in self._versions:
            raise SettingsError(f"{NO_SUCH_BACKEND} 'xla', as torch_xla is not installed")
        self._has_asked_for_the_cpu = runtime.kind() == "CPU"
        launch.load()
        self._rank, self._local_rank = (int(os.environ.get(n, 0)) for n in ("RANK", "LOCAL_RANK"))
        if task.is_local:
            self._local_processes = launch.processes_on_this_host()
        else:
            self._local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        is_old = (release(self._versions[Component.TORCH_XLA]) or (3,)) < (2, 2)
        if is_old and runtime.kind() == "CPU" and os.environ.get("CPU_NUM_DEVICES") != "1":
            raise SettingsError("torch_xla 2.1 cannot run several replicas on a CPU")
        self._stock = SimpleNamespace(**vars(runtime.xm()))
        """A copy of xm's functions from before distcompat is turned on."""
        self._wrong: list[sweep.Case] = []

    def facts(self) -> Data:
        """Describe the backend and the platform, before any device is opened."""
        is_misplaced = runtime.kind() == "CPU" and not self._has_asked_for_the_cpu
        return {
            "backend": "xla",
            "device": "xla",
            "platform": runtime.kind(),
            "versions": self._versions,
            "ranks": self._local_processes,
            "no_device": _NO_DEVICE if is_misplaced else "",
            "has_store": True,  # So that it can be started again after a crash.
        }

    def stages(self) -> list[tuple[str, Callable[[], Data]]]:
        """Return the stages that are still to run, each with its function."""
        everything = [
            (Stage.RENDEZVOUS, self._meet),
            (Stage.WITHIN, _skipping("on XLA, the rendezvous has made the first call")),
            (Stage.ACROSS, _skipping("on XLA, the rendezvous has made the first call")),
            (Stage.SWEEP, self._sweep),
            (Stage.ISOLATION, _skipping("on XLA, all replicas must run each graph")),
            (Stage.PROBE, self._probe),
            (Stage.FSDP2, _skipping("FSDP2 is not checked on XLA")),
            (Stage.TIMING, self._time),
        ]
        return [stage for stage in everything if stage[0] not in self._task.done]

    def _meet(self) -> Data:
        """Start the replicas, and count the replicas and hosts with a first collective."""
        self._replicas = replicas = launch.Replicas(self._local_rank, self._local_processes)
        wanted = int(os.environ["WORLD_SIZE"])
        if not self._task.is_local and replicas.processes != wanted:
            raise SettingsError(
                f"XLA on {runtime.kind()} has joined {replicas.processes} of the job's {wanted} "
                "processes. On a CPU, replicas are threads: run the doctor with no launcher"
            )
        host = socket.gethostname()
        hosts, *_ = replicas.on_each(lambda: replicas.exchange([zlib.crc32(host.encode()) >> 1]))
        return {
            "ranks": replicas.size,
            "nodes": len({number for (number,) in hosts}),
            "host": host,
            "devices": 0 if runtime.kind() == "CPU" else replicas.size,
        }

    def _sweep(self) -> Data:
        """Run the sweep on stock torch_xla, until it is done or half the time is gone."""
        task, left = self._task, self._task.deadline - time.monotonic()
        end = time.monotonic() + left / 2  # The probe and the timing must compile too.
        sweeper = self._sweeper(self._stock)
        in_subgroups: list[Row] = []
        cases = list(sweep.cases(task.max_size, self._replicas.size, runtime.kind() == "NEURON"))
        for case in cases:
            self._say(kind="doing", text=str(case.kind))
            if task.attempt:
                self._say(kind="calling", call=case.kind)
            run = functools.partial(sweeper.row, case, lambda: time.monotonic() < end)
            (row, has_time), *_ = self._replicas.on_each(run)
            if task.attempt:
                self._say(kind="calling", call=None)
            if case.is_in_subgroups:
                in_subgroups.append(row)
                if row.wrong_calls:
                    self._wrong.append(case)
            elif self._rank == 0:
                self._say(kind="rows", rows=[asdict(row)])
            if not has_time:
                break
        members = next((case.members for case in cases if case.is_in_subgroups), 0)
        return {
            "is_whole": case is cases[-1],
            "has_all_sizes": case is cases[-1],
            "subgroups": {"ranks": members, "rows": list(map(asdict, in_subgroups))},
        }

    def _sweeper(self, xm: Any) -> sweep.Sweeper:
        left_out = [Kind(*kind) for kind in self._task.left_out]
        return sweep.Sweeper(self._replicas, xm, self._task.repeats, left_out)

    def _probe(self) -> Data:
        """Turn distcompat on, and run again the cases that the sweep found wrong in subgroups."""
        if self._replicas.size == 1:
            raise Skip("there is one replica")
        logging.getLogger("distcompat").disabled = True
        install.turn_on(thorough=True)
        self._replicas.on_each(self._start_the_probe)
        sweeper = self._sweeper(runtime.xm())
        is_right: dict[Cell, bool] = {}
        for case in self._wrong:
            (row, _), *_ = self._replicas.on_each(functools.partial(sweeper.row, case, bool))
            has_failed = row.wrong_calls or row.refused
            is_right[case.cell] = is_right.get(case.cell, True) and not has_failed
        repaired = [cell for cell, is_so in is_right.items() if is_so]
        return probe_check.outcome("xla", []) | {"repaired_in_subgroups": repaired}

    def _start_the_probe(self) -> None:
        """Make the whole probe run, by tracing a first permute. The permute itself never runs."""
        with contextlib.suppress(UnsupportedError):
            traced(runtime.xm(), "permute", torch.zeros(1).to(runtime.device()), [], self._size)
        runtime.end_step()

    @property
    def _size(self) -> int:
        return self._replicas.size

    def _time(self) -> Data:
        timings = self._replicas.on_each(self._time_one)
        return {**timings[0], "replicas": timings}

    def _time_one(self) -> Data:
        """Time stock collectives on this replica, against a step that has none, in milliseconds."""
        steps: dict[str, list[float]] = {"all_reduce": [], "permute": [], "": []}
        pauses, given = [], torch.zeros(_TIMED_ELEMENTS)
        for _ in range(1 + _TIMED_STEPS):  # The first compiles.
            began = time.perf_counter()
            time.sleep(_SLEEP)
            pause = time.perf_counter() - began - _SLEEP
            for name, times in steps.items():
                self._replicas.exchange([])  # So that all begin together.
                step = self._replicas.step(functools.partial(self._in_a_row, name), given)
                times.append(1e3 * step.seconds / _CALLS_IN_A_STEP)
                pause += step.tracing
            pauses.append(1e3 * pause)
        idle = min(steps.pop(""))
        costs = {name: min(times) - idle for name, times in steps.items()}
        means = {name: statistics.fmean(times[1:]) for name, times in steps.items()}
        means["pause"] = statistics.median(pauses[1:])
        return {"rank": runtime.rank(), "costs": costs} | {n: round(t, 3) for n, t in means.items()}

    def _in_a_row(self, collective: str, tensor: Tensor) -> list[Tensor]:
        for _ in range(_CALLS_IN_A_STEP if collective else 0):
            tensor = traced(self._stock, collective, tensor, [], self._size)
        return [tensor + 1]


def _skipping(reason: str) -> Callable[[], NoReturn]:
    def skip() -> NoReturn:
        raise Skip(reason)

    return skip
