"""The findings of distcompat's watch. docs/hangs.md and docs/disagree.md have each at length."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role

_STACK = "py-spy dump --pid <the rank's process id>"
_RERUN = "DISTCOMPAT_WATCH=abort <the job's command>"

ERRORS = (
    KnownError(
        id="call-sites-differ",
        signs=("distcompat: call-sites-differ:",),
        meaning="The ranks made calls that match, but for different things, so the backend has "
        "mixed their values without an error.",
        causes=(
            "Metrics are reduced in an order that differs by rank. Sort them first.",
            "Under FSDP2, the ranks ran different modules. Run the same ones on all ranks, or "
            "shard those modules together.",
        ),
        next="DISTCOMPAT_REPORT=report.json <the job's command>",
    ),
    KnownError(
        id="replicas-differ",
        signs=("distcompat: replicas-differ:", "MismatchError: replicas-differ:"),
        meaning="Parameters that should be equal on several ranks are not, so the ranks are "
        "training different models.",
        causes=(
            "The forward pass calls the model inside DDP, and not the wrapper. Call the wrapper.",
            "The model was moved or cast after it was wrapped. Do that first.",
            "The ranks began from different seeds. Seed them alike before building the model.",
        ),
        next=_RERUN,
    ),
    KnownError(
        id="slow-rank",
        signs=("distcompat: slow-rank:",),
        meaning="One rank holds the others up. In a job, it comes last to most calls. In the "
        "doctor's sweep, a collective was slow only where it takes part.",
        causes=(
            "In a job: its data takes longer to load, or it does work that the others do not. Look "
            "at what comes before the line in the message.",
            "That rank's device, memory or adapter is at fault. Leave it out of the job.",
            "It is bound to the wrong cores or adapter, or shares its device with another process.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="deadlock",
        signs=("distcompat: deadlock:",),
        meaning="Some ranks wait for each other in a cycle, so none of them can go on.",
        causes=(
            "They use two groups in different orders. Use the same order on every rank.",
            "Both sides of an exchange send first, or receive first. Use batch_isend_irecv.",
        ),
        next=_RERUN,
    ),
    KnownError(
        id="ended-rank",
        signs=("distcompat: ended-rank:",),
        meaning="A rank that the others wait for has exited, raised or destroyed the group.",
        causes=(
            "It raised the error in the message. Mend that: the others' errors follow from it.",
            "It had fewer batches than the others, or returned early.",
        ),
        next=_RERUN,
    ),
    KnownError(
        id="late-rank",
        signs=("distcompat: late-rank:",),
        role=Role.WAITING,
        meaning="A rank has kept the others waiting while it does something else. The message has "
        "its stack.",
        causes=(
            "It is stuck there, as in a data loader or on a file system.",
            "It is only slow, as when it saves or evaluates alone. Raise DISTCOMPAT_STALL.",
            "It has skipped the call. Look for a branch on the rank.",
        ),
        next=_STACK,
    ),
    KnownError(
        id="silent-rank",
        signs=("distcompat: silent-rank:",),
        role=Role.WAITING,
        meaning="A rank that the others wait for does not answer the watch.",
        causes=(
            "It has been killed, as for lack of memory, or has aborted. Read its own log.",
            "It is stopped, holds the GIL, or is cut off from the store's host.",
            "It never reached init_process_group.",
        ),
        next=_STACK,
    ),
    KnownError(
        id="backend-stuck",
        signs=("distcompat: backend-stuck:",),
        role=Role.WAITING,
        meaning="All of a group's ranks have made the same call, and it has not ended.",
        causes=(
            "The network, the driver or the backend has a fault. The message lists the known hangs "
            "of this stack, with their cures.",
            "On an accelerator, a kernel that was queued before the call does not end.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="stalled-rank",
        signs=("distcompat: stalled-rank:",),
        role=Role.WAITING,
        meaning="A rank has waited long in a call, and has no store to ask the others through.",
        causes=(
            "Another rank is late, or has made another call. Compare the ranks' messages: one that "
            "has printed none is the one to look at.",
        ),
        next=_STACK,
    ),
)
