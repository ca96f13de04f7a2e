"""The torchtitan plugin. Importing it turns distcompat on.

torchtitan 0.2.2: ``--experimental.custom_import distcompat.torchtitan``
torchtitan 0.3:   ``--override.imports distcompat.torchtitan.enable``
torchtitan 0.4:   ``--override distcompat.torchtitan.enable``
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from distcompat.api.install import install

Config = TypeVar("Config")


def enable(config: Config) -> Config:
    """Return the config unchanged.

    From 0.3, torchtitan imports a user's module only to apply an override, so we provide this one.
    """
    return config


def _register() -> None:
    """Register `enable` as an override, if the installed torchtitan has overrides."""
    try:
        overrides = importlib.import_module("torchtitan.config.override")
    except ModuleNotFoundError as error:
        if error.name not in ("torchtitan", "torchtitan.config", "torchtitan.config.override"):
            raise
        return
    # The override claims no part of the config, so it cannot collide with a real one.
    target = importlib.import_module("torchtitan.config.configurable").Configurable.Config
    overrides.override(target=target, fqns=[], description="Turns distcompat on")(enable)


def _reach_rl_trainers() -> None:
    """Make the trainer processes of torchtitan's RL import this module too.

    RL applies overrides in its controller, and then pickles a config for each trainer. We make that
    pickle name this module, so that a trainer on any host imports it before init.
    """

    def reduce(config: object, protocol: int) -> tuple[Any, ...]:
        parts = object.__reduce_ex__(config, protocol)
        return _unpickled, parts[:2], *parts[2:]

    if trainer := getattr(sys.modules.get("torchtitan.rl.trainer.trainer"), "Trainer", None):
        trainer.Config.__reduce_ex__ = reduce


def _unpickled(make: Callable[..., Config], args: tuple[Any, ...]) -> Config:
    return make(*args)


install()
_register()
_reach_rl_trainers()
