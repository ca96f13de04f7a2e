"""Keeping torch's debugging hooks off the probe's private group.

From torch 2.16 every new group gets them, and each would take a trial for a call of the job's:

- The flight recorder's analyser blames ranks for the calls that gloo refuses. It also lines the
  ranks up by their entries' numbers, and only some ranks probe.
- The NaN check raises for a dtype that it cannot read, on a broadcast's root alone.
- The health check marks the whole process for a call that has failed.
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
    # A group that is written in Python has no backend, and to ask for its name raises.
    if pg._device_types and pg.group_name.startswith("distcompat-"):
        return None
    return original(pg, *args, **kwargs)
