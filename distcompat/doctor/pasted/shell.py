"""Splitting a shell script into commands, and expanding their words as bash would. Nothing is run.

What only a run could tell stays in the text as one private character, such as `UNKNOWN`. So it
survives being put into a variable, or being read again by ``bash -c``.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

UNKNOWN = "\ue000"
BETWEEN = "\x1f"
"""Separates an array's items, and the words that an expansion has made."""
_QUOTES = "\x1e"
"""Keeps an empty word that was quoted."""

_TOKEN = re.compile(
    r"[^\S\n]+|\\\n|#.*|(?P<redirect>\d*(?:<<<|<<-?|&?>>?[&|]?|<&?))[ \t]*"
    r"|(?P<end>[\n)]|\((?!\()|;;?|&&?|\|[|&]?)"
)
_PLAIN = re.compile(r"""(?:[^\s;&|()<>'"`\\$]|\$(?![({])|\\.?)*""", re.S)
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
_PIECE = re.compile(r"""\\.?|\$(?:[A-Za-z_]\w*|[\d@*#?!$({])|['"`]|[^\\$'"`]+|\$""", re.S)
_BRACED = re.compile(r"(\w+)(?:\[[@*]\])?(?::?[-=](.*)|:?\?.*)?", re.S)


class Unreadable(Exception):
    """A quote or a bracket is never closed, or the script expands without end."""


@dataclass
class Command:
    """A simple command, whose words are as they were written, with their quotes."""

    words: list[str] = field(default_factory=list)
    end: str = ""
    """The operator that follows it."""
    stdin: str = ""
    """A here-document or a here-string, as one word."""
    stdout: str = ""


def commands(text: str) -> Iterator[Command]:
    """Yield the simple commands in order. Keywords such as ``if`` are left among the words."""
    at, line, marks = 0, [Command()], list[tuple[Command, str]]()
    text += "\n"
    while at < len(text):
        token, command = _TOKEN.match(text, at), line[-1]
        start = token.end() if token else at
        at = start if token and not token["redirect"] else _end_of_word(text, start)
        word = text[start:at]
        if token is None:
            command.words.append(word)
        elif token["redirect"] in ("<<", "<<-"):
            marks.append((command, word))
        elif token["redirect"] == "<<<":
            command.stdin = word
        elif token["redirect"] in (">", ">>"):
            command.stdout = word
        elif token["end"]:
            command.end = token["end"]
            line.append(Command())
        if token and token["end"] == "\n":
            for reader, mark in marks:
                reader.stdin, at = _heredoc(text, at, mark)
            yield from (one for one in line if one.words or one.end not in ("", "\n"))
            line, marks = [Command()], []


def function_body(rest: Iterator[Command]) -> list[Command]:
    """Take the commands from a function's ``{`` to its ``}``."""
    body, depth = [], 0
    for command in rest:
        body.append(command)
        depth += command.words.count("{") - command.words[:1].count("}")
        if command.words and depth <= 0:
            break
    return body


def _heredoc(text: str, at: int, mark: str) -> tuple[str, int]:
    """Return the document that starts here as a quoted word, and where the script goes on."""
    bare = re.sub(r"""['"\\]""", "", mark)
    end = re.compile(rf"(?m)^{re.escape(bare)}$|\Z").search(text, at)
    assert end is not None
    body = text[at : end.start()]
    if bare != mark:
        return shlex.quote(body), end.end()
    escapes = {'"': r"\"", r"\"": r"\\\""}
    return '"' + re.sub(r'\\.|"', lambda one: escapes.get(one[0], one[0]), body) + '"', end.end()


def _end_of_word(text: str, at: int) -> int:
    start = at
    while plain := _PLAIN.match(text, at):
        at = plain.end()
        is_bracketed = text.startswith("(", at) and (at == start or text[at - 1] == "=")
        if not is_bracketed and not text.startswith(("'", '"', "`", "$"), at):
            break
        at = _end_of_construct(text, at)
    return at


def _end_of_construct(text: str, at: int) -> int:
    """Return the position after the quotes or brackets that open at ``at``."""
    opener = text[at : at + 2] if text[at] == "$" else text[at]
    closers, at = [_CLOSERS[opener]], at + len(opener)
    while closers:
        if (found := _INSIDE[closers[-1]].search(text, at)) is None:
            raise Unreadable
        at = found.end()
        if found[0] == closers[-1]:
            closers.pop()
        elif found[0] in _CLOSERS:
            closers.append(_CLOSERS[found[0]])
    return at


@dataclass
class Expander:
    """Expands variables and removes quotes, with the help of whoever knows the values."""

    variable: Callable[[str, str | None], str]
    """A function from a name, and the default in ``${name:-default}``, to the value."""
    output: Callable[[str], str]
    """A function that gives what ``$(command)`` prints."""
    spend: Callable[[int], None]
    """A function that counts the characters of each step, and may raise `Unreadable`."""

    def words(self, written: list[str]) -> list[str]:
        made = (word for one in written for word in self._expanded(one).split(BETWEEN))
        return [word.replace(_QUOTES, "") for word in made if word]

    def value(self, written: str) -> str:
        """Expand a word that is not split: an assignment's value, or a here-document."""
        if written.startswith("("):
            items = (word for one in commands(written[1:-1]) for word in one.words)
            return BETWEEN.join(self.words(list(items)))
        return self._expanded(written, splits=False).replace(_QUOTES, "").replace(BETWEEN, " ")

    def _expanded(self, written: str, splits: bool = True) -> str:
        at, is_quoted, made = 0, False, []
        while piece := _PIECE.match(written, at):
            text, start, at = piece[0], at, piece.end()
            if text == '"':
                text, is_quoted = _QUOTES, not is_quoted
            elif text == "'" and not is_quoted:
                at = _end_of_construct(written, start)
                text = _QUOTES + written[start + 1 : at - 1]
            elif text == "\\\n":
                text = ""
            elif text[0] == "\\" and (not is_quoted or text[1:] in '$`"\\'):
                text = text[1:]
            elif text[0] in "$`" and text != "$":
                if text in _CLOSERS:
                    at = _end_of_construct(written, start)
                text = self._substituted(written[start:at])
                if splits and not is_quoted:
                    text = re.sub(r"\s+", BETWEEN, text)
            self.spend(len(text))
            made.append(text)
        return "".join(made)

    def _substituted(self, text: str) -> str:
        if text.startswith("${"):
            if (found := _BRACED.fullmatch(text[2:-1])) is None:
                return UNKNOWN
            value = self.variable(found[1], found[2] and self.value(found[2]))
            return value.replace(BETWEEN, " ") if text.endswith("[*]}") else value
        if text.startswith(("$(", "`")):
            command = text.removeprefix("$")[1:-1]
            if re.match(r"\s*cat\s*<<", command):
                return self.value(next(commands(command)).stdin)
            return self.output(command)
        return self.variable(text[1:], None)
