"""Ranks that are missing, differ or fail. Each case ends in a clear error or a right answer."""

import logging
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import standins
import torch
import torch.distributed as dist
from oracle import Case, failures
from ranks import (
    captured_log,
    free_port,
    init,
    launchers_store,
    needs_torch,
    on_ranks,
    premul_works,
    run,
    run_script,
)
from torchs_state import snapshot

import distcompat
from distcompat.c10d import process_groups
from distcompat.groups import setup as groups
from distcompat.intercept import functional
from distcompat.probe import private as private_probe
from distcompat.probe import runner, selection, store_consensus
from distcompat.probe.store_consensus import StoreConsensus

IMPATIENT = {"DISTCOMPAT_TIMEOUT": "1"}


def without_the_import(rank, absent):
    if rank in absent:
        return init(on=False)
    with pytest.raises(distcompat.MissingRanksError) as caught:
        init()
    return caught.value.ranks, str(caught.value)


@pytest.mark.parametrize(("absent", "named"), [((0,), "rank 0 "), ((1, 3), "ranks 1, 3 ")])
def test_ranks_without_the_import_are_named(absent, named):
    results = run(without_the_import, 4, absent, env=IMPATIENT, deadline=30)
    for ranks, message in filter(None, results):
        assert ranks == absent
        assert named in message
        assert "import distcompat.auto" in message
    assert results.count(None) == len(absent)


class AscendsStore:
    """Its ``compare_set`` gives nothing for an absent key, and not the expected value."""

    def __init__(self):
        self.inner = dist.HashStore()
        self.add, self.set, self.multi_set = self.inner.add, self.inner.set, self.inner.multi_set

    def compare_set(self, key, expected, desired):
        found = self.inner.compare_set(key, expected, desired)
        return b"" if found == expected.encode() else found


def test_a_missing_rank_is_named_on_ascends_store():
    consensus = StoreConsensus(AscendsStore(), 0, [0, 1], "hccl")
    with pytest.raises(distcompat.MissingRanksError, match="rank 1 did not join"):
        consensus.agree(None, list, 0.1)
    consensus.close()


@on_ranks(2, deadline=30)
def test_the_default_deadline_is_the_groups_and_a_failed_install_patches_nothing(rank):
    init(on=False, timeout=timedelta(seconds=2))
    if rank == 0:
        stock = snapshot()
        with pytest.raises(distcompat.MissingRanksError, match=r"rank 1 .* 2 s"):
            distcompat.install()
        assert snapshot() == stock


def less_patient(rank):
    os.environ["DISTCOMPAT_TIMEOUT"] = "1" if rank == 1 else "600"
    return without_the_import(rank, [2])


@pytest.mark.stack_independent
def test_the_least_patient_rank_still_learns_who_is_missing():
    assert [result and result[0] for result in run(less_patient, 3, deadline=30)] == [
        (2,),
        (2,),
        None,
    ]


HOST_LEAVES = """
import os, torch.distributed as dist
if os.environ["RANK"] == "1":
    import distcompat.auto
dist.init_process_group("gloo")
"""


@pytest.mark.slow
@pytest.mark.stack_independent
def test_rank_0_is_named_when_it_lacks_the_import_and_takes_the_store_with_it():
    _, (code, output) = run_script(["-c", HOST_LEAVES], 2, deadline=60)
    assert code == 1
    assert "MissingRanksError: rank 0 did not join" in output


def lost_in_the_probe(rank, victim, how):
    private_probe._LEAST_BUDGET, private_probe._SLACK = 2, 1
    if rank == victim:
        runner.run_trials = lambda *args: os.kill(os.getpid(), how)
    with pytest.raises(distcompat.MissingRanksError, match="died or stalled") as caught:
        init()
    return caught.value.ranks


@pytest.mark.parametrize(("victim", "how"), [(1, signal.SIGKILL), (2, signal.SIGSTOP)])
@pytest.mark.slow
def test_a_rank_that_dies_or_stalls_during_the_probe_is_named(victim, how):
    results = run(lost_in_the_probe, 4, victim, how, env=IMPATIENT, lost=[victim], deadline=40)
    assert results == [None if rank == victim else (victim,) for rank in range(4)]


def probe_breaks(rank, how):
    private_probe._CPU_BUDGET = 3
    log = captured_log()

    def fail(*args, **kwargs):
        raise KeyError("no such thing")

    if how == "an error on one rank" and rank == 1:
        runner.run_trials = fail
    elif how == "an error at check-in" and rank == 3:
        groups.check_in = fail
    elif how == "an error in the decision":
        selection.conclude = fail
    elif how == "a call that never ends":
        runner.run_trials = lambda *args: time.sleep(600)
    elif how == "unknown internals":
        del dist.distributed_c10d._is_barrier_after_init
        distcompat.install()
        dist.distributed_c10d._is_barrier_after_init = lambda: 0
    init()
    assert premul_works()
    assert not failures([Case("reduce_scatter_tensor", "AVG"), Case("broadcast")])
    found = distcompat.capabilities()
    assert found.verdict("all_reduce").status == "untested"
    assert found.verdict("all_reduce", "PREMUL_SUM").detail == "gloo-no-premul-sum"
    return [message for level, message in log if level == "WARNING"]


@pytest.mark.parametrize(
    "how",
    [
        "an error on one rank",
        "an error at check-in",
        "an error in the decision",
        "a call that never ends",
        "unknown internals",
    ],
)
@pytest.mark.stack_independent
def test_a_broken_probe_gives_one_warning_and_the_catalogues_plan(how):
    first, *others = run(probe_breaks, 4, how)
    assert len(first) == 1
    assert "catalogue" in first[0]
    assert others == [[]] * 3


@on_ranks(2)
def test_a_backend_that_cannot_make_a_second_group_is_probed_and_repaired(rank):
    groups = []

    def created(group):
        if groups:
            raise OSError("the fabric allows one communicator")
        groups.append(group)

    standins.register("scarce", created=created)
    init("scarce")
    assert premul_works()
    assert distcompat.report().warnings == ()


def patching_breaks(rank):
    def fail(*args):
        raise AttributeError("renamed")

    if rank == 1:
        functional.register = fail
    distcompat.install()
    stock = dict(vars(dist.ProcessGroup))
    init()
    assert rank == 0 or dict(vars(dist.ProcessGroup)) == stock
    with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):  # On both, so neither waits.
        premul_works()
    return failures([Case("all_reduce", "SUM")]), distcompat.report().warnings


def test_a_failure_half_way_through_patching_leaves_all_ranks_stock():
    for failed, (warning,) in run(patching_breaks, 2):
        assert not failed
        assert "on rank 1: patching torch: AttributeError: renamed" in warning


def differing(rank, what):
    if rank == 2 and what == "torch":
        torch.__version__ = "2.8.0+site" if torch.__version__[:3] != "2.8" else "2.7.0"
    elif rank == 2:
        os.environ[what] = "widen"
    init()
    cases = [
        Case("reduce_scatter", "MAX"),
        Case("all_reduce", "SUM"),
        Case("reduce", "MIN", "int16"),
    ]
    assert not failures(cases)
    report = distcompat.report()
    return report.warnings, report.capabilities[0].to_dict()


@pytest.mark.parametrize("what", ["torch", "DISTCOMPAT_FORCE", "DISTCOMPAT_SKIP"])
@pytest.mark.stack_independent
def test_ranks_that_differ_are_named_and_follow_one_cautious_plan(what):
    results = run(differing, 3, what)
    assert results[0] == results[1] == results[2]
    (warning,), found = results[0]
    assert f"{what} differs" in warning
    assert "on ranks 0, 1;" in warning
    assert "on rank 2" in warning
    if what == "torch":
        rows = found["backends"][0]["verdicts"]
        assert all(
            r["fallbacks"] for r in rows if (r["collective"], r["op"]) == ("reduce_scatter", "MAX")
        )


@pytest.mark.stack_independent
@on_ranks(2)
def test_ranks_with_different_releases_of_distcompat_all_raise(rank):
    distcompat.__version__ += ".post1" * rank
    with pytest.raises(distcompat.SettingsError, match=r"post1 on rank 1"):
        init()


def after_killed_attempts(rank):
    """Each attempt leaves its keys in the one store: complete, without a rank, without rank 0."""
    store, results = launchers_store(), []
    for attempt, present in enumerate([(0, 1, 2), (0, 1), (1, 2), (0, 1, 2)]):
        if rank in present:
            consensus = StoreConsensus(store, rank, range(3), "gloo")
            try:
                timeout = 20 if len(present) == 3 else 0.5
                results.append(consensus.agree(attempt, lambda all: sorted(all.values()), timeout))
            except distcompat.MissingRanksError as error:
                results.append(error.ranks)
            consensus.close()
        store.set(f"finished {attempt} {rank}", "")
        store.wait([f"finished {attempt} {other}" for other in range(3)])
    return results


def test_keys_left_by_earlier_attempts_are_never_believed():
    assert run(after_killed_attempts, 3) == [
        [[0, 0, 0], (2,), [3, 3, 3]],
        [[0, 0, 0], (2,), (0,), [3, 3, 3]],
        [[0, 0, 0], (0,), [3, 3, 3]],
    ]


@on_ranks(2)
def test_destroy_and_init_again_on_the_same_store(rank):
    """A stand-in keeps gloo's keys under its own name, so only distcompat's keys are reused."""
    store = launchers_store()
    for attempt in range(3):
        name = f"attempt{attempt}"
        standins.register(name)
        init(name, store=store, rank=rank, world_size=2)
        assert premul_works()
        assert distcompat.capabilities().supports("all_reduce")
        dist.destroy_process_group()


@pytest.mark.parametrize("broken", ["", "check_in", "conclude"])
@on_ranks(5)
def test_mpi_agrees_through_the_group_itself_also_after_an_error_on_one_rank(rank, broken):
    """No wheel has MPI, so a stand-in takes its name, and the store is put out of reach."""
    from distcompat.probe import ordinary

    calls = []
    standins.register("notmpi", lambda call: calls.append(call.method) or call.run())
    process_groups.backends = lambda group: {"cpu": "mpi"}
    process_groups.store = None
    if broken and rank == 3:
        setattr(groups if broken == "check_in" else ordinary, broken, None)
    init("notmpi")
    assert len(calls) <= 100
    found = distcompat.capabilities()
    assert premul_works()
    assert found.supports("all_reduce", "MAX") == (not broken)
    assert len(distcompat.report().warnings) == bool(broken)


def after_gloo_has_connected(action):
    helper = dist.distributed_c10d._new_process_group_helper

    def then(*args, **kwargs):
        made = helper(*args, **kwargs)
        time.sleep(0.2)
        action()
        return made

    dist.distributed_c10d._new_process_group_helper = then


def dies_in_init(rank, victim, when):
    if rank == victim and when == "before checking in":
        after_gloo_has_connected(lambda: os._exit(9))
    elif rank == victim:
        process_groups.create_private_group = lambda *args: os._exit(9)
    with pytest.raises(distcompat.MissingRanksError, match="has died") as caught:
        init(timeout=timedelta(minutes=30))
    assert "import" not in str(caught.value)
    return caught.value.ranks


@pytest.mark.parametrize(
    ("victim", "when"),
    [(0, "before checking in"), (3, "before checking in"), (1, "after checking in")],
)
@pytest.mark.slow
def test_a_rank_that_dies_in_init_is_seen_long_before_the_timeout(victim, when):
    results = run(dies_in_init, 4, victim, when, lost=[victim], deadline=25)
    assert results == [None if rank == victim else (victim,) for rank in range(4)]


def store_host_freezes(rank, port):
    if rank == 0:
        after_gloo_has_connected(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    store = dist.TCPStore("127.0.0.1", port, 2, is_master=rank == 0)
    with pytest.raises(distcompat.MissingRanksError, match="has frozen"):
        init(store=store, rank=rank, world_size=2, timeout=timedelta(seconds=2))


def test_a_frozen_store_host_does_not_outlast_the_timeout():
    run(store_host_freezes, 2, free_port(), lost=[0], deadline=25)


def interrupted(rank, absent):
    if rank == absent:
        return init(on=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    after_gloo_has_connected(threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start)
    with pytest.raises(KeyboardInterrupt):
        init(timeout=timedelta(minutes=30))
    return True


@pytest.mark.parametrize("absent", [0, 2])
def test_ctrl_c_works_on_every_rank_that_waits(absent):
    assert run(interrupted, 3, absent, deadline=25) == [rank != absent or None for rank in range(3)]


@pytest.mark.parametrize("slow", [1, 0])
@on_ranks(2, deadline=40)
def test_a_missing_rank_is_named_again_and_again_while_the_others_wait(rank, slow):
    store_consensus._LOOK_EVERY, store_consensus._FIRST_REMINDER = 0.1, 0.4
    log = captured_log()
    init(on=False)
    if rank == slow:
        launchers_store().wait(["reminded twice"])
    else:
        store = launchers_store()
        handler = logging.Handler()
        handler.emit = lambda record: len(log) > 1 and store.set("reminded twice", "")
        logging.getLogger("distcompat").addHandler(handler)
    distcompat.install()
    assert premul_works()
    said = {text.split(" to join")[0] for level, text in log if level == "WARNING"}
    assert said == (set() if rank == slow else {f"distcompat: still waiting for rank {slow}"})


@needs_torch(2, 8)
@on_ranks(2, env={"TORCH_GLOO_LAZY_INIT": "1"})
def test_with_lazy_init_the_ranks_may_be_further_apart_than_the_timeout(rank):
    store = launchers_store()
    time.sleep(4 * rank)
    init(store=store, rank=rank, world_size=2, timeout=timedelta(seconds=2))
    assert premul_works()


@on_ranks(2)
def test_waiting_for_a_late_rank_is_no_call_that_the_debug_mode_counts(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    init(on=False)
    time.sleep(3 * rank)  # Long enough for rank 0 to look for dead ranks.
    distcompat.install()
    assert premul_works()
