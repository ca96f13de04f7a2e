"""A transformer's step with tensor and sequence parallelism on DTensor, beside stock torch."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Switch, answer, join, launch, table
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import Replicate
from training import HEADER, step_of, time_steps

WIDTH, HEAD, LAYERS, TOKENS = 256, 64, 4, 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(F.gelu(self.up(self.second(x))))


def build():
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Sequential(*(Block() for _ in range(LAYERS)))
    for block in model:
        plan = {
            "first": SequenceParallel(use_local_output=True),
            "second": SequenceParallel(use_local_output=True),
            "attention": PrepareModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate()
            ),
            **{f"attention.{name}": ColwiseParallel() for name in "qkv"},
            "attention.out": RowwiseParallel(output_layouts=Shard(1)),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, plan)
    return step_of(model, torch.randn(4, TOKENS // dist.get_world_size(), WIDTH))


def rank():
    switch = Switch()
    join()
    answer(time_steps(build(), switch.turn))
    dist.barrier()


def main():
    row = ["Tensor and sequence parallelism", *launch(__file__, 2)[0]]
    table("A tensor-parallel step, 2 ranks", HEADER, [row])


if __name__ == "__main__":
    rank() if "--rank" in sys.argv else main()
