"""The variables that a job script sets, and the launcher that it names.

Every line counts, whether or not a run would reach it, and a damaged line spoils no other. That is
why this is apart from `following`, which must give up wherever it cannot be sure of the order.
"""

import itertools
import re

from distcompat.doctor.checks import privacy
from distcompat.doctor.pasted import expansion, shell
from distcompat.doctor.pasted.shell import ASSIGNMENT, Command, Unreadable

_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=][^{}]*)?\})")
_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^{}]*)\}")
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
_MAY_MATTER = re.compile("|".join(["[=$]", "<<", "set", "env", *_NESTING, *_LAUNCHERS]))
_MARK = re.compile(r"""["'\\]?[A-Za-z_]""")
_READS_A_SCRIPT = re.compile(r"\b(bash|sh|sbatch|qsub)\b")
_BEYOND_DOUBLE_QUOTES = re.compile(r"['`\\]|\$(?:[(#]|\{(?!\w+\}))")
_ORDINARY_NAMES = ("RANK", "WORLD_SIZE")  # A script's own variable may be called so.
_COMPUTED = "$(...)"
"""Stands for the result of a command or of arithmetic."""

# Variables that name each other can double in size with every line.
_MOST_GROWTH, _DEEPEST = 8192, 3
_MOST_COMMANDS, _MOST_VALUES = 1 << 20, 64 << 20


class TooLarge(Exception):
    """The script expands past a limit, which the message names."""


class Settings:
    """Collects the variables and the launcher of a script, as `job_script.Script` holds them."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.uncertain: set[str] = set()
        self.launcher: str | None = None
        self._branches = self._size_of_values = 0
        self._size_of_commands = 0
        """The characters of the commands that were read out of variables and quotes."""

    def read(self, script: str) -> None:
        """Read a script, with those of its here-documents that a shell or a scheduler reads."""
        script = script.replace("\\\n", " ")
        script = re.sub(r"(?m)^#(?:PBS -v |SBATCH --export=)(\S+).*", r": --export=\1", script)
        lines = iter(script.split("\n"))
        for line in lines:
            for command in self._read_line(line, ()):
                # In a line of Python, `1 << 20` opens no here-document.
                if _MARK.match(command.mark) and not _READS_A_SCRIPT.search(line):
                    for skipped in lines:
                        if skipped == command.last_line:
                            break

    def _read_line(self, line: str, origins: tuple[str, ...]) -> list[Command]:
        """Read the commands of one line, and return them.

        ``origins`` has the words out of which this line was read, outermost first.
        """
        commands = shell.commands_of_a_line(line) if _MAY_MATTER.search(line) else []
        has_an_array = "=(" in line
        for command in commands:
            words = command.words
            if words and words[0] in _KEYWORDS:
                words = list(itertools.dropwhile(_KEYWORDS.__contains__, words))
            if words:
                self._read_words([_unquoted(word) for word in words], origins)
            if has_an_array:
                self._read_arrays(words, origins)
        return commands

    def _read_arrays(self, written: list[str], origins: tuple[str, ...]) -> None:
        """Read each array as a command, since it often holds a launcher or its options."""
        for at, word in enumerate(written):
            if (found := ASSIGNMENT.match(word)) and found[3].startswith(("(", "\\(")):
                self._assign(found[1], _COMPUTED)
                is_closed = found[3].startswith("(")
                items = (
                    found[3][1:-1] if is_closed else " ".join([found[3][2:], *written[at + 1 :]])
                )
                if len(origins) < _DEEPEST:
                    self._read_line(items, (*origins, word))
                if not is_closed:
                    return

    def _read_words(self, words: list[str], origins: tuple[str, ...]) -> None:
        if words[0] in _NESTING:
            self._branches = max(0, self._branches + _NESTING[words[0]])
        is_exported = not all(map(ASSIGNMENT.match, words))
        is_arithmetic, start = "-i" in words[1:2], 0
        for word in words:
            if found := ASSIGNMENT.match(word):
                value = f"${{{found[1]}}}{found[3]}" if found[2] else found[3]
                self._assign(found[1], _COMPUTED if is_arithmetic else value, is_exported)
            elif word not in _SETTERS and not word.startswith("-"):
                break
            start += 1
        name, *rest = words[start:] or [""]
        if name == "unset" and self.launcher is None:  # Afterwards, the job has had them.
            for variable in rest:
                self.variables.pop(variable, None)
        elif name == "setenv" and rest:
            self._assign(rest[0], " ".join(rest[1:]))
        elif name and name not in ("echo", "printf", "which", "type", "unset"):
            self._read_command(words[start:], origins)

    def _read_command(self, words: list[str], origins: tuple[str, ...]) -> None:
        for index, word in enumerate(words):
            self.launcher = _LAUNCHERS.get(shell.program_of(word), self.launcher)
            if word.startswith("-"):
                self._read_option(word, words[index + 1 : index + 3])
            if len(origins) == _DEEPEST or word in origins:
                continue
            # A command in a variable, or one for `bash -c` or `env`.
            inner = self._expanded(word)
            if inner != word or words[index - 1] in ("-c", "-lc"):
                self._size_of_commands += len(inner)
                if self._size_of_commands > _MOST_COMMANDS:
                    raise TooLarge(f"{_MOST_COMMANDS >> 20} MiB of commands")
                self._read_line(inner, (*origins, word))
            elif index and word == "env":
                self._read_words(words[index:], (*origins, ""))
                return

    def _read_option(self, word: str, rest: list[str]) -> None:
        """Read a variable from ``--env A=1``, ``--export=ALL,A=1,B=2`` or ``-genv A 1``."""
        option, equals, joined = word.partition("=")
        if option not in _ENV_OPTIONS or not (equals or rest):
            return
        given = joined if equals else rest[0]
        has_two_words = not equals and len(rest) == 2 and option.endswith("env")
        if has_two_words and re.fullmatch(r"[A-Z_\d]+", given):
            self._assign(given, rest[1])
        for part in given.split(",") if option == "--export" else [given]:
            if found := ASSIGNMENT.fullmatch(part):
                self._assign(found[1], found[3])

    def _assign(self, name: str, value: str, is_exported: bool = True) -> None:
        value = self._expanded(value)
        if value == _COMPUTED and privacy.is_secret(name):
            value = ""  # Or else every computed value would be hidden, as a copy of this secret.
        own_default = (found := _DEFAULT.fullmatch(value)) and found[1] == name and found[2]
        self._size_of_values += len(value) - len(self.variables.get(name, ""))
        if self._size_of_values > _MOST_VALUES:
            raise TooLarge(f"{_MOST_VALUES >> 20} MiB of values")
        self.variables[name] = own_default or value
        if self._branches or own_default or (not is_exported and name in _ORDINARY_NAMES):
            self.uncertain.add(name)
        else:
            self.uncertain.discard(name)

    def _expanded(self, value: str) -> str:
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


def _unquoted(word: str, depth: int = 0) -> str:
    """Return a word without its quotes. References stay, and what is computed is `_COMPUTED`."""
    if not _BEYOND_DOUBLE_QUOTES.search(word):
        return word.replace('"', "")

    def substituted(text: str, _is_quoted: bool) -> str:
        if text.startswith(("$(", "`", "$#", "${#")) or depth == _DEEPEST:
            return _COMPUTED
        return f"${{{_unquoted(text[2:-1], depth + 1)}}}" if text.startswith("${") else text

    try:
        return "".join(expansion.pieces(word, substituted))
    except Unreadable:  # An apostrophe in a default, as in "${NAME:-it's}".
        return word
