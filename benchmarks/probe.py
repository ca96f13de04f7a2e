"""The probe of a group on the test accelerator: its calls to the backend, and its time."""

import statistics
import time

import harness
import on_device
import torch
import torch.distributed as dist

SIZES, RUNS = (2, 4, 8), 3
VENDORS = {"rccl healthy": "RCCL", "xccl 2.10": "xccl", "unlisted": "an unlisted one"}


def first_collective(rank, vendor):
    from accelerator import backend

    on_device.start(rank, vendor, device_set="after init")
    dist.barrier(device_ids=[rank])  # The backend connects, and the ranks set out together.
    before, start = len(backend.calls), time.perf_counter()
    dist.all_reduce(torch.ones(1, device="sim"))
    return len(backend.calls) - before - 1, time.perf_counter() - start


def main():
    rows = []
    for vendor, name in VENDORS.items():
        row = [name]
        for size in SIZES:
            runs = [on_device.run(first_collective, size, vendor)[0] for _ in range(RUNS)]
            calls, seconds = zip(*runs, strict=True)
            row.append(f"{max(calls)} calls, {statistics.median(seconds):.2f} s")
        rows.append(row)
    harness.table("The probe in place", ["Backend", *(f"{size} ranks" for size in SIZES)], rows)
