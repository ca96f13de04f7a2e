"""The faults of NCCL, and of AMD's RCCL, which runs under the same name."""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Condition, Evidence, Fault, Span
from distcompat.plan.cells import ALL_TO_ALLS, BITWISE, Cell, Collective, Op

_SOURCE = "https://github.com/pytorch/pytorch/blob/v2.10.0/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp"
_NCCL = ("nccl",)
_NATIVE_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_MOVABLE = coverage.COMMON_DTYPES | {*_NATIVE_FLOAT8, "float8_e4m3fnuz", "float8_e5m2fnuz"}
_BY_SENDS = (*ALL_TO_ALLS, Collective.GATHER, Collective.GATHER_TENSOR, Collective.SCATTER)


def _is_integer_avg(cell: Cell) -> bool:
    return cell.op is Op.AVG and coverage.is_integer(cell)


def _loses_its_tail(cell: Cell) -> bool:
    """Match the calls that lose the end of their tensor in a group of one rank.

    AVG is safe in place, where it has nothing to write, and on integers, where it is a plain copy.
    """
    return cell.op is Op.PREMUL_SUM or coverage.scaling_reduce_scatters(cell)


FAULTS = (
    Fault(
        id="nccl-no-bitwise-ops",
        symptom="BAND, BOR and BXOR are refused.",
        errors=tuple(f"Cannot use ReduceOp.{op} with NCCL" for op in BITWISE),
        backends=_NCCL,
        cure=cures.GATHER,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(*BITWISE),
        sure_on=(Span(Component.TORCH, fixed="2.15"),),
    ),
    Fault(
        id="nccl-missing-dtypes",
        symptom="int16 and the other dtypes that torch does not map to NCCL's are refused.",
        errors=(
            "Input tensor data type is not supported for NCCL process group",
            "Unsupported tensor data type for NCCL",
        ),
        backends=_NCCL,
        cure=cures.WIDEN,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.dtypes_other_than(_MOVABLE),
        sure_on=(Span(Component.TORCH, fixed="2.15"),),
    ),
    Fault(
        id="nccl-no-float8",
        symptom="No collective takes a float8 tensor, even to move it.",
        errors=("Unconvertible NCCL type Float8_e4m3fn", "Unconvertible NCCL type Float8_e5m2"),
        backends=_NCCL,
        versions=(Span(Component.TORCH, fixed="2.6"),),
        cure=cures.WIDEN,
        link=_SOURCE.replace("v2.10.0", "v2.1.2"),
        evidence=Evidence.MOCK,
        covers=lambda cell: str(cell.dtype).startswith("float8"),
        sure_on=(Span(Component.TORCH, fixed="2.2"),),
    ),
    Fault(
        id="nccl-no-fnuz-moves",
        symptom="gather, scatter and the all-to-alls refuse the fnuz formats of float8.",
        errors=(
            "Unconvertible NCCL type Float8_e4m3fnuz",
            "Unconvertible NCCL type Float8_e5m2fnuz",
        ),
        backends=_NCCL,
        versions=(Span(Component.TORCH, fixed="2.13"),),
        cure="Move the data as uint8.",
        link="https://github.com/pytorch/pytorch/blob/v2.10.0/torch/csrc/cuda/nccl.cpp",
        evidence=Evidence.MOCK,
        covers=lambda cell: cell.collective in _BY_SENDS and str(cell.dtype).endswith("fnuz"),
        sure_on=(Span(Component.NCCL), Span(Component.TORCH, fixed="2.11")),
    ),
    Fault(
        id="nccl-integer-avg-wraps",
        symptom="AVG sums integers in their own dtype before it divides, so the mean of three "
        "uint8 values of 200 is 29.",
        backends=_NCCL,
        cure="Use SUM in a wider dtype, then divide.",
        link="https://github.com/NVIDIA/nccl/blob/v2.27.5-1/src/device/reduce_kernel.h",
        evidence=Evidence.SOURCE,
        covers=_is_integer_avg,
    ),
    Fault(
        id="nccl-no-fnuz-reductions",
        symptom="Of the float8 formats, only e4m3fn and e5m2 can be reduced.",
        errors=("Unsupported Float8 type for NCCL reduction",),
        backends=_NCCL,
        cure="Reduce in float32.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=lambda cell: coverage.float8_reductions(cell) and cell.dtype not in _NATIVE_FLOAT8,
        sure_on=(Span(Component.TORCH, fixed="2.15"),),
    ),
    Fault(
        id="nccl-no-float8-reductions",
        symptom="No float8 format can be reduced.",
        errors=("Unsupported Float8 type for NCCL reduction",),
        backends=_NCCL,
        versions=(Span(Component.NCCL, fixed="2.24"),),
        cure="Reduce in float32.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.float8_reductions,
        sure_on=(),
    ),
    Fault(
        id="nccl-float8-needs-sm90",
        symptom="Below sm90, float8 reductions are refused. With a non-blocking communicator the "
        "error lasts, and the watchdog ends the job, so they are never tried.",
        errors=("FP8 reduction support begins with sm90 capable devices",),
        backends=_NCCL,
        when=Condition.BELOW_SM90,
        cure="Reduce in float32.",
        link="https://github.com/NVIDIA/nccl/blob/v2.24.3-1/src/enqueue.cc",
        evidence=Evidence.SOURCE,
        covers=coverage.float8_reductions,
        escapes_probe=True,
        is_unsafe_to_try=True,
    ),
    Fault(
        id="nccl-no-all-gather-coalesced",
        symptom="The list form of the coalesced all-gather is missing.",
        errors=("ProcessGroupNCCL does not support allgather_coalesced",),
        backends=_NCCL,
        cure=cures.ONE_BY_ONE,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.collectives(Collective.ALL_GATHER_COALESCED),
        sure_on=(Span(Component.TORCH, fixed="2.15"),),
    ),
    Fault(
        id="nccl-gh200-ll128",
        symptom="On GH200, an all-reduce between nodes is wrong in about 30% of runs, mostly at "
        "1 MiB. No release is known to have the fix.",
        backends=_NCCL,
        versions=(Span(Component.NCCL, "2.27.3"),),
        when=Condition.GH200_LL128,
        cure="Set NCCL_LL128_C2C=0.",
        link="https://github.com/NVIDIA/nccl/issues/2001",
        evidence=Evidence.REPORT,
        warns=True,
    ),
    Fault(
        id="nccl-no-bf16-premul-sum",
        symptom="PREMUL_SUM on bfloat16 is refused.",
        errors=("PreMulSum Data type must be half, float, or double",),
        backends=_NCCL,
        versions=(Span(Component.TORCH, fixed="2.9"),),
        cure=cures.FORCE_SUM,
        link=_SOURCE.replace("v2.10.0", "v2.8.0"),
        evidence=Evidence.SOURCE,
        covers=lambda cell: cell.op is Op.PREMUL_SUM and cell.dtype == "bfloat16",
        sure_on=(),
    ),
    Fault(
        id="nccl-bf16-premul-sum-zeros",
        symptom="PREMUL_SUM on bfloat16 returns zeros for a factor such as 1, 0.5 or 3, and a "
        "wrong scale for others. FSDP2 with a divide factor and bfloat16 reduction gets zero "
        "gradients.",
        backends=_NCCL,
        versions=(Span(Component.TORCH, "2.9", "2.16"),),  # nccl2 passes a real bfloat16.
        cure=cures.FORCE_SUM,
        link="https://github.com/pytorch/pytorch/issues/190745",
        evidence=Evidence.REPORT,
        covers=lambda cell: cell.op is Op.PREMUL_SUM and cell.dtype == "bfloat16",
        sure_on=(Span(Component.TORCH, fixed="2.14"),),
    ),
    Fault(
        id="nccl-premul-sum-dtypes",
        symptom="PREMUL_SUM on float8 is refused.",
        errors=("PreMulSum Data type must be half, float, bfloat16 or double",),
        backends=_NCCL,
        cure="Scale, then use SUM.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=lambda cell: cell.op is Op.PREMUL_SUM and coverage.float8_reductions(cell),
        sure_on=(),
    ),
    Fault(
        id="nccl-one-rank-tail",
        symptom="AVG and PREMUL_SUM leave up to 31 last elements unwritten at some sizes, the "
        "smallest being 4,097 in float32 and 8,193 in bfloat16.",
        backends=_NCCL,
        versions=(Span(Component.NCCL, "2.19", "2.29.7"),),
        when=Condition.ONE_RANK,
        cure="Upgrade to NCCL 2.29.7, or use SUM in such a group.",
        link="https://github.com/NVIDIA/nccl/issues/1950",
        evidence=Evidence.SOURCE,
        covers=_loses_its_tail,
        escapes_probe=True,
        sure_on=(),  # Not at every size, but a lone rank has no peer to keep in step with.
    ),
    Fault(
        id="nccl-needs-contiguous-tensors",
        symptom="Most collectives refuse a non-contiguous tensor, on that rank alone. Up to torch "
        "2.10 at least, gather, scatter and reduce_scatter_tensor give wrong values instead.",
        errors=("Tensors must be contiguous", "must be non-overlapping and dense"),
        backends=_NCCL,
        cure=cures.COPY,
        link="https://github.com/pytorch/pytorch/issues/159548",
        evidence=Evidence.SOURCE,
        covers=coverage.layouts,
        sure_on=(),
        silent=True,
    ),
    Fault(
        id="rccl-one-rank-tail",
        symptom="As nccl-one-rank-tail. The fix dates from June 2026.",
        backends=_NCCL,
        versions=(Span(Component.RCCL, "2.19"),),
        when=Condition.ONE_RANK,
        cure="Use SUM in such a group.",
        link="https://github.com/ROCm/rocm-systems/pull/7711",
        evidence=Evidence.SOURCE,
        covers=_loses_its_tail,
        escapes_probe=True,
        sure_on=(),
    ),
    Fault(
        id="rccl-reduce-scatter-ignores-op",
        symptom="On gfx950, Direct ReduceScatter returns the SUM for AVG and PREMUL_SUM. RCCL "
        "picks that path by size and topology. The fix dates from August 2026.",
        backends=_NCCL,
        # The path came with RCCL 2.28.3, but two ROCm releases share that number and the fallback
        # to SUM costs no more, so every version counts.
        versions=(Span(Component.RCCL),),
        cure=cures.FORCE_SUM,
        link="https://github.com/ROCm/rocm-systems/pull/10322",
        evidence=Evidence.REPORT,
        covers=coverage.scaling_reduce_scatters,
        escapes_probe=True,
    ),
    Fault(
        id="rccl-slow-bf16-avg",
        symptom="A bfloat16 reduce-scatter takes 1.92 times as long with AVG as with SUM on "
        "MI250X.",
        backends=_NCCL,
        versions=(Span(Component.RCCL, "2.27.7"),),
        cure=cures.FORCE_SUM,
        link="https://github.com/ROCm/rocm-systems/issues/9054",
        evidence=Evidence.REPORT,
        covers=lambda cell: coverage.scaling_reduce_scatters(cell) and cell.dtype == "bfloat16",
        escapes_probe=True,
        silent=False,
    ),
)
