"""Checks that a call's tensors fit together, so that a fallback never accepts an invalid call."""

from torch import Tensor

from distcompat.errors import UnsupportedError
from distcompat.plan.calls import Call
from distcompat.plan.cells import ALL_TO_ALLS, MAY_BE_STACKED, POINT_TO_POINT, Collective

_LISTS = (Collective.ALL_GATHER, Collective.GATHER, Collective.REDUCE_SCATTER, Collective.SCATTER)


def check(call: Call) -> None:
    """Raise `UnsupportedError` if the call is invalid. Nothing has been sent or written yet."""
    for single in call.uncoalesced():
        if problem := _problem(single):
            raise UnsupportedError(
                f"{call.collective} on rank {call.rank} of a group of {call.size}: {problem}. "
                f"Inputs: {_described(single.inputs)}. Outputs: {_described(single.outputs)}."
            )


def is_reshaped(call: Call) -> bool:
    """Return whether a call's parts are stacked or reshaped.

    They are not if a list's tensors all have one shape or differ in size, or if a single tensor
    holds the parts concatenated on dimension 0.
    """
    if call.collective in _LISTS:
        shapes = {tensor.shape for tensor in call.tensors}
        return len(shapes) > 1 and len({shape.numel() for shape in shapes}) == 1
    if call.collective not in MAY_BE_STACKED:
        return False
    for one, other in zip(call.inputs, call.outputs, strict=False):
        if not one.dim() or one.dim() != other.dim() or one.shape[1:] != other.shape[1:]:
            return True
    return False


def is_empty(call: Call) -> bool:
    """Return whether a call moves no data on any rank.

    An all-to-all never counts as empty, since a rank sees only its own parts. Nor does a send, recv
    or barrier.
    """
    if call.collective in (*ALL_TO_ALLS, *POINT_TO_POINT, Collective.BARRIER):
        return False
    return not any(tensor.numel() for tensor in call.tensors)


def _problem(call: Call) -> str | None:
    """Return what is wrong with an uncoalesced call, or None if it is valid."""
    if len({(tensor.dtype, tensor.device) for tensor in call.tensors}) > 1:
        return "all tensors must have one dtype and be on one device"
    if call.peer is not None and not 0 <= call.peer < call.size:
        return f"there is no rank {call.peer} in the group"
    inputs, outputs = ([t.numel() for t in side] for side in (call.inputs, call.outputs))
    is_root = call.peer is None or call.peer == call.rank
    collective = call.collective
    if collective is Collective.ALL_TO_ALL_SINGLE:
        return _split_problem(call)
    if collective is Collective.ALL_TO_ALL and not len(inputs) == len(outputs) == call.size:
        return "each list must hold one tensor for each rank"
    scatters = collective in (
        Collective.REDUCE_SCATTER,
        Collective.REDUCE_SCATTER_TENSOR,
        Collective.SCATTER,
    )
    own, parts = (outputs, inputs) if scatters else (inputs, outputs)
    if collective in _LISTS:
        if len(parts) != (call.size if is_root else 0):
            return "the list must hold one tensor for each rank, and only a root may pass one"
        if parts and parts[call.rank] != own[0]:
            return "this rank's part must be the size of its own tensor"
        if call.peer is not None and len(set(parts)) > 1:
            return "all parts must be the same size"
    if collective in MAY_BE_STACKED and is_root and parts != [own[0] * call.size]:
        return f"the whole must have {call.size} times as many elements as the part"
    return None


def _split_problem(call: Call) -> str | None:
    sides = (call.inputs[0], call.input_splits), (call.outputs[0], call.output_splits)
    for tensor, splits in sides:
        rows = tensor.shape[0] if tensor.dim() else 1
        if not splits and rows % call.size:
            return "dimension 0 must divide equally among the ranks"
        if splits and (len(splits) != call.size or sum(splits) != rows or min(splits) < 0):
            return f"the split sizes {list(splits)} must be one for each rank and add up to {rows}"
    return None


def _described(tensors: list[Tensor]) -> str:
    shown = [f"{t.dtype}{list(t.shape)}".removeprefix("torch.") for t in tensors[:8]]
    if len(tensors) > 8:
        shown.append("...")
    return ", ".join(shown) or "none"
