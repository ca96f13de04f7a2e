"""Simulated vendor backends: each documented fault, with its exact error, under the real name."""

import math
from dataclasses import dataclass

import standins
import torch
import torch.distributed as dist
from standins import done

BITWISE = ("BAND", "BOR", "BXOR")
COMMON = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
}


FLOAT8 = {
    getattr(torch, f"float8_{name}", None) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
}


def scaled_sum(call, factor, in_place=False):
    """A correct PREMUL_SUM or AVG, which gloo may lack."""
    originals = [tensor.clone() for tensor in call.inputs]
    for tensor in call.inputs:
        tensor.mul_(factor)
    call.run("SUM").wait()
    if "scatter" in call.method and not in_place:
        for tensor, original in zip(call.inputs, originals, strict=True):
            tensor.copy_(original)
    return done(call)


def healthy(call):
    if call.op == "AVG" and call.dtype is torch.float16:  # As NCCL, whose sum cannot overflow.
        scaled_sum(call, 1 / 16)
        for output in call.tensors[:1]:
            output.mul_(16 / call.group.size())
        return done(call)
    return scaled_sum(call, call.factor) if call.op == "PREMUL_SUM" else call.run()


def refuse_like_torch(call, name):
    if call.op in BITWISE:
        raise ValueError(f"Cannot use ReduceOp.{call.op} with {name}")
    is_moved_as_bytes = call.op is None and call.dtype in FLOAT8
    if call.tensors and call.dtype not in COMMON and not is_moved_as_bytes:
        raise TypeError(f"Input tensor data type is not supported for {name} process group: Short")
    if not all(tensor.is_contiguous() for tensor in call.tensors):
        raise ValueError("Tensors must be contiguous")


def xccl_2_10(call):
    if call.op == "PREMUL_SUM":
        raise ValueError("Cannot use ReduceOp.PREMUL_SUM with XCCL")
    return xccl_healthy(call)


def xccl_healthy(call):
    refuse_like_torch(call, "XCCL")
    return healthy(call)


def xccl_2_11_across_nodes(call):
    """Small messages stand for those that stay within a node."""
    if call.op == "PREMUL_SUM" and call.tensors[0].numel() > 8:
        raise RuntimeError("user-defined reduction operations are not supported for scale-out path")
    return xccl_healthy(call)


def xccl_2_12(call):
    if call.op == "PREMUL_SUM" and call.method == "reduce":
        raise ValueError("Cannot use ReduceOp.PREMUL_SUM with XCCL")
    if call.op == "PREMUL_SUM" and call.method == "_reduce_scatter_base":
        refuse_like_torch(call, "XCCL")
        return scaled_sum(call, call.factor, in_place=True)
    return xccl_healthy(call)


def xccl_scheduler_path(call):
    if call.op == "AVG" and call.tensors[0].numel() > 8:
        raise RuntimeError(
            "oneCCL: coll_param.cpp:455 validate: EXCEPTION: average operation is not supported "
            "for the scheduler path"
        )
    return xccl_healthy(call)


def xccl_divides_twice(call):
    """At the reported sizes that the probe does not try."""
    is_float = call.op == "AVG" and call.dtype in COMMON and call.dtype.is_floating_point
    if is_float and call.tensors[0].numel() in (2, 4, 28, 30, 31, 33):
        return scaled_sum(call, call.group.size() ** -2)
    return xccl_healthy(call)


def xccl_integer_min(call):
    if call.op in ("MIN", "MAX") and not call.dtype.is_floating_point:
        refuse_like_torch(call, "XCCL")
        return call.run("SUM")
    return xccl_healthy(call)


def ccl_on_xpu(call):
    if call.op in ("AVG", "PREMUL_SUM", *BITWISE):
        raise RuntimeError(
            f"Cannot use ReduceOp.{call.op.replace('PREMUL_SUM', 'UNKNOWN')} with XPU"
        )
    return ccl_on_cpu(call)


def refuse_like_ccl_on_cpu(call):
    if call.op in ("AVG", "PREMUL_SUM", *BITWISE):
        raise IndexError("map::at")
    if not all(tensor.is_contiguous() for tensor in call.tensors):
        raise RuntimeError("input dense tensor has to be contiguous")


def ccl_on_cpu(call):
    refuse_like_ccl_on_cpu(call)
    return call.run()


def rccl_healthy(call):
    """AMD's RCCL runs under the name "nccl", with its messages. NCCL itself runs on `fakecuda`."""
    refuse_like_torch(call, "NCCL")
    return healthy(call)


def one_rank_tail(call):
    if call.group.size() > 1 or call.op not in ("AVG", "PREMUL_SUM"):
        return rccl_healthy(call)
    refuse_like_torch(call, "NCCL")
    if not call.dtype.is_floating_point:
        return healthy(call)
    output = call.tensors[0].view(-1)
    count, pack = output.numel(), 16 // output.element_size()
    blocks = min(32, math.ceil(count * output.element_size() / 16384))
    covered = blocks * math.ceil(count // blocks / pack) * pack
    before = output[covered:].clone()
    healthy(call).wait()
    output[covered:] = before
    return done(call)


def rccl_direct_reduce_scatter(call):
    is_direct = "scatter" in call.method and call.tensors[0].numel() > 8
    if is_direct and call.op in ("AVG", "PREMUL_SUM"):
        refuse_like_torch(call, "NCCL")
        return call.run("SUM")
    return rccl_healthy(call)


def xccl_picks_its_all_to_all(call):
    """Each rank goes by its own splits. Where the real one would hang, this raises."""
    if call.method == "alltoall_base":
        is_uniform = len({*call.args[2], *call.args[3]}) <= 1
        if len(set(call.group.inner._exchange(is_uniform))) > 1:
            raise RuntimeError("an all-to-all on some ranks, and sends and recvs on others")
    return xccl_healthy(call)


def xccl_ignores_refusals(call):
    is_refused = call.op == "AVG" and call.tensors[0].numel() > 8
    return done(call) if is_refused else xccl_healthy(call)


def ucc(call):
    if (
        call.method in ("allgather", "reduce_scatter")
        and len({*map(torch.numel, call.tensors)}) > 1
    ):
        raise RuntimeError("UCC would write past a part's end")
    if call.op == "PREMUL_SUM":
        raise RuntimeError("Not supported ReduceOp for UCC")
    return call.run()


def one_by_one(method, count):
    def coalesced(self, *args, **named):
        lists, options = args[:count], [*args[count:], *named.values()]
        for tensors in zip(*lists, strict=True):
            work = getattr(self, method)(*(tensors if count > 1 else [[*tensors]]), *options)
            work.wait()
        return done(standins.Call(self, method, lists))

    return coalesced


COALESCED = {
    "allreduce_coalesced": lambda self, tensors, options: one_by_one("allreduce", 1)(
        self, tensors, standins.plain_options(options)
    ),
    **dict.fromkeys(
        ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
        one_by_one("_allgather_base", 2),
    ),
    **dict.fromkeys(
        ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
        one_by_one("_reduce_scatter_base", 2),
    ),
}


@dataclass(frozen=True)
class Vendor:
    backend: str
    behave: object
    torch: str = "2.10.0a0+git449b176"
    rccl: tuple = (2, 28, 3)

    def register(self, **keywords):
        """On the CPU, over gloo."""
        self._pretend()
        return standins.register(self.backend, self.behave, extra=COALESCED, **keywords)

    def register_on_the_accelerator(self, **keywords):
        from accelerator import backend

        self._pretend()
        backend.register(self.backend, self.behave, **keywords)

    def _pretend(self):
        torch.__version__ = type(torch.__version__)(self.torch)
        torch.version.hip = "7.12" if self.backend == "nccl" else None
        torch.cuda.nccl.version = lambda: self.rccl
        vars(dist).pop("ProcessGroupNCCL", None)


VENDORS = {
    "xccl 2.10": Vendor("xccl", xccl_2_10),
    "xccl 2.11 across nodes": Vendor("xccl", xccl_2_11_across_nodes, "2.11.0+xpu"),
    "xccl 2.12": Vendor("xccl", xccl_2_12, "2.12.0+xpu"),
    "xccl scheduler path": Vendor("xccl", xccl_scheduler_path, "2.13.0+xpu"),
    "xccl divides twice": Vendor("xccl", xccl_divides_twice, "2.9.0+xpu"),
    "xccl integer min": Vendor("xccl", xccl_integer_min),
    "ccl on xpu": Vendor("ccl", ccl_on_xpu),
    "ccl on cpu": Vendor("ccl", ccl_on_cpu),
    "rccl one-rank tail": Vendor("nccl", one_rank_tail),
    "rccl healthy": Vendor("nccl", rccl_healthy, "2.16.0"),
    "rccl direct": Vendor("nccl", rccl_direct_reduce_scatter),
    "unlisted": Vendor("unlisted", xccl_2_10),
    "ucc": Vendor("ucc", ucc),
    **{
        f"{name} one-rank tail": Vendor(name, one_rank_tail)
        for name in ("unlisted", "ncclx", "hccl")
    },
}


def doubles_floats(call):
    """A fault that no catalogue has, in the calls that any job makes."""
    work = rccl_healthy(call)
    if call.op == "SUM" and call.dtype == torch.float32:
        call.tensors[0].mul_(2)
    return work
