"""The faults of torch's UCC backend, which only source builds have."""

from distcompat.faults import coverage, cures
from distcompat.faults.fault import Evidence, Fault
from distcompat.plan.cells import UNCOALESCED, Collective, Op

_SOURCE = (
    "https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/ProcessGroupUCC.cpp"
)
_UCC = ("ucc",)

FAULTS = (
    Fault(
        id="ucc-no-premul-sum",
        symptom="PREMUL_SUM is refused, so FSDP2 with a divide factor dies in backward.",
        errors=("Not supported ReduceOp for UCC",),
        backends=_UCC,
        cure=cures.FORCE_SUM,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM),
        sure_on=(),
    ),
    Fault(
        id="ucc-missing-dtypes",
        symptom="int16 and float8 are refused.",
        errors=("Not supported data type for UCC",),
        backends=_UCC,
        cure=cures.WIDEN,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.dtypes_other_than(coverage.COMMON_DTYPES),
        sure_on=(),
    ),
    Fault(
        id="ucc-no-coalesced-calls",
        symptom="The coalesced forms are missing.",
        errors=("ProcessGroupUCC does not support allreduce_coalesced",),
        backends=_UCC,
        cure=cures.ONE_BY_ONE,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.collectives(*UNCOALESCED),
        sure_on=(),
    ),
    Fault(
        id="ucc-uneven-parts",
        symptom="On a CPU, all_gather takes every part to be as long as this rank's own, so uneven "
        "parts give wrong values or a write past a buffer's end. On CUDA, and in reduce_scatter, "
        "they are refused.",
        backends=_UCC,
        cure="Pad the parts to one size.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.uneven(Collective.ALL_GATHER, Collective.REDUCE_SCATTER),
        escapes_probe=True,
        is_unsafe_to_try=True,
    ),
    Fault(
        id="ucc-needs-contiguous-tensors",
        symptom="A non-contiguous tensor is refused, on that rank alone.",
        errors=("ProcessGroupUCC input tensor has to be contiguous",),
        backends=_UCC,
        cure=cures.COPY,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.layouts,
        sure_on=(),
    ),
)
