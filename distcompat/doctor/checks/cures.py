"""Choosing the advice for a stage that failed. The network is blamed only on evidence. Pure."""

import re
from collections.abc import Collection, Iterable

from distcompat import explain
from distcompat.doctor.checks.naming import Ranks
from distcompat.doctor.run.progress import Progress
from distcompat.doctor.run.stages import NO_SUCH_BACKEND, Stage

MEETING = (
    "Check that every rank starts with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE and a RANK "
    "of its own, and that the hosts can reach each other."
)
_NETWORK = (
    "Check the network between the hosts, and that NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or "
    "FI_PROVIDER names it."
)
_BACKEND = (
    "Pick another --backend, or install a torch that has this one. A third party's needs --import "
    "MODULE."
)
_BY_STAGE: dict[str, str] = {
    Stage.IMPORT: "Run `python -c 'import torch'` here, and (re)install torch until it works.",
    Stage.DEVICE: "Check the driver and the ranks on each node, or pick another --backend.",
}
_IMPORT = "Install that module beside torch, or put its folder on PYTHONPATH."
_KILLED = "Look on that host for what ended it: the out-of-memory killer, a limit or a launcher."
_CRASHED = "Send the backend's vendor this report, with --markdown."
_RAISED = "Act on that error. If it is the backend's own, send its vendor this report (--markdown)."
_STUCK = "The stacks below show where. If they are only slow, raise --timeout."
_CONNECTION = re.compile(
    r"connection (closed|reset|refused|timed out)|no route to host|unreachable|broken pipe"
    r"|socket timeout|failed to connect|connectFullMesh|DistNetworkError|address already in use"
    r"|name or service not known|remote process exited",
    re.IGNORECASE,
)


def is_a_lost_connection(error: str) -> bool:
    return bool(_CONNECTION.search(error))


def known(failed: Iterable[Progress]) -> str:
    """Return the cures of the known faults whose errors these ranks have printed."""
    faults = explain.in_message("\n".join({progress.details for progress in failed}))
    return " ".join(f"{fault.cure} ({fault.id})" for fault in faults[:2])


def of_a_stage(stage: str, late: Collection[Progress], ranks: Ranks) -> str:
    """Return the advice for a stage that the ranks in ``late`` have not passed."""
    everyone = ranks.values()
    if any(NO_SUCH_BACKEND in progress.error for progress in late):
        return _BACKEND
    if cure := known(late) or _BY_STAGE.get(stage):
        return cure
    if stage.startswith("import "):
        return _IMPORT
    # Whatever the others say of their connections, a rank that has gone explains it.
    if dead := [progress for progress in everyone if progress.death]:
        return _CRASHED if any(progress.has_crashed for progress in dead) else _KILLED
    errors = [progress.error for progress in late if progress.error]
    if not all(map(is_a_lost_connection, errors)):
        return _RAISED
    if stage == Stage.RENDEZVOUS and any(progress.hello for progress in late):
        return MEETING if errors else f"{MEETING} If it is only slow, raise --timeout."
    nodes = ranks[0].results.get(Stage.RENDEZVOUS, {}).get("nodes", 1)
    is_cut_off = any(progress.is_silent and not progress.is_over for progress in everyone)
    works_within = stage == Stage.ACROSS and all(Stage.WITHIN in p.results for p in late)
    if nodes > 1 and stage != Stage.WITHIN and (errors or is_cut_off or works_within):
        return _NETWORK
    return _RAISED if errors else _STUCK
