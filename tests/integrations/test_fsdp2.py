"""FSDP2's gradients equal a single process's."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import TORCH, captured_log, init, needs_torch, on_ranks, run, run_script
from sharding import TOLERANCE, error_of, layout_of, sharded
from torch import nn

import distcompat

pytestmark = [needs_torch(2, 8), pytest.mark.stacks("2.8", "2.10", "2.16")]


def every_setting(rank, kind, shape):
    init()
    layout = layout_of(kind, shape)
    size = dist.get_world_size()
    factors = dict.fromkeys([None, 1.0, 0.5, 3, float(shape[-1]), float(size), 64.0])
    settings = list(itertools.product(TOLERANCE, factors, (False, True), [None]))
    ways = ("every step", "set_requires_gradient_sync", "set_requires_all_reduce")
    settings += itertools.product((torch.float32, torch.float16), (None, 3.0), (False, True), ways)
    errors = {setting: error_of(layout, *setting) for setting in settings}
    assert not distcompat.report().warnings
    return {key: error for key, error in errors.items() if not error < TOLERANCE[key[0]]}


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("shard", (2,)),
        pytest.param("shard", (3,), marks=[pytest.mark.stacks(), pytest.mark.slow]),
        ("shard", (1,)),
        ("shard", (2, 2)),
        pytest.param("shard", (4, 1), marks=pytest.mark.slow),
        pytest.param("replicate", (2,), marks=needs_torch(2, 9)),
    ],
    ids=str,
)
def test_gradients_equal_a_single_processs(kind, shape):
    size = torch.Size(shape).numel()
    assert run(every_setting, size, kind, shape, deadline=180) == [{}] * size


def one_setting(rank, on, shape, setting):
    init(on=on)
    try:
        return error_of(layout_of("shard", shape), **setting), distcompat.report().fallback_counts
    except Exception as error:
        return str(error), None


def test_stock_gloo_refuses_or_sums_and_the_cure_needs_no_copy():
    stock, _ = run(one_setting, 2, False, (2,), {"factor": 4.0})[0]
    assert stock == pytest.approx(3) if TORCH == (2, 8) else "PREMUL_SUM with Gloo" in stock
    error, counts = run(one_setting, 2, True, (2,), {"factor": 4.0})[0]
    assert error < 1e-5
    assert counts == {"fsdp2_force_sum": 2}


def test_the_default_average_is_left_alone_where_it_is_right():
    stock, _ = run(one_setting, 2, False, (2,), {})[0]
    _, counts = run(one_setting, 2, True, (2,), {})[0]
    assert stock == pytest.approx(1 if TORCH == (2, 8) else 0, abs=1e-5)
    assert bool(counts) == (TORCH == (2, 8))


def test_the_double_division_is_cancelled_exactly_where_stock_has_it():
    setting = {"factor": 4.0, "force_sum": True}
    stock, _ = run(one_setting, 2, False, (2, 1), setting)[0]
    error, counts = run(one_setting, 2, True, (2, 1), setting)[0]
    assert error < 1e-5
    assert ("fsdp2_divide_once" in counts) == (stock > 0.5)
    assert stock > 0.5 or TORCH not in ((2, 10), (2, 13))


def test_the_groups_fallback_serves_when_the_patch_is_skipped():
    env = {"DISTCOMPAT_SKIP": "fsdp2_force_sum"}
    error, counts = run(one_setting, 2, True, (2,), {"factor": 4.0}, env=env)[0]
    assert error < 1e-5
    assert counts == {"premul_sum": 2, "via_all_reduce": 2}


def test_forcing_every_fsdp2_fallback_never_breaks_a_gradient():
    env = {"DISTCOMPAT_FORCE": "fsdp2_force_sum,fsdp2_divide_once"}
    for shape in [(2,), (2, 1)]:
        error, counts = run(one_setting, 2, True, shape, {"factor": 2.0}, env=env)[0]
        assert error < 1e-5
        assert "fsdp2_force_sum" in counts


def clipped_by_a_hook(rank, shape):
    from torch.distributed.fsdp import fully_shard

    init()
    model = fully_shard(nn.Linear(1, 2, bias=False), mesh=layout_of("shard", shape)[1])
    model.set_gradient_divide_factor(4.0)
    seen = []

    def hook(gradients):
        seen.extend(gradients.tolist())
        gradients.clamp_(max=3)

    if rank == 0:
        model.set_all_reduce_hook(hook)
    model(torch.full((1,), 8.0)).sum().backward()
    return set(seen), set(model.weight.grad.to_local().flatten().tolist())


@pytest.mark.parametrize("shape", [(2,), (2, 1)], ids=str)
def test_an_all_reduce_hook_sees_divided_gradients_though_fsdp2_gets_sum(shape):
    assert run(clipped_by_a_hook, 2, shape) == [({(8 + 8) / 4}, {3}), (set(), {4})]


def unknown_internals(rank):
    module = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_collectives"]
    original = module._get_gradient_divide_factors
    module._get_gradient_divide_factors = lambda *renamed: original(*renamed)
    log = captured_log()
    return one_setting(rank, True, (2,), {"factor": 4.0}), log


def test_an_unknown_fsdp2_is_reported_and_served_by_the_groups_fallback():
    (error, counts), log = run(unknown_internals, 2)[0]
    assert error < 1e-5
    assert "premul_sum" in counts
    assert any(level == "WARNING" and "FSDP2" in message for level, message in log)


IMPORTED_LATER = """
import sys, distcompat.auto
import torch.distributed.fsdp._fully_shard._fsdp_collectives as module
assert "distcompat" not in type(module.__loader__).__module__
assert not any(getattr(finder, "_name", "") == module.__name__ for finder in sys.meta_path)
patched = module._get_gradient_divide_factors
distcompat.uninstall()
assert module._get_gradient_divide_factors is patched.__wrapped__
"""


@pytest.mark.slow
def test_fsdp2_is_patched_when_the_user_imports_it():
    ((code, output),) = run_script(["-c", IMPORTED_LATER], 1)
    assert code == 0, output


@on_ranks(2)
def test_an_all_reduce_hook_sees_divided_gradients_where_sum_is_forced(rank):
    """The hook clips, so the scale of what it sees decides the gradient."""
    init()
    found = []
    for shape, factor in (((2,), 4.0), ((2, 1), 4.0), ((1, 2), 4.0), ((2,), 1.0)):
        model = nn.Sequential(nn.Linear(2, 2, bias=False))
        sharded(model, layout_of("shard", shape), torch.float32, factor, force_sum=False)
        model[0].set_all_reduce_hook(lambda gradients: gradients.clamp_(max=5))
        model(torch.tensor([[2.0, 12.0]])).sum().backward()
        found.append(model[0].weight.grad.full_tensor()[0].tolist())
    assert found == [[1, 5], [1, 5], [1, 5], [4, 5]]
