"""Converts the watch's dataclasses to JSON and back.

Anyone who can reach the store can write to it. So what is read back is checked against the class's
annotations, its size is bounded, and its text is made safe to print.
"""

import base64
import dataclasses
import functools
import json
import math
import typing
import zlib
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")

MOST_BYTES = 1 << 22
"""The size limit of one value, packed or not. TCPStore drops a client that sends over 8 MiB."""


class UnreadableError(ValueError):
    """The bytes are not what the watch would have written."""


def encode(value: Any) -> bytes:
    return json.dumps(
        value, default=lambda one: [*vars(one).values()], separators=(",", ":")
    ).encode()


def decode(kind: type[T], data: bytes) -> T:
    """Read a value of type ``kind``. Raise `UnreadableError` if the data does not fit it."""
    try:
        if len(data) > MOST_BYTES:
            raise ValueError("too long")
        value: T = _reader(typing.cast(Any, kind))(json.loads(data))
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise UnreadableError(str(error)) from None
    return value


def pack(value: Any) -> str:
    """Return a compressed form, for a part that its reader seldom needs to open."""
    return base64.b64encode(zlib.compress(encode(value), 1)).decode()


def unpack(kind: type[T], packed: str) -> T:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(packed), MOST_BYTES)
    except (ValueError, zlib.error) as error:
        raise UnreadableError(str(error)) from None
    return decode(kind, data)


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """Return a function that checks parsed JSON against the type ``kind``, and converts it."""
    if dataclasses.is_dataclass(kind):
        parts = [_reader(hint) for hint in typing.get_type_hints(kind).values()]
        make: Any = kind
        return lambda given: make(*[read(one) for read, one in zip(parts, given, strict=True)])
    if typing.get_origin(kind) is list:
        read = _reader(typing.get_args(kind)[0])
        return lambda given: list(map(read, given))
    if typing.get_origin(kind) is dict:
        key, read = typing.get_args(kind)[0], _reader(typing.get_args(kind)[1])
        return lambda given: {key(_text(k)): read(one) for k, one in dict.items(given)}
    if issubclass(kind, Enum):
        return typing.cast(Callable[[Any], Any], kind)
    readers: dict[type, Callable[[Any], Any]] = {
        str: _text,
        int: _whole,
        float: _number,
        bool: bool,
    }
    return readers[kind]


def _text(given: str) -> str:
    if str.isprintable(given):
        return given
    return "".join(letter if letter.isprintable() else " " for letter in given)


def _whole(given: int) -> int:
    if int.bit_length(given) > 64:
        raise ValueError("too large")
    return given


def _number(given: float) -> float:
    if not math.isfinite(given):
        raise ValueError("not finite")
    return float(given)
