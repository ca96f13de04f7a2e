"""What a known error looks like. Unlike a fault, it has several possible causes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from distcompat.plan.cells import Name


class Role(Name):
    """What a line says about why a job ended, from most to least."""

    CAUSE = "cause"
    GENERAL = "general"
    """A library has failed, and the reason is on another line."""
    WAITING = "waiting"
    """This rank waited for others in vain."""
    AFTERMATH = "aftermath"
    """This rank noticed that another had ended."""
    SUMMARY = "summary"
    """A launcher reports that ranks ended."""
    WARNING = "warning"
    """Healthy jobs print it too."""


class Cause(NamedTuple):
    """A cause that the rest of the message can confirm or rule out. Case makes no difference."""

    text: str
    shown_by: str = ""
    ruled_out_by: str = ""


def first_with(pattern: str, text: str) -> Cause:
    return Cause(text, shown_by=pattern)


def not_with(pattern: str, text: str) -> Cause:
    return Cause(text, ruled_out_by=pattern)


def only_with(pattern: str, text: str) -> Cause:
    return Cause(text, shown_by=pattern, ruled_out_by=rf"^(?!.*(?:{pattern}))")


@dataclass(frozen=True, kw_only=True)
class KnownError:
    id: str
    signs: tuple[str, ...] = ()
    """Parts of the message, any of which will do. Case, spaces and quotes make no difference, and
    `` ... `` stands for some other text on the same line.
    """
    patterns: tuple[str, ...] = ("",)
    """The line must match one of these too. Its named groups fill the braces in ``meaning``."""
    only_if: Callable[[dict[str, str]], bool] | None = None
    """What those groups must satisfy, where a pattern cannot say it."""
    beside: str = ""
    """For a generic message: what the lines around it must match, or it is only a possibility.
    Numbers that stand alone are read as 0 there.
    """
    role: Role = Role.CAUSE
    meaning: str
    """It must hold for every message that has one of the signs."""
    causes: tuple[str | Cause, ...]
    """Likeliest first, each with its cure."""
    next: str
    """A command."""
    repair: str = ""
    """What distcompat does about it, if anything."""
    is_about_the_build: bool = False

    def causes_of(self, message: str) -> tuple[str, ...]:
        """Those that the message confirms come first. With no message, the special ones go last."""
        causes = [Cause(one) if isinstance(one, str) else one for one in self.causes]
        message = " ".join(message.split())
        if not message:
            causes.sort(key=lambda one: bool(one.shown_by and one.ruled_out_by))
            return tuple(one.text for one in causes)

        def has(pattern: str) -> bool:
            return bool(pattern and re.search(pattern, message, re.I))

        possible = [one for one in causes if not has(one.ruled_out_by)] or causes
        return tuple(one.text for one in sorted(possible, key=lambda one: not has(one.shown_by)))


# How a launcher reports a signal, or a sign of a backend. Web servers and task queues report
# their workers' signals too, in other words.
OF_A_LAUNCHER = (
    r"exitcode|received by PID|terminated with|with signal SIG|Signals\.SIG|by signal:|srun|slurm"
    r"|(?:caught|died from) signal|return code|rank|torch|c10d|ccl|gloo|xla|\bmpi"
)
# A shell's own "Segmentation fault" or "Aborted" may be of any program.
IN_A_JOB = rf"{OF_A_LAUNCHER}|python|\.py\b"
# A call of torch.distributed in a frame. Not DDP's `forward` or torchrun's own frames, which are
# in every traceback of such a job.
COLLECTIVE = (
    r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|\bdist\.(?:broadcast|reduce|gather"
    r"|scatter|i?send|i?recv)|\bgroup\.\w+\(|work\.wait|wait_tensor|_c10d\b|c10d::|_c10d_functional"
    r"|ProcessGroup|foreach_reduce|ReduceOp\.|_broadcast_coalesced"
)
