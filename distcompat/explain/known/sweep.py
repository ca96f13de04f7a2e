"""The ids of the doctor's sweep, and of its search for a fault's place. They match no message."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError

_ON_THE_OTHERS = "torchrun <the other nodes> -m distcompat doctor"
_ON_A_PART = "torchrun <fewer of the nodes> -m distcompat doctor"

# By the end of the id: where the trouble is, its likely causes, and the next command.
_PLACES = {
    "rank": (
        "only where one rank takes part",
        (
            "That rank's device, memory or adapter is at fault. Leave it out of the job.",
            "It is bound to the wrong cores or adapter, or shares its device with another process.",
        ),
        _ON_THE_OTHERS,
    ),
    "host": (
        "only where one host takes part",
        (
            "That host or its uplink is at fault. Leave it out of the job, and have it checked.",
            "Its driver, libraries or variables differ from the other hosts'.",
        ),
        _ON_THE_OTHERS,
    ),
    "link": (
        "only between two ranks or two hosts",
        ("The link between them is at fault. Have it checked, or leave one of its ends out.",),
        _ON_THE_OTHERS,
    ),
    "network": (
        "between any two hosts, and never within one",
        (
            "The backend has chosen the wrong interface or transport. Check NCCL_SOCKET_IFNAME, "
            "GLOO_SOCKET_IFNAME or FI_PROVIDER.",
            "The network itself is at fault. Have it checked.",
        ),
        commands.INTERFACES,
    ),
    "everywhere": (
        "between any two ranks, so no one rank or host is to blame",
        (
            "One of the backend's variables picks a bad algorithm or transport. Unset them.",
            "The backend itself is at fault. Try another release, and send its vendor the report.",
        ),
        "distcompat doctor --markdown",
    ),
    "groups": (
        "among some of the ranks, and no one rank, host or link explains it",
        ("Several parts are at fault, or a switch that they share. Test fewer of those ranks.",),
        _ON_A_PART,
    ),
    "unlocated": (
        "in the whole job, but in none of the smaller groups that the doctor tried",
        (
            "It comes and goes. Run the doctor again with more --repeats.",
            "It needs a larger group, as some of a backend's algorithms do. Halve the job.",
        ),
        _ON_A_PART,
    ),
}
_TROUBLES = {"faulty": "gave wrong values", "slow": "was slow"}

FINDINGS = (
    KnownError(
        id="wrong-values",
        meaning="The doctor checked a collective by value, and it was wrong with no error.",
        causes=(
            "If the finding says that distcompat repairs it, add `import distcompat.auto`.",
            "The backend has a fault at these sizes. If small calls are right, save the report "
            "with --json and set DISTCOMPAT_FROM to it: the job then sends them in pieces.",
            "A device or a link corrupts data, and a finding such as faulty-rank names it. Do "
            "not train on it.",
        ),
        next="distcompat doctor --reproducer",
    ),
    KnownError(
        id="sweep-refused",
        meaning="A collective that works at other sizes, or at other times, raised an error.",
        causes=(
            "The backend picks a path by the size, and one path lacks this call. Avoid those "
            "sizes, and send its vendor the report.",
            "Memory ran out at the larger sizes. The finding quotes the error.",
        ),
        next='distcompat explain "<the error>"',
    ),
    KnownError(
        id="sweep-cut-short",
        meaning="The doctor's time ran out before its largest sizes, so those were not checked.",
        causes=("The machine or its network is slow, or the job is large. Raise --timeout.",),
        next="distcompat doctor --timeout 300",
    ),
    *(
        KnownError(
            id=f"{prefix}-{place}",
            meaning=f"A collective {trouble} {where}.",
            causes=causes,
            next=command,
        )
        for prefix, trouble in _TROUBLES.items()
        for place, (where, causes, command) in _PLACES.items()
        if f"{prefix}-{place}" != "slow-rank"  # The watch has that id too.
    ),
)
