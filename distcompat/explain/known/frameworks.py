"""What vLLM, SGLang, Ray, accelerate and Lightning say of a job's ranks and GPUs."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, only_with

ERRORS = (
    KnownError(
        id="framework-too-few-gpus",
        signs=(
            "No available node types can fulfill resource request",
            "Waiting for creating a placement group of specs",
            "Cannot provide a placement group of",
            "The number of required ... exceeds the total number of available",
            "Ray does not allocate any GPUs on the driver node",
            "Current node has no GPU available",
            "is larger than the number of available GPUs",
        ),
        role=Role.WAITING,
        meaning="The job asks for more GPUs, or other resources, than its node or its Ray cluster "
        "has free.",
        causes=(
            "The product of the parallel sizes is too large, a node has not joined, or another "
            "job holds its GPUs.",
            first_with(
                r"node:\d",
                "On several nodes, vLLM takes another address for this node than Ray does. Set "
                "VLLM_HOST_IP on each to the one that Ray shows.",
            ),
        ),
        next="ray status",
    ),
    KnownError(
        id="custom-all-reduce-failed",
        signs=("Failed: ... custom_all_reduce.cuh",),
        meaning="The all_reduce that vLLM and SGLang use in place of NCCL's has failed.",
        causes=(
            only_with(
                r"invalid argument",
                'With "invalid argument", it cannot share memory that comes from expandable '
                "segments. Take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF.",
            ),
            "--disable-custom-all-reduce leaves the work to NCCL.",
        ),
        next="<the job's command> --disable-custom-all-reduce",
    ),
    KnownError(
        id="framework-worker-timeout",
        signs=("RPC call to ... timed out", "RayChannelTimeoutError"),
        patterns=(r"RPC call to \w+ timed out|RayChannel",),
        role=Role.WAITING,
        meaning="The engine waited in vain for a worker to finish a step.",
        causes=(
            "A worker has died, or hangs in a collective. Read its lines, and check the network "
            "between the nodes.",
            "The step was only slow, as when kernels are compiled. Raise "
            "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, or with Ray RAY_CGRAPH_get_timeout.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="vllm-waits-for-workers",
        signs=(
            "No available shared memory broadcast block found in",
            "No available block found in ... second",
        ),
        role=Role.WARNING,
        meaning="One of vLLM's processes has waited long for the others. It does not mean that "
        "/dev/shm is full.",
        causes=(
            "If the lines stop, a worker was only compiling or loading.",
            "If they go on, a worker has died or hangs in a collective. Read its lines.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="framework-memory-unbalanced",
        signs=("The memory capacity is unbalanced",),
        meaning="SGLang found much less free memory on one of its GPUs than on another.",
        causes=("Another process holds part of a GPU, or the GPUs differ in size.",),
        next="nvidia-smi",
    ),
    KnownError(
        id="framework-slurm-mismatch",
        signs=("in Lightning, but the number of",),
        meaning="Lightning takes its ranks from Slurm's tasks, and the Trainer asks for another "
        "number.",
        causes=(
            "Make devices= equal to --ntasks-per-node and num_nodes= to --nodes, and start the "
            "script with srun.",
        ),
        next="env | grep -E 'SLURM_(NTASKS|NNODES)'",
    ),
    KnownError(
        id="framework-refuses-peer-access",
        signs=("series doesn't support faster communication broadband via P2P",),
        meaning="accelerate will not start on GeForce cards that lack peer-to-peer access while "
        "NCCL may try it.",
        causes=(
            "Set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1, or start with `accelerate launch`, "
            "which does.",
        ),
        next="NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1 <the job's command>",
    ),
    KnownError(
        id="framework-needs-a-script",
        signs=(") is not compatible with an interactive environment",),
        meaning="This strategy of Lightning starts the script again for each rank, which a "
        "notebook cannot do.",
        causes=('Use strategy="ddp_notebook", or run it as a script.',),
        next="python <the script>",
    ),
)
