"""Verdicts in, the fallbacks for each call out. Pure, so every rank arrives at the same plan."""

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
"""More than any fallback costs, except an all-to-all by broadcasts, which is the last resort."""


class Step(NamedTuple):
    fallback: Fallback
    target: Cell
    """The call that the fallback makes."""


Route = tuple[Step, ...]
"""Each step calls the next one; the last calls the backend."""

Routes = Mapping[Cell, Route]

Withdrawn = Collection[tuple[Cell, Fallback]]


@dataclass(frozen=True)
class Plan:
    """What to do with the calls to one backend on one device type. Any other cell runs natively."""

    backend: str
    device: str
    traits: BackendTraits
    verdicts: Verdicts
    routes: Routes
    broken: frozenset[Cell]
    """Refused or wrong, and without a route: these raise."""
    needs_contiguous: frozenset[Collective]
    """These are given only contiguous tensors."""
    wrapped: frozenset[Collective]
    force: frozenset[str]
    skip: frozenset[str]
    withdrawn: Withdrawn
    limits: SizeLimits
    is_agreed: bool = True
    """False if a peer may not have this plan. Then a dense tensor must go as its memory lies."""

    def touches(self, cell: Cell) -> bool:
        return cell in self.routes or cell in self.broken

    def is_meaningless(self, cell: Cell) -> bool:
        if cell.has_meaning:
            return False
        # NCCL has no PREMUL_SUM on integers, but a backend that has the op may have its own answer.
        is_integer = DTYPES[str(cell.dtype)].kind in (Kind.SIGNED, Kind.UNSIGNED)
        if cell.op is Op.PREMUL_SUM and is_integer:
            return self.touches(cell._replace(dtype="float32"))
        return True

    def may_repair(self, cell: Cell) -> bool:
        """Whether some call of this kind on contiguous tensors would be kept from the backend.

        This goes by facts that all members share, so not by a call's sizes.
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
    limits = limits if limits and Fallback.IN_PIECES not in skip else SizeLimits()
    traits = traits_of(backend)
    judged = {cell: verdict_of(verdicts, cell) for cell in _callable_cells(verdicts)}
    # Where an untested call is tried before its first use, it is as good a target as any.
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
    """The cells that a call can have, joined by the fallbacks that may be used."""

    verdicts: Verdicts
    skip: frozenset[str]
    withdrawn: Withdrawn
    untested_cost: int
    divides_first: bool

    def steps_from(self, cell: Cell) -> Iterator[tuple[Step, int]]:
        """Each with its cost."""
        for fallback, target, cost in rewrites(cell, self.divides_first):
            is_allowed = fallback not in self.skip and (cell, fallback) not in self.withdrawn
            if is_allowed and target in self.verdicts:
                yield Step(fallback, target), cost

    def cheapest_routes(self) -> dict[Cell, Route]:
        """For each gap that has one. Dijkstra's search, backwards from the cells with no gap."""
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
        """Every cell that a forced fallback can take, with a gap or without."""
        forced = {}
        for cell in self.verdicts:
            for step, _ in self.steps_from(cell):
                is_usable = step.target in routes or not self.verdicts[step.target].is_gap
                if step.fallback in force and is_usable:
                    forced[cell] = (step, *routes.get(step.target, ()))
                    break
        return forced

    def cheaper_endings(self, routes: Routes) -> Routes:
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
        """Give a route to the cells that must go the same way as another that has one."""
        for cell in self.verdicts:
            if cell.collective in ALL_TO_ALLS and cell.trait and cell in routes:
                # One rank may see equal parts while another does not, and both must make one call.
                routes[cell._replace(trait=None)] = routes[cell]
            elif cell.collective in UNCOALESCED and cell not in routes:
                for step, _ in self.steps_from(cell):
                    if step.target in routes:
                        routes[cell] = (step, *routes[step.target])


def _callable_cells(verdicts: Verdicts) -> Iterator[Cell]:
    """The values that ``Call.cell`` can take. Unevenness changes the call on the wire."""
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
