"""Keeps torch's debugging hooks off the probe's private group.

From torch 2.16 every new group gets these hooks, and each would mistake a trial for a job's call:

- The flight recorder's analyser blames ranks for the calls that gloo refuses. It also matches the
  ranks' entries by number, and only some ranks run the probe.
- The NaN check raises for a dtype that it cannot read, and in a broadcast only on the root.
- The health check marks the whole process as unhealthy when a call fails.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from distcompat.c10d.process_groups import Group
from distcompat.intercept.ledger import Ledger

_c10d: Any = dist.distributed_c10d


def patch(ledger: Ledger) -> None:
    reason = "the probe's trials are not the job's calls"
    if hasattr(_c10d, "_maybe_attach_flight_recorder"):
        ledger.wrap(_c10d, "_maybe_attach_flight_recorder", reason, _unless_private)
    for name in ("NanCheckHook", "HealthCheckHook"):
        if hook := getattr(_c10d, name, None):
            ledger.wrap(hook, "attach", reason, _unless_private)


def _unless_private(original: Callable[..., Any], pg: Group, *args: Any, **kwargs: Any) -> Any:
    # A group that is written in Python has no backend, and asking for its name raises.
    if pg._device_types and pg.group_name.startswith("distcompat-"):
        return None
    return original(pg, *args, **kwargs)
