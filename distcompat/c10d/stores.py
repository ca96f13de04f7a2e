"""Connects to the job's store from a thread of our own, without getting in the job's way."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from distcompat.environment.versions import release

_bindings: Any = torch._C._distributed_c10d

_TO_CONNECT = 10.0
_NEVER = timedelta(days=365)
_SPARE_DESCRIPTORS = 512
# The most keys in one call. TCPStore's time for a call grows with the square of their number.
_MOST_KEYS = 1024
_BEYOND_PYMALLOC = 512 if (release(torch.__version__) or (3,)) < (2, 6) else 0


class StoreGoneError(Exception):
    """The store cannot be used any more. The message is a clause that can follow "because"."""


@dataclass
class Connection:
    """A connection to the store that one of our threads may use."""

    store: Any
    check: Callable[[], None]
    """Raises `StoreGoneError` if a call would fail. torch would log such a failure at length."""
    sentinel: socket.socket | None = None

    def close(self) -> None:
        self.store = None
        if self.sentinel:
            self.sentinel.close()


@dataclass(frozen=True)
class Address:
    """How to connect to the job's store, and what kind of store it is."""

    connect: Callable[[], Connection]
    is_on_rank_0: bool = False
    """Whether rank 0 hosts the store, so that both end together. Under torchrun it does not."""
    only_grows: bool = False
    """Whether each write makes a file longer, as in a ``FileStore``."""


def is_the_launchers() -> bool:
    """Whether the launcher hosts the job's store, as torchrun does, and not rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def batches(keys: list[Any]) -> list[list[Any]]:
    """Split the keys into lists that are short enough for one ``multi_get`` or ``multi_set``."""
    return [keys[start : start + _MOST_KEYS] for start in range(0, len(keys), _MOST_KEYS)]


def padded(value: bytes) -> bytes:
    """Pad a value so that ``compare_set`` can safely return it while other threads run.

    Before 2.6, torch makes the returned ``bytes`` without the GIL. A short one would come from
    Python's own allocator, which needs the GIL, whereas a long one comes from malloc. Readers strip
    the spaces.
    """
    return value.ljust(_BEYOND_PYMALLOC)


def without_prefixes(store: Any) -> Any:
    """Return the store that lies under any number of ``PrefixStore``s."""
    while isinstance(store, _bindings.PrefixStore):
        store = store.underlying_store
    return store


def address_of(store: Any, size: int) -> Address:
    """Return the store's address, or raise `StoreGoneError` if our thread cannot safely use it."""
    inner = without_prefixes(store)
    if type(inner) is _bindings.FileStore:
        return Address(lambda: _to_file(inner), only_grows=True)
    if type(inner) is not _bindings.TCPStore:
        kind = "no store" if inner is None else f"a store of type {type(inner).__name__}"
        raise StoreGoneError(f"this job has {kind}")
    host, port = inner.host, inner.port
    is_on_rank_0 = not is_the_launchers()
    # The store's host usually has the same limit, and needs a descriptor for each connection.
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    descriptors_a_rank = 4 if is_on_rank_0 else 2
    if 0 < limit < descriptors_a_rank * size + min(_SPARE_DESCRIPTORS, limit // 2):
        raise StoreGoneError(
            f"ulimit -n, at {limit}, leaves its store no room for more connections"
        )
    return Address(lambda: _to_server(host, port, is_on_rank_0), is_on_rank_0)


def in_process() -> tuple[Any, Address]:
    """Return a new store for ranks that are threads of this process, and its address."""
    store = _bindings.HashStore()
    return store, Address(lambda: Connection(store, lambda: None))


def _to_file(store: Any) -> Connection:
    # Keep only the path. The store must be freed when the connection closes, to remove its file.
    path = store.path

    def check() -> None:
        if not os.path.exists(path):  # A call would create it again.
            raise StoreGoneError("the store's file has been removed")

    return Connection(store, check)


def _to_server(host: str, port: int, may_end_first: bool) -> Connection:
    """Open a second connection, since the job's own is held for the whole of any ``wait``."""
    if not may_end_first:
        return Connection(_client(host, port), lambda: None)
    # Nothing is sent on this socket. It only shows when the server has closed.
    sentinel = socket.create_connection((host, port), _TO_CONNECT)
    sentinel.setblocking(False)

    def check() -> None:
        try:
            sentinel.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return
        except OSError:
            pass
        raise StoreGoneError("the store has closed")

    try:
        return Connection(_client(host, port), check, sentinel)
    except BaseException:
        sentinel.close()
        raise


def _client(host: str, port: int) -> Any:
    timeout = timedelta(seconds=_TO_CONNECT)
    client = _bindings.TCPStore(
        host, port, is_master=False, timeout=timeout, wait_for_workers=False
    )
    client.set_timeout(_NEVER)  # A host that a debugger has stopped may go on.
    return client
