"""Reads ``distributed_c10d``'s records of process groups, and creates the probe's own groups.

The hooks on torch's creation of groups are in `intercept.creation`.
"""

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distcompat.environment import backend_string
from distcompat.faults.traits import traits_of

_c10d: Any = dist.distributed_c10d

Group = Any
"""A ``ProcessGroup``. Its stubs lack most of what is used here, and differ by release."""

_FALLBACK_TIMEOUT = 1800.0
_UNUSED_TAG = 0x7D15C0DE

made_by_hand: "weakref.WeakSet[Group]" = weakref.WeakSet()
"""The groups seen to come from ``_new_process_group_helper``, and not from ``new_group``."""

changed_members: "weakref.WeakKeyDictionary[Group, list[int] | None]" = weakref.WeakKeyDictionary()
"""The global ranks of each group whose ranks have changed, since torch keeps the old ones.

None for a group whose ranks may have no global rank, or may not all have distcompat.
"""


@dataclass(frozen=True)
class GroupInfo:
    """The facts about a process group, read once. It does not keep the group alive."""

    rank: int
    members: list[int]
    """The group's global ranks, indexed by group rank."""
    backends: dict[str, str]
    """The backend's name for each device type."""
    bound_device: torch.device | None
    """The ``device_id`` that was given for this group or at init."""
    timeout: float
    has_store: bool
    is_subgroup: bool
    private_devices: list[str]
    """The device types that are probed on a private group. The others are probed in place."""

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def backend_names(self) -> str:
        return ",".join(dict.fromkeys(self.backends.values()))

    @property
    def is_traced(self) -> bool:
        return any(traits_of(backend).is_traced for backend in self.backends.values())


def read_info(group: Group, timeout: timedelta | None = None) -> GroupInfo:
    """Read a group's facts. ``timeout`` is the one that it was created with, if that is known."""
    world, names, ranks = default_group(), backends(group), members(group)
    bound = getattr(group, "bound_device_id", None) or getattr(world, "bound_device_id", None)
    # Under MPI no group has a store, and touching one crashes some releases.
    has_store = all(traits_of(name).has_store for name in backends(world).values())
    # torchcomms takes a new group's size from the environment, so a few ranks cannot make one.
    may_create = has_store and not getattr(_c10d, "_use_torchcomms_enabled", bool)()
    return GroupInfo(
        rank=group.rank(),
        members=ranks,
        backends=names,
        bound_device=bound,
        timeout=timeout.total_seconds() if timeout else timeout_of(group),
        has_store=has_store,
        is_subgroup=len(ranks) < len(members(world)),
        private_devices=[
            d for d, n in names.items() if may_create and traits_of(n).probes_privately
        ],
    )


def default_group() -> Group:
    """Return the default process group, or None before ``init_process_group``."""
    return _c10d._world.default_pg


def has_a_world_for_each_thread() -> bool:
    """Whether the ranks are threads of this process, as in torch's multi-threaded test harness."""
    return not isinstance(_c10d._world, _c10d._World)


def is_registered(group: Group) -> bool:
    return group in _c10d._world.pg_map


def live_groups() -> list[Group]:
    """Return this rank's groups in order of creation, which is the same order on every rank."""
    return list(_c10d._world.pg_map)


def has_had_subgroups() -> bool:
    """Whether any subgroup has been created, even one that does not include this rank."""
    return bool(_c10d._world.group_count > 1 or len(_c10d._world.pg_map) > 1)


def backends(group: Group) -> dict[str, str]:
    """Return the name of the group's backend for each device type."""
    if is_registered(group):
        found = dict(backend_string.parse(_c10d._world.pg_backend_config[group]))
    elif group._device_types:
        found = {d.type: group._get_backend(d).name().lower() for d in group._device_types}
    else:  # A Python subclass, which has only a name.
        name = getattr(group, "getBackendName", group.name)().lower()
        found = {traits_of(name).device or "cpu": name}
    if len(found) > 1 and not torch.backends.cuda.is_built():
        found.pop("cuda", None)  # gloo claims it in every build.
    return found


def device_types(group: Group) -> list[str]:
    return [device.type for device in group._device_types]


def members(group: Group) -> list[int]:
    """Return the group's global ranks, indexed by group rank."""
    if changed := changed_members.get(group):
        return changed
    ranks = _c10d._world.pg_group_ranks[group]
    return sorted(ranks, key=ranks.get)


def name_of(group: Group) -> str:
    """Return the group's name as in torch's logs, with its ``group_desc`` if it has one."""
    name = _c10d._world.pg_names.get(group, "with no name")
    description = getattr(group, "group_desc", "") if is_registered(group) else ""
    return f"{name} {description!r}" if description not in ("", "undefined") else str(name)


def store(group: Group) -> Any:
    return _c10d._world.pg_map[group][1]


def default_store(timeout: timedelta) -> tuple[Any, int, int]:
    """Return the store, rank and size that ``init_process_group`` would get from ``env://``."""
    shared, rank, size = next(_c10d.rendezvous("env://", timeout=timeout))
    shared.set_timeout(timeout)
    return _c10d.PrefixStore("default_pg", shared), rank, size


def prefixed(prefix: str, inner: Any) -> Any:
    return _c10d.PrefixStore(prefix, inner)


def is_in_process(inner: Any) -> bool:
    """Whether this store can only be shared by threads."""
    while isinstance(inner, _c10d.PrefixStore):
        inner = inner.underlying_store
    return isinstance(inner, getattr(dist, "HashStore", ()))


def is_first_rank() -> bool:
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


def size_of(group: Group) -> int | None:
    try:
        return int(group.size())
    except Exception:  # torchft's raises until it has been configured.
        return None


def is_as_registered(group: Group) -> bool:
    """Whether the group's size matches the ranks that torch has on record, and will stay so."""
    if not is_registered(group) or any(
        traits_of(name).is_reconfigurable for name in backends(group).values()
    ):
        return False
    if is_open(group):
        return False
    ranks = changed_members.get(group) or _c10d._world.pg_group_ranks.get(group)
    size = size_of(group)
    return size is not None and (ranks is None or len(ranks) == size)


def is_open(group: Group) -> bool:
    """Whether ranks may join or leave the group, and its present ranks have not all checked in.

    With ``enable_reconfigure=True``, a rank creates its group alone and meets the others later.
    """
    if group in changed_members:
        return changed_members[group] is None
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):  # Few backends show their options.
            backend = group._get_backend(device)
            backend = getattr(backend, "wrapped_pg", backend)
            if backend.options.enable_reconfigure and backend.supports_reconfigure:
                return True
    return False


def is_made_by_torch(group: Group) -> bool:
    """Whether torch's own functions made the group, so that all its ranks are in this world.

    ``new_group`` and ``split_group`` name a group by a count or by a hash of its ranks, whereas a
    group made by hand has a name of its maker's choice.
    """
    name = str(_c10d._world.pg_names.get(group))
    is_torchs = is_named_by_torch(name) and group not in made_by_hand
    if not is_torchs or group not in _c10d._world.pg_group_ranks:
        return False
    world = default_group()
    return is_as_registered(group) and not (world is not None and is_open(world))


def read_loose_info(group: Group, rank: int, size: int) -> GroupInfo:
    """Read the facts of a group whose ranks may be in several worlds, and have no global rank."""
    is_plain = is_as_registered(group)
    return GroupInfo(
        rank=rank,
        members=list(range(size)),
        backends=backends(group),
        bound_device=getattr(group, "bound_device_id", None),
        timeout=timeout_of(group),
        has_store=is_plain and all(traits_of(n).has_store for n in backends(group).values()),
        is_subgroup=False,
        private_devices=[],
    )


def moves_no_data(group: Group) -> bool:
    """Whether the group's backend is fake, or the default group's is, so no other rank exists."""
    fake = getattr(torch._C._distributed_c10d, "FakeProcessGroup", ())
    for one in filter(is_registered, (group, default_group())):
        parts = [one, *(one._get_backend(device) for device in one._device_types)]
        if any(isinstance(part, fake) for part in parts):
            return True
        if not all(traits_of(name).moves_data for name in backends(one).values()):
            return True
    return False


def timeout_of(group: Group) -> float:
    """Return the group's timeout in seconds, or 30 minutes if its backend does not show one."""
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            return float(group._get_backend(device).options._timeout.total_seconds())
    own = getattr(group, "_timeout", None)  # torchft's.
    return own.total_seconds() if isinstance(own, timedelta) else _FALLBACK_TIMEOUT


def compares_calls() -> bool:
    """Whether ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` has torch check that all ranks' calls match."""
    return torch._C._distributed_c10d.get_debug_level().name == "DETAIL"


def is_connection_closed(group: Group, info: GroupInfo, peer: int) -> bool:
    """Whether the connection to ``peer`` is known to be closed. Only gloo can tell.

    A recv on a closed connection raises at once, and one on an open connection is simply never
    matched. Under lazy init the recv would block to connect, so it is not tried.
    """
    if not traits_of(info.backends.get("cpu", "")).sees_closed_connections or connects_lazily(info):
        return False
    if compares_calls():
        return False  # The recv counts as a call, and that mode compares the ranks' counts.
    try:
        backend = group._get_backend(torch.device("cpu"))
        backend.recv([torch.empty(1, dtype=torch.uint8, device="cpu")], peer, _UNUSED_TAG)
    except RuntimeError as error:
        return re.search("closed|reset|read error", str(error), re.IGNORECASE) is not None
    return False


def connects_lazily(info: GroupInfo) -> bool:
    """Whether this is gloo with lazy init, which lets a rank finish init without the others."""
    is_on = os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() not in ("", "0", "false", "n")
    return is_on and bool(info.private_devices)


def calls_made(group: Group) -> int | None:
    """Return the backend's own count of the group's calls, or None if it keeps none."""
    with contextlib.suppress(Exception):  # Few backends count them.
        return int(group._get_sequence_number_for_group())
    return None


def create_private_group(
    parent: Group, info: GroupInfo, ranks: Sequence[int], name: str, timeout: float
) -> Group:
    """Create a group on some ``ranks`` of ``parent``, with the backends probed privately.

    Only those ranks call this. ``new_group`` would need every rank, and would shift the names of
    later groups.
    """
    global_ranks = [info.members[rank] for rank in ranks]
    entries = [backend_string.Entry(kind, info.backends[kind]) for kind in info.private_devices]
    backend = _c10d._world.pg_map[parent][0]
    if len(entries) < len(info.backends):
        backend = backend_string.join(entries)
    keywords = {"group_name": name, "timeout": timedelta(seconds=timeout)}
    shared = store(default_group())
    with _no_splitting():
        group, _ = _c10d._new_process_group_helper(
            len(ranks), ranks.index(info.rank), global_ranks, backend, shared, **keywords
        )
    _c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(global_ranks)}
    free_backends_last(group)
    return group


def free_backends_last(group: Group) -> None:
    """Keep the group's backends alive until the group itself has been destroyed.

    gloo's destructor joins workers that may need the GIL to free a fallback's tensors. That
    deadlocks inside a group's destructor, which holds the GIL in some releases. A backend's own
    destructor never holds it.
    """
    weakref.finalize(group, [group._get_backend(device) for device in group._device_types].clear)


@contextlib.contextmanager
def _no_splitting() -> Iterator[None]:
    """Hide the default group's bound device, so that torch makes a new communicator.

    With a bound device torch splits the default communicator, and every rank must take part in
    that.
    """
    default = default_group()
    device = getattr(default, "bound_device_id", None)
    if device is not None:
        default.bound_device_id = None
    try:
        yield
    finally:
        if device is not None:
            default.bound_device_id = device


def destroy_private_group(group: Group, is_stuck: bool) -> None:
    """Destroy a private group and remove torch's records of it. Abort it first if it is stuck."""
    name = _c10d._world.pg_names[group]
    if is_stuck:
        with contextlib.suppress(Exception):
            group.abort()
    dist.destroy_process_group(group)
    with contextlib.suppress(Exception):
        torch._C._distributed_c10d._unregister_process_group(name)
    _c10d._world.tags_to_pg.pop(f"ptd:{name}", None)


def group_by_tag(tag: str, ranks: list[int], size: int) -> Group:
    """Return the group of a functional collective, as those name it up to torch 2.2."""
    return _c10d._find_or_create_pg_by_ranks_and_tag(tag, ranks, size)


def is_named_by_torch(name: str) -> bool:
    """Whether this is a count or a hash, as ``new_group`` and ``split_group`` use for names."""
    return re.fullmatch(r"[0-9]+|[0-9a-f]{32,}", name) is not None


def find(group: int | str) -> Group:
    """Return the registered group with this ``id`` or this name, or None."""
    if isinstance(group, str):
        return next((one for one, name in _c10d._world.pg_names.items() if name == group), None)
    return next((one for one in live_groups() if id(one) == group), None)


def call_counter(group: Group, device_type: str) -> Callable[[], int] | None:
    """Return a function that reads the backend's count of calls. It keeps the backend alive."""
    with contextlib.suppress(AttributeError, RuntimeError):
        backend = group._get_backend(torch.device(device_type))
        counter: Callable[[], int] = backend._get_sequence_number_for_group
        counter()
        return counter
    return None
