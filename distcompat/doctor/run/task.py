"""What a rank's child is to do."""

from dataclasses import dataclass, field
from typing import Any

from distcompat.doctor.sweep.schedule import MAX_SIZE


@dataclass(frozen=True)
class Task:
    """The settings that go to a child, as JSON. For the sweep, only rank 0's count."""

    backend: str | None
    timeout: float
    deadline: float
    """A time by ``time.monotonic``, which all processes of a machine share."""
    modules: list[str] = field(default_factory=list)
    max_size: int = MAX_SIZE
    repeats: int | None = None
    init_method: str = "env://"
    is_local: bool = False
    """Whether the doctor has started all the ranks itself."""
    may_shrink: bool = False
    takes_every_device: bool = False
    """Whether each accelerator gets a rank, whatever WORLD_SIZE says."""
    attempt: int = 0
    """How often the ranks have been started again after an abort."""
    left_out: list[Any] = field(default_factory=list)
    """The calls that abort, each an `aborts.Kind`."""
    done: list[str] = field(default_factory=list)
    """The stages that need not be run again."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The sweep's rows, if the sweep is among the stages that are done."""
