"""Where a gap has several routes: each beside the one that the plan takes.

The costs in ``plan/rewrites.py`` come from here. They are fixed, so all ranks choose alike.
"""

import dataclasses
import sys

import by_hand
import torch
import torch.distributed as dist
from harness import KIB, MIB, Switch, answer, join, launch, ratio, size_name, table

from distcompat.api import install
from distcompat.groups.state import GroupState
from distcompat.plan.cells import Cell, Collective, Op, TensorTrait
from distcompat.plan.plan import Step
from distcompat.plan.rewrites import rewrites
from distcompat.plan.verdicts import verdict_of

SIZES = (64 * KIB, 32 * MIB)
SECONDS = 0.5


def scattered(dtype, op):
    def make(size):
        mine, whole = by_hand.part(size, dtype), by_hand.zeros(size, dtype)
        return (lambda: by_hand.reduce_scatter(mine, whole, op),)

    return make


GAPS = {
    Cell(Collective.REDUCE_SCATTER_TENSOR, Op.PREMUL_SUM, "float32"): by_hand.premul_sum_scattered,
    Cell(Collective.REDUCE_SCATTER_TENSOR, Op.SUM, "int16"): scattered(
        torch.int16, dist.ReduceOp.SUM
    ),
    Cell(Collective.ALL_REDUCE, Op.SUM, "int16"): by_hand.widen,
    Cell(Collective.ALL_TO_ALL, None, "float32", TensorTrait.UNEVEN): by_hand.as_single,
}


def routes(plan, cell, depth=2):
    for fallback, target, _ in rewrites(cell) if depth else ():
        step = Step(fallback, target)
        if not verdict_of(plan.verdicts, target).is_gap:
            yield (step,)
        yield from ((step, *rest) for rest in routes(plan, target, depth - 1))


def named(route):
    return ", ".join(f"`{step.fallback}`" for step in route)


def rank():
    join()
    switch, world = Switch(), dist.group.WORLD
    registry = install.current().registry
    state = registry.bound(world)
    plan = state.plans["cpu"]

    def by(route, cell, call):
        changed = dataclasses.replace(plan, routes={**plan.routes, cell: route})
        own = GroupState(state.backends, {"cpu": changed})

        def run():
            switch.turn(True)
            registry.bind(world, own)
            call()

        return run

    rows = []
    for cell, make in GAPS.items():
        chosen, others = plan.routes[cell], {}
        for route in routes(plan, cell):
            # Not a second widening, a list of views, or bytes where the dtype itself will do.
            if (
                len(route) == 1
                or plan.touches(route[0].target)
                or route[1].fallback == "via_all_reduce"
            ):
                others.setdefault(named(route), route)
        for name, route in others.items():
            if name != named(chosen):
                calls = (make(size)[0] for size in SIZES)
                races = (
                    switch.race(by(route, cell, c), by(chosen, cell, c), SECONDS) for c in calls
                )
                rows.append([str(cell), named(chosen), name, *(ratio(*race) for race in races)])
    answer(rows)


def main():
    two, four = (launch(__file__, ranks)[0] for ranks in (2, 4))
    sizes = [f"{ranks} x {size_name(size)}" for ranks in (2, 4) for size in SIZES]
    rows = [[*a, *b[3:]] for a, b in zip(two, four, strict=True)]
    table(
        "Another route over the chosen one, by ranks x size",
        ["Gap", "Chosen", "Other", *sizes],
        rows,
    )


if __name__ == "__main__":
    rank() if "--rank" in sys.argv else main()
