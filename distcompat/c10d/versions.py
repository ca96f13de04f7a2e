"""Finds the versions in this process: those installed, corrected by what torch has loaded."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from distcompat.environment import packages
from distcompat.environment.components import Component
from distcompat.environment.versions import UNKNOWN
from distcompat.faults.traits import traits_of


def versions_for(backends: Iterable[str]) -> dict[str, str]:
    """Return the versions of torch and of these backends' libraries.

    Other packages are left out, because a difference in them should not set two ranks apart.
    """
    found = {str(Component.TORCH): str(torch.__version__)}
    for backend in backends:
        libraries = traits_of(backend).libraries
        if Component.NCCL in libraries:
            found |= packages.installed([Component.TORCHCOMMS]) | _nccl()
        elif libraries:
            found |= packages.installed(libraries)
            found.setdefault(str(libraries[0]), UNKNOWN)
    return found


def all_versions(backends: Iterable[str]) -> dict[str, str]:
    return packages.installed() | versions_for(backends)


def _nccl() -> dict[str, str]:
    name = str(Component.RCCL if torch.version.hip else Component.NCCL)
    bindings: Any = dist
    # The first call gives the library that was loaded, which a site may have swapped.
    for ask in (
        lambda: bindings.ProcessGroupNCCL.get_runtime_nccl_version(),
        lambda: torch.cuda.nccl.version(),
    ):
        with contextlib.suppress(Exception):
            return {name: ".".join(str(number) for number in ask()[:3])}
    return {name: UNKNOWN}
