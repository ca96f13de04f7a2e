"""Reads and validates the ``DISTCOMPAT*`` environment variables."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from distcompat.errors import SettingsError
from distcompat.plan.fallback_names import Fallback

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_LONGEST_TIMEOUT = 7 * 24 * 3600
_RAREST_CHECK = 10**9


@dataclass(frozen=True)
class Settings:
    timeout: float | None = None
    """Seconds to wait for other ranks. None means the process group's own timeout."""
    force: frozenset[str] = frozenset()
    skip: frozenset[str] = frozenset()
    probe: bool = True
    verify: int = 0
    """One call in this many is checked. 0 turns checking off."""
    observe: bool = False
    from_report: str = ""
    watch: str = "on"
    """"on", "off" or "abort". With "abort", the watch also ends a job that cannot go on."""
    stall: float = 60.0
    """Seconds that ranks may wait for another before the watch reports it."""
    report: str = ""
    """The file to which rank 0 writes its report."""


def is_switched_off(env: Mapping[str, str] = os.environ) -> bool:
    """Whether ``DISTCOMPAT`` turns distcompat off. Raise `SettingsError` for a bad value."""
    third = " With observe it probes and counts, but repairs nothing."
    return not _observes(env) and not _switch(env, "DISTCOMPAT", "distcompat", third)


def is_switched_on(env: Mapping[str, str] = os.environ) -> bool:
    """Whether the variables alone turn distcompat on. A bad value does, so that it is reported."""
    switch = env.get("DISTCOMPAT", "").strip().lower()
    if switch:
        return switch not in _OFF
    return bool(env.get("DISTCOMPAT_VERIFY", "").strip().lstrip("0"))


def _observes(env: Mapping[str, str]) -> bool:
    return env.get("DISTCOMPAT", "").strip().lower() == "observe"


def _switch(env: Mapping[str, str], variable: str, what: str, more: str = "") -> bool:
    """Read a variable that is on by default. ``what`` and ``more`` go into the error message."""
    value = env.get(variable, "").strip()
    if value and value.lower() not in _ON + _OFF:
        raise SettingsError(
            f"{variable}={value!r} is not valid. Use one of {', '.join(_ON)} to turn {what} "
            f"on, or one of {', '.join(_OFF)} to turn it off.{more}"
        )
    return value.lower() not in _OFF


def read_settings(env: Mapping[str, str] = os.environ) -> Settings:
    force, skip = _names(env, "DISTCOMPAT_FORCE"), _names(env, "DISTCOMPAT_SKIP")
    if force & skip:
        raise SettingsError(
            f"DISTCOMPAT_FORCE and DISTCOMPAT_SKIP both name {', '.join(sorted(force & skip))}. "
            "Keep each fallback in one of them."
        )
    probe = _switch(env, "DISTCOMPAT_PROBE", "the probe")
    report = env.get("DISTCOMPAT_FROM", "").strip()
    timeout = _seconds(env, "DISTCOMPAT_TIMEOUT", "the process group's timeout")
    return Settings(
        timeout,
        force,
        skip,
        probe,
        _verify(env),
        _observes(env),
        report,
        _watch(env),
        _seconds(env, "DISTCOMPAT_STALL", f"{Settings.stall:g}") or Settings.stall,
        env.get("DISTCOMPAT_REPORT", "").strip(),
    )


def _watch(env: Mapping[str, str]) -> str:
    if env.get("DISTCOMPAT_WATCH", "").strip().lower() == "abort":
        return "abort"
    third = " With abort it also ends a job that cannot go on."
    return "on" if _switch(env, "DISTCOMPAT_WATCH", "the watch", third) else "off"


def _verify(env: Mapping[str, str]) -> int:
    value = env.get("DISTCOMPAT_VERIFY", "").strip() or "0"
    is_number = value.isascii() and value.isdigit() and len(value) < 20
    return valid_verify(int(value) if is_number else value, "DISTCOMPAT_VERIFY")


def valid_verify(value: object, name: str) -> int:
    if not isinstance(value, int) or not 0 <= value <= _RAREST_CHECK:
        raise SettingsError(
            f"{name}={value!r} is not valid. Use a whole number N, up to {_RAREST_CHECK:,}, to "
            "check one call in N: 1 checks all, 100 suits a long job, and 0 checks none."
        )
    return int(value)


def _names(env: Mapping[str, str], variable: str) -> frozenset[str]:
    """Read a variable that lists fallbacks by name."""
    valid = [str(fallback) for fallback in Fallback]
    value = env.get(variable, "")
    names = frozenset(value.lower().replace(",", " ").split())
    if unknown := sorted(names.difference(valid)):
        raise SettingsError(
            f"{variable}={value!r}: there is no fallback named {', '.join(map(repr, unknown))}. "
            f"Valid names, separated by commas: {', '.join(valid)}"
        )
    return names


def _seconds(env: Mapping[str, str], variable: str, default: str) -> float | None:
    value = env.get(variable, "").strip()
    if not value:
        return None
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise SettingsError(
            f"{variable}={value!r} is not valid. Use a positive number of seconds, such as "
            f"60 or 0.5, up to {_LONGEST_TIMEOUT}; or unset it to use {default}."
        )
    return seconds
