"""Registers a hook that runs before every optimizer's step."""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcompat.c10d import dynamo
from distcompat.intercept.ledger import Ledger, Patch


def before_each_step(ledger: Ledger, reason: str, action: Callable[[Any], None]) -> None:
    """Call ``action(optimizer)`` before each step, except while ``torch.compile`` traces one."""
    untraced = dynamo.untraced(action)

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not dynamo.is_tracing():
            untraced(optimizer)

    if __name__ not in ledger:
        handle = register_optimizer_step_pre_hook(hook)
        ledger.record(__name__, Patch("Optimizer.step", reason, handle.remove))
