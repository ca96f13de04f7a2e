"""Which plan serves which group."""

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
"""Keys plus their parts: one may list a part for each rank, and shapes may never repeat."""


class Registry:
    def __init__(self, adopt: Callable[[Group], GroupState | None]) -> None:
        # No group is kept: a destroyed one must release its store, or the next init finds its keys.
        self.by_id: dict[int, GroupState] = {}
        """By the group's ``id``, which is quicker to look up than a weak reference."""
        self.decisions: dict[Hashable, Any] = {}
        """The one cache: what has been decided about calls. Any change of a group empties it."""
        self._remembered = 0
        self._adopt = adopt
        self.counts: Counter[str] = Counter()
        """How often each fallback has run on this rank."""
        self.sites: Counter[tuple[tuple[Fallback, ...], Cell | None, user_code.Site]] = Counter()
        """The same, by what was repaired and where."""
        self.verified = Totals()
        self.told: set[Hashable] = set()
        """The kinds of silently wrong call that the user has been warned of."""

    @functools.cached_property
    def recorder(self) -> "Recorder":
        from distcompat.watch.recorder import Recorder  # Loaded with the first group.

        return Recorder()

    def bind(self, group: Group, state: GroupState) -> None:
        if id(group) not in self.by_id:
            weakref.finalize(group, self._unbind, id(group)).atexit = False
        self.by_id[id(group)] = state
        state.on_change = self.forget_decisions
        self.forget_decisions()  # This group may have an earlier one's name.

    def _unbind(self, address: int) -> None:
        self.by_id.pop(address, None)
        self.forget_decisions()  # Another group may get that address.

    def remember(self, key: Hashable, decision: Any, parts: int = 1) -> None:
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
        return self.by_id.get(id(group))

    def count(self, fallback: Fallback, cell: Cell | None = None) -> None:
        self.counts[fallback] += 1
        self.count_site((fallback,), cell)

    def count_site(self, fallbacks: tuple[Fallback, ...], cell: Cell | None) -> None:
        key = fallbacks, cell, user_code.site()
        if len(self.sites) >= _MOST_SITES and key not in self.sites:
            key = fallbacks, cell, None  # Generated code could have ever new lines.
        self.sites[key] += 1

    def allows(self, group: Group, fallback: Fallback) -> bool:
        """Whether a patch above the collectives may use this fallback now. It is counted if so."""
        state = self.state_of(group) if process_groups.is_registered(group) else None
        if not state or not state.plans or fallback in next(iter(state.plans.values())).skip:
            return False
        self.count(fallback)
        return not state.observes

    def state_of(self, group: Group) -> GroupState | None:
        """Also for a group whose creation was not seen, such as one from ``split_group``."""
        state = self.by_id.get(id(group))
        if state is None and process_groups.is_registered(group):
            state = self._adopt(group)
            if state is not None:
                self.bind(group, state)
        return state
