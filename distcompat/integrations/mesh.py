"""Lets a DeviceMesh be built on a backend that cannot split a group (xccl-no-split).

If the default group has a ``device_id``, DeviceMesh splits it whether or not the backend can.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.groups.registry import Registry
from distcompat.intercept.ledger import Ledger
from distcompat.plan.fallback_names import Fallback


def patch(ledger: Ledger, registry: Registry) -> None:
    """Make DeviceMesh fall back to ``new_group`` when ``split_group`` is refused."""

    def split(original: Callable[..., Group], *args: Any, **kwargs: Any) -> Group:
        world = process_groups.default_group()
        state = registry.state_of(world)
        plan = next(iter(state.plans.values()), None) if state else None
        if state is None or plan is None or args or kwargs.get("parent_pg") is not world:
            return original(*args, **kwargs)
        if Fallback.MESH_NEW_GROUP not in plan.force or state.observes:
            try:
                return original(**kwargs)
            except RuntimeError as error:
                # Both refusals come on every rank, before a group is named or anything is sent. The
                # second is from a Python subclass of ProcessGroup, which has no backends to split.
                is_refusal = (
                    "support splitting" in str(error) or not kwargs["parent_pg"]._device_types
                )
                if not is_refusal or not registry.allows(world, Fallback.MESH_NEW_GROUP):
                    raise
        else:
            registry.count(Fallback.MESH_NEW_GROUP)
        return _by_new_group(**kwargs)

    module = sys.modules.get("torch.distributed.device_mesh")
    if hasattr(module, "split_group"):
        ledger.wrap(module, "split_group", "to use new_group where a backend cannot split", split)


def _by_new_group(split_ranks: Sequence[list[int]], **given: Any) -> Group:
    """Create every subgroup on every rank, as DeviceMesh does without a ``device_id``.

    Returns the subgroup that this rank is in, or None.
    """
    keywords: dict[str, Any] = {
        name: given.get(name) for name in ("timeout", "pg_options", "group_desc")
    }
    groups = [dist.new_group(ranks, **keywords) for ranks in split_ranks]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)
