"""The real NCCL, RCCL, XCCL and ccl. Each skips, with the reason, where it cannot run.

hardware.py runs them, and narrows them to one backend. gloo goes through the same code, so that
these tests are themselves run on every machine.
"""

import importlib
import os
import subprocess
import sys

import gaps
import on_device
import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Case, failures, listing
from ranks import ROOT, TORCH, init, premul, run, share_one_gpu
from sharding import TOLERANCE, error_of, layout_of

import distcompat
from distcompat.api import install

TARGETS = [
    pytest.param(("gloo", "cpu"), marks=[pytest.mark.stack_independent, pytest.mark.slow]),
    ("ccl", "cpu"),
    ("nccl", "cuda"),
    ("xccl", "xpu"),
    ("ccl", "xpu"),
]
if on_device.REAL_DEVICE:
    TARGETS = [(on_device.REAL_BACKEND, on_device.REAL_DEVICE)]


def load(backend):
    if backend == "ccl":
        importlib.import_module("oneccl_bindings_for_pytorch")


def available(rank, backend, device):
    """How many ranks can run, or why none can. Asked in a child, as it starts the driver."""
    try:
        load(backend)
    except (Exception, SystemExit) as error:
        return f"oneccl_bindings_for_pytorch does not import: {error!r}"
    if device != "cpu" and not (hasattr(torch, device) and getattr(torch, device).is_available()):
        return f"needs a {device} device"
    if backend != "ccl" and not getattr(dist, f"is_{backend}_available", bool)():
        return f"this torch was built without {backend}"
    if device == "cpu":
        return 4  # So that one rank is not among those that probe gloo.
    count = min(4, getattr(torch, device).device_count())
    return max(2, count) if device == "cuda" else count  # Ranks can share one of those.


@pytest.fixture(scope="module", params=TARGETS, ids=" on ".join)
def target(request):
    (size,) = run(available, 1, *request.param)
    if isinstance(size, str):
        pytest.skip(size)
    return *request.param, size


def start(rank, backend, device, how="before init"):
    load(backend)
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"]}
    set_device = getattr(torch, device).set_device if device != "cpu" else int
    index = rank if device == "cpu" else rank % getattr(torch, device).device_count()
    share_one_gpu(rank)
    if how == "before init":
        set_device(index)
    bound = {"device_id": torch.device(device, index)} if how == "device_id" else {}
    init(backend, **bound)
    set_device(index)


def on(target, function, *args):
    backend, device, size = target
    return run(function, size, backend, device, *args, deadline=600)


def every_call(rank, backend, device, thorough):
    install.turn_on(thorough)
    start(rank, backend, device)
    assert not distcompat.report().warnings
    cases = [
        Case(collective, op, dtype, (33,))
        for collective in oracle.REDUCTIONS
        for dtype in oracle.DTYPES
        for op in oracle.ops_for(dtype)
    ]
    # These have no send or recv, and nothing can stand in for them.
    sends = (backend, device) not in (("ccl", "cpu"), ("gloo", "cuda"))
    cases += [case for case in oracle.random_cases(7, 500) if sends or case.collective != "send"]
    return failures(cases, device=device)


@pytest.mark.parametrize("thorough", [False, True], ids=["lean probe", "full probe"])
@pytest.mark.slow
def test_every_collective_op_and_dtype(target, thorough):
    assert not listing(on(target, every_call, thorough))


def test_the_full_probe_finds_exactly_the_committed_gaps(target):
    backend, device, _ = target
    if device != "cpu" or not gaps.list_path(backend).exists():
        pytest.skip("there is no list of this stack's gaps")
    found = run(gaps.probed, 3, True, ("refused", "wrong"), backend)
    assert found == [gaps.read(gaps.list_path(backend))] * 3


def known_faults(rank, backend, device, how):
    start(rank, backend, device, how)
    cases = [
        Case(collective, op, dtype, (length,))
        for collective in ("all_reduce", "reduce_scatter_tensor")
        for op in ("AVG", "PREMUL_SUM")
        for dtype, lengths in [("float32", (1, 30, 4097)), ("bfloat16", (2, 8193))]
        for length in lengths
    ]
    cases += [Case("all_reduce", "BXOR", "int16"), Case("gather", layouts=("strided",))]
    alone = [dist.new_group([member]) for member in range(dist.get_world_size())][rank]
    return failures(cases, None, device) | failures(cases, alone, device)


@pytest.mark.parametrize("how", ["before init", "after init", "device_id"])
def test_the_known_faults_however_the_device_is_chosen(target, how):
    if how != "before init" and (target[1] == "cpu" or TORCH < (2, 3)):
        pytest.skip("needs an accelerator and torch 2.3")
    if (how, target[0]) == ("device_id", "gloo"):
        pytest.skip("stock torch then tries to split gloo as it does NCCL, and raises")
    if (how, target[1]) == ("after init", "xpu"):
        pytest.skip("this hangs: xccl-device-not-set")
    assert not listing(on(target, known_faults, how))


def gradients(rank, backend, device):
    start(rank, backend, device, "before init" if device == "cpu" else "device_id")
    size = dist.get_world_size()
    errors = {
        (shape, dtype, factor): error_of(layout, dtype, factor)
        for shape in [(size,), (size, 1), (1, size)]
        for layout in [layout_of("shard", shape, device)]
        for dtype in TOLERANCE
        for factor in (None, 1.0, 3.0)
    }
    return {key: error for key, error in errors.items() if not error < TOLERANCE[key[1]]}


def test_fsdp2_matches_a_single_process(target):
    if TORCH < (2, 8):
        pytest.skip("needs torch 2.8")
    assert on(target, gradients) == [{}] * target[2]


def repaired_calls(source, is_async):
    """From one tensor of small integers, three results that each need a fallback on a GPU."""
    shorts, bits = source.to(torch.int16), source.to(torch.int32)
    column = torch.stack([source, source], 1).to(torch.bfloat16)[:, 0]
    works = [
        dist.all_reduce(shorts, async_op=is_async),
        dist.all_reduce(bits, dist.ReduceOp.BOR, async_op=is_async),
        dist.all_reduce(column, premul(2.0), async_op=is_async),
    ]
    if is_async:
        for work in works:
            work.wait()
    return torch.stack([shorts.float(), bits.float(), column.float()])


def right(value):
    size = dist.get_world_size()
    return [[value * size], [value], [2 * value * size]]


def behind_slow_work(rank, backend, device):
    """A step on the wrong stream would read the input before the slow kernels have written it."""
    start(rank, backend, device)
    module = getattr(torch, device)
    for value, is_async in [(1, True), (2, False), (3, True)]:
        with module.stream(module.Stream()):
            slow = torch.eye(2048 if device != "cpu" else 2, device=device)
            for _ in range(50):
                slow = slow @ slow
            result = repaired_calls(slow[0, :1] * value, is_async)
            assert result.tolist() == right(value)


def test_fallbacks_keep_the_order_of_the_callers_stream(target):
    on(target, behind_slow_work)


def captured(rank, backend, device, is_async):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    start(rank, backend, device)
    source, graph = torch.ones(1, device=device), torch.cuda.CUDAGraph()
    repaired_calls(source, is_async)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = repaired_calls(source, is_async)
    for value in (2, 5):
        source.fill_(value)
        graph.replay()
        assert result.tolist() == right(value)


@pytest.mark.parametrize("is_async", [False, True])
def test_fallbacks_can_be_captured_in_a_cuda_graph(target, is_async):
    if target[:2] != ("nccl", "cuda"):
        pytest.skip("needs NCCL")
    on(target, captured, is_async)


@pytest.mark.stack_independent
@pytest.mark.skipif(bool(on_device.REAL_DEVICE), reason="this is that command")
@pytest.mark.slow
def test_the_one_command_writes_one_report(tmp_path):
    command = [
        sys.executable,
        ROOT / "tests" / "hardware.py",
        "gloo:cpu",
        "--",
        "-k",
        "every_op_on",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    (report,) = tmp_path.iterdir()
    assert done.returncode == 0, report.read_text()
    assert "Capabilities of gloo" in report.read_text() and "1 passed" in report.read_text()
