"""``check()``: finishes the checks that the watch and ``DISTCOMPAT_VERIFY`` have pending."""

from typing import TYPE_CHECKING

from distcompat.api import install

if TYPE_CHECKING:
    import torch.distributed as dist


def check(group: "dist.ProcessGroup | None" = None) -> None:
    """Raise now if the job has gone wrong. Call this before saving a checkpoint, for example.

    Every rank of the group must call this. It waits for the other ranks and for the device, and
    does nothing if distcompat is off.

    Args:
        group: The group to check. By default, the ranks are compared on the default group, and the
            verified calls of every group that torch created are checked.

    Raises:
        MismatchError: The ranks have made different calls, or their replicas differ.
        WrongResultError: A verified call has given a wrong result.
    """
    if installation := install.current():
        installation.check(group)
