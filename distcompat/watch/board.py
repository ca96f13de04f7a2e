"""The watch's keys in the store: a notice, the findings, and one post for each rank.

A store outlives a group, and the same keys serve every init on it. So nothing is believed for being
there: a post names the round that it answers, and a snapshot names its init.
"""

import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distcompat.c10d.stores import Connection, StoreGoneError, batches, padded
from distcompat.errors import summarize
from distcompat.watch import wire
from distcompat.watch.findings import Finding, Share
from distcompat.watch.snapshot import Snapshot

T = TypeVar("T")

HELLO, DONE = "hello", "done"
"""In place of a round's name: a post that nobody asked for, and a rank's last."""

_ABSENT = padded(b"?")
_MOST_FINDINGS = 32


@dataclass(frozen=True)
class Verdict:
    """On the latest ``check()`` of a group."""

    number: int = 0
    keys: list[str] = field(default_factory=list)
    """Of the findings that it raises."""


@dataclass(frozen=True)
class Notice:
    round: str = ""
    is_open: bool = False
    """The rank that has opened the round is waiting for every rank's snapshot."""
    closing: str = ""
    """The token of an init whose rank 0 is about to take the store away."""
    findings: str = ""
    """Changes whenever they do."""
    shares: list[Share] = field(default_factory=list)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """By token and track."""


@dataclass(frozen=True)
class Published:
    round: str
    finding: Finding


class Board:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._prefix = f"distcompat/watch/{name}"
        self._notice = _ABSENT
        self.is_host_dead: Callable[[], bool] = bool
        self.calling_since = 0.0
        """When the call that has yet to return began. A frozen store ignores its timeout."""

    def _call(self, method: str, *args: Any) -> Any:
        self._connection.check()
        if self.is_host_dead():
            raise StoreGoneError("the store has closed")
        self.calling_since = time.monotonic()
        try:
            return getattr(self._connection.store, method)(*args)
        except RuntimeError as error:
            raise StoreGoneError(f"the store has failed ({summarize(error)})") from None
        finally:
            self.calling_since = 0.0

    def _key(self, name: object) -> str:
        return f"{self._prefix}/{name}"

    def _read(self, name: str) -> bytes:
        """Neither wait nor write: for an absent key, the expected value comes back."""
        return bytes(self._call("compare_set", self._key(name), _ABSENT, _ABSENT))

    def lay_out(self, size: int) -> None:
        """Create every key, since reading several at once waits for those that are absent."""
        for batch in batches([*range(size), "findings", "clock", "notice"]):
            self._call("multi_set", list(map(self._key, batch)), [padded(b"[]")] * len(batch))

    def is_laid_out(self) -> bool:
        return self._read("notice") != _ABSENT

    def notice(self) -> Notice:
        return self._as_notice(self._read("notice"))

    def count_readers(self, more: int) -> int:
        """Return how often the ranks have read a verdict of rank 0's, after adding ``more``."""
        return int(self._call("add", self._key("readers"), more))

    def post_time(self) -> None:
        self._call("set", self._key("clock"), repr(time.monotonic()))

    def _as_notice(self, data: bytes) -> Notice:
        self._notice = data
        return _notice_in(data)

    def replace_notice(self, notice: Notice) -> bool:
        """Return False if another rank has changed it since this one last read it."""
        data = padded(wire.encode(notice))
        self._notice = bytes(self._call("compare_set", self._key("notice"), self._notice, data))
        return self._notice == data

    def post(self, rank: int, answers: str, snapshot: Snapshot) -> None:
        data = wire.encode(snapshot)[: wire.MOST_BYTES]
        self._call("set", self._key(rank), b"%s %s" % (answers.encode(), data))

    def posts(self, ranks: Iterable[T]) -> tuple[Notice, dict[T, bytes]]:
        """Return the notice too, which costs no other call."""
        names: list[Any] = ["notice", *ranks]
        keys = (list(map(self._key, batch)) for batch in batches(names))
        notice, *values = [bytes(one) for batch in keys for one in self._call("multi_get", batch)]
        return self._as_notice(notice), dict(zip(names[1:], values, strict=True))

    def findings(self) -> list[Published]:
        try:
            return wire.decode(list[Published], self._read("findings"))[-_MOST_FINDINGS:]
        except wire.UnreadableError:
            return []

    def publish(self, findings: list[Published]) -> None:
        self._call("set", self._key("findings"), padded(wire.encode(findings[-_MOST_FINDINGS:])))


@functools.lru_cache(maxsize=1)
def _notice_in(data: bytes) -> Notice:
    try:
        return wire.decode(Notice, data)
    except wire.UnreadableError:
        return Notice()


def answers(post: bytes, name: str) -> bool:
    return post.startswith(f"{name} ".encode())


def snapshot_in(post: bytes) -> Snapshot | None:
    try:
        return wire.decode(Snapshot, post.partition(b" ")[2])
    except wire.UnreadableError:
        return None
