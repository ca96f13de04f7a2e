"""Fallbacks for a ReduceOp that the backend lacks."""

from collections.abc import Callable

import torch
from torch import Tensor

from distcompat.fallbacks.dtypes import reduce_copies, widen
from distcompat.fallbacks.pending import Pending, Send, cut, in_pieces
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell, Op
from distcompat.plan.rewrites import divides_first, sums_in_halves

_LOW_HALF = (1 << 32) - 1
_FOLDS: dict[Op | None, Callable[..., Tensor]] = {
    Op.SUM: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}


def avg(call: Call, target: Cell, send: Send) -> Pending:
    """Run AVG as a SUM in a dtype that has room for it, then divide. Integers round towards zero.

    Where the plan says so, divide first instead, as NCCL does, so that no step follows the sum.
    """
    if call.divides_first and divides_first(call.cell) and target.dtype == call.cell.dtype:
        call.inputs[0].div_(call.size)
        return send(call.but(op=Op.SUM))
    if sums_in_halves(call.cell):
        return _avg_in_halves(call, send)

    def sum_and_divide(wide: Call) -> Pending:
        def divide() -> None:
            for total in wide.outputs:
                if total.is_floating_point():
                    total.div_(call.size)
                else:
                    total.div_(call.size, rounding_mode="trunc")

        return send(wide.but(op=Op.SUM)).then(divide)

    return widen(call, target, sum_and_divide)


def _avg_in_halves(call: Call, send: Send) -> Pending:
    """Average 64-bit integers by summing their 32-bit halves, since no dtype holds their sum."""
    is_signed = call.inputs[0].dtype == torch.int64

    def halves(tensor: Tensor) -> Tensor:
        bits = tensor.view(torch.int64)
        high = bits >> 32 if is_signed else (bits >> 32) & _LOW_HALF
        return torch.stack([high, bits & _LOW_HALF], -1).flatten()

    def store_mean(sums: Tensor, output: Tensor) -> None:
        """Divide the sums by the group's size, as a long division of two 32-bit digits."""
        high, low = sums.view(-1, 2).unbind(1)
        rest = (high.remainder(call.size) << 32) + low
        mean = high.div(call.size, rounding_mode="floor") * (1 << 32)
        mean += rest.div(call.size, rounding_mode="floor")
        if is_signed:
            mean += (mean < 0) & (rest.remainder(call.size) != 0)  # Towards zero.
        output.view(torch.int64).copy_(mean)

    return reduce_copies(call.but(op=Op.SUM), send, halves, store_mean, torch.int64, words=2)


def premul_sum(call: Call, target: Cell, send: Send) -> Pending:
    """Scale by this rank's factor, then SUM."""
    factor = call.factor
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(())

    def scale_and_sum(wide: Call) -> Pending:
        total = wide.but(op=Op.SUM, factor=1.0)
        if not isinstance(factor, Tensor) and factor == 1:
            return send(total)
        if wide.in_place or wide.owns_inputs:
            for tensor in wide.inputs:
                tensor.mul_(factor)
            return send(total)
        return send(total.but(inputs=[t * factor for t in wide.inputs], owns_inputs=True))

    return widen(call, target, scale_and_sum)


def gather_fold(call: Call, target: Cell, send: Send) -> Pending:
    """Gather every rank's values and fold them in rank order, so all ranks get the same bits."""
    (tensor,) = call.inputs
    combine = _FOLDS[call.op]

    def start(piece: slice | None) -> Pending:
        mine = cut(tensor, piece)
        gathered = mine.new_empty(call.size * mine.numel())

        def fold() -> None:
            total, *others = gathered.view(call.size, mine.numel())
            for other in others:  # Alone, a rank has the result already.
                total = combine(total, other, out=mine)

        gather = Call(target.collective, call.rank, call.size, [gathered], [mine])
        return send(gather).then(fold)

    own = tensor.numel() * tensor.element_size()
    return in_pieces(tensor.numel(), own * call.size, own, start)
