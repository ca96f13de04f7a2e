"""Parses torch's backend strings: a plain name such as ``"nccl"``, or ``"cpu:gloo,cuda:nccl"``."""

from collections.abc import Iterable
from typing import NamedTuple


class Entry(NamedTuple):
    device: str
    """The device type. Empty for a plain name, which applies to every device that it supports."""
    backend: str


def parse(text: str) -> list[Entry]:
    # Split only at the first colon, because torchft's backend names contain another.
    pairs = ([part.strip() for part in pair.split(":", 1)] for pair in text.lower().split(","))
    return [Entry(*pair) if len(pair) == 2 else Entry("", pair[0]) for pair in pairs]


def join(entries: Iterable[Entry]) -> str:
    return ",".join(f"{device}:{backend}" if device else backend for device, backend in entries)


def names(text: str) -> list[str]:
    return [entry.backend for entry in parse(text)]
