"""Find the lines of a text that hold any of many known strings, at any size."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

Meant = TypeVar("Meant")

_IGNORED = b" \t\r\0'\"`"
_DIGITS = b"0123456789"
_LONGEST_GAP = 300
_WIDTHS = (8, 4)


def squeezed(text: str) -> bytes:
    """Drop what pasting changes: case, spaces, and quotes, whether straight or curly."""
    return text.encode("ascii", "ignore").lower().translate(None, _IGNORED)


def digest_of(flat: bytes) -> bytes:
    """Reduce a squeezed text to its distinct lines without their digits, which is far shorter."""
    return b"\n".join(set(flat.translate(None, _DIGITS).split(b"\n")))


class Sign(NamedTuple):
    """Parts of a message that must come in this order on one line."""

    parts: tuple[bytes, ...]

    @classmethod
    def of(cls, text: str) -> "Sign":
        return cls(tuple(map(squeezed, text.split(" ... "))))

    def is_in(self, line: bytes) -> bool:
        first, *others = self.parts
        start = line.find(first)
        while start >= 0:
            end = start + len(first)
            for part in others:
                at = line.find(part, end, end + _LONGEST_GAP + len(part))
                if at < 0:
                    break
                end = at + len(part)
            else:
                return True
            start = line.find(first, start + len(first))
        return False


class Finder(Generic[Meant]):
    """A search for over a thousand signs at once.

    A search for each in turn would take minutes on a large log, and nearly half of them have no
    word such as "error" by which to pick the lines. So the text's digest is first cut into words
    of 8 bytes. A sign of 15 bytes or more covers one of them wherever it lies, and is searched for
    only if such a part of it is among them. Words of 4 bytes do the same for shorter signs.
    """

    def __init__(self, signs: Iterable[tuple[Sign, Meant]]) -> None:
        self._by_anchor: dict[bytes, list[tuple[int, Sign, Meant]]] = {}
        for order, (sign, meant) in enumerate(signs):
            self._by_anchor.setdefault(max(sign.parts, key=len), []).append((order, sign, meant))
        self._short: set[bytes] = set()
        self._by_word: dict[int, dict[int, set[bytes]]] = {width: {} for width in _WIDTHS}
        for anchor in self._by_anchor:
            letters = digest_of(anchor)
            width = next((width for width in _WIDTHS if len(letters) >= 2 * width - 1), 0)
            for start in range(width):
                word = _words(letters[start:], width)[0]
                self._by_word[width].setdefault(word, set()).add(anchor)
            if not width:
                self._short.add(anchor)

    def in_lines(
        self, text: bytes, digest: bytes
    ) -> Iterator[tuple[int, list[tuple[Sign, Meant]]]]:
        """Yield the index of each line of a squeezed text that has signs, and those in order."""
        likely = (
            by_word[word]
            for width, by_word in self._by_word.items()
            for word in by_word.keys() & _words(digest, width)
        )
        anchors: dict[int, list[bytes]] = {}
        for anchor in self._short.union(*likely):
            if digest_of(anchor) not in digest:
                continue
            at = text.find(anchor)
            while at >= 0:
                anchors.setdefault(text.rfind(b"\n", 0, at) + 1, []).append(anchor)
                at = text.find(anchor, _end_of_line(text, at))
        index = counted = 0
        seen: dict[bytes, list[tuple[Sign, Meant]]] = {}  # Logs repeat their lines.
        for start in sorted(anchors):
            index, counted = index + text.count(b"\n", counted, start), start
            line = text[start : _end_of_line(text, start)]
            if (found := seen.get(line)) is None:
                signs = sorted(one for anchor in anchors[start] for one in self._by_anchor[anchor])
                found = seen[line] = [(sign, meant) for _, sign, meant in signs if sign.is_in(line)]
            if found:
                yield index, found


def _words(text: bytes, width: int) -> memoryview:
    return memoryview(text)[: len(text) // width * width].cast("Q" if width == 8 else "I")


def _end_of_line(text: bytes, at: int) -> int:
    end = text.find(b"\n", at)
    return len(text) if end < 0 else end
