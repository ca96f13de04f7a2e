"""Wrong results from XLA's collectives. It needs only torch_xla, and exits with 1 while they last.

Start it with: python THIS_FILE
"""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.doctor.sweep.values import Values
from distcompat.doctor.xla.calls import traced
from distcompat.xla.cpu_threads import share_executables

# What to import first.
MODULES: list[str] = []
# How many replicas the report had.
RANKS = 4
# The collective, op, dtype, the lists of groups to try, and the elements in each replica's part.
CASES = [("all_reduce", "SUM", "float32", [[[0, 1], [2, 3]]], 7)]


class Case(NamedTuple):
    collective: str
    op: str | None
    dtype: str
    layouts: list[list[list[int]]]
    length: int


def errors(case: Case, groups: list[list[int]], rank: int, run: Callable[..., Tensor]) -> str:
    """Run one case on this replica, and describe its wrong values. Return "" if there are none."""
    members = next((group for group in groups if rank in group), list(range(RANKS)))
    place = members.index(rank), len(members), torch.device("cpu")
    values = Values(getattr(torch, case.dtype), case.op, *place)
    if case.collective == "collective_permute":
        given, parts = values.tensors("all_gather", case.length, 0)
        right = [parts[rank - 1]]
    else:
        given, right = values.tensors(case.collective, case.length, 101 * members[0])
    call = functools.partial(traced, collective=case.collective, groups=groups, count=len(members))
    got, expected = run(call, torch.cat(given)), torch.cat(right)
    if not (wrong := (got != expected).nonzero()[:, 0].tolist()):
        return ""
    shown = slice(wrong[0], wrong[0] + 6)
    return (
        f"WRONG in {len(wrong)} of {len(got)} values. From element {wrong[0]}:\n"
        f"  got      {got[shown].tolist()}\n  expected {expected[shown].tolist()}"
    )


def check(together: Any = None) -> bool:
    """Return whether this replica gets every case right.

    ``together`` is a barrier, for when the replicas are threads of one process.
    """
    xm: Any = importlib.import_module("torch_xla.core.xla_model")
    runtime: Any = importlib.import_module("torch_xla.runtime")
    for name in MODULES:
        importlib.import_module(name)
    if runtime.global_device_count() != RANKS:
        raise SystemExit(f"It needs {RANKS} replicas, and not {runtime.global_device_count()}.")

    def run(call: Callable[..., Tensor], given: Tensor) -> Tensor:
        tensor = given.to(xm.xla_device())
        result = call(xm, tensor=tensor)
        xm.mark_step()
        got = result.cpu()
        if together:
            together.wait()
        return got

    rank, is_right = runtime.global_ordinal(), True
    for case in map(Case._make, CASES):
        for groups in case.layouts:
            found = errors(case, groups, rank, run)
            name = f"{case.collective} of {case.dtype} in {str(groups)[:40] if groups else 'all'}"
            print(f"replica {rank}: {name}: {found or 'right'}\n", end="", flush=True)
            is_right &= not found
    return is_right


def main() -> int:
    if "PJRT_DEVICE" not in os.environ:
        raise SystemExit("Set PJRT_DEVICE to TPU, NEURON or CPU.")
    for name in ("CPU_NUM_DEVICES", "NEURONCORE_NUM_DEVICES"):
        os.environ.setdefault(name, str(RANKS))
    os.environ.setdefault("XLA_THREAD_POOL_SIZE", str(4 * RANKS))
    pjrt: Any = importlib.import_module("torch_xla._internal.pjrt")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        place = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        results = pjrt._run_thread_per_device(*place, check, pjrt.initialize_multiprocess)
    elif os.environ["PJRT_DEVICE"] == "CPU":
        share_executables(sys.modules["torch_xla"]._XLAC)
        in_step = functools.partial(check, threading.Barrier(RANKS))
        results = pjrt._run_thread_per_device(0, 1, in_step, pjrt.initialize_multiprocess)
    else:
        results = pjrt.run_multiprocess(check)
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
