"""One member's record of one call. It stays on the device until it is exchanged."""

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

# A record's words. After these come two halves: for the inputs, and for the outputs.
_IS_MADE, _IS_WIDE, _DIGEST, _FACTOR, _NARROW_FACTOR, _DTYPE, _SURPLUS, _HEAD = range(8)
WORDS_A_SAMPLE = 2 + blocks.ROWS
"""Each half of a reduction's record has the samples, and a table of half as many blocks."""
_ALL_REDUCES = (Collective.ALL_REDUCE, Collective.ALL_REDUCE_COALESCED)


class Checked(NamedTuple):
    """Which call it is. Its number is the same on every member."""

    cell: Cell
    elements: int
    """In its largest tensor."""
    number: int
    line: str


def words_for(collective: Collective, size: int, most_samples: int) -> int:
    if collective in REDUCTIONS:
        return _HEAD + 2 * WORDS_A_SAMPLE * (most_samples // 2)
    return _HEAD + 2 * min(size, most_samples)


def _samples_and_table(half: Tensor) -> tuple[Tensor, Tensor]:
    count = 2 * half.shape[-1] // WORDS_A_SAMPLE
    return half[..., :count], half[..., count:].unflatten(-1, (blocks.ROWS, -1))


@dataclass
class Check:
    """It holds none of the call's tensors. A member that cannot make its record abstains."""

    call: Checked
    words: int
    seed: int
    failure: str = ""
    """Why this member has abstained, if not by choice."""
    _record: Tensor | None = None
    _is_done: bool = False
    _event: object = None
    _segments: list[samples.Segment] = field(default_factory=list)
    _regions: list[blocks.Region] = field(default_factory=list)
    _work: Callable[[], HostWork | None] = lambda: None

    def _halves(self, record: Tensor) -> Sequence[Tensor]:
        return record[..., _HEAD:].chunk(2, -1)

    def read_inputs(self, call: Call) -> None:
        """Before the call starts."""
        # The memory of these does not hold their values.
        is_lazy = any(tensor.is_conj() or tensor.is_neg() for tensor in call.tensors)
        if not is_lazy and not _overlap(call.outputs):
            self._attempt(self._read_inputs, call)

    def follow(self, call: Call, pending: Pending) -> None:
        """The outputs are read as the call's last step, before anyone may change them."""
        if self._record is not None:
            pending.buffers += [self._record, *call.tensors]
            pending.then(lambda: self._attempt(self._read_outputs, call))

    def set_work(self, work: HostWork) -> None:
        """For a call whose steps after are still to run."""
        self._work = weakref.ref(work)

    @dynamo.untraced
    def _attempt(self, read: Callable[[Call], None], call: Call) -> None:
        try:
            with modes.unobserved():
                read(call)
        except Exception as error:  # Such as an op that the device lacks. The job must go on.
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
        if not self._is_done and (work := self._work()) is not None:
            work.finish()

    def take_record(self, device: torch.device) -> Tensor:
        """For use on the current stream."""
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
        """False if a member has abstained, or has given an all-to-all's bytes another dtype."""
        dtypes_differ = len(set(records[:, _DTYPE].tolist()) - {0}) > 1
        is_recast = dtypes_differ and not records[:, _SURPLUS].sum()
        return bool(records[:, _IS_MADE].all()) and not is_recast

    def judge(self, records: Tensor, members: Sequence[int], must_agree: bool) -> Outcome | None:
        """``records`` has a row for each member."""
        (collective, op, dtype, _), (inputs, outputs) = self.call.cell, self._halves(records)
        if op is None:
            return moves.judge(inputs, outputs, members)
        factors = records[:, _FACTOR].contiguous().view(torch.float64)
        factors = factors + records[:, _NARROW_FACTOR].to(torch.int32).view(torch.float32)
        (given, given_table), (got, got_table) = map(_samples_and_table, (inputs, outputs))
        outcome = reductions.judge_samples(op, self._segments, given, got, factors, members)
        is_wide = records[:, _IS_WIDE] != 0
        if not (outcome and outcome.is_wrong):
            tables = given_table, got_table, is_wide
            outcome = (
                reductions.judge_blocks(op, self._regions, *tables, factors, members) or outcome
            )
        if (outcome and outcome.is_wrong) or collective not in _ALL_REDUCES:
            return outcome
        is_float = DTYPES[str(dtype)].kind in (Kind.FLOAT, Kind.COMPLEX)
        # A NaN's sign and payload depend on the order of a sum's operands.
        has_nan = blocks.floats_of(got_table, is_wide)[:, blocks.LARGEST].isnan().any(1).all()
        if is_float and (has_nan or not must_agree):
            return outcome
        found = records[:, _DIGEST].tolist()
        return reductions.judge_agreement(found, is_float, members) or outcome


def _overlap(outputs: list[Tensor]) -> bool:
    """As when one buffer stands for all the unwanted parts. Then no result is the right one."""
    filled = [tensor for tensor in outputs if tensor.numel()]
    if any(0 in tensor.stride() and not layout.is_dense(tensor) for tensor in filled):
        return True
    spans = sorted((t.data_ptr(), t.nbytes if layout.is_dense(t) else 1) for t in filled)
    return any(start + size > other for (start, size), (other, _) in itertools.pairwise(spans))


def _record_factor(factor: float | Tensor, record: Tensor) -> None:
    """A factor on the device stays there, and many devices have no float64."""
    if not isinstance(factor, Tensor) or factor.is_cpu:
        record[_FACTOR].fill_(struct.unpack("q", struct.pack("d", float(factor)))[0])
    elif factor.dtype is torch.float64:
        record[_FACTOR].copy_(factor.reshape(()).view(torch.int64))
    else:
        record[_NARROW_FACTOR].copy_(factor.reshape(()).to(torch.float32).view(torch.int32))
