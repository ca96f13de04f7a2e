"""Checking a running job's collectives: what is caught, by whom, when, and in which words."""

import re
import sys

import injected
import on_device
import pytest
import ranks
import torch
import torch.distributed as dist
from injected import after, arm, caught, flip_a_bit, halve, make, numbers
from ranks import ROOT, init, needs_torch, on_ranks, run, run_script
from torch.distributed import destroy_process_group  # Before distcompat is on.
from torch.nn.parallel import DistributedDataParallel

import distcompat
from distcompat import WrongResultError

pytestmark = pytest.mark.stacks("2.1", "2.6", "2.16")

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=on_device.simulated)])
REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter_tensor", "reduce_scatter"]
MOVES = ["broadcast", "all_gather", "all_gather_into_tensor", "gather", "scatter"]
MOVES += ["all_to_all_single"]


def run_on(device, function, size, *args, **keywords):
    return (run if device == "cpu" else on_device.run)(function, size, device, *args, **keywords)


def every_fault(rank, device):
    injected.start(rank, device)
    cases = [(name, fault) for name in REDUCTIONS for fault in injected.ON_REDUCTIONS.items()]
    cases += [("all_reduce", fault) for fault in injected.ON_ALL_REDUCE.items()]
    cases += [(name, fault) for name in MOVES for fault in injected.ON_MOVES.items()]
    if ranks.TORCH < (2, 9):  # There, gloo's sums whatever op it is given.
        for name in ("reduce_scatter_tensor", "reduce_scatter"):
            cases.remove((name, ("a wrong op", injected.wrong_op)))
    found = {}
    for index, (name, (what, fault)) in enumerate(cases):
        dtype = torch.bfloat16 if index % 3 == 1 and ranks.TORCH > (2, 1) else torch.float32

        def call(name=name, dtype=dtype, index=index):
            if work := make(name, dtype, device, async_op=index % 2 == 1):
                work.wait()

        error = caught(fault, call)
        found[name, what] = error and (str(error), error.ranks)
    return found


@needs_torch(2, 6)
@DEVICES
def test_each_fault_is_caught_on_every_member_with_the_same_words(device):
    first, *others = run_on(device, every_fault, 3)
    assert [case for case, error in first.items() if not error] == []
    assert others == [first] * 2
    assert first["all_reduce", "a missing rank"][1] == (0,)
    assert first["all_reduce", "one member's bit"][1] == (1,)
    assert first["all_gather", "a changed bit"][1] == (1,)
    assert first["gather", "a changed bit"][1] == (1, 2)  # Either end, or the link.
    for name in ("all_reduce", "reduce_scatter_tensor", "reduce_scatter"):
        assert first[name, "one spoilt element"][1] == (1,)
    text, suspects = first["all_reduce", "a wrong scale"]
    assert "0.5 times the right result" in text and suspects == ()
    assert re.match(
        r"distcompat found a wrong result: all_reduce SUM float32 of 3001 elements \(11.72 KiB\), "
        r"call 2 on group 0.* ranks 0-2\), at .*injected.py:\d+.\n"
        r"At element 0, rank 0 got \S+, expected \S+ give or take",
        text,
    )
    assert "At fault: rank 1, on host node1." in first["broadcast", "a changed bit"][0]
    assert "distcompat doctor" in text


def by_itself(rank, every, fault_at, spares_checks):
    injected.start(rank, every=every[rank])
    dist.all_gather([torch.empty(1) for _ in range(3)], numbers(1))  # This one is probed.
    for call in range(2, 700):
        if call == fault_at:
            is_hit = (lambda c: c.dtype is torch.float32) if spares_checks else (lambda c: True)
            arm(after(flip_a_bit, only=1), lambda c, is_hit=is_hit: c.op is None and is_hit(c))
        try:
            dist.all_gather([torch.empty(9) for _ in range(3)], numbers(9))
        except WrongResultError as error:
            return call, int(re.search(r"calls? (\d+)", str(error))[1]), error.ranks
    return None


@pytest.mark.parametrize(
    ("every", "fault_at", "spares_checks"),
    [((1, 1, 1), 40, True), ((0, 50, 10), 40, True), ((100, 100, 100), 2, False)],
)
def test_all_raise_at_one_call_whatever_their_settings(every, fault_at, spares_checks):
    first, *others = run(by_itself, 3, every, fault_at, spares_checks)
    assert others == [first] * 2
    raised_at, number, suspects = first
    assert fault_at <= number < fault_at + 2 * min(filter(None, every))
    assert number < raised_at <= number + 128 and suspects == (1,)


@pytest.mark.stack_independent
@on_ranks(2)
def test_a_fault_in_the_exchange_alone_is_raised_on_all_members_too(rank):
    injected.start(rank)
    make("all_reduce")
    distcompat.check()
    make("all_reduce")
    arm(after(flip_a_bit, only=1), lambda call: call.op is None)
    with pytest.raises(WrongResultError, match="its own all_gather"):
        distcompat.check()


def mismatched(rank):
    """Rank 1's call is of a kind that is new, or of one that is not checked again."""
    distcompat.install(verify=1000)
    init()
    ops, errors = dist.ReduceOp, []
    for op, dtype in [(ops.MAX, torch.float32), (ops.SUM, torch.int32)] * 2:
        dist.all_reduce(torch.ones(4))
        dist.all_reduce(*((torch.ones(4, dtype=dtype), op) if rank == 1 else (torch.ones(4),)))
        with pytest.raises(WrongResultError) as raised:
            for _ in range(64):
                dist.all_reduce(torch.ones(4))
        errors.append((str(raised.value).splitlines()[1:3], raised.value.ranks))
    return errors


@pytest.mark.stack_independent
def test_a_mismatched_op_or_dtype_raises_on_all_members_even_in_a_call_that_is_not_checked():
    usual = "  ranks 0, 2: all_reduce SUM float32 of 4 elements"
    expected = [
        ([usual, f"  rank 1: all_reduce {odd} of 4 elements"], (1,))
        for odd in ("MAX float32", "SUM int32")
    ]
    assert run(mismatched, 3) == [expected * 2] * 3


def through_each_path(rank, device):
    import torch.distributed._functional_collectives as funcol
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    injected.start(rank, device)
    world, ones = dist.group.WORLD, torch.ones(2, 8, device=device)
    compiled = torch.compile(lambda t: funcol.all_reduce(t, "sum", world) + 1, backend="aot_eager")
    replicated = DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
    sharded = fully_shard(torch.nn.Linear(8, 8).to(device), mesh=init_device_mesh(device, (2,)))

    def batched():
        with dist._coalescing_manager(device=None if device == "cpu" else ones.device):
            for _ in range(2):
                dist.all_reduce(ones.clone())

    paths = {
        "functional": lambda: funcol.reduce_scatter_tensor(ones, "avg", 0, world) + 0,
        "list": lambda: [t + 0 for t in funcol.all_reduce_coalesced([ones, ones], "sum", world)],
        "compiled": lambda: compiled(ones),
        "coalesced": batched,
        "repaired": lambda: dist.all_reduce(ones.clone()[:, 0], ranks.premul(0.5 + rank)),
        "future": lambda: dist.all_reduce(ones.clone(), async_op=True).get_future().wait(),
        "ddp": lambda: replicated(ones).sum().backward(),
        "fsdp2": lambda: sharded(ones).sum().backward(),
    }
    if device != "cpu":
        paths["staged"] = lambda: dist.all_reduce(torch.ones(8))
    return [name for name, path in paths.items() if not caught(after(halve), path)]


@needs_torch(2, 8)
@DEVICES
def test_every_call_path_is_checked(device):
    assert run_on(device, through_each_path, 2) == [[], []]


def inside_backward(rank):
    injected.start(rank)
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    for step in range(200):
        if step == 3:
            arm(after(halve))
        try:
            model(torch.ones(8)).sum().backward()
        except WrongResultError:
            return step
    return None


def test_the_error_keeps_its_type_through_ddps_backward():
    first, second = run(inside_backward, 2)
    assert first == second is not None


def at_the_end(rank, how):
    injected.start(rank)
    pair = dist.new_group([0, 1])
    dist.all_reduce(torch.ones(3), group=pair)
    arm(after(halve))
    dist.all_reduce(torch.ones(3), group=pair)
    arm(None)
    if how == "alone":
        if rank == 0:
            destroy_process_group()
        return distcompat.report().warnings
    if how == "failing":
        with pytest.raises(SystemExit):
            try:
                sys.exit(3 * rank)
            finally:
                destroy_process_group()
        return len(distcompat.report().warnings)
    with pytest.raises(WrongResultError, match="call 2 on group 1"):
        destroy_process_group(pair if how == "subgroup" else None)
    return dist.is_initialized()


@pytest.mark.parametrize("how", ["world", "subgroup"])
def test_destroying_a_group_settles_its_checks_and_still_destroys_it(how):
    assert run(at_the_end, 2, how) == [how == "subgroup"] * 2


@pytest.mark.stack_independent
def test_a_rank_that_destroys_its_group_alone_does_not_hang():
    (warning,), _ = run(at_the_end, 2, "alone", env={"DISTCOMPAT_TIMEOUT": "3"})
    assert "the last calls are not verified" in warning


@pytest.mark.stack_independent
def test_a_rank_that_is_failing_settles_nothing_and_the_others_are_told():
    assert run(at_the_end, 2, "failing") == [1, 0]


def chosen(rank, is_late):
    if is_late:
        init()
    distcompat.install(verify=10)
    if not is_late:
        init()
    for length in (8, 15, 16):
        dist.all_reduce(torch.ones(length))
    dist.all_reduce(torch.ones(8), dist.ReduceOp.MAX)
    dist.all_reduce(torch.ones(8, dtype=torch.int64))
    dist.broadcast(torch.ones(8), 0)
    for _ in range(4):
        dist.all_reduce(torch.ones(8))
    first = distcompat.report().verified["checked"]
    for _ in range(100):
        dist.all_reduce(torch.ones(8))
    distcompat.check()
    return first, distcompat.report().to_dict()["verified"], str(distcompat.report())


@pytest.mark.parametrize("is_late", [False, True])
def test_the_first_call_of_each_kind_is_checked_and_then_one_in_n(is_late):
    for first, verified, text in run(chosen, 2, is_late):
        assert first in (5, 6) and verified["calls"] == 110 and verified["unsettled"] == 0
        assert verified["checked"] == verified["right"] == first + 10
        assert f"Verified: {first + 10} of 110 calls checked" in text


def rounding_by_rank(rank):
    def in_its_own_order(call):
        (tensor,) = call.tensors
        parts = [torch.empty_like(tensor) for _ in range(3)]
        call.group.inner.allgather([parts], [tensor]).wait()
        tensor.copy_(sum(parts[rank:] + parts[:rank]))

    injected.start(rank)
    arm(in_its_own_order, lambda call: call.method == "allreduce" and call.dtype.is_floating_point)
    sparse = torch.zeros(100_000)
    sparse[777:780] = numbers(3)
    for tensor in (sparse, numbers(5000)):
        dist.all_reduce(tensor)
        distcompat.check()
    return distcompat.report().warnings, bool(
        caught(after(halve, only=2), lambda: make("all_reduce"))
    )


@pytest.mark.stack_independent
def test_a_backend_that_rounds_differently_on_each_rank_is_no_error():
    for (warning,), is_still_checked in run(rounding_by_rank, 3):
        assert "differently on each rank" in warning and is_still_checked


@pytest.mark.stack_independent
@pytest.mark.parametrize("value", ["-1", "1.5", "yes", "1" * 5000, "\u0661"])
def test_a_bad_setting_is_refused(value, monkeypatch):
    monkeypatch.setenv("DISTCOMPAT_VERIFY", value)
    with pytest.raises(distcompat.SettingsError, match="one call in N"):
        distcompat.install()
    monkeypatch.delenv("DISTCOMPAT_VERIFY")
    with pytest.raises(distcompat.SettingsError, match="verify="):
        distcompat.install(verify=value)
    assert not distcompat.report().installed


@pytest.mark.stack_independent
@pytest.mark.slow
def test_the_example_catches_its_faulty_backend_during_training():
    for code, output in run_script([ROOT / "examples" / "verify.py"], 2):
        assert code == 1 and "WrongResultError" in output and "0.5 times" in output, output
        assert "checkpoint at step 10" in output and "checkpoint at step 20" not in output
