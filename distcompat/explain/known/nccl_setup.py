"""The errors of NCCL and RCCL as they set up a group: ranks, memory and variables."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="nccl-shared-memory-missing",
        signs=(
            "Error while attaching to shared memory segment",
            "Call to shm_open failed : No such file",
        ),
        meaning="NCCL could not open a buffer that another rank of this host should have made in "
        "/dev/shm.",
        causes=(
            not_with(
                r"nccl-\w{6} \(size [1-9]|shm_open",
                'With "size 0" or a garbled name, the ranks chose different kinds of host memory, '
                "as they do from NCCL 2.26 where a NUMA node has no memory or no CPUs. Set "
                "NCCL_CUMEM_HOST_ENABLE=0.",
            ),
            "The ranks are in containers with separate /dev/shm, or systemd's RemoveIPC has "
            "deleted the file. NCCL_SHM_DISABLE=1 avoids it, at a cost in speed.",
            "The other rank could not make it, since /dev/shm is full, or has ended. Read its log.",
        ),
        next="NCCL_CUMEM_HOST_ENABLE=0 <the job's command>",
    ),
    KnownError(
        id="nccl-shared-memory",
        signs=(
            "Error while creating shared memory segment",
            "failed to extend /dev/shm",
            "Call to posix_fallocate failed",
            "failed to create shared memory file",
            "/dev/shm/nccl ... No space left",
            "Could not map /dev/shm",
            "Call to shm_open failed",
        ),
        meaning="NCCL could not make its buffers in /dev/shm.",
        causes=(
            not_with(
                r"denied|read-only|no such file",
                "/dev/shm is too small, as a container's 64 MB is. Start it with --shm-size=1g or "
                "--ipc=host; in Kubernetes, mount an emptyDir with medium: Memory there.",
            ),
            first_with(
                r"denied|read-only|no such file",
                "/dev/shm is missing, or this user may not write there. Its mode should be 1777.",
            ),
        ),
        next="df -h /dev/shm",
    ),
    KnownError(
        id="nccl-duplicate-gpu",
        signs=("Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
        meaning="Two ranks of one group are on the same GPU, which NCCL refuses.",
        causes=(
            "The ranks never chose a device, so all use GPU 0. Call "
            "torch.cuda.set_device(local_rank) before the first collective.",
            "The node runs more ranks than it has visible GPUs. Lower --nproc-per-node, or "
            "check CUDA_VISIBLE_DEVICES.",
        ),
        next="nvidia-smi -L",
    ),
    KnownError(
        id="nccl-not-ready",
        signs=(
            "Attempt to use communicator before the previous operation returned",
            "Unconvertible NCCL type",
            "NCCL operation in progress",
        ),
        meaning="A non-blocking communicator was used before it was ready, or NCCL gave a "
        "result that this torch does not know.",
        causes=(
            "Non-blocking mode is on, as device_id= makes it in some releases. Set "
            "TORCH_NCCL_USE_COMM_NONBLOCKING=0.",
            "An earlier call had failed. Look for its 'NCCL WARN' line.",
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-size-mismatch",
        signs=(
            "Message truncated : receiv",
            "collective mismatch error",
            "NET/IB : req ... mismatch",
        ),
        meaning="NCCL received a message of another size than it expected.",
        causes=(
            "The ranks made different calls, or passed different sizes.",
            first_with(
                r"truncated ?: received",
                "They differ in NCCL's version or in its variables, such as NCCL_ALGO and "
                "NCCL_PROTO. Make them alike on every node.",
            ),
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="nccl-ranks-disagree",
        signs=(
            "Mismatched NCCL version detected",
            "Bootstrap Root : mismatch in",
            "ranks has already checked in",
            "Invalid rank requested",
        ),
        meaning="The ranks disagree on NCCL's version, on the size of the job, or on who is who.",
        causes=(
            first_with(r"version", "The nodes have different environments. Load the same on all."),
            first_with(
                r"checked in|invalid rank|rank count|nranks",
                "Two processes have one RANK, or WORLD_SIZE differs. Check each node's "
                "--node-rank.",
            ),
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="nccl-graph-capture",
        signs=(
            "NCCL cannot be captured in a graph",
            "must either be all uncaptured or all captured",
            "can be CUDA graph captured",
            "Capturing NCCL collectives is only allowed",
            "Capturing XCCL collectives is only allowed",
            "when stream is capturing",
            "Stream is not being captured by the expected graph",
        ),
        patterns=(r"(?i)ccl|c10d|Cuda failure|expected graph|uncaptured",),
        meaning="A call could not be recorded in a device graph.",
        causes=(
            only_with(
                r"only allowed|cannot be captured",
                "The backend or the driver is too old to capture collectives. Upgrade it, or run "
                "without graphs.",
            ),
            "Something that cannot be captured ran during the capture, such as a group's first "
            "call, which sets it up. Run each collective once before capturing.",
            "Another thread, such as NCCL's watchdog, used the GPU meanwhile. Pass "
            'capture_error_mode="thread_local".',
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-bad-variable",
        signs=(
            "Invalid NCCL_COMM_ID",
            "Unrecognized element token",
            "Unrecognized prefix token",
            "no algorithm/protocol available for function",
            "specify a valid NCCL_NET_FORCE_MERGE",
            "All entries except the first must have a prefix",
            "NCCL_IB_SUBNET_PREFIX_LEN= ... is out of range",
        ),
        meaning="An NCCL_ variable has a value that this NCCL cannot use.",
        causes=(
            not_with(
                r"COMM_ID|FORCE_MERGE|NCCL_IB_",
                "NCCL_ALGO or NCCL_PROTO is misspelt, or leaves this collective no algorithm, as "
                "Tree does for all but all_reduce. Unset it.",
            ),
            "The variable that the message names is not in the form that it asks for, or names a "
            "host that does not resolve.",
        ),
        next="env | grep ^NCCL_",
    ),
    KnownError(
        id="nccl-out-of-memory",
        signs=(
            "Cuda failure ... out of memory",
            "Failed to CUDA calloc",
            "Failed to CUDA malloc",
            "Failed to CUDA host alloc",
            "HIP failure ... out of memory",
            "[Rem Allocator] Allocation failed",
        ),
        meaning="NCCL could not allocate its own buffers, which lie outside torch's allocator.",
        causes=(
            only_with(
                r"host alloc",
                "The host could not pin more memory. Raise `ulimit -l` and the job's memory; "
                "under WSL, pinned memory is scarce.",
            ),
            "torch's cache has filled the GPU before the group's first call. Make one collective "
            "early, or leave room with a smaller batch.",
            "Another process holds the GPU, or every rank has also touched GPU 0. Call "
            "torch.cuda.set_device first.",
            only_with(
                r"Failed to CUDA",
                "NCCL prints this for any failed allocation. A 'Cuda failure' line before it may "
                "give another reason.",
            ),
        ),
        next="nvidia-smi",
    ),
)
