"""Hooks the calls that change a group's ranks, or that make a new group from an old one.

None of these goes through ``_new_process_group_helper``, so `creation` does not see them.
"""

import functools
import hashlib
import sys
from collections.abc import Callable
from datetime import timedelta
from types import MethodType
from typing import Any, NamedTuple

import torch.distributed as dist

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.intercept.ledger import Ledger, Patch

_c10d: Any = dist.distributed_c10d
_REASON = "to keep repairing a group whose members change"


class Narrowing(NamedTuple):
    """A shrink or a split, after which the new group has only ranks of its parent."""

    parent: Group
    kept: list[int]
    """For each rank of the new group, its rank in the parent."""
    timeout: timedelta | None = None
    ends_parent: bool = False


class Regrouping(NamedTuple):
    """A reconfiguration or a merge, in which ranks may join that the parent never had."""

    parent: Group
    store: Any
    """The store where the ranks meet, under a prefix that is unique to this change, or None."""


Change = Narrowing | Regrouping


def hook_changes(
    ledger: Ledger, changing: Callable[[Change], None], changed: Callable[[Group, Change], None]
) -> None:
    """Hook shrinking, splitting, merging and reconfiguring a group.

    ``changing`` is called as a change begins. ``changed`` is called on each rank of the resulting
    group, which after a reconfiguration is the parent itself.
    """

    def make(change: Change, native: Callable[[], Any]) -> Any:
        changing(change)
        result = native()
        if isinstance(result, dist.ProcessGroup):
            changed(result, change)
        elif result is not None:
            result.wait()  # A reconfiguration's Work, which gloo and NCCL have completed already.
            changed(change.parent, change)
        return result

    def shrink(original: Any, info: Any, excluded: set[int], *args: Any, **kwargs: Any) -> Any:
        kept = [rank for rank in range(info["group_size"]) if rank not in excluded]
        change = Narrowing(info["process_group"], kept, ends_parent=True)
        return make(change, lambda: original(info, excluded, *args, **kwargs))

    if hasattr(_c10d, "_finalize_shrunk_group"):
        ledger.wrap(_c10d, "_finalize_shrunk_group", _REASON, shrink)
    for name, read in _READERS.items():
        if hasattr(dist.ProcessGroup, name):
            ledger.replace(dist.ProcessGroup, name, _REASON, functools.partial(_Hook, read, make))


class _Hook:
    """Replaces a method on plain ``ProcessGroup`` objects only.

    A subclass gets the original, because pybind would take the replacement for an override.
    """

    def __init__(
        self, read: Callable[..., Change], make: Callable[..., Any], original: Any, patch: Patch
    ) -> None:
        self._read, self._make, self._original, self._patch = read, make, original, patch
        self.__doc__ = original.__doc__

    def __get__(self, group: Group, owner: type | None = None) -> Any:
        if group is None:
            return self
        is_plain = type(group) is dist.ProcessGroup
        return MethodType(self, group) if is_plain else self._original.__get__(group, owner)

    def __call__(self, group: Group, /, *args: Any, **kwargs: Any) -> Any:
        native = functools.partial(self._original.__get__(group, type(group)), *args, **kwargs)
        # ``dist.split_group`` goes on to register its group, which is adopted at its first call.
        caller = sys._getframe(1)
        is_torchs = caller.f_globals is vars(_c10d) and caller.f_code.co_name == "split_group"
        if is_torchs or not self._patch.active:
            return native()
        try:
            change = self._read(group, *args, **kwargs)
        except (TypeError, AttributeError):
            return native()  # torch will say what is wrong with the arguments.
        return self._make(change, native)


def _split(parent: Group, ranks: Any, timeout: Any = None, *_: Any, **__: Any) -> Change:
    return Narrowing(parent, list(ranks), timeout)


def _merge(parent: Group, store: Any, *_: Any, **__: Any) -> Change:
    return Regrouping(parent, process_groups.prefixed("distcompat/merge", store))


def _reconfigure(parent: Group, opts: Any) -> Change:
    """Describe a reconfiguration.

    A job may break into two parts that both go on, so the store's prefix includes the handles.
    """
    store = None
    if process_groups.is_registered(parent):
        digest = hashlib.sha256(repr(sorted(opts.handles)).encode()).hexdigest()[:16]
        prefix = f"distcompat/reconfigure/{opts.uuid}/{digest}"
        store = process_groups.prefixed(prefix, process_groups.store(parent))
    return Regrouping(parent, store)


_READERS: dict[str, Callable[..., Change]] = {
    "split_group": _split,
    "merge_remote_group": _merge,
    "reconfigure": _reconfigure,
}
