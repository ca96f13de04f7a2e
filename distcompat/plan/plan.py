"""Turns a backend's verdicts into a plan, which lists the fallbacks for each kind of call.

The plan depends only on its inputs, so ranks that share their verdicts get the same plan.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distcompat.faults.traits import BackendTraits, traits_of
from distcompat.plan.cells import (
    ALL_TO_ALLS,
    DTYPES,
    LAYOUTS,
    MAY_BE_STACKED,
    MAY_BE_UNEVEN,
    UNCOALESCED,
    Cell,
    Collective,
    Kind,
    Op,
    TensorTrait,
)
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.rewrites import cheaper_ending, rewrites
from distcompat.plan.size_limits import SizeLimits
from distcompat.plan.verdicts import Status, Verdicts, verdict_of

_UNTESTED_COST = 50
"""The cost of a route's ending in an untested call.

This is more than any fallback costs, except an all-to-all by broadcasts, which is the last resort.
"""


class Step(NamedTuple):
    fallback: Fallback
    target: Cell
    """The call that the fallback makes."""


Route = tuple[Step, ...]
"""A chain of fallbacks. Each step calls the next one, and the last calls the backend."""

Routes = Mapping[Cell, Route]

Withdrawn = Collection[tuple[Cell, Fallback]]
"""Fallbacks that must not be used for a cell, because they failed when the probe tried them."""


@dataclass(frozen=True)
class Plan:
    """How to run the calls to one backend on one device type. A cell with no route is native."""

    backend: str
    device: str
    traits: BackendTraits
    verdicts: Verdicts
    routes: Routes
    broken: frozenset[Cell]
    """The cells that are refused or wrong and have no route. Such a call raises."""
    needs_contiguous: frozenset[Collective]
    """The collectives that must be given only contiguous tensors."""
    wrapped: frozenset[Collective]
    """The collectives of which some call may need repair."""
    force: frozenset[str]
    skip: frozenset[str]
    withdrawn: Withdrawn
    limits: SizeLimits
    is_agreed: bool = True
    """Whether every rank is known to have this plan.

    If not, a peer may run stock torch, so a dense tensor must be sent in the order of its memory.
    """

    def touches(self, cell: Cell) -> bool:
        """Return whether a cell has a route or is broken, and so does not run natively."""
        return cell in self.routes or cell in self.broken

    def is_meaningless(self, cell: Cell) -> bool:
        """Return whether a cell's op has no meaning for its dtype, so that the call must raise."""
        if cell.has_meaning:
            return False
        # NCCL has no PREMUL_SUM on integers, but a backend that has the op may have its own answer.
        is_integer = DTYPES[str(cell.dtype)].kind in (Kind.SIGNED, Kind.UNSIGNED)
        if cell.op is Op.PREMUL_SUM and is_integer:
            return self.touches(cell._replace(dtype="float32"))
        return True

    def may_repair(self, cell: Cell) -> bool:
        """Return whether some call of this kind on contiguous tensors would be repaired or raise.

        The answer must be the same on every rank, so it does not depend on a call's sizes.
        """
        forms = [cell]
        if cell.collective in ALL_TO_ALLS:
            forms = [cell._replace(trait=trait) for trait in (None, TensorTrait.UNEVEN)]
        return Fallback.SKIP_EMPTY in self.force or any(
            self.touches(form)
            or self.is_meaningless(form)
            or self.limits.longest_part(form, 1) is not None
            for form in forms
        )


def make_plan(
    backend: str,
    device: str,
    verdicts: Verdicts,
    force: frozenset[str] = frozenset(),
    skip: frozenset[str] = frozenset(),
    withdrawn: Withdrawn = (),
    limits: SizeLimits | None = None,
) -> Plan:
    """Choose the cheapest route for every cell that the backend cannot be trusted with.

    Args:
        backend: The backend's name.
        device: The device type of the tensors.
        verdicts: What is known of each cell.
        force: Fallbacks to use wherever they can apply, from ``DISTCOMPAT_FORCE``.
        skip: Fallbacks never to use, from ``DISTCOMPAT_SKIP``.
        withdrawn: Fallbacks not to use for particular cells.
        limits: The sizes above which a call must be sent in pieces.
    """
    if not limits or Fallback.IN_PIECES in skip:
        limits = SizeLimits()
    traits = traits_of(backend)
    judged = {cell: verdict_of(verdicts, cell) for cell in _callable_cells(verdicts)}
    # Some backends have each untested call tried before its first use. There, an untested call is
    # as good a target as a tested one.
    is_final = traits.catalogue_decides or traits.probes_privately
    graph = _Graph(judged, skip, withdrawn, _UNTESTED_COST if is_final else 0, traits.divides_first)
    routes = graph.cheapest_routes()
    if force:
        routes |= graph.forced_routes(force, routes)
    if traits.reduce_scatter_copies and Fallback.VIA_ALL_REDUCE not in skip:
        routes |= graph.cheaper_endings(routes)
    broken = {c for c, verdict in graph.verdicts.items() if verdict.is_broken and c not in routes}
    graph.keep_forms_in_step(routes)

    collectives = {cell.collective for cell in graph.verdicts}
    needs_contiguous = collectives if Fallback.CONTIGUOUS in force else _with_gap(verdicts, LAYOUTS)
    wrapped = needs_contiguous | _with_gap(verdicts, [TensorTrait.STACKED])
    wrapped |= {cell.collective for cell in (*routes, *broken)} | limits.collectives
    if Fallback.FLATTEN in force:
        wrapped |= collectives & MAY_BE_STACKED
    if Fallback.SKIP_EMPTY in force:
        wrapped = collectives
    return Plan(
        backend=backend,
        device=device,
        traits=traits,
        verdicts=verdicts,
        routes=routes,
        broken=frozenset(broken),
        needs_contiguous=frozenset(needs_contiguous),
        wrapped=frozenset(wrapped),
        force=force,
        skip=skip,
        withdrawn=withdrawn,
        limits=limits,
    )


@dataclass(frozen=True)
class _Graph:
    """A graph whose nodes are cells, and whose edges are the fallbacks that may be used."""

    verdicts: Verdicts
    skip: frozenset[str]
    withdrawn: Withdrawn
    untested_cost: int
    divides_first: bool

    def steps_from(self, cell: Cell) -> Iterator[tuple[Step, int]]:
        """Yield each step that is allowed from a cell, with its cost."""
        for fallback, target, cost in rewrites(cell, self.divides_first):
            is_allowed = fallback not in self.skip and (cell, fallback) not in self.withdrawn
            if is_allowed and target in self.verdicts:
                yield Step(fallback, target), cost

    def cheapest_routes(self) -> dict[Cell, Route]:
        """Return the cheapest route for each gap that has one.

        This is Dijkstra's search, run backwards from the cells that have no gap.
        """
        gaps = [cell for cell, verdict in self.verdicts.items() if verdict.is_gap]
        callers: dict[Cell, list[tuple[Cell, Step, int]]] = defaultdict(list)
        for cell in gaps:
            for step, cost in self.steps_from(cell):
                callers[step.target].append((cell, step, cost))

        # Ties go by the cells' order, which is the same on every rank.
        order = {cell: position for position, cell in enumerate(self.verdicts)}
        queue: list[tuple[int, int, int, Cell, Route]] = []
        for cell in callers:
            verdict = self.verdicts[cell]
            if not verdict.is_gap:
                cost = self.untested_cost if verdict.status is Status.UNTESTED else 0
                heapq.heappush(queue, (cost, order[cell], 0, cell, ()))
        cheapest: dict[Cell, Route] = {}
        while queue:
            total, position, _, cell, route = heapq.heappop(queue)
            if cell in cheapest:
                continue
            cheapest[cell] = route
            for caller, step, cost in callers.get(cell, ()):
                if caller not in cheapest:
                    entry = (total + cost, order[caller], position, caller, (step, *route))
                    heapq.heappush(queue, entry)
        return {cell: cheapest[cell] for cell in gaps if cell in cheapest}

    def forced_routes(self, force: frozenset[str], routes: Routes) -> Routes:
        """Return a route for each cell that a forced fallback can run, even if it has no gap."""
        forced = {}
        for cell in self.verdicts:
            for step, _ in self.steps_from(cell):
                is_usable = step.target in routes or not self.verdicts[step.target].is_gap
                if step.fallback in force and is_usable:
                    forced[cell] = (step, *routes.get(step.target, ()))
                    break
        return forced

    def cheaper_endings(self, routes: Routes) -> Routes:
        """Return the routes that are cheaper if they end in an all-reduce, with that step added."""
        extended = {}
        for cell, route in routes.items():
            source = route[-2].target if len(route) > 1 else cell
            ending = cheaper_ending(source, *route[-1])
            if ending is None or (route[-1].target, Fallback.VIA_ALL_REDUCE) in self.withdrawn:
                continue
            if verdict_of(self.verdicts, ending).status is Status.NATIVE:
                extended[cell] = (*route, Step(Fallback.VIA_ALL_REDUCE, ending))
        return extended

    def keep_forms_in_step(self, routes: dict[Cell, Route]) -> None:
        """Add routes for the cells that must go the same way as a related cell.

        An even all-to-all follows the uneven one, and a coalesced call follows its single form.
        """
        for cell in self.verdicts:
            if cell.collective in ALL_TO_ALLS and cell.trait and cell in routes:
                # One rank may see equal parts while another does not, and both must make one call.
                routes[cell._replace(trait=None)] = routes[cell]
            elif cell.collective in UNCOALESCED and cell not in routes:
                for step, _ in self.steps_from(cell):
                    if step.target in routes:
                        routes[cell] = (step, *routes[step.target])


def _callable_cells(verdicts: Verdicts) -> Iterator[Cell]:
    """Yield the values that ``Call.cell`` can take.

    Uneven parts are the only trait among them, since they alone change what the backend is asked.
    """
    for cell in verdicts:
        if cell.trait is None:
            yield cell
            if cell.collective in MAY_BE_UNEVEN:
                yield Cell(*cell[:3], TensorTrait.UNEVEN)


def _with_gap(verdicts: Verdicts, traits: Collection[TensorTrait]) -> set[Collective]:
    return {
        cell.collective
        for cell, verdict in verdicts.items()
        if cell.trait in traits and verdict.is_gap
    }
