"""Decides through a store whether every rank has reached a call. Late ranks get the same answer."""

import time
from typing import Any

from distcompat.c10d.stores import padded

_ALL, _NOT_ALL = padded(b"all"), padded(b"not all")


def all_come(store: Any, size: int, seconds: float | None) -> bool:
    """Wait up to ``seconds`` for the other ranks, and return whether all ``size`` have arrived.

    If ``seconds`` is None this rank declines, and the answer is False on every rank.
    """
    if seconds is not None:
        deadline, pause = time.monotonic() + seconds, 0.001
        store.add("count", 1)
        while store.add("count", 0) < size and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.25)
    proposal = _ALL if store.add("count", 0) >= size else _NOT_ALL
    if proposal == _NOT_ALL:
        store.compare_set("decision", "", proposal)
        store.add("count", size)  # So that nobody waits any longer.
    # The first rank to write decides, since this sets the key only if it is absent.
    return bytes(store.compare_set("decision", "", proposal)).strip() == _ALL.strip()
