"""What torch's watchdog over NCCL and RCCL says when a call does not finish."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role

ERRORS = (
    KnownError(
        id="nccl-watchdog-timeout",
        signs=(
            "Watchdog caught collective operation timeout",
            "WorkNCCL( ... before timing out",
            "Timeout at NCCL work",
            "detected by watchdog at work",
            "dump signal due to a collective timeout",
            "Observed flight recorder dump signal",
            "ProcessGroupNCCL ... Operation timed out",
        ),
        role=Role.WAITING,
        meaning="A collective did not finish in time, unless an error of NCCL comes with this. "
        "The rank that prints it was waiting, and is seldom the one at fault.",
        causes=(
            "A rank never made this call: it died, stalled or took another branch. Find the "
            "first rank to fail, or the one that printed no time-out: `distcompat explain "
            "--log` does, in the output of all ranks.",
            "A rank was only slow, as when rank 0 alone saves, evaluates or prepares data. "
            "Raise timeout= in init_process_group.",
            "The ranks made different calls, or have different numbers of batches. The flight "
            "recorder shows each rank's last call: run as below, with "
            "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and read the dumps with torchfrtrace.",
            "If it is the job's first call, the GPUs cannot reach each other. Try "
            "NCCL_P2P_DISABLE=1 within a node, and check NCCL_SOCKET_IFNAME across nodes.",
        ),
        next="TORCH_NCCL_TRACE_BUFFER_SIZE=2000 <the job's command>",
    ),
    KnownError(
        id="nccl-watchdog-stuck",
        signs=(
            "watchdog got stuck for",
            "Heartbeat monitor timed out",
            "Terminating the process after attempting to dump debug info",
            "Could not acquire GIL within",
        ),
        role=Role.WAITING,
        meaning="The watchdog's own thread was blocked, so torch's monitor ended the process.",
        causes=(
            "A CUDA or NCCL call hangs, often because another rank has died or left out a "
            "collective. Find the first rank to fail.",
            "Another thread held the GIL, or the process was paused, for minutes. If that is "
            "expected, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="nccl-watchdog-error",
        signs=("watchdog thread terminated with exception",),
        role=Role.GENERAL,
        patterns=(r"exception: (?:CUDA|HIP) error",),
        meaning="NCCL's watchdog met an error as it checked on the calls in flight, and ended the "
        "process.",
        causes=(
            "The rest of the message is the reason. An error of the GPU may be any earlier "
            "kernel's: CUDA_LAUNCH_BLOCKING=1 finds it.",
        ),
        next=commands.WHOLE_LOG,
    ),
)
