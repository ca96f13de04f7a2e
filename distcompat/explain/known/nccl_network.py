"""The errors of NCCL and RCCL between hosts: sockets and plugins."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="nccl-no-interface",
        signs=(
            "no socket interface found",
            "NET/Socket : no interface found",
            "No usable listening interface found",
            "No interface found in the same subnet",
            "NCCL_SOCKET_IFNAME ... no device found",
            "verify NCCL_OOB_NET_IFNAME",
            "NET/IB : No IP interface found",
        ),
        meaning="NCCL found no network interface to use.",
        causes=(
            only_with(
                r"same subnet|usable listening",
                "No interface is in the subnet of the root's address, from NCCL_COMM_ID or "
                "NEURON_RT_ROOT_COMM_ID. Give an address that is not link-local, or name the "
                "interface in NCCL_SOCKET_IFNAME.",
            ),
            "NCCL_SOCKET_IFNAME, or the variable in the message, names an interface that this "
            "host or container does not have. Correct it, or unset it.",
            "The interface is down, or has no address.",
        ),
        next=commands.INTERFACES,
    ),
    KnownError(
        id="nccl-network-plugin",
        signs=(
            "Failed to initialize any NET plugin",
            "Error: network ... not found",
            "NET/OFI ... completed with error",
        ),
        meaning="NCCL's network plugin, or the fabric beneath it, has failed.",
        causes=(
            not_with(
                r"completed with error",
                "NCCL_NET or NCCL_NET_PLUGIN asks for a network that this host or container "
                "lacks. Unset it, or put the plugin on LD_LIBRARY_PATH.",
            ),
            only_with(
                r"completed with error",
                "A transfer failed: the peer has ended, or cannot be reached. Read its log.",
            ),
            "libfabric finds no working adapter, such as EFA or Slingshot. Check `fi_info` and "
            "FI_PROVIDER; on AWS, the security group must allow all traffic within itself.",
        ),
        next="NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET <the job's command>",
    ),
    KnownError(
        id="nccl-adapters-differ",
        signs=("Detected mixed local ... device counts across ranks",),
        meaning="The ranks do not all have the same number of network adapters.",
        causes=(
            "A port is down on one node, or NCCL_IB_HCA matches other adapters there.",
            "The nodes are meant to differ. Set the NCCL_IGNORE_ variable that the message names.",
        ),
        next="ibstat",
    ),
    KnownError(
        id="nccl-cannot-connect",
        signs=(
            "socketStartConnect",
            "socketPollConnect",
            "NCCL WARN ... Connect to ... failed",
            "WARN Call to connect returned",
            "WARN Call to connect failed",
            "exceeded error retry count",
            "Net : Connect to ... failed",
            "Net : error encountered when getting address info",
        ),
        patterns=(r"^(?!.*(?:pass NULL socket|CCOM WARN Call))",),
        meaning="NCCL could not open a socket to another rank.",
        causes=(
            only_with(
                r"address info",
                "A host's name, as in NCCL_COMM_ID, does not resolve. Use its address.",
            ),
            "It picked an interface that the other hosts cannot reach, such as docker0 or a "
            "link-local one. Name the right one in NCCL_SOCKET_IFNAME on every node.",
            "A firewall is between the hosts. NCCL uses any free port, not only MASTER_PORT.",
            first_with(
                r"^(?!.*(?:172\.1[78]\.|127\.0\.|fe80:|169\.254\.)).*refused",
                "The other rank had already ended. Read its log.",
            ),
        ),
        next=commands.INTERFACES,
    ),
    KnownError(
        id="nccl-unexpected-peer",
        signs=(
            "socketFinalizeAccept: wrong",
            "socketFinalizeConnect: wrong",
            "is neither AF_INET",
            "socketFinalizeAccept from ... wrong type",
        ),
        meaning="What reached NCCL's socket is not what this rank expected.",
        causes=(
            "The nodes differ in NCCL's version, or in the network that it chose: one has "
            "InfiniBand and another only sockets. Compare their 'NCCL version' and 'Using "
            "network' lines.",
            first_with(
                r"wrong magic",
                "Another job, a port scanner or a container on the same host has connected to the "
                "port.",
            ),
        ),
        next=commands.NCCL_INFO,
    ),
    KnownError(
        id="nccl-peer-ended",
        signs=(
            "ncclRemoteError",
            "remote process exited or there was a network error",
            "A call failed possibly due to a network error",
            "Connection closed by remote peer",
            "socketProgress ... Connection reset",
            "socketProgress ... Broken pipe",
            "Net : Call to ... Connection reset",
            "Net : Call to ... Broken pipe",
            "Call to recv ... Connection reset",
            "Socket recv failed while polling",
            "socketProgress ... Connection timed out",
            "socketProgress ... No route to host",
            "Call to recv ... Connection timed out",
        ),
        role=Role.AFTERMATH,
        meaning="NCCL lost its connection to another rank.",
        causes=(
            "That rank ended first. Read its log.",
            first_with(
                r"timed out|no route",
                "If it is still running, the network between the hosts has failed. "
                "NCCL_DEBUG=WARN names the peer and the link.",
            ),
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="nccl-optional-part-absent",
        signs=(
            "/Plugin ... No plugin found",
            "/Plugin: Could not find",
            "/Plugin: Failed to find",
            "Plugin load ... libnccl",
            "NET/IB : No device found",
            "Failed to open libibverbs",
            "NET/OFI ... initialization failed",
            "NET/OFI Unable to find a protocol",
            "NET/OFI Only EFA provider is supported",
            "NET/OFI Failed to initialize",
        ),
        role=Role.WARNING,
        meaning="NCCL looked for a plugin or for InfiniBand, and goes on without it.",
        causes=(
            "The machine has none, and nothing is wrong.",
            "If it has InfiniBand or EFA, the container lacks their devices or libraries, and "
            "traffic between nodes takes slow sockets.",
        ),
        next=commands.NCCL_INFO,
    ),
    KnownError(
        id="nccl-fabric-warning",
        signs=("NCCL WARN NET/OFI",),
        role=Role.WARNING,
        meaning="NCCL's plugin for libfabric (EFA, Slingshot) reports trouble. NCCL may then "
        "fail, hang, or go on over slow sockets.",
        causes=(
            "The job sees no such adapter. A container needs /dev/infiniband for EFA, or "
            "/dev/cxi* for Slingshot. On a machine with none, it is harmless.",
            "The plugin, libfabric and the driver are not of releases that go together.",
            "The adapter has run out of endpoints or of locked memory. Raise `ulimit -l`.",
        ),
        next="fi_info -l",
    ),
)
