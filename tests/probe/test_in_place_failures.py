"""The probe of a user's own group, when it is turned off, fails or sticks."""

import gc
import os
import threading
import time
from datetime import timedelta

import on_device
import pytest
import torch.distributed as dist
from device_paths import plain
from on_device import on_it, on_ranks, run, start
from oracle import Case, failures
from ranks import captured_log, init, launchers_store
from vendors import VENDORS, Vendor, doubles_floats, healthy

import distcompat

pytestmark = on_device.simulated


@pytest.mark.parametrize("off_on", [(0, 1), (1,)])
@on_ranks(2)
def test_the_switch_on_any_rank_leaves_everything_to_the_catalogue(rank, off_on):
    from accelerator import backend

    if rank in off_on:
        os.environ["DISTCOMPAT_PROBE"] = "0"
    start(rank, "xccl integer min")
    found = failures(
        [Case("all_reduce", "MIN", "int64"), Case("reduce", "PREMUL_SUM")], None, "sim"
    )
    verdict = distcompat.capabilities().verdict("all_reduce")
    assert found == {}
    assert len(backend.calls) == 2
    assert verdict.status == "untested"
    assert len(distcompat.report().warnings) == 2 - len(off_on)


def cannot_connect(rank):
    from accelerator import backend

    def behave(call):
        raise RuntimeError("ncclInvalidUsage: Duplicate GPU detected")

    start(rank, Vendor("nccl", behave))
    calls = len(backend.calls)
    with pytest.raises(RuntimeError, match="Duplicate GPU") as caught:
        plain(rank)
    return calls, type(caught.value), distcompat.report().warnings


def test_a_probe_whose_calls_all_fail_warns_with_the_backends_own_error():
    for calls, kind, (warning,) in run(cannot_connect, 2):
        assert calls == 4 and kind is RuntimeError
        assert "Duplicate GPU detected" in warning


def without_float64(rank, name):
    from accelerator import device

    device.extension.configure(8, rank == 0)
    start(rank, Vendor(name, doubles_floats))
    found = distcompat.capabilities()
    verdicts = [
        found.verdict("all_reduce", "SUM", d).status for d in ("float32", "float64", "int32")
    ]
    return plain(rank), verdicts, distcompat.report().warnings


@pytest.mark.parametrize("name", ["nccl", "unlisted"])
def test_a_dtype_that_a_device_cannot_hold_costs_only_its_own_trials(name):
    for is_right, (float32, float64, int32), warnings in run(without_float64, 2, name):
        assert is_right and not warnings
        assert (float32, int32) == ("wrong", "native") and float64 != "native"


@on_ranks(2, deadline=40)
def test_a_probe_that_sticks_raises_on_every_rank_and_the_group_is_not_used_again(rank):
    def behave(call):
        if call.op == "MIN" and rank == 1:
            threading.Event().wait()
        return healthy(call)

    start(rank, Vendor("nccl", behave), device_set="after init", timeout=timedelta(seconds=3))
    for _ in range(2):
        with pytest.raises(distcompat.MissingRanksError, match="DISTCOMPAT_PROBE=0"):
            plain(rank)


def fails_on_one_rank(rank, where):
    from distcompat.probe import in_place, ordinary

    def fail(*args):
        raise KeyError("no such thing")

    if rank == 1:
        owner = in_place.Target if where == "case" else ordinary
        setattr(owner, where, fail)
    start(rank, "xccl 2.10", device_set="after init")
    found = failures([Case("all_reduce", "PREMUL_SUM"), Case("broadcast")], device="sim")
    return found, distcompat.capabilities().to_dict(), len(distcompat.report().warnings)


@pytest.mark.parametrize("where", ["case", "conclude", "checks"])
def test_after_an_error_on_one_rank_all_follow_the_catalogues_plan(where):
    first, second = run(fails_on_one_rank, 2, where)
    assert first[1]["backends"] == second[1]["backends"]
    assert first[::2] == second[::2] == ({}, 1)


def on_a_store_of_rank_0s(rank, size):
    VENDORS["rccl healthy"].register_on_the_accelerator()
    on_device.set_device(rank)
    launcher = launchers_store()
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        launcher.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(launcher.get("port")))
    init("nccl", store=store, rank=rank, world_size=size)


@on_ranks(3)
def test_a_connected_subgroup_needs_no_store_for_its_probe(rank):
    launcher, log = launchers_store(), captured_log()
    on_a_store_of_rank_0s(rank, 3)
    group = dist.new_group([1, 2])
    if rank:
        dist.barrier(group, device_ids=[rank])
    dist.barrier(device_ids=[rank])
    if rank == 0:
        dist.destroy_process_group()
        gc.collect()
        launcher.set("gone", "")
        return
    launcher.wait(["gone"])
    dist.all_reduce(tensor := on_it([1.0]), group=group)
    verdict = distcompat.capabilities(group).verdict("all_reduce")
    assert tensor.item() == 2
    assert verdict.evidence == "tried"
    assert [text for level, text in log if level == "WARNING"] == []


@on_ranks(2)
def test_two_threads_may_probe_two_groups_in_any_order(rank):
    on_a_store_of_rank_0s(rank, 2)
    groups, tensors = [dist.new_group([0, 1]) for _ in range(2)], [on_it([1.0]), on_it([2.0])]
    for group in groups:
        dist.barrier(group, device_ids=[rank])

    def use(index):
        on_device.set_device(rank)
        dist.all_reduce(tensors[index], group=groups[index])

    second = threading.Thread(target=use, args=(1,))
    if rank:
        second.start()
        time.sleep(0.3)  # It is now waiting for rank 0, which is waiting for this thread.
    use(0)
    second.join() if rank else use(1)
    assert [tensor.item() for tensor in tensors] == [2, 4]
