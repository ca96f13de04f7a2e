"""The probe on torch's real ProcessGroupNCCL: what it costs the device, and what it finds."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import fakecuda
import on_nccl
import pytest
import torch
import torch.distributed as dist
from on_nccl import on_ranks, run, start
from oracle import Case, failures
from ranks import ROOT, TORCH, needs_torch, on_hosts

import distcompat
from distcompat.plan import gaps

pytestmark = on_nccl.marks


def first_call(group=None):
    """Return what the mock counts during an all-reduce."""
    tensor, before = torch.ones(4, device="cuda"), fakecuda.counts()
    dist.all_reduce(tensor, group=group)
    return fakecuda.counts() - before


def costs(rank, device_set):
    start(rank, device_set=device_set)
    first_call()
    at_the_start = fakecuda.counts()
    assert fakecuda.host_syncs(at_the_start) <= 30
    assert 50 < at_the_start["nccl.launches"] <= 100
    assert at_the_start["nccl.comm.init"] == 1
    # Of a new shape, of one that only rank 1 knows, and of one that all know.
    for members, most in (([0, 1], 30), ([1, 2], 4), ([0, 2], 4), ([0, 1, 2], 4)):
        group = dist.new_group(members)
        if rank in members:
            counts = first_call(group)
            assert fakecuda.host_syncs(counts) <= most
            assert (fakecuda.nccl_calls(counts) > 50) == (most == 30)
            again = first_call(group)
            assert (fakecuda.host_syncs(again), fakecuda.nccl_calls(again)) == (0, 1)


@pytest.mark.parametrize(
    "device_set", ["before init", "after init", pytest.param("device_id", marks=needs_torch(2, 6))]
)
def test_the_host_waits_at_most_30_times_at_the_start_and_4_for_a_known_shape(device_set):
    run(costs, 3, device_set)


@on_ranks(2)
def test_it_works_where_syncs_are_forbidden(rank):
    torch.cuda.set_device(rank)
    tensors = [torch.ones(2, device="cuda", dtype=dtype) for dtype in (torch.float32, torch.int16)]
    torch.cuda.set_sync_debug_mode("error")
    start(rank)
    groups = [None, dist.new_group([0, 1]), dist.new_group([rank], use_local_synchronization=True)]
    for group in groups:
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    with pytest.raises(RuntimeError, match="synchronizing"):
        tensors[0].cpu()
    torch.cuda.set_sync_debug_mode("default")
    assert [tensor.tolist() for tensor in tensors] == [[4, 4]] * 2
    assert all(distcompat.capabilities(group).supports("all_reduce") for group in groups)
    assert not distcompat.report().warnings


def never_sets_a_device(rank):
    """Every thread of this script, the main one too, stays on device 0."""
    tensor = torch.ones(2, dtype=torch.int16, device=torch.device("cuda", rank))
    distcompat.install(verify=1)
    dist.init_process_group("nccl")
    for each in (tensor, torch.ones(2)):
        dist.all_reduce(each)
        dist.all_reduce(each, async_op=True).wait()
        assert each.tolist() == [4, 4]
    distcompat.check()


def from_another_thread(rank):
    start(rank)
    on_the_host = torch.ones(1)
    dist.all_reduce(on_the_host, async_op=True).get_future().wait()
    (dist.irecv if rank else dist.isend)(on_the_host, 1 - rank).get_future().wait()
    assert on_the_host.item() == 2


def test_no_thread_opens_a_context_on_another_ranks_gpu():
    run(from_another_thread, 2)
    run(never_sets_a_device, 2, shared=[0] if TORCH < (2, 2) else [])


@on_ranks(2)
def test_a_gloo_group_beside_nccl_leaves_the_gpu_alone(rank):
    start(rank)
    before = fakecuda.counts()
    dist.all_reduce(torch.ones(1, dtype=torch.int16), group=dist.new_group(backend="gloo"))
    assert fakecuda.host_syncs(fakecuda.counts() - before) == 0


def on_a_faulty_subgroup(rank, on):
    start(rank, on=on, device_set="after init")
    group = dist.new_group([0, 2])
    cases = [Case("all_gather_into_tensor", None, "uint8"), Case("all_reduce", "SUM", "int32")]
    cases.append(Case("all_reduce", "MAX"))
    found = failures(cases, group, "cuda") if rank != 1 else {}
    assert not distcompat.report().warnings
    return len(found)


@pytest.mark.parametrize(
    "fault",
    [
        "zeros call=AllGather",
        "zeros call=Broadcast rank=2",
        "zeros type=int32 rank=2",
        "sum op=max",
    ],
)
def test_a_subgroup_agrees_and_is_repaired_though_one_of_its_collectives_is_wrong(fault):
    env = {"FAKENCCL_FAULT": fault}
    assert run(on_a_faulty_subgroup, 3, True, env=env) == [0, 0, 0]
    if "Broadcast" not in fault:  # The cases have none, but a fallback might.
        assert any(run(on_a_faulty_subgroup, 3, False, env=env))


@on_ranks(2)
def test_a_verdict_says_how_it_is_known(rank):
    start(rank)
    found = distcompat.capabilities()
    assert str(found.verdict("all_reduce", "SUM")) == "native (tried)"
    assert found.verdict("reduce", "BOR", "int8").detail == "nccl-no-bitwise-ops"
    assert str(found.verdict("gather")) == "untested"


@needs_torch(2, 8)
@pytest.mark.parametrize(
    ("variables", "faults"),
    [({}, ["nccl-gh200-ll128"]), ({"NCCL_LL128_C2C": "0"}, []), ({"NCCL_PROTO": "^LL128"}, [])],
)
@on_ranks(2)
def test_a_fault_of_the_hardware_is_warned_of_once_the_device_is_known(rank, variables, faults):
    os.environ |= variables
    on_hosts(rank, 1)
    properties = SimpleNamespace(name="NVIDIA GH200", major=9, minor=0)
    torch.cuda.get_device_properties = lambda _: properties
    start(rank, device_set="after init")
    first_call()
    assert [text.split()[2] for text in distcompat.report().warnings] == faults


def python(*arguments, **keywords):
    command = [sys.executable, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=500, **keywords)


def test_the_doctor_says_nothing_false_of_a_healthy_nccl():
    arguments = ["--json", "--max-size", "28", "--repeats", "1", "--local", "--devices", "3"]
    env = os.environ | {"FAKECUDA_DEVICES": "3"}
    done = python("-m", "distcompat", "doctor", *arguments, env=env)
    assert done.returncode == 0, done.stdout
    report = json.loads(done.stdout)
    assert report["sweep"]["ranks"] == 3
    assert {"name": "probe", "status": "passed", "detail": ""} in report["checks"]
    assert "nccl-gh200-ll128" not in [finding["id"] for finding in report["findings"]]
    (backend,) = report["capabilities"][0]["backends"]
    topics = [name for _, text in gaps.summary(backend["verdicts"]) for name in text.split(", ")]
    assert "int16" in topics or "integers" in topics
    assert not {"all_reduce_coalesced", "reduce_scatter_tensor_coalesced"} & set(topics)


@needs_torch(2, 16)
def test_the_command_for_real_hardware_passes(tmp_path):
    complaints = tmp_path / "complaints"
    env = os.environ | {"FAKECUDA_DEVICES": "3", "FAKECUDA_LOG": str(complaints)}
    done = python(ROOT / "tests" / "hardware.py", "nccl:cuda", cwd=tmp_path, env=env)
    assert done.returncode == 0, (tmp_path / "hardware-report.md").read_text()
    assert not complaints.exists(), complaints.read_text()
