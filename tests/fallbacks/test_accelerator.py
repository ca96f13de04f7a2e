"""Collectives, async calls, call paths, DDP and FSDP2 on an accelerator, checked for races."""

import on_device
import oracle
import pytest
import torch
import torch.distributed as dist
from device_paths import (
    PATHS,
)
from on_device import DEVICE, on_ranks, run, start
from oracle import Case, failures, listing
from sharding import TOLERANCE, error_of, layout_of

import distcompat

pytestmark = on_device.any_accelerator

VENDORS = ["xccl 2.10"]
if not on_device.REAL_DEVICE:
    VENDORS += [pytest.param(name, marks=pytest.mark.slow) for name in ("rccl healthy", "unlisted")]


def every_call(rank, vendor):
    start(rank, vendor, device_set="after init")
    pair = dist.new_group([0, 2])
    cases = list(oracle.random_cases(11, 60 if vendor == "unlisted" else 160))
    if on_device.REAL_BACKEND == "gloo":  # It would send a device's address as the host's.
        cases = [case for case in cases if case.collective != "send"]
    found = failures(cases, device=DEVICE)
    if rank != 1:
        found |= failures(cases[:30], pair, DEVICE)
    assert not distcompat.report().warnings
    return found


@pytest.mark.parametrize("vendor", VENDORS)
def test_random_collectives_layouts_and_ways_to_wait(vendor):
    assert not listing(run(every_call, 3, vendor, deadline=200))


def every_reduction(rank):
    start(rank, "xccl 2.10")
    cases = [
        Case(collective, op, dtype, mode=oracle.MODES[index % 4])
        for collective in ("all_reduce", "reduce_scatter_tensor")
        for index, dtype in enumerate(oracle.DTYPES)
        for op in oracle.ops_for(dtype)
    ]
    return failures(cases, device=DEVICE)


def test_every_op_on_every_dtype():
    assert not listing(run(every_reduction, 2, deadline=200))


def each_path(rank, on):
    start(rank, "xccl 2.10", on=on)
    failed = []
    for path in PATHS:
        try:
            path(rank)
        except (AssertionError, RuntimeError, TypeError, ValueError):
            if on:
                raise
            failed.append(path.__name__)
    return failed


def test_every_call_path_is_repaired():
    assert run(each_path, 2, True, deadline=200) == [[], []]


@pytest.mark.skipif(bool(on_device.REAL_DEVICE), reason="a real backend may not survive them")
def test_every_call_path_fails_without_distcompat():
    assert run(each_path, 2, False) == [[path.__name__ for path in PATHS]] * 2


@pytest.mark.parametrize(("size", "shapes"), [(2, [(2,), (2, 1)]), (4, [(2, 2)])], ids=str)
@on_ranks("size", deadline=200)
def test_fsdp2_matches_a_single_process(rank, size, shapes):
    start(rank, "xccl 2.10", device_set="after init")
    errors = {
        (shape, dtype, factor): error_of(layout, dtype, factor)
        for shape in shapes
        for layout in [layout_of("shard", shape, DEVICE)]
        # With another reduce_dtype, HSDP frees its last buffer early on stock torch too.
        for dtype in (TOLERANCE if len(shape) == 1 else [torch.float32])
        for factor in (None, 3.0)
    }
    assert {key: error for key, error in errors.items() if not error < TOLERANCE[key[1]]} == {}
