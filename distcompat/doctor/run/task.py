"""What a rank's child is to do."""

from dataclasses import dataclass, field
from typing import Any

from distcompat.doctor.sweep.schedule import MAX_SIZE


@dataclass(frozen=True)
class Task:
    """It goes to the child as JSON. On the sweep, only rank 0's counts."""

    backend: str | None
    timeout: float
    deadline: float
    """By ``time.monotonic``, which all processes of a machine share."""
    modules: list[str] = field(default_factory=list)
    max_size: int = MAX_SIZE
    repeats: int | None = None
    init_method: str = "env://"
    is_local: bool = False
    """The doctor has started all the ranks itself."""
    may_shrink: bool = False
    takes_every_device: bool = False
    """On accelerators, there is a rank for each device, whatever WORLD_SIZE says."""
    attempt: int = 0
    """Each abort begins another, and the rest is about that."""
    left_out: list[Any] = field(default_factory=list)
    """Of `aborts.Kind`."""
    done: list[str] = field(default_factory=list)
    """The stages that need not be run again."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The sweep's, if it is among them."""
