"""What launchers and schedulers say as they start and stop the ranks."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import IN_A_JOB, KnownError, Role, not_with, only_with

_TORCHRUN = r"\btorchrun(?:\.exe|-script\.py)?: error"

ERRORS = (
    KnownError(
        id="launcher-local-rank-option",
        signs=(
            "unrecognized arguments: ... local",
            "Could not consume arg: --local",
            "No such option ... --local",
            "not used by the HfArgumentParser ... --local",
        ),
        patterns=(rf"^(?!.*{_TORCHRUN}).*[-\u2013\u2014]local[-_]rank",),
        meaning="torch.distributed.launch, or deepspeed, passes each rank an option that the "
        "script does not take.",
        causes=(
            not_with(
                r"local_rank",
                "From torch 2.0 it is spelt --local-rank, not --local_rank. Accept both, or use "
                "torchrun and read LOCAL_RANK.",
            ),
            only_with(
                r"local_rank",
                "deepspeed adds --local_rank, unless it is given --no_local_rank, and so does "
                "torch.distributed.launch before 2.0. Accept it, or use torchrun.",
            ),
        ),
        next="torchrun --nproc-per-node <N> <the script>",
    ),
    KnownError(
        id="launcher-option-refused",
        signs=("torchrun: error:", "torchrun-script.py: error:", "torchrun.exe: error:"),
        meaning="torchrun refused its own command line, and started no rank.",
        causes=(
            only_with(
                r"unrecognized.*--(?:nproc|node|master|rdzv|max)-",
                "Before torch 2.0, its options are spelt only with underscores, as in "
                "--nproc_per_node. Later releases take both.",
            ),
            not_with(
                r"unrecognized|ambiguous",
                "A value or the script's name is missing, as when a shell variable is empty or a "
                "line lacks its backslash.",
            ),
            only_with(
                r"ambiguous",
                "An option is the beginning of several of torchrun's own. Spell it out, or rename "
                "it if it is the script's.",
            ),
            "An option is misspelt, or is the script's and stands before the script's name.",
        ),
        next="torchrun --help",
    ),
    KnownError(
        id="spawn-failed",
        signs=(
            "bad value(s) in fds_to_keep",
            "before the current process has finished its bootstrapping phase",
            "An attempt has been made to start a new process before",
        ),
        meaning="The spawn method could not start a rank or a data loader's worker.",
        causes=(
            not_with(
                r"fds_to_keep",
                "If it speaks of bootstrapping, the child ran the whole script again. Put the "
                'code that starts it under `if __name__ == "__main__":`.',
            ),
            only_with(
                r"fds_to_keep",
                "With fds_to_keep, the arguments hold CPU tensors that share memory. Make them in "
                'the child, or call torch.multiprocessing.set_sharing_strategy("file_system").',
            ),
        ),
        next="torchrun --nproc-per-node <N> <the script>",
    ),
    KnownError(
        id="spawn-cannot-pickle",
        signs=("Can't pickle local object", "Can't get local object", "Can't pickle <function"),
        beside=r"spawn|ForkingPickler|_object_to_tensor",
        meaning="Something that must go to another process cannot be pickled.",
        causes=(
            "It is a lambda, or a function or class made inside another, in the arguments of a "
            "spawned rank or in a data loader. Define it at the top of a module.",
        ),
        next="grep -rn <the name in the message> <the script's folder>",
    ),
    KnownError(
        id="rank-exited-with-usage",
        signs=("failed (exitcode: 2)", "exitcode : 2 (pid"),
        role=Role.GENERAL,
        meaning="A rank exited with 2, which is Python's status for a bad command line.",
        causes=(
            "The script refused an option, or its file is not on that node. Look above for "
            '"usage:" or "can\'t open file".',
            "The script itself called sys.exit(2).",
        ),
        next="python <the script and its options>",
    ),
    KnownError(
        id="job-time-limit",
        signs=("CANCELLED AT ... DUE TO", "job killed: walltime"),
        meaning="The scheduler ended the job.",
        causes=(
            "It reached its time limit, was preempted or lost a node, as the line says. If it "
            "had hung, its last output is long before this.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="job-cancelled",
        signs=("*** STEP ... CANCELLED AT", "*** JOB ... CANCELLED AT"),
        role=Role.SUMMARY,
        meaning="Slurm ended the job or its step on request.",
        causes=(
            "A person ran scancel, or srun stopped the other tasks after one had failed. Look for "
            "an earlier error.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="launcher-signalled",
        signs=("SignalException: Process ... got signal", "death signal, shutting down workers"),
        role=Role.SUMMARY,
        meaning="torchrun itself was told to stop, and stopped its ranks.",
        causes=(
            only_with(
                r"signal:? 1\b|SIGHUP|Received 1 death",
                "With signal 1 (SIGHUP), its terminal closed; nohup does not protect it. Use tmux "
                "or setsid.",
            ),
            not_with(
                r"signal:? 1\b|SIGHUP|Received 1 death",
                "With signal 15 or 2, the scheduler or a person ended the job, perhaps because "
                "another node had failed.",
            ),
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="rank-aborted",
        signs=(
            "(exitcode: -6)",
            "exitcode : -6",
            "Signal 6 (SIGABRT)",
            "with signal SIGABRT",
            "SIGABRT received by PID",
            "exited on signal 6",
            "died from signal 6",
            "srun: error ... Aborted",
            "Fatal Python error: Aborted",
            "Aborted (core dumped)",
            "exits with return code = -6",
            "<Signals.SIGABRT",
            "KILLED BY SIGNAL: 6",
            "Child process with PID ... terminated with code -6",
        ),
        beside=IN_A_JOB,
        role=Role.SUMMARY,
        meaning="A rank aborted, which is how an error in a C++ thread ends a process. The "
        "reason is earlier in its output.",
        causes=(
            'NCCL\'s watchdog timed out, or a backend threw. Look for "terminate called" and '
            '"what():".',
            "If the script had already finished, a group was still alive at exit. Call "
            "destroy_process_group().",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="ray-worker-died",
        signs=(
            "A worker died or was killed while executing a task",
            "The actor died unexpectedly before finishing this task",
            "The actor died because of an error raised in its creation task",
            "Worker unexpectedly exits with a connection error code",
        ),
        role=Role.SUMMARY,
        meaning="Ray reports that a worker's process has ended. The reasons that it lists are "
        "guesses.",
        causes=(
            "The worker raised or aborted, as it does after a time-out of NCCL. Its own error is "
            "earlier in the output, or in its file among Ray's logs.",
            "The host ran out of memory, and the system killed it. dmesg then says so.",
        ),
        next="distcompat explain --log <the worker's .err file, in Ray's logs>",
    ),
    KnownError(
        id="launcher-summary",
        signs=(
            "ChildFailedError",
            "failed (exitcode:",
            "closing signal SIGTERM",
            "Signal 15 (SIGTERM) received",
            "To enable traceback see:",
            "process pool was terminated abruptly",
            "Engine core initialization failed",
            "ProcessRaisedException",
            "ProcessExitedException",
            "CalledProcessError: Command ... torchrun",
            "CalledProcessError: Command ... bin/python",
            "srun: error ... Exited with exit code",
            "srun: error ... Terminated",
            "exits with return code",
            "BAD TERMINATION OF ONE OF YOUR APPLICATION",
            "mpirun detected that one or more processes exited",
            "Primary job terminated normally, but",
            "WorkerProc initialization failed",
            "Worker proc ... died unexpectedly",
            "Worker VllmWorkerProcess pid ... died",
            "EngineDeadError",
            "Received sigquit from a child process",
            "Forcefully terminating all other processes",
            "Exception: process ... terminated with exit code",
            "Worker group FAILED",
            "Unable to shutdown process ... forcefully exiting via",
            "Terminating process ... via signal SIGTERM",
            "MPI_ABORT was invoked on rank",
        ),
        role=Role.SUMMARY,
        meaning="The launcher reports that a rank failed, and stops the others. It does not "
        "say why.",
        causes=(
            only_with(
                r"exitcode: -15\b|with signal SIGTERM|\(SIGTERM\) received",
                "That rank was told to stop: by the launcher after another had failed, or by the "
                "scheduler or a person.",
            ),
            "That rank's own error is earlier in the output, or in another node's log.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="launcher-routine-warning",
        signs=(
            "Setting OMP_NUM_THREADS environment variable for each process",
            "torch.distributed.launch is deprecated",
            "config has no run_id",
            "Redirects are currently not supported in Windows",
            "leaked semaphore objects to clean up",
            "leaked shared_memory objects to clean up",
            "Redirects are currently not supported in MacOs",
            "no error file defined for parent",
            "Producer process has been terminated before all shared",
        ),
        role=Role.WARNING,
        meaning="The launcher or Python prints this in healthy jobs too, or after any crash.",
        causes=("It needs no action. If the job failed, the reason is on another line.",),
        next=commands.WHOLE_LOG,
    ),
)
