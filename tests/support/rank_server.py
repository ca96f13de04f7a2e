"""What the server that forks the ranks does once, so that no rank has to."""

import contextlib
import gc
import importlib
import pkgutil
from pathlib import Path

import pytest

import distcompat.watch

# This installs pytest's import hook, so that an assert that fails on a rank shows its values.
pytest.Config.fromdictargs({}, ["--capture=no", str(Path(__file__).parent)])

for name in (
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "distcompat.api.report",
    "distcompat.groups.hooks",
    "distcompat.groups.setup",
    "distcompat.groups.watching",
    *(f"distcompat.watch.{one.name}" for one in pkgutil.iter_modules(distcompat.watch.__path__)),
    "ranks",
    "oracle",
):
    with contextlib.suppress(ImportError):  # An old torch lacks some.
        importlib.import_module(name)

gc.freeze()  # A rank's pass over these objects would copy their pages.
