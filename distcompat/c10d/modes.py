"""Switches those of torch's global and thread-local modes that have no suitable public switch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_NOTHING = contextlib.nullcontext()


def without_autocast() -> Any:
    """Turn autocast off for every device type at once, which ``torch.autocast`` cannot do."""
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else _NOTHING


@contextlib.contextmanager
def without_determinism() -> Iterator[None]:
    """Turn deterministic algorithms off.

    The public ``torch.use_deterministic_algorithms`` imports inductor, which is slow.
    """
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(False, warn_only=warn_only)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=warn_only)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run with the job's dispatch, function, inference, grad and autocast modes all off.

    Those modes must not see our ops. Selective checkpointing, for example, counts the ops it sees.
    """
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
    ):
        yield


def grad_mode() -> Callable[[], Any]:
    """Return a context manager's factory that restores the current inference or no-grad mode.

    A tensor that may be written to now may also be written to later, inside that context.
    """
    if torch.is_inference_mode_enabled():
        return torch.inference_mode
    return contextlib.nullcontext if torch.is_grad_enabled() else torch.no_grad
