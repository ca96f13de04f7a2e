"""Fallbacks for a ReduceOp that the backend lacks."""

from collections.abc import Callable

import torch
from torch import Tensor

from distcompat.fallbacks.dtypes import widen
from distcompat.fallbacks.pending import Pending, Send, cut, in_pieces
from distcompat.plan.calls import DTYPE_NAMES, Call
from distcompat.plan.cells import Cell, Op
from distcompat.plan.rewrites import divides_first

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
    """SUM in a dtype that has room for it, then divide. Integers round towards zero.

    Or divide first, as NCCL does, so that no step is left for after the sum.
    """
    if call.divides_first and divides_first(call.cell) and target.dtype == call.cell.dtype:
        call.inputs[0].div_(call.size)
        return send(call.but(op=Op.SUM))
    unsigned = DTYPE_NAMES[call.inputs[0].dtype] == "uint64"

    def sum_and_divide(wide: Call) -> Pending:
        def divide() -> None:
            for total in wide.outputs:
                if total.is_floating_point():
                    total.div_(call.size)
                elif unsigned:
                    _divide_unsigned(total, call.size)
                else:
                    total.div_(call.size, rounding_mode="trunc")

        return send(wide.but(op=Op.SUM)).then(divide)

    return widen(call, target, sum_and_divide)


def _divide_unsigned(total: Tensor, divisor: int) -> None:
    """Divide uint64 values held in int64: halve, divide, double, then correct by the remainder."""
    half = (total >> 1) & ((1 << 63) - 1)
    quotient = half.div_(divisor, rounding_mode="trunc").mul_(2)
    torch.add(quotient, total - quotient * divisor >= divisor, out=total)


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
