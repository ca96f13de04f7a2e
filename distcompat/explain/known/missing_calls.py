"""The errors of a backend that lacks a call, an op or a dtype."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, not_with, only_with

# torch spells a backend's name in lower case, unlike the attention backends of other libraries.
_NAME = r"(?:Backend (?=[a-z])|ProcessGroup ?)(?P<backend>[\w-]{2,30}?) ?"
_CALL = (
    r"(?P<call>_?(?:all_?(?:reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier)"
    r"(?!_sparse)\w{0,40})"
)
_IN_A_FALLBACK = "makes the call from those that the backend has: add `import distcompat.auto`."

ERRORS = (
    KnownError(
        id="backend-cannot-split",
        signs=(
            "its backend does not support splitting",
            "No device associated with the default pg, not safe to split",
        ),
        meaning="torch could not split a group. That needs a backend that can, such as NCCL, and "
        "a group that is bound to a device.",
        causes=(
            only_with(
                r"No device associated",
                "The script calls split_group, and init_process_group had no device_id=. Pass it, "
                "or use new_group.",
            ),
            not_with(
                r"No device associated",
                "init_process_group was given device_id=, which makes DeviceMesh and new_group "
                "split, with a backend such as gloo. Leave device_id= out.",
            ),
            not_with(
                r"No device associated", "On Intel GPUs, the same happens with XCCL: xccl-no-split."
            ),
            not_with(
                r"No device associated",
                "The script calls split_group itself. That needs device_id= and NCCL; otherwise "
                "use new_group.",
            ),
        ),
        next=commands.REPAIRED,
        repair="gives DeviceMesh new groups instead: add `import distcompat.auto`.",
    ),
    KnownError(
        id="debug-wrapper-lacks-call",
        signs=(
            "Backend gloo does not support allgather_into_tensor_coalesced",
            "Backend nccl does not support allgather_into_tensor_coalesced",
            "Backend gloo does not support reduce_scatter_tensor_coalesced",
            "Backend nccl does not support reduce_scatter_tensor_coalesced",
        ),
        meaning="The group lacks a coalesced call that DTensor and the functional collectives use.",
        causes=(
            "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the group in a checker that does not pass "
            "the call on, as in torch 2.8 to 2.10. Unset it, or use INFO.",
            "torch is older than the call: gloo has it from 2.3.",
        ),
        next="env -u TORCH_DISTRIBUTED_DEBUG <the job's command>",
        repair=_IN_A_FALLBACK,
    ),
    KnownError(
        id="nccl-call-too-new",
        signs=("ProcessGroup nccl does not support _", "no support for _allgather_base in NCCL"),
        meaning="This torch's NCCL group lacks a single-tensor collective that later releases "
        "have.",
        causes=(
            "torch is old, such as 1.11. Upgrade it: distcompat too needs 2.1 or later.",
            "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the group in a checker that lacks the call. "
            "Unset it.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="backend-lacks-collective",
        signs=(
            "does not support",
            "no support for ... process group",
            "is currently not supported with",
        ),
        patterns=(
            rf"{_NAME}does not support {_CALL}",
            rf"no support for {_CALL} in (?P<backend>\w{{2,30}}) process group",
            rf"{_CALL} is currently not supported with (?P<backend>\w{{2,30}})",
        ),
        meaning="The backend {backend} does not have {call}.",
        causes=(
            "It never had the call, or not in this release. Make it from those that it has, "
            "or on a group of another backend.",
            "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the group in a checker that lacks some "
            "calls. Unset it.",
        ),
        next=commands.REPAIRED,
        repair=_IN_A_FALLBACK,
    ),
    KnownError(
        id="backend-lacks-feature",
        signs=("does not support", "does not yet support", "does not implement"),
        patterns=(rf"{_NAME}does not (?:yet )?(?:support|implement) (?P<call>\w[\w ]{{1,40}})",),
        meaning="The backend {backend} does not have this: {call}.",
        causes=(
            "Only some backends have it. Use a group of one that does, such as "
            'new_group(backend="gloo") for send, recv and monitored_barrier, or do without '
            "it.",
            "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the group in a checker that lacks some "
            "calls. Unset it.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="backend-lacks-part",
        signs=(
            "Work::getFuture not implemented",
            "Work::result() not implemented",
            "monitored_barrier is only implemented for GLOO",
            "isn't implementd on backend",
            "isn't implemented on backend",
            "ProcessGroupUCC ... Operation is not supported",
            "does not support all_reduce with sparse",
            "Point-to-point communication as the first call is not supported",
            "sourceRank() may only be called on",
            "monitored_barrier requires a group with a CPU-capable",
            "Work::getFutureResult not implemented",
            "allreduce of sparse tensors only works with",
            "does not support shrinking operations",
        ),
        meaning="The backend lacks something that this call needs, and that only some "
        "backends have.",
        causes=(
            not_with(
                r"first call|UCC|sourceRank|sparse|shrinking",
                'Use a group of a backend that has it, such as new_group(backend="gloo"). DDP '
                "needs futures, and monitored_barrier needs gloo.",
            ),
            only_with(
                r"first call",
                "With ccl, a send or recv cannot be a group's first call. Make a collective first.",
            ),
            only_with(
                r"shrinking",
                "shrink_group needs a recent NCCL. Elsewhere, make a new group of the ranks that "
                "remain.",
            ),
            only_with(r"UCC", "With UCC, the library was built without this device's transport."),
            only_with(
                r"sourceRank",
                "Only a recv has a source, and only gloo and MPI can receive from any rank. Pass "
                "src=.",
            ),
            only_with(
                r"sparse",
                "Make the tensor dense, as with sparse=False in an Embedding, or use gloo.",
            ),
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="group-lacks-method",
        signs=(
            "_distributed_c10d. ... object has no attribute",
            "ProcessGroup ... object has no attribute",
        ),
        patterns=(
            r"(?P<owner>\b(?:ProcessGroup\w{0,20}|(?<=c10d\.)\w{2,30}))\W+object has no "
            r"attribute \W?(?P<call>\w{1,60})",
        ),
        meaning="In this torch, {owner} has no {call} in Python.",
        causes=(
            "The script, or a library, uses the internals of another release. Call the function "
            "of torch.distributed with group=, or install the torch that the library asks for.",
            "A group and its backend have different methods, and the script holds the other one.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="backend-takes-one-device",
        signs=("process group does not support multi-GPU collectives",),
        meaning="The backend takes one tensor from each process, and was given several.",
        causes=(
            "One process drives several GPUs, as DDP in an old torch does by default. Start one "
            "for each GPU, and pass device_ids=[local_rank].",
        ),
        next="grep -rnE 'DistributedDataParallel|_multigpu' <the script's folder>",
    ),
    KnownError(
        id="barrier-device-ids",
        signs=("device_ids not supported for the selected backend",),
        meaning="This torch's barrier takes device_ids= only on NCCL.",
        causes=(
            "The script was written for NCCL, and its backend was changed. Leave device_ids= out.",
        ),
        next="grep -rn device_ids <the script's folder>",
    ),
    KnownError(
        id="backend-lacks-op",
        signs=("Cannot use ReduceOp.",),
        patterns=(
            r"ReduceOp\.(?P<op>\w+) with (?!non-|boolean|\w+ tensors|torch\.)(?P<backend>\w+)",
        ),
        meaning="The backend {backend} does not have ReduceOp.{op}.",
        causes=(
            "For AVG or PREMUL_SUM, use SUM and scale; in FSDP2, "
            "set_force_sum_reduction_for_comms(True). For another op, gather and reduce on "
            "each rank.",
        ),
        next=commands.REPAIRED,
        repair=_IN_A_FALLBACK,
    ),
    KnownError(
        id="backend-lacks-dtype",
        signs=(
            "data type is not supported for ... process group",
            "Unsupported data type for ... process group",
            "type for NCCL reduction",
            "HCCL ... Unsupported data type",
            "Gloo does not support ... dtype",
            "Unconvertible NCCL type",
        ),
        patterns=(r"^(?!.*Unconvertible NCCL type(?! [A-Z]))",),
        meaning="The backend does not take tensors of this dtype.",
        causes=("Reduce in a wider dtype, and move data as uint8.",),
        next=commands.REPAIRED,
    ),
)
