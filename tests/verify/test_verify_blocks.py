"""Every element of a reduction counts. The members' records are made and judged in one process."""

import itertools
import math
import random

import pytest
import torch
from injected import judged

from distcompat.plan.cells import Collective, Op
from distcompat.verify import blocks

SCATTER = Collective.REDUCE_SCATTER_TENSOR
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(params=["float64", "float32"])
def summing_in(request, monkeypatch):
    if request.param == "float32":
        in_float64 = lambda call: call.inputs[0].dtype is torch.float64  # noqa: E731
        monkeypatch.setattr(blocks, "sums_in_float64", in_float64)


def scattered(size, length, dtype, op=Op.SUM):
    """Each member's input, and the right result with a row for each member."""
    inputs = torch.randn(size, size * length, generator=torch.Generator().manual_seed(length))
    inputs = (inputs if dtype.is_floating_point else inputs * 1000).to(dtype)
    reduce = {Op.SUM: sum, Op.MAX: lambda all: all.amax(0), Op.PRODUCT: math.prod}
    return inputs, reduce[op](inputs).view(size, length)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_is_caught_wherever_it_is_and_its_rank_is_named(dtype, summing_in):
    for op, at in zip((Op.SUM, Op.MAX, Op.PRODUCT), (1, 4097, 9998), strict=True):
        inputs, result = scattered(3, 10_000, dtype, op)
        inputs[0, 5000], result[0, 5000] = torch.nan, torch.nan  # This one is right.
        assert judged(SCATTER, 3, inputs, result, op) is None
        result[2, at] = torch.nan
        outcome = judged(SCATTER, 3, inputs, result, op)
        assert outcome.is_wrong and outcome.suspects == (2,)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32])
def test_two_swapped_chunks_are_caught_between_the_samples(dtype, summing_in):
    generator = random.Random(0)
    inputs, right = scattered(2, 1 << 15, dtype)
    for width in (128, 64, 32) * 2 + ((1, 8) if dtype.itemsize > 2 else ()):
        result = right.clone().view(-1, width)
        pair = generator.sample(range(len(result)), 2)
        result[pair] = result[pair[::-1]]
        assert judged(SCATTER, 2, inputs, result.view(2, -1)).is_wrong


@pytest.mark.parametrize("collective", [Collective.ALL_REDUCE, SCATTER])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64])
def test_one_wrong_element_is_caught_and_placed(collective, dtype):
    inputs, result = scattered(2, 300_001, dtype)  # More than is read at once.
    outputs = result if collective is SCATTER else [result.view(-1)] * 2
    inputs = [torch.stack([own, own], 1)[:, 0] for own in inputs]  # With gaps.
    assert judged(collective, 2, inputs, outputs) is None
    outputs[1][299_000] += 1
    text = judged(collective, 2, inputs, outputs).text.replace(",", "").split()
    assert text[:2] == ["Among", "elements"] and int(text[2]) <= 299_000 <= int(text[4])


def test_where_parts_share_their_blocks_a_nan_and_swapped_parts_are_still_caught():
    inputs, result = scattered(300, 40, torch.float32)
    assert judged(SCATTER, 300, inputs, result, samples=24) is None
    for first, second in ((1, 13), (2, 290)):
        swapped = result.clone()
        swapped[[first, second]] = result[[second, first]]
        assert judged(SCATTER, 300, inputs, swapped, samples=24).is_wrong
    result[299, 20] = torch.nan
    assert judged(SCATTER, 300, inputs, result, samples=24).is_wrong


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_worst_rounding_is_no_alarm_at_any_scale(dtype, summing_in):
    """Each sum is a tie, and is rounded down, so that every element errs by all it can."""
    limits = torch.finfo(dtype)
    scales = (1, limits.tiny / limits.eps, limits.tiny * 4, limits.tiny**0.5, limits.max / 16)
    for scale, size in itertools.product(scales, (2, 5)):
        inputs = torch.full((size, size * 5000), scale * limits.eps / 2, dtype=dtype)
        inputs[0] = scale
        assert judged(SCATTER, size, inputs, sum(inputs).view(size, -1)) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("op", [Op.MIN, Op.MAX])
def test_a_subnormal_that_was_read_as_zero_among_the_inputs_is_no_alarm(dtype, op):
    """``set_flush_denormal`` holds for the caller's thread, and the backend's reads the result."""
    results = torch.full((2, 300), torch.finfo(dtype).tiny / 4, dtype=dtype)
    assert judged(Collective.ALL_REDUCE, 2, torch.zeros_like(results), results, op) is None


def test_nans_that_differ_in_their_sign_are_no_disagreement():
    inputs = torch.tensor([[1, torch.nan], [1, -torch.nan]])
    results = torch.tensor([[2, torch.nan], [2, -torch.nan]])
    assert judged(Collective.ALL_REDUCE, 2, inputs, results) is None
