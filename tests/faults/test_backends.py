"""Backends that are in no table (simulated), and several backends in one job."""

import oracle
import pytest
import standins
import torch
import torch.distributed as dist
from oracle import Case, failures, listing
from ranks import captured_log, init, needs_torch, on_ranks, premul, premul_works, run
from standins import done

import distcompat


class VendorError(Exception):
    pass


def sum_only(call):
    if call.op not in (None, "SUM"):
        raise VendorError("map::at")
    return call.run()


def ignores_the_op(call):
    return call.run("SUM" if call.op else None)


def zeros_for_bfloat16(call):
    work = call.run()
    if call.op and call.dtype == torch.bfloat16:
        work.wait()
        call.tensors[0].zero_()
        return done(call)
    return work


def spoils_one_element(call):
    work = call.run()
    if call.op == "MAX" and call.tensors[0].numel() == 1:
        work.wait()
        call.tensors[0].view(-1).view(torch.uint8).fill_(3)
        return done(call)
    return work


def wrong_with_no_dimensions(call):
    work = call.run()
    if call.op == "SUM" and call.dtype == torch.float32 and not call.tensors[0].dim():
        work.wait()
        call.tensors[0].add_(1)
        return done(call)
    return work


def exits(call):
    if call.op == "MIN":
        raise SystemExit
    return call.run()


def wrong_for_one_dtype_when_tiny(call):
    work = call.run()
    if call.op == "SUM" and call.dtype == torch.int32 and call.method == "allreduce":
        work.wait()
        call.tensors[0].add_(call.tensors[0].numel() < 4)
        return done(call)
    return work


BACKENDS = {
    "sum_only": {"behave": sum_only},
    "ignores_the_op": {"behave": ignores_the_op},
    "zeros_for_bfloat16": {"behave": zeros_for_bfloat16},
    "spoils_one_element": {"behave": spoils_one_element},
    "wrong_with_no_dimensions": {"behave": wrong_with_no_dimensions},
    "exits": {"behave": exits},
    "wrong_for_one_dtype_when_tiny": {"behave": wrong_for_one_dtype_when_tiny},
    "only_all_reduce": {"methods": ["allreduce", "send", "recv"]},
    "only_broadcast": {"methods": ["broadcast", "send", "recv"]},
}


def on_a_stand_in(rank, name):
    standins.register("unlisted", **BACKENDS[name])
    init("unlisted")
    assert not distcompat.report().warnings
    dist.barrier()
    cases = [*oracle.random_cases(4, 150), Case("all_reduce", "SUM", "int32", (3,))]
    cases.append(Case("all_reduce", "SUM", shape=()))
    for dtype in ("float32", "bfloat16"):
        for op in ("SUM", "AVG", "MAX", "PREMUL_SUM"):
            cases += [Case(collective, op, dtype, (1,)) for collective in oracle.REDUCTIONS]
    # torch cannot batch sends on a Python ProcessGroup.
    return failures(case for case in cases if case.collective != "send" or case.mode == "sync")


MARKS = {"sum_only": [], "only_all_reduce": [pytest.mark.slow]}
ON_ONE_STACK = [pytest.mark.stack_independent, pytest.mark.slow]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=MARKS.get(name, ON_ONE_STACK)) for name in BACKENDS],
)
def test_a_backend_in_no_table_is_probed_and_repaired(name):
    assert not listing(run(on_a_stand_in, 3, name))


def unrepaired(rank, name, case):
    standins.register("unlisted", **BACKENDS[name])
    init("unlisted", on=False)
    return failures([case])


@pytest.mark.stack_independent
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("wrong_for_one_dtype_when_tiny", Case("all_reduce", "SUM", "int32", (3,))),
        ("sum_only", Case("all_reduce", "MAX")),
        ("ignores_the_op", Case("all_reduce", "MAX")),
        ("zeros_for_bfloat16", Case("all_reduce", "SUM", "bfloat16")),
        ("spoils_one_element", Case("all_reduce", "MAX", shape=(1,))),
        ("only_all_reduce", Case("all_to_all_single")),
        ("only_broadcast", Case("all_reduce", "SUM")),
    ],
)
def test_the_stand_ins_fail_without_distcompat(name, case):
    assert all(run(unrepaired, 2, name, case))


@pytest.mark.stack_independent
@pytest.mark.parametrize(("name", "limit"), [("ccl", 32), ("unlisted", 1)])
@on_ranks(2)
def test_the_calls_in_flight_are_limited_in_the_probe_and_in_a_fallback(rank, name, limit):
    """oneCCL aborts with hundreds, and mooncake hangs with two."""
    in_flight, most = set(), 0

    class Counted(dist.Work):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def wait(self, *timeout):
            in_flight.discard(self)
            return self.inner.wait()

    def behave(call):
        nonlocal most
        in_flight.add(work := Counted(call.run()))
        most = max(most, len(in_flight))
        return work

    standins.register(name, behave)
    init(name)
    tensors = [torch.ones(2**19 + 1) for _ in range(40)]  # Each too large to share a call.
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = premul(1.0)
    dist.group.WORLD.allreduce_coalesced(tensors, options).wait()
    assert most == limit
    assert {bound.item() for tensor in tensors for bound in tensor.aminmax()} == {2}


@needs_torch(2, 8)
@on_ranks(2)
def test_a_functional_all_gather_works_on_a_python_group_with_no_coalesced_form(rank):
    from torch.distributed import _functional_collectives as functional

    standins.register("plain")
    init("plain")
    ours = torch.full((2,), float(rank))
    outcome = [functional.all_gather_tensor(ours, 0, dist.group.WORLD).tolist() for _ in range(2)]
    assert outcome == [[0, 0, 1, 1]] * 2


def fallback_fails(rank):
    from distcompat.fallbacks import IMPLEMENTATIONS

    log = captured_log()
    IMPLEMENTATIONS["premul_sum"] = lambda call, target, send: send(call.but(op=target.op))
    IMPLEMENTATIONS["widen"] = lambda call, target, send: 1 / 0
    init()
    with pytest.raises(distcompat.UnsupportedError, match=r"with Gloo.*No fallback passed"):
        premul_works()
    assert not failures([Case("all_reduce", "MAX", "int16"), Case("reduce", "AVG", "int64")])
    return log, distcompat.report().fallback_counts


@pytest.mark.stack_independent
def test_a_fallback_that_fails_its_probe_is_withdrawn():
    log, counts = run(fallback_fails, 2)[0]
    assert any(level == "WARNING" and "premul_sum, widen failed" in text for level, text in log)
    assert "gather_fold" in counts
    assert "widen" not in counts


@on_ranks(2)
def test_a_backend_that_moves_no_data_is_left_alone(rank):
    standins.register("hollow", done)
    init("hollow")
    tensor = torch.ones(2)
    dist.all_reduce(tensor, premul(3.0))
    assert tensor.tolist() == [1, 1]
    assert distcompat.capabilities().verdict("all_reduce").status == "untested"


def hollow_init(self, store, rank, size, timeout):
    dist.ProcessGroup.__init__(self, rank, size)


@on_ranks(1)
def test_one_process_that_pretends_to_be_many_is_left_alone(rank):
    from distcompat.groups import setup as groups

    groups._THREAD_TIMEOUT = 0.2
    standins.register("hollow", done, extra={"__init__": hollow_init})
    init("hollow", store=dist.HashStore(), rank=0, world_size=64)
    assert distcompat.capabilities().notes == ("Left alone: its other ranks never came.",)


def several_backends(rank, install_first):
    created, probed = [], []

    def behave(call):
        probed.append(call.group)
        return ignores_the_op(call)

    standins.register("summing", behave, created=created.append)
    init(on=install_first)
    members = [[2], [1, 2], [0, 1], [0, 1, 2], [1, 2]]
    groups = [dist.new_group(ranks, backend="summing") for ranks in members]
    distcompat.install()
    assert len(created) == sum(rank in ranks for ranks in members)
    probes = [index for index, group in enumerate(groups) if probed.count(group) > 30]
    cases = [Case("all_reduce", "MAX"), Case("reduce_scatter", "AVG"), Case("reduce", "PREMUL_SUM")]
    found = failures(cases)
    for ranks, group in zip(members, groups, strict=True):
        if rank in ranks:
            found |= failures(cases, group)
            assert distcompat.capabilities(group).backends == {"cpu": "summing"}
            assert distcompat.capabilities(group).supports("all_reduce", "MAX") == (len(ranks) == 1)
    assert distcompat.capabilities().supports("all_reduce", "MAX")
    return listing([found]), probes


@pytest.mark.parametrize("install_first", [True, False])
def test_each_backend_has_its_own_verdicts_which_any_member_passes_on(install_first):
    # [0, 1] is not probed, since rank 1 has seen a pair. [1, 2] is probed once.
    probes = [[3], [1, 3], [0, 1, 3]]
    assert run(several_backends, 3, install_first) == [("", own) for own in probes]


@on_ranks(3)
def test_ranks_outside_a_group_are_never_awaited(rank):
    standins.register("other")
    init()
    if rank != 0:
        assert premul_works(dist.new_group([1, 2], backend="other", use_local_synchronization=True))


@on_ranks(1)
def test_a_subclass_that_inherits_a_wrapped_method_does_not_recurse(rank):
    init()

    class Plain(dist.ProcessGroup):
        pass

    with pytest.raises(RuntimeError, match=r"(?i)backend"):
        Plain(0, 1).alltoall_base(torch.ones(1), torch.ones(1), [], [])


def coalescing_backend(rank):
    """As in NCCL, calls made while coalescing start only when that ends."""
    held = None

    def behave(call):
        return call.run() if held is None else held.append(call)

    def start(self, device):
        nonlocal held
        held = []

    def end(self, device):
        nonlocal held
        calls, held = held, None
        for call in calls:
            call.run().wait()
        return done(calls[0])

    standins.register(
        "batching", behave, extra={"_start_coalescing": start, "_end_coalescing": end}
    )
    init("batching")
    matrix, short = torch.full((2, 2), float(rank)), torch.full((2,), rank, dtype=torch.int16)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(matrix[:, 0], 1, async_op=True)
        dist.broadcast(short, 1, async_op=True)
    manager.wait()
    return matrix.tolist(), short.tolist()


def test_fallbacks_finish_when_a_coalesced_batch_ends():
    assert run(coalescing_backend, 2) == [([[1, 0], [1, 0]], [1, 1]), ([[1, 1], [1, 1]], [1, 1])]
