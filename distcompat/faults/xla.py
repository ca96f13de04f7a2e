"""The faults of torch_xla, and of the Neuron compiler beneath it on Trainium."""

from distcompat.environment.components import Component
from distcompat.faults.fault import Evidence, Fault, Mismatch, Span
from distcompat.plan.cells import Op, TensorTrait
from distcompat.plan.fallback_names import Fallback

_NEURON = "https://github.com/aws-neuron/aws-neuron-sdk/issues"
_SOURCE = "https://github.com/pytorch/xla/blob/v2.9.0/torch_xla"
_BACKEND = f"{_SOURCE}/distributed/xla_backend.py"
_MODEL = f"{_SOURCE}/core/xla_model.py"
_LOWERING = f"{_SOURCE}/csrc/cross_replica_reduces.cpp"
_XLA = ("xla",)

FAULTS = (
    Fault(
        id="neuron-groups-ignored",
        symptom="The compiler drops groups=, so xm.all_reduce reduces over every replica. The loss "
        "grows with the tensor-parallel size. Seen in Neuron SDK 2.20.0 to 2.20.2.",
        backends=_XLA,
        # Development builds are numbered 2.0.x, and are later than these.
        versions=(Span(Component.NEURONX_CC, "2.15", "2.16.345"),),
        cure="Upgrade to neuronx-cc 2.16.345 (Neuron SDK 2.21).",
        link=f"{_NEURON}/1107",
        evidence=Evidence.REPORT,
        covers=lambda cell: cell.trait is TensorTrait.SUBGROUP,
        # Always repaired, so that a real run has the same graphs that neuron_parallel_compile saw.
        escapes_probe=True,
    ),
    Fault(
        id="neuron-permute-as-all-reduce",
        symptom="A ring permute is compiled to an all-reduce, and takes some workers 14 times "
        "longer. Seen in an NKI kernel; the result is right.",
        backends=_XLA,
        versions=(Span(Component.NEURONX_CC, "2.15"),),
        cure="Try a newer Neuron SDK, and time the permute on every rank. A kernel's own permute "
        "cannot be patched.",
        link=f"{_NEURON}/998",
        evidence=Evidence.REPORT,
        warns=True,
        silent=False,
    ),
    Fault(
        id="neuron-all-to-all-compile-error",
        symptom="The compiler aborts on all_to_all. Seen in April 2025.",
        errors=("allToAllOp does not have expected attributes",),
        backends=_XLA,
        versions=(Span(Component.NEURONX_CC),),
        cure="Try a newer Neuron SDK, or use all_gather and keep each rank's part.",
        link=f"{_NEURON}/1142",
        evidence=Evidence.REPORT,
    ),
    Fault(
        id="xla-ddp-never-averages",
        symptom="DDP with gradient_as_bucket_view=True divides each replica's gradients and never "
        "sums them. On torch-xla 2.1 it does so without that option too.",
        backends=_XLA,
        versions=(Span(Component.TORCH_XLA),),
        cure="Leave gradient_as_bucket_view=False on torch-xla 2.6 or later, or use "
        "xm.optimizer_step in place of DDP.",
        link="https://github.com/pytorch/xla/issues/8841",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_DDP,
    ),
    Fault(
        id="xla-no-object-collectives",
        symptom="broadcast_object_list and the other object collectives fail, as torch gives the "
        "XLA group CPU tensors.",
        errors=("Check failed: device.type() == at::kXLA (cpu vs. xla)",),
        backends=_XLA,
        cure="Use a second group with backend='gloo' for objects.",
        link=_BACKEND,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_OBJECTS,
    ),
    Fault(
        id="xla-no-coalesced-reduce-scatter",
        symptom="xm.reduce_scatter and xm.all_gather take no lists, and have no bucketized forms.",
        errors=("_xla_reduce_scatter(): incompatible function arguments",),
        backends=_XLA,
        versions=(Span(Component.TORCH_XLA, fixed="2.2"),),
        cure="Upgrade to torch-xla 2.2, or flatten the tensors into one call.",
        link="https://github.com/pytorch/xla/pull/6058",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_COALESCE,
    ),
    Fault(
        id="xla-coalesced-calls-abort",
        symptom="A list reduce_scatter with the default pin_layout=True aborts the process, and "
        "so does a list all_gather of mixed dtypes. A pinned list all_gather is refused.",
        errors=(
            "Check failed: has_layout()",
            "Check failed: builder_ != nullptr",
            "pin_layout=True is not yet supported",
        ),
        backends=_XLA,
        versions=(Span(Component.TORCH_XLA, "2.2"),),
        cure="Pass pin_layout=False, and one dtype in each call.",
        link=_LOWERING,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_COALESCE,
    ),
    Fault(
        id="xla-missing-ops",
        symptom="AVG, PREMUL_SUM and BXOR are refused, by an error that does not name the op.",
        errors=(
            "Invalid reduce op",
            "Unknown AllReduce type: avg",
            "Invalid string for AllReduceType: avg",
        ),
        backends=_XLA,
        cure="Use SUM and scale.",
        link="https://github.com/pytorch/xla/issues/7782",
        evidence=Evidence.REPRODUCED,
        covers=lambda cell: cell.op in (Op.AVG, Op.PREMUL_SUM, Op.BXOR),
    ),
    Fault(
        id="xla-subgroup-broadcast-wrong-root",
        symptom="broadcast in a subgroup takes the root's group rank for a global one, and gives "
        "zeros.",
        backends=_XLA,
        versions=(Span(Component.TORCH_XLA, fixed="2.9"),),
        cure="Upgrade to torch-xla 2.9, or call xm.collective_broadcast with the global rank.",
        link=f"{_NEURON}/1240",
        evidence=Evidence.SOURCE,
        patch=Fallback.XLA_SUBGROUPS,
    ),
    Fault(
        id="xla-broadcast-masks-by-multiplying",
        symptom="collective_broadcast gives NaN if another replica holds inf or NaN, and zeros to "
        "the groups that lack the root.",
        backends=_XLA,
        cure="Zero the tensor on the other replicas first.",
        link=_MODEL,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_BROADCAST,
    ),
    Fault(
        id="xla-scale-lost",
        symptom="scale= is cast to the tensor's dtype by way of float32, so 0.25 gives zeros on "
        "integers and float64 loses precision. In a world of one it is ignored.",
        backends=_XLA,
        cure="Multiply the result yourself.",
        link=_LOWERING,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_SCALE,
    ),
    Fault(
        id="xla-token-spreads-nan",
        symptom="If the first element of a reduce_scatter's, all_gather's, all_to_all's or "
        "permute's result is inf or NaN, the step's next such collective returns NaN.",
        backends=_XLA,
        cure="Set DISABLE_NUMERIC_CC_TOKEN=1, which leaves the order of collectives to the "
        "compiler.",
        link=f"{_SOURCE}/csrc/token_handler.cpp",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_TOKEN,
    ),
    Fault(
        id="xla-views-not-written",
        symptom="xm's calls that write in place or to output= do not reach the base of a view, nor "
        "the views of a base. Those silently keep their old values.",
        backends=_XLA,
        cure="Pass whole tensors that have no views, or copy the result into place yourself.",
        link=f"{_SOURCE}/csrc/tensor_methods.cpp",
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_VIEWS,
    ),
    Fault(
        id="xla-all-reduce-drops-gradient",
        symptom="No gradient flows back through xm.all_reduce once there are several replicas, "
        "though it does on one. The parameters before it silently get none from that path.",
        backends=_XLA,
        cure="Use AllReduceSumLayer from torch_xla.core.functions, which sums the gradients too, "
        "or that module's all_reduce, which passes each replica its own.",
        link="https://github.com/pytorch/xla/issues/6319",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="xla-barrier-does-nothing",
        symptom="dist.barrier() returns at once.",
        backends=_XLA,
        cure="Call xm.rendezvous on every replica. It also ends the step.",
        link=_BACKEND,
        evidence=Evidence.SOURCE,
    ),
    Fault(
        id="xla-subgroups-dropped",
        symptom="Functional collectives, and so DTensor, ignore their group. So do reduce and the "
        "all-to-alls, and gather and scatter mistake the root.",
        backends=_XLA,
        cure="Call xm's collectives with a full list of groups.",
        link=_BACKEND,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_SUBGROUPS,
    ),
    Fault(
        id="xla-new-group-arguments",
        symptom="Importing the backend replaces new_group with one that lacks torch's newer "
        "arguments.",
        errors=("new_xla_process_group() got an unexpected keyword argument",),
        backends=_XLA,
        cure="Leave out group_desc=.",
        link=_BACKEND,
        evidence=Evidence.REPRODUCED,
        patch=Fallback.XLA_NEW_GROUP,
    ),
    Fault(
        id="neuronx-version-mismatch",
        symptom="torch-neuronx is numbered after the torch that it was built for. The 1.0 on PyPI "
        "is only a placeholder.",
        versions=(Mismatch(Component.TORCH_NEURONX),),
        cure="Install torch, torch-xla and torch-neuronx of one minor release, from AWS's index.",
        link="https://github.com/aws-neuron/aws-neuron-sdk",
        evidence=Evidence.SOURCE,
        silent=False,
    ),
    Fault(
        id="xla-version-mismatch",
        symptom="Importing torch_xla fails with an undefined symbol.",
        errors=("_XLAC.cpython",),
        versions=(Mismatch(Component.TORCH_XLA),),
        cure="Install the torch-xla of torch's minor release.",
        link="https://github.com/pytorch/xla/issues/8813",
        evidence=Evidence.REPORT,
    ),
)
