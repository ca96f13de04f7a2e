"""Repairs the functional all-gather along a negative dim (functional-gather-negative-dim)."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from distcompat.c10d import process_groups
from distcompat.environment.versions import release
from distcompat.groups.registry import Registry
from distcompat.intercept.ledger import Ledger, Patch
from distcompat.plan.fallback_names import Fallback

_HELPER = "_maybe_view_chunk_cat"
"""torch's function that arranges the gathered parts along the dim, in every form of the gather."""


def patch(ledger: Ledger, registry: Registry, module: ModuleType) -> None:
    """Make torch's helper count a negative ``gather_dim`` from the front, before torch 2.16."""
    if not hasattr(module, _HELPER) or (release(torch.__version__) or (2,)) >= (2, 16):
        return

    def is_allowed() -> bool:
        return registry.allows(process_groups.default_group(), Fallback.FUNCTIONAL_GATHER_DIM)

    # torch.compiler.assume_constant_result does the same, but imports dynamo.
    vars(is_allowed)["_dynamo_marked_constant"] = True

    def make(original: Callable[..., Tensor], patch: Patch) -> Any:
        def along_dim(res: Tensor, group_size: int, gather_dim: int) -> Tensor:
            """Call the helper with a non-negative dim. ``torch.compile`` traces this."""
            if -res.dim() <= gather_dim < 0 and is_allowed():
                gather_dim += res.dim()
            return original(res, group_size, gather_dim)

        return along_dim

    ledger.replace(module, _HELPER, "it misreads a negative dim", make)
