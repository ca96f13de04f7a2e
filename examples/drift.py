"""A DDP job whose ranks train different models with no error, and the check that stops it.

torchrun --nproc-per-node 2 examples/drift.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import distcompat.auto

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(8, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

output = model.module(torch.randn(4, 8))  # The mistake: .module bypasses DDP.
output.square().mean().backward()
optimizer.step()

distcompat.check()  # Raises on every rank, before a checkpoint is saved.
dist.destroy_process_group()
