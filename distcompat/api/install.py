"""``install()`` and ``uninstall()``: turn distcompat on and off."""

import threading
from typing import TYPE_CHECKING

import distcompat
from distcompat.environment.settings import is_switched_off, read_settings, valid_verify

if TYPE_CHECKING:
    from distcompat.groups.hooks import Installation

_lock = threading.RLock()
_current: "Installation | None" = None


def current() -> "Installation | None":
    """Return the active installation, or None if distcompat is off."""
    return _current


def install(verify: int | None = None) -> None:
    """Turn distcompat on: probe each backend when it is first used, and repair its gaps.

    Call this on every rank, before or after ``init_process_group``. If called after, it probes at
    once, and so waits for the other ranks. A second call does nothing unless it changes ``verify``.
    With ``DISTCOMPAT=0``, no call does anything.

    Args:
        verify: Check one collective in this many against its inputs. This overrides
            ``DISTCOMPAT_VERIFY``.

    Raises:
        SettingsError: ``verify`` or a ``DISTCOMPAT_`` variable is invalid, or the ranks run
            different releases of distcompat.
        MissingRanksError: A group already exists, and some rank did not take part in its probe.
    """
    if verify is not None:
        verify = valid_verify(verify, "verify")
        if _current is not None and _current.has_groups and _current.settings.verify != verify:
            uninstall()  # The ranks must agree again.
    turn_on(verify=verify)


def turn_on(thorough: bool = False, defers_errors: bool = False, verify: int | None = None) -> None:
    """Do what `install` does, with two more options for internal use.

    With ``thorough``, the probe tries every cell. With ``defers_errors``, a bad setting is raised
    by ``init_process_group`` instead of here.
    """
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
    # Do not hold the lock here. The ranks may be threads, and all of them must join the probe.
    try:
        installation.set_up_existing_groups()
    except BaseException:
        if is_new:
            uninstall()
        raise


def ensure(thorough: bool = False, defers_errors: bool = False) -> "Installation | None":
    """Return the installation, creating one with no hooks if there is none.

    Returns None if distcompat is switched off, or torch was built without ``torch.distributed``.
    """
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
    """Turn distcompat off, and restore everything that it replaced.

    Call this on every rank or on none, since a repaired call and a stock one may not match.
    """
    global _current
    with _lock:
        if _current is not None:
            _current.ledger.undo()
            _current = None
