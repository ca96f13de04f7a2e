"""Random chains of calls give stock's values, and no race, when some of them are repaired."""

import os

import fakecuda
import fuzzer
import on_device
import on_nccl
import one_worker
import pytest
import ranks
import torch
from vendors import Vendor, healthy

import distcompat

SEEDS = range(int(os.environ.get("FUZZER_PROGRAMS", "150")))


def marked(marks):
    return lambda test: [test := mark(test) for mark in marks][-1]


def results(dialect, seeds, problems=list):
    return fuzzer.run_all(dialect, seeds, problems), distcompat.report().fallback_counts


def check(dialect, fallbacks, run, function, *args, env=None):
    """``run`` starts two ranks, on which ``function`` takes whether distcompat is on, and seeds."""

    def by_rank(on, seeds, **variables):
        found = run(
            function,
            2,
            on,
            seeds,
            *args,
            env={**(env or {}), **variables},
            deadline=120 + len(seeds),
        )
        return zip(*found, strict=True)

    def sound_on_stock(seeds, **variables):
        found, _ = by_rank(False, seeds, **variables)
        return found, [seed for seed in seeds if not any(own[seed][1] for own in found)]

    stock, sound = sound_on_stock(SEEDS)
    ours, (counts, _) = by_rank(True, sound)
    wrong = fuzzer.differences(dialect, stock, ours)
    # A checker misses a race whose first half the host has seen to end, which a lag rules out.
    for lag in ("5", "50", "200") * dialect.has_checker:
        still = sound_on_stock(list(wrong), FAKENCCL_LAG_MS=lag)[1] if wrong else []
        wrong = {seed: wrong[seed] for seed in still}
    print(f"{len(sound)} of {len(SEEDS)} programs are sound on stock torch.")
    assert not wrong, f"{len(wrong)} differ, such as {min(wrong.values(), key=len)}"
    assert len(sound) > len(SEEDS) / 3
    assert all(counts.get(name, 0) > len(SEEDS) / 30 for name in fallbacks), counts


def on_gloo(rank, on, seeds):
    ranks.init(on=on)
    return results(fuzzer.GLOO, seeds)


@ranks.needs_torch(2, 9)
@pytest.mark.parametrize("verify", ["0", "2"])
def test_on_gloo(verify):
    env = {"DISTCOMPAT_VERIFY": verify, "DISTCOMPAT_FORCE": "avg,via_broadcast"}
    check(fuzzer.GLOO, ["avg", "contiguous", "via_broadcast"], ranks.run, on_gloo, env=env)


def with_one_worker(rank, on, seeds, name):
    one_worker.start(name, on)
    return results(fuzzer.ONE_WORKER, seeds)


@ranks.needs_torch(2, 8)
@pytest.mark.parametrize("name", ["mpi", "unlisted"])
def test_on_a_stand_in_with_mpis_order(name):
    check(fuzzer.ONE_WORKER, ["avg", "premul_sum"], ranks.run, with_one_worker, name)


def on_real_nccl(rank, on, seeds, device_set):
    if on:
        os.environ["FAKENCCL_FAULT"] = "zeros type=float16"
    on_nccl.start(rank, on=on, device_set=device_set)
    return results(fuzzer.NCCL, seeds, fakecuda.problems)


@marked(on_nccl.marks)
@pytest.mark.parametrize(
    ("device_set", "verify"),
    [
        ("before init", "0"),
        ("before init", "2"),
        pytest.param("device_id", "0", marks=ranks.needs_torch(2, 6)),
    ],
)
def test_on_real_nccl(device_set, verify):
    env = {"DISTCOMPAT_VERIFY": verify, "DISTCOMPAT_FORCE": "avg,premul_sum"}
    fallbacks = ["avg", "premul_sum", "widen", "as_bytes", "contiguous"]
    check(fuzzer.NCCL, fallbacks, on_nccl.run, on_real_nccl, device_set, env=env)


def faulty(call):
    is_plain = all(tensor.is_contiguous() for tensor in call.tensors)
    is_lacking = call.op in ("AVG", "PREMUL_SUM") or call.dtype is torch.float16 or not is_plain
    if is_lacking and call.method not in ("send", "recv"):
        raise ValueError("This backend lacks that.")
    return healthy(call)


def on_the_accelerator(rank, on, seeds, name, blocks, dialect):
    from accelerator import device

    vendor = Vendor(name, faulty if on else healthy)
    on_device.start(rank, vendor, on=on, orders_sync_calls=False, wait_blocks_host=blocks)
    return results(dialect, seeds, device.problems)


@marked(on_device.simulated)
@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("xccl", False),
        ("ucc", True),
        *(pytest.param("unlisted", blocks, marks=pytest.mark.slow) for blocks in (False, True)),
    ],
)
def test_on_the_test_accelerator_with_xccls_order(name, blocks):
    fallbacks = ["avg", "premul_sum", "widen", "contiguous"]
    dialect = fuzzer.BLOCKING_SIM if blocks else fuzzer.SIM
    check(dialect, fallbacks, on_device.run, on_the_accelerator, name, blocks, dialect)
