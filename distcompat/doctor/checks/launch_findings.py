"""Findings on how a job script starts its ranks. Pure.

A mistake that the script proves is an error. One that also depends on something outside the script
is a warning that states its condition. A message quotes nothing from the script but numbers.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from distcompat.doctor.pasted.allocation import Allocation
from distcompat.doctor.pasted.expansion import UNKNOWN
from distcompat.doctor.pasted.launchers import Meeting, meeting_of
from distcompat.doctor.pasted.starts import (
    LOCAL_INDEX,
    LOOPBACK,
    MARKS,
    NODE_LISTS,
    OWN_HOST,
    PER_TASK,
    SUBMITTERS,
    WITHIN_A_NODE,
    Place,
    Start,
    Starts,
)
from distcompat.doctor.report.model import Finding, Severity

_RANK_VARIABLES = ("RANK", "NODE_RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")
_RANK_OPTION = re.compile(r"--(?:(?:global|node|machine|local)[_-])?rank")
_NODE_RANK = re.compile(r"NODE_RANK|--(?:node|machine)[_-]rank")
_NUMBER = re.compile("[0-9]{1,9}")
_NODE_NUMBERS = {"srun": "SLURM_NODEID", "pbsdsh": "PBS_NODENUM"}
_ON_SEVERAL_NODES = "the job has several nodes"
_HEAD_NODE = (
    "Name the job's first node: $(scontrol show hostnames | head -n 1) under Slurm, or "
    '$(head -n 1 "$PBS_NODEFILE") under PBS. Work it out in the script, before the launch.'
)


def judge(starts: Starts) -> Iterator[Finding]:
    """Yield the mistakes in what a script starts."""
    for start in (start for start in starts.found if start.place.is_sure):
        found = _of_a_launcher(start, starts) if start.launcher else _of_a_program(start)
        if start.place.is_in_a_branch:
            # The branch may be the one for a single node, where the other mistakes are none.
            early = (finding for finding in found if finding.id == "expanded-too-early")
            found = (_only_if(finding, _ON_SEVERAL_NODES) for finding in early)
        yield from found


def stays_on_one_node(starts: Starts) -> bool:
    """Return whether the script uses a single node, so that a loopback address will do."""
    counts = {meeting and meeting.most_nodes for meeting in map(meeting_of, starts.launchers)}
    if starts.job.nodes:
        return starts.job.nodes == 1 and counts <= {1, None}
    return counts == {1} and not starts.uses_other_nodes


def _of_a_launcher(start: Start, starts: Starts) -> Iterator[Finding]:
    if (meeting := meeting_of(start)) is None:
        return
    yield from _only_one_node(start, meeting, starts)
    place = start.place
    if meeting.most_nodes == 1:
        return
    if not place.spreader:
        is_spread = meeting.may_start_others and ((meeting.nodes or 0) > 1 or place.job.spans_nodes)
        if is_spread and (finding := _out_of_reach(start, meeting)):
            yield finding
        return
    is_the_only_one = len(starts.launchers) == 1
    may_have_help = starts.may_start_more or starts.runs_other_scripts
    is_unaided = is_the_only_one and not (may_have_help or place.step.has_one_task)
    waits_for_several = (meeting.nodes or 0) > 1
    has_several_tasks, spans_nodes = place.step.has_several_tasks, place.step.spans_nodes
    if _is_repeated(place) and is_the_only_one and (waits_for_several or place.job.spans_nodes):
        has_several_tasks = True
        spans_nodes = place.job.spans_nodes or place.spreader == "ssh"
    elif is_unaided and waits_for_several and place.job.spans_nodes:
        # Some options of srun may not be legible, but nothing else could start the other nodes.
        has_several_tasks = spans_nodes = True
    # The number of nodes may be left to sbatch's command line.
    may_span_nodes = place.step.may_span_nodes and is_the_only_one
    is_meant_to = may_span_nodes and (waits_for_several or _marked(meeting.node_rank, PER_TASK))

    if meeting.uses_node_rank and (finding := _same_node_rank(start, meeting)):
        if meeting.has_a_configuration:
            finding = _only_if(finding, "its configuration keeps the static rendezvous")
        if has_several_tasks:
            yield finding
        elif is_meant_to:
            yield _only_if(finding, _ON_SEVERAL_NODES)
    if finding := _out_of_reach(start, meeting):
        if spans_nodes:
            yield finding
        elif is_meant_to:
            yield _only_if(finding, _ON_SEVERAL_NODES)


def _only_if(finding: Finding, condition: str) -> Finding:
    message = finding.message.partition(" This applies only")[0]
    message += f" This applies only if {condition}."
    return replace(finding, severity=Severity.WARNING, message=message)


def _is_repeated(place: Place) -> bool:
    """Return whether a loop starts the command on one node after another."""
    return place.is_in_a_loop and place.is_in_background and place.step.has_one_task


def _only_one_node(start: Start, meeting: Meeting, starts: Starts) -> Iterator[Finding]:
    place, nodes = start.place, start.place.job.nodes or 0
    is_alone = not place.spreader or place.step.has_one_task
    has_background = any(other.place.is_in_background for other in starts.launchers)
    has_company = has_background and (len(starts.launchers) > 1 or place.is_in_a_loop)
    if nodes < 2 or not is_alone or has_company or starts.may_start_more:
        return
    # Only a launcher that is meant to run on each node is given a task's own number.
    is_for_each_node = bool(_marked(meeting.node_rank, PER_TASK))
    if (meeting.may_start_others or starts.runs_other_scripts) and not is_for_each_node:
        return
    fix = "Start one launcher on each node: with srun --ntasks-per-node=1, or mpiexec -ppn 1."
    if (meeting.nodes or 0) > 1:
        why = "A batch script runs on the job's first node alone."
        if place.spreader:
            why = f"{place.spreader} is asked for one task, and the script waits for it to end."
        message = (
            f"{start.launcher} waits for {meeting.nodes} nodes, but the script starts it on only "
            f"one. {why}"
        )
        yield Finding("one-node-started", Severity.ERROR, message, fix)
    elif not starts.uses_other_nodes and (
        meeting.nodes or is_for_each_node or start.launcher == "torchrun"
    ):
        message = (
            f"The job asks for {nodes} nodes, but {start.launcher} runs on only the first, and "
            "the others stay idle."
        )
        yield Finding("one-node-started", Severity.WARNING, message, f"{fix} Or ask for one node.")


def _same_node_rank(start: Start, meeting: Meeting) -> Finding | None:
    """Return what is wrong with the node rank, supposing that the launcher has several tasks."""
    place, rank, option = start.place, meeting.node_rank, meeting.rank_option
    if name := _marked(rank, PER_TASK):
        return _too_early(name, option, place, Severity.ERROR)
    if rank is None:
        if place.is_wrapped or (meeting.nodes or 0) < 2:
            return None
        what = f"{start.launcher} is given no {option}, so every node takes node rank 0"
    elif _NUMBER.fullmatch(rank):
        what = f"{start.launcher} is given {option}={rank} on every node"
    elif rank == LOCAL_INDEX and place.step.spans_nodes:
        what = f"{option} is a task's index within its node, which is the same on every node"
    elif place.has_own_shell or place.is_wrapped or _is_repeated(place) or "%" in rank:
        return None
    elif "$" in rank:
        what = f"{option} names a variable, but {place.spreader} starts no shell to expand it"
    else:
        what = f"{option} is worked out once, and {place.spreader} gives it to every node"
    fix = _for_each_task(option, place)
    if start.launcher != "deepspeed":
        fix += " Or use the c10d rendezvous, which needs no node rank."
    return Finding("same-node-rank", Severity.ERROR, f"{what}. The nodes will never meet.", fix)


def _out_of_reach(start: Start, meeting: Meeting) -> Finding | None:
    """Return what is wrong with the address, supposing that the tasks are on several nodes."""
    option, address = meeting.address_option, meeting.address
    host = re.sub(rf"^\w+://|:[\d{UNKNOWN}]+$", "", address or "")
    if address is None:
        if start.place.is_wrapped or meeting.most_nodes is None:
            return None
        what = f"{start.launcher} is given no {option}, so each node looks on its own loopback"
    elif LOOPBACK.fullmatch(address) or LOOPBACK.fullmatch(host):
        what = f"{option} makes each node look on its own loopback"
    elif why := _no_one_node(host):
        what = f"{option} {why}"
    else:
        return None
    message = f"{what}. The nodes will never meet."
    return Finding("rendezvous-unreachable", Severity.ERROR, message, _HEAD_NODE)


def _no_one_node(host: str) -> str:
    """Say why this address is not that of one node of the job, if it surely is not."""
    if name := _marked(host, SUBMITTERS):
        return f"comes from {name}, which in a batch script is the submitting host, or unset"
    if name := _marked(host, NODE_LISTS):
        return f"is {name}, which is a list of all the nodes"
    return "is worked out by each task, which names its own host" if host == OWN_HOST else ""


def _of_a_program(start: Start) -> Iterator[Finding]:
    """Judge a program that srun or mpiexec starts once for each rank.

    Most findings are warnings, since the program may take its rank from elsewhere.
    """
    place = start.place
    if not place.step.has_several_tasks:
        return
    variables = {} if place.is_wrapped else start.variables  # A wrapper may set them anew.
    given = [(name, variables.get(name, ""), Severity.WARNING) for name in _RANK_VARIABLES]
    words = [part for word in start.arguments for part in word.split("=", 1)]
    for option, value in itertools.pairwise(["", *words]):
        if _RANK_OPTION.fullmatch(option):
            given.append((option, value, Severity.ERROR))
        else:
            given.append(("An argument", value, Severity.WARNING))
    for what, value, severity in given:
        if (name := _marked(value, PER_TASK)) and _differs_by_task(name, place.step):
            yield _too_early(name, what, place, severity)
        elif _NODE_RANK.fullmatch(what) and _NUMBER.fullmatch(value) and place.step.spans_nodes:
            message = f"{what} is {value} on every node. Nodes that use it will never meet."
            yield Finding("same-node-rank", Severity.WARNING, message, _for_each_task(what, place))
    why = _no_one_node(variables.get("MASTER_ADDR", ""))
    if why and place.step.spans_nodes:
        message = f"MASTER_ADDR {why}. Ranks that use it will never meet."
        yield Finding("rendezvous-unreachable", Severity.WARNING, message, _HEAD_NODE)


def _differs_by_task(variable: str, step: Allocation) -> bool:
    if variable in WITHIN_A_NODE:
        return step.shares_nodes
    return step.spans_nodes or "NODE" not in variable


def _too_early(name: str, what: str, place: Place, severity: Severity) -> Finding:
    message = (
        f"{what} comes from {name}, which the script expands before {place.spreader} has started "
        "the tasks. So they all get the same value."
    )
    return Finding("expanded-too-early", severity, message, _for_each_task(what, place, name))


def _for_each_task(what: str, place: Place, name: str = "") -> str:
    """Say how to give each task a value of its own. ``name`` is the variable that was tried."""
    if place.step.has_one_task:
        return "Count the nodes in the loop, and give each its own number."
    is_of_the_scheduler = name.startswith(("SLURM", "PBS"))
    if not name or (is_of_the_scheduler and place.spreader not in _NODE_NUMBERS):
        name = _NODE_NUMBERS.get(place.spreader, "{PMI_RANK:-$OMPI_COMM_WORLD_RANK}")
    setting = f"${name}" if " " in what else f"{what}=${name}"
    example = f"{place.spreader} bash -c '... {setting} ...'"
    return (
        f"Leave it to each task's own shell, with single quotes: {example}. Export the other "
        "variables that it uses."
    )


def _marked(value: str | None, names: tuple[str, ...]) -> str:
    """Return the variable among ``names`` whose early value this is, if any."""
    return next((name for name in names if value == MARKS[name]), "")
