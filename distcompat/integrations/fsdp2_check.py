"""A numeric check for fsdp2-double-division that needs no model and no other rank.

When the shard group has one rank, some torch releases skip the reduce-scatter and divide by the
factor in its place. But the divisors that FSDP2 uses with SUM already include that factor.
"""

import inspect
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_FACTOR = 4.0


class LoneGroup:
    """A minimal stand-in for both a one-rank group and FSDP2's reduce-scatter."""

    def size(self) -> int:
        return 1

    def allocate(
        self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        output_tensor.copy_(input_tensor)

    _reduce_scatter_base = __call__


def divides_twice(module: ModuleType) -> bool:
    """Return whether this torch's FSDP2 divides a one-rank shard's gradient twice.

    A gradient of ones goes through ``foreach_reduce`` with SUM forced and the all-reduce held back,
    as in gradient accumulation. FSDP2 then returns the shard before applying its divisor, so a
    shard that has been divided already would be divided twice.
    """
    device, group, stream = torch.device("cpu"), LoneGroup(), torch.cpu.Stream()
    gradient = torch.ones(2, dtype=torch.float32, device=device)
    parameter = SimpleNamespace(
        fsdp_placement=SimpleNamespace(dim=0), padded_sharded_param_size=gradient.shape
    )
    known = {
        "fsdp_params": [parameter],
        "unsharded_grads": [gradient],
        "reduce_scatter_group": group,
        "reduce_scatter_stream": stream,
        "reduce_scatter_comm": group,
        "orig_dtype": torch.float32,
        "reduce_dtype": torch.float32,
        "device": device,
        "gradient_divide_factor": _FACTOR,
        "all_reduce_group": group,
        "all_reduce_stream": stream,
        "all_reduce_grads": False,
        "partial_reduce_output": None,
        "all_reduce_hook": None,
        "force_sum_reduction_for_comms": True,
    }
    parameters = inspect.signature(module.foreach_reduce).parameters
    shard = module.foreach_reduce(**{name: known[name] for name in parameters if name in known})[-1]
    value = shard[0].item()
    if value not in (1, 1 / _FACTOR):
        raise ValueError(f"a gradient of 1 became {value}")
    return bool(value != 1)
