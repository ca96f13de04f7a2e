"""What can be counted without a clock: wrappers, store calls, and what a long run holds."""

import collections
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
import torch.distributed as dist
from ranks import holdings, init, needs_torch, on_ranks, premul, run, run_script

import distcompat
from distcompat.api import install
from distcompat.c10d import arguments
from distcompat.probe import store_consensus


@on_ranks(2)
def test_a_native_call_is_parsed_only_once(rank):
    init()
    parse, parsed = arguments.parse, []
    arguments.parse = lambda collective, *rest: (
        parsed.append(collective) or parse(collective, *rest)
    )
    a, b = torch.ones(4), torch.ones(4)
    for _ in range(2):
        parsed.clear()
        dist.all_reduce(a)
        dist.barrier()
        dist.broadcast(a, 0)
        dist.all_gather([a, b], torch.ones(4))
        dist.all_to_all_single(a, b)
        dist.reduce(a, 0, premul(2.0))
    assert parsed == ["reduce"]


def second_opinions(rank):
    """Each call is made twice, and the second time with nothing remembered."""
    init()
    decisions, counts = install.current().registry.decisions, []
    for forgets in (False, True):
        before = collections.Counter(distcompat.report().fallback_counts)
        for case in oracle.random_cases(8, 700):
            if forgets:
                decisions.clear()
            assert not oracle.failures([case])
        counts.append(collections.Counter(distcompat.report().fallback_counts) - before)
    return counts


def test_a_remembered_decision_is_the_one_that_would_be_taken():
    for remembered, afresh in run(second_opinions, 2):
        assert remembered == afresh and afresh.total() > 100


@on_ranks(2)
def test_a_remembered_repair_keeps_nothing_of_an_earlier_calls_values_or_layout(rank):
    init()
    for _ in range(2):
        for view in (lambda t: t, lambda t: t.t(), torch._neg_view):
            tensor = view(torch.tensor([[1.0, 2], [3, 4]]) + rank)
            expected = view(torch.tensor([[3.0, 5], [7, 9]]))
            dist.all_reduce(tensor)
            assert torch.equal(tensor, expected)
        for factor in (0.5, 2.0):
            tensor = torch.ones(3)
            dist.all_reduce(tensor, premul(factor))
            assert tensor.tolist() == [2 * factor] * 3


def long_run(rank):
    init()
    held = []
    for part in range(3):
        assert not oracle.failures(oracle.random_cases(part, 300))
        for length in range(1, 500):  # Shapes that never repeat.
            dist.broadcast(torch.ones(500 * part + length, dtype=torch.int16), 0)
        held.append(holdings()[1:])
    remembered = install.current().registry.decisions
    return held, len(remembered), sum(distcompat.report().fallback_counts.values())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.stack_independent
def test_threads_descriptors_tensors_and_the_cache_stay_flat():
    for held, remembered, repairs in run(long_run, 2):
        assert held[1] == held[2]
        assert remembered <= 1024 and repairs > 2048


class Counting:
    def __init__(self, store):
        self.store, self.calls = store, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


def store_calls(size):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    stores = [Counting(dist.TCPStore("127.0.0.1", server.port)) for _ in range(size)]

    def member(rank):
        together = store_consensus.StoreConsensus(stores[rank], rank, range(size), "gloo")
        total = together.agree(rank, lambda reports: sum(r * v for r, v in reports.items()), 30)
        together.close()
        return total

    with ThreadPoolExecutor(size) as pool:
        assert set(pool.map(member, range(size))) == {sum(rank**2 for rank in range(size))}
    return {store.calls for store in stores[1:]}


@pytest.mark.stack_independent
def test_a_ranks_store_calls_do_not_depend_on_the_size_of_the_job(monkeypatch):
    monkeypatch.setattr("distcompat.c10d.stores._MOST_KEYS", 5)
    assert store_calls(2) == store_calls(24) == {8}


LIGHT = """
import sys, distcompat.auto
late = ("faults.catalogue", "probe", "plan.plan", "fallbacks", "groups.setup")
assert not [name for name in late if f"distcompat.{name}" in sys.modules]
import torch, torch.distributed as dist
exec(sys.argv[1])
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.slow
@pytest.mark.stack_independent
def test_the_probe_is_loaded_at_init_and_a_job_survives_a_torch_that_it_cannot_import():
    for code, output in run_script(["-c", LIGHT, "del torch._C._distributed_c10d.Work"], 2):
        assert code == 0 and "Nothing is repaired on torch" in output, output


@pytest.mark.slow
@pytest.mark.stack_independent
def test_a_broken_install_raises_instead_of_running_unrepaired():
    ((code, output),) = run_script(["-c", LIGHT, "sys.modules['packaging.version'] = None"], 1)
    assert code == 1 and "ModuleNotFoundError" in output and "packaging" in output, output


@needs_torch(2, 9)
@on_ranks(2)
def test_a_functional_call_with_no_gap_is_remembered_until_its_plan_changes(rank):
    import torch.distributed._functional_collectives as funcol

    def summed():
        return funcol.all_reduce(torch.ones(2), "avg", dist.group.WORLD).tolist()

    init()
    for _ in range(2):
        gathered = funcol.all_gather_tensor(torch.full((1, 2), rank), 0, dist.group.WORLD)
        assert gathered.tolist() == [[0, 0], [1, 1]] and summed() == [1, 1]
    before = distcompat.report().fallback_counts, len(install.current().registry.decisions)
    os.environ["DISTCOMPAT_FORCE"] = "avg"
    distcompat.attach(dist.group.WORLD)
    assert before == ({}, 2)
    assert summed() == [1, 1]
    assert distcompat.report().fallback_counts == {"avg": 1}


@needs_torch(2, 8)
@on_ranks(2)
def test_only_a_caller_that_would_wait_at_once_is_kept_waiting(rank):
    init()
    world, options = dist.group.WORLD, dist.AllreduceOptions()
    options.asyncOp = False
    store, found = dist.distributed_c10d._get_default_store(), []
    for turn in range(3):
        tensor = torch.full((4,), rank + turn, dtype=torch.int16)
        dist.all_reduce(tensor)
        found.append(tensor.tolist())
        # gloo's sync call blocks only in wait, so rank 1 may come after rank 0 has returned.
        if rank == 1:
            store.wait([f"started {turn}"])
        work = world.allreduce([tensor], options)
        store.set(f"started {turn}", "")
        work.wait()
        found.append(tensor.tolist())
    assert found == [[value] * 4 for value in (1, 2, 3, 6, 5, 10)]
    assert [repair.times for repair in distcompat.report().repairs] == [3, 3]
