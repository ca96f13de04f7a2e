"""torch's registry of the Works that ``wait_tensor`` finishes, each under a tensor's storage."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distcompat.environment.versions import release

_bindings: Any = torch._C._distributed_c10d

takes_eager_calls = getattr(_bindings, "_allow_inflight_collective_as_graph_input", bool)
"""Tells whether ``wait_tensor`` must also finish a call that was not a functional one."""

size = getattr(_bindings, "_get_work_registry_size", int)
"""Tells how many Works this thread has registered. 0 if this torch does not say."""

_SEES_OTHER_THREADS = (release(torch.__version__) or (3,)) >= (2, 13)


@contextlib.contextmanager
def without_eager_calls() -> Iterator[None]:
    """Keep a fallback's own calls out. Nobody would take out one on a scratch tensor."""
    _bindings._set_allow_inflight_collective_as_graph_input(False)
    try:
        yield
    finally:
        _bindings._set_allow_inflight_collective_as_graph_input(True)


def register(tensor: Tensor, work: Any) -> None:
    """Have ``wait_tensor`` finish the work. Before torch 2.6, only C++ can register one."""
    if hasattr(_bindings, "_register_work"):
        _bindings._register_work(tensor, work)
    else:
        work.wait()


def wait_tensor(tensor: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def wait(storage: Any) -> bool:
    """Wait for the Works under this storage. False if they may be another thread's, and unseen."""
    before = size()
    wait_tensor(tensor_on(storage))
    return _SEES_OTHER_THREADS or size is int or bool(size() < before)


def tensor_on(storage: Any) -> Tensor:
    getattr(storage, "_fix_weakref", bool)()  # It may come from a weak reference.
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,), (1,))
