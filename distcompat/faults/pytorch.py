"""The faults of torch's own layers above the backend."""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Condition, Evidence, Fault, Span
from distcompat.plan.cells import BITWISE, Op
from distcompat.plan.fallback_names import Fallback

_ISSUES = "https://github.com/pytorch/pytorch/issues"
_DISTRIBUTED = "https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed"

FAULTS = (
    Fault(
        id="fsdp2-double-division",
        symptom="With one-rank shards (size-1 FSDP, HSDP Nx1, FSDP-based replicate) and a divide "
        "factor other than 1, FSDP2 divides the gradients twice if SUM is forced or they are "
        "float16.",
        versions=(Span(Component.TORCH, "2.10", "2.16"),),
        cure="Upgrade to torch 2.16, or set the factor to 1 and scale the loss.",
        link="https://github.com/pytorch/pytorch/blob/v2.10.0/torch/distributed/fsdp/_fully_shard/"
        "_fsdp_collectives.py",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.FSDP2_DIVIDE_ONCE,
    ),
    Fault(
        id="no-backend-for-cpu-tensors",
        symptom="A collective on a CPU tensor fails, as in gradient clipping with CPU offload.",
        errors=("No backend type associated with device type cpu",),
        backends=("nccl", "xccl"),
        when=Condition.CPU_TENSORS,
        cure="Add gloo for the CPU: backend='cpu:gloo,cuda:nccl' or 'cpu:gloo,xpu:xccl'.",
        link="https://github.com/meta-pytorch/torchtune/issues/1977",
        evidence=Evidence.REPORT,
        patch=Fallback.VIA_ACCELERATOR,
    ),
    Fault(
        id="nn-functional-subgroup-ranks",
        symptom="On a subgroup, torch.distributed.nn.functional takes the group's ranks for global "
        "ones. broadcast's gradient is silently zero (fixed by torch 2.16), and gather, scatter "
        "and, on gloo, all_gather's backward raise.",
        when=Condition.NN_FUNCTIONAL,
        cure="Use torch.distributed._functional_collectives.",
        link=f"{_DISTRIBUTED}/nn/functional.py",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.AUTOGRAD_SUBGROUPS,
    ),
    Fault(
        id="functional-avg-no-backward",
        symptom="A functional all-reduce or reduce-scatter with avg has no backward.",
        errors=("backward only supports 'sum' reduction, got 'avg'",),
        versions=(Span(Component.TORCH, "2.11", "2.16"),),
        cure="Upgrade to torch 2.16, or use sum and divide.",
        link=f"{_DISTRIBUTED}/_functional_collectives.py",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.AUTOGRAD_BACKWARD,
    ),
    Fault(
        id="functional-gather-negative-dim",
        symptom="A functional all-gather along a negative dim, of a tensor whose first dim is 1, "
        "raises that a shape is invalid, or silently returns the values in the wrong order.",
        versions=(Span(Component.TORCH, "2.11", "2.16"),),
        cure="Upgrade to torch 2.16, or count gather_dim from the front.",
        link=f"{_ISSUES}/194856",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.FUNCTIONAL_GATHER_DIM,
    ),
    Fault(
        id="ddp-debug-detail-crash",
        symptom="Building a DistributedDataParallel model ends in a segmentation fault. Its logger "
        "takes torch's debug wrapper for the gloo group inside it.",
        backends=("gloo",),
        versions=(Span(Component.TORCH, "2.8"),),
        when=Condition.SETTING,
        setting="TORCH_DISTRIBUTED_DEBUG=DETAIL is set",
        cure="Set TORCH_DISTRIBUTED_DEBUG=INFO, which does not compare the ranks' calls.",
        link="https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/distributed/c10d/"
        "logger.cpp",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.DDP_DEBUG_RELAY,
        silent=False,
    ),
    Fault(
        id="dtensor-uneven-mean",
        symptom="The mean of a DTensor whose shards differ in size is the mean of the shards' "
        "means.",
        versions=(Span(Component.TORCH, "2.4", "2.10"),),
        cure="Upgrade to torch 2.10, or divide the sum by numel().",
        link=f"{_ISSUES}/162692",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="dtensor-norm-of-partial",
        symptom="The norm of a Partial DTensor is the sum of the ranks' norms.",
        versions=(Span(Component.TORCH, "2.4", "2.10"),),
        cure="Upgrade to torch 2.10, or redistribute to Replicate first.",
        link=f"{_ISSUES}/159856",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="dtensor-partial-plus-scalar",
        symptom="A number that is added to a Partial DTensor is added once for each rank.",
        versions=(Span(Component.TORCH, "2.4", "2.13"),),
        cure="Upgrade to torch 2.13, or redistribute to Replicate first.",
        link=f"{_ISSUES}/149768",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="fsdp1-hybrid-shard-never-syncs",
        symptom="FSDP1 with HYBRID_SHARD on a mesh of shape (n, 1) never reduces its gradients "
        "across the n replicas.",
        versions=(Span(Component.TORCH, "2.2"),),
        cure="Use NO_SHARD or DDP there, or FSDP2.",
        link=f"{_ISSUES}/154888",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="tmpdir-too-long",
        symptom="Data loaders cannot open their sockets under a long TMPDIR, such as mpiexec sets "
        "on Aurora.",
        errors=("AF_UNIX path too long",),
        when=Condition.SETTING,
        setting="TMPDIR is over 75 characters long",
        cure="Set TMPDIR=/tmp.",
        link="https://github.com/argonne-lcf/user-guides/blob/main/docs/aurora/known-issues.md",
        evidence=Evidence.REPORT,
    ),
    Fault(
        id="threaded-fails-on-one-rank",
        symptom="torch's threaded backend for tests computes on rank 0 alone. So what torch cannot "
        "compute, such as an integer mean, raises there and hangs the other threads.",
        backends=("threaded",),
        cure=cures.WIDEN,
        link="https://github.com/pytorch/pytorch/blob/main/torch/testing/_internal/distributed/"
        "multi_threaded_pg.py",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: (
            (cell.op is Op.AVG and coverage.is_integer(cell))
            or (cell.op is not None and cell.dtype not in (*coverage.COMMON_DTYPES, "int16"))
        ),
        silent=False,
    ),
    Fault(
        id="torchcomms-bitwise-ops-as-sum",
        symptom="Through torchcomms from before April 2026, BAND, BOR and BXOR return the SUM.",
        backends=("nccl", "ncclx", "rccl", "rcclx"),
        versions=(Span(Component.TORCHCOMMS),),
        cure=cures.GATHER,
        link="https://github.com/meta-pytorch/torchcomms/pull/2082",
        evidence=Evidence.REPORT,
        covers=coverage.ops(*BITWISE),
    ),
)
