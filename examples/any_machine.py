"""A script that was written for NCCL, and trains on whatever the machine has.

    torchrun --nproc-per-node 2 examples/any_machine.py

With torch's own init_process_group it fails on a build with no NCCL. On one with NCCL, it fails
where it averages the loss in a CPU tensor.
"""

import torch
import torch.distributed as dist
from torch import nn

import distcompat

device = distcompat.init("nccl")  # distcompat does not change a call of .cuda(), so use this.
rank = dist.get_rank()
if rank == 0:
    print(f"Training on {device.type} with {dist.get_backend()}")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
model = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
data = torch.Generator().manual_seed(rank)
for step in range(1, 41):
    inputs = torch.randn(64, 4, generator=data).to(device)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 10 == 0:
        mean = torch.tensor(loss.item())
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step} loss {mean:.5f}")
dist.destroy_process_group()
