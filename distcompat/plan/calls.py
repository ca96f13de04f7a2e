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
    """``inputs`` are read and ``outputs`` are written; a tensor reduced in place is in both.

    A side that this rank does not have is empty: the outputs of a broadcast's root, say, or those
    of a reduce's other ranks. ``all_gather_coalesced`` lists its outputs rank by rank.
    """

    collective: Collective
    rank: int
    size: int
    outputs: list[Tensor]
    inputs: list[Tensor]
    op: Op | None = None
    factor: float | Tensor = 1.0
    """PREMUL_SUM's."""
    peer: int | None = None
    """The root, or the other end of a send or recv (None: any), as a rank of the group."""
    tag: int = 0
    output_splits: tuple[int, ...] = ()
    input_splits: tuple[int, ...] = ()
    """``all_to_all_single``'s, in rows. Empty means equal parts."""
    owns_inputs: bool = False
    """The inputs are copies made by a fallback, so a later one may overwrite them."""
    divides_first: bool = False
    """The plan has a float AVG all-reduce divided before it is summed."""
    barrier_device: torch.device = _CPU
    """A barrier has no tensor to tell its device by."""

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
        """Not when just one part is on both sides, as in ``all_gather(parts, parts[0])``."""
        inputs, outputs = self.inputs, self.outputs
        if not inputs or not outputs or inputs[0] is not outputs[0]:
            return False
        return inputs is outputs or (
            len(inputs) == len(outputs) and all(map(operator.is_, inputs, outputs))
        )

    @property
    def may_write_a_part(self) -> bool:
        """gloo and MPI take a message that is shorter than its buffer, and leave the rest."""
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
        """A coalesced call has one for each dtype. They are in the same order on every rank."""
        if self.collective not in UNCOALESCED:
            return [self.cell]
        dtypes = dict.fromkeys(DTYPE_NAMES[tensor.dtype] for tensor in self.inputs)
        return [Cell(self.collective, self.op, dtype) for dtype in dtypes]

    def _is_uneven(self) -> bool:
        if self.collective is Collective.ALL_TO_ALL_SINGLE:
            return len({*self.input_splits, *self.output_splits}) > 1
        return len({tensor.numel() for tensor in self.tensors}) > 1

    def uncoalesced(self) -> list["Call"]:
        """The single calls that a coalesced one stands for. Any other call stands for itself."""
        single = UNCOALESCED.get(self.collective)
        if single is None:
            return [self]
        count = len(self.inputs)
        return [
            self.but(collective=single, inputs=[tensor], outputs=self.outputs[index::count])
            for index, tensor in enumerate(self.inputs)
        ]
