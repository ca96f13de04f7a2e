"""Parses and compares version numbers."""

import functools
import re
from collections.abc import Iterable, Mapping

from packaging.version import InvalidVersion, Version

from distcompat.environment.components import Component

UNKNOWN = "unknown"

Release = tuple[int, ...]


Versions = Mapping[str, str]
"""Versions by `Component`. An absent component has no key, and an unreadable one is `UNKNOWN`."""


@functools.lru_cache(maxsize=256)
def release(version: str) -> Release | None:
    """Return ``(2, 10, 0)`` for ``2.10.0a0+git449b176``, or None if the version is unreadable.

    Only the release numbers are kept. Sites label their builds as pre-releases, which PEP 440 would
    sort below the release that they really are. Their local labels, and the hash that ROCm appends,
    need not follow PEP 440 at all.
    """
    try:
        numbers = Version(re.split(r"[+-]", version)[0]).release
    except (InvalidVersion, ValueError):
        return None
    return (*numbers, 0, 0)[: max(3, len(numbers))]


def readable(version: object) -> str:
    """Return the version as a string if `release` can parse it, and otherwise `UNKNOWN`."""
    return str(version).strip() if isinstance(version, str) and release(version) else UNKNOWN


def has_backport(version: str, fixes: Iterable[str]) -> bool:
    """Whether ``version`` is one of ``fixes``, or a later release in the same minor series."""

    def order(text: str) -> tuple[Release, int]:
        post = re.search(r"\.post(\d{1,9})", text)
        return release(text) or (), int(post[1]) if post else 0

    own = order(version)
    return any(own[0][:2] == fix[0][:2] and own >= fix for fix in map(order, fixes))


def differs_from_torch(versions: Versions, component: Component) -> bool:
    """Whether an extension is known to have been built for another minor release of torch."""
    own, torch = (release(versions.get(name, UNKNOWN)) for name in (component, Component.TORCH))
    return own is not None and torch is not None and own[:2] != torch[:2]
