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
    """From 0.3, torchtitan imports a module only for an override. This one changes nothing."""
    return config


def _register() -> None:
    try:
        overrides = importlib.import_module("torchtitan.config.override")
    except ModuleNotFoundError as error:
        if error.name not in ("torchtitan", "torchtitan.config", "torchtitan.config.override"):
            raise
        return
    # It claims no part of the config, so it cannot collide with a real override.
    target = importlib.import_module("torchtitan.config.configurable").Configurable.Config
    overrides.override(target=target, fqns=[], description="Turns distcompat on")(enable)


def _reach_rl_trainers() -> None:
    """RL applies overrides in its controller, which then pickles a config for each trainer.

    Once that pickle names this module, a trainer imports it before init, on whatever host.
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
