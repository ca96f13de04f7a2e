"""A backend that passes the probe, and goes wrong later in the ways that vendors' have."""

import on_device
import ranks
import standins
import torch
import torch.distributed as dist
import vendors
from standins import done

import distcompat
from distcompat.fallbacks.pending import Pending
from distcompat.plan.calls import Call
from distcompat.plan.cells import Cell, Op
from distcompat.verify import verifier
from distcompat.verify.check import Check, Checked, words_for

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

plan = {"fault": None, "when": None}


def behave(call):
    if plan["fault"] and call.tensors and plan["when"](call):
        plan["fault"](call)
        return done(call)
    return vendors.healthy(call)


def start(rank, device="cpu", every=1, **keywords):
    distcompat.install(verify=every)
    ranks.on_hosts(rank, 1)
    if device == "cpu":
        standins.register("faulty", behave, extra=vendors.COALESCED)
        ranks.init("faulty")
    else:
        on_device.start(rank, vendors.Vendor("nccl", behave, "2.16.0"), **keywords)


def arm(fault, when=lambda call: call.dtype not in (torch.int32, torch.uint8)):
    """By default it spares the checks' own calls."""
    plan.update(fault=fault, when=when)


def outputs(call):
    return standins.Call(call.group, call.method, call.args[:1]).tensors


def after(change, only=None):
    """The right result, and then a change to its last tensor: on all ranks, or only on one."""

    def fault(call):
        vendors.healthy(call).wait()
        if outputs(call) and only in (None, call.group.rank()):
            change(outputs(call)[-1].view(-1))

    return fault


def flip_a_bit(flat):
    flat.view(INTEGERS[flat.element_size()])[len(flat) // 3] ^= 1


def swap_two(flat):
    flat[[1, 2]] = flat[[2, 1]]


def spoil_one(flat):
    flat[len(flat) // 3] = torch.nan if flat.is_floating_point() else -1


def halve(flat):
    flat.copy_(flat / 2 if flat.is_floating_point() else flat // 2)


def wrong_op(call):
    call.run("MAX").wait()


def without(absent):
    def fault(call):
        if call.group.rank() in absent:
            kept = [tensor.clone() for tensor in call.inputs]
            for tensor in call.inputs:
                tensor.zero_()
        vendors.healthy(call).wait()
        if call.group.rank() in absent and "scatter" in call.method:
            for tensor, original in zip(call.inputs, kept, strict=True):
                tensor.copy_(original)

    return fault


def unwritten_tail(call):
    tails = [tensor.view(-1)[-2:] for tensor in outputs(call)[-1:]]
    before = [tail.clone() for tail in tails]
    vendors.healthy(call).wait()
    for tail, old in zip(tails, before, strict=True):
        tail.copy_(old)


def wrong_group(call):
    """Each half of the group reduces by itself."""
    (tensor,) = call.tensors
    size, rank = call.group.size(), call.group.rank()
    parts = [torch.empty_like(tensor) for _ in range(size)]
    call.group.inner.allgather([parts], [tensor], dist.distributed_c10d.AllgatherOptions()).wait()
    tensor.copy_(sum(parts[: size // 2] if rank < size // 2 else parts[size // 2 :]))


def numbers(length, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(dist.get_rank())
    drawn = torch.randn(length, generator=generator)
    return (drawn if dtype.is_floating_point else 1000 * drawn).to(dtype).to(device)


def make(name, dtype=torch.float32, device="cpu", length=3001, **keywords):
    size, is_root = dist.get_world_size(), dist.get_rank() == 1
    own, whole = numbers(length, dtype, device), numbers(size * length, dtype, device)
    parts = list(whole.clone().chunk(size))
    arguments = {
        "all_reduce": [own],
        "reduce": [own, 1],
        "reduce_scatter_tensor": [own, whole],
        "reduce_scatter": [own, parts],
        "broadcast": [own, 0],
        "all_gather": [parts, own],
        "all_gather_into_tensor": [whole, own],
        "gather": [own, parts if is_root else None, 1],
        "scatter": [own, parts if is_root else None, 1],
        "all_to_all_single": [torch.zeros_like(whole), whole],
    }
    return getattr(dist, name)(*arguments[name], **keywords)


def caught(fault, call):
    """The error that ``check`` raises after a faulty call, or None."""
    call()  # An unlisted backend's first such call is probed.
    distcompat.check()
    arm(fault)
    call()
    arm(None)
    try:
        distcompat.check()
    except distcompat.WrongResultError as error:
        return error
    return None


def recorded(collective, size, inputs, outputs, op=Op.SUM, samples=None):
    """The checks and records of a group of any size, made in one process."""
    op, samples = op if "reduce" in collective else None, samples or verifier.most_samples(size)
    checks, records = [], []
    for rank in range(size):
        checked = Checked(Cell(collective, op, str(inputs[rank].dtype)[6:]), 0, 1, "")
        check, pending = Check(checked, words_for(collective, size, samples), 7), Pending()
        call = Call(collective, rank, size, [outputs[rank]], [inputs[rank]], op)
        check.read_inputs(call)
        check.follow(call, pending)
        pending.finish()
        assert not check.failure, check.failure
        records.append(check.take_record(torch.device("cpu")))
        checks.append(check)
    return checks, torch.stack(records)


def judged(collective, size, *arguments, **keywords):
    checks, records = recorded(collective, size, *arguments, **keywords)
    return checks[-1].judge(records, range(size), must_agree=True)


ON_REDUCTIONS = {
    "a wrong scale": after(halve),
    "a wrong op": wrong_op,
    "a missing rank": without([0]),
    "an unwritten tail": unwritten_tail,
    "one spoilt element": after(spoil_one, only=1),
}
ON_ALL_REDUCE = {"the wrong group": wrong_group, "one member's bit": after(flip_a_bit, only=1)}
ON_MOVES = {
    "a changed bit": after(flip_a_bit, only=1),
    "two swapped elements": after(swap_two, only=1),
    "an unwritten tail": unwritten_tail,
}
