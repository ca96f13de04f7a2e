"""The faults of Ascend's HCCL, and of Intel Gaudi's, which has the same name and another device."""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Evidence, Fault, Span
from distcompat.plan.cells import BITWISE, Op

_SOURCE = (
    "https://github.com/Ascend/pytorch/blob/9e73e708ab9350d203475609f36f8a43f6a0c2ab/"
    "torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"
)
_GAUDI = (
    "https://github.com/HabanaAI/gaudi-pytorch-bridge/blob/5a56187e98684ceff3de8965ce88a284cf7d7eef/"
    "backend/helpers/collective_utils.cpp"
)
_HCCL = ("hccl",)

# Ascend backports fixes as post-releases, so `fixed` is the first release that has the fix in all
# its builds.
FAULTS = (
    Fault(
        id="hccl-no-premul-sum",
        symptom="PREMUL_SUM is refused. torch-npu 2.7.1.post4 and 2.9.0.post2 have it too.",
        errors=("Unhandled ReduceOp",),
        backends=_HCCL,
        device="npu",
        versions=(Span(Component.TORCH_NPU, fixed="2.10"),),
        cure=cures.FORCE_SUM,
        link="https://github.com/ByteDance-Seed/VeOmni/issues/241",
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM),
    ),
    Fault(
        id="hccl-premul-sum-emulation",
        symptom="PREMUL_SUM multiplies the caller's input in place, and ignores a tensor factor.",
        backends=_HCCL,
        device="npu",
        cure="Scale a copy, then use SUM.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM),
        escapes_probe=True,  # The probe's factors are Python floats, never tensors.
    ),
    Fault(
        id="hccl-no-avg",
        symptom="AVG is refused. torch-npu 2.1.0.post12 and others from Ascend 7.0.0 have it.",
        backends=_HCCL,
        errors=("Unhandled ReduceOp",),
        device="npu",
        versions=(Span(Component.TORCH_NPU, fixed="2.6"),),
        cure=cures.FORCE_SUM,
        link="https://github.com/DeepLink-org/ditorch/pull/74",
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.AVG),
    ),
    Fault(
        id="hccl-no-bitwise-ops",
        symptom="BAND, BOR and BXOR are refused.",
        errors=tuple(f"Cannot use ReduceOp.{op} with HCCL" for op in BITWISE),
        backends=_HCCL,
        device="npu",
        cure=cures.GATHER,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(*BITWISE),
        sure_on=(),
    ),
    Fault(
        id="gaudi-missing-ops",
        symptom="Only SUM, PRODUCT, MIN and MAX exist in release 1.19. Later ones were not read.",
        errors=("Unsupported ReduceOp for HCCL process group",),
        backends=_HCCL,
        device="hpu",
        cure=cures.FORCE_SUM,
        link=_GAUDI,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.AVG, Op.PREMUL_SUM, *BITWISE),
    ),
)
