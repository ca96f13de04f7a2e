"""Jobs that hang, on gloo, on the test accelerator and on torch's ProcessGroupNCCL."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import on_device
import on_nccl
import pytest
import ranks
import torch
import torch.distributed as dist
import watched
from torch.nn.parallel import DistributedDataParallel
from watched import QUICK, line_of, only, side

import distcompat

STACKS = [
    "gloo",
    pytest.param("sim", marks=[*on_device.simulated, pytest.mark.slow]),
    pytest.param("nccl", marks=on_nccl.marks),
]
slow = pytest.mark.slow


def start(rank, stack):
    """Return the device."""
    if stack == "gloo":
        ranks.init()
        return torch.device("cpu")
    if stack == "sim":
        from accelerator import transport

        transport.hangs_on_a_mismatch = True
        on_device.start(rank, "rccl healthy")
        return torch.device("sim", rank)
    on_nccl.start(rank)
    return torch.device("cuda", rank)


def hang(function, size, finding_id, stack="gloo", *args, env=(), **keywords):
    on = on_device if stack == "sim" else ranks
    env = QUICK | dict(env)
    messages = watched.run(
        function, size, stack, *args, until=finding_id, env=env, on=on, **keywords
    )
    return only(messages, finding_id)


def forever():
    time.sleep(600)


def a_branch_on_the_rank(rank, stack):
    device = start(rank, stack)
    value = torch.ones(16, device=device)
    for _ in range(3):
        dist.all_reduce(value)
    if rank == 0:
        dist.broadcast(torch.ones(1, dtype=torch.int64, device=device), 1)
    else:
        dist.all_reduce(value, dist.ReduceOp.SUM)
    value.sum().item()
    forever()


@pytest.mark.parametrize("stack", STACKS)
def test_calls_that_differ_are_shown_with_their_lines(stack):
    found = hang(a_branch_on_the_rank, 3, "calls-differ", stack)
    assert "group default_pg made different calls, at its call 4." in found
    broadcast, all_reduce = (line_of(a_branch_on_the_rank, t) for t in ("broadcast", "Op.SUM"))
    assert side(found, "rank 0") == f"broadcast of 1 int64 from rank 1, at {broadcast}"
    assert side(found, "ranks 1, 2") == f"all_reduce SUM of 16 float32, at {all_reduce}"


def a_skipped_batch(rank, stack):
    device = start(rank, stack)
    model = DistributedDataParallel(torch.nn.Linear(8, 4).to(device))
    for step in range(4):
        if rank == 0 or step < 3:
            model(torch.ones(2, 8, device=device)).sum().backward()
    if rank == 1:
        dist.broadcast(torch.ones(36, device=device), 0)
    model.module.weight.grad.sum().item()
    forever()


@pytest.mark.parametrize("stack", STACKS)
def test_ddps_own_calls_count(stack):
    found = hang(a_skipped_batch, 2, "calls-differ", stack)
    assert line_of(a_skipped_batch, "backward") in side(found, "rank 0")
    assert side(found, "rank 1").startswith("broadcast of 36 float32")


def two_lists(rank, stack):
    start(rank, stack)
    dist.new_group([0, 1, 2] if rank else [0, 1])
    forever()


@slow
def test_lists_for_new_group_that_differ():
    found = hang(two_lists, 3, "calls-differ")
    assert side(found, "rank 0").startswith("new_group of ranks 0, 1, at")
    assert side(found, "ranks 1, 2").startswith("new_group of ranks 0-2, at")


def two_groups_in_two_orders(rank, stack):
    value = torch.ones(4, device=start(rank, stack))
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for group in groups:
        dist.all_reduce(value, group=group)
    for group in groups[:: 1 if rank else -1]:
        dist.all_reduce(value, dist.ReduceOp.MAX, group)
    value.sum().item()


@pytest.mark.parametrize("stack", STACKS)
def test_a_cycle_across_groups(stack):
    found = hang(two_groups_in_two_orders, 2, "deadlock", stack)
    for who in ("rank 0", "rank 1"):
        assert line_of(two_groups_in_two_orders, "MAX") in side(found, who)


def all_receive_first(rank, stack):
    value = torch.ones(4, device=start(rank, stack))
    if rank == 3:
        dist.barrier()
    dist.recv(value, (rank + 1) % 3)
    value.sum().item()


@slow
def test_a_ring_of_recvs_is_named_without_its_bystander():
    found = hang(all_receive_first, 4, "deadlock")
    assert "ranks 0-2 wait for each other." in found
    assert side(found, "rank 2").startswith("waiting for rank 0 in recv of 4 float32 from rank 0")


def two_tags(rank, stack):
    value = torch.ones(4, device=start(rank, stack))
    dist.recv(value, 1, tag=7) if rank == 0 else dist.send(value, 0, tag=8)


@slow
def test_tags_that_differ():
    found = hang(two_tags, 2, "calls-differ")
    assert side(found, "rank 0").startswith("tag 7") and side(found, "rank 1").startswith("tag 8")


def load_batch():
    forever()


def a_stuck_loader(rank, stack):
    device = start(rank, stack)
    pair = dist.new_group([1, 2])
    model = DistributedDataParallel(torch.nn.Linear(8, 4).to(device))
    for step in range(4):
        if rank == 2 and step == 3:
            load_batch()
        if rank:
            dist.all_reduce(torch.ones(2, device=device), group=pair)
        loss = model(torch.ones(2, 8, device=device)).sum()
        loss.backward()
        model.module.bias.grad.sum().item()


@pytest.mark.parametrize("stack", STACKS)
def test_a_late_rank_is_found_at_the_end_of_a_chain_with_its_stack(stack):
    env, on = QUICK | {"DISTCOMPAT_STALL": "3"}, on_device if stack == "sim" else ranks
    messages = watched.run(a_stuck_loader, 3, stack, until="late-rank", env=env, on=on)
    found = only(messages, "late-rank")
    assert "for rank 2." in found
    assert side(found, "rank 2") == f"at {line_of(forever, 'sleep')}"
    assert f"{line_of(a_stuck_loader, 'load_batch')}\n    {line_of(load_batch, 'forever')}" in found
    assert "all_reduce" in side(found, "rank 0")


def late_twice_at_one_place(rank):
    ranks.init()
    for _ in range(2):
        time.sleep(3.5 * rank)
        dist.barrier()
    time.sleep(0.5)
    assert [(f.id, f.ranks) for f in distcompat.report().findings] == [("late-rank", [1])]
    assert distcompat.report().to_dict()["findings"][0]["text"] in str(distcompat.report()).replace(
        "\n  ", "\n"
    )


@slow
def test_a_late_rank_is_reported_once_and_never_ended():
    env = QUICK | {"DISTCOMPAT_WATCH": "abort", "DISTCOMPAT": "observe"}
    late, arrived = watched.run(late_twice_at_one_place, 2, env=env)
    assert late.startswith("late-rank: ") and arrived == "rank 1 has arrived."


def one_leaves(rank, stack, how):
    value = torch.ones(4, device=start(rank, stack))
    group = dist.new_group([0, 1])
    dist.all_reduce(value, group=group)
    value.sum().item()
    if rank == 0:
        dist.all_reduce(value, dist.ReduceOp.MAX, group)
        value.sum().item()
    elif how == "destroys the subgroup":
        dist.destroy_process_group(group)
    else:
        try:
            raise ValueError("no shard at https://me:hunter2@example.org/data")
        finally:
            dist.destroy_process_group()  # Its sockets stay open, since the group is still held.
            forever()
    forever()


@pytest.mark.parametrize("stack", [STACKS[0], STACKS[1]])
def test_a_rank_that_has_raised_is_named_with_its_error_and_no_secret(stack):
    found = hang(one_leaves, 2, "ended-rank", stack, "raises")
    assert "ValueError: no shard at https://" in side(found, "rank 1") and "hunter2" not in found
    assert line_of(one_leaves, "ValueError") in side(found, "rank 1")
    assert line_of(one_leaves, "MAX") in side(found, "rank 0")


@slow
def test_a_rank_that_has_destroyed_a_subgroup():
    found = hang(one_leaves, 2, "ended-rank", "gloo", "destroys the subgroup")
    assert side(found, "rank 1").startswith("has destroyed the group, after all_reduce SUM")


def one_goes_silent(rank, stack, how):
    value = torch.ones(4, device=start(rank, stack))
    dist.all_reduce(value)
    value.sum().item()
    time.sleep(1)
    if rank == 1 and how == "is busy":
        sys.setswitchinterval(600)
        while True:
            pass
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    value.sum().item()


@slow
@pytest.mark.parametrize("how", ["is stopped", "is busy"])
def test_a_rank_that_does_not_answer(how):
    found = hang(one_goes_silent, 2, "silent-rank", "gloo", how)
    assert side(found, "rank 1").startswith(how)
    assert line_of(one_goes_silent, "all_reduce(value)") in side(found, "rank 1")


def one_never_inits(rank, stack):
    if rank == 2:
        forever()
    start(rank, stack)


@slow
def test_a_hang_inside_init():
    found = hang(one_never_inits, 3, "silent-rank")
    assert side(found, "rank 2").startswith("has not reached this init_process_group")
    assert side(found, "ranks 0, 1").startswith("waiting in init_process_group")


class StuckWork(torch._C._distributed_c10d.Work):
    def wait(self, timeout=None):
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()


class StuckGroup(dist.ProcessGroup):
    def allreduce(self, tensors, options=None):
        StuckWork().wait()

    def getBackendName(self):
        return "stuck"


def a_backend_that_hangs(rank, stack):
    from distcompat.faults import catalogue
    from distcompat.faults.fault import Evidence, Fault

    facts = {"symptom": "It hangs.", "cure": "Upgrade.", "link": "", "evidence": Evidence.REPORT}
    catalogue.BY_ID["stuck-hang"] = Fault(id="stuck-hang", backends=("stuck",), hangs=True, **facts)
    dist.Backend.register_backend("stuck", lambda _, r, n, t: StuckGroup(r, n), devices=["cpu"])
    ranks.init("stuck")
    dist.all_reduce(torch.ones(4))


@slow
def test_a_call_that_all_have_made_is_the_backends_fault():
    found = hang(a_backend_that_hangs, 2, "backend-stuck")
    line = line_of(a_backend_that_hangs, "all_reduce")
    assert side(found, "ranks 0, 1").startswith(f"all_reduce SUM of 4 float32, at {line}")
    assert "Known hang stuck-hang: It hangs. Upgrade." in found


def a_timeout(rank, stack):
    start(rank, stack)
    group = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 1:
        load_batch()
    with pytest.raises(RuntimeError, match=r"(?i)timed out"):
        try:
            dist.barrier(group)
        finally:
            forever()


@slow
def test_a_timeout_before_the_stall_names_the_late_rank_too():
    found = hang(a_timeout, 2, "late-rank", env={"DISTCOMPAT_STALL": "60"})
    assert "has waited in vain for rank 1." in found
