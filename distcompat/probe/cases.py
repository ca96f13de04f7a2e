"""One rank's tensors for a trial, and what they must hold afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import transfers
from distcompat.plan.calls import TORCH_DTYPES, Call
from distcompat.plan.cells import (
    ALL_TO_ALLS,
    DTYPES,
    LAYOUTS,
    POINT_TO_POINT,
    REDUCE_SCATTERS,
    UNCOALESCED,
    Cell,
    Collective,
    Kind,
    Op,
    TensorTrait,
)
from distcompat.plan.verdicts import NATIVE, TRIED, Status, Verdict
from distcompat.probe import arithmetic
from distcompat.probe.arithmetic import Number

_GUARD = 77.0
_LISTABLE = {
    "float32",
    "bfloat16",
    "float16",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
}
_CPU = torch.device("cpu")


class Trial(NamedTuple):
    cell: Cell
    length: int
    """Elements in each rank's part. 0 is one element with no dimensions."""


class _Expectation(NamedTuple):
    what: str
    tensor: Tensor
    values: list[Number]


@dataclass
class Case:
    """Reductions are written and read as numbers; other collectives as bytes."""

    trial: Trial
    rank: int
    size: int
    device: torch.device
    _expectations: list[_Expectation] = field(default_factory=list)
    _on_host: list[Tensor] = field(default_factory=list)
    """What the tensors are copied from. A copy may still be queued."""

    def __post_init__(self) -> None:
        cell = self.trial.cell
        self._dtype = cell.dtype or "float32"
        self._facts = DTYPES[self._dtype]
        self._op = cell.op
        # The dtype of the values in this class's lists, and how many of them make an element.
        self._unit = "uint8" if self._op is None else self._facts.real or self._dtype
        self._width = self._facts.size // DTYPES[self._unit].size
        self._offset = 0
        self.call = self._build()

    def _build(self) -> Call:
        collective = self.trial.cell.collective
        if collective not in UNCOALESCED:
            return self._single(collective)
        first = self._single(UNCOALESCED[collective])
        self._offset = 3
        second = self._single(UNCOALESCED[collective])
        outputs = [t for pair in zip(first.outputs, second.outputs, strict=True) for t in pair]
        return first.but(
            collective=collective, inputs=first.inputs + second.inputs, outputs=outputs
        )

    @property
    def checked(self) -> list[Tensor]:
        """The tensors whose values decide the verdict."""
        return [expectation.tensor for expectation in self._expectations]

    def judge(self, on_host: list[Tensor]) -> Verdict:
        """Give the verdict, from CPU copies of the `checked` tensors."""
        for (what, _, expected), tensor in zip(self._expectations, on_host, strict=True):
            got = self._read(tensor)
            if got == expected:
                continue
            tolerance = arithmetic.tolerance(self._unit, self.size)
            if not all(
                abs(a - b) <= tolerance * abs(b) for a, b in zip(got, expected, strict=True)
            ):
                first = next(i for i, value in enumerate(got) if value != expected[i]) // 8 * 8
                where = f"{what} from element {first}" if first else what
                detail = f"{where} is {_brief(got[first:])}, expected {_brief(expected[first:])}"
                return Verdict(Status.WRONG, detail, TRIED)
        return NATIVE

    def _single(self, collective: Collective) -> Call:
        call = Call(collective, self.rank, self.size, [], [], self._op)
        call.barrier_device = self.device
        if self._op is Op.PREMUL_SUM:
            call.factor = arithmetic.factor(self.rank)
        if self._op is not None:
            self._reduction(call, self._op)
        elif collective is not Collective.BARRIER:
            self._movement(call)
        return call

    def _length(self, shift: int) -> int:
        extra = shift % 3 if self.trial.cell.trait is TensorTrait.UNEVEN else 0
        return ((self.trial.length or 1) + extra) * self._width

    def _reduction(self, call: Call, op: Op) -> None:
        def positions(part: int) -> range:
            return range(part + self._offset, part + self._offset + self._length(part))

        def block(source: int, part: int) -> list[Number]:
            return arithmetic.operands(op, self._unit, source, self.size, positions(part))

        scatters = call.collective in REDUCE_SCATTERS
        reduced = arithmetic.results(
            op, self._unit, self.size, positions(self.rank if scatters else 0)
        )
        if scatters:
            parts = [block(self.rank, part) for part in range(self.size)]
            if call.collective is Collective.REDUCE_SCATTER:
                call.inputs = [self._input(part) for part in parts]
            else:
                call.inputs = [self._input(_joined(parts))]
            call.outputs = [self._output(reduced)]
            return
        call.inputs = [self._tensor(block(self.rank, 0))]
        if call.collective is Collective.REDUCE:
            call.peer = self.size - 1
        if call.peer in (None, self.rank):
            call.outputs = call.inputs
            self._expectations.append(_Expectation("the result", call.inputs[0], reduced))

    def _bytes(self, source: int, target: int, length: int) -> list[Number]:
        seeds = range(37 * source + 11 * target + self._offset, 1 << 62, 3)[:length]
        if self._facts.kind is Kind.BOOL:
            return [int(seed % 5 < 3) for seed in seeds]
        return [0x21 + seed % 59 for seed in seeds]  # Finite and normal in every float format.

    def _movement(self, call: Call) -> None:
        collective, me, ranks = call.collective, self.rank, range(self.size)
        length = self._length(0)
        if collective in ALL_TO_ALLS:
            self._all_to_all(call)
        elif collective in POINT_TO_POINT:
            # Rank 0 sends and rank 1 receives; the runner lets any others sit this one out.
            message, call.peer = self._bytes(0, 1, length), 1 - me
            if me == 0:
                call.collective, call.inputs = Collective.SEND, [self._input(message)]
            elif me == 1:
                call.collective, call.outputs = Collective.RECV, [self._output(message)]
        elif collective is Collective.BROADCAST:
            call.peer = self.size - 1
            message = self._bytes(call.peer, 0, length)
            if me == call.peer:
                call.inputs = [self._input(message)]
            else:
                call.outputs = [self._output(message)]
        elif collective is Collective.SCATTER:
            call.peer = self.size - 1
            if me == call.peer:
                call.inputs = [self._input(self._bytes(me, rank, length)) for rank in ranks]
            call.outputs = [self._output(self._bytes(call.peer, me, length))]
        else:
            parts = [self._bytes(rank, 0, self._length(rank)) for rank in ranks]
            call.inputs = [self._input(parts[me])]
            if collective in (Collective.GATHER, Collective.GATHER_TENSOR):
                call.peer = self.size - 1
            if call.peer not in (None, me):
                return
            if collective in (Collective.GATHER, Collective.ALL_GATHER):
                call.outputs = [self._output(part) for part in parts]
            elif self.trial.cell.trait is TensorTrait.STACKED:
                call.outputs = [self._output(_joined(parts)).view(self.size, -1)]
            else:
                call.outputs = [self._output(_joined(parts))]

    def _all_to_all(self, call: Call) -> None:
        def part(source: int, target: int) -> list[Number]:
            # Every rank sees unequal parts, so a backend that refuses them does so on all.
            return self._bytes(source, target, self._length(source + target))

        sent = [part(self.rank, rank) for rank in range(self.size)]
        received = [part(rank, self.rank) for rank in range(self.size)]
        if call.collective is Collective.ALL_TO_ALL:
            call.inputs = [self._input(values) for values in sent]
            call.outputs = [self._output(values) for values in received]
            return
        call.inputs, call.outputs = [self._input(_joined(sent))], [self._output(_joined(received))]
        if self.trial.cell.trait is TensorTrait.UNEVEN:
            call.input_splits = tuple(len(values) // self._width for values in sent)
            call.output_splits = tuple(len(values) // self._width for values in received)

    def _input(self, values: list[Number]) -> Tensor:
        tensor = self._tensor(values)
        self._expectations.append(_Expectation("the input afterwards", tensor, values))
        return tensor

    def _output(self, expected: list[Number]) -> Tensor:
        # Start from something that is wrong everywhere, in case nothing is written.
        is_bool = self._facts.kind is Kind.BOOL
        tensor = self._tensor(
            [1 - value for value in expected] if is_bool else [112] * len(expected)
        )
        self._expectations.insert(0, _Expectation("the result", tensor, expected))
        return tensor

    def _tensor(self, values: list[Number]) -> Tensor:
        if self._unit == "uint64":
            values = [value - (value >> 63 << 64) for value in values]
        unit = TORCH_DTYPES["int64" if self._unit == "uint64" else self._unit]
        tensor = torch.tensor(values, dtype=unit, device=_CPU)
        if self.trial.cell.trait in LAYOUTS:
            return self._laid_out(tensor.view(TORCH_DTYPES[self._dtype]))
        tensor = self._on_device(tensor)
        if unit is not TORCH_DTYPES[self._dtype]:
            tensor = tensor.view(TORCH_DTYPES[self._dtype])
        return tensor if self.trial.length else tensor.view(())

    def _on_device(self, tensor: Tensor) -> Tensor:
        if self.device == _CPU:
            return tensor
        self._on_host.append(tensor)
        return transfers.to_device(tensor, self.device)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        """Non-contiguous on every rank: a backend that refused on only one would hang the rest."""
        if self.trial.cell.trait is TensorTrait.TRANSPOSED:
            swap = (0, 2) if self.rank % 2 else (1, 2)
            swapped = tensor.view(-1, 2, 2).transpose(*swap).contiguous()
            return self._on_device(swapped).transpose(*swap)
        # A backend that ignores the strides still stays inside this matrix.
        matrix = tensor.new_full((tensor.numel(), 2), _GUARD)
        matrix[:, 0] = tensor
        guard, matrix = self._read(matrix[:, 1]), self._on_device(matrix)
        self._expectations.append(_Expectation("the next column", matrix[:, 1], guard))
        return matrix[:, 0]

    def _read(self, tensor: Tensor) -> list[Number]:
        if self._unit == self._dtype in _LISTABLE and tensor.dim() == 1:
            return tensor.tolist()
        flat = tensor.contiguous().view(-1)
        if self._unit == "uint64":
            return [value % (1 << 64) for value in flat.view(torch.int64).tolist()]
        # A bool's byte is read too: 2 looks like True, but 256 ranks make it False.
        flat = flat.view(TORCH_DTYPES["uint8" if self._unit == "bool" else self._unit])
        if self._unit not in _LISTABLE:
            flat = flat.double() if flat.is_floating_point() else flat.long()
        return flat.tolist()


def _joined(parts: list[list[Number]]) -> list[Number]:
    return [value for part in parts for value in part]


def _brief(values: list[Number]) -> str:
    shown = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in values[:8]]
    if len(values) > 8:
        shown.append("...")
    return f"[{', '.join(shown)}]"
