"""The probe of a user's own group: when it runs, and what it risks."""

import os

import on_device
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from device_paths import plain
from on_device import on_it, on_ranks, run, start
from oracle import Case, failures, listing
from ranks import captured_log, init, premul
from sharding import error_of, layout_of
from torch.nn.parallel import DistributedDataParallel
from vendors import VENDORS, Vendor, doubles_floats, healthy, rccl_healthy

import distcompat

pytestmark = on_device.simulated

MIN = dist.ReduceOp.MIN


def asynchronous(rank):
    dist.all_reduce(tensor := on_it([1.0]), async_op=True).wait()
    return tensor.item() == 2


def functional(rank):
    return (funcol.all_reduce(on_it([1.0]), "sum", dist.group.WORLD) + 0).item() == 2


def compiled(rank):
    step = lambda tensor: funcol.all_reduce(tensor, "sum", dist.group.WORLD) + 1  # noqa: E731
    return torch.compile(step, backend="aot_eager", fullgraph=True)(on_it([1.0])).item() == 3


def functional_on_one_rank(rank):
    return functional(rank) if rank else plain(rank)


class Wrapped(torch.Tensor):
    """A subclass that distcompat cannot repair, and so hands to the backend as it is."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs or {})


def a_subclass_on_one_rank(rank):
    tensor = on_it([1], torch.int32)
    dist.all_reduce(tensor.as_subclass(Wrapped) if rank else tensor)
    return tensor.item() == 2 and plain(rank)


def on_a_subgroup(rank):
    dist.all_reduce(tensor := on_it([1.0]), group=dist.new_group([0, 1]))
    return tensor.item() == 2


def ddp(rank):
    model = torch.nn.Linear(1, 1, bias=False).to("sim")
    wrapped = DistributedDataParallel(model, init_sync=bool(os.environ.get("SYNC", 1)))
    wrapped(on_it([3.0])).backward()
    return model.weight.grad.item() == 3


def ddp_with_no_broadcast(rank):
    os.environ["SYNC"] = ""
    return ddp(rank)


def fsdp2(rank):
    return error_of(layout_of("shard", (2,), "sim"), force_sum=True) < 1e-5


def first_collective(rank, path, on):
    from accelerator import backend

    start(rank, Vendor("nccl", doubles_floats), on=on, device_set="after init")
    assert not backend.calls and not backend.communicators
    assert path(rank) == on  # Each path returns whether its result is right.
    assert backend.communicators == [2]


@pytest.mark.parametrize(
    "path",
    [
        *(plain, asynchronous, functional, compiled, functional_on_one_rank),
        *(a_subclass_on_one_rank, on_a_subgroup, ddp, ddp_with_no_broadcast, fsdp2),
    ],
)
def test_a_device_set_after_init_is_probed_at_the_first_collective_by_any_path(path):
    run(first_collective, 2, path, True)
    if path in (plain, ddp, fsdp2):
        run(first_collective, 2, path, False)


def aborts_on_rare_calls(call):
    is_rare = call.method in ("gather", "scatter", "alltoall", "alltoall_base", "send", "recv")
    if is_rare or call.op in ("BAND", "BOR", "BXOR") or "float8" in str(call.dtype):
        os.abort()
    if call.op in ("AVG", "PREMUL_SUM"):
        raise ValueError("unknown op")
    return call.run()


def ordinary_job(rank, name, device_set):
    from accelerator import backend

    log = captured_log()
    start(rank, Vendor(name, aborts_on_rare_calls), device_set=device_set)
    unused = dist.new_group([0, 1])
    at_init = len(backend.calls)
    dist.all_reduce(tensor := on_it([1.0]), premul(2.0))
    probes = backend.calls[:-1]
    at_the_start = [text for level, text in log if level == "WARNING"]
    assert tensor.item() == 2 * dist.get_world_size() and unused is not None
    assert at_init == (0 if device_set == "after init" else len(probes))
    assert 30 < len(probes) <= 100
    assert max(call.elements for call in probes) <= 4097
    if dist.get_world_size() == 2:
        assert error_of(layout_of("shard", (2,), "sim"), factor=2.0) < 1e-5
    assert not distcompat.report().warnings
    return backend.communicators, at_the_start


@pytest.mark.parametrize(
    ("name", "size", "device_set"),
    [
        ("nccl", 2, "device_id"),
        ("nccl", 5, "before init"),
        ("unlisted", 2, "after init"),
        ("unlisted", 4, "before init"),
    ],
)
def test_it_makes_no_communicator_no_rare_call_and_at_most_100_others(name, size, device_set):
    (communicators, warnings), *others = run(ordinary_job, size, name, device_set)
    assert communicators == [size]
    assert others == [([size], [])] * (size - 1)
    assert len(warnings) == (name == "unlisted")
    assert all("DISTCOMPAT_PROBE=0" in text for text in warnings)


def wrong_at_size(size):
    def behave(call):
        is_wrong = call.op == "MAX" and call.group.size() == size
        return call.run("MIN") if is_wrong else healthy(call)

    return behave


@pytest.mark.parametrize("size", [2, 4])
@on_ranks(4)
def test_a_fault_at_one_even_size_is_found_and_a_group_of_a_known_shape_is_not_probed(rank, size):
    from accelerator import backend

    start(rank, Vendor("nccl", wrong_at_size(size)))
    pairs = [dist.new_group(pair) for pair in ([0, 1], [2, 3])]
    again = dist.new_group()
    cases, found, probes = [Case("all_reduce", "MAX"), Case("reduce", "MAX", "bfloat16")], {}, []
    for group in (None, pairs[rank // 2], again):
        before = len(backend.calls)
        found |= failures(cases, group, "sim")
        probes.append(len(backend.calls) - before > 30)
    supported = [
        distcompat.capabilities(g).supports("all_reduce", "MAX") for g in (None, pairs[rank // 2])
    ]
    assert listing([found]) == ""
    assert probes == [False, True, False]
    assert supported == [size == 2, size == 4]


def drops_the_last_rank(call):
    if call.op == "SUM" and call.dtype == torch.float32 and call.group.rank() == 4:
        for tensor in call.inputs:
            tensor.zero_()
    return healthy(call)


def on_five_ranks(rank):
    start(rank, Vendor("nccl", drops_the_last_rank))
    return failures([Case("all_reduce", "SUM")], device="sim")


def test_every_rank_has_a_part_in_the_trials():
    assert not listing(run(on_five_ranks, 5))


def hybrid_with_one_bad_group(rank):
    def behave(call):
        is_wrong = call.op == "AVG" and call.group.size() == 2 and "scatter" in call.method
        return call.run("SUM") if is_wrong and rank < 2 else rccl_healthy(call)

    start(rank, Vendor("nccl", behave))
    return error_of(layout_of("shard", (2, 2), "sim"))


def test_under_hsdp_a_fault_in_one_shard_group_does_not_set_the_ranks_apart():
    assert max(run(hybrid_with_one_bad_group, 4)) < 1e-5


@pytest.mark.parametrize(("count", "at_init"), [(1, True), (8, False)])
@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_are_all_on_device_0_are_probed(rank, count, at_init):
    from accelerator import backend, device

    device.extension.configure(count, True)
    Vendor("nccl", doubles_floats).register_on_the_accelerator()
    torch.sim.set_device(0)
    init("nccl")
    assert bool(backend.calls) == at_init
    assert plain(rank)


@on_ranks(2)
def test_a_send_a_batch_a_barrier_and_a_capture_never_start_the_probe(rank):
    from accelerator import backend, device

    start(rank, "unlisted", device_set="after init")
    tensor = on_it([[rank + 1.0] * 2] * 2)[:, 0]
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    sides = [
        dist.P2POp(dist.isend, tensor, 1 - rank),
        dist.P2POp(dist.irecv, on_it([0.0] * 2), 1 - rank),
    ]
    dist.batch_isend_irecv(sides)[-1].wait()
    dist.barrier()
    device.state.is_capturing = True
    dist.all_reduce(on_it([1.0]))
    device.state.is_capturing = False
    unprobed = len(backend.calls)
    # This message is sent before the probe and received after it.
    short = on_it([7 * (1 - rank)], torch.int16)
    work = None if rank else dist.isend(short, 1)
    assert plain(rank)
    (work or dist.irecv(short, 0)).wait()
    assert unprobed == 5
    assert tensor.tolist() == [1, 1]
    assert short.item() == 7
    assert distcompat.capabilities().supports("all_reduce")


def rare_faults(call):
    work = call.run("SUM") if call.op == "BXOR" else healthy(call)
    if call.method in ("gather", "alltoall_base") and call.dtype == torch.float32:
        call.tensors[0].zero_()
    return work


def rare_calls(rank, on):
    from accelerator import backend

    start(rank, Vendor("unlisted", rare_faults), on=on)
    cases = [Case("reduce", "BXOR", "int8"), Case("gather"), Case("scatter")]
    cases += [Case("all_to_all_single"), Case("all_to_all_single", uneven=True)]
    found = failures(cases, device="sim")
    before = len(backend.calls)
    failures(cases[2:3], device="sim")
    verdict = distcompat.capabilities().verdict("gather")
    return len(found), len(backend.calls) - before, verdict.status, verdict.detail


def test_on_an_unlisted_backend_a_rare_call_is_tried_once_before_its_first_use():
    first, *others = run(rare_calls, 3, True)
    assert first[:3] == (0, 1, "wrong") and others == [first] * 2
    assert [result[0] for result in run(rare_calls, 3, False)] == [3, 3, 3]


def other_dtypes_for_the_same_bytes(rank):
    start(rank, "unlisted")
    tokens = on_it([1.0, 2.0]).bfloat16() if rank == 0 else torch.empty(0, device="sim")
    splits, received = [len(tokens), 0], torch.empty_like(tokens)
    dist.all_to_all_single(received, tokens, splits, splits)
    weight = on_it([1.0 - rank]).to(torch.uint8)
    dist.broadcast(weight.view(torch.float8_e5m2) if rank else weight, 0)
    return received.tolist(), weight.item()


def test_one_ranks_dtype_does_not_choose_what_is_tried():
    assert run(other_dtypes_for_the_same_bytes, 2) == [([1, 2], 1), ([], 1)]


def evidence(rank):
    start(rank, "rccl healthy")
    found = distcompat.capabilities()
    rows = found.to_dict()["backends"][0]["verdicts"]
    assert all(row["evidence"] for row in rows if row["status"] != "untested")
    asked = [
        ("all_reduce", "SUM"),
        ("reduce_scatter_tensor", "MAX", "int32"),
        ("reduce", "BOR", "int8"),
    ]
    return [str(found.verdict(*cell)) for cell in [*asked, ("gather",)]]


def test_a_verdict_says_how_it_is_known():
    assert run(evidence, 2)[0] == [
        "native (tried)",
        "native (inferred from all_reduce MAX int32)",
        "distrusted: nccl-no-bitwise-ops (catalogue)",
        "untested",
    ]


@on_ranks(4)
def test_gloos_private_group_leaves_the_other_backend_out(rank):
    from accelerator import backend

    VENDORS["xccl 2.10"].register_on_the_accelerator()
    on_device.set_device(rank)
    init("cpu:gloo,sim:xccl")
    cases = [Case("all_reduce", "PREMUL_SUM"), Case("broadcast", layouts=("strided",))]
    found = failures(cases) | failures(cases, device="sim")
    probed = [distcompat.capabilities().supports("all_reduce", device=d) for d in ("cpu", "sim")]
    assert found == {}
    assert probed == [True, True]
    assert backend.communicators == [4]
    assert len(backend.created) == 1


def on_neurons_subgroup(rank, on):
    def behave(call):
        if call.method == "barrier" and call.group.size() < 3:
            raise NotImplementedError("Barrier is implemented only for default group")
        if call.method == "alltoall_base" and call.args[2]:
            raise NotImplementedError("alltoall_base: Only even split sizes are supported.")
        return healthy(call)

    start(rank, Vendor("neuron", behave), on=on)
    found = failures([Case("all_to_all_single", uneven=True)], device="sim")
    pair = dist.new_group([0, 1])
    try:
        if rank < 2:
            dist.barrier(pair)
    except RuntimeError as error:
        found["barrier"] = str(error)
    return len(found)


def test_native_neuron_gets_a_subgroups_barrier_and_an_uneven_all_to_all():
    assert run(on_neurons_subgroup, 3, True) == [0, 0, 0]
    assert run(on_neurons_subgroup, 3, False) == [2, 2, 1]
