"""Tells apart the behaviours of torch's process groups for NCCL."""

import torch

from distcompat.c10d.process_groups import Group
from distcompat.environment.versions import release


def orders_sends(group: Group, device_type: str) -> bool:
    """Whether a lone send or recv runs on the collectives' communicator, in order with them."""
    if device_type not in (device.type for device in group._device_types):
        return False
    backend = group._get_backend(torch.device(device_type))
    name = type(getattr(backend, "wrapped_pg", backend)).__name__
    is_bound = getattr(group, "bound_device_id", None) is not None
    if name == "ProcessGroupNCCL":
        return is_bound and (release(torch.__version__) or (3,)) >= (2, 9)
    return name == "ProcessGroupNCCL2"
