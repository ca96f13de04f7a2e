"""Wrong results from torch.distributed. It needs only torch, and exits with 1 while they last.

Start it with: torchrun --nproc-per-node 2 THIS_FILE
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.doctor.sweep.values import PREMUL_FACTOR, Values

BACKEND = "gloo"
DEVICE = "cpu"
# What to import first, for a third party's backend.
MODULES: list[str] = []
# How many ranks the report had.
RANKS = 2
# The collective, op, dtype, layout, elements in each rank's part, and how many calls to make.
CASES = [("all_reduce", "SUM", "bool", None, 7, 12)]


class Case(NamedTuple):
    collective: str
    op: str | None
    dtype: str
    layout: str | None
    length: int
    repeats: int


class Call:
    """One call's tensors, and what each must hold afterwards."""

    def __init__(self, case: Case, values: Values, number: int) -> None:
        self.case, self.values, self.number = case, values, number
        self.checks: list[tuple[Tensor, Tensor]] = []

    def make(self) -> None:
        name, rank, world = self.case.collective, dist.get_rank(), dist.group.WORLD
        single = name.removesuffix("_coalesced")
        given, right = self.values.tensors(single, self.case.length, self.number)
        op, root = reduce_op(self.case.op), self.values.root(self.number)
        if single in ("all_reduce", "reduce", "broadcast"):  # These work in place.
            inputs, outputs = [self.laid_out(given[0])], []
            self.checks += zip(inputs, right, strict=False)
        else:
            if single.endswith(("_tensor", "_single")):  # All the parts are in one tensor.
                given, right = [torch.cat(given)], [torch.cat(right)]
            inputs = [self.laid_out(part) for part in given]
            outputs = [self.laid_out(torch.zeros_like(part)) for part in right]
            self.checks += zip(outputs + inputs, right + given, strict=True)
        assert world is not None
        match name:
            case "all_reduce":
                dist.all_reduce(inputs[0], op)
            case "all_reduce_coalesced":  # A second tensor, so that there is something to join.
                (second,), (total,) = self.values.tensors(single, self.case.length, self.number + 1)
                inputs.append(self.laid_out(second))
                self.checks.append((inputs[1], total))
                dist.all_reduce_coalesced(inputs, op)
            case "reduce":
                dist.reduce(inputs[0], root, op)
            case "reduce_scatter":
                dist.reduce_scatter(outputs[0], inputs, op)
            case "reduce_scatter_tensor":
                dist.reduce_scatter_tensor(outputs[0], inputs[0], op)
            case "reduce_scatter_tensor_coalesced":
                options = dist.ReduceScatterOptions()
                options.reduceOp = op
                world.reduce_scatter_tensor_coalesced(outputs, inputs, options).wait()
            case "broadcast":
                dist.broadcast(inputs[0], root)
            case "all_gather":
                dist.all_gather(outputs, inputs[0])
            case "all_gather_into_tensor":
                dist.all_gather_into_tensor(outputs[0], inputs[0])
            case "all_gather_into_tensor_coalesced":
                world.allgather_into_tensor_coalesced(outputs, inputs).wait()
            case "gather":
                dist.gather(inputs[0], outputs or None, root)
            case "scatter":
                dist.scatter(outputs[0], inputs or None, root)
            case "all_to_all":
                dist.all_to_all(outputs, inputs)
            case "all_to_all_single":
                dist.all_to_all_single(outputs[0], inputs[0])
            case "send" if rank == 0:
                dist.send(inputs[0], 1)
            case "send" if rank == 1:
                dist.recv(outputs[0], 0)

    def laid_out(self, values: Tensor) -> Tensor:
        tensor = values.to(DEVICE, copy=True)
        if self.case.layout == "strided":
            return torch.stack([tensor, tensor], 1)[:, 0]
        if self.case.layout == "transposed":
            swap = (0, 2) if dist.get_rank() % 2 else (1, 2)
            return tensor.view(-1, 2, 2).transpose(*swap).contiguous().transpose(*swap)
        return tensor

    def errors(self) -> Iterator[str]:
        for tensor, right in self.checks:
            got, expected = as_numbers(tensor), as_numbers(right)
            is_right = (got - expected).abs() <= self.values.tolerance * expected.abs()
            if wrong := (~is_right).nonzero()[:, 0].tolist():
                shown = slice(wrong[0], wrong[0] + 6)
                yield (
                    f"{len(wrong)} of {len(got)} values are wrong. From element {wrong[0]}:\n"
                    f"  got      {got[shown].tolist()}\n"
                    f"  expected {expected[shown].tolist()}"
                )


def reduce_op(name: str | None) -> Any:
    if name == "PREMUL_SUM":  # Older releases have no public way to give it a factor.
        return dist._make_nccl_premul_sum(PREMUL_FACTOR)  # type: ignore[attr-defined]
    return getattr(dist.ReduceOp, name or "SUM")


def as_numbers(tensor: Tensor) -> Tensor:
    """Return a flat copy on the CPU, in a dtype that has arithmetic."""
    flat = tensor.cpu().flatten()
    if flat.dtype == torch.bool:  # A byte of 2 looks like True, and 256 ranks make it False.
        return flat.view(torch.uint8).long()
    if flat.is_complex():
        return flat.to(torch.complex128)
    return flat.double() if flat.is_floating_point() else flat.long()


def is_right(case: Case) -> bool:
    rank, size = dist.get_rank(), dist.get_world_size()
    has_parts = case.collective.startswith(("reduce_scatter", "all_gather", "all_to_all"))
    if has_parts and case.length > 8:  # Keep the tensor as large as reported, and odd if it was.
        case = case._replace(length=-(-case.length * RANKS // size) | case.length % 2)
    values = Values(getattr(torch, case.dtype), case.op, rank, size, torch.device("cpu"))
    errors = []
    for call in map(functools.partial(Call, case, values), range(case.repeats)):
        call.make()
        errors += list(call.errors())[:1]
    name = " ".join(filter(None, case[:4]))
    outcome = f"WRONG in {len(errors)} of {case.repeats} calls. {errors[0]}" if errors else "right"
    print(f"rank {rank}: {name}, {case.length} elements a rank: {outcome}\n", end="", flush=True)
    return not errors


def main() -> int:
    for name in MODULES:
        importlib.import_module(name)
    if DEVICE != "cpu":
        module: Any = getattr(torch, "accelerator", None) or getattr(torch, DEVICE)
        set_device = getattr(module, "set_device_index", None) or module.set_device
        set_device(int(os.environ.get("LOCAL_RANK", 0)) % module.device_count())
    dist.init_process_group(BACKEND)
    results = [is_right(Case(*case)) for case in CASES]
    dist.barrier()
    dist.destroy_process_group()
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
