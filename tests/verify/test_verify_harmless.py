"""Verifying raises no false alarm, and changes nothing in the job."""

import gc
import random
import sys
import threading

import on_device
import one_worker
import oracle
import pytest
import ranks
import standins
import torch
import torch.distributed as dist
from injected import judged, recorded
from ranks import holdings, init, needs_torch, on_ranks, premul, run
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import distcompat
from distcompat.plan.cells import Collective
from distcompat.verify.digests import digests

EVERY = {"DISTCOMPAT_VERIFY": "1"}


def all_were_right():
    distcompat.check()
    report = distcompat.report()
    assert not report.warnings
    assert report.verified["calls"] == report.verified["right"] > 0, report.verified
    return report.verified["right"]


def random_collectives(rank, vendor, keywords):
    cases = list(oracle.random_cases(15, 150))
    if vendor:
        on_device.start(rank, vendor, **keywords)
        cases = [
            c for c in cases[:70] if c.collective != "all_gather_coalesced" and c.mode != "poll"
        ]
    else:
        init()
    assert not oracle.failures(cases, device=on_device.DEVICE if vendor else "cpu")
    return all_were_right()


def test_every_collective_op_dtype_and_layout_on_gloo():
    assert min(run(random_collectives, 3, None, {}, env=EVERY)) > 100


@on_device.simulated[0]
@on_device.simulated[1]
@pytest.mark.parametrize(
    ("vendor", "keywords"), [("rccl healthy", {}), ("unlisted", {"wait_blocks_host": True})]
)
def test_and_on_the_accelerator_with_no_race(vendor, keywords):
    assert min(on_device.run(random_collectives, 2, vendor, keywords, env=EVERY)) > 40


def awkward(kind, dtype, length, rank, seed):
    own, shared = (torch.Generator().manual_seed(seed * 100 + n) for n in (rank + 1, 0))
    noise, common = (torch.randn(length, generator=g, dtype=torch.float64) for g in (own, shared))
    if not dtype.is_floating_point:
        return torch.randint(-(2**62), 2**62, (length,), generator=own).to(dtype)
    limits = torch.finfo(dtype)
    special = torch.tensor([0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1, limits.max])
    return {
        "cancellation": common * 1000 * (1 if rank % 2 else -1) + noise * 1e-3,
        "heavy tails": noise * (6 * common * noise).exp(),
        "subnormals": noise * limits.tiny / 16,
        "overflow": noise.sign() * limits.max * (0.2 + common.abs() / 4),
        "special": special.double()[torch.randint(7, (length,), generator=own)],
    }[kind].to(dtype)


KINDS = ("cancellation", "heavy tails", "subnormals", "overflow", "special")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64)


@on_ranks(3, env=EVERY)
def test_awkward_numbers_raise_nothing(rank):
    init()
    generator = random.Random(15)
    for seed in range(240):
        dtype, length = generator.choice(DTYPES), generator.choice((1, 7, 300, 5000))
        op = getattr(dist.ReduceOp, generator.choice(("SUM", "AVG", "PRODUCT", "MIN", "MAX")))
        if dtype.is_floating_point and seed % 5 == 0:
            op = premul(generator.choice((1e-7, 0.3, -3.0, 1e5)) * (rank + 1))
        whole = awkward(KINDS[seed % 7 % 5], dtype, 3 * length, rank, seed)
        dist.reduce_scatter_tensor(whole[:length].clone(), whole, op)
        dist.all_to_all_single(torch.empty_like(whole), whole)
        dist.all_reduce(whole, op)
    assert all_were_right() == 720


@pytest.mark.stack_independent
def test_with_hundreds_of_simulated_ranks_a_far_result_inside_the_bound_is_a_warning():
    inputs = torch.randn(256, 500, generator=torch.Generator().manual_seed(0)).bfloat16()
    total = sum(inputs)
    assert judged(Collective.ALL_REDUCE, 256, inputs, [total] * 256) is None
    outcome = judged(Collective.ALL_REDUCE, 256, inputs, [total / 2] * 256)
    assert not outcome.is_wrong and "off by" in outcome.text


@pytest.mark.stack_independent
def test_in_a_group_too_large_for_a_digest_a_peer_a_move_is_still_checked():
    inputs = torch.randn(700, 700, generator=torch.Generator().manual_seed(0))
    outputs = inputs.t().contiguous()
    assert judged(Collective.ALL_TO_ALL_SINGLE, 700, inputs, outputs) is None
    outputs[699, 698] += 1
    assert judged(Collective.ALL_TO_ALL_SINGLE, 700, inputs, outputs).is_wrong


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_a_digest_sees_every_bit_and_order_but_no_layout_nor_a_zeros_sign(dtype):
    generator = random.Random(1)
    tensor = (torch.arange(1100 * 501) % 251 + 1).to(dtype).view(1100, 501)
    tensor[0, 0] = 0
    digest, alike = digests(tensor), tensor.t().contiguous().t()
    alike[0, 0] = -0.0
    assert digests(alike) == digest
    assert digests(tensor, 2).tolist() == [int(digests(half)) for half in tensor.chunk(2)]
    for _ in range(20):
        changed = tensor.clone().view(-1)
        at, other = generator.sample(range(1, len(changed)), 2)
        changed[at : at + 1].view(torch.uint8)[generator.randrange(dtype.itemsize)] ^= 128
        assert digests(changed) != digest
        changed = tensor.clone().view(-1)
        changed[[at, other]] = changed[[other, at]]
        assert (digests(changed) == digest) == (changed[at] == changed[other])


def trained(rank, every):
    distcompat.install(verify=every)
    init()
    torch.manual_seed(rank)
    models = [DistributedDataParallel(nn.Sequential(nn.Linear(9, 33), nn.Linear(33, 9)).bfloat16())]
    if ranks.TORCH >= (2, 8):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy, mesh = MixedPrecisionPolicy(torch.bfloat16), init_device_mesh("cpu", (3,))
        models.append(fully_shard(nn.Linear(9, 9), mesh=mesh, mp_policy=policy))
    losses = []
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(200):
            batch = torch.randn(4, 9).bfloat16()
            loss = (model(batch) - batch).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, torch.rand(1).item(), every and all_were_right()


@pytest.mark.slow
def test_200_steps_in_bfloat16_are_the_same_bit_for_bit_with_the_same_random_numbers():
    for checked, plain in zip(run(trained, 3, 1), run(trained, 3, 0), strict=True):
        assert checked[:2] == plain[:2] and checked[2] > 200


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs or {})


class Seen(TorchDispatchMode):
    names = ()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += (function.namespace,)
        return function(*args, **kwargs or {})


@on_ranks(2, env=EVERY)
def test_async_calls_stay_async_and_a_ranks_private_facts_do_not_matter(rank):
    init()
    store, tensors = dist.distributed_c10d._get_default_store(), torch.ones(30, 2).unbind()
    if rank == 1:
        store.wait(["started"])
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    store.set("started", "")
    for work in works:
        work.wait()
    if rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.broadcast(tensors[0], 5)  # Refused here alone, so it must not be counted.
    for _ in range(80):
        dist.all_reduce(tensors[0].as_subclass(Opaque) if rank else tensors[0], dist.ReduceOp.MAX)
    with Seen() as seen, torch.device("meta"):
        dist.all_reduce(tensors[1])
    with torch.inference_mode():
        dist.all_reduce(torch.ones(2), async_op=True).wait()
        distcompat.check()
    verified = distcompat.report().verified
    assert seen.names == ("c10d",)
    assert verified["right"] == 32
    assert verified["skipped"] == 80


@on_device.simulated[0]
@on_device.simulated[1]
@on_device.on_ranks(2, env=EVERY)
def test_nothing_is_added_to_a_graph_that_is_being_captured(rank):
    from accelerator import backend

    on_device.start(rank, "rccl healthy")
    tensor = torch.ones(4, device="sim")
    for _ in range(32):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    torch.sim.is_current_stream_capturing, before = lambda: True, len(backend.calls)
    with Seen() as seen:
        for _ in range(70):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
    torch.sim.is_current_stream_capturing = lambda: False
    assert len(backend.calls) - before == 70
    assert set(seen.names) == {"c10d"}
    assert all_were_right() == 32


def long_run(rank):
    init()
    held = []
    for _ in range(3):
        for _ in range(320):
            dist.all_reduce(torch.ones(3), async_op=True).wait()
        held.append(holdings()[1:])
    return held


@needs_torch(2, 6)
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.stack_independent
def test_what_it_holds_stays_flat():
    for held in run(long_run, 1, env=EVERY):
        assert held[1] == held[2]


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("length", [1 << 12, 1 << 20, 1021 * 4])
def test_a_digest_sees_the_same_change_to_every_element(dtype, length):
    tensor = torch.full((length,), 2).to(dtype)
    changed = [tensor, -tensor, tensor // 2, tensor * 0]
    assert len({int(digests(one)) for one in changed}) == 4


def unusual_ddp(rank, every):
    distcompat.install(verify=every)
    init()
    torch.manual_seed(rank)
    found = []
    for way in ("compiled", "built-in hook", "float16", "reducer alone"):
        plain = (
            nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
            if way == "compiled"
            else nn.Linear(3, 3)
        )
        inputs = torch.randn(4, 3)
        if way == "float16":
            if ranks.TORCH < (2, 2):
                continue
            plain, inputs = plain.half(), inputs.half()
        model = DistributedDataParallel(plain)
        if way == "built-in hook":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        elif way == "compiled":
            model = torch.compile(model, backend="eager")
        for _ in range(2):
            model(inputs).square().sum().backward()
        loss = model(inputs).square().sum()
        if way == "reducer alone":
            _reducer, model = model.reducer, None
            gc.collect()
        loss.backward()
        found.append(next(plain.parameters()).grad.tolist())
    return found, every and all_were_right()


def test_ddp_compiled_with_a_built_in_hook_in_float16_and_without_its_wrapper():
    for checked, plain in zip(run(unusual_ddp, 2, 1), run(unusual_ddp, 2, 0), strict=True):
        assert checked[0] == plain[0]


def loose_calls(rank):
    init()
    dist.all_gather([torch.zeros(3)] * 2, torch.full((3,), rank + 1.0))
    dist.broadcast(torch.ones(2 + rank), 0)
    nothing = torch.empty(0, dtype=torch.int64 if rank else torch.float32)
    dist.all_to_all_single(nothing, nothing, [0, 0], [0, 0])
    dist.all_to_all_single(torch.empty(2), torch.ones(2))
    for dtype in (torch.float32, torch.int16 if rank else torch.float32):  # New on one rank only.
        dist.broadcast(torch.ones(4096 // dtype.itemsize, dtype=dtype), 0)
    distcompat.check()
    return distcompat.report().verified["skipped"], distcompat.report().verified["right"]


@pytest.mark.stack_independent
def test_calls_with_no_one_right_result_are_not_judged():
    env = {"DISTCOMPAT_VERIFY": "1000", "DISTCOMPAT_WATCH": "off"}  # The watch is stricter.
    assert run(loose_calls, 2, env=env) == [(2, 2), (3, 2)]


@on_ranks(2, env=EVERY)
def test_the_bytes_that_torch_empty_leaves_in_a_bool_are_no_alarm(rank):
    init()
    generator = torch.Generator().manual_seed(rank)
    junk = torch.randint(256, (2, 600), generator=generator, dtype=torch.uint8) & 0xC1
    padded = junk.view(torch.bool)
    dist.all_gather([torch.empty_like(padded) for _ in range(2)], padded)
    dist.all_to_all_single(torch.empty_like(padded), padded)
    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BXOR"):
        dist.all_reduce(junk.clone().view(torch.bool), getattr(dist.ReduceOp, op))
    assert all_were_right() == 8


class Awaited(torch._C._distributed_c10d.Work):
    """It is in flight until someone waits for it."""

    count = 0

    def __init__(self, work):
        super().__init__()
        self.work = work
        Awaited.count += 1
        assert Awaited.count == 1, "two calls in flight"

    def wait(self, *timeout):
        if self.work is not None:
            self.work.wait()
            self.work, Awaited.count = None, Awaited.count - 1
        return True


def on_poor_backends(rank):
    def refusing(is_refused):
        def behave(call):
            if is_refused(call):
                raise RuntimeError("This backend lacks that.")
            return call.run()

        return behave

    standins.register("narrow", lambda call: Awaited(call.run()))
    standins.register("nogather", refusing(lambda call: "gather" in call.method))
    standins.register("noint", refusing(lambda call: call.dtype is torch.int32))
    init()
    found = []
    for backend in ("narrow", "nogather", "noint"):
        group = dist.new_group(backend=backend)
        for _ in range(140):
            dist.all_reduce(tensor := torch.ones(3), group=group, async_op=True).wait()
            assert tensor.tolist() == [2] * 3
        distcompat.check()
        found.append((distcompat.report().verified["right"], distcompat.report().warnings))
    return found


@needs_torch(2, 6)
def test_a_backend_may_take_one_call_at_a_time_or_lack_the_calls_of_verifying():
    env = {"DISTCOMPAT_VERIFY": "20", "DISTCOMPAT_PROBE": "0"}
    for (right, warnings), _, (in_all, (gather, reduce)) in run(on_poor_backends, 2, env=env):
        assert right == in_all >= 7 and not warnings
        assert "Nothing is verified" in gather and "uint8" in gather and "int32" in reduce


@needs_torch(2, 8)
@on_ranks(2, env=EVERY)
def test_calls_on_the_backends_own_thread_are_counted_and_nothing_waits_there(rank):
    """Each call is made on the backend's only thread, by the callback of the one before."""
    tasks, tensor, has_ended = one_worker.start("unlisted"), torch.ones(1), threading.Event()
    dist.all_reduce(tensor, dist.ReduceOp.MAX)

    def chain(left):
        future = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True).get_future()
        future.add_done_callback(lambda _: chain(left - 1) if left else has_ended.set())

    tasks.put(lambda: chain(100))
    assert has_ended.wait(30)
    distcompat.check()
    assert distcompat.report().verified["skipped"] == 101


@pytest.mark.stack_independent
def test_an_all_to_all_may_give_the_same_bytes_another_dtype():
    def is_judged(*tensors):
        checks, records = recorded(Collective.ALL_TO_ALL_SINGLE, 2, tensors[:2], tensors[2:])
        return checks[0].is_complete(records)

    floats, as_bytes = torch.ones(2), torch.ones(2).view(torch.uint8)
    assert not is_judged(floats, as_bytes, floats.clone(), as_bytes.clone())
    assert is_judged(floats, as_bytes, floats.clone(), as_bytes[:2].clone())
