"""Lets XLA's replicas run collectives on a CPU, where they are threads of one process.

This module imports nothing of distcompat, because the doctor's reproducer script includes a copy of
its text.
"""

import threading
from collections.abc import Callable
from typing import Any


def share_executables(bindings: Any) -> None:
    """Let one replica at a time launch its graph. ``bindings`` is ``torch_xla._XLAC``.

    The CPU's replicas only find each other inside one executable. If two compiled at once, each
    would get its own.
    """
    lock, tokens = threading.Lock(), {}

    def locked(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            device = bindings._xla_get_default_device()
            bindings._xla_wait_device_ops(bindings._xla_real_devices([device]))
            # Dropping the token frees the inputs, which waits for the step with the GIL held.
            tokens[device] = bindings._get_all_reduce_token(device)
            with lock:
                return original(*args, **kwargs)

        return call

    for name in ("_xla_step_marker", "_xla_sync_multi"):
        setattr(bindings, name, locked(getattr(bindings, name)))
