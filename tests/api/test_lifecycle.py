"""Turning distcompat on and off, in every order that scripts use."""

import os
import weakref
from unittest import mock

import on_device
import pytest
import torch
import torch.distributed as dist
from ranks import init, needs_torch, on_ranks, premul, premul_works, run_script
from torch.distributed import all_reduce, init_process_group
from torchs_state import snapshot
from vendors import VENDORS

import distcompat


def import_first(rank):
    import distcompat.auto  # noqa: F401

    init_process_group("gloo")  # A name from before the import.
    tensor = torch.ones(1)
    all_reduce(tensor, premul(0.5))
    assert tensor.item() == 1


def import_afterwards(rank):
    init(on=False)
    subgroup, in_flight = dist.new_group([1]), torch.ones(1)
    work = dist.all_reduce(in_flight, async_op=True) if rank else None
    import distcompat.auto  # noqa: F401

    (work or dist.all_reduce(in_flight, async_op=True)).wait()
    assert in_flight.item() == 2
    assert premul_works()
    assert rank == 0 or premul_works(subgroup)


def by_device_mesh(rank):
    from torch.distributed.device_mesh import init_device_mesh

    distcompat.install()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    assert distcompat.capabilities(mesh.get_group("a")).supports("all_reduce")
    assert premul_works(mesh.get_group("a"))
    assert premul_works(mesh.get_group("b"))


def with_init_barrier(rank):
    os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
    init()
    assert premul_works(dist.new_group())


@pytest.mark.parametrize(
    "script",
    [
        import_first,
        import_afterwards,
        with_init_barrier,
        pytest.param(by_device_mesh, marks=needs_torch(2, 2)),
    ],
)
@on_ranks(2)
def test_it_works_however_the_group_comes_about(rank, script):
    script(rank)


@on_ranks(2)
def test_each_init_gets_a_probe_of_its_own(rank, tmp_path):
    distcompat.install()
    init(init_method=f"file://{tmp_path}/alone{rank}", rank=0, world_size=1)
    assert distcompat.capabilities().supports("all_reduce", trait="strided")  # With one rank only.
    first = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    assert first() is None
    for attempt in range(2):
        init(init_method=f"file://{tmp_path}/together{attempt}", rank=rank, world_size=2)
        assert not distcompat.capabilities().supports("all_reduce", trait="strided")
        assert premul_works()
        dist.destroy_process_group()


@on_ranks(2, deadline=40)
def test_a_group_can_be_destroyed_while_gloo_still_holds_a_fallbacks_tensors(rank):
    init()
    for _ in range(60):
        group = dist.new_group()
        dist.all_reduce(torch.ones(9, dtype=torch.int16), group=group)
        dist.destroy_process_group(group)
        del group


@on_ranks(2)
def test_uninstall_restores_the_very_same_objects_and_both_are_idempotent(rank):
    init(on=False)
    stock = snapshot()
    for _ in range(2):
        distcompat.install()
        patched = snapshot()
        distcompat.install()
        assert snapshot() == patched != stock
        assert premul_works()
        distcompat.uninstall()
        distcompat.uninstall()
        assert snapshot() == stock
        with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
            premul_works()
    assert not distcompat.report().installed


@pytest.mark.parametrize("theirs_first", [True, False])
@pytest.mark.stack_independent
@on_ranks(2)
def test_another_librarys_wrapper_keeps_working_and_is_never_removed(rank, theirs_first):
    calls = []

    def wrap():
        inner = dist.ProcessGroup.allreduce

        def theirs(self, *args, **kwargs):
            calls.append(1)
            return inner(self, *args, **kwargs)

        dist.ProcessGroup.allreduce = theirs
        return theirs

    theirs = wrap() if theirs_first else None
    init()
    theirs = theirs or wrap()
    calls.clear()
    assert premul_works()
    assert len(calls) == 1
    distcompat.uninstall()
    assert vars(dist.ProcessGroup)["allreduce"] is theirs
    with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
        premul_works()
    distcompat.install()
    assert premul_works()


@on_ranks(2, env={"DISTCOMPAT": "0"})
def test_the_variable_turns_it_off_despite_the_import(rank):
    stock = snapshot()
    import distcompat.auto

    init()
    with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
        premul_works()
    assert snapshot() == stock
    assert distcompat.capabilities().verdict("all_reduce").status == "untested"


@on_ranks(2)
def test_capabilities_without_a_group_get_a_clear_error(rank):
    distcompat.install()
    assert distcompat.report().capabilities == ()
    with pytest.raises(distcompat.DistCompatError, match="init_process_group"):
        distcompat.capabilities()
    init()
    group = dist.new_group([0])
    if rank:
        with pytest.raises(distcompat.DistCompatError, match="not in that group"):
            distcompat.capabilities(group)


@pytest.mark.stack_independent
@on_ranks(2, env={"DISTCOMPAT_FORCE": "gather_fold", "DISTCOMPAT_SKIP": "premul_sum, contiguous"})
def test_a_forced_fallback_runs_and_a_skipped_one_gives_an_error(rank):
    init()
    tensor = torch.tensor([rank + 1])
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    with pytest.raises(distcompat.UnsupportedError, match=r"with Gloo.*DISTCOMPAT_SKIP=contig"):
        premul_works()
    with pytest.raises(distcompat.UnsupportedError, match="non-contiguous"):
        dist.all_reduce(torch.ones(2, 2)[:, 0])
    assert tensor.item() == 2
    assert distcompat.report().fallback_counts["gather_fold"] == 1


SHORT_JOB = """
import sys, distcompat
assert "torch" not in sys.modules
import distcompat.auto, torch.distributed as dist
dist.init_process_group("gloo")
heavy = ("torch.distributed.fsdp", "torch._dynamo", "torch_xla", "intel_extension_for_pytorch")
heavy += ("distcompat.xla.setup", "distcompat.doctor")
assert not [name for name in heavy if name in sys.modules]
"""


@pytest.mark.slow
def test_nothing_heavy_is_imported_and_rank_0_may_exit_with_the_store_at_once():
    for code, output in run_script(["-c", SHORT_JOB], 3):
        assert code == 0, output
        assert "Warning" not in output


@pytest.mark.parametrize("when", ["init", "install and init"])
@on_ranks(2)
def test_a_repair_outlives_a_mock_patch_that_was_active_at_init(rank, when):
    if when == "init":
        distcompat.install()
    real = dist.ProcessGroup.allreduce
    with mock.patch.object(dist.ProcessGroup, "allreduce", lambda *a, **k: real(*a, **k)):
        init()
    assert "ProcessGroup.allreduce" in distcompat.report().patches and premul_works()
    with mock.patch.object(dist.ProcessGroup, "allreduce") as replaced:
        dist.all_reduce(torch.ones(1))
    assert replaced.call_count == 1 and premul_works()
    distcompat.uninstall()
    with pytest.raises(RuntimeError, match="PREMUL_SUM with Gloo"):
        premul_works()


SPIED_ON = """
import gc, distcompat.auto, torch.distributed as dist
from unittest import mock
with mock.patch.object(dist.ProcessGroup, "allreduce", lambda *args: None):
    dist.init_process_group("gloo")
    dist.ProcessGroup.allreduce
gc.collect()
assert "ProcessGroup.allreduce" in distcompat.report().patches
"""


@pytest.mark.slow
def test_setting_a_dropped_patch_again_touches_no_freed_memory():
    ((code, output),) = run_script(["-c", SPIED_ON], 1, env={"PYTHONMALLOC": "debug"})
    assert code == 0, output


OLD_HOOK = """
import sys, distcompat.auto
class OldHook:
    def find_module(self, name, path=None): return None
sys.meta_path.insert(1, OldHook())
import torch.distributed.fsdp._fully_shard._fsdp_collectives as module
assert hasattr(module._get_gradient_divide_factors, "__wrapped__")
"""


@needs_torch(2, 8)
@pytest.mark.slow
def test_an_import_hook_without_find_spec_does_no_harm():
    ((code, output),) = run_script(["-c", OLD_HOOK], 1)
    assert code == 0, output


def device_0(rank):
    from accelerator import backend

    VENDORS["rccl healthy"].register_on_the_accelerator()
    os.environ["LOCAL_RANK"] = "5"
    assert str(distcompat.init(device=0)) == "sim:0"
    assert backend.calls


@pytest.mark.parametrize("function", [pytest.param(device_0, marks=on_device.simulated)])
@on_device.on_ranks(1)
def test_init_takes_device_0_at_its_word(rank, function):
    function(rank)
