"""``attach()`` and ``detach()``: turn repairs on or off for one group, such as one made by hand."""

import torch.distributed as dist

from distcompat.api import install
from distcompat.errors import DistCompatError
from distcompat.groups.state import GroupState


def attach(group: dist.ProcessGroup) -> None:
    """Probe a group, agree on a plan with its other ranks, and repair its calls from now on.

    Every rank of the group must call this, with no call in flight on the group. With torchft, call
    it again after each ``configure``. ``install()`` is not needed, and without it the process's
    other groups are left alone.

    Args:
        group: A process group that this rank belongs to.

    Raises:
        DistCompatError: ``group`` is not a process group, or has no size yet.
        MissingRanksError: Some rank of the group did not call this in time.
    """
    _check(group, "attach")
    installation = install.ensure()
    if installation is not None:
        installation.attach(group)


def detach(group: dist.ProcessGroup) -> None:
    """Stop repairing a group, so that its calls run as on stock torch.

    Every rank of the group must call this. It does not communicate.

    Args:
        group: A process group that this rank belongs to.

    Raises:
        DistCompatError: ``group`` is not a process group.
    """
    _check(group, "detach")
    if installation := install.current():
        installation.registry.bind(group, GroupState({}, notes=("Left stock: it is detached.",)))


def _check(group: object, name: str) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise DistCompatError(
            f"distcompat.{name} takes a ProcessGroup of which this rank is a member, not {group!r}."
        )
