"""A backend that passes the probe and goes wrong at step 15, and the check that catches it.

torchrun --nproc-per-node 2 examples/verify.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import distcompat

is_broken = False


class Faulty(dist.ProcessGroup):
    """gloo, but once it is broken it divides large sums by the number of ranks once too often."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def allreduce(self, tensors, options):
        if is_broken and tensors[0].numel() > 1000:
            tensors[0].div_(self.size())
        return self.gloo.allreduce(tensors, options)

    def allgather(self, *args):
        return self.gloo.allgather(*args)

    def broadcast(self, *args):
        return self.gloo.broadcast(*args)

    def getBackendName(self):
        return "faulty"


dist.Backend.register_backend("faulty", Faulty, devices=["cpu"])
distcompat.install(verify=1)  # Or DISTCOMPAT_VERIFY=1. A long job would use 100.
dist.init_process_group("faulty")

torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 31):
    is_broken = step >= 15
    loss = model(torch.randn(8, 64)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        distcompat.check()  # So that nothing wrong is saved.
        print(f"checkpoint at step {step}", flush=True)
dist.destroy_process_group()
