"""``attach()`` and ``detach()``: repairs for a group that torch's own functions did not make."""

import torch.distributed as dist

from distcompat.api import install
from distcompat.errors import DistCompatError
from distcompat.groups.state import GroupState


def attach(group: dist.ProcessGroup) -> None:
    """Agree on a plan with the group's other members, probe it, and repair it from now on.

    Every member must call this, with no call in flight on the group; with torchft, again after each
    ``configure``. It needs no ``install()``, and then leaves the process's other groups stock.
    """
    _check(group, "attach")
    installation = install.ensure()
    if installation is not None:
        installation.attach(group)


def detach(group: dist.ProcessGroup) -> None:
    """Leave a group's calls stock from now on. Call it on every member; it sends nothing."""
    _check(group, "detach")
    if installation := install.current():
        installation.registry.bind(group, GroupState({}, notes=("Left stock: it is detached.",)))


def _check(group: object, name: str) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise DistCompatError(
            f"distcompat.{name} takes a ProcessGroup of which this rank is a member, not {group!r}."
        )
