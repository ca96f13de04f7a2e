"""One rank's part in a collective, in the one form that the probe and the fallbacks share."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distcompat.plan.cells import (
    DTYPES,
    MAY_BE_UNEVEN,
    UNCOALESCED,
    Cell,
    Collective,
    Op,
    TensorTrait,
)

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: vars(torch)[name] for name in DTYPES if name in vars(torch)
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

_CPU = torch.device("cpu")


@dataclass
class Call:
    """One rank's part in a collective: its tensors, op and root.

    ``inputs`` are read and ``outputs`` are written, so a tensor that is reduced in place is in
    both. A list is empty where this rank has no such tensors, as with the outputs on a broadcast's
    root, or on the other ranks of a reduce. ``all_gather_coalesced`` lists its outputs rank by
    rank.
    """

    collective: Collective
    rank: int
    size: int
    outputs: list[Tensor]
    inputs: list[Tensor]
    op: Op | None = None
    factor: float | Tensor = 1.0
    """The factor of PREMUL_SUM."""
    peer: int | None = None
    """The group rank of the root, or of the peer of a send or recv. None in a recv from any rank.
    """
    tag: int = 0
    output_splits: tuple[int, ...] = ()
    input_splits: tuple[int, ...] = ()
    """The split sizes of ``all_to_all_single``, in rows. Empty means equal parts."""
    owns_inputs: bool = False
    """Whether the inputs are copies made by a fallback, which a later fallback may overwrite."""
    divides_first: bool = False
    """Whether a float AVG all-reduce is to be divided before it is summed."""
    barrier_device: torch.device = _CPU
    """The device of a barrier, which has no tensor to take it from."""

    def but(self, **changes: Any) -> "Call":
        """Return a copy with these fields changed, faster than ``dataclasses.replace`` does."""
        changed = object.__new__(Call)
        changed.__dict__ = self.__dict__ | changes
        return changed

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + self.outputs

    @property
    def device(self) -> torch.device:
        tensors = self.inputs or self.outputs
        return tensors[0].device if tensors else self.barrier_device

    @property
    def in_place(self) -> bool:
        """Whether the inputs are the very same tensors as the outputs.

        Sharing just one part, as ``all_gather(parts, parts[0])`` does, does not count.
        """
        inputs, outputs = self.inputs, self.outputs
        if not inputs or not outputs or inputs[0] is not outputs[0]:
            return False
        return inputs is outputs or (
            len(inputs) == len(outputs) and all(map(operator.is_, inputs, outputs))
        )

    @property
    def may_write_a_part(self) -> bool:
        """Whether the call may leave some of its output unwritten.

        On gloo and MPI, a recv accepts a message that is shorter than its buffer.
        """
        return self.collective is Collective.RECV

    @property
    def cell(self) -> Cell:
        if self.collective is Collective.BARRIER:
            return Cell(self.collective)
        dtype = DTYPE_NAMES[(self.inputs or self.outputs)[0].dtype]
        uneven = self.collective in MAY_BE_UNEVEN and self._is_uneven()
        return Cell(self.collective, self.op, dtype, TensorTrait.UNEVEN if uneven else None)

    @property
    def cells(self) -> list[Cell]:
        """The call's cell or, if it is coalesced, one for each dtype, in the inputs' order."""
        if self.collective not in UNCOALESCED:
            return [self.cell]
        dtypes = dict.fromkeys(DTYPE_NAMES[tensor.dtype] for tensor in self.inputs)
        return [Cell(self.collective, self.op, dtype) for dtype in dtypes]

    def _is_uneven(self) -> bool:
        if self.collective is Collective.ALL_TO_ALL_SINGLE:
            return len({*self.input_splits, *self.output_splits}) > 1
        return len({tensor.numel() for tensor in self.tensors}) > 1

    def uncoalesced(self) -> list["Call"]:
        """Return the single calls that make up a coalesced call, or else just this call."""
        single = UNCOALESCED.get(self.collective)
        if single is None:
            return [self]
        count = len(self.inputs)
        return [
            self.but(collective=single, inputs=[tensor], outputs=self.outputs[index::count])
            for index, tensor in enumerate(self.inputs)
        ]
