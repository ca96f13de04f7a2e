"""``check()``: settling all that the watch and ``DISTCOMPAT_VERIFY`` have pending."""

from typing import TYPE_CHECKING

from distcompat.api import install

if TYPE_CHECKING:
    import torch.distributed as dist


def check(group: "dist.ProcessGroup | None" = None) -> None:
    """Raise now if the job has gone wrong, as before a checkpoint.

    That is `MismatchError` if the ranks' calls or replicas differ, and `WrongResultError` if a
    verified call has given a wrong result. Call it on all ranks; or with a group, on all its
    members. It waits for them, and for the device.
    """
    if installation := install.current():
        installation.check(group)
