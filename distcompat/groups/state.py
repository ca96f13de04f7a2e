"""The state that distcompat keeps for one process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import torch

from distcompat.c10d import process_groups
from distcompat.c10d.process_groups import Group
from distcompat.plan.cells import Cell

if TYPE_CHECKING:
    from distcompat.fallbacks.finish import Started
    from distcompat.fallbacks.order import Order
    from distcompat.plan.plan import Plan
    from distcompat.verify.verifier import Verifier


class Prober(Protocol):
    """Probes a group from inside one of the job's calls."""

    def is_due(self, plan: "Plan", cell: Cell) -> bool:
        """Return whether to try something before a call of this kind. All ranks answer alike."""

    def notes(self) -> list[str]:
        """Return a sentence for each backend that is still to be probed."""

    def run(self, group: Group, state: "GroupState", device: torch.device, cell: Cell) -> None: ...


@dataclass
class Batch:
    """The calls that the backend holds back while it is coalescing."""

    repaired: list["Started"] = field(default_factory=list)
    has_counted_calls: bool = False
    """Whether the verifiers have counted any call in the batch."""


@dataclass
class GroupState:
    """One group's plans, with all that is needed to repair, order and verify its calls."""

    backends: dict[str, str]
    plans: dict[str, "Plan"] = field(default_factory=dict)
    """The plans by device type, like the other dicts. A device type with no plan runs natively."""
    notes: tuple[str, ...] = ()
    prober: Prober | None = None
    rank: int | None = None
    """This rank in the group, set only for a Python subclass whose own ``rank()`` is wrong."""
    size: int | None = None
    """The size when the plans were made, set only for a group that may change without our seeing.
    """
    watched: dict[str, "Plan"] = field(default_factory=dict)
    """For a group that is left stock, the plans that say which of its calls to warn about."""
    orders: dict[str, "Order"] = field(default_factory=dict)
    """The tracked calls, where the backend runs calls in order or tensors are staged on gloo."""
    batch: Batch | None = None
    devices: dict[str, torch.device] = field(default_factory=dict)
    """The device that this rank is known to use for the group."""
    observes: bool = False
    """Whether calls are only counted as if they were repaired, and then made unchanged."""
    verifiers: dict[str, "Verifier"] = field(default_factory=dict)
    on_change: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.mesh_plans = dict(self.plans)
        """The plans from before the group's own probe, which all the groups of a mesh share."""

    def place_in(self, group: Group) -> tuple[int, int]:
        """Return this rank in the group, and the group's size."""
        return int(group.rank()) if self.rank is None else self.rank, int(group.size())

    def has_changed(self, group: Group) -> bool:
        """Return whether the group's size has changed, and if so stop repairing the group."""
        if self.size is None or process_groups.size_of(group) == self.size:
            return False
        self.leave_stock()
        return True

    def leave_stock(self) -> None:
        """Stop repairing and verifying the group, and keep its plans only to warn with."""
        self.watched, self.plans, self.mesh_plans = self.plans or self.watched, {}, {}
        self.prober, self.rank, self.size, self.orders = None, None, None, {}
        self.verifiers = {}
        self.notes = ("Left stock: its members have changed. distcompat.attach repairs it.",)
        self.on_change()

    def set_plan(self, plan: "Plan") -> None:
        self.plans[plan.device] = plan
        self.on_change()

    def order_for(self, own: torch.device, backends: torch.device) -> "Order | None":
        """Return the `Order` that tracks a call, or None if the call needs no ordering.

        ``own`` is the device of the script's tensors, and ``backends`` that of the backend's. gloo
        orders nothing. But a script whose tensors are staged was written for a backend that does,
        so its staged calls are kept in order among themselves.
        """
        from distcompat.fallbacks.order import Order  # Loaded with the first group.

        if own.type != backends.type and backends.type not in self.orders:
            return self.orders.setdefault(own.type, Order(self.plans[backends.type].traits))
        return self.orders.get(backends.type)

    def follow_steps(self) -> None:
        """Make the current stream wait for our queued steps. Call this before C++ makes calls."""
        for kind, order in self.orders.items():
            if device := self.devices.get(kind):
                order.follow_steps(device)

    def may_repair(self, device_type: str, cell: Cell) -> bool:
        """Return whether calls of this kind must pass through distcompat, whatever their layout."""
        plan = self.plans.get(device_type)
        return plan is not None and (plan.may_repair(cell) or self.is_probe_due(device_type, cell))

    def is_probe_due(self, device_type: str, cell: Cell) -> bool:
        plan = self.plans.get(device_type)
        return self.prober is not None and plan is not None and self.prober.is_due(plan, cell)

    def probe_if_due(self, group: Group, device: torch.device, cells: Sequence[Cell]) -> None:
        """Record the device, and run any trials that are due. All ranks pass the same cells."""
        if device.type in self.plans:
            self.devices[device.type] = device
        if self.prober is not None:
            for cell in cells:
                if self.is_probe_due(device.type, cell):
                    self.prober.run(group, self, device, cell)
