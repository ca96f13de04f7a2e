"""Detects which launcher started this process, and reads the job's layout from its variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

BY_HAND = "the environment"


@dataclass(frozen=True)
class Launch:
    """This process's place in the job. A field is None if the launcher does not give it."""

    launcher: str
    rank: int | None
    local_rank: int | None
    world_size: int | None
    local_size: int | None

    @property
    def spans_nodes(self) -> bool | None:
        """Whether the job has more than one node, or None if that is unknown."""
        if self.local_size is None:
            return None
        if self.world_size is None:
            # A rank beyond this node's count proves that there are others. A lower one does not.
            return True if (self.rank or 0) >= self.local_size else None
        return self.local_size < self.world_size


class _Launcher(NamedTuple):
    """The variables of one launcher. ``marker`` has those that show that it is in use.

    Each field but ``name`` is a space-separated list of variables. The first that is set is used.
    """

    name: str
    marker: str
    rank: str
    local_rank: str = ""
    world_size: str = ""
    local_size: str = ""


_TORCH = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
_PARTS = "RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"
_PALS = (
    "PALS_RANKID PMI_RANK PMIX_RANK",
    "PALS_LOCAL_RANKID PMI_LOCAL_RANK",
    "PMI_SIZE PALS_SIZE",  # Aurora sets neither. PALS_LOCAL_SIZE counts one node's ranks.
    "PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
)

# Innermost first. mpiexec starts its own daemons with srun, and srun sets PMI's, PMIx's and some
# of PALS's variables, so Slurm stands between the MPI launchers and those.
_LAUNCHERS = (
    _Launcher("torchrun", "TORCHELASTIC_RUN_ID", *_TORCH),
    _Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        *(f"OMPI_COMM_WORLD_{name}" for name in _PARTS),
    ),
    *(
        _Launcher("MVAPICH", f"{prefix}_RANK", *(f"{prefix}_{name}" for name in _PARTS))
        for prefix in ("MV2_COMM_WORLD", "MVP_COMM_WORLD")
    ),
    _Launcher("jsrun", "JSM_NAMESPACE_RANK", *(f"JSM_NAMESPACE_{name}" for name in _PARTS)),
    _Launcher(
        "Hydra",  # The launcher of MPICH and Intel MPI. With -pmi-port the rank is PMI_ID.
        "MPI_LOCALRANKID",
        "PMI_RANK PMI_ID PMIX_RANK",
        "MPI_LOCALRANKID",
        "PMI_SIZE",
        "MPI_LOCALNRANKS",
    ),
    # Flux sets some of PALS's variables on Cray systems, and often runs inside an srun step.
    _Launcher("Flux", "FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE"),
    _Launcher("PALS", "PALS_LOCAL_RANKID", *_PALS),
    _Launcher(
        "Slurm",  # A batch script has SLURM_PROCID and SLURM_NTASKS too, with no srun at all.
        "SLURM_STEP_NUM_TASKS SLURM_STEP_ID SLURM_STEP_NODELIST SLURM_STEP_TASKS_PER_NODE",
        "SLURM_PROCID",
        "SLURM_LOCALID",
        "SLURM_STEP_NUM_TASKS SLURM_NTASKS",
    ),
    _Launcher("PALS", "PALS_RANKID", *_PALS),
    _Launcher("PMI", "PMI_RANK", "PMI_RANK", "PMI_LOCAL_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    _Launcher("PMIx", "PMIX_RANK", "PMIX_RANK"),
)
_BY_HAND = _Launcher(BY_HAND, "RANK WORLD_SIZE", *_TORCH)

_LAST_REAL_STEP = 0xFFFFFFF0  # Higher ids are Slurm's batch, external and interactive steps.


def read_launch(env: Mapping[str, str]) -> Launch | None:
    """Read the innermost launcher's variables. Return None if there is no sign of a launcher."""
    by_hand = _read(_BY_HAND, env)
    for launcher in _LAUNCHERS:
        if launch := _read(launcher, env):
            return _merged(by_hand, launch) if by_hand else launch
    return by_hand


def _merged(by_hand: Launch, outer: Launch) -> Launch:
    """Combine RANK and WORLD_SIZE with a launcher's own variables.

    If they contradict the launcher, they come from an unknown launcher inside it, and they win.
    """
    pairs = [(by_hand.rank, outer.rank), (by_hand.world_size, outer.world_size)]
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return by_hand
    given = {name: value for name, value in vars(by_hand).items() if value is not None}
    return replace(replace(outer, **given), launcher=outer.launcher)


def _read(launcher: _Launcher, env: Mapping[str, str]) -> Launch | None:
    """Read one launcher's variables. Return None if it did not start this process."""
    if not any(env.get(name, "").strip() for name in launcher.marker.split()):
        return None
    rank, local_rank, world_size, local_size = (_number(env, names) for names in launcher[2:])
    if launcher.name == "Slurm":
        if (_number(env, "SLURM_STEP_ID") or 0) > _LAST_REAL_STEP:
            return None
        local_size = _slurm_local_size(env)
    elif launcher.name == "Flux" and world_size and (nodes := _number(env, "FLUX_JOB_NNODES")):
        local_size = -(-world_size // nodes)  # Flux spreads the tasks evenly by default.
    return Launch(launcher.name, rank, local_rank, world_size, local_size)


def _number(env: Mapping[str, str], names: str) -> int | None:
    values = (env.get(name, "").strip() for name in names.split())
    return next((int(value) for value in values if re.fullmatch(r"[0-9]{1,10}", value)), None)


def _slurm_local_size(env: Mapping[str, str]) -> int | None:
    """Return the number of tasks on this node.

    Slurm compresses the counts: ``2(x3),1`` is three nodes with two tasks and one node with one.
    """
    runs = re.findall(r"(\d{1,9})(?:\(x(\d{1,9})\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = 0 if len(runs) == 1 else _number(env, "SLURM_NODEID")
    for tasks, repeats in runs:
        if node is not None and (node := node - int(repeats or 1)) < 0:
            return int(tasks)
    return None
