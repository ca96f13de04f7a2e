"""The layers above the collectives: autograd's, the functional ones, and the Work of gloo."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import TORCH, init, needs_torch, premul, run

import distcompat
from distcompat.faults import catalogue
from distcompat.faults.fault import Situation

pytestmark = pytest.mark.stacks("all")


def attempt(call):
    try:
        return call()
    except Exception as error:
        return type(error)


def gradient(call, value=1.0):
    """The result, and the gradient of its sum times ``rank + 1``."""
    tensor = torch.full((6,), value, requires_grad=True)
    result = call(tensor)
    (result.sum() * (dist.get_rank() + 1)).backward()
    return result[0].item(), tensor.grad[0].item()


def on_a_subgroup(rank, on):
    import torch.distributed.nn.functional as nn

    init(on=on)
    pair = dist.new_group([1, 2])
    if rank == 0:
        return None
    calls = {
        "broadcast": lambda x: nn.broadcast(x, 1, pair),
        "reduce": lambda x: nn.reduce(x, 2, group=pair),
        "all_gather": lambda x: torch.cat(nn.all_gather(x, pair)),
        "gather": lambda x: torch.cat(nn.gather(x, 2, pair)),
        "scatter": lambda x: nn.scatter([x, 2 * x], 2, pair),
        "all_to_all": lambda x: torch.cat(
            nn.all_to_all([torch.empty(6), torch.empty(6)], [x, 2 * x], pair)
        ),
        "base": lambda x: nn._all_gather_base(torch.empty(12), x, pair),
    }
    chosen = calls if on else ["broadcast", "all_gather"]
    return {name: attempt(lambda n=name: gradient(calls[n], float(rank))) for name in chosen}


def test_autograds_collectives_on_a_subgroup():
    _, first, second = run(on_a_subgroup, 3, True)
    assert {name: (first[name], second[name]) for name in first if name != "reduce"} == {
        "broadcast": ((1, 5), (1, 0)),
        "all_gather": ((1, 5), (1, 5)),
        "gather": ((0, 3), (1, 3)),
        "scatter": ((2, 0), (4, 8)),
        "all_to_all": ((1, 8), (2, 8)),
        "base": ((1, 5), (1, 5)),
    }
    assert (first["reduce"][1], second["reduce"]) == (3, (3, 3))
    stock = run(on_a_subgroup, 3, False, lost=[2])[1]
    assert stock["broadcast"] == ((1, 0) if (2, 1) < TORCH < (2, 16) else (1, 5))
    assert issubclass(stock["all_gather"], Exception)


def functional(rank, on):
    init(on=on)
    import torch.distributed._functional_collectives as funcol

    world, own = dist.group.WORLD, premul(float(rank + 1))
    calls = {
        "avg": lambda x: funcol.all_reduce(x, "avg", world),
        "scatter avg": lambda x: funcol.reduce_scatter_tensor(x, "avg", 0, world),
        "premul": lambda x: funcol.all_reduce(x, own, world),
        "max": lambda x: funcol.all_reduce(x, dist.ReduceOp.MAX, world),
    }
    plain = torch.full((6,), rank + 1.0)
    forward = {name: attempt(lambda c=call: c(plain)[0].item()) for name, call in calls.items()}
    assert not hasattr(own, "lower")  # A script may tell an op from a string by that.
    if TORCH != (2, 13):
        return forward, None
    compiled = torch.compile(calls["avg"], backend="aot_eager", fullgraph=True)
    calls |= {"compiled": compiled} if on else {}
    return forward, {name: attempt(lambda c=call: gradient(c)[1]) for name, call in calls.items()}


@needs_torch(2, 3)
def test_functional_collectives_take_op_objects_and_avg_has_a_backward():
    for rank, (forward, backward) in enumerate(run(functional, 3, True)):
        assert forward == {"avg": 2, "scatter avg": 2, "premul": 1 + 4 + 9, "max": 3}
        if backward:
            assert backward.pop("max") is RuntimeError
            wanted = {"avg": 2, "scatter avg": 1 / 3, "premul": 6 * (rank + 1), "compiled": 2}
            assert backward == pytest.approx(wanted)
    forward, backward = run(functional, 3, False)[0]
    assert issubclass(forward["premul"], Exception)
    assert backward is None or backward["avg"] is RuntimeError


def gloos_work(rank, on):
    init(on=on)

    def scatter():
        output = torch.zeros(1)
        return output, dist.reduce_scatter_tensor(output, torch.ones(2), async_op=True)

    def by_future():
        output, work = scatter()
        work.get_future().wait()
        return output.item()

    def by_polling():
        output, work = scatter()
        while not work.is_completed():
            time.sleep(0.001)
        return output.item()

    def mean():
        tensor = torch.full((3,), 40000, dtype=torch.float16)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        return tensor[0].item()

    def in_inference_mode():
        with torch.inference_mode():
            parts, objects = [torch.zeros(1), torch.zeros(1)], [None, None]
            dist.all_gather(parts, torch.tensor([rank + 1.0]))
            dist.all_gather_object(objects, rank)
        return [part.item() for part in parts], objects

    def polled_in(mode, output):
        with mode():
            output = output()
            dist.reduce_scatter_tensor(output, torch.ones(2), async_op=True).wait(
                timedelta(seconds=30)
            )
        return output.item()

    if on:
        assert polled_in(torch.inference_mode, lambda: torch.zeros(1)) == 2
        assert polled_in(torch.no_grad, lambda: torch.zeros(1, requires_grad=True)) == 2
    found = [attempt(call) for call in (by_future, mean, in_inference_mode)]
    if on:
        verdict = distcompat.capabilities().verdict("all_reduce", "AVG", torch.float16)
        found += [by_polling(), verdict.is_gap, verdict.evidence]
    return found


def test_a_reduce_scatters_future_a_large_float16_mean_and_inference_mode():
    assert run(gloos_work, 2, True) == [[2, 40000, ([1, 2], [0, 1]), 2, True, "tried"]] * 2
    future, mean, gathered = run(gloos_work, 2, False)[0]
    assert future is RuntimeError and mean != 40000
    assert (gathered is RuntimeError) == (TORCH < (2, 6))


def torchs_own_arithmetic(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    init()
    mesh = init_device_mesh("cpu", (3,))
    mean = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).mean()
    parts = torch.tensor([[3.0, 0], [0, 4], [0, 0]])
    norm = DTensor.from_local(parts[rank], mesh, [Partial()]).norm()
    shifted = distribute_tensor(torch.ones(3), mesh, [Shard(0)]).sum() + 10
    model = FullyShardedDataParallel(
        torch.nn.Linear(1, 1, bias=False),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard")),
        device_id=torch.device("cpu"),
    )
    model(torch.full((1, 1), float(rank))).sum().backward()
    return {
        "dtensor-uneven-mean": mean.full_tensor().item() != 1.5,
        "dtensor-norm-of-partial": norm.full_tensor().item() != 5,
        "dtensor-partial-plus-scalar": shifted.full_tensor().item() != 13,
        "fsdp1-hybrid-shard-never-syncs": next(model.parameters()).grad.item() != 1,
    }


@needs_torch(2, 6)
def test_the_catalogue_lists_torchs_own_arithmetic_on_just_the_versions_that_have_it():
    here = Situation("gloo", "cpu", {"torch": torch.__version__})
    found = run(torchs_own_arithmetic, 3)[0]
    assert found == {name: catalogue.BY_ID[name].affects(here) for name in found}
