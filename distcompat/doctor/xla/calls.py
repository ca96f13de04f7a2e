"""Traces one of the sweep's calls with ``xm``.

This module imports only torch, because the reproducer script includes a copy of its text.
"""

from typing import Any

from torch import Tensor


def traced(xm: Any, collective: str, tensor: Tensor, groups: list[list[int]], count: int) -> Any:
    """Trace a call on a flat tensor in groups of ``count`` replicas, and return its result.

    Empty ``groups`` means all replicas.
    """
    given = groups or None
    if collective == "all_reduce":
        result = xm.all_reduce("sum", tensor, groups=given, pin_layout=False)
    elif collective == "all_gather_into_tensor":
        result = xm.all_gather(tensor, 0, given, pin_layout=False)
    elif collective == "reduce_scatter_tensor":
        result = xm.reduce_scatter("sum", tensor, 1.0, 0, count, given, pin_layout=False)
    elif collective == "all_to_all_single":
        result = xm.all_to_all(tensor, 0, 0, count, given, pin_layout=False)
    else:  # Each replica receives from the one before it.
        result = xm.collective_permute(tensor, [[r, (r + 1) % count] for r in range(count)])
    return result
