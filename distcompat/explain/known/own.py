"""distcompat's own errors and warnings."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role

ERRORS = (
    KnownError(
        id="distcompat-wrong-result",
        signs=("distcompat found a wrong result", "distcompat. ... WrongResultError"),
        meaning="With DISTCOMPAT_VERIFY set, distcompat checked one of the job's collectives, and "
        "its result disagreed with the ranks' inputs. See docs/verify.md.",
        causes=(
            "If it says that the ranks disagree about a call, the script passed them different "
            "ops, dtypes or sizes. Make that call the same on all of them.",
            "The backend has a fault at this size, dtype or place. Run `distcompat doctor` on "
            "the same nodes: it looks for the calls and ranks that have it.",
            "A device or a link corrupts data. Run on other nodes, and distrust the steps "
            "since the last check.",
            "The script wrote to a tensor while an async call on it was still running.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="distcompat-probe-failed",
        signs=(
            "The probe failed (",
            "failed the probe for ... is withdrawn",
            "so there is no probe",
            "so no probe ran",
            "was not probed:",
        ),
        role=Role.WARNING,
        meaning="distcompat's probe did not run to its end, or a fallback failed it. The job "
        "goes on, and the catalogue's faults are still repaired.",
        causes=(
            "The backend itself does not work here. Its error is in the message, and the "
            "job's own calls may meet it too.",
            "This torch is newer than distcompat. Upgrade distcompat, or report it.",
        ),
        next="distcompat doctor --markdown",
    ),
    KnownError(
        id="distcompat-not-repairing",
        signs=(
            "Nothing is repaired on",
            "is not one that distcompat knows",
            "Could not check whether FSDP2",
            "distcompat: ... is not repaired (",
        ),
        role=Role.WARNING,
        meaning="distcompat left all or part of torch as it is.",
        causes=(
            "This torch has changed something that distcompat patches. Upgrade distcompat, or "
            "report it.",
        ),
        next="distcompat doctor --markdown",
    ),
    KnownError(
        id="distcompat-peer-ended",
        signs=(
            "distcompat's probe of ... The connection there has closed",
            "The store has stopped answering during distcompat's probe",
        ),
        role=Role.AFTERMATH,
        meaning="A rank, or the store's host, ended or froze during distcompat's probe.",
        causes=("It failed for a reason of its own. The message names it: read its log.",),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="distcompat-probe-stuck",
        signs=(
            "distcompat's probe of ... is stuck on rank",
            "distcompat's probe of ... did not finish",
        ),
        role=Role.WAITING,
        meaning="A call of distcompat's probe did not finish, so the group cannot be used.",
        causes=(
            "A member has died. Read the other ranks' logs.",
            "The backend cannot connect, or hangs on one of the probe's calls. If the job "
            "runs with DISTCOMPAT_PROBE=0, it is the call: report that.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="distcompat-member-absent",
        signs=("A group's first collective waits for every member",),
        role=Role.WAITING,
        meaning="A member of a group did not come to the collective in which distcompat probes it.",
        causes=(
            "It has died, or is slow. Read its log.",
            "It is in another call, and waits there for a rank that has made this one. Make the "
            "groups' first collectives in the same order on all ranks, or set DISTCOMPAT_PROBE=0.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="distcompat-ranks-missing",
        signs=("distcompat's probe of", "to join the probe of", "MissingRanksError"),
        role=Role.WAITING,
        meaning="Some ranks did not take part in distcompat's probe. The message names them.",
        causes=(
            "They lack `import distcompat.auto`, or have DISTCOMPAT=0. Every rank needs it, "
            "before init_process_group.",
            "They have died or stalled. Read their logs.",
            "They are only slow. Raise DISTCOMPAT_TIMEOUT.",
        ),
        next=commands.REPAIRED,
    ),
    KnownError(
        id="distcompat-call-timed-out",
        signs=(
            "It is still in flight: another rank has not made the call",
            "The collective was interrupted:",
        ),
        role=Role.WAITING,
        meaning="The wait for a repaired call ended before the call did.",
        causes=(
            "Another rank has not made the call: it is slow, has stalled or took another branch.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="distcompat-releases-differ",
        signs=("distcompat's release differs", "Install the same release on every rank"),
        meaning="The ranks run different releases of distcompat, and so cannot agree on a plan.",
        causes=("The nodes have different environments. Install the same release on all.",),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="distcompat-ranks-differ",
        signs=("All ranks follow the cautious plan",),
        role=Role.WARNING,
        meaning="The ranks differ in a version or a DISTCOMPAT_ variable. The job goes on, "
        "with a plan that suits all.",
        causes=(
            "The nodes have different environments, or the launcher does not pass the variable on.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="distcompat-no-fallback",
        signs=(
            "The probe's verdict:",
            "DISTCOMPAT_SKIP rules out",
            "cannot be part of a coalesced batch",
            "needs equal parts",
            "cannot sum this model's gradients",
            "ProcessGroupXla has no ... for these arguments",
        ),
        meaning="The backend would refuse this call or get it wrong, and distcompat has no "
        "fallback left for it.",
        causes=(
            "DISTCOMPAT_SKIP rules the fallback out. Unset it.",
            "None exists for this form of the call. Change it as the message says, or use a "
            "group of another backend.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="distcompat-bad-groups",
        signs=("GroupsError:", "one of the groups is empty", "needs groups of one size"),
        meaning="The groups or pairs of an XLA call overlap, differ in size, or name a "
        "replica that does not exist.",
        causes=(
            "They were written for another number of replicas. Build them from "
            "xr.world_size(), with each replica once.",
        ),
        next="grep -rn 'groups=\\|pairs=' <the script's folder>",
    ),
    KnownError(
        id="distcompat-no-launcher",
        signs=(
            "No launcher started this process",
            "gives no ... . Set",
            "so it is not this launcher's MPI",
            "the launcher gives no local rank",
        ),
        patterns=(r"launcher|gives no [A-Z_]{4}",),
        meaning="distcompat could not tell this process's rank, or where the others are.",
        causes=(
            "It was started with plain python. Use torchrun, mpiexec or srun.",
            "The launcher does not give all that torch needs. Set what the message names, or "
            "install mpi4py.",
        ),
        next="torchrun --standalone --nproc-per-node 2 <the script>",
    ),
    KnownError(
        id="distcompat-no-device",
        signs=(
            "This process sees no ... device",
            "This rank needs ... but sees only",
            "No backend is registered for ... devices",
        ),
        meaning="distcompat.init() found no device or backend for this rank.",
        causes=(
            "The node runs more ranks than it has visible devices, or the job was given none.",
            "The device's plugin was not imported. Import it, or pass backend=.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="distcompat-device-not-chosen",
        signs=("device through which distcompat would send them",),
        meaning="The group has no backend for these tensors. distcompat would send them through "
        "the rank's own device, and cannot tell which that is.",
        causes=(
            "The rank never chose one. Call set_device(local_rank) first, as in "
            "torch.cuda.set_device, or give init_process_group a device_id.",
            'Or give the group a backend for them, as in "cpu:gloo,cuda:nccl".',
        ),
        next="grep -rn set_device <the script's folder>",
    ),
    KnownError(
        id="distcompat-bad-setting",
        signs=(
            "DISTCOMPAT ... is not valid. Use",
            "there is no fallback named",
            "DISTCOMPAT_FORCE and DISTCOMPAT_SKIP both name",
            "distcompat.errors.SettingsError",
        ),
        meaning="One of distcompat's variables has a value that it does not take.",
        causes=("The message names it and what is valid. Correct it, or unset it.",),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="distcompat-group-unattached",
        signs=("This call is NOT repaired, because",),
        role=Role.WARNING,
        meaning="A call that the backend gets silently wrong ran unrepaired, on a group that "
        "was made by hand or by torchft.",
        causes=(
            "Its members have not agreed on a plan. Call distcompat.attach(group) on all of them.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="distcompat-repaired-a-call",
        signs=(
            "silently wrong results for",
            "silently gives wrong results for",
            "has gaps in ... cases;",
        ),
        role=Role.WARNING,
        meaning="The backend gets this kind of call wrong with no error, and distcompat has "
        "repaired it.",
        causes=(
            "This run needs no action. Earlier runs without distcompat may have had wrong results.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="distcompat-known-fault",
        signs=(
            "distcompat: Known fault",
            "Known fault ... ).",
            "CCL_KVS_MODE=mpi makes oneCCL abort",
            "It has kept 1, so xm.all_reduce does nothing",
            "If the job script exports them before it starts the ranks",
        ),
        role=Role.WARNING,
        meaning="distcompat warns of something here that can hang or corrupt a job, and that "
        "it cannot repair.",
        causes=(
            "The message names it and its cure. If this job then hung or went wrong, start there.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="distcompat-backend-swapped",
        signs=(
            "This stack has no backend ... so the group uses",
            "This build of torch has no ... so it uses ... instead",
            "The options that were given for ... are dropped",
            "oneccl_bindings_for_pytorch cannot be used",
        ),
        role=Role.WARNING,
        meaning="The backend that the script asked for is not in this stack, so distcompat "
        "uses the one that is.",
        causes=(
            "The script was written for another stack. Ask for the backend that the message "
            "names, or call distcompat.init(). One backend's options do not carry over to another.",
            "A CPU build of torch was installed by mistake, and under distcompat.init() or "
            "DISTCOMPAT_FORCE=other_backend the job now runs without its GPUs. Install the build "
            "for them.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="distcompat-no-group",
        signs=(
            "There are no verdicts yet",
            "This group has no size yet",
            "takes a ProcessGroup of which this rank is a member",
            "This rank is not in that group, or the group has been destroyed",
        ),
        meaning="distcompat was asked about a group that this rank does not have.",
        causes=(
            "The call comes before init_process_group or torchft's configure(), or on a rank "
            "outside the group.",
        ),
        next='python -c "import distcompat; help(distcompat.attach)"',
    ),
    KnownError(
        id="distcompat-refused-a-call",
        signs=("distcompat.errors.UnsupportedError", "distcompat.errors.DistCompatError"),
        role=Role.GENERAL,
        meaning="distcompat refused a call rather than let it give a wrong result.",
        causes=("The message says what does not fit, and what to do.",),
        next=commands.DOCTOR,
    ),
)
