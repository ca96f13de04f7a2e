"""How many nodes and tasks a job script asks for, in its directives or of ``srun`` and its like."""

import math
import re
from dataclasses import dataclass

_SLURM = {
    "nodes": "--nodes|-N",
    "tasks": "--ntasks|-n",
    "per_node": "--ntasks-per-node|--tasks-per-node",
}
_MPI = {"tasks": "--?np?|-c", "per_node": "--?ppn|--?npernode|-N"}
SPREADERS = {
    "srun": _SLURM,
    "flux": _SLURM,
    "mpiexec": _MPI,
    "mpirun": _MPI,
    "aprun": _MPI,
    "ibrun": _MPI,
    "jsrun": {"tasks": "--nrs|-n", "per_node": "--rs_per_host|-r"},
    "pbsdsh": {"tasks": "-c"},
}
"""The commands that start a task on each of the job's nodes, with their options for the counts."""
_DIRECTIVE = re.compile(r"#(?:SBATCH|PBS|BSUB|flux:)\s(.*?)(?:\s#.*)?")
_HOSTS = re.compile(r"(?<!\S)(?:-H|--?hosts?|-w|--nodelist)[= ]([\w.:-]+(?:,[\w.:-]+)+)(?!\S)")
# These choose the nodes by name, or give each task a command of its own.
_CHOOSES = re.compile(
    r"(?<!\S)(?:-w|--nodelist|--?hosts?\b|-H\b|--relative|--multi-prog|--het-group|:(?!\S)|hetjob)"
)


@dataclass(frozen=True)
class Allocation:
    """The nodes and tasks of a job or a step. None stands for a count that is not known."""

    nodes: int | None = None
    tasks: int | None = None
    per_node: int | None = None
    is_narrowed: bool = False
    """Whether an option that cannot be read may keep the step to fewer nodes."""

    @property
    def spans_nodes(self) -> bool:
        return (self.nodes or 0) > 1 and self.tasks != 1 and not self.is_narrowed

    @property
    def may_span_nodes(self) -> bool:
        """Whether the number of nodes is left open."""
        return self.nodes is None and self.tasks != 1 and not self.is_narrowed

    @property
    def has_several_tasks(self) -> bool:
        if self.tasks is not None:
            return self.tasks > 1
        return self.spans_nodes or (self.per_node or 0) > 1

    @property
    def has_one_task(self) -> bool:
        return self.tasks == 1 or (self.nodes == 1 and not self.has_several_tasks)

    @property
    def shares_nodes(self) -> bool:
        """Whether some node surely has several tasks."""
        return (self.per_node or 0) > 1 or 0 < (self.nodes or 0) < (self.tasks or 0)

    def of_a_step(self, command: str, options: str, is_legible: bool) -> "Allocation":
        """Return what ``command`` starts when it is given ``options`` inside this allocation."""
        if command == "pbsdsh" and re.search(r"-[nh]", options):  # These name one node.
            return Allocation(1, 1)
        given = {name: _count(text) for name, text in _given(SPREADERS[command], options).items()}
        # srun takes the job's counts as its own. The others know only its nodes.
        job = self if command == "srun" and not given else Allocation(self.nodes)
        if named := _HOSTS.search(options):
            given.setdefault("nodes", len({host.split(":")[0] for host in named[1].split(",")}))
        elif job.nodes is None and (nodes := _nodes_for(given)):
            given["nodes"] = nodes
        is_chosen = "nodes" not in given and _CHOOSES.search(options) is not None
        return Allocation(
            given.get("nodes", job.nodes),
            given.get("tasks", job.tasks),
            given.get("per_node", job.per_node),
            is_narrowed=is_chosen or not is_legible,
        )


def asked_for(script: str, options: str = "") -> Allocation:
    """Read the directives above the first command. ``options``, those of sbatch, override them."""
    header = re.match(r"(?:(?:#.*)?\n)*", f"{script}\n")
    lines = map(_DIRECTIVE.fullmatch, header[0].split("\n") if header else ())
    options = " ".join([*(found[1] for found in lines if found), options])
    if chunks := re.findall(r"\b(?:select|nodes)=(\S+)", options.replace("--nodes", "")):
        counts = [_count(re.split("[:,]", chunk)[0]) for chunk in chunks[-1].split("+")]
        return Allocation(sum(count or 1 for count in counts) if all(counts) else None)
    if "#BSUB" in script:
        return Allocation(_count(_given({"nodes": "-nnodes"}, options).get("nodes", "")))
    if "#PBS" in script or re.search(r"hetjob|packjob", options):
        return Allocation()
    given = {name: _count(value) for name, value in _given(_SLURM, options).items()}
    return Allocation(_nodes_for(given), given.get("tasks"), given.get("per_node"))


def _nodes_for(given: dict[str, int | None]) -> int | None:
    """Return the number of nodes that is given, or else that which the tasks fill."""
    tasks, per_node = given.get("tasks"), given.get("per_node")
    if "nodes" not in given and tasks and per_node:
        return math.ceil(tasks / per_node)
    return given.get("nodes")


def _given(flags: dict[str, str], options: str) -> dict[str, str]:
    """Return the last value of each option, which may be written -N2, -N 2 or --nodes=2."""
    return {
        name: value
        for name, flag in flags.items()
        for value in re.findall(rf"(?<!\S)(?:{flag})(?:[= ]+|(?![a-zA-Z_-]))(\S+)", options)
    }


def _count(text: str) -> int | None:
    """Return a count, or the least of a range such as ``--nodes=2-4``."""
    found = re.fullmatch(r"""["']?([0-9]{1,9})(?:-[0-9]+)?["']?""", text)
    return int(found[1]) if found else None
