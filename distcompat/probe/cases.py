"""One rank's tensors for a trial, and what they must hold afterwards."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import transfers
from distcompat.plan.calls import TORCH_DTYPES, Call
from distcompat.plan.cells import (
    DTYPES,
    LAYOUTS,
    POINT_TO_POINT,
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
from distcompat.probe.parts import Part, parts_of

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
_WITH_A_ROOT = {
    Collective.REDUCE,
    Collective.BROADCAST,
    Collective.GATHER,
    Collective.GATHER_TENSOR,
    Collective.SCATTER,
}
_WITH_JOINED_PARTS = {
    Collective.REDUCE_SCATTER_TENSOR,
    Collective.ALL_GATHER_TENSOR,
    Collective.GATHER_TENSOR,
    Collective.ALL_TO_ALL_SINGLE,
}


class Trial(NamedTuple):
    """One small call to check by value: its kind, and its size."""

    cell: Cell
    length: int
    """The number of elements in each rank's part. 0 stands for a zero-dimensional tensor."""


class _Expectation(NamedTuple):
    what: str
    tensor: Tensor
    values: list[Number]


@dataclass
class Case:
    """This rank's ``call`` for a trial, with the values that its tensors must hold afterwards.

    A reduction's tensors are written and read as numbers, and other collectives' as bytes.
    """

    trial: Trial
    rank: int
    size: int
    device: torch.device
    _expectations: list[_Expectation] = field(default_factory=list)
    _on_host: list[Tensor] = field(default_factory=list)
    """The CPU tensors that the device's are copied from, kept alive while a copy may be queued."""

    def __post_init__(self) -> None:
        cell = self.trial.cell
        self._dtype = cell.dtype or "float32"
        self._facts = DTYPES[self._dtype]
        self._op, self._trait = cell.op, cell.trait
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
        """Return the verdict, given CPU copies of the `checked` tensors."""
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
        """Build one uncoalesced call, and record what its tensors must hold afterwards."""
        call = Call(collective, self.rank, self.size, [], [], self._op)
        call.barrier_device = self.device
        if collective is Collective.BARRIER:
            return call
        if self._op is Op.PREMUL_SUM:
            call.factor = arithmetic.factor(self.rank)
        root = self.size - 1
        inputs, outputs = parts_of(collective, self.rank, self.size, root)
        given, expected = list(map(self._values, inputs)), list(map(self._values, outputs))
        if collective in _WITH_A_ROOT:
            call.peer = root
        if collective in POINT_TO_POINT:
            call.peer = 1 - self.rank
            call.collective = Collective.RECV if expected else Collective.SEND
        # The one tensor is the input on the root, and the output elsewhere.
        if collective is Collective.BROADCAST:
            if self.rank == root:
                expected = []
            else:
                given = []
        if collective in (Collective.ALL_REDUCE, Collective.REDUCE):
            call.inputs = [self._tensor(given[0])]
            if expected:
                call.outputs = call.inputs
                self._expectations.append(_Expectation("the result", call.inputs[0], expected[0]))
            return call
        if collective is Collective.ALL_TO_ALL_SINGLE and self._trait is TensorTrait.UNEVEN:
            call.input_splits = tuple(len(values) // self._width for values in given)
            call.output_splits = tuple(len(values) // self._width for values in expected)
        if collective in _WITH_JOINED_PARTS:
            given, expected = _joined(given), _joined(expected)
        call.inputs = [self._input(values) for values in given]
        call.outputs = [self._output(values) for values in expected]
        if self._trait is TensorTrait.STACKED and self._op is None:
            call.outputs = [tensor.view(self.size, -1) for tensor in call.outputs]
        return call

    def _values(self, part: Part) -> list[Number]:
        source, target = part
        if self._op is None:
            # In an uneven all-to-all every rank gets unequal parts, so that all refuse or none
            # does.
            return self._bytes(source or 0, target, self._length((source or 0) + target))
        positions = range(target + self._offset, target + self._offset + self._length(target))
        if source is None:
            return arithmetic.results(self._op, self._unit, self.size, positions)
        return arithmetic.operands(self._op, self._unit, source, self.size, positions)

    def _length(self, shift: int) -> int:
        extra = shift % 3 if self._trait is TensorTrait.UNEVEN else 0
        return ((self.trial.length or 1) + extra) * self._width

    def _bytes(self, source: int, target: int, length: int) -> list[Number]:
        seeds = range(37 * source + 11 * target + self._offset, 1 << 62, 3)[:length]
        if self._facts.kind is Kind.BOOL:
            return [int(seed % 5 < 3) for seed in seeds]
        return [0x21 + seed % 59 for seed in seeds]  # Finite and normal in every float format.

    def _input(self, values: list[Number]) -> Tensor:
        tensor = self._tensor(values)
        self._expectations.append(_Expectation("the input afterwards", tensor, values))
        return tensor

    def _output(self, expected: list[Number]) -> Tensor:
        # Start from something that is wrong everywhere, in case nothing is written.
        is_bool = self._facts.kind is Kind.BOOL
        wrong = [1 - value for value in expected] if is_bool else [112] * len(expected)
        tensor = self._tensor(wrong)
        self._expectations.insert(0, _Expectation("the result", tensor, expected))
        return tensor

    def _tensor(self, values: list[Number]) -> Tensor:
        if self._unit == "uint64":
            values = [value - (value >> 63 << 64) for value in values]
        unit = TORCH_DTYPES["int64" if self._unit == "uint64" else self._unit]
        tensor = torch.tensor(values, dtype=unit, device=_CPU)
        if self._trait in LAYOUTS:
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
        """Return these values as a transposed or strided tensor on the device.

        The tensor is non-contiguous on every rank, since a backend that refused it on only one rank
        would hang the others.
        """
        if self._trait is TensorTrait.TRANSPOSED:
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
        # Read a bool as its byte, to catch a sum of 2: it looks like True, but 256 would be False
        # (gloo-bool-sum-wraps).
        flat = flat.view(TORCH_DTYPES["uint8" if self._unit == "bool" else self._unit])
        if self._unit not in _LISTABLE:
            flat = flat.double() if flat.is_floating_point() else flat.long()
        return flat.tolist()


def _joined(parts: list[list[Number]]) -> list[list[Number]]:
    """Return the values of one tensor that holds all the parts, or of none if there are none."""
    return [[value for part in parts for value in part]] if parts else []


def _brief(values: list[Number]) -> str:
    shown = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in values[:8]]
    if len(values) > 8:
        shown.append("...")
    return f"[{', '.join(shown)}]"
