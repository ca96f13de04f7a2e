"""The errors of a rendezvous: its variables, its address and torchrun's own."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role

ERRORS = (
    KnownError(
        id="rendezvous-etcd-failed",
        signs=("etcd.Etcd ... /torch", "The connection to etcd has failed"),
        meaning="torchrun's rendezvous through etcd has failed.",
        causes=(
            "The etcd backends have had faults of their own, and need a server with the old v2 "
            "API. --rdzv-backend c10d needs no server.",
            "The server is not reachable, or the job's keys have expired.",
        ),
        next="torchrun --rdzv-backend c10d --rdzv-endpoint <a node>:29400 <the other options>",
    ),
    KnownError(
        id="rendezvous-heartbeat-late",
        signs=("failed to send a keep-alive heartbeat ... RendezvousTimeoutError",),
        role=Role.WARNING,
        meaning="torchrun on this node could not renew its place in the rendezvous in time. It "
        "tries again.",
        causes=(
            "The store's node, or this one, was too busy to answer for some seconds, or many "
            "nodes write at once. It matters only if it goes on, since the others then drop this "
            "node.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="rendezvous-exit-barrier",
        signs=("Error waiting on exit barrier", "torchelastic/agent/terminal_state"),
        role=Role.WAITING,
        meaning="This node's ranks have finished, and torchrun waited in vain for the other nodes "
        "to finish too.",
        causes=(
            "Another node was still at work five minutes later, as when rank 0 saves. End the "
            "script with a barrier.",
            "Another node had failed, or the one with the store had left. Read its log.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="rendezvous-closed",
        signs=(
            "RendezvousClosedError",
            "RendezvousGracefulExitError",
            "is closed, terminating pending rendezvous",
        ),
        role=Role.AFTERMATH,
        meaning="This node came to a rendezvous that had been closed, as it is when its job ends.",
        causes=(
            "The job had finished or failed on another node. Read that node's log.",
            "An earlier job had the same --rdzv-id and endpoint. Give each job an id of its own.",
            "It was a spare node, beyond the most that --nnodes allows. That is no failure.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="rendezvous-variable-missing",
        signs=(
            "expected, but not set",
            "KeyError: 'LOCAL_RANK'",
            "KeyError: 'RANK'",
            "KeyError: 'WORLD_SIZE'",
            "KeyError: 'MASTER_ADDR'",
            "KeyError: 'MASTER_PORT'",
            "LOCAL_RANK is not in the environment",
            "rendezvous: rank parameter missing",
            "rendezvous: world size parameter missing",
            "but MASTER_ADDR env was not set",
        ),
        patterns=(r"RANK|WORLD_SIZE|MASTER_|rendezvous",),
        meaning="The script needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and its "
        "launcher did not set them.",
        causes=(
            "It was started with plain python. Start it with torchrun.",
            "mpiexec and srun use other names. `distcompat run` fills in torch's from theirs.",
        ),
        next="torchrun --standalone --nproc-per-node 2 <the script>",
    ),
    KnownError(
        id="rendezvous-bad-address",
        signs=(
            "No rendezvous handler for",
            "rendezvous: port number missing",
            "rendezvous: path missing",
            "port must have value from 0 to 65535",
            "The port number of the rendezvous endpoint",
            "The hostname of the rendezvous endpoint",
            "Port could not be cast to integer",
            "Port is absent in endpoint",
            "endpoint is absent in RendezvousParameters",
            "port is missing in endpoint",
            "Endpoint is missing in endpoint",
        ),
        meaning="init_method, the endpoint or the port is not in a form that torch reads.",
        causes=(
            "A variable in it was empty or misspelt. The forms are env://, tcp://host:port "
            "and file:///path.",
            "torch is older than 1.7 on Windows, where only file:// works.",
        ),
        next="distcompat doctor --env <the job script>",
    ),
    KnownError(
        id="rendezvous-bad-option",
        signs=(
            'is not in "MIN:MAX" format',
            "Unsupported nproc_per_node value",
            "The rendezvous backend ... is not registered",
            "The rendezvous configuration string must be",
            "The rendezvous configuration option ... must have a value",
            "The rendezvous configuration option ... does not represent",
            "imum number of rendezvous nodes",
            "rank is absent in RendezvousParameters",
            "Don't use both the '--no-python' flag",
            "error: argument --n ... : expected one argument",
            "error: argument --n ... : invalid int value",
            "error: argument --master ... : expected one argument",
            "error: argument --master ... : invalid int value",
        ),
        patterns=(r"^(?!.*error: argument --(?!nnodes|nproc|node.rank|master.(?:addr|port)))",),
        meaning="The launcher cannot use the value of one of its options.",
        causes=(
            "The message names it. It is misspelt, or came from a variable that was empty. "
            "--nnodes is N or MIN:MAX, and --rdzv-conf is key=value,key=value.",
        ),
        next="distcompat doctor --env <the job script>",
    ),
    KnownError(
        id="rendezvous-option-ignored",
        signs=(
            "master_addr is only used for static rdzv_backend",
            "node_rank is only used for static rdzv_backend",
            "For MPI backend, world_size ( ... are ignored",
        ),
        role=Role.WARNING,
        meaning="The rank or the address that was given is ignored, since the rendezvous or MPI "
        "assigns its own.",
        causes=(
            "It needs no action. With --rdzv-backend c10d, only --rdzv-endpoint says where the "
            "nodes meet.",
        ),
        next=commands.WHOLE_LOG,
    ),
)
