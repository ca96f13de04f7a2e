"""An FSDP2 step and a torchtitan step, beside stock torch with SUM forced by hand.

Both sides train the same model in the same processes, a step each in turn.
"""

import importlib.metadata
import importlib.util
import os
import runpy
import statistics
import sys
import tempfile

import torch
import torch.distributed as dist
from harness import Switch, alternate, answer, join, launch, ratio, table
from torch import nn

import distcompat

SECONDS, WIDTH, LAYERS, PEAKS = 45, 256, 4, 15


def build():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0) for _ in range(LAYERS))
    )
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
        module.set_gradient_divide_factor(1.0)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(32, 4, WIDTH)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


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


def compare(model, step):
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    switch = Switch(modules=[_fsdp_collectives])
    step()

    def set_up(on):
        switch.turn(on)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(not on)

    ours, by_hand = alternate(step, set_up, SECONDS, steps=1)
    peaks = []
    for on in (False, True):
        set_up(on)
        # The profiler misses what gloo's threads free, so a step can only read too high.
        peaks.append(f"{min(peak_bytes(step) for _ in range(PEAKS)):,}")
    assert distcompat.report().fallback_counts["fsdp2_force_sum"]
    answer([f"{statistics.median(by_hand) * 1e3:.0f} ms", ratio(ours, by_hand, digits=3), *peaks])
    dist.barrier()


def in_torchtitan():
    import titan
    from titan_jobs import ARGUMENTS, VERSION

    titan.pretend_the_cpu_is_an_accelerator()
    titan.adapt_to(VERSION)
    from torchtitan.trainer import Trainer

    def train(trainer):
        batches = trainer.batch_generator(trainer.dataloader)
        trainer.step = 2  # It logs the first.
        compare(trainer.model_parts[0], lambda: trainer.train_step(batches))

    Trainer.train = train
    flags = f"{ARGUMENTS[VERSION]} --training.steps 10000 --metrics.log_freq 10000"
    sys.argv[1:] = flags.split()
    runpy.run_module("torchtitan.train", run_name="__main__")


def main():
    rows = [["FSDP2, 4 transformer layers", *launch(__file__, 2, "fsdp2")[0]]]
    version = importlib.util.find_spec("torchtitan") and importlib.metadata.version("torchtitan")
    if version and version.startswith("0.3"):
        import titan

        with tempfile.TemporaryDirectory() as folder:
            titan.write_assets(folder)
            env = titan.variables(folder)
            found = launch(os.path.abspath(__file__), 2, "titan", env=env, cwd=folder)[0]
        rows.append([f"torchtitan {version}, llama3 debug model", *found])
    else:
        rows.append(["torchtitan", "skipped: it needs 0.3", "", "", ""])
    header = [
        "Model",
        "By hand",
        "With distcompat",
        "Peak bytes by hand",
        "With distcompat",
    ]
    table("A training step, 2 ranks", header, rows)


if __name__ == "__main__":
    if "--rank" not in sys.argv:
        main()
    elif sys.argv[2] == "titan":
        in_torchtitan()
    else:
        join()
        compare(*build())
