"""The faults of torch's MPI backend, which only source builds have."""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Evidence, Fault, Span
from distcompat.plan.cells import BITWISE, REDUCE_SCATTERS, UNCOALESCED, Collective, Op

_SOURCE = (
    "https://github.com/pytorch/pytorch/blob/004c2c9abc52d60e800e06339bb5784f748ce5d5/"
    "torch/csrc/distributed/c10d/ProcessGroupMPI.cpp"
)
_MPI = ("mpi",)
_MAPPED = ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")

FAULTS = (
    Fault(
        id="mpi-missing-ops",
        symptom="Only SUM, PRODUCT, MIN and MAX exist, so default FSDP2 dies in backward. The "
        "error comes from wait(), and names nothing.",
        errors=("map::at",),
        backends=_MPI,
        cure=cures.FORCE_SUM,
        link="https://github.com/pytorch/pytorch/pull/152594",
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.AVG, Op.PREMUL_SUM, *BITWISE),
        sure_on=(),
    ),
    Fault(
        id="mpi-missing-dtypes",
        symptom="bool and float8 are refused. So are float16 and bfloat16, unless torch is from "
        "2026 and the MPI library has them.",
        errors=("map::at",),
        backends=_MPI,
        cure="Reduce in float32, and move data as uint8.",
        link="https://github.com/pytorch/pytorch/issues/139178",
        evidence=Evidence.SOURCE,
        covers=coverage.dtypes_other_than(_MAPPED),
    ),
    Fault(
        id="mpi-small-integer-sum-saturates",
        symptom="Open MPI's vectorized SUM of 8-bit and 16-bit integers saturates where it should "
        "wrap, but only on tensors long enough for a vector. Seen with Open MPI 5.0.",
        backends=_MPI,
        cure="Reduce in int32.",
        link="https://github.com/open-mpi/ompi/blob/main/ompi/mca/op/avx/op_avx_functions.c",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.op is Op.SUM and cell.dtype in ("int8", "uint8", "int16"),
        escapes_probe=True,
    ),
    Fault(
        id="mpi-no-coalesced-calls",
        symptom="The coalesced forms are missing.",
        errors=("allreduce_coalesced is currently not supported with MPI",),
        backends=_MPI,
        cure=cures.ONE_BY_ONE,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=lambda cell: cell.collective in UNCOALESCED,
    ),
    Fault(
        id="mpi-needs-contiguous-tensors",
        symptom="A non-contiguous tensor is refused, on that rank alone. reduce_scatter_tensor "
        "and all_gather_into_tensor give wrong values instead.",
        errors=("input tensor has to be contiguous",),
        backends=_MPI,
        cure=cures.COPY,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.layouts,
        sure_on=(),
        silent=True,
    ),
    Fault(
        id="mpi-missing-collectives",
        symptom="Both reduce-scatters and all_gather_into_tensor are missing.",
        errors=(
            "ProcessGroupMPI does not support reduce_scatter",
            "no support for _allgather_base in MPI process group",
            "Backend mpi does not support _reduce_scatter_base",
        ),
        backends=_MPI,
        versions=(Span(Component.TORCH, fixed="2.8"),),
        cure="Use all_reduce, and the list form of all_gather.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=coverage.collectives(*REDUCE_SCATTERS, Collective.ALL_GATHER_TENSOR),
    ),
    Fault(
        id="mpi-no-uneven-parts",
        symptom="all_gather and reduce_scatter refuse parts of different sizes.",
        errors=("Tensors are not equal in size or data type",),
        backends=_MPI,
        cure="Pad the parts to one size.",
        link=_SOURCE,
        evidence=Evidence.REPRODUCED,
        covers=coverage.uneven(Collective.ALL_GATHER, Collective.REDUCE_SCATTER),
    ),
    Fault(
        id="mpi-not-cuda-aware",
        symptom="CUDA tensors are refused unless the MPI library was built for them.",
        errors=("the MPI used doesn't have CUDA-aware MPI support",),
        backends=_MPI,
        device="cuda",
        cure="Build torch against a CUDA-aware MPI, or use nccl for those tensors.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
    ),
)
