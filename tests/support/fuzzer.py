"""Random programs of calls with few waits between, to compare stock torch with distcompat.

Each program runs on stock torch with a healthy backend, and with distcompat on a faulty one. All
that it reads must be equal. Where a race checker finds that it races on stock, it is discarded.
A backend with no checker gets only programs that keep to the order which it promises.

    mpiexec -n 2 python tests/support/fuzzer.py [COUNT]     compares them on MPI
"""

import contextlib
import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

import distcompat

LENGTH, VIEW = 48, 16
MOST_CALLS = 8
"""On two ranks, each adds at most one bit to a value, so that float16 stays exact."""


class Dialect(NamedTuple):
    """What stock torch gets right on a backend, and what that backend promises."""

    device: str
    dtypes: tuple
    ops: tuple
    calls: tuple
    orders_calls: bool = True
    has_checker: bool = True
    takes_channels_last: bool = True
    has_futures: bool = True
    """DDP needs them."""
    sends_alone: bool = False
    """On stock MPI, a send beside an async collective hangs."""
    threads_follow_functional: bool = True
    """Before torch 2.13, a CPU's fallback cannot wait for another thread's functional call."""


COLLECTIVES = ("all_reduce", "all_reduce", "broadcast", "all_gather", "gather", "scatter")
HAS_FUNCTIONAL = hasattr(torch.ops._c10d_functional, "all_reduce_")
FUNCTIONAL = ("functional_in_place", "functional", "functional_gather") * HAS_FUNCTIONAL
EVERY_CALL = (*COLLECTIVES, *FUNCTIONAL, "reduce_scatter", "send", "batch", "coalesced")
FLOATS, SCALING = ("float32", "float16"), ("SUM", "MAX", "AVG", "PREMUL_SUM")

NCCL = Dialect("cuda", FLOATS, SCALING, EVERY_CALL)
SIM = Dialect("sim", FLOATS, SCALING, EVERY_CALL)
# Its collectives move their data only in a wait, and its sends at once.
BLOCKING_SIM = SIM._replace(
    calls=tuple(call for call in EVERY_CALL if call != "batch"), has_futures=False, sends_alone=True
)
GLOO = Dialect("cpu", FLOATS, SCALING[:3], EVERY_CALL[:-1], orders_calls=False, has_checker=False)
ONE_WORKER = Dialect("cpu", FLOATS, SCALING, (*COLLECTIVES, "reduce_scatter"), has_checker=False)
MPI = Dialect(
    "cpu",
    ("float32", "int16"),
    SCALING[:2],
    (*COLLECTIVES, *FUNCTIONAL[:2], "send"),
    has_checker=False,
    takes_channels_last=False,
    sends_alone=True,
    threads_follow_functional=False,
)


class Step(NamedTuple):
    what: str
    dtype: str = ""
    written: int = 0
    read: int = 0
    """Where the views begin, in that dtype's buffer. They are the same for a call in place."""
    op: str = "SUM"
    is_async: bool = False
    is_channels_last: bool = False
    in_a_thread: bool = False
    number: int = 0
    """The step to wait for, the stream to change to, or the rank that is late."""

    def conflicts_with(self, other):
        pairs = (
            (self.written, other.written),
            (self.written, other.read),
            (self.read, other.written),
        )
        return self.dtype == other.dtype and any(abs(a - b) < VIEW for a, b in pairs)


def program(seed, dialect):
    generator, steps, in_flight = random.Random(seed), [], []

    def is_ordered(step):
        """Whether the backend itself puts this step after its earlier calls, and before later."""
        is_call = step.what not in ("read", "write", "send", "functional")
        return dialect.orders_calls and is_call

    def wait_before(step):
        for earlier in [number for number in in_flight if steps[number].conflicts_with(step)]:
            is_reckless = dialect.has_checker and generator.random() < 0.1
            if earlier not in in_flight or is_reckless:
                continue
            if not is_ordered(steps[earlier]):
                steps.append(Step("wait", number=earlier))
                in_flight.remove(earlier)
            elif not is_ordered(step):  # A later call of any kind stands for it.
                ordered = [number for number in in_flight if is_ordered(steps[number])]
                way = generator.choice(["wait", "wait", "future", "ddp", "barrier"])
                if way == "future" and steps[ordered[-1]].what in ("batch", "coalesced"):
                    way = "wait"  # Stock torch 2.1 segfaults when asked for a batch's future.
                steps.append(Step(way, number=ordered[-1]))
                in_flight[:] = [number for number in in_flight if number not in ordered]

    def views():
        dtype, (written, read) = generator.choice(dialect.dtypes), generator.sample([0, 16, 32], 2)
        return dtype, written, read

    for _ in range(generator.randint(2, MOST_CALLS)):
        what, (dtype, written, read) = generator.choice(dialect.calls), views()
        if what in ("all_reduce", "broadcast", "functional_in_place", "functional"):
            written = read = generator.choice([0, 8, 16, 32])
        call = Step(what, dtype, written, read, generator.choice(dialect.ops))._replace(
            is_async=generator.random() < 0.75 or "functional" in what,
            is_channels_last=dialect.takes_channels_last and generator.random() < 0.3,
            # Before torch 2.13, wait_tensor finds only the calls of its own thread.
            in_a_thread=generator.random() < 0.15 and "functional" not in what,
        )
        if not dialect.threads_follow_functional and any("functional" in s.what for s in steps):
            call = call._replace(in_a_thread=False)
        if what == "send" and dialect.sends_alone:
            steps += [Step("wait", number=number) for number in in_flight]
            in_flight[:], call = [], call._replace(is_async=False)
        wait_before(call)
        if generator.random() < 0.2:
            steps.append(Step("late", number=generator.randrange(2)))
        in_flight += [len(steps)] * call.is_async
        steps.append(call)
        if dialect.device != "cpu" and generator.random() < 0.2:
            joins = generator.random() < 0.5
            steps.append(Step("stream", is_async=not joins, number=generator.randrange(3)))
        if generator.random() < 0.4:
            dtype, written, _ = views()
            local = Step(generator.choice(["read", "write"]), dtype, written, written)
            if not races_with_another_stream(local, steps):
                wait_before(local)
                steps.append(local)
    return steps


def races_with_another_stream(local, steps):
    """The checker may miss that, since a backend's query of an event looks like a wait."""
    changes = [n for n, step in enumerate(steps) if step.what == "stream" and step.is_async]
    before = steps[: max(changes, default=0)]
    return any(step.what in ("read", "write") and step.conflicts_with(local) for step in before)


class Interpreter:
    """Runs programs on this rank, one after another."""

    def __init__(self, dialect):
        self.dialect, self.rank = dialect, dist.get_rank()
        self.module = None if dialect.device == "cpu" else getattr(torch, dialect.device)
        self.streams = [None]
        if self.module:
            self.streams = [
                self.module.current_stream(),
                self.module.Stream(),
                self.module.Stream(),
            ]
        self.helper = ThreadPoolExecutor(1)
        layer = torch.nn.Linear(2, 2).to(dialect.device)
        self.model = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(3):  # DDP rebuilds its buckets in the second.
            self.ddp(None)

    def run(self, steps):
        """Return all that the program has read, and its buffers at the end."""
        values = (torch.arange(LENGTH) * (3 + 2 * self.rank) + self.rank) % 7
        self.buffers = {
            name: values.to(getattr(torch, name)).to(self.dialect.device)
            for name in self.dialect.dtypes
        }
        self.stream, self.works, self.seen = self.streams[0], {}, []
        self.settle()
        for number, step in enumerate(steps):
            if step.in_a_thread:
                self.works[number] = self.helper.submit(self.take, step).result()
            else:
                self.works[number] = self.take(step)
        for number in self.works:
            self.wait(Step("wait", number=number))
        self.settle()
        return [tensor.tolist() for tensor in (*self.seen, *self.buffers.values())]

    def settle(self):
        if self.module:
            self.module.synchronize()

    def take(self, step):
        with contextlib.ExitStack() as contexts:
            if self.module:
                self.module.set_device(self.rank)
                contexts.enter_context(self.module.stream(self.stream))
            return getattr(self, "change_stream" if step.what == "stream" else step.what)(step)

    def view(self, step, start, length=VIEW):
        return self.buffers[step.dtype][start : start + length]

    def in_place(self, step):
        flat = self.view(step, step.written)
        return flat.view(2, 2, 2, 2).permute(0, 3, 1, 2) if step.is_channels_last else flat

    def op(self, step):
        if step.op == "PREMUL_SUM":
            return torch._C._distributed_c10d._make_nccl_premul_sum(1.0 - 2 * self.rank)
        return getattr(dist.ReduceOp, step.op)

    # The steps. Each returns the Works that it has started, if any.

    def read(self, step):
        self.seen.append(self.view(step, step.read).clone())

    def write(self, step):
        self.view(step, step.written).neg_()

    def late(self, step):
        time.sleep(0.003 * (self.rank == step.number))

    def change_stream(self, step):
        earlier, self.stream = self.stream, self.streams[step.number]
        if not step.is_async:
            self.stream.wait_stream(earlier)

    def wait(self, step):
        works, self.works[step.number] = self.works[step.number], None
        for work in filter(None, works or ()):
            work.wait()

    def future(self, step):
        last = (self.works[step.number] or [None])[-1]
        if isinstance(last, torch._C._distributed_c10d.Work) and self.dialect.device != "sim":
            with contextlib.suppress(RuntimeError):  # Not every Work has one.
                return last.get_future().wait() and None
        return self.wait(step)

    def ddp(self, step):
        is_at_home = not self.module or self.module.current_stream() == self.streams[0]
        if is_at_home and self.dialect.has_futures:
            self.model(torch.ones(1, 2, device=self.dialect.device)).sum().backward()

    def barrier(self, step):
        dist.barrier()

    def all_reduce(self, step):
        return [dist.all_reduce(self.in_place(step), self.op(step), async_op=step.is_async)]

    def broadcast(self, step):
        return [dist.broadcast(self.in_place(step), 1, async_op=step.is_async)]

    def all_gather(self, step):
        parts, own = self.view(step, step.written).chunk(2), self.view(step, step.read, VIEW // 2)
        if self.dialect.device == "cpu":
            return [dist.all_gather(list(parts), own, async_op=step.is_async)]
        whole = self.view(step, step.written)
        return [dist.all_gather_into_tensor(whole, own, async_op=step.is_async)]

    def gather(self, step):
        parts = list(self.view(step, step.written).chunk(2)) if self.rank == 0 else None
        return [dist.gather(self.view(step, step.read, VIEW // 2), parts, async_op=step.is_async)]

    def scatter(self, step):
        parts = list(self.view(step, step.read).chunk(2)) if self.rank == 0 else None
        own = self.view(step, step.written, VIEW // 2)
        return [dist.scatter(own, parts, async_op=step.is_async)]

    def reduce_scatter(self, step):
        part, whole = self.view(step, step.written, VIEW // 2), self.view(step, step.read)
        return [dist.reduce_scatter_tensor(part, whole, self.op(step), async_op=step.is_async)]

    def send(self, step):
        if self.rank == 0:
            work = dist.isend(self.view(step, step.read), 1)
        else:
            work = dist.irecv(self.view(step, step.written), 0)
        return [work] if step.is_async else work.wait() and None

    def batch(self, step):
        sides = (
            (dist.isend, self.view(step, step.read)),
            (dist.irecv, self.view(step, step.written)),
        )
        works = dist.batch_isend_irecv([dist.P2POp(*side, 1 - self.rank) for side in sides])
        return works if step.is_async else [work.wait() for work in works] and None

    def coalesced(self, step):
        tensors = self.view(step, step.written).chunk(2)
        with dist._coalescing_manager(device=tensors[0].device, async_ops=step.is_async) as batch:
            for tensor in tensors:
                dist.all_reduce(tensor, self.op(step))
        return [batch]

    def functional_in_place(self, step):
        return self.functionally("all_reduce_", self.view(step, step.written), step)

    def functional(self, step):
        return self.functionally("all_reduce", self.view(step, step.read), step)

    def functional_gather(self, step):
        return self.functionally("all_gather_into_tensor", self.view(step, step.read), step)

    def functionally(self, name, tensor, step):
        ops = torch.ops._c10d_functional
        argument = 2 if "gather" in name else step.op.lower().removeprefix("premul_")
        result = getattr(ops, name)(tensor, argument, dist.group.WORLD.group_name)
        self.seen += [result] * (not name.endswith("_"))
        return [_WaitTensor(result)]


class _WaitTensor(NamedTuple):
    result: torch.Tensor

    def wait(self):
        torch.ops._c10d_functional.wait_tensor(self.result)


def run_all(dialect, seeds, problems=list):
    """Return, by seed, what this rank has read and the races that ``problems`` has reported."""
    warnings.simplefilter("ignore")
    interpreter, found = Interpreter(dialect), {}
    for seed in seeds:
        problems()
        found[seed] = interpreter.run(program(seed, dialect)), problems()
    return found


def differences(dialect, stock, ours):
    """Say, by seed, what differs between two runs. Each holds `run_all`'s results, by rank."""
    return {
        seed: f"seed {seed}, rank {rank}: {races or 'other values'} in {program(seed, dialect)}"
        for rank, (theirs, mine) in enumerate(zip(stock, ours, strict=True))
        for seed, (values, races) in mine.items()
        if races or values != theirs[seed][0]
    }


def main(count):
    dist.init_process_group("mpi")
    stock = run_all(MPI, range(count))
    distcompat.install()
    wrong = list(differences(MPI, [stock], [run_all(MPI, range(count))]).values())
    repairs = distcompat.report().fallback_counts
    print(f"{len(wrong)} of {count} programs differ. Repairs: {repairs}", *wrong[:3], sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 500))
