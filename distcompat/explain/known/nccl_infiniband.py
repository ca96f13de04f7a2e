"""The errors of NCCL and RCCL with InfiniBand and RoCE."""

from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="nccl-ib-memory-lock",
        signs=(
            "ibv_reg_mr ... failed",
            "ibv_reg_dmabuf_mr failed",
            "ibv_create_cq failed",
            "ibv_create_qp failed",
            "NET/OFI ... Unable to register memory",
            "mlx5dv_create_qp failed",
            "infiniband efa_ ... Failed to register mr",
            "infiniband efa_ ... Failed to process command REG_MR",
        ),
        patterns=(r"^(?!.*gloo/)",),
        meaning="NCCL could not pin memory or create its queues for InfiniBand, RoCE or EFA.",
        causes=(
            not_with(
                r"bad address|invalid argument|not supported|infiniband efa_",
                "The limit on locked memory is too low. Set `ulimit -l unlimited` for the job; in "
                "Docker, --ulimit memlock=-1 and --cap-add IPC_LOCK.",
            ),
            first_with(
                r"(?:reg_|register).*(?:bad address|invalid argument|not supported)",
                "GPUDirect RDMA does not work here. Load nvidia-peermem, or try "
                "NCCL_NET_GDR_LEVEL=0.",
            ),
            only_with(
                r"infiniband efa_",
                "The EFA adapter itself refused; -12 means that it has no room for more registered "
                "memory. Run fewer ranks or groups on the node, and update EFA's software.",
            ),
            first_with(
                r"create_\w+ failed.*(?:invalid argument|not supported)",
                "NCCL picked an adapter that is not meant for it. Name the right ones in "
                "NCCL_IB_HCA.",
            ),
        ),
        next="ulimit -l",
    ),
    KnownError(
        id="nccl-ib-adapter-skipped",
        signs=(
            "ibv_open_device failed",
            "ibv_query_device failed",
            "NET/IB ... Unable to open device",
            "NET/IB ... Unable to query",
        ),
        role=Role.WARNING,
        meaning="NCCL could not open or query an InfiniBand or RoCE adapter, and goes on without "
        "it.",
        causes=(
            "The container sees all of the host's adapters, and may use only its own. That is "
            "harmless if the 'NET/IB : Using' line lists those. NCCL_IB_HCA names the ones to use.",
            "If none is left, traffic between nodes takes slow sockets. Give the job "
            "/dev/infiniband, with the right to read and write it.",
        ),
        next="ibv_devinfo",
    ),
    KnownError(
        id="nccl-ib-connect",
        signs=(
            "ibv_modify_qp failed",
            "Call to ibv_ ... failed",
            "NET/IB ... incompatible ... link",
            "Can't merge net devices with different link_layer",
            "failed in ncclIbRoceGetVersionNum",
        ),
        meaning="NCCL could not set up an InfiniBand or RoCE adapter or connection.",
        causes=(
            only_with(
                r"incompatible|link_layer",
                "NCCL picked both InfiniBand and RoCE ports. Name those of one kind in "
                "NCCL_IB_HCA.",
            ),
            only_with(
                r"modify_qp|gid|RoceGet",
                "On RoCE, the GID is wrong or has no route to the peer. Unset NCCL_IB_GID_INDEX "
                "on NCCL 2.21 or later; before that, pick it from show_gids.",
            ),
            "NCCL picked a port that is down or on another fabric. Name the right ones in "
            "NCCL_IB_HCA.",
            "The container lacks /dev/infiniband or the adapters' interfaces. NCCL_IB_DISABLE=1 "
            "falls back to sockets, which are slow.",
        ),
        next="ibv_devinfo",
    ),
    KnownError(
        id="nccl-ib-completion",
        signs=(
            "NET/IB ... Got completion",
            "Got completion from peer",
            "Got completion with error",
            "NET/IB ... Got CQE with error",
            "IBV_WC_RETRY_EXC_ERR",
            "NET/IB ... async fatal event",
            "communicator encountered a fatal error",
        ),
        meaning="An InfiniBand or RoCE transfer failed. Status 12 means that the peer stopped "
        "answering, 4 that memory could not be reached, and 5 only follows an "
        "earlier error.",
        causes=(
            only_with(
                r"(?:status=|error )5\b|FLUSH_ERR|encountered a fatal",
                "The connection had failed already. Find the first 'NET/IB' line, on this rank or "
                "its peer.",
            ),
            only_with(
                r"async fatal",
                "The adapter has failed, or has shut a queue after a bad access. dmesg on that "
                "node has the driver's reason.",
            ),
            not_with(
                r"(?:status=|error )(?:4|10)\b|PROT_ERR|ACCESS_ERR|async fatal",
                "At the start of a job, the two adapters have no route to each other. Check "
                "NCCL_IB_HCA and, on RoCE, the GID and the switches' flow control.",
            ),
            "In mid-job, the peer has died, or a link is flapping or congested. Read the peer's "
            "log, check its port, and raise NCCL_IB_TIMEOUT.",
            first_with(
                r"(?:status=|error )(?:4|10)\b|PROT_ERR|ACCESS_ERR",
                "Memory could not be reached, as when PCI ACS or the IOMMU breaks GPUDirect RDMA. "
                "Turn ACS off, or try NCCL_NET_GDR_LEVEL=0.",
            ),
        ),
        next="ibstat",
    ),
    KnownError(
        id="nccl-ib-merged-differently",
        signs=("NET/IB ... has a different number of devices",),
        role=Role.WARNING,
        meaning="NCCL has joined several ports into one adapter on one node, and not as many on "
        "another.",
        causes=(
            "A port is down on one node, or NCCL_IB_HCA matches other ports there. Make them "
            "alike, or set NCCL_IB_MERGE_NICS=0.",
        ),
        next="ibstat",
    ),
    KnownError(
        id="nccl-ib-event",
        signs=(
            "NET/IB ... Got async event",
            "NET/IB ... Got async error event",
            "NET/IB ... Got non-fatal async event",
            "NET/IB ... GID table changed",
        ),
        role=Role.WARNING,
        meaning="An InfiniBand adapter reported an event, and NCCL goes on.",
        causes=(
            not_with(
                r"reregistration|GID table|port active",
                'With "port error", its link went down. If the job then stalls or fails, take '
                "that node out and check the cable.",
            ),
            'With "client reregistration", "GID table change" or "port active", the fabric was '
            "reconfigured. It needs no action.",
        ),
        next="ibstat",
    ),
    KnownError(
        id="nccl-ib-warning",
        signs=("NCCL WARN NET/IB",),
        role=Role.WARNING,
        meaning="NCCL reports trouble with InfiniBand or RoCE. If the job fails at once after "
        "it, it is the reason.",
        causes=(
            "NCCL picked a port that is down, of another kind or on another fabric. Name the "
            "right ones in NCCL_IB_HCA.",
            "The nodes differ in their adapters or their NCCL_IB_ variables. NCCL_IB_DISABLE=1 "
            "shows whether the rest works.",
        ),
        next="ibv_devinfo",
    ),
)
