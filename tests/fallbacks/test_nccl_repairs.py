"""What torch's real ProcessGroupNCCL, and gloo with CUDA tensors, refuse or get wrong."""

import time

import on_nccl
import oracle
import pytest
import torch
import torch.distributed as dist
from on_nccl import on_ranks, run, start
from oracle import Case, failures, listing
from ranks import TORCH, needs_torch
from sharding import error_of, layout_of

import distcompat

pytestmark = on_nccl.marks

FLOAT8 = [name for name in oracle.MOVABLE if name.startswith(("float8", "float4"))]
GLOOS_OWN = [0] if TORCH < (2, 16) else []
"""The device on which gloo's threads open a context."""


def failing(rank, cases, on=True, backend="nccl"):
    start(rank, on=on, backend=backend)
    return failures(cases, device="cuda")


def test_random_collectives_layouts_and_ways_to_wait():
    assert not listing(run(failing, 3, list(oracle.random_cases(21, 250)), deadline=200))


def test_every_op_on_every_dtype():
    cases = [
        Case(collective, op, dtype, (9,))
        for collective in oracle.REDUCTIONS
        for dtype in oracle.DTYPES
        for op in oracle.ops_for(dtype)
    ]
    assert not listing(run(failing, 3, cases, deadline=200))


def test_every_collective_moves_every_float8_format():
    names = [*oracle.MOVEMENTS, "all_gather_into_tensor_coalesced"]
    cases = [Case(collective, None, dtype) for collective in names for dtype in FLOAT8]
    assert not listing(run(failing, 2, cases))


@pytest.mark.skipif(TORCH > (2, 10), reason="later releases move every format")
def test_stock_refuses_to_move_some_float8_formats():
    dtype = "float8_e4m3fnuz" if "float8_e4m3fnuz" in FLOAT8 else "float8_e4m3fn"
    found = run(failing, 2, [Case("all_to_all_single", None, dtype)], False)
    assert "Unconvertible NCCL type" in listing(found)


def integer_means(rank, on):
    start(rank, on=on)
    means = []
    for dtype, value in (
        (torch.uint8, 200),
        (torch.int8, -100),
        (torch.int32, 2**30 + 1),
        (torch.int64, 2**62 + 1),
    ):
        tensor = torch.full((3,), value, dtype=dtype, device="cuda")
        dist.reduce_scatter_tensor(part := tensor[:1].clone(), tensor, dist.ReduceOp.AVG)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        means.append({*tensor.tolist(), part.item()})
    return means


def test_an_integer_mean_is_right_where_the_sum_does_not_fit():
    assert run(integer_means, 3, True) == [[{200}, {-100}, {2**30 + 1}, {2**62 + 1}]] * 3
    assert run(integer_means, 3, False)[0][0] == {29}


def test_premul_sum_on_bfloat16():
    cases = [Case("all_reduce", "PREMUL_SUM", "bfloat16")]
    assert not listing(run(failing, 2, cases))
    assert all(run(failing, 2, cases, False)) == (TORCH < (2, 16))


def test_a_group_of_one_rank_gets_its_tail_written():
    cases = [
        Case("reduce_scatter_tensor", "AVG", "float32", (4097,)),
        Case("reduce_scatter", "AVG", "bfloat16", (8193,)),
        Case("all_reduce", "PREMUL_SUM", "float64", (2049,)),
    ]
    has_the_fault = (2, 19) <= torch.cuda.nccl.version() < (2, 29, 7)
    assert not listing(run(failing, 1, cases))
    assert len(run(failing, 1, cases, False)[0]) == 3 * has_the_fault


def lone_fsdp2(rank, on):
    start(rank, on=on)
    return error_of(layout_of("shard", (1,), "cuda"), width=1370)


@pytest.mark.skipif(TORCH != (2, 8), reason="later releases avoid AVG on one rank")
def test_fsdp2_on_one_gpu_loses_no_gradient():
    assert not run(lone_fsdp2, 1, False)[0] < 1e-5
    assert run(lone_fsdp2, 1, True)[0] < 1e-5


def native_calls(rank):
    start(rank)
    dtypes = ("float32", "float16", "bfloat16")
    cases = [
        Case(collective, op, dtype)
        for collective in oracle.REDUCTIONS
        for op in ("SUM", "AVG", "MAX", "PREMUL_SUM")
        for dtype in dtypes[: 2 if op == "PREMUL_SUM" and TORCH < (2, 16) else 3]
    ]
    cases += [Case(collective) for collective in oracle.MOVEMENTS]
    assert not failures(cases, device="cuda")
    assert distcompat.report().fallback_counts == {}


@pytest.mark.parametrize("probe", ["1", "0"])
def test_what_nccl_does_right_keeps_its_native_call(probe):
    run(native_calls, 2, env={"DISTCOMPAT_PROBE": probe})


def test_gloo_takes_a_coalesced_all_reduce_of_cuda_tensors():
    cases = [Case("all_reduce_coalesced", "SUM", mode=mode) for mode in ("sync", "wait")]
    assert not listing(run(failing, 2, cases[:1], True, "gloo", shared=GLOOS_OWN))
    # In every release, gloo's thread opens one to run a future's callback.
    assert not listing(run(failing, 2, cases[1:], True, "gloo", shared=[0]))
    on_stock = run(failing, 2, cases[:1], False, "gloo", shared=GLOOS_OWN)
    assert "unsupported device type" in listing(on_stock)


@needs_torch(2, 6)
@pytest.mark.parametrize(("on", "is_strided"), [(True, False), (True, True), (False, False)])
@on_ranks(2, shared=GLOOS_OWN, deadline=60)
def test_gloos_reduce_scatter_of_cuda_tensors_completes_when_it_is_polled(rank, on, is_strided):
    start(rank, on=on, backend="gloo")
    part = torch.zeros(4, device="cuda")[::2] if is_strided else torch.zeros(2, device="cuda")
    work = dist.reduce_scatter_tensor(part, torch.ones(4, device="cuda"), async_op=True)
    if not on:
        dist.barrier()
        assert not work.is_completed()
        assert work.wait()
        return
    while not work.is_completed():
        time.sleep(0.001)
    assert part.tolist() == [2, 2]
    assert work.get_future().wait()[0].tolist() == [2, 2]
