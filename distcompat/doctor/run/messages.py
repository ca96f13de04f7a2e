"""The shape of each message on the relay. Anything may connect to a port, so none is trusted."""

import json
from typing import Any

from distcompat.doctor.run.children import Event
from distcompat.doctor.run.stages import Stage

_KIND = (str, str, str, str, int)
_FROM_A_RANK: dict[str, dict[str, Any]] = {
    "hello": {
        "job": str,
        "rank": int,
        "host": str,
        "node": [int],
        "versions": {str: str},
        "variables": {str: str},
    },
    "beat": {},
    "began": {"stage": str},
    "ended": {"stage": str, "data": {"skipped?": str, "spare?": bool, "wrong?": str, "host?": str}},
    "failed": {"error": str, "details": str},
    "finished": {},
    "traceback": {"text": str, "doing?": str},
    "exited": {"how": str, "output": str, "crashed?": bool, "calls?": [_KIND]},
}
_FROM_RANK_0: dict[str, dict[str, Any]] = {
    "welcome": {"job": str, "left": float},
    "where": {},
    "again": {"attempt": int, "left_out": [_KIND], "done": [str]},
    "verdict": {"code": int},
}
_DATA: dict[str, dict[str, Any]] = {
    Stage.DEVICE: {"hardware?": {str: bool}},
    Stage.FSDP2: {"error": float},
    Stage.TIMING: {"all_reduce": float, "pause": float, "permute?": float},
}
"""What rank 0 reads from a stage's result, unless that says no more than that it was skipped."""


def read(line: bytes, is_from_rank_0: bool) -> Event | None:
    """None if it is malformed."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    shapes = _FROM_RANK_0 if is_from_rank_0 else _FROM_A_RANK
    if not _fits(event, {"kind": str, "attempt?": int}) or event["kind"] not in shapes:
        return None
    if not _fits(event, shapes[event["kind"]]):
        return None
    is_result = event["kind"] == "ended" and event["data"].keys() != {"skipped"}
    return None if is_result and not _fits(event["data"], _DATA.get(event["stage"], {})) else event


def _fits(value: Any, shape: Any) -> bool:
    """A shape is a type, ``[each]``, a tuple, ``{str: each}``, or keys, of which ``?`` may lack."""
    if isinstance(shape, type):
        if shape in (int, float):
            return type(value) in (int, shape) and abs(value) < 1 << 62  # Not so for a NaN.
        return isinstance(value, shape)
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return (
            isinstance(value, list) and len(value) == len(shape) and all(map(_fits, value, shape))
        )
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(_fits(item, shape[str]) for item in value.values())
    return all(
        _fits(value.get(key.rstrip("?")), inner)
        for key, inner in shape.items()
        if not key.endswith("?") or key[:-1] in value
    )
