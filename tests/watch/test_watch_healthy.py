"""Correct programs, of which the watch must say nothing."""

import os
import random
import threading
import time

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import watched
from torch.nn.parallel import DistributedDataParallel

import distcompat

SIZE = 3


def one_call_from_two_branches(rank):
    mine, zeros = torch.ones(2), torch.zeros(2)
    for step in range(6):
        if (rank + step) % 2:
            dist.all_reduce(mine)
        else:
            dist.all_reduce(zeros)
    for step in range(6):
        try:
            if (rank + step) % 2:
                raise MemoryError
            dist.all_reduce(mine)
        except MemoryError:
            dist.all_reduce(zeros)
    for root in range(SIZE):
        dist.broadcast(mine, root) if rank == root else dist.broadcast(zeros, root)


class Local:
    def fetch(self):
        mine = torch.ones(2)
        dist.all_reduce(mine)


class Remote:
    def fetch(self):
        zeros = torch.zeros(2)
        dist.all_reduce(zeros)


def one_call_from_two_classes(rank):
    for owner in range(SIZE):
        (Local if owner == rank else Remote)().fetch()


def the_same_bytes_in_other_forms(rank):
    dist.broadcast(torch.ones(2, 2) if rank else torch.ones(16, dtype=torch.uint8), 0)
    parts = list(torch.empty(SIZE, 2))
    if rank:
        dist.all_gather(parts, torch.ones(2))
        dist.all_reduce(torch.ones(2), async_op=True).wait()
    else:
        dist.all_gather_into_tensor(torch.empty(SIZE * 2), torch.ones(2))
        funcol.all_reduce(torch.ones(2), "sum", dist.group.WORLD).sum()
    dist.all_gather_object([None] * SIZE, "x" * (10**rank))
    dist.all_reduce(torch.eye(3)[rank].to_sparse())


def uneven_parts(rank):
    sent, received = [rank + 1] * SIZE, list(range(1, SIZE + 1))
    dist.all_to_all_single(torch.empty(sum(received)), torch.ones(sum(sent)), received, sent)
    dist.all_gather([torch.empty(size) for size in received], torch.ones(rank + 1))


def a_refused_call_that_is_tried_again(rank):
    if rank == 1:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.empty(2)], torch.ones(2))
    dist.all_reduce(torch.ones(5))


def messages_out_of_order(rank):
    if rank == 0:
        works = [dist.isend(torch.ones(tag), 1, tag=tag) for tag in (1, 2, 3)]
        works += [dist.irecv(torch.ones(4)) for _ in range(2)]
    else:
        works = [dist.irecv(torch.ones(tag), 0, tag=tag) for tag in (3, 1, 2) if rank == 1]
        works.append(dist.isend(torch.ones(4), 0))
    for work in works:
        work.wait()
    dist.monitored_barrier()
    dist.all_reduce(torch.ones(1))


def groups_that_come_and_go(rank):
    dist.new_group([1, 2])
    for _ in range(3):
        group = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)


def steps(rank, model, optimizer=None, count=5, each=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(count):
        optimizer.zero_grad()
        each(step)
        model(torch.full((2, 4), rank + 1.0) + torch.eye(4)[:2]).square().mean().backward()
        optimizer.step()
    return model, optimizer


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    )


def accumulation_and_a_forward_pass_on_one_rank(rank):
    model = DistributedDataParallel(network(), broadcast_buffers=False)

    def accumulate(step):
        with model.no_sync():
            model(torch.rand(2, 4)).sum().backward()
        if rank == 0 and step > 1:
            model(torch.rand(2, 4))

    return steps(rank, model, each=accumulate)


def join(rank):
    models = [DistributedDataParallel(network(), find_unused_parameters=b) for b in (False, True)]
    kept = []
    for model in models:
        with model.join():
            kept.append(steps(rank, model, count=2 * rank))
        steps(rank, *kept[-1])
    return kept


def local_sgd(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

    hooked, plain = DistributedDataParallel(network()), DistributedDataParallel(network())
    own = [dist.new_group([one]) for one in range(SIZE)][rank]
    hooked.register_comm_hook(local.PostLocalSGDState(None, own, 1), local.post_localSGD_hook)
    with plain.no_sync():
        return steps(rank, plain), steps(rank, hooked)


def calls_from_callbacks(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 64))
    )
    state = power.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, power.powerSGD_hook)
    return steps(rank, model, count=40)


def zero_redundancy(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    return [
        steps(rank, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1))
        for _ in range(2)
    ]


def skipped_steps_and_nan(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if rank == 0:
        optimizer.step()  # As loading a checkpoint does, to create the optimizer's state.
    for step in range(9):
        optimizer.zero_grad()
        scale = torch.nan if (rank, step % 3) == (1, 1) else 1.0
        (model(torch.rand(2, 4)).sum() * scale).backward()
        if step > 5 or model.module[0].weight.grad.isfinite().all():
            optimizer.step()
    return model, optimizer


def frozen_and_ignored_parameters(rank):
    torch.manual_seed(rank)
    module = network()
    module[1].weight.requires_grad_(False)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["2.weight"])
    model = DistributedDataParallel(module)
    module[1].weight += rank
    return steps(rank, model)


def rounding_that_differs(rank):
    model = DistributedDataParallel(network())

    def round_otherwise(step):
        for parameter in model.parameters():
            parameter.data.mul_(1 + 1.2e-7 * rank * (-1) ** step)

    return steps(rank, model, count=20, each=round_otherwise)


def sharded_models(rank):
    if ranks.TORCH < (2, 8):
        return None
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    kept = []
    for shape in ((1, SIZE), (SIZE, 1)):
        torch.manual_seed(0)
        model, mesh = network(), init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard"))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        kept.append(steps(rank, model))
    return kept


class Unhashable(torch.optim.SGD):
    __hash__ = None


def a_step_before_the_weights_are_loaded_and_parameters_in_any_order(rank):
    if ranks.TORCH < (2, 8):
        return None
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    torch.manual_seed(rank)
    mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("copy", "shard"))
    model = fully_shard(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))), mesh=mesh)
    optimizer = Unhashable(random.Random(rank).sample(list(model.parameters()), 6), lr=0.1)
    optimizer.step()
    time.sleep(0.5)
    for parameter in model.parameters():
        dist.broadcast(parameter.to_local().detach(), 0)
    return steps(rank, model, optimizer)


def all_pause_at_once(rank):
    dist.barrier()
    work = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
    time.sleep(1.2 * float(os.environ["DISTCOMPAT_STALL"]))
    (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()


def a_listener_that_waits_for_long(rank):
    group = dist.new_group([0, 1])
    listener = threading.Thread(target=dist.recv, args=(torch.ones(1), 0, group))
    if rank == 1:
        listener.start()
        time.sleep(0.3)
    all_pause_at_once(rank)
    if rank == 0:
        dist.send(torch.ones(1), 1, group)
    if rank == 1:
        listener.join()


PROGRAMS = [
    one_call_from_two_branches,
    one_call_from_two_classes,
    the_same_bytes_in_other_forms,
    uneven_parts,
    a_refused_call_that_is_tried_again,
    messages_out_of_order,
    groups_that_come_and_go,
    accumulation_and_a_forward_pass_on_one_rank,
    join,
    local_sgd,
    calls_from_callbacks,
    zero_redundancy,
    skipped_steps_and_nan,
    frozen_and_ignored_parameters,
    rounding_that_differs,
    sharded_models,
    a_step_before_the_weights_are_loaded_and_parameters_in_any_order,
]


def run_all(rank, programs):
    ranks.init()
    for program in programs:
        kept = program(rank)
        distcompat.check()
        assert not distcompat.report().findings, program.__name__
        del kept
    # The watch has been awake throughout.
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MIN if rank else dist.ReduceOp.MAX)
    with pytest.raises(distcompat.MismatchError, match="all_reduce MIN"):
        distcompat.check()


@pytest.mark.stacks("2.1", "2.6", "2.16")
def test_correct_programs_raise_no_alarm():
    watched.only(watched.run(run_all, SIZE, PROGRAMS, deadline=180), "calls-differ")


@pytest.mark.slow
def test_pauses_raise_no_alarm():
    env, programs = {"DISTCOMPAT_STALL": "4"}, [a_listener_that_waits_for_long]
    assert len(watched.run(run_all, SIZE, programs, env=env)) == 1


def soak(rank, seed, calls):
    """Each rank makes its part of one random program, at a pace of its own."""
    shared, own = random.Random(seed), random.Random(seed + rank + 1)
    lists = [list(range(SIZE)), [0, 1], [1, 2], [0, 2], list(range(SIZE))]
    groups, works = [dist.new_group(members) for members in lists], []
    for _ in range(calls):
        members, group = shared.choice(list(zip(lists, groups, strict=True)))
        size, (root, peer) = shared.randrange(1, 9), shared.sample(members, 2)
        what = shared.choice(["all_reduce", "broadcast", "all_gather", "barrier", "send", "reduce"])
        dtype = shared.choice([torch.float32, torch.int16, torch.bfloat16])
        op = shared.choice([dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.AVG])
        tensor = (
            torch.ones(size, 2, dtype=dtype)[:, 0]
            if own.random() < 0.2
            else torch.ones(size, dtype=dtype)
        )
        given = {
            "all_reduce": (tensor, op),
            "reduce": (tensor, root, op),
            "broadcast": (tensor, root),
            "all_gather": ([torch.empty(size, dtype=dtype) for _ in members], tensor),
        }.get(what, ())
        if what == "send" and rank in (root, peer):
            works.append(
                dist.isend(tensor, peer, group) if rank == root else dist.irecv(tensor, root, group)
            )
        elif what != "send" and rank in members:
            works.append(getattr(dist, what)(*given, group=group, async_op=own.random() < 0.5))
        if own.random() < 0.01:
            time.sleep(own.random() / 20)
        while len(works) > own.randrange(4):
            if work := works.pop(0):
                work.wait()
    for work in filter(None, works):
        work.wait()


def a_random_program(rank):
    soak(
        rank, int(os.environ.get("TEST_SOAK_SEED", 0)), int(os.environ.get("TEST_SOAK_CALLS", 1500))
    )


@pytest.mark.slow
def test_a_random_program_raises_no_alarm():
    messages = watched.run(run_all, SIZE, [a_random_program], deadline=3000)
    assert len(messages) == 1
