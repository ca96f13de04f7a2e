"""The ids that the doctor prints besides the catalogue's. They match no message."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError

FINDINGS = (
    KnownError(
        id="torch-missing",
        meaning="torch is not installed in the environment that the doctor ran in.",
        causes=(
            "Another Python is on the path than the job's. Activate the job's environment.",
            "It was never installed. Install torch 2.1 or later.",
        ),
        next="python -m pip show torch",
    ),
    KnownError(
        id="torch-broken",
        meaning="`import torch` raised, crashed or exited.",
        causes=(
            "An extension that torch loads by itself, such as IPEX, is for another release. "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0 shows whether it is.",
            "A library is missing, or one on LD_LIBRARY_PATH hides torch's own.",
        ),
        next='python -X faulthandler -c "import torch"',
    ),
    KnownError(
        id="torch-too-old",
        meaning="torch is older than 2.1, and distcompat repairs nothing on it.",
        causes=("The stack is old. Upgrade torch, with the extensions that are built for it.",),
        next="python -m pip list",
    ),
    KnownError(
        id="import-failed",
        meaning="torch imports, but one of its extensions does not.",
        causes=(
            "The extension was built for another release of torch. Install the matching one, "
            "or uninstall it.",
            "A library that it needs is not on the path. Load the vendor's module.",
        ),
        next='python -X faulthandler -c "import torch, <the extension>"',
    ),
    KnownError(
        id="version-unknown",
        meaning="A version could not be read, so the faults that depend on it were not judged.",
        causes=("The package was installed from a folder or a URL, or the list leaves it out.",),
        next="python -m torch.utils.collect_env",
    ),
    KnownError(
        id="vendor-unknown",
        meaning="A pasted list does not tell which devices torch was built for, so no "
        "backend's own faults were judged.",
        causes=(
            "torch is a site's or a container's build, or the list is partial. Name the "
            "backend: nccl, rccl, xccl or gloo.",
        ),
        next="distcompat doctor --packages <the file> --backend <the name>",
    ),
    KnownError(
        id="package-listed-twice",
        meaning="A pasted text has several versions of one package. Each was judged.",
        causes=(
            "It holds the lists of several environments, as a thread does.",
            "pip and conda have each installed a copy. Remove one.",
        ),
        next="python -m pip show <the package>",
    ),
    KnownError(
        id="oneccl-copies-differ",
        meaning="There are several oneCCLs, and the library path decides which one a job loads.",
        causes=(
            "A module or a sourced oneAPI is beside pip's wheel. Keep the one that torch was "
            "built for.",
        ),
        next="echo $CCL_ROOT; python -m pip show oneccl",
    ),
    KnownError(
        id="ipex-end-of-life",
        meaning="intel-extension-for-pytorch is installed, and is no longer developed.",
        causes=(
            "torch has had XPU and XCCL by itself since 2.8. Remove IPEX, unless your site "
            "says that you need it.",
        ),
        next="python -m pip uninstall intel-extension-for-pytorch",
    ),
    KnownError(
        id="ccl-kvs-needs-mpi-transport",
        meaning="CCL_KVS_MODE=mpi works only with oneCCL's MPI transport, and the job would "
        "use OFI.",
        causes=(
            "Settings for mpiexec were copied into a job under torchrun. Unset CCL_KVS_MODE, "
            "or set CCL_ATL_TRANSPORT=mpi and use mpiexec.",
        ),
        next="env | grep ^CCL_",
    ),
    KnownError(
        id="ccl-mpi-transport-without-mpi",
        meaning="CCL_ATL_TRANSPORT=mpi is set, and torchrun's ranks are not MPI's.",
        causes=("Set CCL_ATL_TRANSPORT=ofi, or start each rank with mpiexec.",),
        next="mpiexec -n <N> distcompat run <the script>",
    ),
    KnownError(
        id="ccl-ofi-on-cxi",
        meaning="oneCCL's OFI transport over Slingshot's cxi provider has segfaulted, by one "
        "report.",
        causes=("Set CCL_ATL_TRANSPORT=mpi, as ALCF advises.",),
        next="env | grep '^CCL_\\|^FI_'",
    ),
    KnownError(
        id="ccl-scheduler-path",
        meaning="A variable puts oneCCL on its scheduler path, where AVG raises.",
        causes=(
            "CCL_ALLREDUCE, CCL_WORKER_COUNT or CCL_ENABLE_SYCL_KERNELS is not at its "
            "default. Unset it, unless it cures something else.",
        ),
        next=commands.REPAIRED,
        repair="uses SUM instead: add `import distcompat.auto`.",
    ),
    KnownError(
        id="ccl-rabenseifner",
        meaning="A variable names the algorithm rabenseifner, which has failed with oneCCL "
        "below 2021.17.",
        causes=("It is from advice for a newer stack. Use direct, and set CCL_OP_SYNC=1.",),
        next="env | grep ^CCL_ALLREDUCE",
    ),
    KnownError(
        id="variable-outdated",
        meaning="A variable is set that this stack does not read, or reads under another name.",
        causes=(
            "It is from advice for an older stack. Unset it, or use the name that the finding "
            "gives.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="nccl-contradiction",
        meaning="One of NCCL's variables rules out another that is also set.",
        causes=("They come from different advice. Unset the one that you do not mean.",),
        next="env | grep NCCL_",
    ),
    KnownError(
        id="nccl-transport-disabled",
        meaning="A variable keeps NCCL off NVLink, shared memory or InfiniBand, which is slow "
        "where that exists.",
        causes=(
            "It is left from working round a fault. Unset it, and see whether the fault is "
            "still there.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="loopback-across-nodes",
        meaning="The job's address or interface is loopback, which other nodes cannot reach.",
        causes=(
            "The settings are for one node. For several, name rank 0's host and the cluster's "
            "interface.",
        ),
        next=commands.INTERFACES,
    ),
    KnownError(
        id="rendezvous-invalid",
        meaning="RANK, WORLD_SIZE or MASTER_PORT is not a whole number in its range.",
        causes=("The job script works it out wrongly. Let the launcher set it.",),
        next="distcompat run <the script>",
    ),
    KnownError(
        id="launcher-variable-misread",
        meaning="The job script takes a rank or a size from a launcher's variable that means "
        "something else.",
        causes=(
            "It happens to be right on one node. Drop that line: `distcompat run` reads the "
            "right ones.",
        ),
        next="distcompat run <the script>",
    ),
    KnownError(
        id="distcompat-off",
        meaning="A job here gets none of the repairs.",
        causes=(
            "DISTCOMPAT=0 is left from a comparison with stock torch. Unset it.",
            "distcompat is only on PYTHONPATH, where Python does not read the .pth file that "
            "DISTCOMPAT=1 needs. Install it with pip, or use `distcompat run`.",
        ),
        next="unset DISTCOMPAT",
    ),
    KnownError(
        id="distcompat-setting",
        meaning="One of distcompat's variables has a value that it does not take, so a job "
        "would raise.",
        causes=("The finding names it and what is valid. Correct it, or unset it.",),
        next="env | grep ^DISTCOMPAT",
    ),
    KnownError(
        id="ranks-missing",
        meaning="Some of the job's ranks never reached rank 0's doctor, or went silent.",
        causes=(
            "They did not start, or have another MASTER_ADDR, MASTER_PORT or WORLD_SIZE.",
            "A firewall blocks MASTER_PORT or the eight ports after it.",
        ),
        next="nc -vz $MASTER_ADDR $MASTER_PORT",
    ),
    KnownError(
        id="rank-died",
        meaning="A rank's process crashed or was killed during one of the doctor's stages.",
        causes=(
            "The backend or the driver crashed. The report has the rank's stack and its last "
            "output.",
            "With SIGKILL, the host ran out of memory.",
        ),
        next='distcompat explain "<the rank\'s last output>"',
    ),
    KnownError(
        id="stage-failed",
        meaning="A rank raised an error in one of the doctor's stages, and the later ones "
        "were skipped.",
        causes=("The finding quotes the error. A real job would meet it at the same point.",),
        next='distcompat explain "<the error>"',
    ),
    KnownError(
        id="stage-stuck",
        meaning="Some ranks did not finish one of the doctor's stages in time.",
        causes=(
            "Another rank had failed, or the hosts cannot reach each other. The report shows "
            "where each waited.",
            "The machine is only slow, as in a first import from a shared disk.",
        ),
        next="distcompat doctor --timeout 300",
    ),
    KnownError(
        id="backend-missing",
        meaning="The doctor was asked for a backend that this torch does not have.",
        causes=(
            "The build is for other devices. Pick another --backend, or install a torch that "
            "has this one.",
            "A third party's module registers it. Name that module with --import.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="message-dropped",
        meaning="Rank 0's doctor could not read what another rank's sent, and dropped it.",
        causes=("The nodes have different releases of distcompat. Install the same on all.",),
        next="python -m pip show distcompat  # on each node",
    ),
    KnownError(
        id="versions-differ",
        meaning="The job's ranks have different versions of a package.",
        causes=("The nodes load different environments or images. Load the same on all.",),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="variables-differ",
        meaning="A variable that should be alike on all ranks is not.",
        causes=(
            "The launcher does not pass it to the other nodes, or a node's own profile sets it.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="long-tail",
        meaning="Some ranks are much slower than the rest, and every step waits for the slowest.",
        causes=(
            "Other processes run on their hosts, or several ranks are bound to one core.",
            "A link or a device there is slow.",
        ),
        next="top -b -n 1  # on the host that the finding names",
    ),
    KnownError(
        id="backend-gaps",
        meaning="The probe found calls that the backend refuses or gets wrong, and each has a "
        "fallback.",
        causes=("Every backend has some. The report's table shows which.",),
        next=commands.REPAIRED,
        repair="repairs them: add `import distcompat.auto`.",
    ),
    KnownError(
        id="backend-gaps-unrepaired",
        meaning="The probe found calls that the backend refuses or gets wrong, and that have "
        "no fallback. With distcompat they raise.",
        causes=(
            "The simpler calls that a fallback needs fail too. Avoid those calls, or use a "
            "group of another backend.",
            "DISTCOMPAT_SKIP rules their fallback out.",
        ),
        next="distcompat doctor --json",
    ),
    KnownError(
        id="backend-aborts",
        meaning="Some calls crashed a rank, so the doctor left them out and went on.",
        causes=(
            "The backend aborts where it should refuse. Avoid the calls that the finding names, "
            "and send its vendor the report.",
        ),
        next="distcompat doctor --markdown",
    ),
    KnownError(
        id="probe-failed",
        meaning="distcompat's probe did not run to its end. A job would get only the repairs "
        "for the catalogue's faults.",
        causes=(
            "The backend itself does not work here. The finding quotes its error.",
            "This torch is newer than distcompat. Upgrade distcompat, or report it.",
        ),
        next="distcompat doctor --markdown",
    ),
    KnownError(
        id="probe-warning",
        meaning="distcompat gave a warning while the doctor probed the backend.",
        causes=(
            "The probe or a fallback failed on this stack. The finding quotes the warning; "
            "please report it.",
        ),
        next="distcompat doctor --markdown",
    ),
    KnownError(
        id="job",
        meaning="In a job's saved report: a warning that distcompat gave during that job.",
        causes=("The finding quotes it.",),
        next='distcompat explain "<the warning>"',
    ),
    KnownError(
        id="patched",
        meaning="In a job's saved report: the parts of torch that distcompat replaced, each "
        "with its reason.",
        causes=("The backend has a gap there. It needs no action.",),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="fallbacks-run",
        meaning="In a job's saved report: how often each fallback ran.",
        causes=("The job made calls that the backend refuses or gets wrong. It needs no action.",),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="out-of-reach",
        meaning="In a job's saved report: the calls that distcompat could not repair.",
        causes=(
            "They are made from C++, or on a group whose members never agreed. For the "
            "second, call distcompat.attach(group) on all of them.",
        ),
        next=commands.DOCTOR,
    ),
)
