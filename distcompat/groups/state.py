"""What is kept about one group."""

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
    """What probes a group from inside one of the job's calls."""

    def is_due(self, plan: "Plan", cell: Cell) -> bool:
        """Whether there is something to try before a call of this cell. The same on all members."""

    def notes(self) -> list[str]:
        """On what is still to be probed."""

    def run(self, group: Group, state: "GroupState", device: torch.device, cell: Cell) -> None: ...


@dataclass
class Batch:
    """The calls that the backend holds back while it is coalescing."""

    repaired: list["Started"] = field(default_factory=list)
    has_counted_calls: bool = False
    """Whether the verifiers have counted one of them."""


@dataclass
class GroupState:
    backends: dict[str, str]
    plans: dict[str, "Plan"] = field(default_factory=dict)
    """By device type, as are the other dicts. Calls on any other run natively."""
    notes: tuple[str, ...] = ()
    prober: Prober | None = None
    rank: int | None = None
    """For a Python subclass whose own answer is wrong."""
    size: int | None = None
    """As it was when the plans were made, for a group that may change unseen."""
    watched: dict[str, "Plan"] = field(default_factory=dict)
    """For a group that stays stock: the plans that tell which of its calls to warn of."""
    orders: dict[str, "Order"] = field(default_factory=dict)
    """Where the backend runs calls in order, and for the tensors that are staged on gloo."""
    batch: Batch | None = None
    devices: dict[str, torch.device] = field(default_factory=dict)
    """The device that this rank is known to use for the group."""
    observes: bool = False
    """Its calls are counted as if they were repaired, and then made as they are."""
    verifiers: dict[str, "Verifier"] = field(default_factory=dict)
    on_change: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.mesh_plans = dict(self.plans)
        """From before the group's own probe, so the same on all the groups of a mesh."""

    def place_in(self, group: Group) -> tuple[int, int]:
        """Return this rank in the group, and the group's size."""
        return int(group.rank()) if self.rank is None else self.rank, int(group.size())

    def has_changed(self, group: Group) -> bool:
        """If its size is no longer the one that was agreed on, the group goes back to stock."""
        if self.size is None or process_groups.size_of(group) == self.size:
            return False
        self.leave_stock()
        return True

    def leave_stock(self) -> None:
        self.watched, self.plans, self.mesh_plans = self.plans or self.watched, {}, {}
        self.prober, self.rank, self.size, self.orders = None, None, None, {}
        self.verifiers = {}
        self.notes = ("Left stock: its members have changed. distcompat.attach repairs it.",)
        self.on_change()

    def set_plan(self, plan: "Plan") -> None:
        self.plans[plan.device] = plan
        self.on_change()

    def order_for(self, own: torch.device, backends: torch.device) -> "Order | None":
        """Return the order of the calls with the script's tensors, and the backend's, on these.

        gloo orders nothing. But a script whose tensors are staged was written for a backend that
        does, so its staged calls are kept in order among themselves.
        """
        from distcompat.fallbacks.order import Order  # Loaded with the first group.

        if own.type != backends.type and backends.type not in self.orders:
            return self.orders.setdefault(own.type, Order(self.plans[backends.type].traits))
        return self.orders.get(backends.type)

    def follow_steps(self) -> None:
        """Put the current stream after the last fallback, before calls that C++ will make."""
        for kind, order in self.orders.items():
            if device := self.devices.get(kind):
                order.follow_steps(device)

    def may_repair(self, device_type: str, cell: Cell) -> bool:
        """Whether calls of this kind must come to distcompat, whatever their tensors' layout."""
        plan = self.plans.get(device_type)
        return plan is not None and (plan.may_repair(cell) or self.is_probe_due(device_type, cell))

    def is_probe_due(self, device_type: str, cell: Cell) -> bool:
        plan = self.plans.get(device_type)
        return self.prober is not None and plan is not None and self.prober.is_due(plan, cell)

    def probe_if_due(self, group: Group, device: torch.device, cells: Sequence[Cell]) -> None:
        """Note the device, and run the trials that are due. Every member passes the same cells."""
        if device.type in self.plans:
            self.devices[device.type] = device
        if self.prober is not None:
            for cell in cells:
                if self.is_probe_due(device.type, cell):
                    self.prober.run(group, self, device, cell)
