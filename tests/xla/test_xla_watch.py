"""The watch on XLA's replicas. A graph that would hang is traced, and never run."""

import threading

import pytest
import replicas
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import watched
from on_xla import CROSSED, compiles, on_device, xla
from replicas import needs_replicas, run, values
from watched import line_of, side

import distcompat
from distcompat.api import install

pytestmark = [needs_replicas, pytest.mark.stacks("2.1", "2.9")]


def the_finding():
    """Stand still in C, as for the device. The test's deadline ends a wait in vain."""
    never, results = threading.Lock(), install.current().watched
    never.acquire()
    while not results.findings:
        never.acquire(timeout=0.5)
    (finding,) = distcompat.report().findings
    return finding


def a_step(rank, group):
    dist.all_reduce(on_device([1.0]), group=group)
    xla().all_gather(on_device([1.0]), groups=CROSSED)
    if rank == 0:  # Two spellings of one call.
        total = xla().all_reduce("sum", on_device([1.0]))
    else:
        total = funcol.all_reduce(on_device([1.0]), "sum", dist.group.WORLD)
    del total


def in_step_and_then_not(rank):
    replicas.init(rank, 4)
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    for _ in range(50):
        a_step(rank, group)
    distcompat.check()
    healthy = distcompat.report()
    dist.all_reduce(on_device([1.0]), dist.ReduceOp.AVG if rank == 2 else dist.ReduceOp.SUM)
    with pytest.raises(distcompat.MismatchError) as raised:
        distcompat.check()
    return healthy, raised.value.ranks, str(raised.value), compiles()


def test_the_replica_that_traced_another_call_is_named_with_no_compile_but_the_probes():
    for healthy, ranks, message, count in run(in_step_and_then_not, 4):
        assert (healthy.findings, list(ranks), count) == ((), [2], 1)
        assert side(message, "rank 2") == (
            f"all_reduce AVG of 1 float32, at {line_of(in_step_and_then_not, 'ReduceOp.AVG')}"
        )
        (warning,) = healthy.warnings
        assert "check() cannot check everything here. On XLA no result can be verified" in warning
        assert "DISTCOMPAT_VERIFY" not in str(healthy)


def with_other_arguments(rank, which):
    xm, tensor, ring = xla(), on_device([[1.0] * 4] * 4), [[0, 1], [1, 2], [2, 3], [3, 0]]
    xm.all_gather(tensor, -1 if rank else 1)  # Two spellings of one dimension.
    xm.collective_permute(tensor, ring[::-1] if rank else ring)
    distcompat.check()
    if which == "pairs":
        xm.collective_permute(tensor, [pair[::-1] for pair in ring] if rank == 2 else ring)
    else:
        xm.reduce_scatter("sum", tensor, 1.0, int(rank == 2), 4)
    with pytest.raises(distcompat.MismatchError) as raised:
        distcompat.check()
    return list(raised.value.ranks), side(str(raised.value), "rank 2")


@pytest.mark.parametrize(
    ("which", "words"), [("pairs", "from 0 to 3, 1 to 0"), ("dimension", "along dimension 1")]
)
def test_other_pairs_or_another_dimension_are_named(which, words):
    ranks, call = run(with_other_arguments, 4, which)[0]
    assert ranks == [2] and words in call


def only_the_master_saves(rank):
    values(xla().all_reduce("sum", on_device([1.0])))
    if rank == 0:
        xla().all_reduce("max", on_device([0.5]))
        return the_finding()
    return None


def test_replicas_that_traced_nothing_are_named_even_with_no_process_group():
    finding = run(only_the_master_saves, 4, env={"DISTCOMPAT_STALL": "1.5"})[0]
    assert (finding.id, finding.ranks) == ("ended-rank", [1, 2, 3])
    assert line_of(only_the_master_saves, '"max"') in side(str(finding), "rank 0")


def in_a_process_of_its_own(rank):
    """As on Neuron. A CPU's processes cannot meet, so each is told which replica it is."""
    import torch_xla.distributed.xla_backend  # noqa: F401

    from distcompat.xla import runtime

    distcompat.install()
    runtime.rank, runtime.size, runtime.real_size = lambda: rank, lambda: 2, lambda: 2
    dist.init_process_group("xla")
    xla().all_reduce("sum", torch.ones(2 + rank).to("xla"))
    with pytest.raises(distcompat.MismatchError):
        distcompat.check()


def test_replicas_that_are_processes_meet_in_their_groups_store():
    messages = watched.run(in_a_process_of_its_own, 2, env={"DISTCOMPAT_PROBE": "0"})
    found = watched.only(messages, "calls-differ")
    assert side(found, "rank 1").startswith("all_reduce SUM of 3 float32, at test_xla_watch.py")


def under_spmd(rank):
    import torch_xla.runtime

    torch_xla.runtime.use_spmd()
    distcompat.check()
    return distcompat.report()


def test_under_spmd_the_report_and_check_say_that_nothing_is_done():
    (report,) = run(under_spmd, 1, threads=False)
    assert "Under SPMD" in report.warnings[0] and "Under SPMD" in report.unavailable[0]
    assert "DISTCOMPAT_VERIFY" not in str(report)
