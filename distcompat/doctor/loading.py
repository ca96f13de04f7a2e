"""The one loader of JSON that cannot be trusted: saved reports, and the relay's messages.

A dataclass's annotations say what its fields may hold. A field with a default may be absent, and
an unknown key is passed over, so that a later release can add one.
"""

import dataclasses
import functools
import math
import reprlib
import typing
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union

T = TypeVar("T")

_LARGEST = 1 << 62
_WANTED = {bool: "true or false", str: "text", int: "a whole number", float: "a number"}


class AtLeast(NamedTuple):
    """The lower bound of a number, as in ``Annotated[int, AtLeast(0)]``."""

    least: int


Count = Annotated[int, AtLeast(0)]
Positive = Annotated[int, AtLeast(1)]
Measure = Annotated[float, AtLeast(0)]


def load(kind: type[T], data: Any) -> T:
    """Build a `kind` from parsed JSON, or raise a ValueError that names the place at fault."""
    return typing.cast(T, _load(kind, data, ""))


@functools.cache
def fields_of(kind: type) -> list[tuple[str, Any, bool]]:
    """Return each field's name, its annotation, and whether it is required."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return [
        (one.name, hints[one.name], one.default is one.default_factory is dataclasses.MISSING)
        for one in dataclasses.fields(kind)
    ]


def _load(kind: Any, value: Any, place: str) -> Any:
    def require(is_right: bool, wanted: str) -> None:
        if not is_right:
            raise ValueError(f"{place or 'it'} cannot be {reprlib.repr(value)}: give {wanted}")

    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if kind in (bool, str):
        require(type(value) is kind, _WANTED[kind])
        return value
    if kind in (int, float):
        require(type(value) in (int, kind), _WANTED[kind])
        require(abs(value) < _LARGEST and math.isfinite(value), _WANTED[kind])
        return kind(value)
    if origin is Annotated:
        number, least = _load(inner[0], value, place), inner[1].least
        require(number >= least, f"{_WANTED[inner[0]]} from {least}")
        return number
    if origin in (Union, UnionType):
        (other,) = set(inner) - {NoneType}
        return None if value is None else _load(other, value, place)
    if origin is list:
        require(isinstance(value, list), "a list")
        return [_load(inner[0], item, f"{place}[{at}]") for at, item in enumerate(value)]
    if origin is tuple:
        require(isinstance(value, list) and len(value) == len(inner), f"a list of {len(inner)}")
        return tuple(_load(one, item, place) for one, item in zip(inner, value, strict=True))
    if origin is dict:
        require(isinstance(value, dict), "an object")
        return {key: _load(inner[1], item, f"{place}[{key!r}]") for key, item in value.items()}
    if issubclass(kind, Enum):
        names = [member.value for member in kind]
        require(value in names, f"one of {', '.join(names)}")
        return kind(value)
    require(isinstance(value, dict), "an object")
    return _load_fields(kind, value, place)


def _load_fields(kind: type, data: dict[str, Any], place: str) -> Any:
    found = {}
    for name, annotation, is_required in fields_of(kind):
        if name in data:
            found[name] = _load(annotation, data[name], f"{place}.{name}".lstrip("."))
        elif is_required:
            raise ValueError(f"{place or 'it'} lacks {name!r}")
    return kind(**found)
