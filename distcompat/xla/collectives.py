"""Runs torch.distributed's collectives on XLA tensors, through ``xm``'s repaired ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distcompat.errors import UnsupportedError
from distcompat.fallbacks.layout import cat
from distcompat.plan.calls import Call
from distcompat.plan.cells import UNCOALESCED, Collective, Op
from distcompat.plan.fallback_names import Fallback
from distcompat.xla import aliases, fallbacks, runtime
from distcompat.xla.replica_groups import ReplicaGroups

XM_OPS = {
    Op.SUM: "sum",
    Op.PRODUCT: "mul",
    Op.MIN: "min",
    Op.MAX: "max",
    Op.BAND: "and",
    Op.BOR: "or",
}
OP_FALLBACKS = {
    Op.AVG: Fallback.AVG,
    Op.PREMUL_SUM: Fallback.PREMUL_SUM,
    Op.BXOR: Fallback.XLA_BITWISE,
}


@dataclass(frozen=True)
class Collectives:
    """The collectives of one process group, with one reduce op. Each method returns new tensors."""

    members: list[int]
    groups: ReplicaGroups
    op: Op | None = None
    factor: float | Tensor = 1.0
    pins: bool = False
    """Whether all-reduces and all-gathers have a pinned layout, as in the call being replaced."""

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        totals = [self._operand(tensor).clone() for tensor in tensors]
        runtime.xm().all_reduce(self._xm_op, totals, groups=self.groups, pin_layout=self.pins)
        return [self._outcome(*pair) for pair in zip(totals, tensors, strict=True)]

    def reduce_scatter(self, tensors: list[Tensor]) -> list[Tensor]:
        """Reduce each tensor, and scatter it along dimension 0."""
        operands, count = [self._operand(tensor) for tensor in tensors], len(self.members)
        given = operands if len(operands) > 1 else operands[0]
        parts = runtime.xm().reduce_scatter(
            self._xm_op, given, 1.0, 0, count, self.groups, pin_layout=False
        )
        parts = parts if len(operands) > 1 else [parts]
        return [self._outcome(*pair) for pair in zip(parts, tensors, strict=True)]

    def all_gather(self, tensors: list[Tensor]) -> list[Tensor]:
        """Gather each tensor into a matrix that has one flat row for each rank."""
        flat = [aliases.viewable(tensor).reshape(1, -1) for tensor in tensors]
        given = flat if len(flat) > 1 else flat[0]
        output = None
        if self.pins:  # Only a functional call pins. Without an output, xm would all-reduce.
            output = flat[0].new_zeros(len(self.members), flat[0].numel())
        gathered = runtime.xm().all_gather(given, 0, self.groups, output, self.pins)
        return list(gathered) if len(flat) > 1 else [gathered]

    def all_to_all(self, tensor: Tensor) -> Tensor:
        count = len(self.members)
        received: Tensor = runtime.xm().all_to_all(tensor, 0, 0, count, self.groups, False)
        return received

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        copy = tensor.clone()
        runtime.xm().collective_broadcast([copy], self.members[root], self.groups, self.pins)
        return copy

    @property
    def _xm_op(self) -> str:
        return XM_OPS.get(self.op or Op.SUM, "sum")

    def _operand(self, tensor: Tensor) -> Tensor:
        """Prepare a tensor so that an op that XLA lacks can run as a sum (xla-missing-ops)."""
        if self.op is Op.BXOR:
            return fallbacks.bits(tensor)
        if self.op is Op.PREMUL_SUM:
            if isinstance(self.factor, Tensor):
                factor = self.factor.detach().reshape(1).to(tensor.device)
            else:
                # The factor may differ by rank, so it enters the graph as data and not as a
                # constant.
                factor = fallbacks.data([self.factor], tensor, tensor.dtype)
            return (tensor * factor.reshape(())).to(tensor.dtype)
        if self.op is Op.AVG and tensor.element_size() < 4 and tensor.dtype is not torch.bfloat16:
            return tensor.to(torch.float32 if tensor.is_floating_point() else torch.int32)
        return tensor

    def _outcome(self, total: Tensor, original: Tensor) -> Tensor:
        """Turn the sum of what `_operand` prepared into the op's result, in the input's dtype."""
        if self.op is Op.BXOR:
            return fallbacks.from_bits("xor", total, len(self.members), original.dtype)
        if self.op is not Op.AVG:
            return total
        return fallbacks.divided(total, len(self.members)).to(original.dtype)


def run(call: Call, using: Collectives) -> None:
    """Trace the call, and write its results to its outputs."""
    with torch.no_grad():
        values = _values(call, using)
    for output, value in zip(call.outputs, values, strict=False):
        aliases.assign(output, value)


def _values(call: Call, using: Collectives) -> list[Tensor]:
    """Trace the call, and return the values for its outputs."""
    inputs, root = [aliases.viewable(tensor) for tensor in call.inputs], call.peer or 0
    match UNCOALESCED.get(call.collective, call.collective):
        case Collective.ALL_REDUCE:
            return using.all_reduce(inputs)
        case Collective.REDUCE:
            return _on_every_rank(
                replace(using, pins=runtime.pinning[runtime.device()]).all_reduce(inputs)
            )
        case Collective.BROADCAST:
            received = using.broadcast(call.tensors[0], root)
            aliases.assign(call.tensors[0], received)  # The root's graph must have it too.
            return []
        case Collective.REDUCE_SCATTER_TENSOR:
            return using.reduce_scatter([tensor.reshape(-1) for tensor in inputs])
        case Collective.REDUCE_SCATTER:
            return _trimmed(using.reduce_scatter([_padded(inputs)])[0], call.outputs)
        case Collective.SCATTER:
            own_part = call.outputs[0]
            zeros = (
                torch.zeros_like(own_part, device="cpu").to(own_part.device) for _ in using.members
            )
            return using.reduce_scatter([_padded(inputs or list(zeros))])
        case Collective.ALL_GATHER_TENSOR:
            return using.all_gather(inputs)
        case Collective.ALL_GATHER if call.collective in UNCOALESCED:
            return [part for parts in zip(*using.all_gather(inputs), strict=True) for part in parts]
        case Collective.ALL_GATHER:
            longest = max(output.numel() for output in call.outputs)
            return _trimmed(using.all_gather([_padded(inputs, longest)])[0], call.outputs)
        case Collective.GATHER:
            return list(_on_every_rank(using.all_gather(inputs))[0])
        case Collective.GATHER_TENSOR:
            return _on_every_rank(using.all_gather(inputs))
    if call.cell.trait is not None:
        raise UnsupportedError(
            f"XLA's {call.collective} needs equal parts, as a graph's shapes are fixed and no rank "
            f"knows the largest (group rank {call.rank} of {call.size}). Pad them to one size."
        )
    received = using.all_to_all(_padded(inputs).reshape(call.size, -1))
    return list(received) if call.collective is Collective.ALL_TO_ALL else [received]


def _on_every_rank(results: list[Tensor]) -> list[Tensor]:
    """End the step and return ``results``, as torch_xla's own rooted collectives do.

    Only the root goes on to use the results. If the step did not end here, the other ranks would
    drop the collective from their graphs, and the root would hang.
    """
    runtime.end_step()
    return results


def _padded(tensors: list[Tensor], length: int = 0) -> Tensor:
    """Flatten the tensors, pad each to the longest or to ``length``, and concatenate them."""
    length = max(length, *(tensor.numel() for tensor in tensors))
    flat = [tensor.reshape(-1) for tensor in tensors]
    pad = torch.nn.functional.pad
    return cat([t if len(t) == length else pad(t, (0, length - len(t))) for t in flat])


def _trimmed(padded: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    """Split ``padded`` into one part for each output, without the padding."""
    parts = padded.reshape(len(outputs), -1)
    return [part[: output.numel()] for part, output in zip(parts, outputs, strict=True)]
