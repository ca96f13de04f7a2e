"""Following a job script through its variables, shells and launchers, to what it starts.

The order of expansion is what matters. A variable such as SLURM_NODEID differs by task only if a
shell that ``srun`` has started expands it. Whatever cannot be followed is marked as in doubt.
"""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from distcompat.doctor.pasted import allocation, shell
from distcompat.doctor.pasted.allocation import SPREADERS, Allocation
from distcompat.doctor.pasted.expansion import BETWEEN, UNKNOWN, Expander
from distcompat.doctor.pasted.shell import ASSIGNMENT, Command, Unreadable, program_of
from distcompat.doctor.pasted.starts import (
    ITSELF,
    LOCAL_INDEX,
    LOOPBACK,
    MARKS,
    OWN_HOST,
    PER_TASK,
    SUBMITTERS,
    WITHIN_A_NODE,
    Place,
    Start,
    Starts,
)

_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "tune run": "torchrun",
    "accelerate launch": "accelerate",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
}
_SHELLS = ("bash", "sh", "zsh", "dash")
_REMOTE = ("ssh", "rsh", "pbs_tmrsh", "blaunch", "qrsh", "pdsh", "clush", "parallel", "xargs")
_SUBMITTING = ("sbatch", "qsub", "bsub")
_FOLLOWED = {*SPREADERS, *_SHELLS, *_REMOTE, *_SUBMITTING}
_ON_THIS_NODE = (
    *("time", "exec", "nohup", "timeout", "stdbuf", "numactl", "taskset", "nice", "nsys", "env"),
    *("singularity", "apptainer", "shifter", "singularity_wrapper"),
    *("uv", "conda", "poetry", "pixi", "distcompat"),
)
_START_NOTHING = (
    *("echo", "printf", "which", "type", "command", "pip", "pkill", "grep", "module", "cd"),
    *("source", "tee", "sleep", "nvidia-smi", "rocm-smi", "tensorboard"),
)
_NAMING_OPTIONS = ("-J", "--job-name", "-p", "--partition", "-n", "--name", "--container-name")
"""The options whose values are names, which may well be "deepspeed" or "parallel"."""
_SSH_OPTIONS_WITH_A_VALUE = ("-o", "-p", "-i", "-l", "-F", "-J", "-L", "-R")
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_OPENING = ("if", "case", "for", "while", "until", "select", "{")
_KEYWORDS = (*_OPENING, "then", "else", "elif", "do", "!", "time")
_LOOPS = ("for", "while", "until", "select")
_NODE_COUNTS = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "PBS_NUM_NODES")
_CHANGE = re.compile(r"(?<![\w$-])([A-Za-z_]\w*)(?:\+\+| ?[+-]?=)|\+\+([A-Za-z_]\w*)")
_PYTHON = re.compile(r"python[\d.]*|.*\.py|distcompat")
_LONGEST_SCRIPT, _MOST_CHARACTERS = 1 << 17, 1 << 21
_MOST_BLOCKS, _MOST_STARTS = 64, 256


@dataclass
class _Reading:
    """What all the shells of one script share."""

    starts: Starts
    files: dict[str, str] = field(default_factory=dict)
    """What the script has written from here-documents, by name."""
    functions: dict[str, list[Command]] = field(default_factory=dict)
    characters: int = 0

    def spend(self, characters: int) -> None:
        self.characters += characters + 1
        if self.characters > _MOST_CHARACTERS or len(self.starts.found) > _MOST_STARTS:
            raise Unreadable


def follow(script: str) -> Starts:
    """Return what a script starts, or nothing if it cannot be read to its end."""
    # Whatever was pasted above the script's header, such as `cat job.sh`, is no part of it.
    header = re.search(r"(?m)<<|^#(?:!|SBATCH|PBS|BSUB)", script)
    if header and header[0] != "<<":
        script = script[header.start() :]
    reading = _Reading(Starts(job=allocation.asked_for(script)))
    try:
        _Shell(reading, Place(reading.starts.job), {}).read(script)
    except (Unreadable, RecursionError):
        return Starts(is_unreadable=True)
    return reading.starts


class _Shell:
    """One shell process: the script's own, or one that it starts."""

    def __init__(self, reading: _Reading, place: Place, exported: dict[str, str]) -> None:
        self._reading, self._starts, self._place = reading, reading.starts, place
        self._values, self._exported = dict(exported), set(exported)
        self._blocks: list[tuple[str, set[str]]] = []
        """The open branches, loops and braces, each with the variables that it has set."""
        self._changes: Counter[str] = Counter()
        self._expander = Expander(self._variable, self._output, reading.spend)

    def read(self, script: str) -> None:
        if len(script) > _LONGEST_SCRIPT:
            raise Unreadable
        self._reading.spend(len(script))
        self._changes.update(first or second for first, second in _CHANGE.findall(script))
        self._read_commands(shell.commands(script))

    def _read_commands(self, commands: Iterator[Command]) -> None:
        is_conditional, previous_end = False, "\n"
        for command in commands:
            self._reading.spend(len(command.words))
            if self._defines_a_function(command, commands):
                continue
            # The braces after a test are a branch, as in `[ -n "$A" ] && { ...; }`.
            words = command.words
            if is_conditional and words[:1] == ["{"]:
                words = ["if", *words[1:]]
            words = self._without_keywords(words)
            if len(self._blocks) > _MOST_BLOCKS:
                raise Unreadable
            if words[:1] == ["exit"] and not self._blocks and previous_end in ("\n", ";"):
                return
            previous_end = command.end
            if is_conditional:
                self._blocks.append(("if", set()))
            self._read_command(replace(command, words=words))
            if is_conditional:
                self._close_block()
            if command.end == ";;":
                self._forget_block()
            is_a_test = bool(re.match(r"\[|test$|\(\(", "".join(words[:1]))) or "]]" in words
            goes_on = command.end == "&&" and (is_a_test or is_conditional)
            is_conditional = command.end == "||" or goes_on

    def _defines_a_function(self, command: Command, rest: Iterator[Command]) -> bool:
        """Keep a function's body, which is taken from ``rest``, for when it is called."""
        match command.words:
            case ["function", name, *start]:
                pass
            case [name] if command.end == "(" and name not in _KEYWORDS:
                start = []
            case _:
                return False
        first = replace(command, words=start)
        self._reading.functions[name] = shell.function_body(itertools.chain([first], rest))
        return True

    def _call(self, name: str, place: Place) -> None:
        body = self._reading.functions.pop(name)  # A function may wrap the command of its name.
        with self._at(place):
            self._read_commands(iter(body))
        self._reading.functions[name] = body

    @contextlib.contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        outer, self._place = self._place, place
        yield
        self._place = outer

    def _without_keywords(self, words: list[str]) -> list[str]:
        for at, word in enumerate(words):
            if word in _OPENING:
                self._blocks.append((word, set()))
                if word in ("for", "select", "case"):
                    self._assign("".join(words[at + 1 : at + 2]), UNKNOWN)
                    return []
            elif word in ("else", "elif"):
                self._forget_block()
            elif word in ("fi", "esac", "done", "}"):
                self._close_block()
            elif word not in ("then", "do", "!"):
                return words[at:]
        return []

    def _forget_block(self) -> None:
        for _, names in self._blocks[-1:]:
            self._values |= dict.fromkeys(names, UNKNOWN)

    def _close_block(self) -> None:
        if self._blocks and self._blocks[-1][0] != "{":
            self._forget_block()
        del self._blocks[-1:]

    def _assign(self, name: str, value: str) -> None:
        self._values[name] = value
        for _, names in self._blocks:
            names.add(name)

    def _variable(self, name: str, default: str | None) -> str:
        place = self._place
        if name in self._values:
            may_count_up = self._changes[name] > 1 and self._is_in_a_loop
            return UNKNOWN if may_count_up else self._values[name] or default or ""
        if name in _NODE_COUNTS:
            is_the_jobs = not place.spreader or place.step.nodes == place.job.nodes
            return str(place.job.nodes) if place.job.nodes and is_the_jobs else UNKNOWN
        if name in ("0", "BASH_SOURCE"):
            return ITSELF
        if place.spreader and name in WITHIN_A_NODE:
            return LOCAL_INDEX
        if place.spreader and name == "SLURMD_NODENAME":
            return OWN_HOST
        # In a task, the launch node is the one where srun ran, which is a node of the job.
        if place.spreader and name in (*PER_TASK, "SLURM_LAUNCH_NODE_IPADDR"):
            return UNKNOWN
        if name in SUBMITTERS and default and not LOOPBACK.fullmatch(default):
            return UNKNOWN
        return MARKS.get(name, UNKNOWN)

    def _output(self, command: str) -> str:
        if command.startswith("("):  # Arithmetic.
            names = re.findall(r"[A-Za-z_]\w*", command)
            values = {self._variable(name, None) for name in names}
            early = values.intersection(map(MARKS.get, PER_TASK))
            return min(early) if early and not self._place.spreader else UNKNOWN
        if program := re.fullmatch(r"which (\w+)", command):
            return program[1]
        if self._place.spreader and re.match(r"\s*hostname\b", command):
            return OWN_HOST
        if "wc -l" in command and re.search("PBS_NODEFILE|show hostname", command):
            return str(self._place.job.nodes or UNKNOWN)
        return ITSELF if re.search(r"\$\{?(0|BASH_SOURCE)", command) else UNKNOWN

    @property
    def _is_in_a_loop(self) -> bool:
        return any(kind in _LOOPS for kind, _ in self._blocks)

    def _read_command(self, command: Command) -> None:
        words, expander = command.words, self._expander
        if words and words[0] in _DECLARING:
            for word in words[1:]:
                name = self._read_assignment(word) or word
                if words[0] == "export" or "-x" in words:
                    self._exported.add(name)
            return
        count = next((n for n, word in enumerate(words) if not ASSIGNMENT.match(word)), len(words))
        if words and count == len(words):
            for word in words:
                self._read_assignment(word)
            return
        variables = {name: self._values.get(name, UNKNOWN) for name in self._exported}
        self._reading.spend(len(variables))
        for name, _, value in (word.partition("=") for word in words[:count]):
            variables[name] = expander.value(value)
        is_in_a_branch = any(kind in ("if", "case") for kind, _ in self._blocks)
        place = replace(
            self._place,
            is_sure=self._place.is_sure and not (is_in_a_branch and self._place.spreader),
            is_in_a_branch=self._place.is_in_a_branch or is_in_a_branch,
            is_in_a_loop=self._place.is_in_a_loop or self._is_in_a_loop,
            is_in_background=self._place.is_in_background or command.end == "&",
        )
        words, stdin = expander.words(words[count:]), expander.value(command.stdin)
        match words:
            case [] | ["tee", *_] if not stdin:
                # This ends a block or a pipe, which may go to the background.
                self._starts.may_start_more |= command.end == "&"
            case ["unset" | "let" | "read" | "mapfile", *names]:
                for name in names:
                    self._assign(re.split(r"\W", name)[0], UNKNOWN)
                if words[0] == "read" and "-d" in names and stdin:
                    self._assign(names[-1], stdin)
            case ["cat" | "tee", *names] if stdin:
                name = program_of(expander.value(command.stdout) or "".join(names[-1:]))
                if name.strip(UNKNOWN):
                    self._reading.files[name] = self._reading.files.get(name, "") + stdin
            case ["eval", *rest]:
                with self._at(place):
                    self.read(" ".join(rest))
            case [name, *arguments] if name in self._reading.functions:
                # Its arguments are not followed into it, and may be a command that it runs.
                self._starts.may_start_more |= self._first_known(arguments) < len(arguments)
                self._call(name, place)
            case [name, *_] if name not in _START_NOTHING:
                before = len(self._starts.found)
                self._run(words, stdin, variables, place)
                if command.end == "&" and not any(s.launcher for s in self._starts.found[before:]):
                    self._starts.may_start_more = True

    def _read_assignment(self, word: str) -> str | None:
        if (found := ASSIGNMENT.fullmatch(word)) is None:
            return None
        name, appends, value = found[1], found[2], self._expander.value(found[3])
        if appends:
            joint = BETWEEN if found[3].startswith("(") else ""
            value = self._variable(name, None) + joint + value
        self._assign(name, value)
        return name

    def _run(self, words: list[str], stdin: str, variables: dict[str, str], place: Place) -> None:
        """Follow a command through its wrappers, to a launcher, a shell or a Python program."""
        at = self._first_known(words)
        if at and program_of(words[0]) not in _ON_THIS_NODE:
            place = replace(place, is_sure=place.is_sure and bool(place.spreader), is_wrapped=True)
        if at == len(words):
            self._starts.runs_other_scripts |= words[0].endswith(".sh")
            return
        variables = variables | _assigned_in(words[:at])
        name, rest = program_of(words[at]), words[at + 1 :]
        if name in SPREADERS:
            self._spread(name, rest, stdin, variables, place)
        elif name in _REMOTE:
            self._log_in(name, rest, stdin, place)
        elif name in _SUBMITTING:
            script = _value_of("--wrap", rest) or self._script_in(["", *rest[-1:]], stdin)
            job = allocation.asked_for(script, " ".join(word for word in rest if " " not in word))
            self._starts.may_start_more |= not script
            _Shell(self._reading, Place(job), variables).read(script)
        elif name in _SHELLS or name in self._reading.files:
            inner = replace(place, has_own_shell=bool(place.spreader))
            if script := self._script_in(words[at:], stdin):
                _Shell(self._reading, inner, variables).read(script)
            else:
                self._starts.runs_other_scripts = True
                self._starts.found.append(Start("", rest, {}, replace(place, is_wrapped=True)))
        else:
            self._starts.found.append(Start(*_launcher_in(words[at:]), variables, place))

    def _spread(
        self, name: str, words: list[str], stdin: str, variables: dict[str, str], place: Place
    ) -> None:
        """Follow the words after ``srun``, ``mpiexec`` or their like."""
        self._starts.uses_other_nodes = True
        self._starts.may_start_more |= place.is_in_background or place.is_in_a_branch
        self._starts.may_start_more |= not place.is_sure
        self._starts.may_start_more |= any(ITSELF in word for word in words)
        at = self._first_known(words)
        options = words[:at]
        # A word that no option comes before is a program, or a variable with further options.
        loose = [
            word
            for before, word in zip(["", *options], options, strict=False)
            if not word.startswith("-") and not re.fullmatch(r"-[^=]*", before)
        ]
        is_legible = UNKNOWN not in loose[:1] and ":" not in words
        task = replace(
            place,
            spreader=name,
            step=place.job.of_a_step(name, " ".join(options), is_legible),
            is_sure=place.is_sure and not place.spreader,
            is_wrapped=bool(loose) or any(word.endswith(".sh") for word in options),
        )
        if words[at:]:
            self._run(words[at:], stdin, variables | _assigned_in(options), task)
        elif loose:
            self._starts.found.append(Start("", words[words.index(loose[0]) :], {}, task))

    def _log_in(self, name: str, words: list[str], stdin: str, place: Place) -> None:
        """Follow the words after ``ssh``, which a shell on the other host reads again."""
        self._starts.uses_other_nodes = self._starts.may_start_more = True
        if name == "ssh":
            while words and words[0].startswith("-"):
                words = words[2:] if words[0] in _SSH_OPTIONS_WITH_A_VALUE else words[1:]
            task = replace(place, spreader=name, step=Allocation(1, 1), has_own_shell=True)
            _Shell(self._reading, task, {}).read(" ".join(words[1:]) or stdin)

    def _script_in(self, words: list[str], stdin: str) -> str:
        """Return what a shell with these words reads, or nothing for a file that is not here."""
        operands = [word for word in words[1:] if not word.startswith("-") and word != "pipefail"]
        if any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in words[1:4]):
            return "".join(operands[:1])
        files = self._reading.files
        named = (
            files[name] for name in map(program_of, [*words[:1], *operands[:1]]) if name in files
        )
        return next(named, "" if operands else stdin)

    def _first_known(self, words: list[str]) -> int:
        """Return the position of the first word that `_run` can follow, or else the length."""
        for at, (before, word) in enumerate(zip(["", *words], words, strict=False)):
            name = program_of(word)
            if word.startswith("-") or "=" in word or before in _NAMING_OPTIONS:
                continue
            if name in _FOLLOWED or name in self._reading.files or _PYTHON.fullmatch(name):
                return at
            if _launcher_in(words[at : at + 2])[0]:
                return at
        return len(words)


def _launcher_in(words: list[str]) -> tuple[str, list[str]]:
    """Return the launcher that these words call, which is empty for none, and its arguments."""
    start = 0
    if program_of(words[0]).startswith("python"):  # As in `python -u -m torch.distributed.run`.
        start = next((at for at, word in enumerate(words) if at and word[:1] != "-"), 0)
    for end in (start + 2, start + 1):
        if launcher := _LAUNCHERS.get(
            " ".join([program_of(words[start]), *words[start + 1 : end]])
        ):
            return launcher, words[end:]
    return "", words[1:]


def _assigned_in(options: list[str]) -> dict[str, str]:
    """Return the variables in ``env A=1``, ``-x A=1`` or ``--export=ALL,A=1,B=2``."""
    parts = (part for word in options for part in re.sub(r"^-[^=]*=", "", word).split(","))
    return {found[1]: found[3] for found in map(ASSIGNMENT.fullmatch, parts) if found}


def _value_of(option: str, words: list[str]) -> str:
    for before, word in zip(["", *words], words, strict=False):
        if before == option or word.startswith(f"{option}="):
            return word.removeprefix(f"{option}=")
    return ""
