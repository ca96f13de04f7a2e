"""The registry, which maps each process group to its state."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from distcompat.c10d import process_groups, user_code
from distcompat.c10d.process_groups import Group
from distcompat.groups.state import GroupState
from distcompat.plan.cells import Cell
from distcompat.plan.fallback_names import Fallback
from distcompat.verify.totals import Totals

if TYPE_CHECKING:
    from distcompat.watch.recorder import Recorder

_MOST_SITES = 1000
_MOST_REMEMBERED = 4096
"""The limit on cached decisions, counted in the parts of their keys.

One key may list a part for each rank, and a job's shapes may never repeat.
"""


class Registry:
    """Holds each group's state, the cache of decisions about calls, and the counts of repairs.

    ``adopt`` makes the state of a group whose creation was not seen.
    """

    def __init__(self, adopt: Callable[[Group], GroupState | None]) -> None:
        # Keep no reference to a group. A destroyed one must release its store, or the next init
        # would find its keys.
        self.by_id: dict[int, GroupState] = {}
        """Each group's state by the group's ``id``, which is quicker than a weak reference."""
        self.decisions: dict[Hashable, Any] = {}
        """The cache of how each call is to be run. Any change to a group empties it."""
        self._remembered = 0
        self._adopt = adopt
        self.counts: Counter[str] = Counter()
        """How often each fallback has run on this rank."""
        self.sites: Counter[tuple[tuple[Fallback, ...], Cell | None, user_code.Site]] = Counter()
        """The same counts, by fallbacks, kind of call and line of the user's code."""
        self.verified = Totals()
        self.warned: set[Hashable] = set()
        """The kinds of silently wrong call that the user has been warned of."""

    @functools.cached_property
    def recorder(self) -> "Recorder":
        from distcompat.watch.recorder import Recorder  # Loaded with the first group.

        return Recorder()

    def bind(self, group: Group, state: GroupState) -> None:
        """Set a group's state, which is dropped when the group is freed."""
        if id(group) not in self.by_id:
            weakref.finalize(group, self._unbind, id(group)).atexit = False
        self.by_id[id(group)] = state
        state.on_change = self.forget_decisions
        self.forget_decisions()  # This group may have an earlier one's name.

    def _unbind(self, address: int) -> None:
        self.by_id.pop(address, None)
        self.forget_decisions()  # Another group may get that address.

    def remember(self, key: Hashable, decision: Any, parts: int = 1) -> None:
        """Cache a decision whose key has this many parts. A full cache is emptied first."""
        if self._remembered >= _MOST_REMEMBERED:
            self.forget_decisions()
        self._remembered += parts
        self.decisions[key] = decision

    def forget_decisions(self) -> None:
        self.decisions.clear()
        self._remembered = 0

    def forget_orders(self) -> None:
        for state in list(self.by_id.values()):
            for order in state.orders.values():
                order.forget()

    def bound(self, group: Group | None) -> GroupState | None:
        """Return a group's state if it has one. Unlike `state_of`, this never creates one."""
        return self.by_id.get(id(group))

    def count(self, fallback: Fallback, cell: Cell | None = None) -> None:
        self.counts[fallback] += 1
        self.count_site((fallback,), cell)

    def count_site(self, fallbacks: tuple[Fallback, ...], cell: Cell | None) -> None:
        key = fallbacks, cell, user_code.site()
        if len(self.sites) >= _MOST_SITES and key not in self.sites:
            key = fallbacks, cell, None  # Generated code could add new lines without end.
        self.sites[key] += 1

    def allows(self, group: Group, fallback: Fallback) -> bool:
        """Return whether a patch to a layer such as DDP or autograd may use a fallback now.

        The use is counted if so. On a group that only observes, it is counted but not allowed.
        """
        state = self.state_of(group) if process_groups.is_registered(group) else None
        if not state or not state.plans or fallback in next(iter(state.plans.values())).skip:
            return False
        self.count(fallback)
        return not state.observes

    def state_of(self, group: Group) -> GroupState | None:
        """Return a group's state, creating it if we missed the group's creation.

        That happens with a group from ``split_group``, for example.
        """
        state = self.by_id.get(id(group))
        if state is None and process_groups.is_registered(group):
            state = self._adopt(group)
            if state is not None:
                self.bind(group, state)
        return state
