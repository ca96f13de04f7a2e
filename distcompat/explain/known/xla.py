"""The errors of torch_xla and its compiler."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="xla-mixed-layouts",
        signs=("mix of layout constrained and unconstrained",),
        meaning="One graph has collectives with a pinned layout and others without.",
        causes=(
            "xm's collectives were called with different pin_layout. Use one kind in a step: "
            "pass pin_layout=False to all, and to xm.optimizer_step.",
        ),
        next="grep -rn pin_layout <the script's folder>",
    ),
    KnownError(
        id="xla-collectives-under-spmd",
        signs=(
            "operand_count() == split_count",
            "XLA backend is not supported with SPMD",
            "PartitionId instruction is not supported for SPMD",
            "Side-effect HLO must have sharding",
        ),
        meaning="xm's collectives, and the xla backend, do not work under SPMD.",
        causes=(
            "The script calls one after xr.use_spmd(). There the compiler adds the collectives: "
            "use mark_sharding, and a gloo group for the hosts.",
            not_with(
                r"spmd|sharding",
                "Without SPMD, all_to_all's split_count is not the size of its group.",
            ),
        ),
        next="grep -rn 'use_spmd\\|XLA_USE_SPMD' <the script's folder>",
    ),
    KnownError(
        id="xla-bad-replica-groups",
        signs=(
            "replica groups should contain",
            "Replica groups expected to be of uniform size",
            "is not named in instruction's replica-groups",
            "is repeated in instruction's replica-groups",
            "shard_count == subgroup_size",
            "Replica groups must be",
        ),
        meaning="A collective's groups do not name every replica once, in groups of one size.",
        causes=(
            only_with(
                r"uniform size|is repeated",
                "groups= has groups of different sizes, or names a replica twice.",
            ),
            "groups= has only this rank's group. Pass the full list on every replica.",
            "torch_xla has dropped a subgroup of torch.distributed (xla-subgroups-dropped), which "
            "distcompat repairs.",
            only_with(r"shard_count", "shard_count is not the size of a group."),
        ),
        next=commands.REPAIRED,
    ),
    KnownError(
        id="xla-runtime-started-early",
        signs=(
            "Runtime is already initialized",
            "ComputationClient already initialized",
            "Check failed: !was_initialized",
            "Check failed: !g_computation_client_initialized",
            "Computation cache has already been initialized",
            "Cannot replicate if number of devices",
            "AssertionError: ... results for replica",
            "Can't change device type after XLA runtime is initialized",
        ),
        meaning="XLA's runtime was started twice, or before it had been set up.",
        causes=(
            only_with(
                r"Computation cache",
                "xr.initialize_cache came after the first computation, or twice. Call it once, "
                "before any.",
            ),
            "The script touched the device before xmp.spawn. Move every such call into the "
            "spawned function; in a notebook, restart the kernel.",
            "The first start had failed. That error is earlier in the log.",
        ),
        next="grep -rn 'xla_device\\|torch_xla.device' <the script's folder>",
    ),
    KnownError(
        id="tpu-busy",
        signs=(
            "TPU is already in use by",
            "/dev/accel ... Device or resource busy",
            "/dev/vfio ... Device or resource busy",
            "/dev/accel ... Operation not permitted",
            "libtpu.so already in use",
            "libtpu multi-process lockfile",
        ),
        meaning="Another process holds the TPU.",
        causes=(
            "It is a notebook, what is left of an earlier job, or this job's parent. End it, "
            "and remove /tmp/libtpu_lockfile.",
        ),
        next="sudo lsof -w /dev/accel* /dev/vfio/*",
    ),
    KnownError(
        id="xla-mesh-master-gone",
        signs=("Failed to connect to ... mesh master", "mesh_service.cc ... WaitForConnected"),
        meaning="On the old XRT runtime, process 0 serves the others, and this one could not "
        "reach it.",
        causes=(
            "Process 0 had finished or failed already. End the spawned function with "
            "xm.rendezvous, and call none outside it.",
            "On a pod, it was not started on the first host, or cannot be reached there.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="tpu-not-found",
        signs=(
            "Failed to get TPU metadata",
            "Error: libtpu not found",
            "TPU initialization failed: No ... device found",
        ),
        meaning="torch_xla was told to use a TPU, and found none, or no library for it.",
        causes=(
            first_with(r"libtpu", "libtpu is not installed. Install torch_xla[tpu]."),
            "The machine is no TPU VM, or its container was not given the TPU and the host's "
            "network. Elsewhere, set PJRT_DEVICE to what it has.",
        ),
        next="env | grep -E '^(PJRT|TPU)_'",
    ),
    KnownError(
        id="tpu-hosts-disagree",
        signs=(
            "slice_builder_worker_addresses",
            "Failed to get global TPU topology",
            "Failed to establish SliceBuilder",
            "Invalid system configuration: ... host topology",
            "TPU initialization failed",
        ),
        meaning="The TPU did not start, or its hosts did not find each other.",
        causes=(
            "On a pod, the command was not started on every host at once. Use --worker=all.",
            first_with(
                r"worker_addresses|host topology",
                "A variable describes another topology, as TPU_PROCESS_ADDRESSES does on Kaggle. "
                "Unset it.",
            ),
            first_with(
                r"^(?!.*(?:topology|slice|address|deadline))",
                "libtpu is not the release that this torch_xla needs, or another process holds "
                "the TPU.",
            ),
        ),
        next="env | grep ^TPU_",
    ),
    KnownError(
        id="xla-out-of-memory",
        signs=(
            "RESOURCE_EXHAUSTED ... hbm",
            "Ran out of memory in memory space",
            "RESOURCE_EXHAUSTED ... allocat",
            "RESOURCE_EXHAUSTED ... Attempting to reserve",
        ),
        meaning="The graph does not fit in the device's memory.",
        causes=(
            only_with(
                r"space [vs]mem",
                "One kernel's blocks do not fit in the core's own small memory. Use smaller "
                "blocks.",
            ),
            "The batch or the model is too large. Shard more, or lower the batch size.",
            "Several steps have become one graph. End each with torch_xla.sync() or "
            "xm.mark_step().",
        ),
        next="PT_XLA_DEBUG=1 <the job's command>",
    ),
    KnownError(
        id="xla-no-device",
        signs=(
            "$PJRT_DEVICE is not set",
            "Missing XLA configuration",
            "Unknown PJRT_DEVICE",
            "Unknown runtime device",
        ),
        meaning="torch_xla does not know which device to use.",
        causes=("Set PJRT_DEVICE to TPU, NEURON or CPU, and install that device's plugin.",),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="xla-not-an-xla-tensor",
        signs=(
            "Input tensor is not an XLA tensor",
            "Expected XLA tensor. Got",
            "Check failed: device.type() == at::kXLA",
        ),
        meaning="An XLA op or collective was given a tensor that is on another device.",
        causes=(
            "The tensor was left on the CPU. Move it to the XLA device, or use a gloo group "
            "for it.",
        ),
        next="XLA_IR_DEBUG=1 <the job's command>",
    ),
    KnownError(
        id="xla-group-not-a-slice",
        signs=(
            "Given slice length doesn't equal to a side",
            "Given slice isn't a range with evenly",
            "slice doesn't have a correct st",
            "Can't infer process group mesh from given ranks",
        ),
        meaning="torch_xla must work out every rank's group from this one's, and these ranks are "
        "no row or column of a grid.",
        causes=(
            "Give new_group equal blocks of neighbours, or ranks at one stride across the whole "
            "job.",
        ),
        next="grep -rn new_group <the script's folder>",
    ),
    KnownError(
        id="xla-process-count",
        signs=("Unsupported nprocs",),
        meaning="xmp.spawn does not take this number of processes.",
        causes=(
            "Under PJRT, nprocs is None or 1. Leave it out, and limit the devices with their "
            "own variables.",
        ),
        next="grep -rn nprocs <the script's folder>",
    ),
    KnownError(
        id="xla-replicas-differ",
        signs=(
            "Core halted unexpectedly",
            "unexpected peer shows up in the launch group",
            "Failed to meet rendezvous",
        ),
        meaning="The replicas did not all run the same program to its end.",
        causes=(
            "Some ran another graph, as when only one prints or saves a tensor. Do the same on "
            "all.",
            first_with(r"meet rendezvous", "One has died. Read its log."),
            not_with(
                r"launch group|meet rendezvous",
                "A check in the program failed on the core. The rest of the message says which.",
            ),
        ),
        next="PT_XLA_DEBUG=1 <the job's command>",
    ),
    KnownError(
        id="xla-first-replica-lost",
        signs=(
            "mesh_service.cc ... Failed to retrieve mesh configuration",
            "mesh_service.cc ... Failed to connect to client mesh master",
            "mesh_service.cc ... WaitForConnected",
        ),
        role=Role.AFTERMATH,
        meaning="This replica could not reach the first, which serves the others under XRT.",
        causes=(
            "The first replica had failed, or had already finished. Read its log, and end the "
            "function with xm.rendezvous.",
            "Across hosts, XRT_MESH_SERVICE_ADDRESS is wrong or blocked.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="xla-binding-refused",
        signs=("TypeError: _xla_ ... incompatible function arguments",),
        meaning="torch_xla's Python passed its C++ an argument of the wrong type.",
        causes=(
            "An argument of the call is of another type than it takes, such as a list for a "
            "tensor. 'Invoked with' shows them.",
            "It is a fault of this release, as with groups= in the all_gather of 1.11. Upgrade.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="xla-error",
        signs=(
            "Bad StatusOr access",
            "Non-OK-status:",
            "RET_CHECK failure",
            "torch_xla/csrc ... Check failed",
            "/xla_client/ ... Check failed",
            "Exception in device=TPU",
            "XlaRuntimeError",
        ),
        role=Role.GENERAL,
        meaning="XLA has failed, for a reason that distcompat does not know in detail.",
        causes=(
            "The status after this has the reason. Tensors are lazy, so the line at fault is "
            "before the one in the traceback.",
            "torch, torch_xla and the device's plugin are not of one release.",
        ),
        next="XLA_IR_DEBUG=1 XLA_HLO_DEBUG=1 <the job's command>",
    ),
)
