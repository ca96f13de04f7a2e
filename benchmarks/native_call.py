"""A call that needs no repair: 8 floats on a one-rank group, beside stock torch."""

import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from harness import Switch, answer, launch, ratio, table


def calls_on(device):
    world, a, b = dist.group.WORLD, torch.ones(8, device=device), torch.ones(8, device=device)
    return {
        "`all_reduce`": lambda: dist.all_reduce(a),
        "`reduce_scatter_single`": lambda: dist.reduce_scatter_single(a, b),
        "`all_gather_single`": lambda: dist.all_gather_single(a, b),
        "`broadcast`": lambda: dist.broadcast(a, 0),
        "`all_gather`": lambda: dist.all_gather([a], b),
        "`all_to_all_single`": lambda: dist.all_to_all_single(a, b),
        "Functional all-reduce": lambda: funcol.all_reduce(a, "sum", world).wait(),
        "Functional reduce-scatter": lambda: funcol.reduce_scatter_single(
            a, "sum", 0, world
        ).wait(),
        "Functional all-gather": lambda: funcol.all_gather_single(a, 0, world).wait(),
    }


def rank(backend):
    """On NCCL the clock is the calling thread's CPU time, since the device is only a mock."""
    device, clock = ("cuda", time.thread_time) if backend == "nccl" else ("cpu", time.perf_counter)
    switch = Switch()
    if backend == "nccl":
        torch.cuda.set_device(0)
    dist.init_process_group(backend)
    rows = []
    for name, call in calls_on(device).items():
        ours, stock = switch.race(call, call, seconds=2, turn=0.004, clock=clock)
        extra = statistics.median(a - b for a, b in zip(ours, stock, strict=True))
        rows.append([name, statistics.median(stock) * 1e6, ratio(ours, stock), extra * 1e6])
    answer(rows)
    dist.destroy_process_group()


def main():
    titles = {"gloo": "A native call on gloo", "nccl": "Its host time on ProcessGroupNCCL"}
    for backend, title in titles.items():
        is_nccl = backend == "nccl"
        if is_nccl and not dist.is_nccl_available():
            print(f"\n{title}: skipped, since this torch has no NCCL.")
            continue
        (unwatched,), (watched,) = (
            launch(__file__, 1, backend, env={"DISTCOMPAT_WATCH": watch}, on_the_mock=is_nccl)
            for watch in ("0", "")
        )
        rows = [
            [name, f"{stock:.0f} µs", times, f"{extra:.1f} µs", f"{with_watch:.1f} µs"]
            for (name, stock, times, extra), (*_, with_watch) in zip(
                unwatched, watched, strict=True
            )
        ]
        table(title, ["Call", "Stock", "With the watch off", "Extra", "Extra with it on"], rows)


if __name__ == "__main__":
    rank(*sys.argv[2:]) if "--rank" in sys.argv else main()
