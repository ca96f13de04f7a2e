"""Turning distcompat on and off."""

import threading
from typing import TYPE_CHECKING

import distcompat
from distcompat.environment.settings import is_switched_off, read_settings, valid_verify

if TYPE_CHECKING:
    from distcompat.groups.hooks import Installation

_lock = threading.RLock()
_current: "Installation | None" = None


def current() -> "Installation | None":
    return _current


def install(verify: int | None = None) -> None:
    """Probe each backend as its first group is created, and repair its gaps from then on.

    Call it on every rank, before or after ``init_process_group``. Afterwards, it probes at once and
    so waits for the other ranks. A second call does nothing, and so does any with ``DISTCOMPAT=0``.

    ``verify``: check one collective in this many against its inputs, as ``DISTCOMPAT_VERIFY`` does.
    """
    if verify is not None:
        verify = valid_verify(verify, "verify")
        if _current is not None and _current.has_groups and _current.settings.verify != verify:
            uninstall()  # The ranks must agree again.
    turn_on(verify=verify)


def turn_on(thorough: bool = False, defers_errors: bool = False, verify: int | None = None) -> None:
    """`install`, but it may try every cell, or leave a bad setting for init to raise."""
    with _lock:
        is_new = _current is None
        installation = ensure(thorough, defers_errors)
        if installation is None:
            return
        if verify is not None:
            installation.verify = verify
            installation.read_settings()
        if not installation.has_hooks:
            try:
                installation.set_hooks()
            except BaseException:
                uninstall()
                raise
    # Not under the lock: the ranks may be threads, each of which must come here.
    try:
        installation.set_up_existing_groups()
    except BaseException:
        if is_new:
            uninstall()
        raise


def ensure(thorough: bool = False, defers_errors: bool = False) -> "Installation | None":
    """The installation, which has no hooks if it is new. None if distcompat must stay off."""
    global _current
    if is_switched_off():
        return None
    import torch.distributed

    if not torch.distributed.is_available():
        return None
    from distcompat.groups.hooks import Installation

    if not defers_errors:
        read_settings()
    with _lock:
        _current = _current or Installation(thorough, lambda: distcompat.report().to_dict())
        return _current


def uninstall() -> None:
    """Put back everything that `install` replaced. Call it on every rank, or on none."""
    global _current
    with _lock:
        if _current is not None:
            _current.ledger.undo()
            _current = None
