"""What the system says when a rank ends."""

from distcompat.explain.known_error import IN_A_JOB, OF_A_LAUNCHER, KnownError, first_with

ERRORS = (
    KnownError(
        id="fork-after-device",
        signs=(
            "in forked subprocess. To use",
            "you need to avoid running any instruction using torch.cuda",
            "has been initialized before the notebook_launcher",
            "the Accelerator should only be initialized inside",
            "can't create new processes if CUDA is already initialized",
        ),
        meaning="A process was forked after its parent had started the device.",
        causes=(
            "The ranks or the data loader's workers use fork. Use the spawn method, or torchrun.",
            "In a notebook, a cell or an import has used the device or made an Accelerator. "
            "Restart the kernel, and do that only inside the launched function.",
        ),
        next="torchrun --nproc-per-node <N> <the script>",
    ),
    KnownError(
        id="openmp-loaded-twice",
        signs=("OMP: Error #15",),
        meaning="Two copies of the OpenMP runtime were loaded, and the second ended the process.",
        causes=(
            "torch and another package, often conda's NumPy with MKL, each bring one. Install "
            "both with the same tool.",
        ),
        next="python -m pip list",
    ),
    KnownError(
        id="too-many-open-files",
        signs=(
            "Too many open files",
            "received 0 items of ancdata",
            "unable to open shared memory object ... in read-write mode",
        ),
        patterns=(r"^(?!.*read-write mode: (?!Too many))",),
        meaning="The process has used up its file descriptors.",
        causes=(
            "The limit is too low for a socket to each rank, or for the data loader's shared "
            "tensors. Raise `ulimit -n`.",
            "Groups or data loaders are created again and again, and never closed.",
        ),
        next="ulimit -n",
    ),
    KnownError(
        id="shared-memory-full",
        signs=(
            "insufficient shared memory (shm)",
            "workers are out of shared memory",
            "unable to write to file </torch_",
            "killed by signal: Bus error",
            "(exitcode: -7)",
            "Signal 7 (SIGBUS)",
            "with signal SIGBUS",
            "Caught signal 7",
            "Fatal Python error: Bus error",
            "Bus error (core dumped)",
            "<Signals.SIGBUS",
            "exits with return code = -7",
            "Child process with PID ... terminated with code -7",
        ),
        meaning="A process wrote to shared or mapped memory that is not there.",
        causes=(
            "/dev/shm is too small, as a container's 64 MB is. Start it with --shm-size or "
            "--ipc=host.",
            "A mapped file was changed or cut short while the job ran.",
        ),
        next="df -h /dev/shm",
    ),
    KnownError(
        id="rank-cannot-be-stopped",
        signs=(
            "stuck in uninterruptible sleep (D-state)",
            "Worker may be in uninterruptible kernel sleep",
        ),
        meaning="A rank is blocked inside the kernel, where no signal can end it.",
        causes=(
            "The driver of a GPU or an adapter, or a file system, hangs on this node. Read dmesg, "
            "and take the node out until it has been restarted.",
        ),
        next="dmesg -T | tail -50",
    ),
    KnownError(
        id="rank-killed",
        signs=(
            "(exitcode: -9)",
            "exitcode : -9",
            "Signal 9 (SIGKILL)",
            "with signal SIGKILL",
            "exited on signal 9",
            "KILLED BY SIGNAL: 9",
            "died from signal 9",
            "killed by signal: Killed",
            "oom-kill",
            "oom_kill event",
            "srun: error ... Out Of Memory",
            "srun: error ... : Killed",
            "exits with return code = -9",
            "DefaultCPUAllocator ... allocate memory",
            "<Signals.SIGKILL",
            "Child process with PID ... terminated with code -9",
            "killed due to the node running low on memory",
            "killed due to memory pressure (OOM)",
        ),
        beside=rf"{OF_A_LAUNCHER}|CPUAllocator|low on memory|memory pressure|StepId|task=p[yt]",
        meaning="The host ran out of memory, or something else killed a rank with no chance "
        "to print an error.",
        causes=(
            "The host's memory, or the job's share of it, ran out: every rank loads its own "
            "copy of the model and the data. Ask for more, or use fewer data loader workers.",
            "The scheduler or a person killed it.",
        ),
        next="dmesg -T | grep -i 'killed process'",
    ),
    KnownError(
        id="rank-crashed",
        signs=(
            "(exitcode: -11)",
            "exitcode : -11",
            "Signal 11 (SIGSEGV)",
            "with signal SIGSEGV",
            "SIGSEGV received by PID",
            "Segmentation fault",
            "exited on signal 11",
            "died from signal 11",
            "exits with return code = -11",
            "(exitcode: -8)",
            "Signal 8 (SIGFPE)",
            "with signal SIGFPE",
            "Floating point exception",
            "(exitcode: -4)",
            "Signal 4 (SIGILL)",
            "<Signals.SIGSEGV",
            "<Signals.SIGFPE",
            "<Signals.SIGILL",
            "KILLED BY SIGNAL: 11",
            "Caught signal 11",
            "Child process with PID ... terminated with code -11",
            "exitcode : -8",
            "exitcode : -4",
            "with signal SIGILL",
            "Illegal instruction (core dumped)",
            "exitcode: 3221225477",
            "terminated with exit code 3221225477",
        ),
        beside=IN_A_JOB,
        meaning="A rank, or a worker of its own, crashed in native code. The signal does not say "
        "in whose.",
        causes=(
            "An extension or a library was built for another torch, driver or processor.",
            first_with(
                r"SIGFPE|floating point|: -8\b",
                "A backend or a kernel has a fault: for SIGFPE, an integer divided by zero, as "
                "with an empty tensor. Python's fault handler shows the call.",
            ),
        ),
        next="PYTHONFAULTHANDLER=1 <the job's command>",
    ),
)
