"""Keeps ``torch.compile`` out of distcompat's own code."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def never_trace(*functions: Callable[..., Any]) -> None:
    """Make dynamo skip the frames of these functions and, where torch can, all that they call.

    After a graph break, dynamo compiles every frame that runs. ``torch.compiler.disable`` would
    prevent that, but it imports dynamo, which is slow.
    """
    frames: Any = torch._C._dynamo.eval_frame
    for function in functions:
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        elif hasattr(frames, "skip_code"):
            frames.skip_code(function.__code__)


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it runs with dynamo off, and is never inlined.

    Use this for code that dynamo could reach from a frame that it traces, such as DDP's
    ``forward``.
    """
    frames: Any = torch._C._dynamo.eval_frame

    @functools.wraps(function)
    def without_dynamo(*args: P.args, **kwargs: P.kwargs) -> T:
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    never_trace(without_dynamo)
    vars(without_dynamo)["_torchdynamo_disable"] = True  # So it is not inlined either.
    return without_dynamo


def is_tracing() -> bool:
    is_compiling = getattr(torch.compiler, "is_dynamo_compiling", None)
    return bool(is_compiling and is_compiling())
