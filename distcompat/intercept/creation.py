"""Hooks the creation and destruction of process groups."""

import inspect
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distcompat.c10d.process_groups import Group, is_registered, live_groups, made_by_hand
from distcompat.intercept.ledger import Ledger

_c10d: Any = dist.distributed_c10d


class Request(NamedTuple):
    """The arguments that torch passes to ``_new_process_group_helper``."""

    size: int
    rank: int | None
    ranks: list[int]
    """The group's global ranks. Empty for the default group."""
    backend: str
    store: Any
    options: Any
    device_id: torch.device | None
    timeout: timedelta | None
    advice: str = ""
    """A line to add to the error, if torch refuses the request."""


def _as_chosen(
    choose: Callable[[Request], Request], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], str]:
    """Let ``choose`` change the helper's arguments. Return the new ones, and its advice."""
    options = "pg_options" if "pg_options" in kwargs else "backend_options"  # From torch 2.6.
    names = options, "device_id", "timeout"
    chosen = choose(Request._make([*args[:5], *map(kwargs.get, names), ""]))
    changed = {
        name: value for name, value in zip(names, chosen[5:8], strict=True) if name in kwargs
    }
    return (*chosen[:5], *args[5:]), kwargs | changed, chosen.advice


def hook_creation(
    ledger: Ledger,
    choose: Callable[[Request], Request],
    created: Callable[[Group, timedelta | None], None],
    creating: Callable[[Request, str], AbstractContextManager[None]],
) -> bool:
    """Hook ``init_process_group`` and ``new_group``. Return False if this torch does not allow it.

    - ``choose`` is called on every rank as the creation begins, and may change the request.
    - ``creating`` gets torch's name for the group, and returns a context in which the backends are
      made.
    - ``created`` is called on each rank of the group as the creation ends, with the group's
      timeout.

    Those two functions cannot be wrapped themselves, because ``init_device_mesh`` and many scripts
    hold earlier references to them. So two private functions that both call are wrapped instead.
    """
    helper = getattr(_c10d, "_new_process_group_helper", None)
    if helper is None or not hasattr(_c10d, "_is_barrier_after_init"):
        return False
    signature = inspect.signature(helper)
    latest = threading.local()

    def remember(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        latest.creation, advice = None, ""
        around: AbstractContextManager[None] = nullcontext()
        if len(args) > 4 and isinstance(args[3], str):
            args, kwargs, advice = _as_chosen(choose, args, kwargs)
            name = args[5] if len(args) > 5 else kwargs.get("group_name")
            around = creating(Request._make([*args[:5], None, None, None, ""]), str(name))
        # With a tag, the helper may return a group that exists already.
        before = set(live_groups()) if kwargs.get("pg_tag") else ()
        try:
            with around:
                result = original(*args, **kwargs)
        except Exception as error:
            if advice:
                error.args = (f"{error}\n{advice}",)
            raise
        if isinstance(result, tuple) and isinstance(result[0], dist.ProcessGroup):
            given = signature.bind_partial(*args, **kwargs).arguments
            given.update(given.pop("kwargs", {}))  # Under another library's wrapper.
            if result[0] not in before:
                made_by_hand.add(result[0])  # It counts as made by hand unless `announce` follows.
            latest.creation = weakref.ref(result[0]), given.get("timeout")
        return result

    def announce(original: Callable[[], int]) -> int:
        """Report the new group. torch calls ``_is_barrier_after_init`` once it is registered."""
        remembered, latest.creation = getattr(latest, "creation", None), None
        if remembered is not None and is_registered(group := remembered[0]()):
            made_by_hand.discard(group)
            created(group, remembered[1])
        return original()

    def default_timeout(original: Callable[[str], timedelta], backend: str) -> timedelta:
        # gloo gives the same timeout, without torch's warning that nccl is missing.
        return original("gloo" if backend == "nccl" else backend)

    if not dist.is_nccl_available() and hasattr(_c10d, "_get_default_timeout"):
        ledger.wrap(_c10d, "_get_default_timeout", "this build has no nccl", default_timeout)
    reason = "to probe each new backend"
    ledger.wrap(_c10d, "_new_process_group_helper", reason, remember)
    ledger.wrap(_c10d, "_is_barrier_after_init", reason, announce)
    return True


def hook_destruction(ledger: Ledger, reason: str, around: Callable[..., Any]) -> None:
    """Wrap ``destroy_process_group``, also where a module has already imported it by name."""
    name = "destroy_process_group"
    if (_c10d, name) not in ledger:
        ledger.wrap(_c10d, name, reason, around)
        ledger.rebind(_c10d, [name])
