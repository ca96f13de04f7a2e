"""The messages of NCCL and RCCL that name no cause: general errors, aftermath and warnings."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

_LAST_ERROR = only_with(
    r"Last error: (?:\[rank\d+\]: )?(?!Exception raised|Traceback|Unknown NCCL)[a-z]",
    "The words after 'Last error:' are the reason. The causes below are only the usual ones.",
)
_PEER_LOST = r"(?:retcode |res=)6\b"  # ncclRemoteError

ERRORS = (
    KnownError(
        id="nccl-id-not-received",
        signs=(
            "retrieving ncclUniqueId from",
            "is setting up NCCL communicator",
            "possible application crash on rank 0",
        ),
        role=Role.WAITING,
        meaning="This rank reached a group's first collective, and the group's rank 0 never "
        "sent it NCCL's id.",
        causes=(
            "Rank 0 had died. Find the first rank to fail.",
            first_with(
                r"time(?:d )?out",
                "Rank 0 was busy for longer than the timeout, as in preparing data before a "
                "barrier. Raise timeout= in init_process_group.",
            ),
            "The ranks created or first used their groups in different orders.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="nccl-aborted",
        signs=(
            "NCCL communicator was aborted",
            "Some NCCL operations have failed or timed out",
            "we are taking the entire process down",
            "remote error detected from rank",
            "NCCL communicator encountered error set by ProcessGroupNCCL",
        ),
        role=Role.AFTERMATH,
        meaning="torch gave up the communicator after an earlier error or time-out.",
        causes=(
            "A collective timed out or failed, here or on another rank. That message comes "
            "earlier in the log.",
            "The group was used after it had been destroyed.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="nccl-device-guessed",
        signs=(
            "to perform barrier as devices used by this process",
            "as device used by this process is currently unknown",
            "No device id is provided via",
            "Guessing device ID based on global rank",
            "using the device under current context",
            "did not set/select the default device for the current process",
            "which does not have an explicit index. FSDP will use",
        ),
        role=Role.WARNING,
        meaning="torch had to guess this rank's GPU. That is harmless if the guess is right.",
        causes=(
            "The script never named its device. Call torch.cuda.set_device(local_rank), and "
            "pass device_id= to init_process_group. A wrong guess hangs the job.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="nccl-unbatched-send",
        signs=("An unbatched P2P op (send/recv) was called",),
        role=Role.WARNING,
        meaning="torch says how it runs a lone send or recv on NCCL. It can cost speed, and is "
        "no error.",
        causes=(
            "To avoid it, use batch_isend_irecv. If the job failed, the reason is on another line.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="nccl-transport-failed",
        signs=(
            "Error encountered progressing operation=Setup",
            "Error encountered progressing operation=Connect",
            "Failed to execute operation Setup from rank",
            "Failed to execute operation Connect from rank",
        ),
        patterns=(rf"^(?!.*{_PEER_LOST})",),
        role=Role.GENERAL,
        meaning="NCCL's helper thread could not set up a connection between two ranks. The "
        "'NCCL WARN' line before this, if there is one, says why.",
        causes=(
            "The network did not come up. Check the NCCL_IB_ variables and NCCL_SOCKET_IFNAME; "
            "NCCL_IB_DISABLE=1 shows whether the rest works.",
            "There was no room for its buffers, on the GPU or in /dev/shm.",
            "The other rank had ended. Read its log.",
        ),
        next=commands.NCCL_INFO,
    ),
    KnownError(
        id="nccl-proxy-ended",
        signs=(
            "[Service thread] Accept failed",
            "[Service thread] Error encountered progressing",
            "Failed to execute operation ... from rank",
            "commDestroySync: comm",
            "commReclaim: c",
            "ncclProxyClientGetFd call to",
            "[Service thread] Could not receive type from",
            "ncclProxyCallBlockingUDS call to",
            "ncclProxyClientQueryFdBlocking call to",
            "ncclProxyStop: comm",
            "NCCL WARN Comm ... is in abort state",
            "UDS: Sending data over socket ... Connection refused",
        ),
        # The others are nccl-transport-failed.
        patterns=(r"^(?!.*operation[= ](?:Setup|Connect))", _PEER_LOST),
        role=Role.AFTERMATH,
        meaning="NCCL's helper thread or its clean-up failed, as they do after an earlier error.",
        causes=("The first 'NCCL WARN' line, on this rank or another, has the reason.",),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="nccl-no-libcuda",
        signs=("Failed to find CUDA library",),
        role=Role.WARNING,
        meaning="NCCL could not load the driver's libcuda.so. Some jobs run without it; if this "
        "one then fails in NCCL, start here.",
        causes=(
            "The container or WSL has only libcuda.so.1. Link libcuda.so to it, or name its "
            "folder in NCCL_CUDA_PATH.",
        ),
        next="ldconfig -p | grep libcuda",
    ),
    KnownError(
        id="nccl-driver-lacks-functions",
        signs=(
            "some PFN functions not found in the library",
            "NCCL WARN Retrieve cu ... failed with",
            "Failed to load CUDA missing symbol",
        ),
        role=Role.WARNING,
        meaning="NCCL could not get all the functions that it wants from the driver's libcuda.so, "
        "and goes on without them. If the job then fails in NCCL, start here.",
        causes=(
            "The libcuda that was loaded is older than NCCL's CUDA, or is not the driver's own: a "
            "stub, a compat copy, or a layer that shares GPUs between containers.",
        ),
        next="ldconfig -p | grep libcuda",
    ),
    KnownError(
        id="rccl-routine-warning",
        signs=(
            'Missing "iommu=pt"',
            'Missing "HSA_FORCE_FINE_GRAIN_PCIE',
            "NUMA auto balancing enabled",
        ),
        role=Role.WARNING,
        meaning="RCCL warns of a system setting that can cost speed or stability, and goes on.",
        causes=("Make the setting that the message names, above all if the job hangs.",),
        next="cat /proc/cmdline",
    ),
    KnownError(
        id="nccl-cuda-error",
        signs=(
            "unhandled cuda error",
            "ncclUnhandledCudaError",
            "NCCL WARN Cuda failure",
            "NCCL WARN HIP failure",
            "Cuda failure '",
            "HIP failure: '",
        ),
        patterns=(r"(?i)unhandled ?cuda ?error|(cuda|hip) failure",),
        role=Role.GENERAL,
        meaning="A CUDA call inside NCCL failed. Its 'Cuda failure' line, which "
        "NCCL_DEBUG=WARN prints, says which and why.",
        causes=(
            not_with(r"(?:cuda|hip) failure", "The GPU had no memory left for NCCL's buffers."),
            first_with(
                r"invalid argument|operation not (?:supported|permitted)|unknown error",
                "The container, virtual machine or driver lacks a kind of memory that NCCL uses. "
                "Try NCCL_CUMEM_HOST_ENABLE=0, and then NCCL_CUMEM_ENABLE=0.",
            ),
            "The driver is too old for this NCCL, or the GPUs cannot map each other's memory. For "
            "the second, try NCCL_P2P_DISABLE=1.",
            "An earlier kernel had crashed, and NCCL only noticed. CUDA_LAUNCH_BLOCKING=1 finds "
            "it.",
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-system-error",
        signs=("unhandled system error", "ncclSystemError"),
        role=Role.GENERAL,
        meaning="A system call inside NCCL failed. The 'Last error' line, or NCCL_DEBUG=WARN, "
        "says which.",
        causes=(
            _LAST_ERROR,
            "/dev/shm is too small, as in a container. Start it with --shm-size=1g or --ipc=host.",
            "NCCL picked an interface that the other hosts cannot reach. Set NCCL_SOCKET_IFNAME.",
            "InfiniBand could not be set up, often for a low `ulimit -l`.",
            "Another rank had ended.",
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-invalid-usage",
        signs=(
            "ncclInvalidUsage",
            "ncclInvalidArgument",
            "NCCL error ... invalid usage",
            "NCCL error ... invalid argument",
        ),
        role=Role.GENERAL,
        meaning="NCCL refused how it was called. The 'Last error' line, or NCCL_DEBUG=WARN, "
        "says why.",
        causes=(
            _LAST_ERROR,
            not_with(
                r"invalid ?argument",
                "Two ranks are on one GPU. Call torch.cuda.set_device(local_rank), and start no "
                "more ranks than GPUs.",
            ),
            only_with(
                r"invalid ?argument",
                "An argument is out of range for this NCCL: a root, a peer, a dtype, an op or an "
                "option of the communicator.",
            ),
            "An NCCL_ variable names a network, an interface or an algorithm that is not there.",
            "The ranks made different calls, or load different NCCLs.",
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-internal-error",
        signs=(
            "ncclInternalError",
            "NCCL error ... internal error",
            "NCCL failure ... internal error",
            "Proxy Call to rank ... failed",
        ),
        role=Role.GENERAL,
        meaning="One of NCCL's own checks failed. Up to 2.18 it reports network errors so "
        "too. The 'Last error' line, or NCCL_DEBUG=WARN, says more.",
        causes=(
            _LAST_ERROR,
            "NCCL picked the wrong interface, or another rank had ended. Set NCCL_SOCKET_IFNAME, "
            "and read the other ranks' logs.",
            "Two ranks are on one GPU, or the GPU is out of memory.",
            "It cannot read the topology of this container or virtual machine.",
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-error",
        signs=("NCCL error in:", "Error: NCCL error", "NCCL timeout in:", "Test NCCL failure"),
        role=Role.GENERAL,
        meaning="NCCL has failed, and this line does not say why.",
        causes=(
            "The reason is in a line with 'NCCL WARN' or 'Last error', on this rank or another.",
        ),
        next=commands.NCCL_WARN,
    ),
    KnownError(
        id="nccl-warning",
        signs=("NCCL WARN",),
        role=Role.WARNING,
        meaning="A message of NCCL that distcompat does not know. NCCL prints both its errors "
        "and mere notices so.",
        causes=(
            "If the job failed at once after it, it is the reason. The INFO lines before it "
            "show what NCCL was setting up.",
        ),
        next=commands.NCCL_INFO,
    ),
)
