"""A mock of CUDA and NCCL, on which torch's CUDA wheels run without a GPU. See README.md.

``python tests/fakecuda`` starts a process on it. This module asks the mock what it has seen.
"""

import collections
import ctypes
import json
import sys

_process = ctypes.CDLL(None) if sys.platform == "linux" else None

IS_LOADED = hasattr(_process, "fakecuda_counts")
"""Whether this process runs on the mock."""

_NCCL_CALLS = [
    *("AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather", "AlltoAll", "Gather"),
    *("Send", "Recv"),
]


def counts():
    """All that has been counted in this process. Subtract two of them to measure a step."""
    return collections.Counter(json.loads(_ask("fakecuda_counts")))


def host_syncs(counts):
    """How often the host has waited for a device."""
    return sum(number for name, number in counts.items() if name.startswith("sync."))


def nccl_calls(counts):
    """How many collectives, sends and receives NCCL was given. Each call of a group counts."""
    return sum(counts.get(f"nccl.{call}", 0) for call in _NCCL_CALLS)


def problems():
    """The complaints, as "WORD: text", made in this process since this was last called."""
    return _ask("fakecuda_take_problems").splitlines()


def contexts():
    """The indices of the devices on which this process has a context."""
    prefix = "context.device"
    return sorted(int(name.removeprefix(prefix)) for name in counts() if name.startswith(prefix))


def synchronize(device):
    """Make it this thread's device, and wait for it. Unlike torch 2.1, this releases the GIL."""
    if error := _process.cudaSetDevice(device) or _process.cudaDeviceSynchronize():
        raise RuntimeError(f"CUDA error {error} in a wait for device {device}")


def _ask(name):
    if not IS_LOADED:
        raise RuntimeError("this process is not on the mock: start it with python tests/fakecuda")
    function = getattr(_process, name)
    function.restype = ctypes.c_char_p
    return function().decode(errors="replace")
