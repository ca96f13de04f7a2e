"""The faults of XCCL, Intel's backend, and of oneCCL beneath it."""

from distcompat.environment.components import Component
from distcompat.faults import coverage, cures
from distcompat.faults.fault import Condition, Evidence, Fault, Span
from distcompat.plan.cells import ALL_TO_ALLS, BITWISE, Collective, Op
from distcompat.plan.fallback_names import Fallback

_REPOSITORY = "https://github.com/intel/torch-xpu-ops"
_SOURCE = f"{_REPOSITORY}/blob/release/2.12/src/xccl/ProcessGroupXCCL.cpp"
_ONECCL_CALLS = f"{_REPOSITORY}/blob/release/2.14/src/xccl/xccl.cpp"
_XCCL = ("xccl",)
_MOVABLE = coverage.COMMON_DTYPES | {
    f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
}
_SINGLE_SCATTERS = (Collective.REDUCE_SCATTER_TENSOR, Collective.REDUCE_SCATTER_TENSOR_COALESCED)

FAULTS = (
    Fault(
        id="xccl-no-premul-sum",
        symptom="PREMUL_SUM is refused, so FSDP2 with a divide factor dies in backward, and "
        "torchtitan with it. On torch 2.11 it works within a node and crashes across nodes.",
        errors=(
            "Cannot use ReduceOp.PREMUL_SUM with XCCL",
            "PreMulSum requires oneCCL>=2021.17",
            "user-defined reduction operations are not supported for scale-out path",
        ),
        backends=_XCCL,
        versions=(Span(Component.TORCH, fixed="2.12"),),
        cure="Upgrade to torch 2.12; a newer oneCCL alone does not help. Or, in FSDP2, "
        "set_force_sum_reduction_for_comms(True) on each module.",
        link="https://github.com/pytorch/torchtitan/pull/2332",
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM),
        escapes_probe=True,
        sure_on=(Span(Component.TORCH, fixed="2.11"),),
    ),
    Fault(
        id="xccl-premul-sum-scales-input",
        symptom="reduce_scatter_tensor with PREMUL_SUM multiplies the caller's input in place.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.12"),),
        cure="Pass a copy.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=lambda cell: cell.op is Op.PREMUL_SUM and cell.collective in _SINGLE_SCATTERS,
    ),
    Fault(
        id="xccl-async-premul-sum-race",
        symptom="An async PREMUL_SUM scales its input on the caller's stream, after XCCL's own "
        "stream has been ordered behind that. The sum may read unscaled values.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.12"),),
        cure="Scale, then use SUM; or make the call synchronous.",
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.PREMUL_SUM),
        escapes_probe=True,
    ),
    Fault(
        id="xccl-integer-min-max",
        symptom="MIN and MAX on integers return the SUM. The reports, one of them on Arc Pro B60, "
        "name no version.",
        backends=_XCCL,
        cure=cures.GATHER,
        link="https://github.com/sgl-project/sglang/issues/31011",
        evidence=Evidence.REPORT,
        # XCCL reduces bools as bytes, and their SUM as MAX.
        covers=lambda cell: (
            (cell.op in (Op.MIN, Op.MAX) and coverage.is_integer(cell))
            or (cell.op in (Op.MIN, Op.MAX, Op.SUM) and cell.dtype == "bool")
        ),
    ),
    Fault(
        id="xccl-all-to-all-single-corrupts",
        symptom="On Arc Pro B60, all_to_all_single has given wrong values. The report's own cure "
        "is to flatten the input, which suggests that it takes a permuted tensor for a plain one.",
        backends=_XCCL,
        cure=cures.COPY,
        link=f"{_REPOSITORY}/issues/3021",
        evidence=Evidence.REPORT,
        covers=lambda cell: cell.collective in ALL_TO_ALLS and coverage.layouts(cell),
        escapes_probe=True,
    ),
    Fault(
        id="xccl-uneven-all-to-all-hang",
        symptom="In all_to_all_single, a rank whose own splits are equal calls oneCCL's own, and "
        "the others make sends and recvs. So it can hang when the splits differ by rank, as with "
        "a mixture of experts. The hang is inferred, and has not been seen.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.11"),),
        cure="Use all_to_all on lists, which always makes sends and recvs.",
        link=_ONECCL_CALLS,
        evidence=Evidence.SOURCE,
        covers=coverage.uneven(Collective.ALL_TO_ALL_SINGLE),
        escapes_probe=True,
        is_unsafe_to_try=True,
        silent=False,
    ),
    Fault(
        id="xccl-no-all-gather-coalesced",
        symptom="The list form of the coalesced all-gather is missing.",
        errors=("Backend xccl does not support allgather_coalesced",),
        backends=_XCCL,
        cure=cures.ONE_BY_ONE,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.collectives(Collective.ALL_GATHER_COALESCED),
        sure_on=(),
    ),
    Fault(
        id="xccl-ignores-refusals",
        symptom="XCCL does not read oneCCL's result. Where oneCCL refuses AVG or PREMUL_SUM, it "
        "only logs that, and nothing is reduced. torch 2.11 to 2.13 do so with USE_CCL_V2=1.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.14"),),
        cure=cures.FORCE_SUM,
        link=_ONECCL_CALLS,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(Op.AVG, Op.PREMUL_SUM),
        escapes_probe=True,
    ),
    Fault(
        id="xccl-premul-sum-in-reduce",
        symptom="reduce, and so an uneven reduce_scatter, does not emulate PREMUL_SUM. torch 2.12 "
        "refuses it; later ones pass it to oneCCL, whose scheduler path does. From torch 2.14 "
        "that refusal is silent (xccl-ignores-refusals).",
        errors=(
            "PreMulSum requires oneCCL>=2022.0",
            "user-defined reduction operation is not supported for the scheduler path",
        ),
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.12"),),
        cure="Scale, then use SUM.",
        link=_SOURCE.replace("2.12", "2.13"),
        evidence=Evidence.SOURCE,
        covers=lambda cell: (
            cell.op is Op.PREMUL_SUM
            and cell.collective in (Collective.REDUCE, Collective.REDUCE_SCATTER)
        ),
        escapes_probe=True,
    ),
    Fault(
        id="xccl-avg-refused-on-some-paths",
        symptom="oneCCL picks a path for each call, by size, topology and settings, and refuses "
        "AVG on its scheduler path. That raises, but from torch 2.14 it is silent "
        "(xccl-ignores-refusals). AVG is also missing from reduce, and from multi-node all-reduce "
        "over OFI before oneCCL 2022.0.",
        errors=("average operation is not supported for the scheduler path",),
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.8"),),
        cure=cures.FORCE_SUM,
        link=f"{_REPOSITORY}/issues/2361",
        evidence=Evidence.REPORT,
        covers=coverage.ops(Op.AVG),
        escapes_probe=True,
    ),
    Fault(
        id="xccl-avg-divides-twice",
        symptom="On Arc Pro B60, AVG divides twice at some sizes below 48 elements.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.8"),),
        cure=cures.FORCE_SUM,
        link=f"{_REPOSITORY}/issues/3020",
        evidence=Evidence.REPORT,
        covers=coverage.ops(Op.AVG),
        escapes_probe=True,
    ),
    Fault(
        id="xccl-no-bitwise-ops",
        symptom="BAND, BOR and BXOR are refused.",
        errors=tuple(f"Cannot use ReduceOp.{op} with XCCL" for op in BITWISE),
        backends=_XCCL,
        cure=cures.GATHER,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=coverage.ops(*BITWISE),
        sure_on=(),
    ),
    Fault(
        id="xccl-missing-dtypes",
        symptom="int16 and other unmapped dtypes are refused, and so are float8 reductions.",
        errors=(
            "Input tensor data type is not supported for XCCL process group",
            "Float8 dtypes are not currenlty supported for XCCL reductions",
            "Float8 dtypes are not currently supported for XCCL reductions",
        ),
        backends=_XCCL,
        cure=cures.WIDEN,
        link=_SOURCE,
        evidence=Evidence.SOURCE,
        covers=lambda cell: coverage.float8_reductions(cell) or cell.dtype not in (None, *_MOVABLE),
        sure_on=(),
    ),
    Fault(
        id="xccl-needs-contiguous-tensors",
        symptom="A non-contiguous tensor gives wrong values. From torch 2.10 most collectives "
        "refuse one instead, but not scatter, reduce_scatter_tensor or the coalesced forms.",
        errors=("Tensors must be contiguous",),
        backends=_XCCL,
        cure=cures.COPY,
        link=f"{_REPOSITORY}/commit/9f08551751b3214c10075ea77966a0912665881e",
        evidence=Evidence.SOURCE,
        covers=coverage.layouts,
        sure_on=(),
        silent=True,
    ),
    Fault(
        id="xccl-one-rank-coalesced-crash",
        symptom="A coalesced reduce-scatter segfaults. A fix was promised for torch 2.9.",
        backends=_XCCL,
        when=Condition.ONE_RANK,
        cure=cures.ONE_BY_ONE,
        link=f"{_REPOSITORY}/issues/1872",
        evidence=Evidence.REPORT,
        covers=lambda cell: (
            cell.collective is Collective.REDUCE_SCATTER_TENSOR_COALESCED and cell.op is not None
        ),
        escapes_probe=True,
        silent=False,
    ),
    Fault(
        id="xccl-no-split",
        symptom="DeviceMesh tries to split the default group, which XCCL cannot do.",
        errors=("its backend does not support splitting",),
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.11", "2.16"),),
        when=Condition.BOUND_DEVICE,
        cure="Upgrade to torch 2.16, or clear the default group's bound_device_id while the mesh "
        "is created.",
        link="https://github.com/pytorch/pytorch/issues/186548",
        evidence=Evidence.SOURCE,
        patch=Fallback.MESH_NEW_GROUP,
    ),
    Fault(
        id="xccl-device-not-set",
        hangs=True,
        symptom="FSDP2 can hang in its first all-gather, as every rank began on device 0.",
        backends=_XCCL,
        device="xpu",
        when=Condition.NO_DEVICE,
        cure="Call torch.xpu.set_device(local_rank) before init_process_group, and pass it "
        "device_id=.",
        link="https://github.com/saforem2/ezpz/pull/149",
        evidence=Evidence.REPORT,
        warns=True,
    ),
    Fault(
        id="oneccl-multinode-fsdp2-hang",
        hangs=True,
        symptom="FSDP2 can hang between nodes. The cause is unknown, and no CCL_* variable helps.",
        backends=("xccl", "ccl"),
        versions=(Span(Component.ONECCL, fixed="2021.17"),),
        when=Condition.MULTI_NODE,
        cure="Upgrade to oneCCL 2021.17 or later.",
        link="https://github.com/argonne-lcf/user-guides/issues/1062",
        evidence=Evidence.REPORT,
        warns=True,
    ),
    Fault(
        id="ccl-launcher-mismatch",
        symptom="CCL_PROCESS_LAUNCHER names another launcher than the job's, so oneCCL must guess "
        "the local rank.",
        errors=("could not get local_idx/count from environment variables",),
        backends=("xccl", "ccl"),
        when=Condition.SETTING,
        setting="CCL_PROCESS_LAUNCHER is not the job's launcher",
        cure="Set it to torchrun under torchrun, hydra under MPICH's mpiexec, and pmix on Aurora.",
        link="https://github.com/uxlfoundation/oneCCL/blob/master/src/common/global/global.cpp",
        evidence=Evidence.SOURCE,
    ),
    Fault(
        id="oneccl-first-call-on-a-subgroup",
        hangs=True,
        symptom="oneCCL sets up its OFI transport with a process's first communicator. If that is "
        "a subgroup's, calls fail or hang. On a CPU, the probe at init is that first call.",
        errors=("condition local_count >= 1 && local_count <= global_count failed",),
        backends=("ccl",),
        cure="Make the first collective on the default group.",
        link="https://github.com/uxlfoundation/oneCCL/blob/master/src/atl/atl_def.cpp",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="oneccl-many-calls-in-flight",
        symptom="With 250 or more async calls in flight, oneCCL 2021.16.1 over libfabric's tcp "
        "provider mixes up their messages and aborts.",
        errors=("RECV entry failed. atl_status: FAILURE", "fi_cq_readerr: err: 265"),
        backends=("ccl",),
        device="cpu",
        cure="Wait for async calls at least every 30.",
        link="https://github.com/uxlfoundation/oneCCL/blob/master/src/sched/entry/recv_entry.hpp",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="xccl-multinode-internal-event",
        symptom="FSDP2 aborts when a shard group crosses nodes. Seen on pre-release 2026 stacks; "
        "ALCF's frameworks/2026.1.0 passes.",
        errors=("urEventWait must not be called for an internal event",),
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.13", "2.14"),),
        when=Condition.MULTI_NODE,
        cure="Use a released stack, or HSDP with each shard group inside a node.",
        link="https://github.com/saforem2/ezpz/issues/214",
        evidence=Evidence.REPORT,
    ),
    Fault(
        id="xccl-subgroup-barrier-hang",
        hangs=True,
        symptom="A barrier that is a subgroup's first call guesses the wrong device, and hangs.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, fixed="2.10"),),
        cure="Upgrade to torch 2.10, or pass barrier device_ids=.",
        link=f"{_REPOSITORY}/commit/086f20a0ce7e090ab403f23b35c14267752bab91",
        evidence=Evidence.SOURCE,
    ),
    Fault(
        id="xccl-send-recv-hang",
        hangs=True,
        symptom="A blocking send or recv can deadlock: on torch 2.10 with oneCCL 2021.17, and on "
        "2.11 when it is not part of a batch.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.10", "2.12"),),
        cure="Upgrade to torch 2.12.",
        link=f"{_REPOSITORY}/commit/f09e211c915d19fc2033618481c3737fc9a91e47",
        evidence=Evidence.SOURCE,
    ),
    Fault(
        id="xccl-point-to-point-hang",
        hangs=True,
        symptom="send, recv, gather and scatter can hang.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.8", "2.9"),),
        cure="Set CCL_SEND=direct and CCL_RECV=direct, or upgrade to torch 2.9.",
        link="https://github.com/pytorch/pytorch/issues/156782",
        evidence=Evidence.REPORT,
    ),
    Fault(
        id="xccl-blocking-wait",
        symptom="With TORCH_XCCL_BLOCKING_WAIT=1, an async call's wait raises unless the call has "
        "finished already. Synchronous calls work.",
        backends=_XCCL,
        versions=(Span(Component.TORCH, "2.8", "2.12"),),
        when=Condition.SETTING,
        setting="TORCH_XCCL_BLOCKING_WAIT=1 is set",
        cure="Unset TORCH_XCCL_BLOCKING_WAIT, or upgrade to torch 2.12.",
        link=_SOURCE.replace("2.12", "2.10"),
        evidence=Evidence.SOURCE,
        silent=False,
    ),
    Fault(
        id="oneccl-b60-all-reduce-hang",
        hangs=True,
        symptom="all_reduce hangs, and then the device is lost. Seen with oneCCL 2022.0.0 and "
        "2022.1.1 on eight cards.",
        backends=_XCCL,
        versions=(Span(Component.ONECCL, "2022.0"),),
        when=Condition.ARC_B60,
        cure="Set CCL_ALLREDUCE=ring, or use oneCCL 2021.17.2.",
        link="https://github.com/uxlfoundation/oneCCL/issues/215",
        evidence=Evidence.REPORT,
        warns=True,
    ),
    Fault(
        id="oneccl-kvs-needs-mpi",
        symptom="With CCL_KVS_MODE=mpi, oneCCL aborts unless the program has initialized MPI. "
        "`distcompat run` and distcompat.init() do that.",
        errors=("Attempting to use an MPI routine",),
        backends=("xccl", "ccl"),
        when=Condition.SETTING,
        setting="CCL_KVS_MODE=mpi is set",
        cure="Put `from mpi4py import MPI` before init_process_group, or unset CCL_KVS_MODE.",
        link="https://github.com/argonne-lcf/user-guides/blob/main/docs/aurora/data-science/"
        "frameworks/oneCCL.md",
        evidence=Evidence.REPRODUCED,
    ),
    Fault(
        id="xccl-not-built",
        symptom="torch's wheels for Intel GPUs have no XCCL.",
        errors=("Distributed package doesn't have XCCL built in",),
        versions=(Span(Component.XPU), Span(Component.TORCH, fixed="2.8")),
        cure="Upgrade to torch 2.8, or install oneccl_bindings_for_pytorch and ask for ccl.",
        link="https://github.com/intel/intel-extension-for-pytorch/issues/839",
        evidence=Evidence.REPORT,
    ),
)
