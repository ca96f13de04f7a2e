"""Sharing the members' records, over the very backend that is under suspicion.

So each row carries its own digest, and a vote is a sum in which "all is well" is zero, which no
wrong scale can change.
"""

import contextlib
import functools
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import devices, modes
from distcompat.fallbacks import executor
from distcompat.fallbacks.pending import Pending, Send
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell, Collective, Op
from distcompat.plan.plan import Plan
from distcompat.plan.verdicts import Status, verdict_of
from distcompat.verify.digests import digests

# A row's words: its digest, a stamp of its sender and turn, the sender's host, then the records.
_DIGEST, _STAMP, _HOST = range(3)
HEAD = _HOST + 8

CELLS = (Cell(Collective.ALL_GATHER, None, "uint8"), Cell(Collective.ALL_REDUCE, Op.SUM, "int32"))
"""The calls that verifying needs. Every probe tries them, so that none has to in mid-job."""
_CHEAPER = Cell(Collective.ALL_GATHER_TENSOR, None, "uint8")

_BALLOT, _COPIES = 10007, 9


class Rows(NamedTuple):
    """Every member's, on the host."""

    words: Tensor
    is_intact: Tensor

    def host(self, member: int) -> str | None:
        name = bytes(self.words[member, _HOST:HEAD].view(torch.uint8).tolist()).rstrip(b"\0")
        return name.decode(errors="replace") if self.is_intact[member] else None

    def mended(self, other: "Rows") -> "Rows":
        words = torch.where(self.is_intact[:, None], self.words, other.words)
        return Rows(words, self.is_intact | other.is_intact)


class Votes(NamedTuple):
    is_wrong: bool
    is_damaged: bool
    """The exchange itself has gone wrong."""


class InFlight(NamedTuple):
    pending: Pending
    result: Tensor


@dataclass(frozen=True)
class Link:
    """The way to a group's other members, for as long as one of the job's calls lasts."""

    plan: Plan
    rank: int
    size: int
    device: torch.device
    send: Send

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """On a stream of its own, so that reading a result never waits for the job's kernels."""
        module = devices.stream_module(self.device.type)
        with modes.unobserved(), contextlib.ExitStack() as stack:
            if module is not None:
                stream = devices.side_stream(self.device, "verify")
                stack.enter_context(devices.on_stream(stream, self.device))
            yield

    def row(self, records: list[Tensor], turn: int) -> Tensor:
        row = torch.cat([_head(self.device), *records])
        row[_STAMP].fill_(turn * self.size + self.rank + 1)
        row[:_STAMP] = digests(row[_STAMP:])
        return row

    def gather(self, row: Tensor) -> InFlight:
        rows = row.new_zeros(self.size, len(row))
        inputs, outputs = [row.view(torch.uint8)], rows.view(torch.uint8)
        call = Call(Collective.ALL_GATHER_TENSOR, self.rank, self.size, [outputs.view(-1)], inputs)
        if verdict_of(self.plan.verdicts, _CHEAPER).status is not Status.NATIVE:
            call = call.but(collective=Collective.ALL_GATHER, outputs=list(outputs))
        return InFlight(self._start(call), rows)

    def gather_by_sum(self, row: Tensor) -> InFlight:
        rows = row.new_zeros(self.size, len(row))
        rows[self.rank] = row
        return InFlight(self.sum(rows.view(torch.int32).view(-1)).pending, rows)

    def rows(self, gathered: InFlight, turn: int) -> Rows:
        words = self.result(gathered)
        stamps = torch.arange(self.size, device="cpu") + (turn * self.size + 1)
        is_intact = digests(words[:, _STAMP:], self.size) == words[:, _DIGEST]
        return Rows(words, is_intact & (words[:, _STAMP] == stamps))

    def vote(self, own: Votes) -> InFlight:
        ballots = torch.zeros(len(own), _COPIES, dtype=torch.int32, device=self.device)
        for ballot, is_so in zip(ballots, own, strict=True):
            ballot.fill_(_BALLOT * is_so)
        return self.sum(ballots.view(-1))

    def votes(self, voted: InFlight, own: Votes) -> Votes:
        """A number that no ballots add up to is the backend's doing, and is ignored."""
        totals = self.result(voted).view(len(own), -1).median(1).values.tolist()
        by_any = (total > 0 and total % _BALLOT == 0 for total in totals)
        return Votes(*(is_so or other for is_so, other in zip(own, by_any, strict=True)))

    def sum(self, tensor: Tensor, like: Call | None = None) -> InFlight:
        both = [tensor]
        call = like or Call(Collective.ALL_REDUCE, self.rank, self.size, [], [], Op.SUM)
        return InFlight(self._start(call.but(inputs=both, outputs=both)), tensor)

    def result(self, started: InFlight) -> Tensor:
        finish(started)
        return started.result.cpu()

    def _start(self, call: Call) -> Pending:
        return executor.repair(self.plan, call, self.send, Counter())


def finish(started: InFlight) -> None:
    started.pending.finish()
    started.pending.works = []  # Some backends' Work does its copy again at each wait.


@functools.cache
def _head(device: torch.device) -> Tensor:
    room = 8 * (HEAD - _HOST)
    head = bytes(8 * _HOST) + socket.gethostname().encode()[:room].ljust(room, b"\0")
    return torch.frombuffer(bytearray(head), dtype=torch.int64).to(device)
