"""Uses torch's registry of the Works that ``wait_tensor`` waits for, keyed by storage."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distcompat.environment.versions import release

_bindings: Any = torch._C._distributed_c10d

takes_eager_calls = getattr(_bindings, "_allow_inflight_collective_as_graph_input", bool)
"""Returns whether torch also registers the Works of collectives that are not functional ones."""

size = getattr(_bindings, "_get_work_registry_size", int)
"""Returns how many Works this thread has registered, or 0 if this torch does not say."""

_SEES_OTHER_THREADS = (release(torch.__version__) or (3,)) >= (2, 13)


@contextlib.contextmanager
def without_eager_calls() -> Iterator[None]:
    """Keep torch from registering a fallback's own calls. Use this only if `takes_eager_calls`.

    Nobody calls ``wait_tensor`` on a scratch tensor, so its Work would stay registered for ever.
    """
    _bindings._set_allow_inflight_collective_as_graph_input(False)
    try:
        yield
    finally:
        _bindings._set_allow_inflight_collective_as_graph_input(True)


def register(tensor: Tensor, work: Any) -> None:
    """Make ``wait_tensor`` wait for ``work``.

    Before torch 2.6 only C++ can register a Work, so there this waits at once.
    """
    if hasattr(_bindings, "_register_work"):
        _bindings._register_work(tensor, work)
    else:
        work.wait()


def wait_tensor(tensor: Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def wait(storage: Any) -> bool:
    """Wait for the Works under this storage.

    Return False if none was found, and this torch cannot see those that other threads registered.
    """
    before = size()
    wait_tensor(tensor_on(storage))
    return _SEES_OTHER_THREADS or size is int or bool(size() < before)


def tensor_on(storage: Any) -> Tensor:
    """Return an empty tensor on this storage, to pass to ``wait_tensor``."""
    getattr(storage, "_fix_weakref", bool)()  # It may come from a weak reference.
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,), (1,))
