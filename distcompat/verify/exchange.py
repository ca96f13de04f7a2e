"""Exchanges the ranks' records and votes, over the same backend that is being checked.

The exchange may itself go wrong. So each rank's row of records carries its own digest, and a vote
is a sum in which zero means "all is well", which no wrong scale can change.
"""

import contextlib
import functools
import hashlib
import operator
import socket
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import devices, modes, transfers
from distcompat.errors import summarize
from distcompat.fallbacks import executor
from distcompat.fallbacks.order import Order
from distcompat.fallbacks.pending import Pending, Send
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell, Collective, Op
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import Status, verdict_of
from distcompat.verify.digests import constant, digests

# The words of a row: its digest, a stamp that names its sender and turn, the sender's host name,
# and then the records.
_DIGEST, _STAMP, _HOST = range(3)
HEAD = _HOST + 8

_CHEAPER = Cell(Collective.ALL_GATHER_TENSOR, None, "uint8")

_BALLOT, _COPIES, _ROLL_BALLOTS = 10007, 9, 4
_REFUSES_WITHIN = 5.0
"""Seconds within which an error counts as a refusal.

A later error may be a timeout, which the other ranks would not share.
"""


class RefusedError(Exception):
    """The backend lacks the all-reduce of int32 or the all-gather of bytes."""


class Rows(NamedTuple):
    """The rows gathered from all ranks, on the host, and whether each arrived intact."""

    words: Tensor
    is_intact: Tensor

    def host(self, rank: int) -> str | None:
        name = bytes(self.words[rank, _HOST:HEAD].view(torch.uint8).tolist()).rstrip(b"\0")
        return name.decode(errors="replace") if self.is_intact[rank] else None

    def mended(self, other: "Rows") -> "Rows":
        """Return these rows, with the damaged ones taken from ``other``."""
        words = torch.where(self.is_intact[:, None], self.words, other.words)
        return Rows(words, self.is_intact | other.is_intact)


class Votes(NamedTuple):
    """What one rank, or any rank, has found in a turn."""

    is_wrong: bool
    is_damaged: bool
    """The exchange itself has gone wrong."""
    rolls_differ: bool = False


class InFlight(NamedTuple):
    pending: Pending
    result: Tensor


@dataclass(frozen=True)
class Link:
    """The means to run verification's own collectives on a group, during one of the job's calls."""

    plan: Plan
    rank: int
    size: int
    device: torch.device
    send: Send
    order: Order | None
    may_block: bool
    """False on a backend's own thread, where waiting for a collective would deadlock."""
    is_untried: bool = False
    """The backend has not yet run our collectives, so a prompt error means that it lacks them."""

    @property
    def goes_alone(self) -> bool:
        """Whether our calls must not overlap any other call (mooncake-two-calls-in-flight)."""
        return self.may_block and self.plan.traits.most_in_flight == 1

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Switch to a side stream, so that reading a result never waits for the job's kernels."""
        callers = devices.current_stream(self.device)
        with modes.unobserved(), contextlib.ExitStack() as stack:
            if callers is not None:
                stream = devices.side_stream(self.device, "verify")
                if self.goes_alone:
                    stack.callback(callers.wait_stream, stream)
                stack.enter_context(devices.on_stream(stream, self.device))
            yield

    def row(self, records: list[Tensor], turn: int) -> Tensor:
        """Join this rank's records into one row, headed by its digest, stamp and host name."""
        row = torch.cat([_head(self.device), *records])
        row[_STAMP].fill_(turn * self.size + self.rank + 1)
        try:
            row[:_STAMP] = digests(row[_STAMP:])
        except RuntimeError:  # The device lacks an op. The other ranks still expect a row.
            row[:_STAMP] = digests(row[_STAMP:].cpu())
        return row

    def gather(self, row: Tensor) -> InFlight:
        """Start an all-gather of every rank's row, as bytes."""
        rows = row.new_zeros(self.size, len(row))
        inputs, outputs = [row.view(torch.uint8)], rows.view(torch.uint8)
        call = Call(Collective.ALL_GATHER_TENSOR, self.rank, self.size, [outputs.view(-1)], inputs)
        if verdict_of(self.plan.verdicts, _CHEAPER).status is not Status.NATIVE:
            call = call.but(collective=Collective.ALL_GATHER, outputs=list(outputs))
        return InFlight(self._start(call), rows)

    def gather_by_sum(self, row: Tensor) -> InFlight:
        """Start gathering the rows by an all-reduce, for when the all-gather has damaged them."""
        rows = row.new_zeros(self.size, len(row))
        rows[self.rank] = row
        return InFlight(self.sum(rows.view(torch.int32).view(-1)).pending, rows)

    def rows(self, gathered: InFlight, turn: int) -> Rows:
        """Wait for the gathered rows, and check each one's digest and stamp."""
        words = self.result(gathered)
        stamps = torch.arange(self.size, device="cpu") + (turn * self.size + 1)
        is_intact = digests(words[:, _STAMP:], self.size) == words[:, _DIGEST]
        return Rows(words, is_intact & (words[:, _STAMP] == stamps))

    def vote(self, own: Votes, roll: int) -> InFlight:
        """Start the all-reduce of this rank's votes. ``roll`` is the digest of its list of calls.

        Each rank adds a number derived from its digest, and subtracts the number that the next rank
        would derive from the same digest. So the total is zero if all digests are equal.
        """
        drawn = (_drawn(roll, rank) for rank in (self.rank, (self.rank + 1) % self.size))
        numbers = [own.is_wrong, own.is_damaged, *map(operator.sub, *drawn)]
        ballots = [_BALLOT * number for number in numbers for _ in range(_COPIES)]
        return self.sum(
            constant(torch.tensor(ballots, dtype=torch.int32, device="cpu"), self.device)
        )

    def votes(self, voted: InFlight, own: Votes) -> Votes:
        """Wait for a vote and return its result, merged with this rank's ``own`` votes.

        Each total is the median of several copies. One that is not a multiple of `_BALLOT` was
        damaged by the backend, and is ignored.
        """
        copies = self.result(voted).tolist()
        totals = (
            sorted(copies[at : at + _COPIES])[_COPIES // 2] for at in range(0, len(copies), _COPIES)
        )
        wrong, damaged, *rolls = (0 if total % _BALLOT else total for total in totals)
        return Votes(own.is_wrong or wrong > 0, own.is_damaged or damaged > 0, any(rolls))

    def sum(self, tensor: Tensor, template: Call | None = None) -> InFlight:
        """Start an in-place all-reduce of ``tensor``: a SUM, unless a call is given to copy."""
        both = [tensor]
        call = template or Call(Collective.ALL_REDUCE, self.rank, self.size, [], [], Op.SUM)
        return InFlight(self._start(call.but(inputs=both, outputs=both)), tensor)

    def result(self, started: InFlight) -> Tensor:
        finish(started.pending)
        return transfers.to_host([started.result], self.device)[0]

    def _start(self, call: Call) -> Pending:
        """Start one of our collectives through the group's plan.

        Raise `RefusedError` if refused.
        """
        if self.goes_alone and self.order is not None:
            self.order.wait(self.device)
        began = time.monotonic()
        try:
            pending = executor.repair(self.plan, call, self.send, Counter())
            if self.goes_alone:
                finish(pending)
        except Exception as error:
            if self.is_untried and time.monotonic() - began < _REFUSES_WITHIN:
                raise RefusedError(f"it cannot do {call.cell} ({summarize(error)})") from error
            raise
        return pending


def finish(pending: Pending) -> None:
    pending.finish()
    pending.works = []  # Some backends' Work does its copy again at each wait.


def _drawn(roll: int, rank: int) -> bytes:
    return hashlib.blake2s(f"{roll}/{rank}".encode(), digest_size=_ROLL_BALLOTS).digest()


@functools.cache
def _head(device: torch.device) -> Tensor:
    """Return the start of a row: zeros for the digest and stamp, then this host's name."""
    room = 8 * (HEAD - _HOST)
    head = bytes(8 * _HOST) + socket.gethostname().encode()[:room].ljust(room, b"\0")
    return constant(torch.frombuffer(bytearray(head), dtype=torch.int64), device)
