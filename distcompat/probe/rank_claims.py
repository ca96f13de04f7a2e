"""Noticing that two processes claim one rank, while ``init_process_group`` waits for another.

A store may hold the claims of an earlier attempt, so finding one there proves nothing. The proof is
that another process writes over this one's claim while this one is still inside its own init. That
is only ever a warning, so it cannot end a job that works.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from distcompat.c10d import daemon_threads, stores

_FIRST_LOOK = 2.0
_LATER_BY_RANK = 0.01
"""Seconds for each rank, so that a large job's looks reach the store at a hundred a second."""
_LOOKS = 8
_PATIENCE = 2.0
_CURE = "Give each process its own RANK, and each node its own node rank."


class RankClaims:
    """This process's claims, one for each default group that it makes."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._inits = 0
        self._open: dict[int, _Claim] = {}
        """By thread, since ranks may be threads."""

    @contextlib.contextmanager
    def claiming(self, store: Any, rank: int | None, size: int) -> Iterator[None]:
        """Claim the rank, and wrap the making of the backends, which is where gloo waits."""
        self._end(has_failed=False)
        self._inits += 1
        if rank is not None and size > 1:
            # Another process may rightly take this rank in a later attempt, or in a later init.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            init = f"{attempt}/{self._inits}"
            # A store that cannot be shared, or a limit on threads, only means that nobody looks.
            with contextlib.suppress(stores.StoreGoneError, RuntimeError):
                self._open[threading.get_ident()] = _Claim(store, init, rank, size, self._warn)
        with self._ending_on_an_error():
            if claim := self._open.get(threading.get_ident()):
                claim.wait_until_made()
            yield

    @contextlib.contextmanager
    def checking_in(self) -> Iterator[None]:
        """Wrap the check-in, where a backend that connects later waits. The claim ends with it."""
        with self._ending_on_an_error():
            yield
        self._end(has_failed=False)

    @contextlib.contextmanager
    def _ending_on_an_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(has_failed=isinstance(error, Exception))
            raise

    def _end(self, has_failed: bool) -> None:
        if claim := self._open.pop(threading.get_ident(), None):
            claim.end(has_failed)


class _Claim:
    """One process's claim, which a thread writes and, if the init lasts, reads now and then.

    The writing takes two store calls. A thread makes them, so that a frozen store cannot hold up
    the init beyond its own time-out. It reads over a new connection, since the job's is held for
    the whole of any ``wait``.
    """

    def __init__(
        self, store: Any, init: str, rank: int, size: int, warn: Callable[[str], None]
    ) -> None:
        self._store, self._address = store, stores.address_of(store, size)
        self._rank, self._size, self._warn = rank, size, warn
        self._place = f"distcompat/claims/{init}/{size}/{rank}"
        self._own = f"{os.urandom(16).hex()} process {os.getpid()} on {socket.gethostname()}"
        self._has_failed = False
        self._is_made, self._is_over = threading.Event(), threading.Event()
        self._thread = daemon_threads.start("distcompat-claim", self._keep)

    def wait_until_made(self) -> None:
        self._is_made.wait(_PATIENCE)

    def end(self, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._is_over.set()
        self._thread.join(_PATIENCE)

    def _write(self) -> tuple[str, str]:
        """Write the claim. Return its key, and the first claim that was made to this rank."""
        store, self._store = self._store, None  # Holding it would keep its port after a destroy.
        try:
            # A second connection lacks the store's prefixes. So the first process to come here
            # names a key outside them, which no job under another prefix can share.
            proposal = stores.padded(self._own.encode())
            first = store.compare_set(self._place, "", proposal).decode().strip()
            key = f"distcompat/claims/{first.partition(' ')[0]}"
            stores.without_prefixes(store).set(key, self._own)
        finally:
            self._is_made.set()
        return key, first

    def _keep(self) -> None:
        # A store that fails is for the init itself to complain of.
        with contextlib.suppress(RuntimeError, OSError, stores.StoreGoneError):
            key, first = self._write()
            for look in range(_LOOKS):
                if self._is_over.wait((_FIRST_LOOK + _LATER_BY_RANK * self._rank) * 2**look):
                    break
                if self._finds_a_rival(key):
                    return
            if self._has_failed and not self._finds_a_rival(key) and self._may_still_run(first):
                self._warn(
                    f"Rank {self._rank} was claimed earlier by {_who(first)}. If that is still "
                    f"running, two processes claim one rank. {_CURE}"
                )

    def _may_still_run(self, claim: str) -> bool:
        """Whether a claim is another process's, unless that was on this host and has ended."""
        _, _, pid, _, host = claim.split(" ", 4)
        has_ended = host == socket.gethostname() and not os.path.exists(f"/proc/{pid}")
        return claim != self._own and not has_ended

    def _finds_a_rival(self, key: str) -> bool:
        with contextlib.closing(self._address.connect()) as connection:
            connection.check()
            rival = connection.store.get(key).decode()
            if rival == self._own:
                return False
            self._warn(
                f"Two processes claim rank {self._rank} of {self._size}: {_who(self._own)} and "
                f"{_who(rival)}. {_CURE}"
            )
            connection.store.set(key, self._own)  # So that the rival sees it too.
        return True


def _who(claim: str) -> str:
    return claim.partition(" ")[2]
