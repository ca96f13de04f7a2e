"""The errors that ``explain`` knows, loaded from ``errors/*.toml``.

docs/explain.md describes each key, under "Adding an error".
"""

import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distcompat.plan.cells import Name

_GENERIC = Path(__file__).with_name("generic.toml")
CATALOGUE_PRIORITY = 80
"""The priority of the catalogue's faults, on a line that a known error matches too."""

# A call of torch.distributed in a frame. DDP's `forward` and torchrun's own frames do not count,
# since they are in every traceback of such a job.
COLLECTIVE = (
    r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|\bdist\.(?:broadcast|reduce|gather"
    r"|scatter|i?send|i?recv)|\bgroup\.\w+\(|work\.wait|wait_tensor|_c10d\b|c10d::|_c10d_functional"
    r"|ProcessGroup|foreach_reduce|ReduceOp\.|_broadcast_coalesced"
)
# How a launcher reports a signal, or a sign of a backend. Web servers and task queues report
# their workers' signals too, in other words.
_LAUNCHER = (
    r"exitcode|received by PID|terminated with|with signal SIG|Signals\.SIG|by signal:|srun|slurm"
    r"|(?:caught|died from) signal|return code|rank|torch|c10d|ccl|gloo|xla|\bmpi"
)


class Role(Name):
    """What a line says about why a job ended, from most to least."""

    CAUSE = "cause"
    GENERAL = "general"
    """A library has failed, and the reason is on another line."""
    WAITING = "waiting"
    """The rank waited for others in vain."""
    AFTERMATH = "aftermath"
    """The rank noticed that another had ended."""
    SUMMARY = "summary"
    """A launcher reports that ranks ended."""
    WARNING = "warning"
    """Healthy jobs print such a line too."""


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One cause of an error with its cure, and the patterns that tie it to a message."""

    text: str
    only_if: str = ""
    first_if: str = ""
    unless: str = ""
    proved: bool = False
    sample: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class KnownError:
    """One entry of a TOML file. Unlike a fault of the catalogue, it may have several causes."""

    id: str
    signs: Sequence[str] = ()
    meaning: str
    causes: Sequence[Cause]
    next: str
    sources: Sequence[str] = ()
    sample: str = ""
    role: Role = Role.CAUSE
    priority: int = 0
    patterns: Sequence[str] = ("",)
    greater: Sequence[str] = ()
    beside: str = ""
    aftermath_of: str = ""
    fault: str = ""
    reading: str = ""
    repair: str = ""
    is_a_signal: bool = False
    is_suspect: bool = False
    is_about_the_build: bool = False

    def causes_of(self, message: str) -> list[Cause]:
        """List the causes that fit a message, likeliest first. With no message, list them all."""
        message = " ".join(message.split())
        if not message:
            return sorted(self.causes, key=lambda cause: bool(cause.only_if))

        def has(pattern: str) -> bool:
            return bool(pattern and re.search(expanded(pattern), message, re.I))

        fitting = [
            cause
            for cause in self.causes
            if not has(cause.unless) and (has(cause.only_if) or not cause.only_if)
        ]
        fitting.sort(key=lambda cause: not has(cause.only_if or cause.first_if))
        return [cause for cause in fitting if cause.proved] or fitting


class Generic(NamedTuple):
    """What an error string of the catalogue needs, if other programs print it too."""

    beside: tuple[str, ...]
    otherwise: str


def expanded(pattern: str) -> str:
    """Write out the two long patterns that the files share by name."""
    return pattern.replace("{collective}", COLLECTIVE).replace("{launcher}", _LAUNCHER)


def read_toml(file: Path) -> dict[str, Any]:
    """Parse one of the package's TOML files."""
    # Imported here, so that only a command that explains something needs a TOML parser.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(file.read_text(encoding="utf-8"))


@functools.cache
def errors() -> dict[str, KnownError]:
    """Load every entry, by id. Of those that match one line, the first is the answer."""
    found = []
    for file in sorted(Path(__file__).with_name("errors").glob("*.toml")):
        content = read_toml(file)
        found += [_error(entry, content.get("priority", 0)) for entry in content["error"]]
    return {error.id: error for error in sorted(found, key=_precedence)}


@functools.cache
def generic_strings() -> dict[str, Generic]:
    """Load the catalogue's error strings that other programs print too, with what each needs."""
    return {
        string: Generic(tuple(map(expanded, entry["beside"])), entry.get("otherwise", ""))
        for entry in read_toml(_GENERIC)["generic"]
        for string in entry["strings"]
    }


@functools.cache
def faults_by_id_only() -> list[str]:
    """List the faults of the catalogue that are never recognized by their error strings."""
    return list(read_toml(_GENERIC)["by_id_only"])


def _error(entry: dict[str, Any], priority: int) -> KnownError:
    causes = [
        Cause(text=cause) if isinstance(cause, str) else Cause(**cause) for cause in entry["causes"]
    ]
    entry.update(
        causes=causes,
        role=Role(entry.get("role", Role.CAUSE)),
        priority=entry.get("priority", priority),
        beside=expanded(entry.get("beside", "")),
    )
    return KnownError(**entry)


def _precedence(error: KnownError) -> tuple[bool, int, int]:
    """Put catch-alls last, and before them the roles that name no cause."""
    if error.priority > CATALOGUE_PRIORITY:
        return False, 0, -error.priority
    vagueness = {Role.AFTERMATH: 1, Role.GENERAL: 2, Role.SUMMARY: 3}.get(error.role, 0)
    return error.priority < 0, vagueness, -error.priority
