"""Expanding the words of a shell script as bash would. Nothing is run.

What only a run could tell stays in the text as one private character, such as `UNKNOWN`. So it
survives being put into a variable, or being read again by ``bash -c``.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from distcompat.doctor.pasted.shell import commands, end_of_construct

UNKNOWN = "\ue000"
BETWEEN = "\x1f"
"""Separates an array's items, and the words that an expansion has made."""
_QUOTES = "\x1e"
"""Keeps an empty word that was quoted."""

_PIECE = re.compile(r"""\\.?|\$(?:[A-Za-z_]\w*|[\d@*#?!$({])|['"`]|[^\\$'"`]+|\$""", re.S)
_BRACED = re.compile(r"(\w+)(?:\[[@*]\])?(?::?[-=](.*)|:?\?.*)?", re.S)


def pieces(written: str, substituted: Callable[[str, bool], str], quote: str = "") -> Iterator[str]:
    """Yield a word's text piece by piece, with ``quote`` in place of its quotes.

    ``substituted`` gives the text for ``$name``, ``${...}``, ``$(...)`` or a command in backticks.
    It is also told whether that stands in double quotes.
    """
    at, is_quoted = 0, False
    while piece := _PIECE.match(written, at):
        text, start, at = piece[0], at, piece.end()
        if text == '"':
            text, is_quoted = quote, not is_quoted
        elif text == "'" and not is_quoted:
            at = end_of_construct(written, start)
            text = quote + written[start + 1 : at - 1]
        elif text == "\\\n":
            text = ""
        elif text[0] == "\\" and (not is_quoted or text[1:] in '$`"\\'):
            text = text[1:]
        elif text[0] in "$`" and text != "$":
            if text in ("`", "$(", "${"):
                at = end_of_construct(written, start)
            text = substituted(written[start:at], is_quoted)
        yield text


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
        def substituted(text: str, is_quoted: bool) -> str:
            value = self._substituted(text)
            return re.sub(r"\s+", BETWEEN, value) if splits and not is_quoted else value

        made = []
        for text in pieces(written, substituted, _QUOTES):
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
