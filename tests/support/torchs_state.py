"""What distcompat may change in torch, in a form that can be compared."""

import sys

import torch
import torch.distributed as dist

from distcompat.integrations import ddp


def snapshot():
    owners = [dist, dist.distributed_c10d, dist.ProcessGroup, ddp.DistributedDataParallel]
    owners += [module for name, module in sys.modules.items() if name.endswith("_fsdp_collectives")]
    attributes = {
        (owner.__name__, name): id(value)
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value)
    }
    kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    return attributes, list(sys.meta_path), sorted(kernels)
