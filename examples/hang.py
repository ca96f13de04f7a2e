"""A job that hangs, and distcompat's explanation of it: python examples/hang.py

Three ranks train on the CPU. Only rank 0 logs, but its log function makes a collective call.
"""

import os
import tempfile

import torch
import torch.distributed as dist

import distcompat.auto  # noqa: F401


def log(loss):
    dist.all_reduce(loss)  # Every rank must make this call, but only rank 0 gets here.
    print("loss", loss.item() / dist.get_world_size())


def train(rank, size, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    for step in range(10):
        loss = torch.rand(1)
        if rank == 0 and step == 5:
            log(loss)
        dist.barrier()


if __name__ == "__main__":
    os.environ["DISTCOMPAT_WATCH"] = "abort"  # Otherwise it would hang for 30 minutes.
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (3, folder), nprocs=3)
