"""What a call costs on XLA, whatever the device: its HLO, steps, compiles and slots."""

import importlib
import re
from pathlib import Path

import torch
from harness import table

REPLICAS, LENGTH, STEPS = 8, 1024, 4
GROUPS = [[0, 4], [1, 5], [2, 6], [3, 7]]
RING = [[rank, (rank + 1) % REPLICAS] for rank in range(REPLICAS)]
CALLS = {
    "all_reduce": lambda xm, t: xm.all_reduce("sum", t, groups=GROUPS),
    "all_gather": lambda xm, t: xm.all_gather(t, 0, GROUPS, pin_layout=False),
    "reduce_scatter": lambda xm, t: xm.reduce_scatter("sum", t, 1.0, 0, 2, GROUPS),
    "all_to_all": lambda xm, t: xm.all_to_all(t, 0, 0, 2, GROUPS),
    "collective_permute": lambda xm, t: xm.collective_permute(t, RING),
}


def measure(rank):
    import replicas
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics

    def totals():
        replicas._barrier.wait()
        found = (
            metrics.counter_value("MarkStep") or 0,
            (metrics.metric_data("CompileTime") or [0])[0],
        )
        replicas._barrier.wait()
        return found

    rows = {}
    for name, call in CALLS.items():
        for step in range(STEPS):
            if step == 1:
                before = totals()
            result = call(xm, torch.full([LENGTH], float(rank + step)).to("xla"))
            text = torch_xla._XLAC._get_xla_tensors_hlo([result])
            replicas.values(result)
        steps, compiles = (after - start for after, start in zip(totals(), before, strict=True))
        shapes = re.findall(r"f32\[([\d,]+)\]", text)
        largest = max(torch.Size(map(int, shape.split(","))).numel() for shape in shapes)
        slots = largest / max(LENGTH, result.numel())
        rows[name] = text, steps // REPLICAS - (STEPS - 1), compiles, slots
    return rows


def main():
    import replicas

    if replicas.VERSION != "2.9":
        print("XLA: skipped, as it needs torch_xla 2.9")
        return
    function = importlib.import_module("xla").measure
    env = {"PYTHONPATH": str(Path(__file__).parent)}
    stock, sound, faulty = (
        replicas.run(function, REPLICAS, on=on, fault=fault, env=env)[0]
        for on, fault in [(False, ""), (True, ""), (True, "dropped mistaken backwards")]
    )
    rows = []
    for name, (text, steps, compiles, slots) in sound.items():
        is_same = "yes" if text == stock[name][0] else "zeros in front"
        _, more_steps, more_compiles, more_slots = faulty[name]
        fallback = f"{more_steps}, {more_compiles}", f"{more_slots:.2f}"
        rows.append([f"`{name}`", is_same, f"{steps}, {compiles}", f"{slots:.2f}", *fallback])
    costs = ["extra steps, recompiles", "largest tensor"]
    header = ["Call", "Same HLO", *(f"{who}: {c}" for who in ("No gap", "Fallback") for c in costs)]
    table(f"XLA, {REPLICAS} replicas in {len(GROUPS)} groups, {STEPS} steps", header, rows)


if __name__ == "__main__":
    main()
