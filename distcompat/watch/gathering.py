"""Collects the ranks' snapshots from their posts, for one round or one ``check()``."""

import time
from collections.abc import Callable, Iterable

from distcompat.watch import board, processes
from distcompat.watch.board import DONE
from distcompat.watch.census import Census
from distcompat.watch.snapshot import Silence, Snapshot

_NOT_YET = "has not reached this init_process_group, or runs without the watch"
_MOVED_ON = "has left this group for another init_process_group"


class Gathering:
    """The snapshots collected so far, and the ranks that have yet to answer."""

    def __init__(
        self, ranks: Iterable[int], token: str, accepts: Callable[[bytes], Snapshot | None]
    ) -> None:
        """``accepts`` returns the snapshot in a post, or None if it is not the one wanted."""
        self.awaited = dict.fromkeys(ranks, b"")
        """The ranks that have yet to answer, each with its latest post."""
        self._token, self._accepts = token, accepts
        self._began, self._process = time.monotonic(), processes.own_process()
        self._snapshots: dict[int, Snapshot] = {}
        self._delays: dict[int, float] = {}
        self._silent: dict[int, Silence] = {}

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def take(self, posts: dict[int, bytes]) -> None:
        """Keep the snapshots of those ``posts`` that are answers."""
        elapsed = self.elapsed
        for rank, post in posts.items():
            if post != self.awaited[rank]:
                self.awaited[rank] = post
                snapshot = self._last_in(post) if board.answers(post, DONE) else self._accepts(post)
                if snapshot:
                    self._snapshots[rank], self._delays[rank] = snapshot, elapsed
                    del self.awaited[rank]

    def _last_in(self, post: bytes) -> Snapshot | None:
        """Return the snapshot in a rank's final post, which answers all later rounds."""
        snapshot = board.snapshot_in(post)
        return snapshot if snapshot and self._token and snapshot.token == self._token else None

    def give_up(self, only_on_the_dead: bool) -> None:
        """Mark the ranks that have not answered as silent, or only those known to be dead."""
        for rank, post in list(self.awaited.items()):
            silence = self._silence(post)
            if not only_on_the_dead or silence.state == processes.DEAD:
                self._silent[rank] = silence
                del self.awaited[rank]

    def _silence(self, post: bytes) -> Silence:
        """Describe a rank that has not answered, from its latest post and from /proc."""
        last = board.snapshot_in(post)
        if last is None or last.ended or last.token not in ("", self._token):
            return Silence(None, _NOT_YET)
        state = processes.state_of(last.process, self._process)
        # Until init has returned, the post may be from a process that ran before a restart.
        is_stale = state == processes.DEAD and not self._token
        return Silence(None, _NOT_YET) if is_stale else Silence(last, state)

    def census(self, size: int, rank: int, own: Snapshot) -> Census:
        """Build the census from ``own`` and the snapshots that belong to the same init."""
        snapshots, silent = {rank: own}, dict(self._silent)
        for other, snapshot in self._snapshots.items():
            if snapshot.token == own.token:
                snapshots[other] = snapshot
            elif snapshot.token and own.token:
                silent[other] = Silence(None, _MOVED_ON)
            elif snapshot.token and snapshot.waited >= self.elapsed:
                silent[other] = Silence(None, _NOT_YET)
            # Otherwise one of the two ranks has only just finished its init, or begun another.
        return Census(size, snapshots, silent, self._delays, rank=rank)
