"""The errors of listening on a port."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with

ERRORS = (
    KnownError(
        id="port-not-allowed",
        signs=("server socket has failed to listen", "server socket has failed to bind"),
        patterns=(
            r"(?i)^(?!.*(?:in use|EADDRINUSE|10048)).*(?:denied|EACCES|10013|Cannot assign"
            r"|EADDRNOTAVAIL)",
        ),
        meaning="The system would not let the store listen on its port.",
        causes=(
            first_with(
                r"denied|EACCES|10013",
                "The port is below 1024, reserved, or forbidden by a sandbox. Choose another with "
                "--master-port or MASTER_PORT.",
            ),
            first_with(
                r"assign|EADDRNOTAVAIL",
                "The address is not one of this host's. Check MASTER_ADDR, and which node has "
                "rank 0.",
            ),
        ),
        next=commands.INTERFACES,
    ),
    KnownError(
        id="port-in-use",
        signs=(
            "Address already in use",
            "EADDRINUSE",
            "server socket has failed to listen",
            "server socket has failed to bind",
            "but another process is utilizing it",
            "DistNetworkError ... port: ... already in use",
        ),
        beside=r"server socket|RuntimeError: Address|Dist\w+Error|distributed|Store|c10d|gloo|ccl"
        r"|init_process_group",
        meaning="A port that the job must listen on, usually the store's, is taken.",
        causes=(
            "Another job, or what is left of an earlier one, holds it. End that, or choose "
            "another with --master-port or MASTER_PORT. On one node, `torchrun --standalone` "
            "picks a free one.",
            "Two processes both take themselves for rank 0, as when every task of srun starts a "
            "torchrun of its own. Start one on each node.",
        ),
        next="ss -ltnp 'sport = :<the port>'",
    ),
    KnownError(
        id="store-backlog-small",
        signs=("workers but somaxconn is",),
        role=Role.WARNING,
        meaning="More ranks will connect to the store than the system lets wait at one port. The "
        "job may start slowly, or lose connections as it starts.",
        causes=("Raise net.core.somaxconn on the store's host to the number of ranks.",),
        next="sysctl net.core.somaxconn",
    ),
)
