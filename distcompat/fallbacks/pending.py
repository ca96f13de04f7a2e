"""A fallback in flight: the backend's calls, and the local steps that follow them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from torch import Tensor

from distcompat.errors import UnsupportedError
from distcompat.plan.calls import Call

SCRATCH_BYTES = 32 << 20
NO_LIMIT = math.inf

T = TypeVar("T")


@dataclass(slots=True)
class Pending:
    """The calls that a fallback has given the backend, and the steps to run when they finish."""

    works: list[Any] = field(default_factory=list)
    """The backend's ``Work`` objects."""
    steps: list[Callable[[], object]] = field(default_factory=list)
    """The local work to do afterwards, such as a division or a copy. A step never communicates."""
    buffers: list[Tensor] = field(default_factory=list)
    """The tensors that the works and the steps use, kept alive until the steps have run."""
    most_in_flight: float = 1
    """How many calls the backend can take at once, or `NO_LIMIT` if the caller must not wait."""
    held_back: bool = False
    """Whether the backend is coalescing, and will not start the calls until the batch ends."""

    def then(self, step: Callable[[], object]) -> "Pending":
        """Add a step to run after the backend's calls, and return this object."""
        self.steps.append(step)
        return self

    def finish(self) -> None:
        """Wait, then run the steps. On an accelerator the current stream waits, not the host."""
        self.wait()
        self.run_steps()

    def wait(self, *timeout: timedelta) -> None:
        if self.held_back:
            raise UnsupportedError(
                "This call's fallback takes several steps, so it cannot be part of a coalesced "
                "batch. Make the call outside the batch."
            )
        for work in self.works:
            work.wait(*timeout)

    def run_steps(self) -> None:
        for step in self.steps:
            step()
        self.steps, self.buffers = [], []

    def is_completed(self) -> bool:
        """Return whether the backend reports that `wait` would not block."""
        try:
            return all(work.is_completed() for work in self.works)
        except (RuntimeError, AttributeError):  # A backend need not be able to tell.
            return False

    def futures(self) -> list[Any] | None:
        """Return the backend's futures, or None if some call has none."""
        try:
            return [work.get_future() for work in self.works]
        except (RuntimeError, AttributeError):
            return None

    def has_futures_done(self) -> bool:
        """Return whether every call has a future, and all of those are done.

        NCCL's futures are done from the start, since its ``wait`` blocks only a stream.
        """
        futures = self.futures()
        return futures is not None and all(future.done() for future in futures)

    def absorb(self, other: "Pending") -> None:
        """Add another fallback's calls, steps and buffers to these."""
        self.works += other.works
        self.steps += other.steps
        self.buffers += other.buffers
        self.held_back |= other.held_back
        self.most_in_flight = max(self.most_in_flight, other.most_in_flight)

    @property
    def may_wait(self) -> bool:
        return self.most_in_flight != NO_LIMIT

    @property
    def is_full(self) -> bool:
        return len(self.works) >= self.most_in_flight


Send = Callable[[Call], Pending]


def together(start: Callable[[T], Pending], items: Iterable[T], in_turn: bool = False) -> Pending:
    """Call ``start`` for each item, with as many calls in flight as the backend can take.

    With ``in_turn``, each item is finished before the next starts, which bounds scratch memory.
    That is ignored where the caller must not wait.
    """
    in_flight = Pending()
    for item in items:
        if in_flight.is_full or (in_turn and in_flight.may_wait):
            in_flight.finish()
            in_flight = Pending()  # The backend's Works hold the last calls' buffers.
        in_flight.absorb(start(item))
    return in_flight


def cut(tensor: Tensor, piece: slice | None, rows: int = 1) -> Tensor:
    """Return a slice of a flat tensor, or the same slice of each of its ``rows`` equal parts."""
    if piece is None:
        return tensor
    return tensor[piece] if rows == 1 else tensor.view(rows, -1)[:, piece]


def in_pieces(
    length: int, scratch: int, own: int, start: Callable[[slice | None], Pending]
) -> Pending:
    """Call ``start`` on one slice of ``range(length)`` at a time, to bound scratch memory.

    ``scratch`` is the bytes of scratch memory that the whole call would need, and ``own`` is the
    bytes in the call's own tensors. A piece may use half of ``own`` or 32 MiB, whichever is more.
    All three numbers must be the same on every rank. A call that needs at most 32 MiB is not
    sliced, and ``start`` gets None.
    """
    if scratch <= SCRATCH_BYTES:
        return start(None)
    pieces = -(-scratch // max(SCRATCH_BYTES, own // 2))
    width = max(1, -(-length // max(1, pieces)))
    slices = (slice(offset, offset + width) for offset in range(0, length, width))
    return together(start, slices, in_turn=True)
