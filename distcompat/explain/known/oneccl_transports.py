"""The errors of oneCCL's ways between ranks: libfabric, MPI, its store and shared handles."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, first_with, only_with

ERRORS = (
    KnownError(
        id="oneccl-transport-failed",
        signs=(
            "init transport failed",
            "failed to initialize ATL",
            "can't find suitable provider",
            "atl_ofi ... fi_getinfo error",
            "can't create providers for name",
            "can not open network providers",
            "OFI function error",
            "could not initialize OFI api",
            "dlopen (libfabric.so)",
            "atl_ofi ... can't init provider",
            "OFI transport was not initialized",
            "could not initialize any transport library",
            "shm provider is requested",
            "atl_ofi_open_nw_provs failed",
            "filter: can not find network providers",
        ),
        patterns=(r"^(?!.*(?:atl_mpi|with hmem))",),
        meaning="oneCCL's OFI transport did not start.",
        causes=(
            only_with(
                r"dlopen|OFI api|any transport library",
                "oneCCL could not load libfabric. Source its vars.sh, or put the library on "
                "LD_LIBRARY_PATH.",
            ),
            only_with(
                r"shm provider",
                "FI_PROVIDER=shm serves one node only, and needs CCL_ATL_SHM=1. Unset it.",
            ),
            "libfabric has no provider of the name in FI_PROVIDER, or none on FI_PROVIDER_PATH. "
            "Source oneCCL's vars.sh, and try FI_PROVIDER=tcp.",
            "It picked an interface that the other hosts cannot reach. Name one in FI_TCP_IFACE.",
            "The ranks cannot reach the KVS address of rank 0. Name the interface in "
            "CCL_KVS_IFACE.",
        ),
        next="fi_info -l",
    ),
    KnownError(
        id="oneccl-kvs-failed",
        signs=(
            "KVS get error",
            "kvs_get_value ... timeout",
            "pmrt_kvs_get",
            "pmrt_kvs_put",
            "can_use_internal_kvs()",
            "|CCL_ERROR| ... read/write error",
            "connection time ... >= limit",
            "internal_kvs ... failed",
            "internal_kvs ... error",
            "can't find interface ... to get host IP",
            "CCL_ERROR ... get host IP",
            "kvs_get error: ret",
        ),
        patterns=(r"^(?!.*(?:kvs server thread|finalize kvs|closing a socket))",),
        meaning="oneCCL's ranks could not exchange their addresses through its key-value store.",
        causes=(
            only_with(
                r"host IP",
                "CCL_KVS_IFACE names an interface that this host lacks, or none has an address. "
                "Correct it.",
            ),
            "A rank died or came late to the first collective. Read the others' logs; for a large "
            "job, raise CCL_KVS_CONNECTION_TIMEOUT and CCL_KVS_GET_TIMEOUT.",
            "The other hosts cannot reach rank 0's interface. Name it in CCL_KVS_IFACE.",
            "CCL_KVS_MODE=mpi is set, and mpiexec did not start these ranks. Unset it.",
        ),
        next=commands.CCL_INFO,
    ),
    KnownError(
        id="oneccl-mpi-failed",
        signs=(
            "MPI_Comm_create_group error",
            "could not initialize MPI api",
            "PMIx_Init failed",
            "unexpected behaviour of get_pmix_local_coord",
            "Fatal error in PMPI_Comm_create_group",
            "Fatal error in internal_Group_incl",
            "Fatal error in PMPI_Group_incl",
            "atl_mpi ... MPI_Comm_ ... error",
            "atl_mpi ... failed to initialize ATL",
            "atl_mpi ... init transport failed",
            "atl_mpi ... mpi rank should be same",
            "atl_mpi ... was not set",
            "neither I_MPI_ROOT nor ONEAPI_ROOT is set",
            "could not initialize PMIX api",
        ),
        meaning="oneCCL could not use MPI or PMIx as these ranks were started.",
        causes=(
            only_with(
                r"I_MPI_ROOT",
                "Intel MPI's environment is not loaded. Source its vars.sh, or set "
                "CCL_ATL_TRANSPORT=ofi.",
            ),
            only_with(
                r"MPI api|PMIX api",
                "oneCCL could not load that library. Put it on LD_LIBRARY_PATH, or set "
                "CCL_ATL_TRANSPORT=ofi.",
            ),
            "torchrun or Ray started them, so they are not MPI's. Set CCL_ATL_TRANSPORT=ofi and "
            "CCL_PROCESS_LAUNCHER=torchrun, or start each rank with mpiexec.",
            "The MPI that oneCCL loads is not the launcher's.",
        ),
        next="distcompat doctor --env <the job script>",
    ),
    KnownError(
        id="oneccl-transfer-failed",
        signs=(
            "entry failed. atl_status",
            "fi_cq_readerr",
            "atl_comm-> ... fail",
            "unable to read error from cq",
            "MPIDI_OFI_handle_cq_error",
            "cxil_map: write error",
        ),
        meaning="A transfer over libfabric failed in mid-job.",
        causes=(
            "Another rank has ended, or made a call of another size. Read its log.",
            "The network ran out of queues or registered memory. On Slingshot, try "
            "FI_CXI_RX_MATCH_MODE=hybrid, a larger FI_CXI_DEFAULT_CQ_SIZE and "
            "FI_MR_CACHE_MONITOR=userfaultfd.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="oneccl-ipc-failed",
        signs=(
            "zeMemOpenIpcHandle",
            "zeMemGetIpcHandle",
            "ze_fd_manager",
            "CCL_ZE_IPC_EXCHANGE=sockets explicitly",
            "ze_ipc_exchange ==",
            "pidfd_getfd failed",
            "sendmsg_fd",
            "recvmsg_fd",
            "mem_to_ipc_handle",
            "ze_handle_exchange ... fail",
            "ze_handle_manager ... EXCEPTION",
            "|CCL_WARN| ... ptrace_scope",
        ),
        meaning="The ranks of one node could not share their GPU memory.",
        causes=(
            only_with(
                r"pidfd_\w+ failed|ptrace_scope",
                "The kernel is too old for pidfd, or the system forbids ptrace. Set "
                "CCL_ZE_IPC_EXCHANGE=sockets.",
            ),
            only_with(
                r"broken pipe|connection re", "Another rank of the node had ended. Read its log."
            ),
            "This way of passing handles does not work here. Set CCL_ZE_IPC_EXCHANGE=sockets, or "
            "pidfd.",
            first_with(
                r"opendir|open failed|device names",
                "A container lacks all of /dev/dri, with by-path, or SYS_PTRACE and the host's "
                "IPC.",
            ),
            "The GPUs have no peer-to-peer access, or ZE_AFFINITY_MASK hides them from each "
            "other. Try CCL_TOPO_P2P_ACCESS=0.",
        ),
        next="CCL_ZE_IPC_EXCHANGE=sockets <the job's command>",
    ),
)
