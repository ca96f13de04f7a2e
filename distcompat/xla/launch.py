"""Starts a process's replicas as ``xmp.spawn`` does, and runs their steps, for the doctor."""

import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from distcompat.errors import ProbeError
from distcompat.xla import cpu_threads, runtime

T = TypeVar("T")

_FOR_THE_FIRST_REPLICA = 2.0
"""Seconds that a failed replica waits, so that the first can report the same error instead."""


def _internal(name: str) -> Any:
    return importlib.import_module(f"torch_xla._internal.{name}")


def load() -> None:
    """Import torch_xla, and have it choose a device type. No device is opened yet."""
    _internal("pjrt").runtime.device_type()


def processes_on_this_host() -> int:
    """Return how many processes ``xmp.spawn`` would start. Neuron also sets its variables here."""
    plugins = sys.modules.get("torch_xla.experimental.plugins")
    if plugins and plugins.using_dynamic_plugins():
        return int(plugins.default().physical_chip_count())
    if runtime.kind() in ("TPU", "NEURON"):
        return int(_internal(runtime.kind().lower()).num_local_processes())
    return 1


class Step(NamedTuple):
    """The results and the times of one graph."""

    results: list[Tensor]
    """The results, copied to the CPU."""
    tracing: float
    """Seconds spent in tracing, which no other replica can affect."""
    seconds: float
    """Seconds from the start of tracing until the device has finished."""


class Replicas:
    """The replicas of this process. Creating this object waits for the other processes."""

    def __init__(self, local_rank: int, local_processes: int) -> None:
        pjrt = _internal("pjrt")
        pjrt.initialize_multiprocess(local_rank, local_processes)
        if runtime.kind() == "CPU":
            cpu_threads.share_executables(runtime.bindings())
        self.processes = int(pjrt.runtime.process_count())
        self.size = runtime.real_size()
        self._devices: list[str] = runtime.xm().get_xla_supported_devices()
        self._barrier = threading.Barrier(len(self._devices))

    def on_each(self, function: Callable[[], T]) -> list[T]:
        """Call a function on each replica's thread, and return the results.

        The first replica runs on the calling thread, so that its stack is the one that is shown.
        """
        results: dict[str, T] = {}

        def run(device: str) -> None:
            runtime.bindings()._xla_set_default_device(device)
            results[device] = function()

        def run_or_exit(device: str) -> None:
            try:
                run(device)
            except BaseException:
                time.sleep(_FOR_THE_FIRST_REPLICA)
                traceback.print_exc()
                os._exit(1)  # The others are waiting for this one, inside XLA.

        first, *others = self._devices
        threads = [threading.Thread(target=run_or_exit, args=[d], daemon=True) for d in others]
        for thread in threads:
            thread.start()
        run(first)
        for thread in threads:
            thread.join()
        return [results[device] for device in self._devices]

    def step(self, trace: Callable[..., list[Tensor]], given: Tensor) -> Step:
        """Run the graph that ``trace`` makes from a copy of ``given`` on the device."""
        calls, device = runtime.bindings(), runtime.device()
        copy = given.to(device)
        self._barrier.wait()
        try:
            began = time.perf_counter()
            results = trace(copy)
            traced = time.perf_counter()
            runtime.end_step()
            calls._xla_wait_device_ops(calls._xla_real_devices([device]))
            seconds = time.perf_counter() - began
            return Step([result.cpu() for result in results], traced - began, seconds)
        finally:
            self._barrier.wait()  # Freeing a tensor would hold the GIL until all have launched.

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return every replica's int32 ``numbers``, using only a small sum over all replicas."""
        table = torch.zeros(self.size, 1 + len(numbers), dtype=torch.int32)
        table[runtime.rank()] = torch.tensor([1, *numbers])
        native = runtime.Unrepaired({}, pin_layout=False)
        (total,) = self.step(lambda own: native.all_reduce("sum", [own], []), table).results
        if total[:, 0].tolist() != [1] * self.size:
            raise ProbeError(f"a sum over all replicas gave {total[:8, 0].tolist()} for all ones")
        return list(total[:, 1:].tolist())
