"""Reads and writes the watch's keys in the store: a notice, the findings, and a post per rank.

A store can outlive a process group, and every ``init_process_group`` on it uses the same keys. A
value may therefore be stale. So a post names the round that it answers, and a snapshot carries the
token of its init.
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
"""Used in place of a round's name, for a post that nobody asked for and for a rank's last post."""

_ABSENT = padded(b"?")
_MOST_FINDINGS = 32


@dataclass(frozen=True)
class Verdict:
    """The result of a group's latest ``check()``."""

    number: int = 0
    keys: list[str] = field(default_factory=list)
    """The keys of the findings that ``check()`` raises."""


@dataclass(frozen=True)
class Notice:
    """The one value that every rank polls. It announces rounds, findings and verdicts."""

    round: str = ""
    is_open: bool = False
    """Whether the rank that opened the round is still waiting for snapshots."""
    closing: str = ""
    """The token of an init whose rank 0 is about to shut the store down."""
    findings: str = ""
    """The last round that published findings. Ranks read the findings when this changes."""
    shares: list[Share] = field(default_factory=list)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """The latest verdicts, keyed by token and track."""


@dataclass(frozen=True)
class Published:
    """A finding in the store, with the round that found it."""

    round: str
    finding: Finding


class Board:
    """One rank's access to the watch's keys."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._prefix = f"distcompat/watch/{name}"
        self._notice = _ABSENT
        self.is_host_dead: Callable[[], bool] = bool
        self.calling_since = 0.0
        """When the store call in progress began, or 0. A frozen store ignores its timeout."""

    def _call(self, method: str, *args: Any) -> Any:
        """Call a method of the store. Raise `StoreGoneError` if the store has closed or fails."""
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
        """Read a key without waiting for it. Return `_ABSENT` if it does not exist.

        ``get`` would block on a missing key, whereas ``compare_set`` returns the expected value.
        """
        return bytes(self._call("compare_set", self._key(name), _ABSENT, _ABSENT))

    def lay_out(self, size: int) -> None:
        """Create every key in advance, because ``multi_get`` blocks on a missing key."""
        for batch in batches([*range(size), "findings", "clock", "notice"]):
            self._call("multi_set", list(map(self._key, batch)), [padded(b"[]")] * len(batch))

    def is_laid_out(self) -> bool:
        return self._read("notice") != _ABSENT

    def notice(self) -> Notice:
        return self._as_notice(self._read("notice"))

    def count_readers(self, more: int) -> int:
        """Add ``more`` to the count of ranks' reads of rank 0's verdicts, and return it."""
        return int(self._call("add", self._key("readers"), more))

    def post_time(self) -> None:
        self._call("set", self._key("clock"), repr(time.monotonic()))

    def _as_notice(self, data: bytes) -> Notice:
        self._notice = data
        return _notice_in(data)

    def replace_notice(self, notice: Notice) -> bool:
        """Write the notice. Return False if another rank has changed it since our last read."""
        data = padded(wire.encode(notice))
        self._notice = bytes(self._call("compare_set", self._key("notice"), self._notice, data))
        return self._notice == data

    def post(self, rank: int, answers: str, snapshot: Snapshot) -> None:
        """Write this rank's snapshot, as its answer to the round named ``answers``."""
        data = wire.encode(snapshot)[: wire.MOST_BYTES]
        self._call("set", self._key(rank), b"%s %s" % (answers.encode(), data))

    def posts(self, ranks: Iterable[T]) -> tuple[Notice, dict[T, bytes]]:
        """Read the posts of ``ranks``, and the notice in the same call."""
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
    """Whether ``post`` answers the round called ``name``."""
    return post.startswith(f"{name} ".encode())


def snapshot_in(post: bytes) -> Snapshot | None:
    try:
        return wire.decode(Snapshot, post.partition(b" ")[2])
    except wire.UnreadableError:
        return None
