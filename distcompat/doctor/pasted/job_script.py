"""The variables that a job script sets, or that an ``env`` dump holds."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from distcompat.doctor.checks import privacy
from distcompat.doctor.pasted import text
from distcompat.doctor.pasted.following import follow
from distcompat.doctor.pasted.starts import Starts
from distcompat.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(?!=)(.*)", re.S)
_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=][^{}]*)?\})")
_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^{}]*)\}")
_SHELL = re.compile(
    r"^#!|^(export|unset|setenv|declare) |\$|\\$|\b(mpiexec|mpirun|srun|torchrun) |\s\w+="
)
_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "jsrun": "jsrun",
    "flux": "Flux",
    "mpirun_rsh": "MVAPICH",
    "mpiexec": "mpiexec",
    "mpirun": "mpiexec",
    "srun": "Slurm",
}
_SETTERS = ("export", "declare", "typeset", "readonly", "env", "set")
_KEYWORDS = ("then", "do", "else", "{", "exec", "time", "+", "++")
_NESTING = {"if": 1, "case": 1, "fi": -1, "esac": -1}
_ENV_OPTIONS = ("--env", "-env", "-genv", "--genv", "-x", "--export")
_MAY_MATTER = re.compile("|".join(["[=$]", "set", "env", *_NESTING, *_LAUNCHERS]))
_ORDINARY_NAMES = ("RANK", "WORLD_SIZE")  # A script's own variable may be called so.

# Commands and arithmetic, whose results are not known. Until a line is split into words, they are
# one character that no script has.
_COMPUTED = re.compile(r"\$\({1,2}(?:[^()]|\([^()]*\))*\){1,2}|`[^`]*`|\$\{#[^{}$]*\}|\$#")
_UNKNOWN, _UNKNOWN_AS_SHOWN = "\ue000", "$(...)"
# shlex is too slow for a large file of short lines, and ends a line at `a#b`.
_QUOTED = re.compile(r"""\\(.)|"((?:[^"\\]|\\.)*)"|'([^']*)'""")
_WORD = re.compile(rf"""#.*|[;&|()]+|(?:[^\s;&|()"'\\]+|{_QUOTED.pattern}|["'\\])+""")

# Variables that name each other can double in size with every line.
_MOST_GROWTH, _DEEPEST = 8192, 3
_MOST_COMMANDS, _MOST_VALUES = 1 << 20, 64 << 20


class _TooLarge(Exception):
    pass


@dataclass
class Script:
    """What a job script or an ``env`` dump says about a job."""

    variables: dict[str, str] = field(default_factory=dict)
    """The values, which keep any ``$NAME`` that the file itself does not define."""
    launcher: str | None = None
    """The innermost launcher that the script calls."""
    uncertain: set[str] = field(default_factory=set)
    """The variables that are set in a branch, by default only, or perhaps not exported."""
    starts: Starts = field(default_factory=Starts)
    branches: int = 0
    size_of_values: int = 0
    size_of_commands: int = 0
    """The characters of the commands that were read out of variables and quotes."""

    def expanded(self, value: str) -> str:
        """Replace the references to known variables in a value.

        Past `_MOST_GROWTH` a reference stays, so that no part is judged as if it were the whole.
        """
        room = _MOST_GROWTH

        def known(reference: re.Match[str]) -> str:
            nonlocal room
            name = reference[1] or reference[2]
            found = self.variables.get(name)
            if found is None or len(found) > room or privacy.is_secret(name):
                return reference[0]
            room -= len(found)
            return found

        return _REFERENCE.sub(known, value) if "$" in value else value

    def assign(self, name: str, value: str, is_exported: bool = True) -> None:
        value = self.expanded(value.replace(_UNKNOWN, _UNKNOWN_AS_SHOWN))
        own_default = (found := _DEFAULT.fullmatch(value)) and found[1] == name and found[2]
        self.size_of_values += len(value) - len(self.variables.get(name, ""))
        if self.size_of_values > _MOST_VALUES:
            raise _TooLarge(f"{_MOST_VALUES >> 20} MiB of values")
        self.variables[name] = own_default or value
        if self.branches or own_default or (not is_exported and name in _ORDINARY_NAMES):
            self.uncertain.add(name)
        else:
            self.uncertain.discard(name)


def parse(content: str, source: str) -> Script:
    """Read a job script or an ``env`` dump. ``source`` names it in an error."""
    content = re.sub(r"(?ms)^BASH_FUNC_\S{1,200}?=\(\) \{.*?(^\}|\Z)", "", content)
    script, cleaned = Script(), list(text.lines(content))
    output = [line for line, was_typed in cleaned if not was_typed]
    if _is_dump(output):
        for found in filter(None, map(_ASSIGNMENT.fullmatch, output)):
            value = re.sub(r"\s#.*", "", found[2]).strip()
            script.variables[found[1]] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    else:
        script.starts = follow(content)
        joined = re.sub(r"\\\n", " ", "\n".join(line for line, _ in cleaned))
        joined = re.sub(r"(?m)^#(?:PBS -v |SBATCH --export=)(\S+).*", r": --export=\1", joined)
        try:
            for line in _outside_heredocs(joined.split("\n")):
                _read_line(script, line)
        except _TooLarge as limit:
            raise InputError(
                f"The variables of {source} expand past the limit of {limit}. Give the job's "
                "`env` output instead."
            ) from None
    if not (script.variables or script.launcher or script.starts.found):
        raise InputError(
            f"{source} sets no variable and calls no launcher. Give a job script or an env dump."
        )
    return script


def _is_dump(lines: list[str]) -> bool:
    """Return whether these lines are the output of ``env``, which does not quote its values."""
    if any(line.startswith("PATH=") and "$" not in line for line in lines):
        return not any(
            line.startswith(("#!", "export ", "module ", "#PBS", "#SBATCH")) for line in lines
        )
    settings = [line for line in lines if not line.startswith("#")]
    assigned = [line for line in settings if _ASSIGNMENT.fullmatch(line)]
    return len(assigned) * 2 > len(settings) and not any(map(_SHELL.search, lines))


def _outside_heredocs(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines outside here-documents, and in those that a shell or a scheduler reads."""
    end = None
    for line in lines:
        if end is not None:
            end = None if line == end else end
            continue
        yield line
        opened = "<<" in line and re.search(r"""(?<!<)<<-?\s*["']?([A-Za-z_]\w*)""", line)
        if opened and not re.search(r"^#|\b(bash|sh|sbatch|qsub)\b", line):
            end = opened[1]


def _read_line(script: Script, line: str, following: tuple[str, ...] = ()) -> None:
    """Read the commands of one line.

    ``following`` has the words out of which this line was read, outermost first.
    """
    if not _MAY_MATTER.search(line):
        return
    command: list[str] = []
    for found in _WORD.finditer(_COMPUTED.sub(_UNKNOWN, line)):
        word = found[0]
        if word[0] in "#;&|()":
            if command:
                _read(script, command, following)
            command = []
        elif command or word not in _KEYWORDS:
            command.append(_QUOTED.sub(_unquoted, word) if _QUOTED.search(word) else word)
    if command:
        _read(script, command, following)


def _unquoted(found: re.Match[str]) -> str:
    return found[1] or found[3] or (found[2] or "").replace('\\"', '"')


def _read(script: Script, words: list[str], following: tuple[str, ...]) -> None:
    script.branches = max(0, script.branches + _NESTING.get(words[0], 0))
    is_exported = (
        words[:1] == ["export"] or "-x" in words or not all(map(_ASSIGNMENT.fullmatch, words))
    )
    is_arithmetic, start = "-i" in words[1:2], 0
    for word in words:
        if found := _ASSIGNMENT.fullmatch(word):
            script.assign(found[1], _UNKNOWN if is_arithmetic else found[2], is_exported)
        elif word not in _SETTERS and not word.startswith("-"):
            break
        start += 1
    name, *rest = words[start:] or [""]
    if name == "unset" and script.launcher is None:  # Afterwards, the job has had them.
        for variable in rest:
            script.variables.pop(variable, None)
    elif name == "setenv" and rest:
        script.assign(rest[0], " ".join(rest[1:]))
    elif name and name not in ("echo", "printf", "which", "type", "unset"):
        _read_command(script, words[start:], following)


def _read_command(script: Script, words: list[str], following: tuple[str, ...]) -> None:
    for index, word in enumerate(words):
        launcher = _LAUNCHERS.get(word.rpartition("/")[2].removesuffix(".hydra"))
        script.launcher = launcher or script.launcher
        if word.startswith("-"):
            _read_option(script, word, words[index + 1 : index + 3])
        if len(following) == _DEEPEST or word in following:
            continue
        # A command in a variable, or one for `bash -c` or `env`.
        inner = script.expanded(word)
        if inner != word or words[index - 1] in ("-c", "-lc"):
            script.size_of_commands += len(inner)
            if script.size_of_commands > _MOST_COMMANDS:
                raise _TooLarge(f"{_MOST_COMMANDS >> 20} MiB of commands")
            _read_line(script, inner, (*following, word))
        elif index and word == "env":
            _read(script, words[index:], (*following, ""))
            return


def _read_option(script: Script, word: str, rest: list[str]) -> None:
    """Read a variable from ``--env A=1``, ``--export=ALL,A=1,B=2`` or ``-genv A 1``."""
    option, equals, joined = word.partition("=")
    if option not in _ENV_OPTIONS or not (equals or rest):
        return
    given = joined if equals else rest[0]
    if (
        not equals
        and len(rest) == 2
        and option.endswith("env")
        and re.fullmatch(r"[A-Z_\d]+", given)
    ):
        script.assign(given, rest[1])
    for part in given.split(",") if option == "--export" else [given]:
        if found := _ASSIGNMENT.fullmatch(part):
            script.assign(found[1], found[2])
