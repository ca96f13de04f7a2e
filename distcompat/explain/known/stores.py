"""The errors of stores."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="store-no-libuv",
        signs=("use_libuv was requested but",),
        meaning="torch's store uses libuv from 2.4, and this build, like those for Windows, "
        "lacks it.",
        causes=(
            'Set USE_LIBUV=0 for init_process_group, or pass init_method="env://?use_libuv=False".',
            "torchrun's own store may ignore that variable. Then start the ranks with "
            "torch.multiprocessing, or use WSL.",
        ),
        next="USE_LIBUV=0 <the job's command>",
    ),
    KnownError(
        id="store-name-unknown",
        signs=(
            "network addresses of ... cannot be retrieved",
            "c10d ... gai error",
            "ValueError: host not found",
        ),
        meaning="The name in MASTER_ADDR or --rdzv-endpoint does not resolve on this host.",
        causes=(
            only_with(
                r"IPv6 network",
                "Only the IPv6 look-up failed, and torch tries IPv4 next. If no such line follows "
                "for IPv4, it needs no action.",
            ),
            "It is misspelt, empty, or known only to other hosts. Use the address, or add the "
            "name to /etc/hosts.",
            "In Kubernetes, rank 0's pod or service is not up yet. The message then stops by "
            "itself.",
        ),
        next="getent hosts $MASTER_ADDR",
    ),
    KnownError(
        id="store-unreachable",
        signs=(
            "client socket has timed out after",
            "client socket has failed to connect to any",
            "Error: The client socket has failed to connect",
            "TCP client failed to connect/validate to host",
            "connect() timed out",
            "The connection to the C10d store has failed",
            "RendezvousConnectionError",
            "DistNetworkError ... Connection refused",
        ),
        patterns=(r"^(?!.*due to an error of type)",),  # That is of a store which it had reached.
        role=Role.WAITING,
        meaning="This process could not reach the store, which rank 0 or the launcher hosts.",
        causes=(
            "MASTER_ADDR or MASTER_PORT (or --rdzv-endpoint) is wrong, or unreachable from "
            "here: it is loopback, or a firewall is between.",
            "Rank 0 never started, or has already ended. Read its log.",
            "With --rdzv-backend c10d, no node took the endpoint for its own name, so none "
            "hosts the store. Pass --rdzv-conf is_host=1 on that node.",
        ),
        next="nc -vz $MASTER_ADDR $MASTER_PORT",
    ),
    KnownError(
        id="store-too-many-ranks",
        signs=("in store based barrier",),
        patterns=(
            r"world_size=(?P<size>\d{1,9}), (?:worker_count|num_workers_joined)=(?P<came>\d{1,9})",
        ),
        only_if=lambda counts: int(counts["came"]) > int(counts["size"]),
        meaning="The store has counted {came} ranks in a job of {size}, and torch waits for the "
        "two to be equal.",
        causes=(
            "More processes were started than WORLD_SIZE says, as when a script that spawns its "
            "own ranks runs under a launcher too.",
            "The store also holds the ranks of another job, or of this one before a restart. End "
            "those and choose another MASTER_PORT; with file://, delete the file.",
        ),
        next="pgrep -af <the script>",
    ),
    KnownError(
        id="store-ranks-missing",
        signs=(
            "waiting for clients",
            "Socket Timeout",
            "wait timeout after",
            "Timed out initializing process group in store based barrier",
            "RendezvousTimeoutError",
            "waitForInput ... timed out",
            "waitForInput ... likely a timeout",
            "barrier timeout after",
            "Timed out waiting on barrier on rank",
            "Wait timeout",
            "timed out waiting for all ... members to join",
            "DistStoreError ... timeout",
            "DistStoreError ... timed out",
        ),
        patterns=(
            r"Socket Timeout|Error: [Ww]ait timeout|waitForInput|members to join",
            r"[Ss]tore|clients|keys?:|Rendezvous|barrier",
        ),
        role=Role.WAITING,
        meaning="The store was reached, and some rank or node did not come to it in time.",
        causes=(
            "A node never joined the rendezvous: it did not start, crashed early, or has another "
            "MASTER_ADDR, port or --rdzv-id.",
            "WORLD_SIZE or --nnodes is larger than what was started, or two nodes have one "
            "--node-rank.",
            first_with(
                r"keys?: /*default_pg|barrier_key:(?!1\b)",
                "A rank was slow to get there, had failed, or did not call new_group with the "
                "others. For the first, raise timeout=.",
            ),
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="store-socket-failed",
        signs=(
            "RuntimeError: No route to host",
            "RuntimeError: Connection refused",
            "RuntimeError: Network is unreachable",
            "RuntimeError: Connection timed out",
            "RuntimeError: Operation not supported",
            "RuntimeError: Permission denied",
            "RuntimeError: Cannot assign requested address",
            "RuntimeError: Address family not supported",
            "RuntimeError: Interrupted system call",
            "RuntimeError: Name or service not known",
            "DistNetworkError: No route to host",
            "DistNetworkError: Network is unreachable",
            "DistNetworkError: Interrupted system call",
        ),
        beside=r"Store|rendezvous|c10d|init_process_group|ProcessGroup|DistNetworkError",
        meaning="The system refused a socket. In init_process_group, it is the store's.",
        causes=(
            only_with(
                r"interrupted",
                "A signal came while it waited, as when the launcher stops the ranks. Look for an "
                "earlier error.",
            ),
            not_with(
                r"denied|not supported",
                "MASTER_ADDR is wrong or unreachable from here, a firewall is between, or rank 0 "
                "is not running.",
            ),
            first_with(
                r"denied|not supported",
                "A sandbox or the kernel forbids this kind of socket, or MASTER_PORT is below "
                "1024.",
            ),
        ),
        next="nc -vz $MASTER_ADDR $MASTER_PORT",
    ),
    KnownError(
        id="store-file-failed",
        signs=("flock:", "Timeout waiting for key:", "The file creation for C10d store has failed"),
        patterns=(r"Error.*flock: |key: .* after \d+ ms|C10d",),
        meaning='The store\'s file, from init_method="file://...", does not work.',
        causes=(
            "The ranks do not all see the same file, or its file system has no locks. Use env:// "
            "or tcp://.",
            "The file is left from an earlier job. Delete it.",
            only_with(
                r"waiting for key", "Another rank never started, or had failed. Read its log."
            ),
        ),
        next="torchrun <the job's options> <the script>",
    ),
    KnownError(
        id="store-host-ended",
        signs=(
            "failed to recv, got 0 bytes",
            "Failed to recv 0 bytes",
            "Connection was likely closed",
            "TCPStore.cpp ... recvValue failed",
            "TCPStore.cpp ... sendBytes failed",
            "TCPStore.cpp ... recvVector failed",
            "DistNetworkError ... Connection reset",
            "DistNetworkError ... Broken pipe",
            "RuntimeError: Connection reset by peer",
            "RuntimeError: Broken pipe",
            'Failed to check the "should dump" flag',
            "TCPStore server has shut down too early",
            "failed to send a keep-alive heartbeat",
            "failed to shutdown the rendezvous",
            "TCPStore.cpp ... recvValueWithTimeout failed",
        ),
        role=Role.AFTERMATH,
        meaning="The store has gone. Rank 0, or the launcher on its node, hosts it.",
        causes=(
            "Rank 0 or its launcher ended first. Read that node's log.",
            "Rank 0 finished before the others. End with a barrier and destroy_process_group().",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="store-wrong-server",
        signs=(
            "Ping failed, invalid value returned from server",
            "Stop_waiting response is expected",
            "wait_canceled response is expected",
            "RendezvousStateError",
            "The rendezvous state is corrupt",
        ),
        meaning="What answered on the store's port is not this job's store.",
        causes=(
            "Another program, job or proxy holds the port. Choose another MASTER_PORT and "
            "--rdzv-id.",
            "The nodes run different releases of torch.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="store-still-waiting",
        signs=("Waiting in store based barrier to initialize",),
        role=Role.WARNING,
        meaning="This rank has reached the store, and waits for the others. worker_count says "
        "how many have come.",
        causes=(
            "If the lines stop, the others were only slow.",
            "If they go on, WORLD_SIZE is larger than what was started, a rank has died, or not "
            "all ranks called new_group.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="store-routine-warning",
        signs=(
            "The hostname of the client socket cannot be retrieved",
            "Address family not supported by protocol",
            "socket cannot be initialized on [::]",
            "The client socket has failed to connect to",
            "c10d ... system error: 10049",
            "The server socket on ... will retry",
            "is listening yet, will retry",
        ),
        patterns=(r"(?i)socket",),
        role=Role.WARNING,
        meaning="torch's store could not look up a name, use IPv6 or connect at the first "
        "try, and goes on. Healthy jobs print this.",
        causes=(
            not_with(
                r"no route|timed out",
                "The host has no reverse DNS or no IPv6, or rank 0 was not listening yet. It "
                "needs no action.",
            ),
            "If the job then hangs, MASTER_ADDR or MASTER_PORT is wrong, or a rank never started.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="store-error",
        signs=("DistStoreError", "DistNetworkError", "RendezvousError"),
        role=Role.GENERAL,
        meaning="torch's store, through which the ranks find each other, has failed.",
        causes=(
            "Rank 0 or its launcher has ended, or cannot be reached at MASTER_ADDR and "
            "MASTER_PORT.",
            "Some rank or node never joined.",
        ),
        next=commands.IN_THE_JOB,
    ),
)
