"""Splitting a shell script into commands and words. Nothing is run."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(?!=\d)(.*)", re.S)
"""The name, a plus if it appends, and the value. A package's ``torch==2.8`` is no assignment."""

_MOST_PARTS = 256
"""How much of a word one match takes, since a pattern needs memory for every repetition."""
# shlex knows neither substitutions nor here-documents, and ends a line at `a#b`.
_PART = (
    r"""[^\s;&|()<>'"`\\$]+|\$(?![({])|\\[\s\S]?"""
    r"""|'[^']*'|"[^"`\\$]*(?:\$(?![({])[^"`\\$]*){0,8}\""""
    r"|(?<=[=/:_-])<[\w .:/-]+>"  # A placeholder, as in `PORT=<port>`, is no redirection.
)
_PLAIN = re.compile(f"(?:{_PART}){{0,{_MOST_PARTS}}}")
_TOKEN = re.compile(
    r"(?:[^\S\n]+|\\\n)*(?:#.*)?(?:(?P<end>[\n)]|\Z|\((?!\()|;;?|&(?!>)&?|\|[|&]?)"
    rf"|(?:(?P<redirect>\d*(?:<<<|<<-?|&?>>?[&|]?|<&?))[ \t]*)?(?P<word>{_PLAIN.pattern}))"
)
_OPENERS = ("'", '"', "`", "$", "(")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "(": ")", "$(": ")", "${": "}"}
_HEREDOC = r"""<<-?\s*['"\\]?(?P<mark>[A-Za-z_]\w*)['"]?[^\n]*\n.*?(?:^(?P=mark)$|\Z)"""
# What can open or close something, by the closer of the innermost construct.
_INSIDE = {
    "'": re.compile("'"),
    "`": re.compile(r"\\.|`", re.S),
    '"': re.compile(r'\\.|["`]|\$[({]', re.S),
    "}": re.compile(r'\\.|["`}]|\$[({]', re.S),
    ")": re.compile(rf"""\\.|(?<=\s)#[^\n]*|{_HEREDOC}|\$[({{]|['"`()]""", re.S | re.M),
}


class Unreadable(Exception):
    """A quote or a bracket is never closed, or the script expands without end."""


class _Unclosed(Unreadable):
    def __init__(self, at: int) -> None:
        self.at = at
        """The position of the quote or the bracket."""


@dataclass
class Command:
    """A simple command, whose words are as they were written, with their quotes."""

    words: list[str] = field(default_factory=list)
    end: str = ""
    """The operator that follows it."""
    stdin: str = ""
    """A here-document or a here-string, as one word."""
    stdout: str = ""
    mark: str = ""
    """The word after ``<<``, which names the line that ends its here-document."""

    @property
    def last_line(self) -> str:
        """The line that ends its here-document."""
        return re.sub(r"""['"\\]""", "", self.mark)


def commands(text: str) -> Iterator[Command]:
    """Yield a script's simple commands. Keywords such as ``if`` are left among the words."""
    at = 0
    while at < len(text):
        line, at = _line(text, at)
        for command in line:
            if command.mark:
                command.stdin, at = _heredoc(text, at, command)
        yield from line


def commands_of_a_line(line: str) -> list[Command]:
    """Return the commands of one line, in which a quote or a bracket that stays open is text."""
    return _line(line, 0, is_forgiving=True)[0]


def function_body(rest: Iterator[Command]) -> list[Command]:
    """Take the commands from a function's ``{`` to its ``}``."""
    body, depth = [], 0
    for command in rest:
        body.append(command)
        depth += command.words.count("{") - command.words[:1].count("}")
        if command.words and depth <= 0:
            break
    return body


def program_of(word: str) -> str:
    """Return the name of the program that a word calls, such as mpiexec for bin/mpiexec.hydra."""
    return word.rpartition("/")[2].removesuffix(".hydra")


def _line(text: str, at: int, is_forgiving: bool = False) -> tuple[list[Command], int]:
    """Return the commands up to the first newline outside quotes, and the position after it."""
    line, command = [], Command()
    while token := _TOKEN.match(text, at):
        end, redirect, word = token.groups()
        at = token.end()
        if end is not None:
            command.end = end or "\n"
            if command.words or command.mark or command.end != "\n":
                line.append(command)
            if command.end == "\n":
                break
            command = Command()
            continue
        if text.startswith(_OPENERS, at) or len(word) >= _MOST_PARTS:
            try:
                at = _end_of_word(text, token.start("word"))
            except _Unclosed as unclosed:
                if not is_forgiving:
                    raise
                text, at = _escaped_from(text, unclosed.at), token.start()
                continue
            word = text[token.start("word") : at]
        if redirect is None:
            command.words.append(word)
        elif redirect in ("<<", "<<-"):
            command.mark = word
        elif redirect == "<<<":
            command.stdin = word
        elif redirect in (">", ">>"):
            command.stdout = word
    return line, at


def _escaped_from(line: str, at: int) -> str:
    """Escape a character, and all the later ones like it, so that none is tried again."""
    plain, escaped = line[at], f"\\{line[at]}"
    parts = line[at:].split("\\\\")  # An escaped backslash escapes nothing.
    return line[:at] + "\\\\".join(p.replace(escaped, plain).replace(plain, escaped) for p in parts)


def _heredoc(text: str, at: int, command: Command) -> tuple[str, int]:
    """Return the document that starts here as a quoted word, and where the script goes on."""
    end = re.compile(rf"(?m)^{re.escape(command.last_line)}$|\Z").search(text, at)
    assert end is not None
    body = text[at : end.start()]
    if command.last_line != command.mark:
        return shlex.quote(body), end.end()
    escapes = {'"': r"\"", r"\"": r"\\\""}
    return '"' + re.sub(r'\\.|"', lambda one: escapes.get(one[0], one[0]), body) + '"', end.end()


def _end_of_word(text: str, at: int) -> int:
    start = at
    while plain := _PLAIN.match(text, at):
        at = plain.end()
        if len(plain[0]) >= _MOST_PARTS:
            continue
        is_bracketed = text.startswith("(", at) and (at == start or text[at - 1] == "=")
        if not is_bracketed and not text.startswith(("'", '"', "`", "$"), at):
            break
        at = end_of_construct(text, at)
    return at


def end_of_construct(text: str, at: int) -> int:
    """Return the position after the quotes or brackets that open at ``at``."""
    opener = text[at : at + 2] if text[at] == "$" else text[at]
    closers, inside = [_CLOSERS[opener]], at + len(opener)
    at = inside
    while closers:
        if (found := _INSIDE[closers[-1]].search(text, at)) is None:
            raise _Unclosed(inside - 1)
        at = found.end()
        if found[0] == closers[-1]:
            closers.pop()
        elif found[0] in _CLOSERS:
            closers.append(_CLOSERS[found[0]])
    return at
