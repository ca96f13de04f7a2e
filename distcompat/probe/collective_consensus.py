"""Consensus through the group's own collectives, for subgroups and for groups with no store.

A subgroup's store cannot be trusted. With ``device_id=``, torch 2.8 and 2.9 give the siblings of
one split the same store prefix, and torch 2.10 can give the ranks of one group different ones.
"""

import contextlib
import ctypes
import functools
import struct
import zlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import transfers
from distcompat.errors import MissingRanksError, ProbeError, summarize
from distcompat.plan.calls import Call
from distcompat.plan.cells import Collective, Op
from distcompat.probe.consensus import Decide, decided, decision_in, pack, unpack
from distcompat.probe.deadline import Deadline, StuckError
from distcompat.probe.runner import Started

_HEADER = struct.Struct(">II")
"""The header of a piece of a message: the piece's checksum, and the whole message's length."""

_FIRST_PIECE = 248
"""The bytes in a message's first piece. Most messages fit, and so need no second exchange."""

Piece = tuple[int, bytes]
"""The length of a rank's whole message, and the bytes of it that one exchange has carried."""


class CollectiveConsensus:
    """A `Consensus` in which every rank receives every message and makes the decision itself.

    ``decide`` must therefore be a pure function. The backend has not been probed yet and may be
    faulty, so each message is sent twice, by an all-gather and by an all-reduce. A rank reads
    whichever copy has a good checksum.

    Args:
        start: Starts a call on the group.
        rank: This rank, within the group.
        size: The number of ranks in the group.
        device: The device for the messages' tensors.
        what: What is being probed, for error messages.
        advice: What to tell the user if a rank does not arrive. A collective cannot tell which.
        beside: A deadline whose stream to share, since each stream caches memory of its own.
    """

    name = "collective"

    def __init__(
        self,
        start: Callable[[Call], Started],
        rank: int,
        size: int,
        device: torch.device,
        what: str,
        advice: str,
        beside: Deadline | None = None,
    ) -> None:
        self._start = start
        self._rank = rank
        self._size = size
        self._device = device
        self._what = what
        self._advice = advice
        self._beside = beside or Deadline()
        self._failure = ""

    def agree(
        self, message: Any, decide: Decide, timeout: float, among: Collection[int] | None = None
    ) -> Any:
        envelopes = self.exchange([self._failure, message], timeout)
        return decision_in(unpack(pack(decided(dict(enumerate(envelopes)), decide))))

    def abandon(self, reason: str, timeout: float) -> None:
        self._failure = f"on group rank {self._rank}: {reason}"
        with contextlib.suppress(ProbeError):
            self.agree(None, list, timeout)

    def close(self) -> None:
        """Do nothing, since there is no store to keep alive."""

    def exchange(self, value: Any, timeout: float) -> list[Any]:
        """Return every rank's value, in rank order. The host waits for the device once or twice.

        Raises `ProbeError` if the backend cannot carry the values, and `MissingRanksError` if the
        ranks may no longer be making the same calls.
        """
        data, deadline = pack(value), self._beside.with_stall(timeout)
        if self._size == 1:
            return [unpack(data)]
        try:
            gathered = deadline.run(self._device, lambda: self._gather(data, deadline))
        except ProbeError as error:
            raise MissingRanksError(
                f"Some member did not take part in distcompat's probe of {self._what} ({error}; "
                f"this rank waited up to {timeout:g} s). {self._advice}"
            ) from None
        if isinstance(gathered, str):
            raise ProbeError(gathered)
        return list(map(functools.cache(unpack), gathered))

    def _gather(self, data: bytes, deadline: Deadline) -> list[bytes] | str:
        """Return every rank's bytes, or a string that says why the backend moved none."""
        heads = self._gather_pieces(data, 0, _FIRST_PIECE, deadline)
        if isinstance(heads, str):
            return heads
        rest = max(length for length, _ in heads) - _FIRST_PIECE
        if rest <= 0:
            return [head for _, head in heads]
        tails = self._gather_pieces(data, _FIRST_PIECE, rest + -rest % 8, deadline)
        if isinstance(tails, str):
            return tails
        return [head + tail for (_, head), (_, tail) in zip(heads, tails, strict=True)]

    def _gather_pieces(
        self, data: bytes, offset: int, width: int, deadline: Deadline
    ) -> list[Piece] | str:
        """Exchange ``width`` bytes of each message from ``offset``, or return why none moved."""
        piece = data[offset : offset + width]
        slot = _HEADER.pack(zlib.crc32(piece, len(data)), len(data)) + piece.ljust(width, b"\0")
        alone = bytes(self._rank * len(slot)) + slot
        alone = alone.ljust(self._size * len(slot), b"\0")
        copies, refusals = self._send_twice(slot, alone, deadline)
        if not copies:
            return f"{self._what} failed every call: {refusals[0]}"
        if alone in copies and all(copy in (alone, bytes(len(alone))) for copy in copies):
            return f"{self._what} moves no data"
        pieces = []
        for start in range(0, len(alone), len(slot)):
            found = (_read(copy[start : start + len(slot)], offset) for copy in copies)
            whole = next(filter(None, found), None)
            if whole is None:
                raise StuckError("what arrived was not its message, so it may be in another call")
            pieces.append(whole)
        return pieces

    def _send_twice(
        self, slot: bytes, alone: bytes, deadline: Deadline
    ) -> tuple[list[bytes], list[str]]:
        """Return all the ranks' slots from each call that succeeded, and the errors of the others.

        ``slot`` is this rank's input to the all-gather. ``alone`` is its input to the all-reduce,
        which has the slot in this rank's place and zeros everywhere else.
        """
        on_host = [
            torch.frombuffer(bytearray(slot), dtype=torch.uint8),
            torch.frombuffer(bytearray(len(alone)), dtype=torch.uint8),
            torch.frombuffer(bytearray(alone), dtype=torch.int32),
        ]
        own, gathered, summed = (transfers.to_device(tensor, self._device) for tensor in on_host)
        place, parts, sums = (self._rank, self._size), list(gathered.split(len(slot))), [summed]
        results, refusals = [], []
        for call, result in (
            (Call(Collective.ALL_GATHER, *place, parts, [own]), gathered),
            (Call(Collective.ALL_REDUCE, *place, sums, sums, Op.SUM), summed),
        ):
            deadline.progress()
            try:
                self._start(call).finish()
                results.append(result)
            except Exception as error:
                deadline.check_refusal()
                refusals.append(summarize(error))
        return list(map(_bytes_of, transfers.to_host(results, self._device))), refusals


def _read(slot: bytes, offset: int) -> Piece | None:
    """Return the piece in a rank's slot, or None if it is damaged."""
    checksum, length = _HEADER.unpack_from(slot)
    piece = slot[_HEADER.size :][: max(0, length - offset)]
    return (length, piece) if length and zlib.crc32(piece, length) == checksum else None


def _bytes_of(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
