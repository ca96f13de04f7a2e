"""The probe finds stock gloo's gaps, all of them and no others, and leaves no trace."""

import contextlib
import gc
import json
import os
import random
import re
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import gaps
import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Case
from ranks import (
    TORCH,
    captured_log,
    init,
    needs_torch,
    on_ranks,
    premul,
    premul_works,
    run,
    run_script,
)

import distcompat
from distcompat.c10d.spelling import LOCAL_GRID
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation
from distcompat.plan.cells import COALESCED_GATHERS
from distcompat.probe import runner, selection
from distcompat.probe.deadline import Deadline

pytestmark = pytest.mark.stacks("all")

ALL_GAPS = ("refused", "wrong", "distrusted")


@pytest.fixture(scope="module")
def committed():
    if not gaps.list_path().exists():
        pytest.skip(f"no list of gaps for torch {TORCH}; python tests/support/gaps.py writes one")
    return gaps.read(gaps.list_path())


def test_the_full_probe_finds_exactly_the_committed_gaps(committed):
    assert run(gaps.probed, 3, True, deadline=180) == [committed] * 3


@pytest.mark.parametrize("size", [2, 4])
def test_the_lean_probe_finds_the_same_gaps(committed, size):
    lean = run(gaps.probed, size, False, ALL_GAPS)
    assert all(found == lean[0] for found in lean)
    assert committed.keys() <= lean[0].keys()
    # What is not tried, or is a fault beyond the probe's sight, is the only addition.
    for collective, what, dtype in lean[0].keys() - committed.keys():
        assert (
            dtype in ("complex32", "bcomplex32")
            or ("gather" in collective and "coalesced" in collective)
            or (what, dtype) == ("SUM", "bool")
            or ((what, dtype) == ("SUM", "float16") and TORCH < (2, 8))
            or (what == "stacked" and collective.startswith("reduce_scatter"))
            # torch 2.8 ignores the op, and the sum of bools happens to be their maximum.
            or (dtype == "bool" and committed.get((collective, what, "int32")) == "wrong")
        )


def stock_failures(rank):
    init(on=False)
    dtypes = [dtype for dtype in oracle.DTYPES if dtype not in ("bool", *oracle.COMPLEX)]
    cases = [
        Case(collective, op, dtype, shape=(40,))
        for collective in oracle.REDUCTIONS + oracle.MOVEMENTS
        for dtype in dtypes
        for op in (oracle.ops_for(dtype) if oracle.reduces(collective) else [None])
    ]
    found = oracle.failures(cases)
    return {(c.collective, c.op, c.dtype): found.get(c, "").split(":")[0] for c in cases}


def test_with_distcompat_off_exactly_the_committed_gaps_fail(committed):
    """So the list is right by the tests' own arithmetic, and each fallback's test needs it."""
    per_rank = run(stock_failures, 3)
    for cell in per_rank[0]:
        if cell[0] == "broadcast" and "float8" in cell[2] and TORCH > (2, 13):
            continue  # dist.broadcast itself passes gloo a view as bytes.
        assert max(found[cell] for found in per_rank) == committed.get(cell, ""), cell


@pytest.mark.stack_independent
def test_the_catalogue_has_every_gap_that_was_measured_on_ccl():
    """Start-up tries only a few of them."""
    situation = Situation("ccl", "cpu", {"torch": "2.8.0", "oneccl-bind-pt": "2.8.0"})
    judged = catalogue.judge(LOCAL_GRID.cells(), {}, [situation])
    known = {(c.collective, c.op or c.trait, c.dtype) for c, v in judged.items() if v.is_gap}
    measured = gaps.read(gaps.FOLDER / "ccl-2.8.txt")
    assert [
        cell for cell in measured if cell not in known and cell[0] not in ("send", "recv")
    ] == []


def evidence(rank):
    init()
    return distcompat.capabilities().to_dict()["backends"][0]["verdicts"]


@pytest.mark.stack_independent
def test_only_a_cell_that_was_tried_says_so():
    scope = selection.Scope(LOCAL_GRID, 2, False, False, COALESCED_GATHERS)
    cells = [trial.cell for tier in selection.tiers(scope) for trial in tier]
    tried = {(c.collective, c.trait or c.op, c.dtype) for c in cells}
    for row in run(evidence, 2)[0]:
        was_tried = (row["collective"], row["trait"] or row["op"], row["dtype"]) in tried
        if row["status"] == "native":
            assert row["evidence"].startswith("tried" if was_tried else "inferred from "), row


def test_the_catalogue_blames_gloo_only_for_ops_and_dtypes_that_fail(committed):
    judged = catalogue.judge(
        LOCAL_GRID.cells(), {}, [Situation("gloo", "cpu", {"torch": torch.__version__})]
    )
    for cell, verdict in judged.items():
        if verdict.is_gap and cell.op and "complex32" not in cell.dtype and cell.dtype != "bool":
            assert cell[:3] in committed or verdict.detail == "gloo-float16-sum-rounding", verdict


@pytest.mark.stack_independent
def test_the_support_table_matches_the_lists():
    assert gaps.TABLE.read_text().split(gaps.MARKER)[1] == gaps.table()


def answers(rank, backend):
    log = captured_log()
    init(backend)
    found = distcompat.capabilities()
    assert found.backends["cpu"] == "gloo"
    assert found.supports("all_reduce", dist.ReduceOp.SUM, torch.float32)
    assert found.supports("all_reduce", "max", "int64", device="cpu")
    assert found.supports("all_reduce", dist.ReduceOp.SUM, torch.complex64)
    assert found.supports("broadcast", dtype=torch.float32)
    assert not found.supports("broadcast", torch.int16)
    assert not found.supports("all_reduce", trait="strided")
    assert not found.supports("all_reduce", dist.ReduceOp.BAND, torch.float32)
    assert not found.supports("reduce_scatter_single", dist.ReduceOp.PREMUL_SUM, torch.bfloat16)
    assert "PREMUL_SUM with Gloo" in found.verdict("all_reduce", premul(2.0)).detail
    assert "PREMUL_SUM with Gloo" in str(found)
    for bad, good in [(["allreduce"], "all_reduce"), (["reduce", "mean"], "AVG")]:
        with pytest.raises(ValueError, match=good):
            found.supports(*bad)
    assert premul_works()
    return found.supports("reduce_scatter", dist.ReduceOp.AVG, torch.bfloat16), log


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", "cpu:gloo,cuda:gloo"])
@pytest.mark.stacks()
def test_capabilities_answer_and_rank_0_says_once_what_was_found(backend):
    (has_avg, log), (_, others) = run(answers, 2, backend)
    assert has_avg == (TORCH >= (2, 9))
    assert others == []
    assert len(log) == len(set(log))
    assert {level for level, _ in log} == {"INFO"}
    (silent,) = [message for _, message in log if "silently" in message]
    assert ("AVG" in silent) == (TORCH >= (2, 3))  # From 2.9, only for float16.


def silently_wrong_calls(rank):
    log = captured_log()
    init()
    assert premul_works()  # Refused by stock, so nothing was silent.
    dist.all_reduce(torch.ones(2, 2).t())
    for length in (2, 3):
        dist.all_reduce(torch.ones(length, dtype=torch.bool))
        matrix = torch.ones(length, length)
        dist.all_reduce(matrix[:, 0] if rank else matrix[0])
    return [text for level, text in log if level == "WARNING"]


def test_a_silently_wrong_call_is_warned_of_once_with_its_line():
    lines = Path(__file__).read_text().splitlines()
    (shared,), (private,) = run(silently_wrong_calls, 2)
    for text, kind, source in [(shared, "SUM bool", "torch.bool"), (private, "strided", "[:, 0]")]:
        file, line = re.match(r"distcompat: (.*):(\d+): ", text).groups()
        assert file == __file__ and source in lines[int(line) - 1]
        assert f"silently wrong results for all_reduce {kind}" in text


QUIET = """
import distcompat.auto, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.nn.parallel.DistributedDataParallel(model := torch.nn.Linear(1, 1))
dist.all_reduce(torch.ones(3))
dist.all_gather_object([None] * dist.get_world_size(), 1)
dist.destroy_process_group()
"""


@pytest.mark.stack_independent
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_a_job_that_needs_no_repair_prints_nothing(size):
    assert run_script(["-c", QUIET], size) == [(0, "")] * size


def unchosen_accelerator(rank):
    log = captured_log()
    init("cpu:gloo,cuda:gloo")
    assert not torch.cuda.is_initialized()
    return distcompat.capabilities().verdict("all_reduce", device="cuda").status, log


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_an_accelerator_that_was_not_chosen_is_not_started_and_the_log_says_what_decides():
    status, log = run(unchosen_accelerator, 2)[0]
    assert status == "untested"
    assert any("its gaps there count here too" in message for _, message in log)


def counted(rank):
    init()
    for _ in range(3):
        assert premul_works()
    return json.loads(distcompat.report().to_json()), str(distcompat.report())


@pytest.mark.stack_independent
def test_the_report_says_what_was_patched_and_how_often_it_ran():
    data, text = run(counted, 2)[1]
    assert data["schema"] == 1
    assert data["versions"]["torch"] == torch.__version__
    assert data["fallback_counts"] == {"premul_sum": 3}
    targets = [patch["target"] for patch in data["patches"]]
    assert "ProcessGroup.allreduce" in targets
    assert "premul_sum: 3" in text
    assert "cpp_wrapper" in text


def process_state(rank, on):
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    torch.manual_seed(3)
    random.seed(3)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    warnings.simplefilter("error")
    with torch.inference_mode():
        init(on=on)
        assert torch.is_inference_mode_enabled()
    assert torch.empty(1).device.type == "meta"
    torch.set_default_device("cpu")
    assert not on or premul_works()
    assert not distcompat.report().warnings
    world = dist.distributed_c10d._world
    groups = [dist.new_group([0, 1, 2, 3]), dist.new_group(use_local_synchronization=True)]
    return (
        torch.rand(2).tolist(),
        random.random(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        gc.isenabled(),
        len(warnings.filters),
        os.sched_getscheduler(0) if hasattr(os, "sched_getscheduler") else None,
        [world.pg_names[group] for group in groups],
        (len(world.pg_map), len(world.pg_group_ranks), sorted(world.tags_to_pg)),
        [thread.name for thread in threading.enumerate()],
        len(os.listdir("/dev/fd")),
    )


@pytest.mark.stacks()
def test_the_probe_leaves_no_trace():
    assert run(process_state, 4, True, env={"DISTCOMPAT_WATCH": "0"}) == run(
        process_state, 4, False
    )


@pytest.mark.stack_independent
def test_the_full_probe_has_nothing_in_flight_with_a_coalesced_gather():
    """gloo corrupts the heap, once in some hundreds of times."""
    flying, seen = [], []

    def start(case):
        flying.append(str(case.call.collective))
        seen.append(list(flying))
        return SimpleNamespace(finish=lambda: flying.pop(0))

    scope = selection.Scope(LOCAL_GRID, ranks=1, thorough=False, skip_risky=False)
    trials = selection.tiers(scope)[-1]
    runner.run_trials(trials, start, 0, 1, torch.device("cpu"), Deadline(60))
    crowds = [
        len(names)
        for names in seen
        if any("gather" in name and "coalesced" in name for name in names)
    ]
    assert set(crowds) == {1}
    assert max(map(len, seen)) > 10


@pytest.mark.stack_independent
@on_ranks(2)
def test_start_up_never_tries_gloos_coalesced_gathers(rank):
    tried, run_trials = set(), runner.run_trials

    def recorded(trials, *args):
        tried.update(str(trial.cell.collective) for trial in trials)
        return run_trials(trials, *args)

    runner.run_trials = recorded
    init()
    coalesced = {name for name in tried if "coalesced" in name}
    assert coalesced == {"all_reduce_coalesced", "reduce_scatter_tensor_coalesced"}


@on_ranks(1)
def test_a_world_of_one(rank):
    init()
    assert premul_works()
    assert distcompat.capabilities().supports("all_reduce")


@pytest.mark.parametrize("own_rank", [0, 3])
@on_ranks(1)
def test_the_fake_backend_is_left_alone(rank, own_rank):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init("fake", store=FakeStore(), rank=own_rank, world_size=8)
    tensor = torch.ones(2)
    dist.all_reduce(tensor, dist.ReduceOp.AVG, dist.new_group([0, 3]))
    report = distcompat.report()
    assert "ProcessGroup.allreduce" not in report.patches
    assert tensor.tolist() == [1, 1]
    assert distcompat.capabilities().verdict("all_reduce").status == "untested"
    assert report.warnings == ()


@needs_torch(2, 8)
@pytest.mark.parametrize("is_after_init", [False, True])
@on_ranks(1)
def test_ranks_that_are_threads_of_one_process(rank, is_after_init):
    from torch.testing._internal.distributed import multi_threaded_pg

    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    if not is_after_init:
        distcompat.install()
    store, results = dist.HashStore(), {}

    def replica(index):
        dist.init_process_group("threaded", rank=index, world_size=2, store=store)
        distcompat.install()
        results[index] = premul_works(), distcompat.capabilities().supports("all_reduce")

    threads = [threading.Thread(target=replica, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {0: (True, True), 1: (True, True)}
