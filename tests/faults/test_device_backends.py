"""TorchTPU, native Neuron, HCCL and UCC, simulated with the rules that their sources show."""

import importlib.metadata
import os

import on_device
import oracle
import pytest
import torch
import torch.distributed as dist
import vendors
from device_paths import PATHS
from on_device import on_it, run, start
from oracle import Case, failures, listing
from ranks import captured_log, premul
from vendors import Vendor

import distcompat
from distcompat.faults.traits import traits_of

pytestmark = on_device.simulated


def no_premul_sum(call):
    if call.op == "PREMUL_SUM":
        raise RuntimeError("reduce option not supported")
    return vendors.xccl_healthy(call)


def whole_job(rank, name, has_generic_interface):
    from accelerator import backend, device

    from distcompat.c10d import devices

    if not has_generic_interface:  # As before torch 2.11.
        devices._GENERIC = None
    backend.register(name, no_premul_sum)
    device.act_as_native_neuron() if name == "neuron" else device.act_as_a_tpu()
    os.environ["LOCAL_RANK"] = str(rank)
    assert distcompat.init() == torch.device("sim", rank)
    for path in PATHS:
        if path.__name__ != "compiled":
            path(rank)
    work = dist.all_reduce(on_it([rank], torch.int16), async_op=True)
    assert work.get_future().then(lambda done: done.value()[0].item()).wait() == 1
    dist.all_reduce(staged := torch.ones(1))
    found = failures(oracle.random_cases(5, 15), device="sim")
    found |= failures([Case("send", dtype="int16", layouts=("strided",))], device="sim")
    distcompat.check()
    assert staged.item() == 2 and distcompat.capabilities().supports("all_reduce")
    assert not distcompat.report().warnings
    return found


@pytest.mark.parametrize(
    ("name", "has_generic_interface", "verify"),
    [("tpu_dist", True, "0"), ("tpu", True, "1"), ("neuron", False, "1")],
)
def test_the_successors_of_torch_xla_are_probed_and_repaired(name, has_generic_interface, verify):
    env = {"DISTCOMPAT_VERIFY": verify}
    assert not listing(run(whole_job, 2, name, has_generic_interface, env=env))


def broadcasts(rank, version):
    from accelerator import backend

    installed = importlib.metadata.version
    importlib.metadata.version = lambda name: version if name == "torch-tpu" else installed(name)
    start(rank, Vendor("tpu", vendors.healthy))
    dist.broadcast(on_it([1.0]), 0)
    return backend.calls[-1].method


def test_a_tpus_broadcast_is_native_from_the_release_that_mends_it():
    assert run(broadcasts, 1, "0.1.1") == ["allreduce"]
    assert run(broadcasts, 1, "0.2.0") == ["broadcast"]


def stock_and_repaired(rank, vendor, calls):
    start(rank, vendor, on=False)
    log, outcomes = captured_log(), []
    for _ in range(2):
        try:
            outcomes.append(calls(rank))
        except RuntimeError as error:
            outcomes.append(str(error))
        distcompat.install()
    return *outcomes, set(distcompat.report().fallback_counts), [text for _, text in log]


def experts(rank):
    """Only rank 0 sees equal splits."""
    sent = [[1, 1, 1], [1, 2, 0], [1, 3, 1]]
    received = [row[rank] for row in sent]
    output = on_it([0.0] * sum(received))
    dist.all_to_all_single(output, on_it([float(rank)] * sum(sent[rank])), received, sent[rank])
    return output.tolist()


def test_xccl_takes_an_all_to_all_whose_splits_are_equal_on_only_one_rank():
    vendor = Vendor("xccl", vendors.xccl_picks_its_all_to_all, "2.12.0+xpu")
    right = [[0, 1, 2], [0, 1, 1, 2, 2, 2], [0, 2]]
    found = run(stock_and_repaired, 3, vendor, experts)
    for (stock, repaired, fallbacks, _), values in zip(found, right, strict=True):
        assert "sends and recvs on others" in stock
        assert (repaired, fallbacks) == (values, {"as_list"})


def averages(rank):
    dist.all_reduce(tensor := on_it([2.0 * rank] * 9), dist.ReduceOp.AVG)
    return tensor[0].item()


def test_a_refusal_that_xccl_ignores_is_repaired_and_told_as_silent():
    vendor = Vendor("xccl", vendors.xccl_ignores_refusals, "2.14.0+xpu")
    stock, repaired, _, log = run(stock_and_repaired, 2, vendor, averages)[0]
    assert (stock, repaired) == (0, 1)
    assert any("silently wrong" in text and "xccl-ignores-refusals" in text for text in log)


def uneven_parts(rank):
    cases = [Case("all_gather", uneven=True), Case("reduce_scatter", "SUM", uneven=True)]
    return len(failures(cases, device="sim"))


def test_ucc_is_never_given_uneven_parts():
    found = run(stock_and_repaired, 2, Vendor("ucc", vendors.ucc), uneven_parts)
    assert [outcomes[:2] for outcomes in found] == [(2, 0)] * 2


@pytest.mark.parametrize("variable", ["TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT"])
def test_hccls_blocking_mode_is_known(variable):
    assert traits_of("hccl").is_in_blocking_mode({variable: "1"})
    assert not traits_of("hccl").is_in_blocking_mode({variable: "0"})


def as_torch_npu_calls_it(rank):
    """Each async call on the backend object is followed, with no wait, by a repaired one."""

    def batch_isend_irecv(backend, ops, tensors, peers):
        return backend.broadcast(tensors, dist.BroadcastOptions())  # Some call on its stream.

    torch._C._distributed_c10d.Backend.batch_isend_irecv = batch_isend_irecv
    start(rank, Vendor("hccl", no_premul_sum))
    backend = dist.group.WORLD._get_backend(torch.device("sim"))
    dist.all_reduce(tensor := on_it([1.0]), premul(2.0))
    backend.batch_isend_irecv(["irecv"], [tensor], [1 - rank])
    dist.all_reduce(tensor, premul(2.0))
    parts = [on_it([0], torch.int16) for _ in range(2)]
    backend.allgather([parts], [on_it([rank + 1], torch.int16)])
    dist.all_reduce(parts[1], dist.ReduceOp.AVG)
    backend.gather([parts] if rank == 0 else [], [parts[1] * 2], dist.GatherOptions()).wait()
    return tensor.item(), [part.item() for part in parts]


def test_what_torch_npu_asks_of_the_backend_itself_is_repaired_and_kept_in_order():
    assert run(as_torch_npu_calls_it, 2) == [(16, [4, 4]), (16, [1, 2])]
