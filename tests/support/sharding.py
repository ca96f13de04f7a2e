"""Sharding a small model with FSDP2, and comparing its gradients with a single process's."""

import copy

import torch
import torch.distributed as dist
from ranks import TORCH
from torch import nn

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def sharded(model, layout, dtype, factor, force_sum):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    kind, mesh = layout
    if kind == "replicate":
        from torch.distributed._composable.replicate_with_fsdp import replicate as apply
    else:
        apply = fully_shard
    key = "device_mesh" if kind == "replicate" and TORCH < (2, 10) else "mesh"
    for module in (model[0], model):
        apply(module, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype), **{key: mesh})
        if factor is not None:
            module.set_gradient_divide_factor(factor)
        if force_sum:
            module.set_force_sum_reduction_for_comms(True)
    return model


def error_of(layout, dtype=torch.float32, factor=None, force_sum=False, accumulate=None, width=7):
    """The largest error in any gradient, relative to the largest gradient."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    single = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))
    single.to(device := layout[1].device_type)
    model = sharded(copy.deepcopy(single), layout, dtype, factor, force_sum)
    batches = torch.randn(3 if accumulate else 1, size, 4, 5).to(device)
    (single(batches).square().sum() / (factor or size)).backward()
    for index, batch in enumerate(batches):
        if accumulate not in (None, "every step"):
            getattr(model, accumulate)(index == len(batches) - 1)
        model(batch[rank]).square().sum().backward()
    return max(
        ((ours.grad.full_tensor() - theirs.grad).abs().max() / theirs.grad.abs().max()).item()
        for ours, theirs in zip(model.parameters(), single.parameters(), strict=True)
    )


def layout_of(kind, shape, device="cpu"):
    from torch.distributed.device_mesh import init_device_mesh

    if kind == "replicate" and TORCH < (2, 10):
        shape = (*shape, 1)  # It was HSDP with one-rank shards.
    names = ("replicate", "shard") if len(shape) == 2 else (kind,)
    return kind, init_device_mesh(device, shape, mesh_dim_names=names)
