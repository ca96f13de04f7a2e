"""What a job script starts, where, and with which words."""

import re
from dataclasses import dataclass, field

from distcompat.doctor.pasted.allocation import Allocation

WITHIN_A_NODE = (
    *("SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK"),
    *("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
    *("JSM_NAMESPACE_LOCAL_RANK", "FLUX_TASK_LOCAL_ID"),
)
PER_TASK = (
    *("SLURM_PROCID", "SLURM_NODEID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"),
    *("PALS_RANKID", "PALS_NODEID", "ALPS_APP_PE", "MV2_COMM_WORLD_RANK", "PBS_NODENUM"),
    *("PBS_VNODENUM", "JSM_NAMESPACE_RANK", "FLUX_TASK_RANK", *WITHIN_A_NODE),
)
SUBMITTERS = ("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SUBMIT_HOST", "PBS_O_HOST", "LSB_SUB_HOST")
NODE_LISTS = ("SLURM_NODELIST", "SLURM_JOB_NODELIST")
# The private characters that stand for values of which only the origin is known.
MARKS = {name: chr(0xE010 + at) for at, name in enumerate((*PER_TASK, *SUBMITTERS, *NODE_LISTS))}
"""The mark for each variable's value in the script's own shell, before any task has started."""
OWN_HOST, LOCAL_INDEX, ITSELF = "\ue001", "\ue002", "\ue003"
"""A task's own host, its index within that host, and the script's own path."""
LOOPBACK = re.compile(r"localhost|127(?:\.\d+){3}|0\.0\.0\.0|\[?::1\]?")


@dataclass(frozen=True)
class Place:
    """How the script has come to a command."""

    job: Allocation
    spreader: str = ""
    """The command that has started it as a task, such as srun. Empty in the script's own shell."""
    step: Allocation = field(default_factory=Allocation)
    is_sure: bool = True
    """False in a task's own branch, and behind a command that is not known."""
    is_in_a_branch: bool = False
    """Whether it is in a branch of the script's own shell, which all its tasks share."""
    is_in_a_loop: bool = False
    is_in_background: bool = False
    has_own_shell: bool = False
    """Whether the task has a shell, which can give each task other words."""
    is_wrapped: bool = False
    """Whether the task runs through a program that is not known, which may set variables."""


@dataclass(frozen=True)
class Start:
    """A launcher or a program that the script starts."""

    launcher: str
    """One of torchrun, accelerate and deepspeed, or empty for a plain program."""
    arguments: list[str]
    variables: dict[str, str]
    """The variables that the script exports to it."""
    place: Place


@dataclass
class Starts:
    """Everything that a script starts, and the job that it asks for."""

    found: list[Start] = field(default_factory=list)
    job: Allocation = field(default_factory=Allocation)
    is_unreadable: bool = False
    uses_other_nodes: bool = False
    runs_other_scripts: bool = False
    may_start_more: bool = False
    """Whether something that was not followed may be running beside a launcher."""

    @property
    def launchers(self) -> list[Start]:
        return [start for start in self.found if start.launcher]
