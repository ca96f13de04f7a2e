"""Writes a collective's result to an XLA tensor, and to the tensors that share its data.

torch_xla gives a result only to the tensor itself, past functionalization (xla-views-not-written).
Passing it on to the base is not safe for every view. Such a view holds its result alone, and would
lose it at the next write to the base. So one rule applies to ``xm``'s calls:

    Once a view has had to keep its result to itself, all views of that base do, as on stock.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from distcompat.xla import runtime
from distcompat.xla.view_ops import Inverse, inverse_of

_left_stock: weakref.WeakValueDictionary[tuple[int, int], object] = weakref.WeakValueDictionary()
"""Has a key that begins with the address of each storage to which no result is passed on."""
_lock = threading.Lock()


def pass_on(tensors: list[Tensor]) -> None:
    """Write again what torch_xla has just written, so that every alias sees it.

    We cannot ask whether a tensor has aliases, but writing it again adds nothing to the graph if it
    has none.
    """
    shared = _may_pass_on(tensors)
    with torch.no_grad():
        # Read them all first, because writing one view would refresh its siblings from their
        # stale base.
        values = [tensor.clone() for tensor in shared]
    for tensor, value in zip(shared, values, strict=True):
        _copy(tensor, value)


def overwrite(target: Tensor, value: Tensor) -> None:
    """Write the result of a repaired ``xm`` call. As in ``xm``, it may have another size."""
    if value is target:
        return
    if value.numel() != target.numel():
        _replace(target, value)
    elif _may_pass_on([target]):
        _copy(target, _shaped_like(target, value))
    else:
        _replace(target, _shaped_like(target, value))


def assign(target: Tensor, value: Tensor) -> None:
    """Write the result of a repaired torch.distributed call.

    torch_xla's own methods mostly use ``copy_``, so this does too, unless that is sure to be wrong.
    """
    if inverse_of(target) is Inverse.WRONG:
        overwrite(target, value)
    elif value is not target:
        _copy(target, _shaped_like(target, value))


def viewable(tensor: Tensor) -> Tensor:
    """Return a tensor whose views can be taken in the current mode.

    torch_xla can view an inference tensor only in inference mode, and any other only outside it.
    """
    is_viewable = tensor.is_inference() == torch.is_inference_mode_enabled()
    return tensor if is_viewable else tensor.clone()


def _may_pass_on(tensors: list[Tensor]) -> list[Tensor]:
    """Apply this module's rule, and return the tensors whose results may reach their bases."""
    unsafe = [tensor for tensor in tensors if inverse_of(tensor) is not Inverse.RIGHT]
    if not unsafe and not _left_stock:
        return tensors
    with _lock:
        addresses = {address for address, _ in _left_stock} | set(map(_address, unsafe))
        for tensor in tensors:
            if _address(tensor) in addresses:
                _leave_stock(tensor)
    return [tensor for tensor in tensors if _address(tensor) not in addresses]


def _leave_stock(tensor: Tensor) -> None:
    """Remember a tensor's storage for as long as it lives.

    torch's StorageWeakRef would keep the base alive, and so in the graph. torch 2.1 makes a new
    Python object for the storage each time, so there the tensor stands for it.
    """
    storage = tensor.untyped_storage()
    owner = storage if storage is tensor.untyped_storage() else tensor
    _left_stock[_address(tensor), id(owner)] = owner


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _shaped_like(target: Tensor, value: Tensor) -> Tensor:
    with torch.no_grad():
        return viewable(value).reshape(target.shape)


def _copy(target: Tensor, value: Tensor) -> None:
    with _unseen_by_autograd(target):
        target.copy_(value)


def _replace(target: Tensor, value: Tensor) -> None:
    """Give the value to this tensor alone."""
    with _unseen_by_autograd(target):
        if torch._is_functional_tensor(target):
            # A view that is out of date would be made again from its base.
            torch._sync(target)  # type: ignore[attr-defined]
        runtime.bindings()._replace_xla_tensor(target, value.clone())


@contextlib.contextmanager
def _unseen_by_autograd(target: Tensor) -> Iterator[None]:
    """Allow a write to a leaf or an inference tensor, and keep its version, as collectives do."""
    with contextlib.ExitStack() as stack:
        if target.is_inference():
            stack.enter_context(torch.inference_mode())
        else:
            stack.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(target))
        stack.enter_context(torch.no_grad())
        yield
