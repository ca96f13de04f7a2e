"""Every collective gives the result of plain arithmetic, on real ranks."""

import itertools
import os
import random

import oracle
import pytest
import torch
import torch.distributed as dist
from oracle import Case, failures, listing
from ranks import TORCH, init, needs_torch, on_ranks, on_shared_ranks, premul, run

import distcompat
from distcompat.fallbacks import pending

pytestmark = pytest.mark.stacks("2.1", "2.6", "2.16")


def every_reduction(rank, members):
    init()
    group = dist.new_group(members) if members else None
    if members and rank not in members:
        return {}
    cells = [
        (collective, op, dtype)
        for collective in oracle.REDUCTIONS
        for dtype in oracle.DTYPES
        for op in oracle.ops_for(dtype)
    ]
    modes = ["wait", "poll", "future"] if members else ["sync"]
    cases = [Case(*cell, mode=modes[i % len(modes)], seed=i) for i, cell in enumerate(cells)]
    return failures(cases, group)


@pytest.mark.parametrize(
    ("size", "members"), [(3, None), (3, [0, 2]), (2, [1]), (1, None)], ids=str
)
def test_every_op_on_every_dtype(size, members):
    assert not listing(run(every_reduction, size, members))


def random_calls(rank, seed, count):
    init()
    groups = [None, dist.new_group([0, 2]), dist.new_group([1, 2]), dist.new_group([1])]
    chooser, found = random.Random(seed), {}
    for case in oracle.random_cases(seed, count):
        group = chooser.choices(groups, (6, 2, 2, 1))[0]
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            found |= failures([case], group)
    return found


@pytest.mark.stacks("all")
def test_random_calls_layouts_groups_and_ways_to_wait():
    assert not listing(run(random_calls, 3, 1, 1200))


@pytest.mark.parametrize(
    "forced",
    [
        "avg,gather_fold,as_bytes,as_real,bool_as_uint8,one_by_one",
        "widen,as_list,as_single",
        "via_all_reduce,via_broadcast,contiguous,flatten",
    ],
)
@pytest.mark.stacks()
def test_forced_fallbacks_give_the_same_results(forced):
    assert not listing(run(random_calls, 3, 2, 300, env={"DISTCOMPAT_FORCE": forced}))


def in_small_pieces(rank):
    pending.SCRATCH_BYTES = 16
    return random_calls(rank, 3, 400)


@pytest.mark.parametrize("forced", ["", "gather_fold"])
@pytest.mark.stack_independent
def test_tensors_too_large_for_one_piece(forced):
    assert not listing(run(in_small_pieces, 3, env={"DISTCOMPAT_FORCE": forced}))


def column_sum(rank, on):
    init(on=on)
    matrix = torch.arange(6.0).view(3, 2) + rank
    dist.all_reduce(matrix[:, 0])
    return (matrix - torch.tensor([0, rank])).tolist()


def test_a_column_is_reduced_and_its_neighbour_left_alone():
    right = [[1, 1], [5, 3], [9, 5]]
    assert run(column_sum, 2, True) == [right, right]
    assert run(column_sum, 2, False)[0] != right


@pytest.mark.parametrize("forced", ["", "avg"])
@pytest.mark.stacks()
@on_ranks(3)
def test_avg_neither_overflows_nor_underflows_and_rounds_towards_zero(rank, forced):
    os.environ["DISTCOMPAT_FORCE"] = forced
    init()
    for dtype, values in [
        (torch.float16, [60000, 2**-24]),
        (torch.int8, [127, -128]),
        (torch.int32, [2**31 - 1, -(2**31)]),
    ]:
        if dtype is torch.float16 and distcompat.capabilities().supports(
            "all_reduce", "AVG", dtype
        ):
            continue
        tensor = torch.tensor(values, dtype=dtype)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert tensor.tolist() == values
    negative = torch.tensor([-1, 1, -5]) if rank else torch.tensor([0, 0, 0])
    dist.all_reduce(negative, dist.ReduceOp.AVG)
    assert negative.tolist() == [0, 0, -3]


@pytest.mark.stacks()
@on_shared_ranks(2)
def test_the_factor_may_be_a_tensor_and_differ_by_rank(rank):
    factor = torch.tensor([rank + 1.0], requires_grad=True)
    whole, part, scalar = torch.ones(4), torch.empty(2), torch.tensor(1.0)
    dist.reduce_scatter_tensor(part, whole, premul(factor))
    dist.all_reduce(scalar, premul(factor))
    assert whole.tolist() == [1] * 4
    assert part.tolist() == [3, 3]
    assert scalar.item() == 3
    assert not part.requires_grad


@pytest.mark.stacks()
@on_shared_ranks(2)
def test_a_request_with_no_meaning_raises_and_changes_nothing(rank):
    requests = [
        (dist.ReduceOp.BAND, torch.float32),
        (dist.ReduceOp.BXOR, torch.bfloat16),
        (dist.ReduceOp.BOR, torch.float8_e5m2),
        (dist.ReduceOp.AVG, torch.bool),
        (premul(0.5), torch.int64),
    ]
    for op, dtype in requests:
        whole, part = torch.ones(4).to(dtype), torch.ones(2).to(dtype)
        for function, arguments in [
            (dist.all_reduce, [whole]),
            (dist.reduce, [whole, 0]),
            (dist.reduce_scatter, [part, [part, part]]),
            (dist.reduce_scatter_tensor, [part, whole]),
        ]:
            with pytest.raises(distcompat.UnsupportedError, match="no meaning"):
                function(*arguments, op=op)
        assert whole.float().tolist() == [1] * 4
    assert failures([Case("all_reduce", "AVG")]) == {}


@pytest.mark.stack_independent
@on_shared_ranks(2)
def test_tensors_that_do_not_fit_together_get_a_clear_error(rank):
    op, short = premul(2.0), torch.ones(2, dtype=torch.int16)
    for call, message in [
        (lambda: dist.reduce_scatter_tensor(torch.ones(2), torch.ones(5), op), "2 times as many"),
        (
            lambda: dist.reduce_scatter(torch.ones(2), [torch.ones(2)] * 3, op),
            "one tensor for each",
        ),
        (lambda: dist.reduce_scatter(torch.ones(3), [torch.ones(2)] * 2, op), "size of its own"),
        (lambda: dist.reduce_scatter_tensor(short, torch.ones(4), op), "one dtype"),
        (lambda: dist.group.WORLD.reduce(short, 5), "no rank 5"),
        (lambda: dist.all_to_all_single(*torch.ones(4, 2).t(), [1, 1], [2, 2]), "add up to 4"),
    ]:
        with pytest.raises(distcompat.UnsupportedError, match=message):
            call()
    assert failures([Case("all_reduce", "AVG")]) == {}


class Tagged(torch.nn.Parameter):
    pass


@on_shared_ranks(2)
def test_leaves_inference_tensors_subclasses_and_conjugates(rank):
    leaf, tagged = torch.ones(2, requires_grad=True), Tagged(torch.ones(2))
    with torch.inference_mode():
        inside, outside = torch.ones(2), torch.ones(2, 2, dtype=torch.int16)[:, 0]
        work = dist.all_reduce(inside, premul(2.0), async_op=True)
    work.wait()
    dist.all_reduce(outside)
    dist.all_reduce(leaf, premul(2.0))
    dist.all_reduce(tagged if rank else tagged.data, premul(2.0))
    assert leaf._version == 0 and leaf.grad_fn is None
    conjugate, part = torch.tensor([1j, 2j]).conj(), torch.empty(1, dtype=torch.complex64)
    dist.reduce_scatter_tensor(part, conjugate, premul(1.0))
    assert part.item() == -2j * (rank + 1)
    outcome = [tensor.tolist() for tensor in (inside, outside, leaf, tagged)]
    assert outcome == [[4, 4], [2, 2], [4, 4], [4, 4]]


@on_shared_ranks(2)
def test_the_part_may_be_a_view_of_the_whole(rank):
    whole = torch.arange(4, dtype=torch.int16) + rank
    mine = whole.view(2, 2)[rank]
    dist.reduce_scatter_tensor(mine, whole, dist.ReduceOp.AVG)
    dist.all_gather_into_tensor(whole, mine)
    assert whole.tolist() == [0, 1, 2, 3]


def own_part_on_both_sides(rank):
    init()

    def parts():
        return [torch.full((2,), 10 * rank + to, dtype=torch.int16) for to in range(2)]

    sent, received = parts(), parts()
    received[rank] = sent[rank]
    dist.all_to_all(received, sent)
    assert torch.equal(torch.stack(sent), torch.stack(parts()))
    summed, gathered, rooted, scattered = parts(), parts(), parts(), parts()
    dist.reduce_scatter(summed[rank], summed)
    dist.all_gather(gathered, gathered[rank])
    dist.gather(rooted[0], None if rank else rooted)
    dist.scatter(scattered[0], None if rank else scattered)
    results = received, [summed[rank]], gathered, rooted, scattered[:1]
    return [[tensor[0].item() for tensor in result] for result in results]


@pytest.mark.parametrize("forced", ["", "via_broadcast,via_all_reduce"])
@pytest.mark.stacks()
def test_a_ranks_own_part_may_be_in_its_list(forced):
    assert run(own_part_on_both_sides, 2, env={"DISTCOMPAT_FORCE": forced}) == [
        [[0, 10], [10], [0, 11], [0, 10], [0]],
        [[1, 11], [12], [0, 11], [10, 11], [1]],
    ]


def under_autocast(rank):
    init()
    parts, mine = [torch.tensor([rank + 2.0 * i]).half() for i in (0, 1)], torch.zeros(1).half()
    received = [torch.zeros(1).half() for _ in parts]
    with torch.autocast("cpu", torch.bfloat16):
        dist.reduce_scatter(mine, parts)
        dist.all_to_all(received, parts)
    return mine.item(), [part.item() for part in received]


@pytest.mark.stacks()
def test_under_autocast_to_another_dtype():
    env = {"DISTCOMPAT_FORCE": "as_single,via_all_reduce"}
    assert run(under_autocast, 2, env=env) == [(1, [0, 1]), (5, [2, 3])]


@on_ranks(2)
def test_in_deterministic_mode(rank):
    matrices = [
        torch.full((2, 2), rank, dtype=torch.uint8).view(getattr(torch, name))
        for name in oracle.MOVABLE
        if name.startswith(("float8", "float4"))
    ]
    torch._C._set_deterministic_algorithms(True)
    init()
    assert torch.are_deterministic_algorithms_enabled() and not distcompat.report().warnings
    for matrix in matrices:
        dist.broadcast(matrix[:, 0], 1)
    for matrix in matrices:
        assert matrix.view(torch.uint8).tolist() == [[1, rank]] * 2


def native_results(rank, on):
    init(on=on)
    torch.manual_seed(rank)
    results = []
    half = torch.float16 if TORCH >= (2, 8) else torch.int32  # gloo-float16-sum-rounding
    for dtype in (torch.float32, half, torch.float64):
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX):
            tensor = torch.randn(1001, 3).to(dtype)
            work = dist.all_reduce(tensor, op, async_op=True)
            work.wait()
            results.append((type(work).__name__, oracle.raw_bytes(tensor)))
    sparse = torch.randn(6, 2).relu().to_sparse()
    dist.all_reduce(sparse)
    results.append(sparse.to_dense().tolist())
    objects = [None] * 3
    dist.all_gather_object(objects, {"rank": rank})
    dist.barrier()
    assert not distcompat.report().fallback_counts
    return results, objects


def test_what_gloo_does_right_is_bit_for_bit_stock_sparse_tensors_included():
    assert run(native_results, 3, True) == run(native_results, 3, False)


@needs_torch(2, 8)
@on_ranks(2)
def test_a_coalesced_fallback_makes_one_call(rank):
    init()
    inputs = [torch.full((n,) * n, rank + 1.0) for n in (1, 2, 3)]
    outputs = [[torch.zeros_like(tensor) for tensor in inputs] for _ in range(2)]
    summed = [torch.full((2, 2), 3, dtype=torch.int16).t() for _ in range(5)]
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        # Whether a call is async is each member's own choice.
        if future := dist.all_gather_coalesced(outputs, inputs, async_op=rank == 1):
            future.wait()
        dist.all_reduce_coalesced(summed)
    assert all(part.eq(source + 1).all() for source in (0, 1) for part in outputs[source])
    assert all(tensor.eq(6).all() for tensor in summed)
    calls = [
        (e.name, e.input_shapes) for e in profile.function_events if e.name.startswith("gloo:")
    ]
    assert calls == [("gloo:all_gather", [[32]]), ("gloo:all_reduce", [[20]])]


def coalesced_gathers(rank):
    init()
    gathers = ["all_gather_coalesced", "all_gather_into_tensor_coalesced"]
    every = itertools.product(gathers, oracle.MOVABLE, ["strided", "transposed"])
    return failures([Case(name, None, dtype, (3, 2), (layout,)) for name, dtype, layout in every])


def test_a_coalesced_gather_packs_every_dtype_in_any_layout():
    assert not listing(run(coalesced_gathers, 2))


def gather_with_one_column(rank):
    init()
    column = torch.full((3, 2), rank + 1.0)[:, 0]
    outputs = [[torch.zeros(3)] for _ in range(2)]
    dist.all_gather_coalesced(outputs, [column.contiguous() if rank else column])
    return [part.tolist() for (part,) in outputs]


def test_members_make_the_same_coalesced_gather_where_torch_compares_their_calls():
    found = run(gather_with_one_column, 2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert found == [[[1] * 3, [2] * 3]] * 2


@needs_torch(2, 8)
@on_shared_ranks(2)
def test_a_large_async_coalesced_call_does_not_wait_for_the_other_members(rank):
    inputs = [torch.full((2**18,), rank + 1.0) for _ in range(20)]
    outputs = [torch.zeros(2**19) for _ in inputs]
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.group.WORLD.allgather_into_tensor_coalesced(outputs, inputs)
    if rank == 0:
        dist.send(torch.zeros(1), 1)
    work.wait()
    assert {output.mean().item() for output in outputs} == {1.5}


@on_shared_ranks(2)
def test_memory_that_a_coalesced_all_reduce_lists_twice_is_reduced_once(rank):
    tied = torch.ones(2**21 + 1, dtype=torch.int16)  # Too large to share a call.
    dist.all_reduce_coalesced([tied, tied if rank else tied.clone(), tied[-9:], tied[::2]])
    assert tied.unique().tolist() == [2]


@needs_torch(2, 8)
@on_shared_ranks(2)
def test_the_future_of_a_repaired_sync_call_holds_the_callers_tensor(rank):
    tensor = torch.ones(2, 3, dtype=torch.int16)
    options = dist.BroadcastOptions()
    options.asyncOp = False
    (result,) = dist.group.WORLD.broadcast([tensor], options).get_future().wait()
    assert result.shape == (2, 3)
    assert result.dtype == torch.int16
