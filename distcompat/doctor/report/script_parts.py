"""The text from which `reproducer` puts a script together."""

# ruff: noqa: E501

import textwrap

# A line that ends in "#: word" is kept only if a case needs that, so that most scripts are short.
START = '''\
"""Wrong results from torch.distributed. Exits with 1 while they last.{omitted}

    {launch} THIS_FILE
"""

import functools  #: fold
import os  #: device
import sys

import torch
import torch.distributed as dist{imports}

DEVICE = {device!r}
REPORTED_RANKS = {ranks}  #: parts
module = getattr(torch, "accelerator", None) or getattr(torch, DEVICE)  #: device
set_device = getattr(module, "set_device_index", None) or module.set_device  #: device
set_device(int(os.environ.get("LOCAL_RANK", 0)) % module.device_count())  #: device
dist.init_process_group({backend!r})
rank, size = dist.get_rank(), dist.get_world_size()
ranks = range(size)
FOLDS = dict(PRODUCT=torch.mul, MIN=torch.minimum, MAX=torch.maximum,  #: fold
             BAND=torch.bitwise_and, BOR=torch.bitwise_or, BXOR=torch.bitwise_xor)  #: fold


class Call:
    """Whole numbers that differ by rank, position and call, and whose sum is exact."""

    def __init__(self, op, dtype, trait, n, number):
        self.name, self.dtype, self.trait, self.n = op, getattr(torch, dtype), trait, n
        self.number, self.root, self.checks = number, number % size, []
        self.op = getattr(dist.ReduceOp, op or "SUM")
        if not (self.dtype.is_floating_point or self.dtype.is_complex):  #: integer
            self.eps, self.top = 0, 1 if dtype == "bool" else torch.iinfo(self.dtype).max // 2  #: integer
            return  #: integer
        self.eps = torch.finfo(self.dtype).eps
        self.top = int(min(2 / self.eps, 1 << 16))
        if op == "PREMUL_SUM":  #: PREMUL_SUM
            self.op, self.top = dist._make_nccl_premul_sum(2.0), self.top // 2  #: PREMUL_SUM

    def values(self, source, part=0):
        seed = torch.Generator().manual_seed((self.number * size + source) * size + part)
        if self.dtype == torch.bool:  #: bool
            return torch.randint(4, [self.n], generator=seed).clamp(max=1)  #: bool
        if self.name == "PRODUCT":  #: PRODUCT
            return torch.randint(1, 3, [self.n], generator=seed)  #: PRODUCT
        if self.trait == "large":  # Their mean fits the dtype, and their sum does not.  #: large
            return 1024 * torch.randint(33, 64, [self.n], generator=seed)  #: large
        return 1 + torch.randint(max(2, self.top // size), [self.n], generator=seed)

    def reduced(self, part=0):  #: op
        terms = (self.values(r, part) for r in ranks)  #: op
        if self.name in FOLDS:  #: fold
            return functools.reduce(FOLDS[self.name], terms)  #: fold
        if self.name == "PREMUL_SUM":  #: PREMUL_SUM
            return 2 * sum(terms)  #: PREMUL_SUM
        if self.name == "AVG":  #: AVG
            return sum(terms).double() / size if self.eps else sum(terms) // size  #: AVG
        return sum(terms)  #: op
  #: op
    def tensor(self, before=None, after=None):
        """It starts as `before`, and must end as `after`, or else unchanged."""
        after = before if after is None else after
        tensor = (0 * after if before is None else before).to(self.dtype).to(DEVICE, copy=True)
        if self.trait == "strided":  #: strided
            tensor = torch.stack([tensor, tensor], 1)[:, 0]  #: strided
        if self.trait == "transposed":  #: transposed
            swap = (0, 2) if rank % 2 else (1, 2)  #: transposed
            tensor = tensor.view(-1, 2, 2).transpose(*swap).contiguous().transpose(*swap)  #: transposed
        self.checks.append((tensor, after.to(self.dtype)))
        return tensor

    def errors(self):
        is_rounded = self.name == "AVG" and size & (size - 1) or self.name and self.top < 2 * size
        is_rounded = is_rounded or self.trait == "large"  #: large
        wide = torch.complex128 if self.eps else torch.int64
        for tensor, expected in self.checks:
            got = tensor.cpu().flatten()
            if self.dtype == torch.bool:  # A byte of 2 looks like True, and 256 make it False.  #: bool
                got = got.view(torch.uint8)  #: bool
            allowed = size * self.eps * expected.to(wide).abs() if is_rounded else 0
            wrong = (~((got.to(wide) - expected.to(wide)).abs() <= allowed)).nonzero()
            for at in wrong[:1, 0].tolist():
                yield (f"{{len(wrong)}} of {{len(got)}} values are wrong. From element {{at}}:\\n"
                       f"  got      {{got[at:at + 6].tolist()}}\\n"
                       f"  expected {{expected[at:at + 6].tolist()}}")'''

_GATHERED = "torch.cat([c.values(r) for r in ranks])"
_SCATTERED = "torch.cat([c.values(rank, r) for r in ranks])"
_BODIES = {
    "all_reduce": "dist.all_reduce(c.tensor(c.values(rank), c.reduced()), c.op)",
    "all_reduce_coalesced": """
        dist.all_reduce_coalesced([c.tensor(c.values(rank, i), c.reduced(i)) for i in (0, 1)], c.op)
    """,
    "reduce": """
        dist.reduce(c.tensor(c.values(rank), c.reduced()), c.root, c.op)
        if rank != c.root:
            c.checks.clear()
    """,
    "reduce_scatter": """
        parts = [c.tensor(c.values(rank, r)) for r in ranks]
        dist.reduce_scatter(c.tensor(after=c.reduced(rank)), parts, c.op)
    """,
    "reduce_scatter_tensor": f"""
        given = c.tensor({_SCATTERED})
        dist.reduce_scatter_tensor(c.tensor(after=c.reduced(rank)), given, c.op)
    """,
    "reduce_scatter_tensor_coalesced": f"""
        given, options = c.tensor({_SCATTERED}), dist.ReduceScatterOptions()
        options.reduceOp = c.op
        result = c.tensor(after=c.reduced(rank))
        dist.group.WORLD.reduce_scatter_tensor_coalesced([result], [given], options).wait()
    """,
    "broadcast": "dist.broadcast(c.tensor(c.values(rank), c.values(c.root)), c.root)",
    "all_gather": """
        dist.all_gather([c.tensor(after=c.values(r)) for r in ranks], c.tensor(c.values(rank)))
    """,
    "all_gather_into_tensor": f"""
        result = c.tensor(after={_GATHERED})
        dist.all_gather_into_tensor(result, c.tensor(c.values(rank)))
    """,
    "all_gather_into_tensor_coalesced": f"""
        result = c.tensor(after={_GATHERED})
        dist.group.WORLD.allgather_into_tensor_coalesced([result], [c.tensor(c.values(rank))]).wait()
    """,
    "gather": """
        parts = [c.tensor(after=c.values(r)) for r in ranks] if rank == c.root else None
        dist.gather(c.tensor(c.values(rank)), parts, c.root)
    """,
    "scatter": """
        parts = [c.tensor(c.values(rank, r)) for r in ranks] if rank == c.root else None
        dist.scatter(c.tensor(after=c.values(c.root, rank)), parts, c.root)
    """,
    "all_to_all": """
        parts = [c.tensor(after=c.values(r, rank)) for r in ranks]
        dist.all_to_all(parts, [c.tensor(c.values(rank, r)) for r in ranks])
    """,
    "all_to_all_single": f"""
        result = c.tensor(after=torch.cat([c.values(r, rank) for r in ranks]))
        dist.all_to_all_single(result, c.tensor({_SCATTERED}))
    """,
    "send": """
        if rank == 0:
            dist.send(c.tensor(c.values(0)), 1)
        elif rank == 1:
            dist.recv(c.tensor(after=c.values(0)), 0)
    """,
}
CALLS = {
    name: f"def {name}(c):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}"
    for name, body in _BODIES.items()
}
"""By collective."""

END = """\
has_failed = False
for collective, op, dtype, trait, n, repeats in [
CASES
]:
    if collective.__name__.startswith(("reduce_scatter", "all_gather", "all_to_all")) and n > 8:  #: parts
        n = -(-n * REPORTED_RANKS // size) | n % 2  # As large as reported, and odd if that was.  #: parts
    errors = []
    for number in range(repeats):
        collective(call := Call(op, dtype, trait, n, number))
        errors += list(call.errors())[:1]
    name = " ".join(filter(None, [collective.__name__, op, dtype, trait]))
    outcome = f"WRONG in {len(errors)} of {repeats} calls. {errors[0]}" if errors else "right"
    print(f"rank {rank}: {name}, {n} elements a rank: {outcome}\\n", end="", flush=True)
    has_failed |= bool(errors)
dist.barrier()
dist.destroy_process_group()
sys.exit(int(has_failed))"""
