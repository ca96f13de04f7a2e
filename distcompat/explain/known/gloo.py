"""gloo's errors of connection and size."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import (
    COLLECTIVE,
    KnownError,
    Role,
    first_with,
    not_with,
    only_with,
)

ERRORS = (
    KnownError(
        id="gloo-size-mismatch",
        signs=("op.preamble.length <= op.nbytes", "Received data size doesn't match expected size"),
        meaning="gloo received a message of another size than it expected.",
        causes=(
            "The ranks passed tensors of different sizes or dtypes to one call. Pad them to "
            "one size.",
            "The ranks made different calls, or the same in another order.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="gloo-send-past-buffer",
        signs=("gloo/transport ... offset + length <= size_",),
        meaning="gloo was to send more bytes than the buffer holds.",
        causes=(
            "The count that the call was given does not fit the buffer, or the ranks passed "
            "different sizes.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="gloo-bad-memory",
        signs=("gloo/transport ... Bad address", "pair.cc ... Bad address"),
        meaning="gloo gave the system a tensor's memory to send or fill, and the system could not "
        "reach it.",
        causes=(
            "The tensor of a send or recv is on a GPU, and gloo's sockets need the CPU. Copy it "
            "there, or use the GPU's backend.",
            "The tensor was freed or resized while the call was in flight.",
        ),
        next=commands.REPAIRED,
    ),
    KnownError(
        id="gloo-no-address",
        signs=(
            "Unable to find address for",
            "Unable to find interface for",
            "ifa != nullptr",
            "interface or hostname can't be empty",
            "] rp != nullptr",
            "gloo/transport ... bind: Cannot assign requested address",
        ),
        meaning="gloo found no address to listen on.",
        causes=(
            only_with(
                r"be empty",
                "The machine's name is blank. Give it one, or name an interface in "
                "GLOO_SOCKET_IFNAME.",
            ),
            not_with(
                r"be empty",
                "GLOO_SOCKET_IFNAME names an interface that this host or container lacks, or one "
                "with no address. Correct it, or unset it.",
            ),
            first_with(
                r"\brp != nullptr|\bbind\b",
                "The host's name does not resolve. Add it to /etc/hosts, or name the interface in "
                "GLOO_SOCKET_IFNAME.",
            ),
        ),
        next=commands.INTERFACES,
    ),
    KnownError(
        id="gloo-no-transport",
        signs=("unsupported gloo device",),
        is_about_the_build=True,
        meaning="gloo has no transport for this system.",
        causes=(
            "This is a Windows build whose gloo lacks one, as reported of torch 2.8. Use "
            "another release, or WSL.",
            "GLOO_DEVICE_TRANSPORT names one that was not built. Unset it.",
            "The host's name or GLOO_SOCKET_IFNAME gives no usable interface.",
        ),
        next="python -m torch.utils.collect_env",
    ),
    KnownError(
        id="gloo-address-family",
        signs=("ss1.ss_family == ss2.ss_family",),
        meaning="Some ranks gave gloo an IPv4 address, and others an IPv6 one.",
        causes=(
            "The hosts' names resolve differently. Name an interface of one kind in "
            "GLOO_SOCKET_IFNAME on every node.",
        ),
        next=commands.INTERFACES,
    ),
    KnownError(
        id="gloo-builds-differ",
        signs=("sizeof(impl_) == bytes.size()",),
        meaning="gloo read another rank's address from the store, and it is not of the size that "
        "this build uses.",
        causes=(
            "The nodes run different releases or builds of torch, or different systems. Install "
            "the same on all.",
            "They differ in GLOO_DEVICE_TRANSPORT, or another job uses the same store.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="gloo-cannot-connect",
        signs=(
            "connectFullMesh failed",
            "gloo/transport ... Connection refused",
            "gloo/transport ... Connect timeout",
            "gloo/transport ... timed out connecting",
            "gloo/transport ... No route to host",
            "gloo/transport ... Network is unreachable",
            "gloo/transport ... no error",
            "failed to connect, willRetry",
            "gloo ... Error connecting to",
        ),
        meaning="The ranks met at the store, but gloo could not connect each to every other.",
        causes=(
            "A host's name resolves to 127.0.0.1 or 127.0.1.1, or to an interface that the others "
            "cannot reach. Name the right one in GLOO_SOCKET_IFNAME on every node.",
            "A firewall is between the hosts. gloo uses any free port, not only MASTER_PORT.",
            first_with(
                r"(?:closed|reset) by peer|broken pipe|wait timeout|socket timeout",
                "Another rank ended, or came late, while the group was being made. Read its log.",
            ),
        ),
        next="getent hosts $(hostname)",
    ),
    KnownError(
        id="gloo-tls-failed",
        signs=(
            "gloo/transport/tcp/tls ... handshake",
            "Private key and certificate location must be specified",
            "CAfile or CApath must be specified",
        ),
        meaning="gloo was asked for TLS, and could not set it up.",
        causes=(
            "GLOO_DEVICE_TRANSPORT=TCP_TLS needs a key, a certificate and an authority that all "
            "ranks accept, in the GLOO_DEVICE_TRANSPORT_TCP_TLS_ variables.",
        ),
        next="env | grep ^GLOO_",
    ),
    KnownError(
        id="gloo-ib-failed",
        signs=("gloo/transport/ibverbs",),
        patterns=(
            r"^(?!.*(?:Timed out waiting|(?:Read|Send) timeout))"
            r".*(?:enforce fail|Error: |what\(\):)",
        ),
        meaning="gloo's InfiniBand transport failed. Status 12 means that the peer stopped "
        "answering.",
        causes=(
            only_with(
                r"ibv_reg_mr|ibv_create_cq",
                "gloo could not pin memory. Raise `ulimit -l`; for a GPU's memory, load "
                "nvidia-peermem.",
            ),
            only_with(
                r"No ibverbs devices|find device named",
                "The host or its container has no such adapter. GLOO_DEVICE_TRANSPORT=TCP needs "
                "none.",
            ),
            "The two adapters have no route to each other, or gloo picked the wrong port or GID. "
            "GLOO_DEVICE_TRANSPORT=TCP avoids it.",
            "The peer has ended, or `ulimit -l` is too low.",
        ),
        next="ibv_devinfo",
    ),
    KnownError(
        id="gloo-timeout",
        signs=(
            "Timed out waiting ... operation to complete",
            "gloo/transport ... Read timeout",
            "gloo/transport ... Write timeout",
            "gloo/transport ... Send timeout",
        ),
        role=Role.WAITING,
        meaning="A call on gloo did not finish in time. The rank that prints this was waiting.",
        causes=(
            "Another rank never made this call: it stalled, took another branch or had fewer "
            "batches.",
            "It was only slow, as when rank 0 alone saves or prepares data. Raise timeout= in "
            "init_process_group.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="gloo-peer-ended",
        signs=(
            "Connection closed by peer",
            "gloo/transport ... Connection reset by peer",
            "gloo/transport ... Broken pipe",
            "gloo/transport ... Socket closed",
            "gloo/transport ... Socket unexpectedly closed",
            "pair.cc ... Read error",
            "Read error [ ... Connection reset by peer",
            "Application timeout caused pair closure",
            "pair.cc ... writev ... Connection timed out",
        ),
        beside=rf"gloo|pair\.cc|pair closure|(?:peer|error) \[|{COLLECTIVE}",
        patterns=(r"^(?!.*Bad address)",),
        role=Role.AFTERMATH,
        meaning="gloo lost its connection to another rank.",
        causes=(
            only_with(
                r"pair closure",
                "An earlier call on this rank timed out, and gloo then closed all of the group's "
                "connections. Find that time-out.",
            ),
            "That rank ended first: it raised, or was killed for memory. Read its log.",
            "It finished and left while this one still had calls to make. Give all ranks the same "
            "calls, and end with a barrier.",
            first_with(
                r"timed out|no route", "Its node, or the network between, has stopped answering."
            ),
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="gloo-error",
        signs=(
            "gloo::EnforceNotMet",
            "gloo::IoException",
            "gloo::InvalidOperationException",
            "Error: [ ... gloo/transport",
            "enforce fail at ... /gloo/",
        ),
        role=Role.GENERAL,
        meaning="gloo has failed, for a reason that distcompat does not know in detail.",
        causes=(
            "Another rank had ended, or the ranks made different calls.",
            "gloo picked an interface that the other hosts cannot reach. Set GLOO_SOCKET_IFNAME.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="gloo-loopback-fallback",
        signs=("Unable to resolve hostname to a (local) address",),
        role=Role.WARNING,
        meaning="The host's name does not resolve, so gloo uses loopback. On one node that is "
        "harmless.",
        causes=(
            "The name is missing from /etc/hosts. For a job on several nodes, set "
            "GLOO_SOCKET_IFNAME.",
        ),
        next="getent hosts $(hostname)",
    ),
    KnownError(
        id="gloo-connected",
        signs=("Expected number of connected peer ranks is",),
        role=Role.WARNING,
        meaning="gloo reports that a group has connected. It is no error.",
        causes=("Some releases print it for every group. It needs no action.",),
        next=commands.WHOLE_LOG,
    ),
)
