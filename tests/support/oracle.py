"""Collectives through torch's public functions, checked by arithmetic of the tests' own.

Every rank draws every rank's data from the same seed, so each can work out its own right answer.
"""

import math
import operator
import random
import time
import warnings
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import rounding
import torch
import torch.distributed as dist
from ranks import premul


def _present(names):
    return [name for name in names.split() if hasattr(torch, name)]


FLOATS = _present(
    "float32 bfloat16 float16 float64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e5m3fnu float8_e8m0fnu"
)
INTEGERS = _present("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
COMPLEX = ["complex64", "complex128"]
DTYPES = [*FLOATS, *INTEGERS, "bool", *COMPLEX]
MOVABLE = DTYPES + _present("float4_e2m1fn_x2")

REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor"]
MOVEMENTS = [
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "gather",
    "scatter",
    "all_to_all",
    "all_to_all_single",
    "send",
    *["gather_into_tensor"] * hasattr(dist, "gather_single"),
]
COALESCED = [
    "all_reduce_coalesced",
    "reduce_scatter_tensor_coalesced",
    "all_gather_coalesced",
    "all_gather_into_tensor_coalesced",
]
LAYOUTS = ["contiguous", "strided", "transposed", "offset"]
MODES = ["sync", "wait", "poll", "future"]

_FOLDS = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": min,
    "MAX": max,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}


def ops_for(dtype):
    if dtype in COMPLEX:
        return ["SUM", "AVG", "PREMUL_SUM"]
    if dtype in FLOATS:
        return ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"]
    return [*_FOLDS, *["AVG"] * (dtype != "bool")]


def reduces(collective):
    return "reduce" in collective


@dataclass(frozen=True)
class Case:
    collective: str
    op: str | None = None
    dtype: str = "float32"
    shape: tuple = (5,)
    layouts: tuple = ("contiguous",)
    """By rank, repeating."""
    uneven: bool = False
    stacked: bool = False
    mode: str = "sync"
    seed: int = 0


def failures(cases, group=None, device="cpu"):
    """``{case: what went wrong}`` on this rank."""
    warnings.simplefilter("ignore")
    found = {}
    for case in cases:
        try:
            problem = Run(case, group, device).check()
        except Exception as error:
            problem = f"refused: {type(error).__name__}: {error}"
        if problem:
            found[case] = problem
    return found


def listing(per_rank):
    """Each rank's `failures` as text, empty if there are none."""
    return "\n".join(f"{case}: {what}" for found in per_rank for case, what in found.items())[:4000]


def raw_bytes(tensor):
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return dense.view(-1).view(torch.uint8).tolist() if dense.numel() else []


class Reduced(list):
    """A reduction's exact values. ``columns`` has what the ranks held for each."""

    columns = ()


class Run:
    """A part is ``(shape, values)``: numbers for a reduction, each element's bytes otherwise."""

    def __init__(self, case, group, device):
        self.case, self.group, self.device = case, group, device
        self.me, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.dtype = getattr(torch, case.dtype)
        self.root = case.seed % self.size
        self.expected, self.guards, self.outputs = [], [], []

    def check(self):
        self.start()
        for tensor, (_, values), what in self.expected:
            if not self.holds(tensor, values):
                return f"wrong: {what} is {raw_bytes(tensor)[:16]} as bytes, expected {values[:6]}"
        if any(set(raw_bytes(guard)) - {1} for guard in self.guards):
            return "wrong: memory outside a view was written"
        return None

    def start(self):
        keywords = {"group": self.group, "async_op": self.case.mode != "sync"}
        if self.case.op == "PREMUL_SUM":
            keywords["op"] = premul(self.factor(self.me))
        elif self.case.op:
            keywords["op"] = getattr(dist.ReduceOp, self.case.op)
        work = getattr(self, self.case.collective)(**keywords)
        if work is None:
            return
        # Stock works need not have a future, nor ever say that they are complete.
        is_ours = type(work).__module__.startswith("distcompat")
        if is_ours and self.case.mode == "poll":
            while not work.is_completed():
                time.sleep(0.0005)
        elif is_ours and self.case.mode == "future":
            work.get_future().wait()
        else:
            work.wait()

    # The collectives.

    def all_reduce(self, **keywords):
        return dist.all_reduce(self.in_place(0), **keywords)

    def reduce(self, **keywords):
        tensor = self.in_place(0, is_checked=self.me == self.root)
        return dist.reduce(tensor, self.global_rank(self.root), **keywords)

    def reduce_scatter(self, **keywords):
        inputs = [self.input(self.part(self.me, rank, rank)) for rank in self.ranks]
        return dist.reduce_scatter(self.output(self.reduced(self.me, self.me)), inputs, **keywords)

    def reduce_scatter_tensor(self, **keywords):
        return dist.reduce_scatter_tensor(*self.scattered(0), **keywords)

    def broadcast(self, **keywords):
        part = self.part(self.root, 0)
        tensor = self.input(part) if self.me == self.root else self.output(part)
        return dist.broadcast(tensor, self.global_rank(self.root), **keywords)

    def all_gather(self, **keywords):
        parts = [self.part(rank, 0, rank) for rank in self.ranks]
        return dist.all_gather([*map(self.output, parts)], self.input(parts[self.me]), **keywords)

    def all_gather_into_tensor(self, **keywords):
        return dist.all_gather_into_tensor(*self.gathered(0), **keywords)

    def gather(self, **keywords):
        parts = [self.part(rank, 0) for rank in self.ranks]
        outputs = [*map(self.output, parts)] if self.me == self.root else None
        tensor = self.input(parts[self.me])
        return dist.gather(tensor, outputs, self.global_rank(self.root), **keywords)

    def gather_into_tensor(self, **keywords):
        parts = [self.part(rank, 0) for rank in self.ranks]
        output = self.output(self.joined(parts)) if self.me == self.root else None
        tensor = self.input(parts[self.me])
        return dist.gather_single(tensor, output, self.global_rank(self.root), **keywords)

    def scatter(self, **keywords):
        parts = [self.part(self.root, rank) for rank in self.ranks]
        inputs = [*map(self.input, parts)] if self.me == self.root else None
        tensor = self.output(parts[self.me])
        return dist.scatter(tensor, inputs, self.global_rank(self.root), **keywords)

    def all_to_all(self, **keywords):
        sent, received = self.exchanged()
        return dist.all_to_all([*map(self.output, received)], [*map(self.input, sent)], **keywords)

    def all_to_all_single(self, **keywords):
        sent, received = self.exchanged()
        splits = [[shape[0] for shape, _ in side] for side in (received, sent) if self.case.uneven]
        output, tensor = self.output(self.joined(received)), self.input(self.joined(sent))
        return dist.all_to_all_single(output, tensor, *splits, **keywords)

    def send(self, group, async_op):
        """Round a ring: as a batch, or one at a time from the root."""
        if self.size == 1:
            return
        before, after = (self.me - 1) % self.size, (self.me + 1) % self.size
        mine, theirs = self.input(self.part(self.me, 0)), self.output(self.part(before, 0))
        sides = [(mine, self.global_rank(after)), (theirs, self.global_rank(before))]
        if async_op:
            pairs = zip((dist.isend, dist.irecv), sides, strict=True)
            for work in dist.batch_isend_irecv([dist.P2POp(f, *side, group) for f, side in pairs]):
                work.wait()
        else:
            steps = list(zip((dist.send, dist.recv), sides, strict=True))
            for function, side in steps if self.me == self.root else reversed(steps):
                function(*side, group)
        return

    def all_reduce_coalesced(self, group, async_op, op):
        with dist._coalescing_manager(group, async_ops=async_op) as manager:
            for index in range(2):
                dist.all_reduce(self.in_place(index), op, group)
        manager.wait()

    def reduce_scatter_tensor_coalesced(self, group, async_op, op):
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        outputs, inputs = zip(*map(self.scattered, (0, 10)), strict=True)
        return (group or dist.group.WORLD).reduce_scatter_tensor_coalesced(outputs, inputs, options)

    def all_gather_coalesced(self, group, async_op):
        parts = [[self.part(rank, index) for index in range(2)] for rank in self.ranks]
        outputs = [[*map(self.output, row)] for row in parts]
        inputs = [*map(self.input, parts[self.me])]
        return (group or dist.group.WORLD).allgather_coalesced(outputs, inputs)

    def all_gather_into_tensor_coalesced(self, group, async_op):
        outputs, inputs = zip(*map(self.gathered, range(2)), strict=True)
        return (group or dist.group.WORLD).allgather_into_tensor_coalesced(outputs, inputs)

    # Their data.

    def global_rank(self, rank):
        return rank if self.group is None else dist.get_global_rank(self.group, rank)

    def factor(self, rank):
        return (0.5, 2.0, 1.0, 0.25)[(rank + self.case.seed) % 4]

    def part(self, source, index, length_key=None):
        shape = self.case.shape
        if self.case.uneven and length_key is not None:
            shape = ((length_key + self.case.seed) % 3 * shape[0], *shape[1:])
        generator = random.Random(f"{self.case.seed} {source} {index}")
        return shape, [self.draw(generator) for _ in range(math.prod(shape))]

    def draw(self, generator):
        name, width = self.case.dtype, self.dtype.itemsize
        if name == "bool":
            return generator.choice((0, 1, 1))
        if self.case.op is None:
            return generator.randbytes(width)
        if name in COMPLEX:
            return complex(generator.randint(-9, 9), generator.randint(-9, 9))
        if (name, self.case.op) == ("float16", "AVG") and self.case.seed % 2 == 0:
            return generator.choice((24576, 32768, 49152))  # The mean fits, and the sum may not.
        if name in FLOATS:
            sign = 1 if name.endswith("fnu") else generator.choice((1, -1))
            return sign * generator.choice((0.5, 1, 2) if "e8m0" in name else (0.5, 1, 1.5, 3))
        bits = 8 * width
        return generator.getrandbits(bits) - (0 if name[0] == "u" else 1 << bits - 1)

    def reduced(self, index, length_key=None):
        parts = [self.part(rank, index, length_key) for rank in self.ranks]
        columns = list(zip(*(values for _, values in parts), strict=True))
        values = Reduced(map(self.combine, columns))
        values.columns = columns
        return parts[0][0], values

    def combine(self, column):
        op, name = self.case.op, self.case.dtype
        if op == "PREMUL_SUM":
            return sum(value * self.factor(rank) for rank, value in enumerate(column))
        if op == "AVG":
            total = sum(column)
            return int(Fraction(total, self.size)) if name in INTEGERS else total / self.size
        result = reduce(_FOLDS[op], column)
        return min(result, 1) if name == "bool" else result

    def joined(self, parts):
        shape = parts[0][0]
        if self.case.stacked or not shape:
            shape = (len(parts), *shape)
        else:
            shape = (sum(part[0][0] for part in parts), *shape[1:])
        return shape, [value for _, values in parts for value in values]

    def in_place(self, index, is_checked=True):
        tensor = self.tensor(self.part(self.me, index))
        if is_checked:
            self.expected.append((tensor, self.reduced(index), "the result"))
        return tensor

    def scattered(self, first):
        whole = self.joined([self.part(self.me, first + rank) for rank in self.ranks])
        return self.output(self.reduced(first + self.me)), self.input(whole)

    def gathered(self, index):
        parts = [self.part(rank, index) for rank in self.ranks]
        return self.output(self.joined(parts)), self.input(parts[self.me])

    def exchanged(self):
        # With rank 0 the key is constant, so it sees equal parts while the others do not.
        sent = [self.part(self.me, rank, self.me * rank) for rank in self.ranks]
        return sent, [self.part(rank, self.me, self.me * rank) for rank in self.ranks]

    def input(self, part):
        tensor = self.tensor(part)
        self.expected.append((tensor, part, "an input"))
        return tensor

    def output(self, part):
        filler = bytes([0 if self.case.dtype == "bool" else 85]) * self.dtype.itemsize
        tensor = self.tensor((part[0], [filler] * len(part[1])))
        self.expected.append((tensor, part, "the result"))
        self.outputs.append(tensor)
        return tensor

    def encoded(self, values):
        width = self.dtype.itemsize
        if not values or isinstance(values[0], bytes):
            return list(b"".join(values))
        if self.case.dtype in (*INTEGERS, "bool"):
            return list(b"".join((v % (1 << 8 * width)).to_bytes(width, "little") for v in values))
        exact = torch.complex128 if self.case.dtype in COMPLEX else torch.float64
        return raw_bytes(torch.tensor(values, dtype=exact).to(self.dtype))

    def tensor(self, part):
        shape, values = part
        if not values:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        raw = torch.tensor(self.encoded(values), dtype=torch.uint8, device=self.device)
        # Layouts are made on integers of the same size, which every release can copy.
        carriers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        dense = raw.view(carriers.get(self.dtype.itemsize, self.dtype)).view(shape)
        layout = self.case.layouts[self.me % len(self.case.layouts)]
        if layout == "transposed" and len(shape) > 1:
            other = 1 + self.me % (len(shape) - 1)
            dense = dense.transpose(0, other).contiguous().transpose(0, other)
        elif layout in ("strided", "offset"):
            parent = raw.new_ones(2 * len(raw)).view(dense.dtype)
            halves = parent.view(*shape, 2).unbind(-1) if layout == "strided" else None
            view, guard = halves or reversed(parent.view(2, *shape).unbind(0))
            dense = view.copy_(dense)
            self.guards.append(guard)
        return dense.view(self.dtype)

    def holds(self, tensor, values):
        got, wanted = raw_bytes(tensor), self.encoded(values)
        is_rounded = isinstance(values, Reduced) and self.case.dtype in (*FLOATS, *COMPLEX)
        if got == wanted or not is_rounded:
            return got == wanted
        exact = torch.complex128 if self.case.dtype in COMPLEX else torch.float64
        got, wanted = (
            torch.tensor(side, dtype=torch.uint8).view(self.dtype).to(exact).tolist()
            for side in (got, wanted)
        )
        elements = zip(got, wanted, values, values.columns, strict=True)
        return all(self.is_close(*element) for element in elements)

    def is_close(self, got, wanted, exact, column):
        """``wanted`` is the ``exact`` value, rounded once."""
        op, terms = self.case.op, column
        if op == "AVG":
            terms = [value / self.size for value in column]
        elif op == "PREMUL_SUM":
            terms = [value * self.factor(rank) for rank, value in enumerate(column)]
        if rounding.is_exact(op, terms, self.dtype):
            return got == wanted
        # One byte leaves no room: a fallback rounds those once. The rest may round at each step.
        slack = 0 if self.dtype.itemsize == 1 else 2 * torch.finfo(self.dtype).eps
        if abs(got - wanted) <= slack * abs(wanted):
            return True
        backend = dist.get_backend(self.group)
        is_nccl = "nccl" in backend and str(self.device).startswith("cuda")
        # Where a step after would cost the overlap, the fallback for AVG divides first too.
        divides_first = op == "AVG" and "all_reduce" in self.case.collective and backend != "gloo"
        return (is_nccl or (divides_first and self.dtype.itemsize > 1)) and abs(
            got - exact
        ) <= rounding.nccls_error(op, terms, self.dtype)


def random_cases(seed, count):
    generator = random.Random(seed)
    for index in range(count):
        collective = generator.choice(REDUCTIONS + MOVEMENTS + COALESCED)
        dtype = generator.choice(DTYPES if reduces(collective) else MOVABLE)
        shapes = [(1,), (5,), (0,), (3, 2), (2, 0), (2, 3, 2), (1, 1), (4, 1), (33,)]
        uneven = collective in ("all_gather", "reduce_scatter", "all_to_all", "all_to_all_single")
        uneven = uneven and generator.random() < 0.5
        has_rows = uneven or collective == "all_to_all_single"
        yield Case(
            collective,
            generator.choice(ops_for(dtype)) if reduces(collective) else None,
            dtype,
            generator.choice(shapes + [()] * (not has_rows)),
            layouts=tuple(generator.choice(LAYOUTS) for _ in range(generator.randint(1, 3))),
            uneven=uneven,
            stacked="_tensor" in collective and generator.random() < 0.4,
            mode=generator.choice(MODES),
            seed=seed * count + index,
        )
