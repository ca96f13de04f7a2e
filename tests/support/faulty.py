"""For ``doctor --import faulty --backend faulty``: gloo, with the faults that variables ask for.

Each variable is an expression over the names in `facts`.

    CORRUPT        add 3 to the last element of the result
    SEND_CORRUPT   add 3 to that of the input instead
    LATE           seconds to sleep inside the call
    RAISE, ABORT   refuse the call, or end the process
"""

import collections
import os
import time

import standins
import torch.distributed as dist

NAMES = ("CORRUPT", "SEND_CORRUPT", "LATE", "RAISE", "ABORT")
FAULTS = {name: compile(os.environ.get(name, "0"), name, "eval") for name in NAMES}

_counts = collections.Counter()


def facts(call):
    members = range(call.group.size())
    if len(members) < dist.get_world_size():
        members = dist.get_process_group_ranks(call.group)
    _counts[call.method] += 1
    return {
        "method": call.method,
        "op": call.op,
        "dtype": str(call.dtype).removeprefix("torch."),
        "size": max((t.numel() * t.element_size() for t in call.tensors), default=0),
        "rank": dist.get_rank(),
        "members": set(members),
        "number": _counts[call.method],
    }


def spoil(tensor):
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.is_contiguous():
        tensor.view(-1)[-1:] += 3


def behave(call):
    known = facts(call)
    asked = {name: eval(fault, known) for name, fault in FAULTS.items()}
    if asked["ABORT"]:
        os.abort()
    if asked["RAISE"]:
        raise RuntimeError("the stand-in refuses")
    if asked["LATE"]:
        time.sleep(asked["LATE"])
    if asked["SEND_CORRUPT"] and call.tensors:
        spoil(call.tensors[-1])
    work = call.run()
    if asked["CORRUPT"] and call.tensors:
        work.wait()
        spoil(call.tensors[0])
    return work


standins.register("faulty", behave)
