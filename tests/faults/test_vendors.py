"""XCCL, ccl and RCCL, simulated: each fault shows without distcompat, and not with it."""

import os
import sys
from types import SimpleNamespace

import on_device
import oracle
import pytest
import standins
import torch
import torch.distributed as dist
from oracle import Case, failures, listing
from ranks import TORCH, captured_log, init, on_hosts, on_ranks, premul, premul_works, run
from sharding import TOLERANCE, error_of, layout_of
from vendors import VENDORS, Vendor, healthy, xccl_2_10

import distcompat

one_stack = pytest.mark.stack_independent


def simulated(test):
    for mark in on_device.simulated:
        test = mark(test)
    return test


def trained(rank, name, setting):
    """Without distcompat, with the catalogue alone, and with the probe too."""
    on_device.start(rank, name, on=False)
    results = []
    for mode in ("stock", "unprobed", "probed"):
        os.environ["DISTCOMPAT_PROBE"] = str(int(mode == "probed"))
        if mode != "stock":
            distcompat.install()
        try:
            results.append(error_of(layout_of("shard", (2,), "sim"), **setting))
        except Exception as error:
            results.append(str(error))
            torch.sim.synchronize()
        results.append(set(distcompat.report().fallback_counts))
        distcompat.uninstall()
    return results


@simulated
@pytest.mark.parametrize(
    ("name", "setting", "error"),
    [
        ("xccl 2.10", {"factor": 1.0}, "Cannot use ReduceOp.PREMUL_SUM with XCCL"),
        ("xccl 2.11 across nodes", {"factor": 1.0}, "not supported for scale-out path"),
        ("xccl scheduler path", {}, "not supported for the scheduler path"),
        ("xccl divides twice", {"width": 10}, None),
        ("ccl on xpu", {"factor": 1.0}, "Cannot use ReduceOp.UNKNOWN with XPU"),
        ("ccl on cpu", {}, "map::at"),
        ("rccl direct", {}, None),
        ("ucc", {"factor": 1.0}, "Not supported ReduceOp for UCC"),
    ],
)
def test_fsdp2_fails_or_drifts_on_stock_and_matches_one_process_with_distcompat(
    name, setting, error
):
    for stock, _, *repaired in on_device.run(trained, 2, name, setting):
        assert error in stock if error else stock > 0.2
        assert max(repaired[::2]) < TOLERANCE[setting.get("dtype", torch.float32)]
        assert repaired[1::2] == [{"fsdp2_force_sum"}] * 2


def every_kind_of_call(rank, name, probed):
    os.environ["DISTCOMPAT_PROBE"] = str(int(probed))
    on_device.start(rank, name)
    cases = [
        Case(collective, op, dtype, shape)
        for collective in oracle.REDUCTIONS
        for op, dtype in [
            *((op, dtype) for op in ("AVG", "PREMUL_SUM") for dtype in ("float32", "bfloat16")),
            *(("BXOR", "int32"), ("BAND", "bool"), ("SUM", "float8_e5m2fnuz")),
            *(("MAX", "int16"), ("MIN", "int64"), ("SUM", "bool")),
        ]
        for shape in [(4,), (30,)]
    ]
    cases += [
        Case(collective, shape=(3, 2), layouts=("transposed", "strided", "contiguous"))
        for collective in ("broadcast", "all_gather_into_tensor", "gather", "scatter")
    ]
    if probed:
        cases += oracle.random_cases(6, 50)
    return failures(cases, device="sim")


@simulated
@pytest.mark.parametrize(
    ("name", "probed"),
    [
        (name, probed)
        for name in VENDORS
        for probed in (True, False)
        if "tail" not in name and "unlisted" not in name
    ],
)
def test_collectives_are_right_with_the_probe_and_with_the_catalogue_alone(name, probed):
    assert not listing(on_device.run(every_kind_of_call, 2, name, probed))


def integer_min(rank, on):
    on_device.start(rank, "xccl integer min", on=on, device_set="after init")
    dist.all_reduce(tensor := torch.tensor([5 + rank], device="sim"), dist.ReduceOp.MIN)
    return tensor.item()


@simulated
def test_xccls_integer_min_is_right_with_a_device_set_after_init():
    assert on_device.run(integer_min, 2, False) == [11, 11]
    assert on_device.run(integer_min, 2, True) == [5, 5]


@one_stack
@on_ranks(4)
def test_oneccls_first_call_is_on_the_whole_group(rank):
    sizes = []

    def behave(call):
        sizes.append(call.group.size())
        return healthy(call)

    Vendor("ccl", behave).register()
    init("ccl")
    assert set(sizes) == {4}


def input_afterwards(rank, on):
    on_device.start(rank, "xccl 2.12", on=on)
    whole, part = torch.ones(4, device="sim"), torch.empty(2, device="sim")
    dist.reduce_scatter_tensor(part, whole, premul(3.0))
    return part.tolist(), whole.tolist()


@simulated
def test_xccls_own_emulation_no_longer_scales_the_input():
    assert on_device.run(input_afterwards, 2, False)[0] == ([6, 6], [3] * 4)
    assert on_device.run(input_afterwards, 2, True)[0] == ([6, 6], [1] * 4)


def alone(rank, name, on):
    on_device.start(rank, name, on=on)
    groups = [dist.new_group([member]) for member in range(dist.get_world_size())]
    cases = [
        Case("reduce_scatter_tensor", "AVG", "float32", (4097,)),
        Case("reduce_scatter", "AVG", "bfloat16", (8193,)),
        Case("all_reduce", "PREMUL_SUM", "float64", (2049,)),
    ]
    failed = len(failures(cases, groups[rank], "sim"))
    if on and dist.get_world_size() > 1:
        assert distcompat.capabilities().supports("all_reduce", "PREMUL_SUM")
    return failed


@simulated
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", [name for name in VENDORS if "one-rank tail" in name])
def test_a_group_of_one_rank_gets_its_tail_written(name, size):
    assert on_device.run(alone, size, name, False) == [3] * size
    assert on_device.run(alone, size, name, True) == [0] * size


def on_the_cpu(name, on=True, **keywords):
    VENDORS[name].register(**keywords)
    init(VENDORS[name].backend, on=on)


def warnings_at_init(rank, root, nodes, device):
    os.environ["CCL_ROOT"] = str(root)
    if nodes == "by host name":
        on_hosts(rank, 1)
    elif nodes == "by launcher":
        os.environ["LOCAL_WORLD_SIZE"] = "1"
    log = captured_log()
    index = rank if device == "set" else 0
    torch.xpu = SimpleNamespace(is_initialized=lambda: bool(device), current_device=lambda: index)
    os.environ["DISTCOMPAT_PROBE"] = "0"  # The stand-in has no XPU to run trials on.
    on_the_cpu("xccl 2.10", devices=["cpu", "xpu"])
    dist.new_group()
    return [text for level, text in log if level == "WARNING"]


@one_stack
@pytest.mark.parametrize(
    ("oneccl", "nodes", "device", "faults"),
    [
        ("2021.16", "by host name", "set", ["oneccl-multinode-fsdp2-hang"]),
        ("2021.15.2", "by launcher", "set", ["oneccl-multinode-fsdp2-hang"]),
        ("2021.17", "by host name", "set", []),
        ("unreadable", "by host name", "set", []),
        ("2021.16", None, "set", []),
        ("2021.17", None, None, ["xccl-device-not-set"]),
        ("2021.17", None, "0 on every rank", ["xccl-device-not-set"]),
    ],
)
def test_rank_0_warns_once_of_each_known_hang(tmp_path, oneccl, nodes, device, faults):
    (tmp_path / oneccl).mkdir()
    first, second = run(warnings_at_init, 2, tmp_path / oneccl, nodes, device)
    assert [text.split()[3] for text in first] == faults
    assert all(oneccl in text for text in first if "multinode" in text)
    assert second == []


def mesh_with_device_id(rank, on):
    from torch.distributed.device_mesh import init_device_mesh

    on_the_cpu("xccl 2.10", on=on)
    dist.group.WORLD.bound_device_id = torch.device("xpu", 0)
    no_splitting = SimpleNamespace(supports_splitting=False)
    type(dist.group.WORLD)._get_backend = lambda self, device: no_splitting
    torch.accelerator.is_available = lambda: True
    try:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    except RuntimeError as error:
        return str(error)
    groups = [mesh.get_group(name) for name in ("outer", "inner")]
    assert all(map(premul_works, groups))
    return [dist.get_process_group_ranks(group) for group in groups]


@pytest.mark.skipif(TORCH != (2, 13), reason="the other stacks split only on CUDA, or ask first")
def test_a_mesh_with_device_id_is_built_where_splitting_is_refused():
    assert "does not support splitting" in run(mesh_with_device_id, 4, False)[0]
    assert run(mesh_with_device_id, 4, True) == [
        [[rank % 2, rank % 2 + 2], [rank // 2 * 2, rank // 2 * 2 + 1]] for rank in range(4)
    ]


def asks_for(rank, asked, present, on=True, is_forced=True):
    log = captured_log()
    if is_forced:  # These ranks have no accelerator.
        os.environ["DISTCOMPAT_FORCE"] = "other_backend"
    for name in present:
        Vendor(name, xccl_2_10 if name == "xccl" else healthy, str(torch.__version__)).register()
    try:
        init(asked, on=on)
    except (AssertionError, RuntimeError, ValueError) as error:
        return type(error), [text for _, text in log]
    assert premul_works(dist.new_group(backend=asked))
    words = ("so the group uses", "cannot be used")
    return dist.get_backend(), [text for _, text in log if any(one in text for one in words)]


def without_bindings(function):
    has_them = "oneccl-bind-pt" in distcompat.report().versions
    return pytest.mark.skipif(has_them, reason="this stack has the real ccl")(function)


@without_bindings
@pytest.mark.parametrize(
    ("asked", "present", "used"),
    [
        ("ccl", ["xccl"], "xccl"),
        ("XCCL", ["ccl"], "ccl"),
        ("cpu:ccl", ["xccl"], "cpu:xccl"),
        ("ccl", ["ccl", "xccl"], "ccl"),
    ],
)
def test_ccl_and_xccl_stand_in_for_each_other(asked, present, used):
    (first, log), (second, silence) = run(asks_for, 2, asked, present)
    assert (first, second, silence) == (used, used, [])
    assert len(log) == (used != asked)


@one_stack
@without_bindings
def test_the_missing_name_fails_without_distcompat_and_with_neither_the_builds_own_is_used():
    assert issubclass(run(asks_for, 1, "ccl", ["xccl"], False)[0][0], Exception)
    assert issubclass(run(asks_for, 1, "xccl", ["ccl"], True, False)[0][0], Exception)
    assert run(asks_for, 1, "ccl", [])[0][0] == "gloo"


BINDINGS = {
    "working": "import vendors; vendors.Vendor('ccl', vendors.healthy).register()",
    "exiting": "raise SystemExit(127)",
    "with a mismatched IPEX": "import os; os.exit(127)",
}


def with_bindings(rank, folder):
    sys.path.insert(0, str(folder))
    return asks_for(rank, "xccl", [])


@one_stack
@without_bindings
@pytest.mark.parametrize("kind", [*BINDINGS, "of another release"])
def test_the_bindings_are_imported_for_a_script_that_needs_them_and_cannot_end_it(tmp_path, kind):
    package = tmp_path / "oneccl_bindings_for_pytorch"
    package.mkdir()
    (package / "__init__.py").write_text(BINDINGS.get(kind, "import os; os.abort()"))
    version = torch.__version__ if kind in BINDINGS else "1.13.0+cpu"
    (package / "version.py").write_text(f"__version__ = '{version}'")
    ((outcome, (message,)),) = run(with_bindings, 1, tmp_path)
    if kind == "working":
        assert outcome == "ccl"
    else:
        assert outcome == "gloo"
        assert "oneccl_bindings_for_pytorch cannot be used" in message


def only_xpu(rank):
    from distcompat.c10d import intel

    standins.register("xccl", devices=["xpu"])
    said = []
    return [intel.existing(name, said.append) for name in ("cpu:ccl,xpu:ccl", "ccl", "gloo")], said


@one_stack
@without_bindings
def test_cpu_tensors_go_to_gloo_where_xccl_takes_none():
    ((names, said),) = run(only_xpu, 1)
    assert names == ["cpu:gloo,xpu:xccl", "xccl", "gloo"]
    assert not said
