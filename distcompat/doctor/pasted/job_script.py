"""What a job script or an ``env`` dump says about a job."""

import re
from dataclasses import dataclass, field

from distcompat.doctor.pasted import text
from distcompat.doctor.pasted.following import follow
from distcompat.doctor.pasted.settings import Settings, TooLarge
from distcompat.doctor.pasted.shell import ASSIGNMENT
from distcompat.doctor.pasted.starts import Starts
from distcompat.errors import InputError

_SHELL = re.compile(
    r"^#!|^(export|unset|setenv|declare) |\$|\\$|\b(mpiexec|mpirun|srun|torchrun) |\s\w+=|^\w+\+="
)


@dataclass
class Script:
    """A job's variables, and how its ranks are started."""

    variables: dict[str, str] = field(default_factory=dict)
    """The values, which keep any ``$NAME`` that the file itself does not define."""
    launcher: str | None = None
    """The innermost launcher that the script calls."""
    uncertain: set[str] = field(default_factory=set)
    """The variables that are set in a branch, by default only, or perhaps not exported."""
    starts: Starts = field(default_factory=Starts)


def parse(content: str, source: str) -> Script:
    """Read a job script or an ``env`` dump. ``source`` names it in an error."""
    content = re.sub(r"(?ms)^BASH_FUNC_\S{1,200}?=\(\) \{.*?(^\}|\Z)", "", content)
    script, cleaned = Script(), list(text.lines(content))
    output = [line for line, was_typed in cleaned if not was_typed]
    if _is_dump(output):
        for found in filter(None, map(ASSIGNMENT.fullmatch, output)):
            value = re.sub(r"\s#.*", "", found[3]).strip()
            script.variables[found[1]] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    else:
        script = _of_a_script("\n".join(line for line, _ in cleaned), source)
    if not (script.variables or script.launcher or script.starts.found):
        raise InputError(
            f"{source} sets no variable and calls no launcher. Give a job script or an env dump."
        )
    return script


def _of_a_script(content: str, source: str) -> Script:
    settings = Settings()
    try:
        settings.read(content)
    except TooLarge as limit:
        raise InputError(
            f"The variables of {source} expand past the limit of {limit}. Give the job's "
            "`env` output instead."
        ) from None
    return Script(settings.variables, settings.launcher, settings.uncertain, follow(content))


def _is_dump(lines: list[str]) -> bool:
    """Return whether these lines are the output of ``env``, which does not quote its values."""
    if any(line.startswith("PATH=") and "$" not in line for line in lines):
        return not any(
            line.startswith(("#!", "export ", "module ", "#PBS", "#SBATCH")) for line in lines
        )
    settings = [line for line in lines if not line.startswith("#")]
    assigned = [line for line in settings if ASSIGNMENT.fullmatch(line)]
    return len(assigned) * 2 > len(settings) and not any(map(_SHELL.search, lines))
