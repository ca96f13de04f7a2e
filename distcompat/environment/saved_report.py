"""Reads a saved report as JSON, for the doctor and for ``DISTCOMPAT_FROM``."""

import json
from typing import Any

from distcompat.errors import InputError

SCHEMA = 1
MOST_MEBIBYTES = 64
DAMAGE = (ArithmeticError, AttributeError, KeyError, TypeError, ValueError)
"""The exceptions that can come from using a report that has been edited or damaged."""
_DEEPEST = 20
"""The deepest nesting that is accepted. A real report has seven levels."""


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read((MOST_MEBIBYTES << 20) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path!r}: {error.strerror}.") from None
    if len(data) > MOST_MEBIBYTES << 20:
        raise InputError(f"{path!r} is over the limit of {MOST_MEBIBYTES} MiB for a report.")
    return parse(data.decode(json.detect_encoding(data), errors="replace"), repr(path))


def parse(content: str, name: str) -> dict[str, Any]:
    """Parse a report and check its schema number. ``name`` is used in error messages."""
    data = _json(content.lstrip(), name)
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is not int or schema < 1:
        raise InputError(f"{name} is not a distcompat report: it has no schema number.")
    if schema > SCHEMA:
        raise InputError(
            f"{name} has schema {schema}, which is newer than this distcompat's {SCHEMA}. "
            "Upgrade distcompat to open it."
        )
    return dict(data)


def damaged(name: str, error: Exception) -> InputError:
    what = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return InputError(f"{name} is damaged: {ascii(what)[1:-1][:200]}.")


def _json(content: str, name: str) -> Any:
    """Parse the first JSON object that starts a line, and refuse one that is nested too deeply."""
    too_deep = InputError(f"{name} is not a distcompat report: it is nested too deeply.")
    try:
        # A launcher's own lines often come before or after the report.
        data = json.JSONDecoder().raw_decode(content, max(0, f"\n{content}".find("\n{")))[0]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{name} is not JSON ({error}). Save a report with --json.") from None
    level = [data]
    for _ in range(_DEEPEST):
        inner = (one.values() if isinstance(one, dict) else one for one in level if _holds(one))
        level = [item for items in inner for item in items if _holds(item)]
    if level:
        raise too_deep
    return data


def _holds(value: Any) -> bool:
    return isinstance(value, dict | list)
