"""What the options of torchrun, accelerate and deepspeed say about how a job's nodes meet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from distcompat.doctor.pasted.expansion import UNKNOWN
from distcompat.doctor.pasted.starts import Start

# The options that take no value. Any other is followed by one.
_SWITCH = re.compile(
    r"standalone|m|q|module|no_\w+|use_\w+|run_path|virtual_local_rank|multi_gpu|same_network|debug"
    r"|quiet|cpu|tpu|force_multi|save_pid|elastic_training|bind_cores_to_rank|enable_cpu_affinity"
)
_STARTS_OTHERS = {"use_deepspeed", "deepspeed_hostfile", "mpirun_hostfile", "tpu", "config_file"}
"""The options with which accelerate may itself start the other nodes."""
_ESSENTIALS = (
    {"nnodes", "num_machines"},
    {"master_addr", "rdzv_endpoint", "main_process_ip"},
    {"node_rank", "machine_rank", "rdzv_backend"},
)


@dataclass(frozen=True)
class Meeting:
    """How a launcher meets the other nodes' launchers.

    A value is None where the launcher's default counts, and may hold `UNKNOWN`.
    """

    nodes: int | None
    """The least that the launcher waits for, if that is known."""
    most_nodes: int | None
    rank_option: str
    node_rank: str | None
    uses_node_rank: bool
    """Only the static rendezvous does. With c10d, the nodes draw their ranks."""
    address_option: str
    address: str | None
    may_start_others: bool = False
    has_a_configuration: bool = False
    """Whether a file that is not here may choose another rendezvous."""


def meeting_of(start: Start) -> Meeting | None:
    """Read a launcher's options. Return None if it has no program, or they cannot be read."""
    if (options := _options(start.arguments)) is None:
        return None
    if start.launcher == "accelerate":
        return _of_accelerate(options)
    if start.launcher == "deepspeed":
        return _of_deepspeed(options)
    defaults = {n[4:].lower(): value for n, value in start.variables.items() if n[:4] == "PET_"}
    return _of_torchrun(defaults | options)


def _options(arguments: list[str]) -> dict[str, str] | None:
    """Return the launcher's own options, which end where the program's name comes."""
    options: dict[str, str] = {}
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            # A variable may hold more options, unless those that matter have all been given.
            is_whole = all(options.keys() & names for names in _ESSENTIALS)
            return options if is_whole or word != UNKNOWN else None
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if UNKNOWN in name:
            return None
        options[name] = value if equals or _SWITCH.fullmatch(name) else next(words, "")
        if options[name].startswith("--"):  # It was a switch after all, or a variable was empty.
            return None
    return None


def _of_torchrun(options: Mapping[str, str]) -> Meeting | None:
    backend = "c10d" if "standalone" in options else options.get("rdzv_backend", "static")
    # argparse takes any unambiguous start of an option, and people do write --nnode.
    nodes = options.get("nnodes", options.get("nnode", "1")).split(":")
    is_abbreviated = any(re.fullmatch(r"node(_r\w{0,2})?|rdzv_[be]\w{0,5}", n) for n in options)
    if backend not in ("static", "c10d") or is_abbreviated:
        return None
    option, address = "--rdzv-endpoint", options.get("rdzv_endpoint") or None
    if "standalone" in options:
        option, address = "--standalone", "localhost"
    elif backend == "static" and address is None:
        option, address = "--master-addr", options.get("master_addr", options.get("master_add"))
    least, most, rank = _number(nodes[0]), _number(nodes[-1]), options.get("node_rank")
    return Meeting(least, most, "--node-rank", rank, backend == "static", option, address)


def _of_accelerate(options: Mapping[str, str]) -> Meeting:
    # What is not given comes from a configuration: the one that is named, or else the user's own.
    absent = UNKNOWN if "config_file" in options else None
    nodes = _number(options.get("num_machines", ""))
    rank = options.get("machine_rank", absent)
    is_static = options.get("rdzv_backend", "static") == "static"
    is_one_for_each_node = (
        options.get("deepspeed_multinode_launcher") in ("standard", "nossh")
        or not options.keys().isdisjoint({"multi_gpu", "use_fsdp"})
        or not (is_static or "use_deepspeed" in options)
    )
    return Meeting(
        nodes,
        nodes,
        "--machine_rank",
        rank,
        is_static and ("machine_rank" in options or absent is None),
        "--main_process_ip",
        options.get("main_process_ip", UNKNOWN),
        may_start_others=not (is_one_for_each_node or _STARTS_OTHERS.isdisjoint(options)),
        has_a_configuration="config_file" in options and "rdzv_backend" not in options,
    )


def _of_deepspeed(options: Mapping[str, str]) -> Meeting:
    nodes, address = _number(options.get("num_nodes", "")), options.get("master_addr", UNKNOWN)
    if "no_ssh" in options:
        rank = options.get("node_rank")
        return Meeting(nodes, nodes, "--node_rank", rank, True, "--master_addr", address)
    if options.keys() & {"hostfile", "H", "launcher", "include", "i", "num_nodes"}:
        return Meeting(
            nodes, nodes, "", None, False, "--master_addr", address, may_start_others=True
        )
    return Meeting(1, 1, "", None, False, "", None)  # Without a hostfile, it stays on this node.


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None
