"""Records one rank's view of one collective, and compares the records of all ranks.

A record stays on the device until the ranks exchange it.
"""

import itertools
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import devices, dynamo, modes, transfers
from distcompat.errors import summarize
from distcompat.fallbacks import layout
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.pending import Pending
from distcompat.plan.calls import Call
from distcompat.plan.cells import ALL_TO_ALLS, DTYPES, REDUCTIONS, Cell, Collective, Kind, Op
from distcompat.verify import blocks, moves, reductions, samples
from distcompat.verify.digests import digests
from distcompat.verify.outcome import Outcome

# The int64 words at the head of a record. Two halves follow: the inputs', then the outputs'.
_IS_MADE, _IS_WIDE, _DIGEST, _FACTOR, _NARROW_FACTOR, _DTYPE, _SURPLUS, _HEAD = range(8)
WORDS_A_SAMPLE = 2 + blocks.ROWS
"""Words that each sample adds to a reduction's record.

Each half of the record holds the samples, and a table with half as many blocks as samples.
"""
_ALL_REDUCES = (Collective.ALL_REDUCE, Collective.ALL_REDUCE_COALESCED)


class Checked(NamedTuple):
    """Identifies a checked call. Its ``number`` is the same on every rank."""

    cell: Cell
    elements: int
    """The number of elements in the call's largest tensor."""
    number: int
    line: str


def words_for(collective: Collective, size: int, most_samples: int) -> int:
    """Return the length of a record, in int64 words, for a group of ``size`` ranks."""
    if collective in REDUCTIONS:
        return _HEAD + 2 * WORDS_A_SAMPLE * (most_samples // 2)
    return _HEAD + 2 * min(size, most_samples)


def _samples_and_table(half: Tensor) -> tuple[Tensor, Tensor]:
    """Split half of a reduction's record into its samples and its table of block sums."""
    count = 2 * half.shape[-1] // WORDS_A_SAMPLE
    return half[..., :count], half[..., count:].unflatten(-1, (blocks.ROWS, -1))


@dataclass
class Check:
    """The check of one call on this rank. It keeps none of the call's tensors alive.

    A rank that cannot make its record sends zeros, and then all ranks skip the check.
    """

    call: Checked
    words: int
    seed: int
    failure: str = ""
    """The error that kept this rank from making its record, if there was one."""
    _record: Tensor | None = None
    _is_done: bool = False
    _event: object = None
    _segments: list[samples.Segment] = field(default_factory=list)
    _regions: list[blocks.Region] = field(default_factory=list)
    _work: Callable[[], HostWork | None] = lambda: None

    def _halves(self, record: Tensor) -> Sequence[Tensor]:
        return record[..., _HEAD:].chunk(2, -1)

    def read_inputs(self, call: Call) -> None:
        """Record the call's inputs, unless it cannot be checked. Call this before it starts."""
        # A lazily conjugated or negated tensor's memory does not hold its values.
        is_lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in call.tensors)
        if not is_lazy and not _overlap(call.outputs):
            self._attempt(self._read_inputs, call)

    def follow(self, call: Call, pending: Pending) -> None:
        """Record the outputs as the last step of ``pending``, before anyone can change them."""
        if self._record is not None:
            pending.buffers += [self._record, *call.tensors]
            pending.then(lambda: self._attempt(self._read_outputs, call))

    def set_work(self, work: HostWork) -> None:
        """Remember the ``Work`` of a call whose outputs are not yet read, for `finish`."""
        self._work = weakref.ref(work)

    @dynamo.untraced
    def _attempt(self, read: Callable[[Call], None], call: Call) -> None:
        """Run ``read``. If it raises, drop the record and keep the error in ``failure``."""
        try:
            with modes.unobserved():
                read(call)
        except Exception as error:  # The device may lack an op. The job must go on.
            self._record, self.failure = None, summarize(error)

    def _read_inputs(self, call: Call) -> None:
        self._record = record = torch.zeros(self.words, dtype=torch.int64, device=call.device)
        record[_IS_MADE].fill_(1)
        half = self._halves(record)[0]
        if call.collective in ALL_TO_ALLS and any(map(Tensor.numel, call.tensors)):
            sent, received = (sum(t.nbytes for t in side) for side in (call.inputs, call.outputs))
            record[_DTYPE].fill_(1 + list(DTYPES).index(str(self.call.cell.dtype)))
            record[_SURPLUS].fill_(sent - received)
        if call.op is None:
            moves.record_sent(call, half)
            return
        sampled, table = _samples_and_table(half)
        self._segments = samples.choose(call, len(sampled), self.seed)
        samples.record(self._segments, call.inputs, sampled, is_input=True)
        self._regions = blocks.cut(call, table.shape[1])
        blocks.record_inputs(self._regions, call, table)
        record[_IS_WIDE].fill_(blocks.sums_in_float64(call))
        if call.op is Op.PREMUL_SUM:
            _record_factor(call.factor, record)

    def _read_outputs(self, call: Call) -> None:
        record = self._record
        assert record is not None
        half = self._halves(record)[1]
        if call.op is None:
            moves.record_received(call, half)
        else:
            sampled, table = _samples_and_table(half)
            samples.record(self._segments, call.outputs, sampled, is_input=False)
            blocks.record_outputs(self._regions, call, table)
        if call.collective in _ALL_REDUCES:
            for index, output in enumerate(call.outputs):
                record[_DIGEST : _DIGEST + 1].add_(digests(output), alpha=2 * index + 1)
        if module := devices.stream_module(record.device.type):
            self._event = module.current_stream(record.device).record_event()
        self._is_done = True

    def finish(self) -> None:
        """Finish the call's ``Work``, if its outputs have yet to be recorded."""
        if not self._is_done and (work := self._work()) is not None:
            work.finish()

    def take_record(self, device: torch.device) -> Tensor:
        """Hand over the record on ``device``, ready for use on the current stream.

        Return zeros if this rank has no finished record.
        """
        record = self._record
        if record is None or not self._is_done:
            return torch.zeros(self.words, dtype=torch.int64, device=device)
        self._record = None
        if module := devices.stream_module(record.device.type):
            stream = module.current_stream(record.device)
            stream.wait_event(self._event)
            devices.record_stream(record, stream)
        if device.type == "cpu":
            return transfers.to_host([record], record.device)[0]
        return record.to(device)

    def is_complete(self, records: Tensor) -> bool:
        """Whether the ranks' records can be compared.

        They cannot if a rank has no record, or if the ranks pass an all-to-all's bytes under
        different dtypes.
        """
        dtypes_differ = len(set(records[:, _DTYPE].tolist()) - {0}) > 1
        is_recast = dtypes_differ and not records[:, _SURPLUS].sum()
        return bool(records[:, _IS_MADE].all()) and not is_recast

    def judge(self, records: Tensor, ranks: Sequence[int], must_agree: bool) -> Outcome | None:
        """Return what is wrong with the call, or None. ``records`` has one row for each rank.

        ``must_agree`` requires an all-reduce of floats to give the same bits on every rank.
        """
        (collective, op, dtype, _), (inputs, outputs) = self.call.cell, self._halves(records)
        if op is None:
            return moves.judge(inputs, outputs, ranks)
        factors = records[:, _FACTOR].contiguous().view(torch.float64)
        factors = factors + records[:, _NARROW_FACTOR].to(torch.int32).view(torch.float32)
        (given, given_table), (got, got_table) = map(_samples_and_table, (inputs, outputs))
        outcome = reductions.judge_samples(op, self._segments, given, got, factors, ranks)
        is_wide = records[:, _IS_WIDE] != 0
        if not (outcome and outcome.is_wrong):
            tables = given_table, got_table, is_wide
            outcome = reductions.judge_blocks(op, self._regions, *tables, factors, ranks) or outcome
        if (outcome and outcome.is_wrong) or collective not in _ALL_REDUCES:
            return outcome
        is_float = DTYPES[str(dtype)].kind in (Kind.FLOAT, Kind.COMPLEX)
        # A NaN's sign and payload depend on the order of a sum's operands.
        has_nan = blocks.floats_of(got_table, is_wide)[:, blocks.LARGEST].isnan().any(1).all()
        if is_float and (has_nan or not must_agree):
            return outcome
        found = records[:, _DIGEST].tolist()
        return reductions.judge_agreement(found, is_float, ranks) or outcome


def _overlap(outputs: list[Tensor]) -> bool:
    """Whether the outputs share memory, in which case there is no single correct result.

    This happens when a script passes one buffer for all the parts that it does not want.
    """
    filled = [tensor for tensor in outputs if tensor.numel()]
    if any(0 in tensor.stride() and not layout.is_dense(tensor) for tensor in filled):
        return True
    spans = sorted((t.data_ptr(), t.nbytes if layout.is_dense(t) else 1) for t in filled)
    return any(start + size > other for (start, size), (other, _) in itertools.pairwise(spans))


def _record_factor(factor: float | Tensor, record: Tensor) -> None:
    """Store the bits of a PREMUL_SUM factor in the record.

    A factor on the device is not read by the host. It is stored as float32 unless it is float64
    already, because many devices have no float64.
    """
    if not isinstance(factor, Tensor) or factor.is_cpu:
        record[_FACTOR].fill_(struct.unpack("q", struct.pack("d", float(factor)))[0])
    elif factor.dtype is torch.float64:
        record[_FACTOR].copy_(factor.reshape(()).view(torch.int64))
    else:
        record[_NARROW_FACTOR].copy_(factor.reshape(()).to(torch.float32).view(torch.int32))
