"""A numeric check for FSDP2's double division, which needs no model and no other rank.

Some releases skip the reduce-scatter when the shard group has one rank and divide by the factor
there, although the divisors that go with SUM already make up that factor.
"""

import inspect
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_FACTOR = 4.0


class LoneGroup:
    """As much of a one-rank group, and of FSDP2's reduce-scatter hook, as the check reaches."""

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
    """Send a gradient of ones through ``foreach_reduce``, with SUM forced.

    It is told to hold back the all-reduce, as in gradient accumulation, so it returns the shard
    before applying its divisor. If the shard has been divided by then, it will be twice.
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
