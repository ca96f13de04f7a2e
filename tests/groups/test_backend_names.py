"""A script that names a backend which this build lacks."""

import os
import types

import on_device
import pytest
import standins
import torch
import torch.distributed as dist
from ranks import ROOT, captured_log, init, on_ranks, premul_works, run, run_script

import distcompat
from distcompat.c10d import backend_names, devices

on_a_cpu_build = pytest.mark.skipif(dist.is_nccl_available(), reason="this build has NCCL")
FORCED = {"DISTCOMPAT_FORCE": "other_backend"}


def saying(rank, name, on):
    log, options = captured_log(), types.SimpleNamespace(backend=name)
    try:
        init(name, on=on, pg_options=options)
    except (RuntimeError, AssertionError, ValueError) as error:
        return str(error)
    groups = [None, dist.new_group(backend=name), dist.new_group(backend=f"cpu:gloo,cuda:{name}")]
    warnings = [message for level, message in log if level == "WARNING"]
    count = distcompat.report().fallback_counts["other_backend"]
    return [(dist.get_backend(group), premul_works(group)) for group in groups], warnings, count


@on_a_cpu_build
@pytest.mark.parametrize("name", ["nccl", "xccl", "mpi", "hccl"])
def test_the_machines_backend_takes_its_place_on_request_with_one_warning(name):
    (groups, warnings, count), (_, others, _) = run(saying, 2, name, True, env=FORCED)
    assert groups == [("gloo", True)] * 3 and count == 3
    wanted = [f"distcompat: This build of torch has no {name!r}, so it uses 'gloo' instead."]
    if name != "mpi":  # torch itself drops MPI's.
        wanted.append(f"distcompat: The options that were given for {name!r} are dropped.")
    assert warnings == wanted
    assert not others


@on_a_cpu_build
def test_it_fails_without_distcompat_when_skipped_and_for_a_typing_error():
    assert "NCCL built in" in run(saying, 1, "nccl", False)[0]
    skipped = run(saying, 1, "nccl", True, env={"DISTCOMPAT_SKIP": "other_backend"})
    assert "NCCL built in" in skipped[0]
    assert "ncll" in run(saying, 1, "ncll", True)[0].lower()


def refusals(rank, on):
    """The usual "try nccl, else gloo", and the same for a subgroup."""
    if on:
        distcompat.install()
    found = []
    for name in ("nccl", "xccl", "mpi", "hccl", "cpu:gloo,cuda:nccl"):
        with pytest.raises((RuntimeError, AssertionError, ValueError)) as raised:
            init(name, on=False)
        found.append((raised.type, str(raised.value)))
    init(on=False)
    with pytest.raises(RuntimeError) as raised:
        dist.new_group(backend="nccl")
    dist.all_reduce(total := torch.ones(1))
    assert total == 2
    return [*found, (raised.type, str(raised.value))]


@on_a_cpu_build
def test_with_no_accelerator_torchs_error_stands_with_one_more_line():
    advice = "distcompat: To use 'gloo' in its place, set DISTCOMPAT_FORCE=other_backend."
    wanted = [(kind, f"{text}\n{advice}") for kind, text in run(refusals, 2, False)[0]]
    assert run(refusals, 2, True) == [wanted] * 2


def with_a_device(rank, kind, is_present):
    devices.built_accelerators = lambda: [kind]
    getattr(torch, kind).is_available = lambda: is_present
    try:
        init("nccl")
    except RuntimeError as error:
        return str(error)
    return dist.get_backend()


@on_a_cpu_build
def test_only_an_accelerator_that_is_there_and_that_frameworks_train_on_brings_the_swap():
    assert run(with_a_device, 1, "xpu", True) == ["gloo"]
    assert "NCCL built in" in run(with_a_device, 1, "xpu", False)[0]
    assert "NCCL built in" in run(with_a_device, 1, "mps", True)[0]


def on_a_build(rank, accelerator, has, names):
    devices.built_accelerators = lambda: [accelerator]
    for name in ("nccl", "xccl"):
        setattr(dist.distributed_c10d, f"is_{name}_available", lambda name=name: name in has)
    dist.Backend.backend_capability["xccl"] = ["xpu"]
    return [backend_names.of_this_build(name) for name in names]


@pytest.mark.parametrize(
    ("accelerator", "has", "wanted"),
    [
        ("xpu", ["xccl"], ["xccl", "xccl", "cpu:gloo,xpu:xccl", "cpu:gloo,xpu:xccl"]),
        ("cuda", ["nccl"], ["nccl", "nccl", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl"]),
        ("cuda", [], ["gloo"] * 4),
        ("mps", [], ["gloo"] * 4),
    ],
)
def test_the_choice_on_simulated_builds(accelerator, has, wanted):
    assert run(on_a_build, 1, accelerator, has, ["nccl", "xccl", "cpu:gloo,cuda:nccl", "ucc"]) == [
        wanted
    ]


@pytest.mark.skipif(
    not dist.is_nccl_available() or torch.cuda.is_available(), reason="needs NCCL and no GPU"
)
@pytest.mark.parametrize("name", ["nccl", "xccl"])
@on_ranks(1, env=FORCED)
def test_a_cuda_build_with_no_driver_still_fails(rank, name):
    with pytest.raises((RuntimeError, ValueError), match=r"GPU|CUDA device"):
        init(name)


@on_a_cpu_build
@on_ranks(2)
def test_init_takes_the_device_of_the_backend_that_there_is(rank):
    device = distcompat.init("nccl")
    assert str(device) == "cpu"
    assert dist.get_backend() == "gloo"
    assert dist.get_backend(dist.new_group(backend="nccl")) == "gloo"


def example_on_the_accelerator(rank, own_backend):
    import contextlib
    import io
    import runpy

    from accelerator import backend

    if own_backend:
        backend.register("simccl", standins.Call.run)
    os.environ["LOCAL_RANK"] = str(rank)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / "any_machine.py"), run_name="__main__")
    return output.getvalue()


def losses(output):
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]


@on_a_cpu_build
@on_device.simulated[0]
@on_device.simulated[1]
@pytest.mark.slow
def test_the_example_trains_alike_on_the_cpu_and_on_the_accelerator():
    (code, output), _ = run_script([ROOT / "examples" / "any_machine.py"], 2)
    assert code == 0 and "on cpu with gloo" in output, output
    assert losses(output)[-1] < losses(output)[0] / 10
    for name in ("gloo", "simccl"):
        there = on_device.run(example_on_the_accelerator, 2, name != "gloo")[0]
        assert f"on sim with {name}" in there
        assert losses(there) == pytest.approx(losses(output), abs=1e-4)
