"""Provides ``xm``'s bucketized collectives on releases that lack them.

See xla-no-coalesced-reduce-scatter.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from distcompat.xla import fallbacks, runtime
from distcompat.xla.repairs import are_tensors, check_outputs


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: list[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Any = None,
    output: list[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    def call(inputs: list[Tensor], outputs: list[Tensor] | None) -> Any:
        shards = scatter_dim, shard_count
        return runtime.xm().reduce_scatter(
            reduce_type, inputs, scale, *shards, groups, outputs, pin_layout
        )

    return _in_buckets(call, input_list, output, bucket_cap_mb)


def all_gather_bucketized(
    input_list: list[Tensor],
    dim: int = 0,
    groups: Any = None,
    output: list[Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[Tensor]:
    def call(inputs: list[Tensor], outputs: list[Tensor] | None) -> Any:
        return runtime.xm().all_gather(inputs, dim, groups, outputs, pin_layout)

    return _in_buckets(call, input_list, output, bucket_cap_mb)


def _in_buckets(
    call: Callable[..., Any], inputs: list[Tensor], outputs: list[Tensor] | None, megabytes: float
) -> list[Tensor]:
    """Make one ``call`` for each bucket of at most ``megabytes``, and join the results."""
    if not are_tensors(inputs, empty=True):
        raise TypeError(f"input_list must be a list of XLA tensors, not {type(inputs).__name__}.")
    check_outputs(inputs, outputs)
    parts = fallbacks.buckets(inputs, megabytes * (1 << 20))
    return [result for part in parts for result in call(inputs[part], outputs and outputs[part])]
