"""Make torch.distributed give the right answer on whatever backend you have.

``import distcompat.auto`` turns it on. Importing this module alone patches nothing and does not
import torch: each public name is loaded when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distcompat.api.attach import attach, detach
    from distcompat.api.capabilities import capabilities
    from distcompat.api.check import check
    from distcompat.api.init import init
    from distcompat.api.install import install, uninstall
    from distcompat.api.report import report
    from distcompat.errors import (
        DistCompatError,
        GroupsError,
        MismatchError,
        MissingRanksError,
        SettingsError,
        UnsupportedError,
        WrongResultError,
    )

__version__ = "0.2.0"

__all__ = [
    "DistCompatError",
    "GroupsError",
    "MismatchError",
    "MissingRanksError",
    "SettingsError",
    "UnsupportedError",
    "WrongResultError",
    "attach",
    "capabilities",
    "check",
    "detach",
    "init",
    "install",
    "report",
    "uninstall",
]

_MODULES = {
    "attach": "api.attach",
    "detach": "api.attach",
    "init": "api.init",
    "install": "api.install",
    "uninstall": "api.install",
    "capabilities": "api.capabilities",
    "check": "api.check",
    "report": "api.report",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
