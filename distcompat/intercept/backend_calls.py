"""Intercepts torch_npu's ``gather`` and ``batch_isend_irecv``, which bypass the process group.

Those call the backend object directly, so the wrappers on the group's methods never see them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.intercept.ledger import Ledger

_REASON = "torch_npu calls it in the place of the group's method"


def patch(ledger: Ledger, registry: Registry, group: Group, device_type: str) -> None:
    """Wrap the methods of the group's backend class, if that is torch_npu's."""

    def owner(backend: Any) -> tuple[Group, GroupState] | None:
        for live in process_groups.live_groups():
            if _backend_of(live, device_type) is backend and (state := registry.state_of(live)):
                return live, state
        return None

    def through_the_group(name: str, original: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        """Redirect a call on the backend to the same method of its group.

        The group calls its backend from C++, so the call does not come back here.
        """
        if found := owner(backend):
            return getattr(found[0], name)(*args, **kwargs)
        return original(backend, *args, **kwargs)

    def batch(original: Any, backend: Any, ops: Any, tensors: Any, peers: Any) -> Any:
        """Run the batch natively, in order with the group's other calls.

        The group has no such method to redirect it to.
        """
        native = functools.partial(original, backend, ops, tensors, peers)
        found = owner(backend)
        order = found and found[1].orders.get(device_type)
        if not order or not tensors:
            return native()
        return order.native(tensors[0].device, False, True, lambda *_: native(), [tensors])

    cls = type(_backend_of(group, device_type))
    if hasattr(cls, "batch_isend_irecv"):  # Gaudi's backend has the same name.
        _wrap(ledger, cls, "batch_isend_irecv", batch)
        for name in ("gather", "allgather"):
            _wrap(ledger, cls, name, functools.partial(through_the_group, name))


def _backend_of(group: Group, device_type: str) -> Any:
    if device_type not in process_groups.device_types(group):
        return None
    return group._get_backend(torch.device(device_type))


def _wrap(ledger: Ledger, cls: type, name: str, around: Callable[..., Any]) -> None:
    """Replace a method that the class may only inherit, which `Ledger.wrap` cannot do."""
    method = getattr(cls, name)
    ledger.replace(cls, name, _REASON, lambda *_: lambda *args, **kw: around(method, *args, **kw))
