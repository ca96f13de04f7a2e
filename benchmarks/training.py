"""A step under DDP, FSDP2 and torchtitan, with all of distcompat's defaults, beside stock torch.

Both sides train the same model in the same processes, a step each in turn. Stock FSDP2 has SUM
forced by hand.
"""

import collections
import importlib.metadata
import importlib.util
import os
import runpy
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from harness import Switch, alternate, answer, join, launch, ratio, table, thread_seconds
from torch import nn

import distcompat
from distcompat.watch.board import Board

SECONDS, WIDTH, LAYERS, PEAKS = 35, 256, 4, 15
YOUNG = 20
"""Seconds that are left out at the start, when the watch looks more often."""
HEADER = ["Model", "Stock", "With distcompat", "The watch's threads", "Store calls a second"]


def transformer():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0) for _ in range(LAYERS))
    )


def step_of(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def build():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), transformer()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
        module.set_gradient_divide_factor(1.0)
    return model, step_of(model, torch.randn(32, 4, WIDTH))


def peak_bytes(step):
    """The most tensor memory held during a step, beyond what was held before it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def time_steps(step, set_up):
    """Return the figures for `HEADER`. The watch's threads also run in stock torch's turns."""
    made, call = collections.Counter(), Board._call
    Board._call = lambda *given: made.update([int(time.monotonic())]) or call(*given)
    step()
    alternate(step, set_up, YOUNG, steps=1)
    began, before = time.monotonic(), thread_seconds()
    ours, stock = alternate(step, set_up, SECONDS, steps=1)
    share = (thread_seconds() - before) / (time.monotonic() - began)
    set_up(True)
    assert not distcompat.report().findings
    milliseconds = f"{statistics.median(stock) * 1e3:.0f} ms"
    return [milliseconds, ratio(ours, stock, digits=3), f"{share:.2%}", max(made.values())]


def ddp(switch):
    step = step_of(nn.parallel.DistributedDataParallel(transformer()), torch.randn(32, 4, WIDTH))
    answer([*time_steps(step, switch.turn), "", ""])
    dist.barrier()


def compare(switch, model, step):
    from torch.distributed.fsdp import FSDPModule

    def set_up(on):
        switch.turn(on)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(not on)

    figures, peaks = time_steps(step, set_up), []
    for on in (False, True):
        set_up(on)
        # The profiler misses what gloo's threads free, so a step can only read too high.
        peaks.append(f"{min(peak_bytes(step) for _ in range(PEAKS)):,}")
    assert distcompat.report().fallback_counts["fsdp2_force_sum"]
    answer([*figures, *peaks])
    dist.barrier()


def in_torchtitan(switch):
    import titan
    from titan_jobs import ARGUMENTS, VERSION

    titan.pretend_the_cpu_is_an_accelerator()
    titan.adapt_to(VERSION)
    from torchtitan.trainer import Trainer

    def train(trainer):
        batches = trainer.batch_generator(trainer.dataloader)
        trainer.step = 2  # It logs the first.
        compare(switch, trainer.model_parts[0], lambda: trainer.train_step(batches))

    Trainer.train = train
    flags = f"{ARGUMENTS[VERSION]} --training.steps 10000 --metrics.log_freq 10000"
    sys.argv[1:] = flags.split()
    runpy.run_module("torchtitan.train", run_name="__main__")


def main():
    rows = [[name, *launch(__file__, 2, name)[0]] for name in ("DDP", "FSDP2")]
    version = importlib.util.find_spec("torchtitan") and importlib.metadata.version("torchtitan")
    if version and version.startswith("0.3"):
        import titan

        with tempfile.TemporaryDirectory() as folder:
            titan.write_assets(folder)
            env = titan.variables(folder)
            found = launch(os.path.abspath(__file__), 2, "titan", env=env, cwd=folder)[0]
        rows.append([f"torchtitan {version}, llama3 debug model", *found])
    else:
        rows.append(["torchtitan", "skipped: it needs 0.3", *[""] * 5])
    header = [*HEADER, "Peak bytes on stock", "With distcompat"]
    table("A training step, 2 ranks", header, rows)


if __name__ == "__main__":
    if "--rank" not in sys.argv:
        main()
    elif sys.argv[2] == "titan":
        in_torchtitan(Switch())
    else:
        switch = Switch()
        join()
        ddp(switch) if sys.argv[2] == "DDP" else compare(switch, *build())
