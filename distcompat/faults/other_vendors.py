"""The faults of TorchTPU, native Neuron, MUSA and MLU.

These lists are not complete, so any other call on these backends is tried before its first use.
"""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Condition, Evidence, Fault, Span
from distcompat.plan.cells import BITWISE, Collective, Op
from distcompat.plan.fallback_names import Fallback

_TPU = (
    "https://github.com/google-pytorch/torch_tpu/blob/0ccba324da6bd90201caa5028160715cad50d15d/"
    "torch_tpu/distributed/process_group_tpu.cc"
)
_NEURON = (
    "https://github.com/aws-neuron/torch-neuronx/blob/24a365da8e34b48dc15c046c90cf1f8ee114d6f7/"
    "torch_neuronx/distributed/backend.py"
)
_MUSA = (
    "https://github.com/MooreThreads/torch_musa/blob/8b583b3f2fd0d9d3d9e74b9ec588a25d8bed1a30/"
    "torch_musa/csrc/distributed/ProcessGroupMCCL.cpp"
)
_MLU = (
    "https://github.com/Cambricon/torch_mlu/blob/9e95f972d3bfda0a855f9500aec852664ceecb6a/"
    "torch_mlu/csrc/framework/distributed/process_group_cncl.cpp"
)

FAULTS = (
    Fault(
        id="tpu-no-premul-sum",
        symptom="PREMUL_SUM is refused, so FSDP2 with a divide factor dies in backward.",
        errors=("reduce option not supported",),
        backends=("tpu_dist",),
        cure=cures.FORCE_SUM,
        link=_TPU,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM),
        sure_on=(),
    ),
    Fault(
        id="tpu-no-reduce",
        symptom="reduce is missing.",
        errors=("Backend tpu_dist does not support reduce",),
        backends=("tpu_dist",),
        cure="Use all_reduce.",
        link=_TPU,
        evidence=Evidence.SOURCE,
        covers=coverage.collectives(Collective.REDUCE),
    ),
    Fault(
        id="tpu-no-uneven-parts",
        symptom="all_gather and reduce_scatter refuse parts of different sizes.",
        errors=("expected all tensors to have the same shape",),
        backends=("tpu_dist",),
        cure="Pad the parts to one size.",
        link=_TPU,
        evidence=Evidence.SOURCE,
        covers=coverage.uneven(Collective.ALL_GATHER, Collective.REDUCE_SCATTER),
    ),
    Fault(
        id="tpu-broadcast-zeros",
        symptom="A broadcast on a subgroup, or from a root other than 0, can reuse another call's "
        "compiled graph and give zeros. A patch for vLLM says so. From torch-tpu 0.2, a "
        "graph's key includes its groups.",
        backends=("tpu_dist",),
        versions=(Span(Component.TORCH_TPU, fixed="0.2"),),
        cure="Upgrade to torch-tpu 0.2, or zero the tensor on the other ranks and use all_reduce.",
        link=_TPU,
        evidence=Evidence.REPORT,
        covers=coverage.collectives(Collective.BROADCAST),
        escapes_probe=True,
    ),
    Fault(
        id="neuron-native-missing-ops",
        symptom="PRODUCT and the bitwise ops are refused.",
        errors=("unsupported reduce operation",),
        backends=("neuron",),
        cure=cures.GATHER,
        link=_NEURON,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PRODUCT, *BITWISE),
    ),
    Fault(
        id="neuron-native-no-uneven-all-to-all",
        symptom="The Python backend refuses split sizes in all_to_all_single, and the C++ one "
        "takes them. So the call is tried before its first use.",
        errors=("alltoall_base: Only even split sizes are supported",),
        backends=("neuron",),
        cure="Pad the parts to one size, and pass no split sizes.",
        link=_NEURON,
        evidence=Evidence.SOURCE,
        patch=Fallback.VIA_BROADCAST,
    ),
    Fault(
        id="neuron-native-no-subgroup-barrier",
        symptom="barrier is refused.",
        errors=("Barrier is implemented only for default group",),
        backends=("neuron",),
        when=Condition.SUBGROUP,
        cure="All-reduce one element, and read it.",
        link=_NEURON,
        evidence=Evidence.SOURCE,
        covers=coverage.collectives(Collective.BARRIER),
        escapes_probe=True,
    ),
    Fault(
        id="musa-missing-ops",
        symptom="PREMUL_SUM and the bitwise ops are refused.",
        errors=("Unexpected ReduceOp: ",),
        backends=("mccl",),
        cure=cures.FORCE_SUM,
        link=_MUSA,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM, *BITWISE),
        sure_on=(),
    ),
    Fault(
        id="mlu-missing-ops",
        symptom="PREMUL_SUM and the bitwise ops are refused, and so was AVG until 2025.",
        errors=tuple(f"Cannot use ReduceOp.{op} with CNCL" for op in (Op.AVG, *BITWISE)),
        backends=("cncl",),
        cure=cures.FORCE_SUM,
        link=_MLU,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.AVG, Op.PREMUL_SUM, *BITWISE),
    ),
)
