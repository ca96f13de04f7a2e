"""Running functions on real XLA replicas: threads of one new process, on the CPU."""

import faulthandler
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
import threading
import traceback

import pytest
import ranks
import torch

from distcompat.xla.cpu_threads import share_executables

VERSION = importlib.util.find_spec("torch_xla") and importlib.metadata.version("torch_xla")[:3]
needs_replicas = pytest.mark.skipif(VERSION != "2.9", reason="needs torch_xla 2.9")
needs_xla = pytest.mark.skipif(not VERSION, reason="needs torch_xla")

_OF_A_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")

# The ranks' server inherits these. torch_xla links to libpython.
if VERSION:
    _folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")])
    os.environ |= {"PJRT_DEVICE": "CPU", "LD_LIBRARY_PATH": os.pathsep.join(_folders)}

_barrier = None
_store = None


def run(function, size, *args, on=True, fault=None, threads=True, env=None, deadline=90):
    """What ``function(rank, *args)`` returns on each replica.

    ``on`` may be "first", to import distcompat before torch_xla. Without ``threads`` only replica 0
    runs, which can trace but not execute.
    """
    variables = {"CPU_NUM_DEVICES": str(size), "XLA_THREAD_POOL_SIZE": "16", **(env or {})}
    request = function, size, args, on, fault, threads, deadline
    return ranks.run(_main, 1, *request, env=variables, deadline=deadline + 10)[0]


def on_replicas(size, **keywords):
    """Decorate a test as `ranks.on_ranks` does. The keywords are those of this module's `run`."""
    return ranks.on_ranks(size, run=run, **keywords)


def _main(_, function, size, args, on, fault, threads, deadline):
    global _barrier, _store
    faulthandler.enable()
    faulthandler.dump_traceback_later(deadline, exit=True)
    for name in [n for n in os.environ if n.startswith(_OF_A_LAUNCHER)]:
        del os.environ[name]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if on == "first":
        import distcompat.auto
    import torch_xla
    from torch_xla._internal import pjrt

    _barrier, _store = threading.Barrier(size), torch.distributed.HashStore()
    share_executables(torch_xla._XLAC)
    for injected in (fault or "").split():
        FAULTS[injected](torch_xla._XLAC)
    if on:
        import distcompat.auto  # noqa: F401

    def replica():
        rank = torch_xla._XLAC._xla_get_default_device_ordinal()
        try:
            return function(rank, *args)
        except BaseException:
            print(f"replica {rank} of {size} failed:\n{traceback.format_exc()}", file=sys.stderr)
            os._exit(1)  # The other threads may be waiting inside XLA.

    if threads:
        results = pjrt._run_thread_per_device(0, 1, replica, pjrt.initialize_multiprocess)
    else:
        if size > 1:
            pjrt.initialize_multiprocess(0, 1)
        results = {0: replica()}
    return [results[rank] for rank in sorted(results)]


def values(*tensors):
    """End the step on all replicas, and read the tensors."""
    import torch_xla

    torch_xla.sync()
    found = [tensor.cpu().tolist() for tensor in tensors]
    _barrier.wait()
    return found


def init(rank, size):
    """``init_process_group("xla")``, with a world for each thread."""
    import torch_xla.distributed.xla_backend  # noqa: F401
    from torch.testing._internal.distributed import multi_threaded_pg

    if _barrier.wait() == 0:
        multi_threaded_pg._install_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
    _barrier.wait()
    torch.distributed.init_process_group("xla", rank=rank, world_size=size, store=_store)


def _change_argument(bindings, names, position, change):
    def changed(original):
        return lambda *args: original(
            *args[:position], change(args[position]), *args[position + 1 :]
        )

    for name in names:
        setattr(bindings, name, changed(getattr(bindings, name)))


def _in_order(groups):
    """Groups of the right size, so that it compiles, but of neighbours whatever was asked."""
    width = len(groups[0]) if groups else 0
    return [list(range(index * width, (index + 1) * width)) for index in range(len(groups))]


def _drop_groups(bindings):
    _change_argument(bindings, ["_xla_all_reduce", "_xla_all_reduce_inplace"], 3, lambda groups: [])


def _mistake_groups(bindings):
    _change_argument(bindings, ["_xla_all_gather"], 3, _in_order)
    _change_argument(bindings, ["_xla_all_gather_out", "_xla_all_to_all"], 5, _in_order)
    _change_argument(bindings, ["_xla_reduce_scatter"], 6, _in_order)
    _change_argument(bindings, ["_xla_reduce_scatter_out"], 7, _in_order)


def _permute_backwards(bindings):
    _change_argument(
        bindings, ["_xla_collective_permute"], 2, lambda pairs: [p[::-1] for p in pairs]
    )


def _drop_groups_when_large(bindings):
    """The probe's tensors are too small to show this."""
    single, in_place = bindings._xla_all_reduce, bindings._xla_all_reduce_inplace

    def kept(groups, tensor):
        return groups if tensor.numel() < 1000 else []

    bindings._xla_all_reduce = lambda op, t, scale, groups, pin: single(
        op, t, scale, kept(groups, t), pin
    )
    bindings._xla_all_reduce_inplace = lambda op, ts, scale, groups, pin: in_place(
        op, ts, scale, kept(groups, ts[0]), pin
    )


def _abort_on_all_to_all(bindings):
    bindings._xla_all_to_all = lambda *args: os.abort()


def _never_compile(bindings):
    bindings._xla_reduce_scatter = lambda *args: threading.Event().wait()


FAULTS = {
    "dropped": _drop_groups,
    "mistaken": _mistake_groups,
    "backwards": _permute_backwards,
    "large": _drop_groups_when_large,
    "aborts": _abort_on_all_to_all,
    "stuck": _never_compile,
}
