"""Sum one column of a matrix over two ranks, which stock gloo gets wrong with no error.

torchrun --nproc-per-node 2 examples/column.py
DISTCOMPAT=1 torchrun --nproc-per-node 2 examples/column.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
matrix = torch.tensor([[1, 10], [2, 20]])
dist.all_reduce(matrix[:, 0])  # The first column should double, and the second should stay.
if dist.get_rank() == 0:
    print(matrix.tolist())
dist.destroy_process_group()
