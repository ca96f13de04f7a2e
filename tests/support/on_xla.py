"""Tensors, expected values and graphs, for functions that run on XLA replicas."""

import functools
import operator

import torch

FOLDS = {
    "sum": operator.add,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
}
CROSSED = [[0, 2], [3, 1]]
EVERY_FAULT = "dropped mistaken backwards"


def xla():
    import torch_xla.core.xla_model as xm

    return xm


def on_device(numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype).to("xla")


def held(rank):
    return [rank + 1, 6 - 2 * rank, 5, 3 + 4 * (rank % 2)]


def reduced(op, group, hold=held):
    return [functools.reduce(FOLDS[op], column) for column in zip(*map(hold, group), strict=True)]


def compiles():
    import torch_xla.debug.metrics as metrics

    return (metrics.metric_data("CompileTime") or [0])[0]


def hlo(*tensors):
    import torch_xla

    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))
