"""Notices when the script waits for a group's latest call, after which only an event is kept.

Otherwise we would keep the call's tensors alive through its Work. And a functional call's Work
would be lost to us, because ``wait_tensor`` removes it from torch's registry.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from distcompat.c10d import arguments, dynamo
from distcompat.c10d.spelling import Work
from distcompat.fallbacks.latest import Latest, not_waited_for, storage_key
from distcompat.intercept import functional
from distcompat.intercept.ledger import Ledger

_REASON = "to let go of a group's latest call"


def patch(ledger: Ledger, device: str) -> None:
    """Wrap ``Work.wait``, and the ``wait_tensor`` ops on this device type."""
    ledger.replace(Work, "wait", _REASON, lambda original, _: _Wait(original))
    for name in ("wait_tensor", "wait_tensors"):
        if (op := functional.free_op(ledger, "_c10d_functional", name, device)) is not None:
            kernel = functools.partial(_wait_tensors, functional.stock_kernel(op))
            functional.add_kernel(ledger, op, device, kernel, _REASON)


class _Wait:
    """A descriptor for ``Work.wait``. It gives torch's own, except on a group's latest Work."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, work: Any, owner: type | None = None) -> Any:
        method = self._original.__get__(work, owner)
        latest = not_waited_for.get(id(work))
        # For a Python subclass, pybind would take the wrapper for an override.
        if (
            latest is None
            or latest.work is not work
            or not type(work).__module__.startswith("torch")
        ):
            return method
        return functools.partial(_wait, method, latest)


def _wait(method: Callable[..., bool], latest: Latest, *args: Any, **kwargs: Any) -> bool:
    has_ended = method(*args, **kwargs)
    if has_ended is not False:
        latest.note_wait()
    return has_ended


def _wait_tensors(stock: Callable[..., Any], tensors: Tensor | list[Tensor]) -> Any:
    result = stock(tensors)
    for tensor in filter(arguments.is_data, functional.listed(tensors)):
        if latest := not_waited_for.pop(storage_key(tensor), None):
            latest.note_wait()
    return result


dynamo.never_trace(_Wait.__get__, _wait, _wait_tensors)
