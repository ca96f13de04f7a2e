"""The errors of oneCCL, under XCCL or ``ccl``."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="oneccl-worker-affinity",
        signs=(
            "failed to start worker",
            "error while creating worker thread",
            "pthread_setaffinity_np failed",
            "failed to parse worker affinity",
            "unexpected worker_affinity length",
            "failed to implicitly set workers affinity",
            "affinity list too long",
        ),
        patterns=(r"(?i)ccl|worker thread #|worker #|affinity",),
        meaning="oneCCL could not pin its worker thread to a core.",
        causes=(
            only_with(
                r"parse|affinity length|list too long",
                "CCL_WORKER_AFFINITY is malformed. Give auto, or one core for each worker of each "
                "rank on the node.",
            ),
            "The core is not among those that the job or its container may use. Set "
            "CCL_WORKER_AFFINITY to cores that are, one for each worker of each rank on the node.",
            first_with(
                r"exceeds the number",
                "CCL_WORKER_COUNT asks for more workers than there are cores.",
            ),
        ),
        next="taskset -cp $$",
    ),
    KnownError(
        id="oneccl-duplicate-gpu",
        signs=("oversubscription case is detected", "OneCCL expects max one rank per device"),
        meaning="Several ranks of one group are on the same GPU, which oneCCL refuses for this "
        "call.",
        causes=(
            "The ranks never chose a device. Call torch.xpu.set_device(local_rank) before the "
            "first collective.",
            "The node runs more ranks than it has visible GPUs. Lower their number, or check "
            "ZE_AFFINITY_MASK.",
        ),
        next="sycl-ls",
    ),
    KnownError(
        id="oneccl-buffers-overlap",
        signs=("CCL_CHECK_INPLACE_ALIASING=0 to disable",),
        meaning="A collective's input and output overlap in a way that oneCCL does not allow.",
        causes=(
            "The input is a view of the output, but not of this rank's own part. Pass a clone of "
            "it.",
        ),
        next=commands.CCL_INFO,
    ),
    KnownError(
        id="oneccl-only-send-in-batch",
        signs=("is not supported for group API",),
        meaning="A collective was called inside a batch, where this oneCCL allows only send and "
        "recv.",
        causes=(
            "The call is a coalesced one, as DTensor and the functional collectives make. Make "
            "the calls one by one, or use a newer oneCCL.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="oneccl-wrong-memory",
        signs=(
            "invalid usm pointer type",
            "unexpected USM type",
            "ccl_check_usm_pointers",
            "mixed usm pointer types",
        ),
        meaning="oneCCL was given memory that it does not know as this device's.",
        causes=(
            "The tensor is on another device than the communicator. Call torch.xpu.set_device "
            "before init_process_group, and keep tensors there.",
            "It comes from another allocator or SYCL context, as with expandable segments. "
            "Turn that off, or pass a clone.",
        ),
        next=commands.CCL_INFO,
    ),
    KnownError(
        id="oneccl-bad-variable",
        signs=(
            "CCL_ ... unexpected value: ... expected values",
            "oneCCL ... unknown algorithm name",
            "oneCCL ... can not parse algorithm name",
            "oneCCL ... supported algorithms:",
        ),
        meaning="A CCL_ variable has a value that this oneCCL does not know.",
        causes=(
            "It is from advice for another release. Unset it, or use one of the values in the "
            "message.",
        ),
        next="env | grep ^CCL_",
    ),
    KnownError(
        id="oneccl-library-missing",
        signs=(
            "libccl.so ... cannot open shared object",
            "libsycl.so ... cannot open shared object",
            "libfabric.so ... cannot open shared object",
            "libmpi.so.12: cannot open shared object",
            "libccl.so ... undefined symbol",
            "libsycl.so ... undefined symbol",
            "LIBUR_LOADER_ ... not found",
            "RuntimeError: could not create an engine",
            "oneccl_bindings_for_pytorch ... undefined symbol",
            "No module named 'oneccl_bindings_for_pytorch'",
            "No module named 'torch_ccl'",
            "neither CCL_ROOT nor ONEAPI_ROOT found",
        ),
        meaning="A library of oneAPI is missing, or is not the release that torch was built for.",
        causes=(
            only_with(
                r"cannot open shared|CCL_ROOT",
                "That release of the library is not installed, or not on the path. Install "
                "torch's own wheels of oneAPI, or source the vars.sh of the release that it was "
                "built with.",
            ),
            only_with(
                r"create an engine",
                "oneDNN cannot use the GPU, as when the driver's OpenCL part is missing or "
                "hidden. See whether sycl-ls lists the GPU under opencl.",
            ),
            not_with(
                r"No module named",
                "A sourced oneAPI and pip's copies are mixed. With pip's wheels, do not source "
                "setvars.sh; with a site's build, load its module.",
            ),
            first_with(
                r"No module named|oneccl_bindings",
                "The bindings are missing, or are for another torch. From torch 2.8, drop their "
                "import and ask for xccl.",
            ),
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="oneccl-local-rank-guessed",
        signs=("could not get local_idx/count from environment variables",),
        role=Role.WARNING,
        meaning="oneCCL works out the local rank by itself. Healthy jobs print this.",
        causes=(
            "CCL_PROCESS_LAUNCHER does not name the job's launcher. To quiet it, set it to "
            "torchrun, hydra or pmix.",
        ),
        next="distcompat doctor --env <the job script>",
    ),
    KnownError(
        id="oneccl-routine-warning",
        signs=("|CCL_WARN|",),
        role=Role.WARNING,
        meaning="A warning of oneCCL, which goes on. Healthy jobs print several, of the "
        "transport that it chose and of each variable that was set.",
        causes=(
            "It needs no action. If the job failed, look for CCL_ERROR or EXCEPTION; if it "
            "hangs, run the doctor in it.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="oneccl-error",
        signs=(
            "|CCL_ERROR|",
            "oneCCL: ... EXCEPTION",
            "ccl::v1::exception",
            "XCCL error in",
            "onecclCommInitRank failed",
        ),
        role=Role.GENERAL,
        meaning="oneCCL has failed, for a reason that distcompat does not know in detail.",
        causes=(
            "The first CCL_ERROR line of any rank has the reason; later ones often follow from it.",
            "A CCL_ or FI_ variable does not fit this machine or launcher. The doctor checks them.",
        ),
        next=commands.CCL_INFO,
    ),
)
