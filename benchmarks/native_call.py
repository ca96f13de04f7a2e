"""A call that needs no repair: 8 floats on a one-rank group, beside stock torch."""

import statistics
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from harness import Switch, answer, launch, ratio, table, timed

import distcompat


def row(name, ours, stock):
    extra = statistics.median(a - b for a, b in zip(ours, stock, strict=True))
    return [
        name,
        f"{statistics.median(stock) * 1e6:.0f} µs",
        ratio(ours, stock),
        f"{extra * 1e6:.1f} µs",
    ]


def methods(device):
    if device == "cpu":
        dist.init_process_group("gloo")
    else:
        import on_device

        on_device.start(0, "rccl healthy", on=False)
    switch, a, b = Switch(), torch.ones(8, device=device), torch.ones(8, device=device)
    calls = {
        "all_reduce": lambda: dist.all_reduce(a),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(a, b),
        "all_gather_single": lambda: dist.all_gather_single(a, b),
        "broadcast": lambda: dist.broadcast(a, 0),
        "all_gather": lambda: dist.all_gather([a], b),
        "all_to_all_single": lambda: dist.all_to_all_single(a, b),
    }
    answer([row(f"`{n}`", *switch.race(c, c, seconds=2.5, turn=0.004)) for n, c in calls.items()])


def functional():
    """Its kernels cannot be swapped, so each turn installs distcompat or takes it out."""
    dist.init_process_group("gloo")
    world, tensor = dist.group.WORLD, torch.ones(8)
    calls = {
        "all_reduce": lambda: funcol.all_reduce(tensor, "sum", world).wait(),
        "reduce_scatter_single": lambda: funcol.reduce_scatter_single(
            tensor, "sum", 0, world
        ).wait(),
        "all_gather_single": lambda: funcol.all_gather_single(tensor, 0, world).wait(),
    }
    times = {(name, on): [] for name in calls for on in (True, False)}
    for pair in range(30):
        for on in sorted((True, False), reverse=pair % 2):
            distcompat.install() if on else distcompat.uninstall()
            for name, call in calls.items():
                times[name, on].append(statistics.median(timed(call, 30) for _ in range(11)))
    answer([row(f"`{name}`", times[name, True], times[name, False]) for name in calls])


def main():
    from accelerator import build

    build.library()
    for title, *arguments in (
        ("Through a wrapped method on gloo", "methods", "cpu"),
        ("The same on the test accelerator", "methods", "sim"),
        ("Functional collectives on gloo", "functional"),
    ):
        (rows,) = launch(__file__, 1, *arguments, env={"DISTCOMPAT_WATCH": "0"})
        table(title, ["Call", "Stock", "With distcompat", "Extra"], rows)


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:]) if "--rank" in sys.argv else main()
