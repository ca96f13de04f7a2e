"""Training on torch's real ProcessGroupNCCL: the right gradients, at no more cost than stock's."""

import copy
import re

import fakecuda
import on_nccl
import pytest
import titan_jobs
import torch
import torch.distributed as dist
from on_nccl import mesh_of, run, start
from ranks import TORCH, needs_torch
from torch import nn

import distcompat

pytestmark = on_nccl.marks

SIZE, STEPS = 4, 3


def reference():
    """Return a model on the CPU with the gradients of every rank's batch, and those batches."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(SIZE)))
    batches, on_the_gpu = torch.randn(SIZE, 4, 8), copy.deepcopy(model).cuda()
    model(batches).square().mean().backward()
    return model, on_the_gpu, batches.cuda()


def ddp(model, batches):
    wrapped = nn.parallel.DistributedDataParallel(model)
    return lambda: wrapped(batches[dist.get_rank()]).square().mean().backward()


def fsdp2(model, batches, shape=(SIZE,), factor=None, dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, scale = mesh_of(*shape), (factor or SIZE) / SIZE
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype))
        if factor:
            module.set_gradient_divide_factor(factor)
    return lambda: (scale * model(batches[dist.get_rank()]).square().mean()).backward()


def tensor_parallel(model, batches):
    from torch.distributed.tensor import parallel

    styles, mesh = [parallel.ColwiseParallel, parallel.RowwiseParallel], mesh_of(SIZE)
    for index, (linear, _) in enumerate(model):
        parallel.parallelize_module(linear, mesh, styles[index % 2]())
    return lambda: model(batches.flatten(0, 1)).square().mean().backward()


def pipeline(model, batches):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, whole = dist.get_rank(), batches.flatten(0, 1)
    stage = PipelineStage(model[rank], rank, SIZE, whole.device)
    schedule = Schedule1F1B(stage, SIZE, nn.functional.mse_loss)
    target = {"target": torch.zeros_like(whole)} if rank == SIZE - 1 else {}
    return lambda: schedule.step(*[whole][: rank == 0], **target)


WAYS = {
    "DDP": (ddp, {}),
    "FSDP2": (fsdp2, {}),
    "FSDP2 with a divide factor": (fsdp2, {"factor": 8.0}),
    "FSDP2 with a divide factor in bfloat16": (fsdp2, {"factor": 8.0, "dtype": torch.bfloat16}),
    "HSDP": (fsdp2, {"shape": (2, 2)}),
    "HSDP with a divide factor": (fsdp2, {"shape": (2, 2), "factor": 8.0}),
    "tensor parallelism": (tensor_parallel, {}),
    "pipelining": (pipeline, {}),
}


def train(name):
    """Return whether the gradients are right, and the last step's NCCL calls and host syncs."""
    prepare, keywords = WAYS[name]
    single, model, batches = reference()
    step = prepare(model, batches, **keywords)
    for _ in range(STEPS):
        torch.cuda.synchronize()  # Stock FSDP2 may reuse a freed gradient before its last reader.
        model.zero_grad()
        before = fakecuda.counts()
        step()
        counts = fakecuda.counts() - before
    if prepare is pipeline:
        single, model = single[dist.get_rank()], model[dist.get_rank()]
    errors = []
    for ours, right in zip(model.parameters(), single.parameters(), strict=True):
        grad = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        errors.append((grad.cpu() - right.grad).norm() / right.grad.norm())
    is_right = bool(max(errors) < (3e-2 if "dtype" in keywords else 1e-5))
    return is_right, fakecuda.nccl_calls(counts), fakecuda.host_syncs(counts)


def every_way(rank, on, names):
    start(rank, on=on, device_set="device_id" if TORCH >= (2, 6) else "before init")
    found = {name: train(name) for name in names}
    assert not distcompat.report().warnings
    return found


@pytest.fixture(scope="module")
def trained():
    """By rank and name: the results on stock torch, and with distcompat."""
    names = list(WAYS) if TORCH >= (2, 8) else ["DDP"]
    # Torch 2.8 refuses this, which would leave the group unusable.
    on_stock = [name for name in names if TORCH >= (2, 9) or "bfloat16" not in name]
    stock, ours = run(every_way, SIZE, False, on_stock), run(every_way, SIZE, True, names)
    return list(zip(stock, ours, strict=True))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "DDP" else needs_torch(2, 8)) for name in WAYS]
)
def test_the_gradients_are_right_and_a_step_has_no_more_calls_or_syncs_than_stocks(trained, name):
    for stock, ours in trained:
        is_right, calls, syncs = ours[name]
        _, stocks_calls, stocks_syncs = stock.get(name, stock["DDP" if name == "DDP" else "FSDP2"])
        assert is_right
        assert 0 < calls <= stocks_calls and syncs <= stocks_syncs


@pytest.mark.skipif(not (2, 9) <= TORCH < (2, 14), reason="nccl-bf16-premul-sum-zeros")
def test_stocks_gradients_are_wrong_with_a_divide_factor_in_bfloat16(trained):
    wrong = {name for stock, _ in trained for name, (is_right, *_) in stock.items() if not is_right}
    assert wrong == {"FSDP2 with a divide factor in bfloat16"}


def last_step(output):
    """Return the NCCL calls and host syncs between torchtitan's last two optimizer steps."""
    *_, earlier, later = re.findall(r"NCCL calls: (\d+), syncs: (\d+)", output)
    return [int(b) - int(a) for a, b in zip(earlier, later, strict=True)]


def test_torchtitan_trains_as_on_stock(tmp_path):
    layout = titan_jobs.TRIED[-1]
    found = titan_jobs.train(tmp_path, [(layout, "stock"), (layout, "flag")])
    stock, ours = found[f"{layout} stock"], found[f"{layout} flag"]
    assert len(titan_jobs.metrics(ours)) == 3
    assert titan_jobs.metrics(ours) == titan_jobs.metrics(stock)
    assert "distcompat: nccl on cuda has gaps" in ours[0][1]
    for (_, theirs), (_, output) in zip(stock, ours, strict=True):
        assert last_step(output) == last_step(theirs)
        assert not re.findall(r"\[fakecuda rank \d+\] [A-Z]+:.*", output)
