"""Turning a file, as people really save it, into clean lines."""

import codecs
import contextlib
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import BinaryIO

from distcompat.doctor.report.render import safe
from distcompat.errors import InputError

MOST_MEBIBYTES = 2
_LONGEST_MARGIN = 300

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_INVISIBLE = str.maketrans(
    {"\ufeff": "", "\u200b": "", "\xa0": " ", "\ufffd": " ", "\uff1a": ":"}
    | {"“": '"', "”": '"', "‘": "'", "’": "'"}  # noqa: RUF001
)
_MARGIN = re.compile(r"\s*(?:>\s*|\[rank\d+\]:\s*|\[\d+\]\s+|\d+:\s+)*")
_PROMPT = re.compile(
    r"(?:\([^()]*\)\s*)*"  # Environments.
    r"(?:\[[^\]]*\]\s?[$#%>]|[\w.-]+@[\w.-]+(?:[: ]\s?\S*?)?\s?[$#%>]"
    r"|PS [^>]*>|[A-Z]:\\[^>]*>|(?:bash-[\d.]+)?[$%]|!)"
    r"(?:\s+|$)"
)


def name_of(path: str) -> str:
    """Return a file's name for a message, without any terminal escapes that it holds."""
    return safe(path).replace("\n", "?")


@contextlib.contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    try:
        if path == "-":
            yield sys.stdin.buffer
        else:
            with open(path, "rb") as file:
                yield file
    except OSError as error:
        raise InputError(f"Cannot read {name_of(path)}: {error.strerror}.") from None


def read(path: str, mebibytes: int = MOST_MEBIBYTES) -> str:
    with opened(path) as file:
        data = file.read((mebibytes << 20) + 1)
    if len(data) > mebibytes << 20:
        raise InputError(
            f"{name_of(path)} is over the limit of {mebibytes} MiB for this kind of file."
        )
    return "".join(chunks(io.BytesIO(data), len(data)))


def chunks(file: BinaryIO, size: int) -> Iterator[str]:
    """Yield the text of about ``size`` bytes at a time.

    The encoding is detected, since PowerShell's ``>`` writes UTF-16.
    """
    start = file.read(size)
    parts = itertools.chain([start], iter(lambda: file.read(size), b""))
    return codecs.iterdecode(parts, json.detect_encoding(start), errors="replace")


def lines(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each line without its margin and prompt, and whether it had a prompt."""
    for raw in re.split(r"[\r\n\0]+", ESCAPES.sub("", text).translate(_INVISIBLE)):
        margin = _MARGIN.match(raw, 0, _LONGEST_MARGIN)
        line = raw[margin.end() if margin else 0 :].strip()
        if prompt := _PROMPT.match(line[:_LONGEST_MARGIN]):
            yield line[prompt.end() :], True
        elif line and not line.startswith("```"):
            yield line, False
