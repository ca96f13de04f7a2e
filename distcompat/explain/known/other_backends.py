"""The errors of MPI, UCX and Ascend's HCCL."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, not_with, only_with

ERRORS = (
    KnownError(
        id="mpi-not-initialized",
        signs=("Attempting to use an MPI routine", "before MPI_INIT was invoked"),
        meaning="MPI was called before it was initialized, or after it was finalized.",
        causes=(
            not_with(
                r"after finaliz",
                "With oneCCL, CCL_KVS_MODE=mpi needs it first: oneccl-kvs-needs-mpi. Put `from "
                "mpi4py import MPI` before init_process_group, or unset the variable.",
            ),
            "If it comes at exit, a group outlived MPI. Call destroy_process_group().",
        ),
        next="mpiexec -n 2 distcompat run <the script>",
    ),
    KnownError(
        id="mpi-cannot-start",
        signs=(
            "Fatal error in PMPI_Init",
            "Fatal error in MPI_Init",
            "Fatal error in internal_Init",
            "An error occurred in MPI_Init",
            "not enough slots available in the system",
            "has detected an attempt to run as root",
        ),
        meaning="MPI did not start.",
        causes=(
            only_with(
                r"as root",
                "Open MPI refuses the user root. Run as another, or pass --allow-run-as-root.",
            ),
            not_with(
                r"slots",
                "The launcher is not that of the MPI which was loaded, or srun lacks --mpi=pmix.",
            ),
            not_with(r"slots", "Its network did not come up. Try FI_PROVIDER=tcp."),
            only_with(
                r"slots",
                "More ranks were asked for than the hosts have slots. List more in the host file, "
                "or pass --oversubscribe.",
            ),
        ),
        next='mpiexec -n 2 python -c "from mpi4py import MPI"',
    ),
    KnownError(
        id="mpi-size-mismatch",
        signs=("MPI_ERR_TRUNCATE", "Fatal error in ... Message truncated"),
        meaning="MPI received a larger message than it expected.",
        causes=("The ranks made different calls, or passed different sizes.",),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="mpi-argument-refused",
        signs=("MPI_ERR_ROOT", "MPI_ERR_RANK", "MPI_ERR_COUNT", "MPI_ERR_TAG"),
        patterns=(r"(?i)MPI_ERR_\w+: invalid",),
        meaning="MPI refused an argument of a call as out of range.",
        causes=(
            only_with(
                r"ERR_R",
                "src= or dst= is not a rank of the group. If every process says that it is rank 0 "
                "of 1, the launcher is not that of the MPI which torch loaded.",
            ),
            only_with(r"ERR_COUNT", "The tensor has 2**31 elements or more. Send it in parts."),
            only_with(r"ERR_TAG", "tag= is negative, or above this MPI's limit."),
        ),
        next='mpiexec -n 2 python -c "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"',
    ),
    KnownError(
        id="cross-memory-attach-denied",
        signs=(
            "Reading from remote process' memory failed",
            "process_vm_readv ... Operation not permitted",
            "process_vm_readv ... Permission denied",
        ),
        meaning="MPI or libfabric may not read another rank's memory on the same host.",
        causes=(
            "The system or the container forbids ptrace. Set kernel.yama.ptrace_scope=0, or "
            "start the container with --cap-add SYS_PTRACE.",
            "If that is not allowed, choose a transport that does without it: FI_PROVIDER=tcp.",
        ),
        next="sysctl kernel.yama.ptrace_scope",
    ),
    KnownError(
        id="mpi-error",
        signs=(
            "Fatal error in PMPI_",
            "Fatal error in MPI_",
            "*** An error occurred in MPI_",
            "Error: MPI error in:",
        ),
        role=Role.GENERAL,
        meaning="A call of MPI failed. The lines after this, its error stack, say why.",
        causes=(
            "The last line of that stack has the reason. Often another rank had ended, or the "
            "network between them had failed.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="ucx-error",
        signs=("UCX ERROR", "UCC ERROR"),
        role=Role.GENERAL,
        meaning="UCX or UCC, beneath MPI or the ucc backend, has failed.",
        causes=(
            "It picked a device that the other hosts cannot reach. Set UCX_NET_DEVICES and "
            "UCX_TLS.",
            "`ulimit -l` is too low, or another rank has ended.",
        ),
        next="ucx_info -d",
    ),
    KnownError(
        id="hccl-timeout",
        signs=(
            "EI0002:",
            "EI0006:",
            "The wait execution of the Notify register times out",
            "Getting socket times out",
            "HCCL watchdog ... timeout",
            "WorkHCCL( ... before timing out",
        ),
        role=Role.WAITING,
        meaning="HCCL waited for other ranks in vain.",
        causes=(
            "One has died, or never made this call. Find the first rank to fail.",
            "One was only slow. Raise HCCL_CONNECT_TIMEOUT and HCCL_EXEC_TIMEOUT.",
            "The NPUs' own network is down between the hosts, or their TLS settings differ.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="hccl-error",
        signs=(
            "HCCL error in:",
            "ProcessGroupHCCL.cpp ... NPU function error",
            "HCCL function error",
            "ERR02200",
            "EJ0001:",
        ),
        role=Role.GENERAL,
        meaning="Ascend's HCCL has failed. Its own log, under ~/ascend/log, has the reason.",
        causes=(
            "What is left of an earlier job holds the devices or HCCL's port.",
            "CANN, its driver and torch-npu are not of one release.",
            "Two ranks are on one NPU, or the hosts cannot reach each other. Check HCCL_IF_IP "
            "and HCCL_SOCKET_IFNAME.",
        ),
        next="npu-smi info",
    ),
)
