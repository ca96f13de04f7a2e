"""The names and versions in a pasted text, whichever program printed them.

Nearly all print a label, a separator and a value. So one rule reads ``torch==2.8.0``,
``- PyTorch version (GPU?): 2.8.0`` and ``torch version ...... 2.8.0`` alike.
"""

import functools
import re
from collections.abc import Container, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from distcompat.doctor.pasted import text
from distcompat.environment.versions import UNKNOWN, readable


class Entry(NamedTuple):
    """A name in a pasted text, with its version."""

    label: str
    """The name, as `label_of` gives it."""
    version: str = UNKNOWN
    rest: str = ""
    """What follows the version, such as conda's build; or the whole value, if it is no version."""
    is_listed: bool = True
    """False for a name that is only the start of a sentence, or a heading."""


_LONGEST_LINE, _LONGEST_SECTION = 600, 40
_FILLERS = {"", "version", "versions", "ver", "installed", "info"}

_BULLET = re.compile(r"(?:[-*+|•·├└│─>\s]|\d\d?[.)]\s|\[[^\]]{0,40}\](?!\s*[:=\d]))*")
_MARKUP = re.compile(
    r"""["'`]|\*\*|\\(?=[_*+.-])|</?(?:b|p|br|li|code|pre|td|tr|details|summary)>"""
)
_ASIDE = re.compile(r"\([^()\d][^()]{0,60}\)|\[[^\[\]\d][^\[\]]{0,60}\]")
_PAIR = re.compile(
    rf"(?P<label>[A-Za-z](?:[\w/-]|\.(?!\.)|\s(?!\s)|{_ASIDE.pattern}){{0,70}}?)"
    r"(?P<separator>\s*(?:\.{2,}|:|={1,3}|[|,;@]|\s-+>?\s)\s*|\s+(?=[(\[]?v?\d)|\s\s+)"
    r"(?P<value>.*)"
)
_VERSION = re.compile(r"[(\[]?\s*v?(\d+\.\d[\w.+!-]*)(?![\w.]*\*)[)\]]?(.*)")
_REQUIREMENT = re.compile(r"([A-Za-z][\w.-]*)(?:\[[^\]]*\])?\s*(?:(?:[<>~!]=?|==?)\s*\d.*)?")
_SENTENCE = re.compile(r"\s[a-z]+(?:\s|$)")
_WHEEL = re.compile(r"/[\w.]+-(\d[^-/]*)-[^/]*\.whl")
_JSON = re.compile(r'"name":\s*"([\w.-]+)",[^{}]{0,300}?"version":\s*"([^"\s]{1,100})"')
# Lines that hold a name and a version in some other order.
_REWRITES = [
    (re.compile(r"# Editable [^()]*\((.*)\)"), r"\1"),
    (re.compile(r"\w+://\S+/([\w.-]+)-(\d[^-/]*)-([^-/]+)\.(?:conda|tar\.bz2)\S*"), r"\1=\2=\3"),
    (re.compile(r"-e\s.*[#&]egg=([\w.-]+).*"), r"\1"),
    (re.compile(r"(?:- )?[\w/-]+::(.*)"), r"\1"),
    (re.compile(r"#{2,6} (.*?):?"), r"\1:"),  # A heading of GitHub's issue forms.
    # A container's variables tell what it was built from, which pip may have replaced.
    (re.compile(r"[A-Z_]+_VERSION=.*"), ""),
]


def label_of(name: str) -> str:
    """Return one spelling for a name.

    That is ``torch-cuda`` for ``torch.version.cuda``, ``PyTorch CUDA version`` or ``pytorch_cuda``.
    """
    words = re.split(r"[\s_./-]+", _ASIDE.sub("", name).lower().replace("pytorch", "torch"))
    return "-".join(word for word in words if word not in _FILLERS)


def entries_in(content: str, names: Container[str], sections: Container[str]) -> Iterator[Entry]:
    """Yield the entries of a text, in order.

    The version of one of ``names`` may be on the next line, as in ``pip show``. That of one of
    ``sections`` may be further down, after the label "version".
    """
    lines = [line for line, was_typed in text.lines(content) if not was_typed]
    for name, version in _JSON.findall("\n".join(lines)):
        yield Entry(label_of(name), readable(version))
    heading, since = "", 0
    for line in lines:
        since += 1
        for entry in _entries_of(line[:_LONGEST_LINE]):
            is_bare = entry.version == UNKNOWN and not entry.rest
            is_in_the_section = (
                entry.is_listed and heading in sections and since <= _LONGEST_SECTION
            )
            if entry.label == "name":
                heading, since = label_of(entry.rest), 0
            elif is_bare and (entry.label in names or entry.label in sections):
                heading, since = entry.label, 0
                yield entry
            elif entry.label:
                yield entry
            elif heading and (since <= 1 or is_in_the_section):
                yield entry._replace(label=heading, is_listed=True)
                heading = ""


@functools.lru_cache(maxsize=4096)
def _entries_of(line: str) -> tuple[Entry, ...]:
    for pattern, rewritten in _REWRITES:
        if found := pattern.fullmatch(line):
            line = found.expand(rewritten)
    line = _MARKUP.sub("", line.partition(" #")[0].partition("\t#")[0])
    bullet = _BULLET.match(line)
    line = line[bullet.end() if bullet else 0 :].rstrip(" \t,;|")
    # Several on one line: "torch 2.8.0, CUDA 12.8".
    first, *others = re.split(r"[,;]\s(?=[A-Za-z][^()]*$)", line) if "." in line else [line]
    entry = _entry(first) if others else None
    if entry and entry.version != UNKNOWN:
        more = (_entry(other.strip()) for other in others)
        return (entry, *(other for other in more if other and other.version != UNKNOWN))
    entry = _entry(line)
    return (entry,) if entry else ()


def _entry(line: str) -> Entry | None:
    if alone := _VERSION.fullmatch(line):
        return Entry("", _readable(alone[1]), alone[2], is_listed=False)
    pair = _PAIR.fullmatch(line)
    if pair and (found := _VERSION.match(pair["value"].lstrip(" .:"))):
        is_sentence = pair["separator"] == " " and _SENTENCE.match(found[2])
        return Entry(label_of(pair["label"]), _readable(found[1]), found[2], not is_sentence)
    if required := _REQUIREMENT.fullmatch(line):
        return Entry(label_of(required[1])) if label_of(required[1]) else None
    if pair is None:
        return None
    label, value = label_of(pair["label"]), pair["value"]
    if "@" in pair["separator"]:
        wheel = _WHEEL.search(unquote(value))
        return Entry(label, _readable(wheel[1]) if wheel else UNKNOWN)
    return Entry(label, UNKNOWN, value, is_listed=not label)


def _readable(version: str) -> str:
    return readable(version.rstrip(".-")[:100])
