"""The faults of gloo.

Where the release that fixed a fault is unknown, ``fixed`` is the next release that CI tests.
"""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Evidence, Fault, Span
from distcompat.plan.cells import (
    COALESCED_GATHERS,
    DTYPES,
    MAY_BE_STACKED,
    POINT_TO_POINT,
    REDUCE_SCATTERS,
    Cell,
    Collective,
    Kind,
    Op,
    TensorTrait,
)
from distcompat.plan.fallback_names import Fallback

_SOURCE = (
    "https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/ProcessGroupGloo.cpp"
)
_GLOO = ("gloo",)
_BELOW_2_8 = (Span(Component.TORCH, fixed="2.8"),)
_SINGLE_GATHERS = (Collective.ALL_GATHER_TENSOR, Collective.ALL_GATHER_TENSOR_COALESCED)


def _is_unmapped(cell: Cell) -> bool:
    """Match a call on a dtype that gloo lacks.

    Send and recv move any dtype, and torch views complex numbers as real, so those are left out.
    """
    return (
        cell.dtype is not None
        and cell.dtype not in coverage.COMMON_DTYPES
        and DTYPES[cell.dtype].kind is not Kind.COMPLEX
        and cell.collective not in POINT_TO_POINT
    )


FAULTS = (
    Fault(
        id="gloo-no-premul-sum",
        symptom="PREMUL_SUM is refused, so FSDP2 with a divide factor dies in backward.",
        errors=("Cannot use ReduceOp.PREMUL_SUM with Gloo",),
        backends=_GLOO,
        cure=cures.FORCE_SUM,
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=coverage.ops(Op.PREMUL_SUM),
        sure_on=(),
    ),
    Fault(
        id="gloo-no-reduce-scatter",
        symptom="Both reduce-scatters and all_gather_into_tensor are missing.",
        errors=(
            "ProcessGroupGloo does not support reduce_scatter",
            "Backend gloo does not support _reduce_scatter_base",
            "no support for _allgather_base in Gloo process group",
        ),
        backends=_GLOO,
        versions=(Span(Component.TORCH, fixed="2.3"),),
        cure="Upgrade to torch 2.9.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: (
            cell.collective in (*REDUCE_SCATTERS, *_SINGLE_GATHERS) and cell.dtype is not None
        ),
        sure_on=(),
    ),
    Fault(
        id="gloo-reduce-scatter-ignores-op",
        symptom="Reduce-scatter returns the SUM for every op, so FSDP2's gradients are too large "
        "by the number of shards.",
        backends=_GLOO,
        versions=(Span(Component.TORCH, "2.3", "2.9"),),
        cure="Upgrade to torch 2.9, or in FSDP2 set_force_sum_reduction_for_comms(True).",
        link="https://github.com/pytorch/pytorch/issues/162338",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.collective in REDUCE_SCATTERS and cell.op not in (None, Op.SUM),
        sure_on=(),
    ),
    Fault(
        id="gloo-no-avg",
        symptom="AVG is refused.",
        errors=("Cannot use ReduceOp.AVG with Gloo",),
        backends=_GLOO,
        versions=_BELOW_2_8,
        cure="Upgrade to torch 2.8, or use SUM and divide.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=coverage.ops(Op.AVG),
        sure_on=(),
    ),
    Fault(
        id="gloo-no-integer-avg",
        symptom="AVG on integers fails, after the tensor has been overwritten with the sum.",
        errors=("result type Float can't be cast to the desired output type",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, "2.8"),),
        cure="Use SUM, then divide.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: (
            cell.op is Op.AVG and DTYPES[str(cell.dtype)].kind in (Kind.SIGNED, Kind.UNSIGNED)
        ),
        sure_on=(),
    ),
    Fault(
        id="gloo-missing-dtypes",
        symptom="int16, float8 and the wide unsigned integers are refused.",
        errors=("Invalid scalar type",),
        backends=_GLOO,
        cure=cures.WIDEN,
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=_is_unmapped,
        sure_on=(),
    ),
    Fault(
        id="gloo-no-bfloat16",
        symptom="bfloat16 is refused.",
        errors=("Invalid scalar type",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, fixed="2.2"),),
        cure="Upgrade to torch 2.2, or reduce in float32.",
        link="https://github.com/pytorch/pytorch/issues/111131",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.dtype == "bfloat16" and cell.collective not in POINT_TO_POINT,
        sure_on=(),
    ),
    Fault(
        id="gloo-float16-sum-rounding",
        symptom="A float16 sum is off in about 1 element of 15,000, as gloo converts it by hand.",
        backends=_GLOO,
        versions=_BELOW_2_8,
        cure="Upgrade to torch 2.8, or reduce in float32.",
        link="https://github.com/pytorch/pytorch/issues/152300",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.dtype == "float16" and cell.op is Op.SUM,
        escapes_probe=True,
    ),
    Fault(
        id="gloo-float16-avg-overflows",
        symptom="AVG sums in float16, so the mean of 40,000 and 40,000 is inf.",
        backends=_GLOO,
        versions=(Span(Component.TORCH, "2.8"),),
        cure="Reduce in float32, or divide first and use SUM.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.dtype == "float16" and cell.op is Op.AVG,
    ),
    Fault(
        id="gloo-reduce-scatter-no-future",
        symptom="An async reduce-scatter has no future, and never completes when it is polled.",
        errors=("Work::getFuture not implemented",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, "2.3"),),
        cure="Call wait() on its Work.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.ADD_FUTURE,
    ),
    Fault(
        id="gloo-inference-mode",
        symptom="In inference mode, all_gather, gather and the object collectives on them fail.",
        errors=("Inplace update to inference tensor outside InferenceMode is not allowed",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, fixed="2.6"),),
        cure="Upgrade to torch 2.6, or use torch.no_grad().",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.INFERENCE_ALIAS,
    ),
    Fault(
        id="gloo-bool-sum-wraps",
        symptom="SUM on bool adds the bytes, so True on 256 ranks gives False.",
        backends=_GLOO,
        cure="Use MAX.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.op is Op.SUM and cell.dtype == "bool",
        escapes_probe=True,  # A reduce-scatter's last copy turns a small count back into 1.
    ),
    Fault(
        id="gloo-ignores-strides",
        symptom="A non-contiguous tensor gets wrong values, and its neighbours are overwritten.",
        backends=_GLOO,
        cure=cures.COPY,
        link="https://github.com/pytorch/pytorch/issues/192920",
        evidence=Evidence.REPRODUCED,
        covers=coverage.layouts,
        sure_on=(),
    ),
    Fault(
        id="gloo-no-stacked-parts",
        symptom="A stacked all-gather output is refused; a stacked reduce-scatter input can abort.",
        errors=("ProcessGroupGloo::allgather: invalid tensor size",),
        backends=_GLOO,
        cure="Pass flat tensors.",
        link="https://github.com/pytorch/pytorch/pull/178844",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.trait is TensorTrait.STACKED and cell.collective in MAY_BE_STACKED,
        sure_on=(),
    ),
    Fault(
        id="gloo-no-uneven-all-gather",
        symptom="all_gather refuses parts of different sizes, although torch documents them.",
        errors=("ProcessGroupGloo::allgather: invalid tensor size",),
        backends=_GLOO,
        cure="Pad the parts to one size.",
        link="https://github.com/pytorch/pytorch/issues/156627",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: (
            cell.trait is TensorTrait.UNEVEN and cell.collective is Collective.ALL_GATHER
        ),
        sure_on=(),
    ),
    Fault(
        id="gloo-no-all-to-all",
        symptom="The list form of all_to_all is missing.",
        errors=("gloo does not support alltoall",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, fixed="2.13"),),
        cure="Upgrade to torch 2.13, or use all_to_all_single.",
        link="https://github.com/pytorch/pytorch/issues/88245",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.collective is Collective.ALL_TO_ALL,
        sure_on=(Span(Component.TORCH, fixed="2.11"),),
    ),
    Fault(
        id="gloo-coalesced-needs-cpu",
        symptom="The coalesced all-reduce refuses CUDA tensors.",
        errors=("allreduce_coalesced: unsupported device type",),
        backends=_GLOO,
        device="cuda",
        cure=cures.ONE_BY_ONE,
        link=_SOURCE,
        evidence=Evidence.MOCK,
        covers=coverage.collectives(Collective.ALL_REDUCE_COALESCED),
        sure_on=(),
    ),
    Fault(
        id="gloo-coalesced-gather-race",
        symptom="A coalesced all-gather that ends together with another call can corrupt the heap.",
        errors=("malloc(): unaligned tcache chunk detected",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, "2.8"),),
        cure="Gather the tensors one by one.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.collective in COALESCED_GATHERS,
        escapes_probe=True,
    ),
    Fault(
        id="gloo-empty-all-gather",
        symptom="all_gather of empty tensors kills the process. gloo fixed it in April 2023.",
        errors=("Signal 8 (SIGFPE)",),
        backends=_GLOO,
        versions=(Span(Component.TORCH, fixed="2.1"),),
        cure="Upgrade to torch 2.1. Or skip the call on all ranks, as DISTCOMPAT_FORCE=skip_empty "
        "does.",
        link="https://github.com/pytorch/pytorch/issues/85234",
        evidence=Evidence.REPORT,
    ),
)
