"""The faults of ``ccl``, the backend of oneccl_bindings_for_pytorch, and of IPEX beside it."""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Evidence, Fault, Mismatch, Span
from distcompat.plan.cells import BITWISE, Collective, Op

_SOURCE = "https://github.com/intel/torch-ccl/blob/v2.8.0%2Bxpu"
_CCL = ("ccl",)

FAULTS = (
    Fault(
        id="ccl-missing-ops",
        symptom="Only SUM, PRODUCT, MIN and MAX exist, so default FSDP2 dies in backward. On an "
        "XPU the error calls PREMUL_SUM UNKNOWN; on a CPU it names nothing.",
        errors=(
            *(f"Cannot use ReduceOp.{op} with XPU" for op in (Op.AVG, "UNKNOWN", *BITWISE)),
            "map::at",
        ),
        backends=_CCL,
        cure=cures.FORCE_SUM,
        link=f"{_SOURCE}/src/dispatch_stub.h",
        evidence=Evidence.REPRODUCED,
        covers=coverage.ops(Op.AVG, Op.PREMUL_SUM, *BITWISE),
        sure_on=(),
    ),
    Fault(
        id="ccl-missing-dtypes",
        symptom="float8 and the wide unsigned integers are refused.",
        errors=("map::at",),
        backends=_CCL,
        cure=cures.WIDEN,
        link=f"{_SOURCE}/src/utils.cpp",
        evidence=Evidence.REPRODUCED,
        covers=coverage.dtypes_other_than(coverage.COMMON_DTYPES | {"int16"}),
        sure_on=(),
    ),
    Fault(
        id="ccl-bool-sum-wraps",
        symptom="SUM on bool adds the bytes, so True on 256 ranks gives False.",
        backends=_CCL,
        cure="Use MAX.",
        link=f"{_SOURCE}/src/utils.cpp",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.op is Op.SUM and cell.dtype == "bool",
    ),
    Fault(
        id="ccl-needs-contiguous-tensors",
        symptom="A strided tensor is refused on that rank alone, so the others hang. "
        "all_gather_into_tensor of a transposed one gives wrong values.",
        errors=("input dense tensor has to be contiguous",),
        backends=_CCL,
        cure=cures.COPY,
        link=f"{_SOURCE}/src/utils.cpp",
        evidence=Evidence.REPRODUCED,
        covers=coverage.layouts,
        sure_on=(),
        silent=True,
    ),
    Fault(
        id="ccl-no-list-reduce-scatter",
        symptom="The list form of reduce_scatter is missing. XPU builds have it from 2.3.100.",
        errors=("ProcessGroupCCL does not support reduce_scatter",),
        backends=_CCL,
        versions=(Span(Component.CCL_BINDINGS, fixed="2.3.100"),),
        cure="Use reduce_scatter_tensor.",
        link="https://github.com/intel/intel-extension-for-pytorch/issues/647",
        evidence=Evidence.SOURCE,
        covers=lambda cell: cell.collective is Collective.REDUCE_SCATTER,
    ),
    Fault(
        id="ccl-missing-coalesced-calls",
        symptom="all_gather_coalesced is missing, and on a CPU the coalesced reduce-scatter.",
        errors=(
            "ProcessGroupCCL does not support allgather_coalesced",
            "reduce_scatter_tensor_coalesced_ isn't implementd",
        ),
        backends=_CCL,
        cure=cures.ONE_BY_ONE,
        link=f"{_SOURCE}/src/ProcessGroupCCL.cpp",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: (
            cell.collective
            in (Collective.ALL_GATHER_COALESCED, Collective.REDUCE_SCATTER_TENSOR_COALESCED)
        ),
        sure_on=(),
    ),
    Fault(
        id="ccl-limited-send-recv",
        symptom="There is no recv from any source, and on a CPU no send or recv at all.",
        errors=(
            "ProcessGroupCCL does not support recvAnysource",
            "send isn't implementd on backend",
            "recv isn't implementd on backend",
        ),
        backends=_CCL,
        cure="Send and receive on a group made with new_group(backend='gloo').",
        link=f"{_SOURCE}/src/ProcessGroupCCL.cpp",
        evidence=Evidence.SOURCE,
    ),
    Fault(
        id="ccl-bindings-mismatch",
        symptom="The bindings fail to load, or load without their XPU half.",
        errors=("Cannot load xpu CCL",),
        versions=(Mismatch(Component.CCL_BINDINGS),),
        cure="Install the oneccl-bind-pt of torch's minor release. The last is 2.8: on a later "
        "torch, uninstall it and use xccl.",
        link=f"{_SOURCE}/README.md",
        evidence=Evidence.SOURCE,
    ),
    Fault(
        id="ipex-mismatch",
        symptom="Importing IPEX ends the process or raises AttributeError. An XPU build is "
        "imported by torch itself, so then `import torch` fails.",
        errors=(
            "Extension for PyTorch* needs to work with PyTorch",
            "module 'os' has no attribute 'exit'",
            "Failed to load the backend extension: intel_extension_for_pytorch",
        ),
        versions=(Mismatch(Component.IPEX),),
        cure="Uninstall intel-extension-for-pytorch, or install that of torch's minor release. "
        "TORCH_DEVICE_BACKEND_AUTOLOAD=0 stops torch from importing it.",
        link="https://github.com/intel/intel-extension-for-pytorch/pull/813",
        evidence=Evidence.REPRODUCED,
    ),
)
