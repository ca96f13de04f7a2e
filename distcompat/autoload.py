"""Turns distcompat on by ``DISTCOMPAT=1`` or ``DISTCOMPAT_VERIFY``, with no edit to the script.

If either variable is set, ``distcompat.pth`` calls `autoload` as Python starts. That happens in
every process of the job, even pip or a launcher. So this module must not import torch, and must
never make ``import torch`` fail.
"""

import functools
from types import ModuleType

from distcompat.intercept import imports
from distcompat.intercept.ledger import Ledger


@functools.cache  # In a virtual environment, Python may read each .pth file twice.
def autoload() -> None:
    """Arrange to turn distcompat on as soon as torch has been imported."""
    imports.when_imported(Ledger(), "torch", _turn_on)


def _turn_on(torch: ModuleType) -> None:
    try:
        from distcompat.api import install
        from distcompat.environment.settings import is_switched_on

        if is_switched_on():
            install.turn_on(defers_errors=True)
    except Exception as error:
        import logging

        logging.getLogger("distcompat").error("distcompat is OFF: %s", error)
