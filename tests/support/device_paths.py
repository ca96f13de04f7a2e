"""The ways in which a program on an accelerator reaches a collective. Each runs on two ranks."""

import copy

import on_device
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from on_device import DEVICE, on_it
from ranks import premul
from torch import nn
from torch.nn.parallel import DistributedDataParallel

AVG = dist.ReduceOp.AVG


def waited_for_on_other_streams(rank):
    module = getattr(torch, DEVICE)
    for way in ("wait", "poll", "future", "synchronize"):
        whole, part = on_it([2, 4], torch.int16) * (rank + 1), on_it([[0, 9]], torch.int16)[:, 0]
        work = dist.reduce_scatter_tensor(part, whole, AVG, async_op=True)
        del whole  # The fallback must keep its memory from being used again.
        with module.stream(module.Stream()):
            if way == "future":
                work.get_future().wait()
            elif way == "synchronize" and on_device.REAL_BACKEND != "gloo":
                module.synchronize()
            elif way == "poll":
                while not work.is_completed():
                    pass
            else:
                work.wait()
            assert part.tolist() == [3 + 3 * rank]


def direct_methods(rank):
    group, mine = dist.group.WORLD, on_it([rank + 1], torch.int16)
    group.allreduce(mine).wait()
    group.allreduce([mine], dist.ReduceOp.BOR).wait()
    assert mine.item() == 3


def functional(rank):
    group, mine = dist.group.WORLD, on_it([2, 4], torch.int16) * (rank + 1)
    assert (funcol.all_reduce(mine, "avg", group) + 0).tolist() == [3, 6]
    assert (funcol.all_gather_tensor(mine, 0, group) + 0).tolist() == [2, 4, 4, 8]
    assert (funcol.reduce_scatter_tensor(mine, "max", 0, group) + 0).tolist() == [4 + 4 * rank]
    matrix, ops = on_it([[rank + 1.0] * 2] * 2), torch.ops._c10d_functional
    ops.wait_tensor(ops.all_reduce_(matrix[:, 0] if rank else matrix[0], "sum", group.group_name))
    assert matrix.tolist() == [[[3, 3], [1, 1]], [[3, 2], [3, 2]]][rank]


def dtensor(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = init_device_mesh(DEVICE, (2,))
    partial = DTensor.from_local(on_it([2, 4], torch.int16) * (rank + 1), mesh, [Partial("avg")])
    assert partial.redistribute(mesh, [Shard(0)]).full_tensor().tolist() == [3, 6]


def compiled(rank):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(tensor):
        return funcol.all_reduce(tensor + 1, "avg", dist.group.WORLD) * 2

    for _ in range(2):
        assert step(on_it([4 * rank], torch.int16)).tolist() == [6]


def coalesced(rank):
    parts = [on_it([0], torch.int16) for _ in range(2)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for part in parts:
            dist.reduce_scatter_tensor(part, on_it([2, 4], torch.int16) * (rank + 1), AVG)
    manager.wait()
    assert [part.item() for part in parts] == [3 + 3 * rank] * 2


def ddp(rank):
    def scaled(state, bucket):
        work = dist.all_reduce(bucket.buffer(), premul(0.5), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    for hook in (None, scaled):
        torch.manual_seed(0)
        single, batch = nn.Linear(4, 3).to(DEVICE), torch.randn(2, 5, 4).to(DEVICE)
        model = copy.deepcopy(single)
        model.register_buffer("steps", on_it([7 + rank], torch.int16))
        wrapped = DistributedDataParallel(model)
        if hook:
            wrapped.register_comm_hook(None, hook)
        for _ in range(3):
            (single(batch).square().sum() / 2).backward()
            wrapped(batch[rank]).square().sum().backward()
        assert model.steps.item() == 7
        torch.testing.assert_close(model.weight.grad.cpu(), single.weight.grad.cpu())


PATHS = [waited_for_on_other_streams, direct_methods, functional, dtensor, compiled, coalesced, ddp]


def plain(rank):
    dist.all_reduce(tensor := on_it([1.0]))
    return tensor.item() == 2
