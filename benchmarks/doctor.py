"""The wall time of ``distcompat doctor``, and the memory that its sweep takes."""

import json
import subprocess
import sys
import time

import torch
from harness import KIB, MIB, answer, join, launch, size_name, spread, table
from memory import resident

from distcompat.doctor.sweep import calls, orders, schedule

RUNS = 3
GATE = "--local", "--min-bandwidth", "0.01", "--max-size", "1MiB"


def run(*flags):
    """Its seconds, and what it says of the sweep: one that was shortened would be no fair time."""
    command = [sys.executable, "-m", "distcompat", "doctor", "--json", *flags]
    start = time.perf_counter()
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    (sweep,) = (check["detail"] for check in report["checks"] if check["name"] == "sweep")
    return time.perf_counter() - start, sweep


def growth(max_size):
    """Of this rank's peak memory, in bytes: the sweep's two buffers and gloo's own copies."""
    join()
    caller = calls.Caller(None, [0, 1], calls.Buffers(torch.device("cpu")))
    peaks = []
    for limit in (KIB, max_size):  # The first loads the code.
        for step in schedule.steps(limit, 2):
            for cell, part in step.items():
                caller.run(orders.Series(cell, part, 1), 0)
        peaks.append(resident("VmHWM"))
    return peaks[1] - peaks[0]


def main():
    rows = []
    for flags in ((), GATE, ("--no-probe",)):
        times, sweeps = zip(*(run(*flags) for _ in range(RUNS)), strict=True)
        taken = "{:.2f} s ({:.2f}-{:.2f})".format(*spread(times))
        command = f"`{' '.join(['distcompat doctor', *flags])}`"
        rows.append([command, taken, "" if "--no-probe" in flags else max(sweeps, key=len)])
    table("The doctor", ["Command", "Time", "Sweep"], rows)
    size = schedule.MAX_SIZE
    most = max(launch(__file__, 2, size))
    row = [size_name(size), f"{most / MIB:.0f} MiB", f"{most / size:.2f}x"]
    table("The sweep's memory", ["`--max-size`", "A rank's peak grows by", "Ratio"], [row])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        answer(growth(int(sys.argv[2])))
    else:
        main()
