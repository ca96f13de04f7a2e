"""Running a function on ranks that have the mock's CUDA and NCCL, and failing on any complaint.

The process groups are torch's own ProcessGroupNCCL. See fakecuda/README.md.
"""

from concurrent.futures import ThreadPoolExecutor, wait

import fakecuda
import pytest
import ranks
import torch

marks = [
    pytest.mark.nccl,
    pytest.mark.skipif(
        not fakecuda.IS_LOADED, reason="needs the mock of CUDA and NCCL: run make test-nccl"
    ),
]


def run(function, size, *args, shared=(), **keywords):
    """As `ranks.run`, but a complaint fails the test, and so does a context on another device.

    ``shared``: the devices on which stock torch opens one in every rank.
    """
    return ranks.run(_checked, size, function, args, shared, **keywords)


def on_ranks(size, **keywords):
    """Decorate a test as `ranks.on_ranks` does, with the checks of this module's `run`."""
    return ranks.on_ranks(size, run=run, **keywords)


def _checked(rank, function, args, shared):
    try:
        result = function(rank, *args)
    except Exception as error:
        if problems := fakecuda.problems():  # They are the likely cause.
            raise AssertionError("\n".join(problems)) from error
        raise
    problems = _problems_once_idle(rank) if rank in fakecuda.contexts() else fakecuda.problems()
    strays = [device for device in fakecuda.contexts() if device not in (rank, *shared)]
    problems += [f"rank {rank} has a context on device {device}" for device in strays]
    assert not problems, "\n".join(problems)
    return result


def _problems_once_idle(rank):
    """A complaint ends the wait early, since after a MISMATCH the device is never idle."""
    idle = ThreadPoolExecutor(1).submit(fakecuda.synchronize, rank)
    while not wait([idle], timeout=0.05).done:
        if problems := fakecuda.problems():
            return problems
    idle.result()
    return fakecuda.problems()


def start(rank, on=True, device_set="before init", backend="nccl", **init_keywords):
    """``device_set``: "before init", "after init", or "device_id" to pass it as that argument."""
    assert device_set in ("before init", "after init", "device_id"), device_set
    if device_set == "before init":
        torch.cuda.set_device(rank)
    if device_set == "device_id":
        init_keywords["device_id"] = torch.device("cuda", rank)
    ranks.init(backend, on=on, **init_keywords)
    torch.cuda.set_device(rank)


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cuda", shape, mesh_dim_names=("a", "b", "c")[: len(shape)])
