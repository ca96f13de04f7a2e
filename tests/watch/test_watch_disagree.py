"""Ranks that disagree, in jobs that raise nothing on stock torch."""

import os
import time

import on_nccl
import pytest
import ranks
import torch
import torch.distributed as dist
import watched
from ranks import needs_torch
from torch.nn.parallel import DistributedDataParallel
from watched import line_of, side

import distcompat

pytestmark = pytest.mark.stacks("2.1", "2.6", "2.16")

FAST = {"DISTCOMPAT_PROBE": "0"}


def each_in_a_new_world(rank, cases):
    """Return for each case the findings, and what ``check()`` has raised."""
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    size, outcomes = int(os.environ["WORLD_SIZE"]), {}
    for case in cases:
        distcompat.uninstall()
        ranks.init(store=dist.PrefixStore(case.__name__, store), rank=rank, world_size=size)
        torch.manual_seed(0)
        kept, error = case(rank), None
        try:
            distcompat.check()
        except distcompat.MismatchError as raised:
            error = raised.ranks, str(raised)
        outcomes[case] = distcompat.report().findings, error
        dist.destroy_process_group()
        del kept
    return outcomes


def another_op(rank):
    for step in range(300):
        dist.all_reduce(
            torch.ones(2), dist.ReduceOp.MAX if (rank, step) == (2, 7) else dist.ReduceOp.SUM
        )


def another_dtype(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))


def a_longer_recv(rank):
    for size in (2, 3, 4):
        if rank == 0:
            dist.send(torch.ones(size), 2)
        if rank == 2:
            dist.recv(torch.ones(5 if size == 3 else size), 0)


def reduce(value):
    dist.all_reduce(value)


def swapped_in_a_table(rank):
    loss, accuracy = torch.ones(1), torch.ones(1)
    calls = [lambda: dist.all_reduce(loss), lambda: dist.all_reduce(accuracy)]
    for call in calls[:: -1 if rank == 2 else 1]:
        call()


def swapped_through_a_helper(rank):
    loss, accuracy = torch.ones(1), torch.ones(1)
    if rank == 2:
        reduce(accuracy)
        reduce(loss)
    else:
        reduce(loss)
        reduce(accuracy)


def train(rank, model, forward=None, steps=4, meddle=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    dtype = next(model.parameters()).dtype
    for step in range(steps):
        optimizer.zero_grad()
        inputs = torch.full((2, 4), 1.0 + (rank == 2), dtype=dtype)
        torch.nn.functional.cross_entropy(
            (forward or model)(inputs), torch.tensor([0, 1])
        ).backward()
        optimizer.step()
        meddle(step)
    return model, optimizer


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 3))


def bypassed(rank):
    model = DistributedDataParallel(network())
    with torch.no_grad():
        model(torch.ones(2, 4))  # DDP's flags are then as they are after no_sync.
    return train(rank, model, model.module)


def a_skipped_step(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(9):
        optimizer.zero_grad()
        with model.no_sync():
            model(torch.ones(2, 4)).sum().backward()
        if (rank, step) == (2, 4):
            model(torch.ones(2, 4)).sum().backward()
        else:
            optimizer.step(lambda: model(torch.ones(2, 4)).sum().backward())
    return model, optimizer


def cast_after_wrapping(rank):
    return train(rank, DistributedDataParallel(network()).double())


def changed_on_one_rank(rank):
    model = DistributedDataParallel(network())

    def meddle(step):
        model.module[0].bias.data[1] += 0.001 * ((rank, step) == (2, 70))

    return train(rank, model, steps=140, meddle=meddle)


def never_reduced(rank):
    return train(rank, network(), steps=12)


def different_seeds(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    torch.manual_seed(rank == 2)
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    return train(rank, fully_shard(network(), mesh=mesh))


def different_experts(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    class Routed(torch.nn.ModuleDict):
        def forward(self, inputs):
            return self["rare" if rank == 2 else "common"](inputs)

    model, mesh = Routed({"common": network(), "rare": network()}), init_device_mesh("cpu", (3,))
    for part in (*model.values(), model):
        fully_shard(part, mesh=mesh)
    model(torch.ones(4))


def a_slow_loader(rank):
    model = DistributedDataParallel(network())
    return train(rank, model, steps=60, meddle=lambda _: time.sleep(0.04 * (rank == 2)))


CASES = [
    another_op,
    another_dtype,
    a_longer_recv,
    swapped_in_a_table,
    swapped_through_a_helper,
    bypassed,
    a_skipped_step,
    cast_after_wrapping,
    changed_on_one_rank,
    never_reduced,
    a_slow_loader,
    *([different_seeds, different_experts] if ranks.TORCH >= (2, 8) else []),
]


def swapped_in_one_loop(rank):
    metrics = {"loss": torch.ones(1), "accuracy": torch.ones(1)}
    for name in sorted(metrics, reverse=rank == 2):
        dist.all_reduce(metrics[name])


def changed_by_a_rounding_error(rank):
    model = DistributedDataParallel(network())
    return train(rank, model, meddle=lambda _: model.module[0].bias.data.mul_(1 + 1e-7 * rank))


def changed_after_a_join(rank):
    model = DistributedDataParallel(network())
    with model.join():
        train(rank, model)
    return train(rank, model, model.module)


def a_slow_backward_pass(rank):
    model = DistributedDataParallel(network())
    model.module[0].bias.register_hook(lambda _: time.sleep(0.04 * (rank == 2)))
    return train(rank, model, steps=60)


MISSED = [
    swapped_in_one_loop,
    changed_by_a_rounding_error,
    changed_after_a_join,
    a_slow_backward_pass,
]
"""The limits that docs/disagree.md states. benchmarks/watch.py runs these."""


@pytest.fixture(scope="module")
def outcomes():
    return ranks.run(each_in_a_new_world, 3, CASES, env=FAST, deadline=180)


def the_finding(outcomes, case, finding_id, raises):
    """Every rank has the same finding, and raises alike."""
    (findings, error), *others = (outcome[case] for outcome in outcomes)
    assert all(other == (findings, error) for other in others)
    (finding,) = (one for one in findings if one.id != "slow-rank" or case is a_slow_loader)
    assert finding.id == finding_id
    assert error == ((tuple(finding.ranks), str(finding)) if raises else None)
    return finding


def test_the_first_call_with_another_op_and_the_minority(outcomes):
    finding = the_finding(outcomes, another_op, "calls-differ", raises=True)
    assert finding.ranks == [2] and "at its call 8." in str(finding)
    assert side(str(finding), "rank 2").startswith("all_reduce MAX of 2 float32")


def test_another_dtype_of_the_same_size(outcomes):
    finding = the_finding(outcomes, another_dtype, "calls-differ", raises=True)
    assert side(str(finding), "rank 2").startswith("all_reduce SUM of 4 int32")


def test_a_recv_of_another_size_than_its_send(outcomes):
    found = str(the_finding(outcomes, a_longer_recv, "calls-differ", raises=True))
    assert "at message 2 from rank 0 to rank 2" in found
    assert side(found, "rank 0").startswith("send of 3") and "recv of 5" in side(found, "rank 2")


@pytest.mark.parametrize("case", [swapped_in_a_table, swapped_through_a_helper])
def test_two_metrics_in_two_orders(outcomes, case):
    finding = the_finding(outcomes, case, "call-sites-differ", raises=False)
    first, second = side(str(finding), "rank 2").split("; then ")
    assert finding.ranks == [2] and "accuracy" in first and "loss" in second


@needs_torch(2, 8)
def test_fsdp2_ranks_that_gather_different_modules(outcomes):
    found = str(the_finding(outcomes, different_experts, "call-sites-differ", raises=False))
    assert "for rare" in side(found, "rank 2") and "for common" in side(found, "ranks 0, 1")


@pytest.mark.parametrize(
    ("case", "summary", "cause"),
    [
        (bypassed, "0.weight differs between its replicas after 1 step", ".module"),
        (a_skipped_step, "0.weight differs between its replicas after", "skipped"),
        (cast_after_wrapping, "0.weight differs between its replicas after 1 step", "cast"),
        (changed_on_one_rank, "0.bias differs between its replicas after 128 steps.", "some ranks"),
        pytest.param(different_seeds, "0.weight differs", "seeds", marks=needs_torch(2, 8)),
    ],
)
def test_replicas_that_differ(outcomes, case, summary, cause):
    finding = the_finding(outcomes, case, "replicas-differ", raises=True)
    assert finding.ranks == [2] and summary in finding.lines[0] and cause in finding.lines[-1]


def test_optimizers_with_nothing_reduced(outcomes):
    found = str(the_finding(outcomes, never_reduced, "replicas-differ", raises=False))
    assert line_of(train, "optimizer.step") in side(found, "ranks 0-2")


def test_a_slow_rank_and_the_line_at_which_it_is_late(outcomes):
    finding = the_finding(outcomes, a_slow_loader, "slow-rank", raises=False)
    assert finding.ranks == [2] and line_of(train, "(forward or model)") in side(
        str(finding), "rank 2"
    )


def drift_and_mend(rank):
    ranks.init()
    model, _ = kept = bypassed(2 * rank)
    for _ in range(2):
        with pytest.raises(distcompat.MismatchError):
            distcompat.check()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    distcompat.check()
    assert distcompat.report().to_dict()["waiting"] and kept


@pytest.mark.slow
def test_check_raises_for_as_long_as_the_replicas_differ():
    watched.only(watched.run(drift_and_mend, 2, env=FAST), "replicas-differ")


def slow_on_another_host(rank):
    ranks.on_hosts(rank, 1)
    monotonic = time.monotonic
    time.monotonic = lambda: monotonic() + 12345.678 * rank
    ranks.init()
    for _ in range(150):
        time.sleep(0.01 + 0.06 * (rank == 0))
        dist.all_reduce(torch.ones(1))
    distcompat.check()
    assert distcompat.report().waiting[0].rank == 0


@pytest.mark.slow
def test_a_slow_rank_among_hosts_whose_clocks_differ():
    found = watched.only(watched.run(slow_on_another_host, 2, env=FAST), "slow-rank")
    assert "rank 0 (node0): late" in found


def one_check_alone(rank):
    ranks.init()
    if rank == 1:
        distcompat.check()
        assert "Not every rank came to distcompat.check()" in distcompat.report().warnings[-1]
    dist.barrier()


@pytest.mark.slow
def test_a_check_on_one_rank_gives_up_with_a_warning():
    assert watched.run(one_check_alone, 2, env=FAST | {"DISTCOMPAT_TIMEOUT": "3"}) == []


def one_call(rank):
    ranks.init()
    another_dtype(2 * rank)
    dist.destroy_process_group()


def test_a_job_of_one_call_is_judged_before_its_group_is_destroyed():
    watched.only(watched.run(one_call, 2, env=FAST), "calls-differ")


def drift_on_a_gpu(rank):
    on_nccl.start(rank)
    model = DistributedDataParallel(network().cuda())
    optimizer, inputs = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        torch.full((4,), rank).float().cuda(),
    )
    torch.cuda.set_sync_debug_mode("error")
    while not distcompat.report().findings:
        model.module(inputs).sum().backward()
        optimizer.step()
        time.sleep(0.02)


@pytest.mark.parametrize("_", [pytest.param("nccl", marks=on_nccl.marks)])
def test_replicas_on_a_gpu_are_compared_with_no_sync(_):
    messages = watched.run(drift_on_a_gpu, 2, on=on_nccl)
    assert "0.weight differs" in watched.only(messages, "replicas-differ")
