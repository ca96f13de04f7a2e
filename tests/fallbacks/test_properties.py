"""Two properties of every program, on gloo and on the test accelerator.

All members make the same calls on the wire, whatever is private to each. And where stock torch is
right, distcompat changes no result, however the group was made and whoever lacks the import.
"""

import contextlib
import dataclasses
import os
import random
from datetime import timedelta

import on_device
import oracle
import pytest
import torch
import torch.distributed as dist
from odd_groups import by_hand
from oracle import Run
from ranks import init, launchers_store, needs_torch, on_ranks, premul, run
from vendors import VENDORS

import distcompat

pytestmark = pytest.mark.stacks("2.16")


def record_the_wire(calls):
    """At the dispatcher, so that native calls, fallbacks and C++ callers are all seen alike."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            if function.namespace == "c10d":
                tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
                calls.append((function.__name__, {tensor.dtype for tensor in tensors}))
            return function(*args, **kwargs or {})

    return Recorder()


class Private(Run):
    """Some of this rank's tensors require grad, or are views of others."""

    def tensor(self, part):
        tensor = super().tensor(part)
        choice = self.chooser.choice(["plain", "leaf", "view"])
        if choice == "leaf" and tensor.is_floating_point() and "gather" not in self.case.collective:
            return tensor.requires_grad_(self.case.collective in ("all_reduce", "broadcast"))
        return tensor[...] if choice == "view" else tensor


def with_private_facts(rank, vendor, seed):
    chooser, device = random.Random(f"{seed} {rank}"), "sim" if vendor else "cpu"
    os.environ["DISTCOMPAT_FORCE"] = ["", "as_bytes", "via_all_reduce"][rank]
    os.environ["DISTCOMPAT_SKIP"] = ["widen", "", "as_list"][rank]
    if vendor:
        from accelerator import backend

        on_device.start(rank, vendor, device_set=["before init", "after init"][rank % 2])
    else:
        init()
    calls, wrong = [], []
    for case in oracle.random_cases(seed, 60 if vendor == "unlisted" else 150):
        if case.collective == "send":
            continue
        case = dataclasses.replace(case, mode=chooser.choice(oracle.MODES))
        one = Private(case, None, device)
        one.chooser = chooser
        with contextlib.nullcontext() if vendor else record_the_wire(calls):
            one.start()
        with torch.no_grad():
            wrong += [
                case for t, (_, values), _ in one.expected if not one.holds(t.detach(), values)
            ]
    return wrong, [call[:3] for call in backend.calls] if vendor else calls


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "vendor",
    [
        pytest.param("", marks=needs_torch(2, 6)),
        *(pytest.param(name, marks=on_device.simulated) for name in ("xccl 2.10", "unlisted")),
    ],
)
def test_all_members_make_the_same_calls_whatever_is_private_to_each(vendor):
    (wrong, calls), *others = (on_device.run if vendor else run)(with_private_facts, 3, vendor, 21)
    assert not wrong and len(calls) > 100
    assert others == [([], calls)] * 2


def empty_or_not(rank, vendor):
    """A user's bug. The call is made all the same, so the backend can notice it."""
    from accelerator import backend

    on_device.start(rank, vendor)
    counts = []
    for dtype, op in [(torch.float32, dist.ReduceOp.SUM), (torch.int16, dist.ReduceOp.BOR)]:
        tensor = torch.ones(2 * rank, dtype=dtype, device="sim")
        for call in (dist.all_reduce, lambda t, op: dist.reduce(t, 0, op)):
            before = len(backend.calls)
            with contextlib.suppress(RuntimeError):
                call(tensor, op)
            counts.append([one[:3] for one in backend.calls[before:]])
    return counts


@pytest.mark.parametrize("vendor", [pytest.param("xccl 2.10", marks=on_device.simulated)])
def test_a_rank_whose_tensor_is_empty_makes_the_same_calls(vendor):
    empty, full = on_device.run(empty_or_not, 2, vendor)
    assert empty == full and all(empty)


@pytest.mark.parametrize("op", [dist.ReduceOp.MAX, None], ids=["native", "repaired"])
@on_ranks(2)
def test_one_ranks_empty_tensor_stops_the_job_and_gives_no_wrong_loss(rank, op):
    init(timeout=timedelta(seconds=2))
    losses = []
    with contextlib.suppress(RuntimeError):
        for step in range(2):
            dist.all_reduce(torch.ones(0 if (rank, step) == (0, 0) else 2), op or premul(1.0))
            dist.all_reduce(loss := torch.full((2,), 100.0 + step))
            losses.append(loss[0].item())
    assert losses == []


@on_ranks(2)
def test_a_stride_0_tensor_takes_a_result_on_every_rank(rank):
    init()
    scalar, row = torch.tensor([1.0 + rank]), torch.tensor([1, 2], dtype=torch.int16) + rank
    dist.broadcast(scalar.expand(4), 0)
    dist.all_reduce(row.expand(3, 2))
    assert scalar.item() == 1
    assert row.tolist() == [3, 5]


def same_strides(tensor, layout):
    """Dense, and the same on every rank, so stock moves it whole."""
    return tensor.mT.contiguous().mT if layout == "transposed" else tensor


def stock_step(generator, group, device):
    """A call that stock gets right on every stack. Returns what it wrote."""
    rank, size = group.rank(), group.size()
    kind = generator.choice(
        ["all_reduce", "broadcast", "reduce", "all_gather", "all_to_all", "send"]
    )
    dtype = generator.choice([torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8])
    op = getattr(dist.ReduceOp, generator.choice(["SUM", "MAX", "MIN", "PRODUCT"]))
    shape = generator.choice([(size, 1), (size, 3), (2 * size, 2), (size, 0)])
    layout, root = generator.choice(["contiguous", "transposed"]), generator.randrange(size)
    own = torch.Generator().manual_seed(generator.getrandbits(30) + rank)
    tensor = (torch.rand(shape, generator=own) * 5).to(dtype).to(device)
    if kind in ("all_reduce", "broadcast", "reduce") and device == "cpu":
        tensor = same_strides(tensor, layout)
    results, source = [tensor], dist.get_global_rank(group, root)
    if kind == "all_reduce":
        work = dist.all_reduce(tensor, op, group, async_op=True)
    elif kind == "broadcast":
        work = dist.broadcast(tensor, source, group, async_op=True)
    elif kind == "reduce":
        work = dist.reduce(tensor, source, op, group, async_op=True)
        results = results if rank == root else []
    elif kind == "all_gather":
        results = [torch.zeros_like(tensor) for _ in range(size)]
        work = dist.all_gather(results, tensor, group, async_op=True)
    elif kind == "all_to_all":
        results = [torch.zeros_like(tensor)]
        work = dist.all_to_all_single(results[0], tensor, group=group, async_op=True)
    elif size > 1 and rank < 2 and tensor.numel():
        work = (group.recv if rank else group.send)([tensor], 1 - rank, 0)
    else:
        return []
    work.wait()
    return [result.tolist() for result in results]


def stock_program(rank, vendor, mode, seed):
    """Ranks 0 to 2 are one world. Rank 3 has a world of its own, and never has the import."""
    on, backend, device = mode != "off" and rank < 3, "gloo", "cpu"
    if vendor:
        backend, device = VENDORS[vendor].backend, "sim"
        VENDORS[vendor].register_on_the_accelerator()
    store = dist.PrefixStore(f"world {rank // 3}", launchers_store())
    init(backend, on and mode == "first", store=store, rank=rank % 3, world_size=3 - rank // 3 * 2)
    if vendor:
        on_device.set_device(rank)
    groups = {}
    if rank < 3:
        # First, since torch names it by how many groups this rank is in.
        local = dist.new_group([0, 1, 2], use_local_synchronization=True)
        groups = {"world": dist.group.WORLD, "local": local, "pair": dist.new_group([0, 2])}
        groups["alone"] = [dist.new_group([member]) for member in range(3)][rank]
    if rank in (0, 3):
        groups["by hand"] = by_hand(rank // 3, 2, backend)
    if on:
        distcompat.install()
    if rank < 3:
        groups["later"] = dist.new_group([0, 1])
    generator, results = random.Random(seed), []
    for _ in range(150):
        name = generator.choice(["world", "pair", "alone", "local", "later", "by hand", "by hand"])
        step = random.Random(generator.getrandbits(30))
        if isinstance(groups.get(name), dist.ProcessGroup):
            results.append((name, stock_step(step, groups[name], device)))
    return results


@pytest.mark.parametrize(
    "vendor",
    [
        "",
        pytest.param("rccl healthy", marks=on_device.simulated),
        pytest.param("unlisted", marks=[*on_device.simulated, pytest.mark.slow]),
    ],
)
def test_random_programs_give_stocks_results_on_groups_made_in_every_way(vendor):
    off, first, later = (
        (on_device.run if vendor else run)(stock_program, 4, vendor, mode, 5)
        for mode in ("off", "first", "later")
    )
    assert off == first == later
    assert len(off[3]) > 20
