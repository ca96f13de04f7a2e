"""Decides whether the doctor should check XLA, and which variables its child process needs."""

from collections.abc import Mapping

from distcompat.environment import backend_string
from distcompat.environment.components import Component
from distcompat.environment.versions import Versions
from distcompat.faults.traits import traits_of

TIMEOUT = 600
"""The default timeout on an accelerator, in seconds. A run compiles dozens of graphs."""
MAX_SIZE_ON_A_CPU = 4 << 20
"""The default largest tensor on a CPU, where all replicas share one process's memory and cores."""
_REPLICAS_ON_A_CPU = 4
"""The default number of replicas on a CPU: the fewest that can form subgroups of two."""
_ROUND_FLOAT32 = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")


def is_xla(backend: str | None) -> bool:
    return any(traits_of(name).is_traced for name in backend_string.names(backend or ""))


def has_an_accelerator(versions: Versions, env: Mapping[str, str]) -> bool:
    """Whether torch_xla is installed, and is meant to run on something other than the CPU."""
    has_a_plugin = Component.LIBTPU in versions or Component.LIBNEURONXLA in versions
    is_meant = env["PJRT_DEVICE"] != "CPU" if env.get("PJRT_DEVICE") else has_a_plugin
    return Component.TORCH_XLA in versions and is_meant


def for_the_child(versions: Versions, env: Mapping[str, str], nproc: int | None) -> dict[str, str]:
    """Return the environment for the doctor's child process.

    Variables that narrow float32 are removed, because the sweep's values would not stay exact.
    """
    found = {name: value for name, value in env.items() if name not in _ROUND_FLOAT32}
    if has_an_accelerator(versions, env):
        return found | ({"NEURONCORE_NUM_DEVICES": str(nproc)} if nproc else {})
    # Without PJRT_DEVICE, torch_xla looks for a TPU through a cloud's metadata server.
    count = str(nproc or env.get("CPU_NUM_DEVICES") or _REPLICAS_ON_A_CPU)
    threads = max(16, 2 * int(count)) if count.isdecimal() else 16
    cpu = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": count, "XLA_THREAD_POOL_SIZE": str(threads)}
    return found | cpu
