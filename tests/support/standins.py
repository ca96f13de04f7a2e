"""Simulated backends: ProcessGroups that move real data over gloo, and misbehave to order."""

from typing import NamedTuple

import torch
import torch.distributed as dist

# Each collective's method on a gloo backend, and the other names that torch has used for it.
_METHODS = {
    "allreduce": (),
    "reduce": (),
    "reduce_scatter": (),
    "_reduce_scatter_base": ("reduce_scatter_single",),
    "broadcast": (),
    "allgather": (),
    "_allgather_base": ("all_gather_single",),
    "gather": (),
    "scatter": (),
    "alltoall_base": ("all_to_all_single",),
    "send": (),
    "recv": (),
    "barrier": (),
}


class Summary(NamedTuple):
    """What the members of a group must agree on, and the elements in its largest tensor."""

    method: str
    op: str | None
    dtype: torch.dtype | None
    size: int
    elements: int


class Call:
    """What a stand-in's ``behave`` is given. ``run()`` makes the call on gloo."""

    def __init__(self, group, method, args):
        self.group, self.method, self.args = group, method, args
        self.tensors = list(_tensors(args))
        self.dtype = self.tensors[0].dtype if self.tensors else None
        op = getattr(args[-1], "reduceOp", None) if args else None
        self.op = None if op is None else op.op.name

    @property
    def summary(self):
        elements = max((tensor.numel() for tensor in self.tensors), default=0)
        return Summary(self.method, self.op, self.dtype, self.group.size(), elements)

    @property
    def factor(self):
        return self.args[-1].reduceOp.__getstate__()[1]

    @property
    def inputs(self):
        """Of a reduction."""
        return self.tensors[1:] if "scatter" in self.method else self.tensors

    def run(self, op=None):
        args = self.args
        if op is not None:
            options = type(args[-1])()
            options.reduceOp = getattr(dist.ReduceOp, op)
            if hasattr(options, "rootRank"):
                options.rootRank = args[-1].rootRank
            args = (*args[:-1], options)
        return getattr(self.group.inner, self.method)(*args)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def register(
    name, behave=Call.run, methods=tuple(_METHODS), created=None, extra=None, devices=("cpu",)
):
    """Register a backend whose ``methods`` each return ``behave(call)``. Returns its class."""

    class StandIn(dist.ProcessGroup):
        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)
            if created:
                created(self)
            self.inner = dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, timeout)

        def getBackendName(self):
            return name

        def _set_group_name(self, group_name):
            self._name = group_name

        @property
        def group_name(self):
            return self._name

    def forwarding(method):
        return lambda self, *args, **named: behave(Call(self, method, (*args, *named.values())))

    for method in methods:
        for spelling in (method, *_METHODS[method]):
            setattr(StandIn, spelling, forwarding(method))
    for attribute, value in (extra or {}).items():
        setattr(StandIn, attribute, value)
    register_name(name, StandIn, devices=list(devices))
    return StandIn


def register_name(name, create, **keywords):
    """Also under the name of one of torch's own backends."""
    is_built_in = name in ("nccl", "xccl", "ucc")
    if is_built_in and hasattr(dist.Backend, name.upper()):
        delattr(dist.Backend, name.upper())
    dist.Backend.register_backend(name, create, **keywords)
    if is_built_in:
        # Then torch does not know the name as one of its own, and looks among the plugins.
        setattr(dist.Backend, name.upper(), dist.Backend.UNDEFINED)


def plain_options(coalesced):
    options = dist.AllreduceOptions()
    options.reduceOp = coalesced.reduceOp
    return options


def done(call):
    future = torch.futures.Future()
    future.set_result(call.tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)
