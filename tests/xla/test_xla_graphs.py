"""The graphs that xm emits with distcompat on, and the ways in which a script comes to them."""

import re

import pytest
import replicas
import torch
from on_xla import CROSSED, hlo, on_device, xla
from ranks import ROOT
from replicas import needs_replicas, needs_xla, run, values

import distcompat

pytestmark = pytest.mark.stacks("2.1", "2.9")

WITHOUT_THE_GUARD = {"DISTCOMPAT_SKIP": "xla_token"}


def graphs(rank):
    """A pending graph with a collective in it, from before distcompat has seen a call."""
    import torch_xla

    xm, tensor = xla(), on_device([1.0] * 4) * 3
    pending = torch_xla._XLAC._xla_all_reduce("sum", tensor, 1.0, [], True)
    results = [
        pending,
        xm.all_reduce("sum", tensor),
        xm.all_reduce("max", tensor, 0.5, CROSSED),
        *xm.all_reduce("sum", [tensor + 1, tensor.int()], groups=CROSSED),
        xm.all_gather(tensor, groups=CROSSED),
        *xm.all_gather([tensor, tensor + 2], groups=CROSSED, pin_layout=False),
        xm.reduce_scatter("sum", tensor, 1.0, 0, 2, CROSSED),
        *xm.reduce_scatter("sum", [tensor, tensor + 3], 1.0, 0, 4, pin_layout=False),
        xm.all_to_all(tensor, 0, 0, 2, CROSSED),
        xm.collective_permute(tensor, [[0, 1]]),
        torch.rand(2, device="xla"),
    ]
    return hlo(*results), torch_xla._XLAC._xla_get_rng_seed()


@needs_replicas
def test_what_the_stack_gets_right_has_the_same_hlo_and_the_probe_leaves_no_trace():
    assert run(graphs, 4, env=WITHOUT_THE_GUARD) == run(graphs, 4, on=False)


def neuron(tmp_path, version="2.15.128.0+56dc5a86"):
    (tmp_path / "neuronx_cc-0.dist-info").mkdir()
    (tmp_path / "neuronx_cc-0.dist-info/METADATA").write_text(
        f"Name: neuronx-cc\nVersion: {version}"
    )
    return {"PYTHONPATH": str(tmp_path)}


def expanded(rank):
    xm, tensor = xla(), on_device([1.0] * 6)
    results = [
        xm.all_reduce("sum", tensor, groups=CROSSED),
        xm.collective_permute(tensor, [[0, 1]]),
    ]
    verdict = distcompat.capabilities().verdict("all_reduce", trait="subgroup")
    return hlo(*results), verdict.detail, distcompat.report().warnings


def check_expanded(text, detail, warnings):
    assert detail == "neuron-groups-ignored"
    assert [text.split()[2] for text in warnings] == ["neuron-permute-as-all-reduce"]
    (line,) = re.findall(r".* all-reduce\(.*", text)
    assert "replica_groups={}" in line and "f32[2,6]" in line
    assert " collective-permute(" in text


@needs_replicas
def test_when_graphs_are_only_compiled_the_catalogue_gives_those_of_the_real_run(tmp_path):
    env = neuron(tmp_path)
    real = run(expanded, 4, env=env)
    assert len({text for text, _, _ in real}) == 1
    assert (
        run(expanded, 4, env=env | {"NEURON_EXTRACT_GRAPHS_ONLY": "1"}, threads=False) == real[:1]
    )
    check_expanded(*real[0])


@needs_xla
@replicas.on_replicas(1, threads=False, env={"XLA_ALWAYS_ALLREDUCE": "1"})
def test_a_list_is_one_collective_for_each_dtype(rank):
    import torch_xla

    xm = xla()
    mixed = [
        on_device([[1] * 4] * 2, dtype) for dtype in (torch.float32, torch.int32, torch.float32)
    ]
    outputs = [on_device([[0] * 2] * 2, tensor.dtype) for tensor in mixed]
    with pytest.raises(distcompat.UnsupportedError, match="no meaning"):
        xm.all_reduce("and", mixed[0])
    calls = {
        "scatter": lambda: xm.reduce_scatter("sum", mixed, 1, 1, 2, CROSSED),
        "scatter into": lambda: xm.reduce_scatter("sum", mixed, 1, 1, 2, CROSSED, outputs),
        "scatter buckets": lambda: xm.reduce_scatter_bucketized("sum", mixed, 1, 1, 2, CROSSED),
        "gather": lambda: xm.all_gather(mixed, 1, CROSSED),
        "gather buckets": lambda: xm.all_gather_bucketized(mixed, 1, CROSSED),
    }
    for name, call in calls.items():
        torch_xla._XLAC._set_all_reduce_token(str(mixed[0].device), None)  # It chains the calls.
        results = call()
        assert [t.dtype for t in results] == [t.dtype for t in mixed]
        assert {t.shape for t in results} == {(2, 8) if "gather" in name else (2, 2)}
        lines = re.findall(r".* (?:all-gather|reduce-scatter|all-reduce)\(.*", hlo(*results))
        assert len(lines) == 2, name
        assert all("replica_groups={{0,2},{3,1}}" in line for line in lines)


def stock_lists(rank):
    with pytest.raises((TypeError, AttributeError)):
        xla().reduce_scatter("sum", [on_device([1, 2])], 1, 0, 2, CROSSED)
    assert not hasattr(xla(), "reduce_scatter_bucketized")


@pytest.mark.skipif(replicas.VERSION != "2.1", reason="needs torch_xla 2.1")
def test_torch_xla_2_1_has_no_lists_and_gets_expanded_groups_on_a_bad_compiler(tmp_path):
    run(stock_lists, 1, on=False, threads=False)
    check_expanded(*run(expanded, 4, env=neuron(tmp_path), threads=False)[0])


@needs_xla
@replicas.on_replicas(1, threads=False)
def test_one_replica_keeps_its_scale_and_its_world_size_is_not_cached(rank):
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    xm.collective_permute(on_device([1.0]), [[0, 0]])
    distcompat.report()
    assert vars(xr).get("_WORLD_SIZE") is None, "that would stop later all-reduces"
    scaled = xm.all_reduce("sum", on_device([3.0]), scale=0.5, groups=[[0], [1]])
    assert xm.all_reduce("sum", on_device([1.0]).requires_grad_(), scale=0.5).grad_fn is not None
    patched = xm.all_reduce
    distcompat.uninstall()
    assert xm.all_reduce is patched.__wrapped__
    assert scaled.tolist() == [1.5]
    assert xm.all_reduce("sum", on_device([3.0]), scale=0.5).tolist() == [3]


def imported_earlier(rank):
    import replicas_early

    if replicas._barrier.wait() == 0:
        distcompat.install()
    replicas._barrier.wait()
    tensor = on_device([rank + 1.0])
    from distcompat.xla import fallbacks

    fallbacks._SCRATCH_BYTES = 8
    long = on_device([float(rank)] * 9)
    results = [replicas_early.all_reduce("sum", t, groups=CROSSED) for t in (tensor, long)]
    pieces = hlo(results[1]).count(" all-reduce(")
    return values(*results), pieces > 2


@needs_replicas
def test_a_name_imported_before_distcompat_and_a_tensor_too_large_for_one_piece(tmp_path):
    (tmp_path / "replicas_early.py").write_text("from torch_xla.core.xla_model import all_reduce")
    env = {"PYTHONPATH": str(tmp_path)}
    assert run(imported_earlier, 4, on=False, fault="dropped", env=env)[1] == ([[6], [4] * 9], True)


def compiled(rank):
    xm = xla()
    xm.runtime.world_size()  # Dynamo can trace it only once it is cached.
    plain = torch.compile(lambda t: xm.all_reduce("sum", t * 2), backend="eager", fullgraph=True)
    grouped = torch.compile(lambda t: xm.all_reduce("sum", t * 2, groups=CROSSED), backend="eager")
    return values(*(function(on_device([rank + 1.0])) for function in (plain, grouped)))


@needs_replicas
def test_dynamo_traces_a_plain_all_reduce_and_breaks_for_a_repaired_one():
    assert run(compiled, 4, fault="dropped")[:2] == [[[20], [8]], [[20], [12]]]


def the_example(rank):
    import trainium

    return trainium.sum_in_pairs(rank, 4)


@needs_replicas
def test_the_trainium_example():
    assert run(the_example, 4, fault="dropped", env={"PYTHONPATH": str(ROOT / "examples")}) == [
        1,
        1,
        5,
        5,
    ]


def without_a_probe(rank):
    if rank == 3:
        return None
    xla().all_reduce("sum", on_device([1.0]), groups=CROSSED)
    return distcompat.report().warnings


@needs_replicas
def test_a_thread_that_never_comes_gives_a_warning_and_no_hang():
    (warning,) = run(without_a_probe, 4, env={"DISTCOMPAT_TIMEOUT": "1"})[0]
    assert "no probe ran" in warning
