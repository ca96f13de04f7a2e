"""Intercepts the functional collectives, which DTensor and ``torch.compile`` use.

Their kernels are C++, and call the group without going through its Python methods. A kernel that we
register for the device takes priority over them, and is invisible to autograd and to the compiler.
Up to torch 2.2 the kernels are Python, so the wrappers on the methods are enough.
"""

import functools
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.c10d import arguments, dynamo, outline, process_groups, spelling, work_registry
from distcompat.c10d.process_groups import Group
from distcompat.fallbacks import executor, layout, staging
from distcompat.fallbacks.finish import Started
from distcompat.fallbacks.latest import LatestFunctional
from distcompat.fallbacks.order import Order
from distcompat.fallbacks.pending import Pending
from distcompat.groups.registry import Registry
from distcompat.groups.state import GroupState
from distcompat.intercept import calls, decision, other_devices
from distcompat.intercept.ledger import Ledger, Patch
from distcompat.intercept.methods import Methods
from distcompat.plan.calls import DTYPE_NAMES, Call
from distcompat.plan.cells import UNCOALESCED, Cell, Collective, Op
from distcompat.plan.fallback_names import Fallback

_bindings: Any = torch._C._distributed_c10d

_NEVER_COALESCED = ("all_reduce", "all_reduce_", "all_gather_into_tensor_out")
_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
_STOCK = "CompositeExplicitAutograd"
_COLLECTIVES = {
    "all_reduce": Collective.ALL_REDUCE,
    "all_reduce_": Collective.ALL_REDUCE,
    "all_reduce_coalesced": Collective.ALL_REDUCE,
    "all_reduce_coalesced_": Collective.ALL_REDUCE,
    "all_gather_into_tensor": Collective.ALL_GATHER_TENSOR,
    "all_gather_into_tensor_out": Collective.ALL_GATHER_TENSOR,
    "all_gather_into_tensor_coalesced": Collective.ALL_GATHER_TENSOR,
    "reduce_scatter_tensor": Collective.REDUCE_SCATTER_TENSOR,
    "reduce_scatter_tensor_out": Collective.REDUCE_SCATTER_TENSOR,
    "reduce_scatter_tensor_coalesced": Collective.REDUCE_SCATTER_TENSOR,
    "all_to_all_single": Collective.ALL_TO_ALL_SINGLE,
    "broadcast": Collective.BROADCAST,
    "broadcast_": Collective.BROADCAST,
    "reduce": Collective.REDUCE,
    "gather": Collective.GATHER_TENSOR,
    "scatter": Collective.SCATTER,
}
OPS = {f"{namespace}::{name}" for namespace in _NAMESPACES for name in _COLLECTIVES}
"""The ops that get a kernel of ours, if this torch has them."""
_SIMPLE = ("all_reduce", "all_reduce_", "all_gather_into_tensor", "reduce_scatter_tensor")
"""The ops that training calls most. Each takes one tensor, and then only hashable arguments."""
_COALESCED = {single: coalesced for coalesced, single in UNCOALESCED.items()}


def register(
    ledger: Ledger,
    registry: Registry,
    methods: Methods,
    device: str,
    wrapped: Set[Collective],
    reason: str,
) -> None:
    """Register a kernel on ``device`` for each op that may call a ``wrapped`` collective."""
    for namespace in _NAMESPACES:
        for name, collective in _COLLECTIVES.items():
            op = free_op(ledger, namespace, name, device)
            if op is not None and not wrapped.isdisjoint(_forms(name)):
                kernel = _Kernel(op, name, collective, device, registry, methods)
                read = outline.functional_reader(collective, kernel.parameters)
                entry = _entry(kernel) if name in _SIMPLE else kernel
                add_kernel(ledger, op, device, registry.recorder.recorded(entry, read), reason)


def free_op(ledger: Ledger, namespace: str, name: str, device: str) -> Any:
    """Return the op, or None if torch lacks it or the device already has a kernel for it."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None or not hasattr(_bindings, "_resolve_process_group"):
        return None
    op, key = packet.default, torch._C._dispatch_key_for_device(device)
    is_taken = (op.name(), device) in ledger or op.has_kernel_for_dispatch_key(key)
    return op if op.has_kernel_for_dispatch_key(_STOCK) and not is_taken else None


def add_kernel(
    ledger: Ledger, op: Any, device: str, kernel: Callable[..., Any], reason: str
) -> None:
    library = torch.library.Library(op.namespace, "IMPL")
    key = torch._C._dispatch_key_for_device(device)
    ledger.record((op.name(), device), Patch(f"{op.name()}[{key}]", reason, library._destroy))
    library.impl(op, kernel, key)


def stock_kernel(op: Any) -> Callable[..., Any]:
    """Return a function that calls torch's own kernel for the op, bypassing ours."""
    return functools.partial(op._op_dk, getattr(torch._C.DispatchKey, _STOCK))


def _forms(name: str) -> Iterator[Collective]:
    """Yield the collectives that torch's kernel for this op may call.

    Some releases use the coalesced form even for one tensor.
    """
    collective = _COLLECTIVES[name]
    yield collective
    if collective is Collective.GATHER_TENSOR:
        yield Collective.GATHER
    elif collective in _COALESCED and name not in _NEVER_COALESCED:
        yield _COALESCED[collective]


def _entry(general: "_Kernel") -> Callable[..., Any]:
    """Return a kernel with a fast path for calls like one that needed no repair before.

    Such a call costs one look-up and a redispatch. Any other goes to ``general``.
    """
    decisions, name = general.registry.decisions, id(general)

    def entry(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            stock, order = decisions[name, tensor.dtype, args]
        except Exception:  # The call is new, or its group is an object that has no hash.
            stock = None
        if stock and not kwargs and tensor.is_contiguous() and tensor.ndim:
            return _natively(order, stock, tensor, *args)
        return general(tensor, *args, **kwargs)

    dynamo.never_trace(entry)
    return entry


def _natively(order: Order | None, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run torch's own kernel, and remember its call as the group's latest."""
    if order is None:
        return stock(*args, **kwargs)
    device = listed(args[0])[0].device
    order.follow_steps(device)
    result = stock(*args, **kwargs)
    order.remember(LatestFunctional(listed(result)[-1], listed(args[0])), device, is_async=True)
    return result


def listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@dataclass
class _Kernel:
    """Our kernel for one functional collective on one device type."""

    op: Any
    name: str
    collective: Collective
    device: str
    registry: Registry
    methods: Methods

    def __post_init__(self) -> None:
        self.parameters = [argument.name for argument in self.op._schema.arguments]
        self._forms = tuple(_forms(self.name))
        self._stock = stock_kernel(self.op)
        self._in_place = self.name.endswith("_")
        into = getattr(torch.ops._c10d_functional, "all_gather_into_tensor_out", None)
        if self.name == "all_gather_into_tensor" and into is not None:
            # The stock kernel would make a coalesced call of one tensor, which is faulty on gloo
            # (gloo-coalesced-gather-race).
            into = stock_kernel(into.default)
            self._stock_as_single: Callable[..., Any] | None = functools.partial(_gather, into)
        else:
            self._stock_as_single = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the op by torch's own kernel if that gets it right, or else through `calls`."""
        given = dict(zip(self.parameters, args, strict=False), **kwargs)
        inputs = listed(args[0])
        if not inputs:
            return self._stock(*args, **kwargs)
        try:
            group = arguments.read_group(given["group_name"])
            op: Op | None = None
            factor: float | Tensor = 1.0
            if "reduce_op" in given:
                op, factor = arguments.read_named_op(given["reduce_op"])
        except (RuntimeError, KeyError, AttributeError, ValueError):
            return self._stock(*args, **kwargs)  # torch will say what is wrong.
        state = self.registry.state_of(group)
        if state is None or state.has_changed(group):
            return self._stock(*args, **kwargs)
        is_data = all(map(arguments.is_data, inputs))
        if self.device not in state.plans:
            target = other_devices.target(self.registry, group, state, self.device)
            if target is None or not is_data:
                return self._stock(*args, **kwargs)
            return self._staged(group, state, target, args, kwargs)
        dtypes = [DTYPE_NAMES[t.dtype] for t in inputs if t.dtype in DTYPE_NAMES]
        cells = [Cell(self.collective, op, dtype) for dtype in dtypes]
        state.probe_if_due(group, inputs[0].device, cells)
        if not is_data:
            return self._stock(*args, **kwargs)

        plan, order = state.plans[self.device], state.orders.get(self.device)
        # torch's kernel cannot read a factor in the op's name, which only distcompat puts there.
        has_factor = op is Op.PREMUL_SUM and ":" in str(given["reduce_op"])
        stock = None if has_factor else self._native_kernel(group, state, cells, inputs)
        keeps_layout = executor.keeps_layout(plan, [*inputs, *listed(kwargs.get("out", []))])
        template = Call(self.collective, *state.place_in(group), [], [], op, factor)
        if state.observes:
            # The stock kernel calls a subclass's wrappers, which count for themselves.
            if not (stock and keeps_layout) and type(group) is dist.ProcessGroup:
                for tensor in inputs:
                    self._complete(call := template.but(inputs=[tensor]), given)
                    decision.observe(self.registry, plan, call)
            return self._stock(*args, **kwargs)
        if stock is None or state.verifiers:
            results = self._start(group, state, template, inputs, given)
            return results[0] if isinstance(args[0], Tensor) else results
        if not keeps_layout:
            return self._on_contiguous_copies(stock, group, state, args, kwargs)
        if self.name in _SIMPLE and not kwargs and _keeps_its_name(group, args[1:]):
            self.registry.remember((id(self), inputs[0].dtype, args[1:]), (stock, order))
        return _natively(order, stock, *args, **kwargs)

    def _native_kernel(
        self, group: Group, state: GroupState, cells: list[Cell], inputs: list[Tensor]
    ) -> Callable[..., Any] | None:
        """Return a kernel of torch's that gets this call right, or None.

        Only facts that all ranks share are used, because torch's kernel may not make the same calls
        on the backend as we do.
        """
        if self.collective is Collective.ALL_GATHER_TENSOR and not all(map(Tensor.dim, inputs)):
            return None
        if executor.mixes_dtypes(state.plans[self.device], self._forms[-1], inputs):
            return None
        gaps = [
            form
            for form in self._forms
            if any(state.may_repair(self.device, cell._replace(collective=form)) for cell in cells)
        ]
        if not gaps:
            return self._stock
        # C++ does not reach a Python subclass's own all-gather.
        may_be_single = type(group) is dist.ProcessGroup and not state.observes
        return self._stock_as_single if may_be_single and self.collective not in gaps else None

    def _start(
        self, group: Group, state: GroupState, template: Call, inputs: list[Tensor], given: Any
    ) -> list[Tensor]:
        """Make the call through `calls`, and register its Work for ``wait_tensor``."""
        singles = [template.but(inputs=[tensor]) for tensor in inputs]
        results, call = [self._complete(call, given) for call in singles], singles[0]
        if len(singles) > 1:
            sent = results if self.collective is Collective.ALL_REDUCE else inputs
            call = template.but(
                collective=_COALESCED[self.collective], inputs=sent, outputs=results
            )
        options = spelling.with_config(call, given.get("config"))
        work = self.methods.calls.run(group, state, call, options)
        for result in results:
            work_registry.register(result, work)
        return results

    def _complete(self, call: Call, given: dict[str, Any]) -> Tensor:
        """Allocate the op's result and fill in the call, as torch's kernel would. Return it."""
        (tensor,) = call.inputs
        call.peer = given.get("src", given.get("dst"))
        is_root = call.peer in (None, call.rank)
        rows, row = (tensor.shape[0], tensor.shape[1:]) if tensor.dim() else (1, ())
        result: Tensor
        match self.collective:
            case Collective.ALL_REDUCE | Collective.BROADCAST | Collective.REDUCE:
                result = tensor if self._in_place else layout.copy(tensor, layout.blank(tensor))
                call.inputs = [result]
            case _ if "out" in given:
                result = given["out"]
            case Collective.ALL_GATHER_TENSOR | Collective.GATHER_TENSOR:
                result = layout.blank(tensor, [rows * call.size, *row])
            case Collective.REDUCE_SCATTER_TENSOR | Collective.SCATTER:
                result = layout.blank(tensor, [rows // call.size, *row])
            case _:
                call.input_splits = tuple(map(int, given["input_split_sizes"]))
                call.output_splits = tuple(map(int, given["output_split_sizes"]))
                result = layout.blank(tensor, [sum(call.output_splits), *row])
        call.outputs = [result]
        if self.collective is Collective.SCATTER:
            call.inputs = list(tensor.tensor_split(call.size)) if is_root else []
        elif self.collective is Collective.BROADCAST:
            unused_side = call.outputs if is_root else call.inputs
            unused_side.clear()
        elif not is_root:
            call.outputs, result = [], layout.blank(result)
            result.view(-1).view(torch.uint8).zero_()
        return result

    def _staged(
        self, group: Group, state: GroupState, target: staging.Target, args: Any, kwargs: Any
    ) -> Any:
        """Run the op on copies on the staging device, and copy the results back.

        The op itself is called again, so that the backend gets the same call as from a rank that
        needs no staging.
        """
        self.registry.count(other_devices.fallback_for(target.device.type))
        inputs, op = listed(args[0]), self.op
        if order := state.order_for(inputs[0].device, target.device):
            order.wait(target.device)
        if self.collective in (Collective.ALL_REDUCE, Collective.BROADCAST):
            op = getattr(torch.ops._c10d_functional, f"{self.name.rstrip('_')}_")  # No second copy.
        results = _on_copies(op, list(map(target.copy, inputs)), target.blank, args, kwargs)
        outputs = self._written(args, kwargs)
        outputs = outputs or [layout.blank(t, device=inputs[0].device) for t in results]
        _copy_back(group, state, results, outputs)
        return outputs[0] if isinstance(args[0], Tensor) else outputs

    def _on_contiguous_copies(
        self, stock: Callable[..., Any], group: Group, state: GroupState, args: Any, kwargs: Any
    ) -> Any:
        """Run torch's kernel on contiguous copies, and copy the results back.

        The other ranks' tensors may be contiguous, so this rank must use the same kernel as they
        do.
        """
        self.registry.count(Fallback.CONTIGUOUS)
        inputs, order = listed(args[0]), state.orders.get(self.device)
        if order is not None:
            order.wait(inputs[0].device)
        dense = [t if layout.is_plain(t) else layout.copy(t, layout.blank(t)) for t in inputs]
        layout.record_stream(inputs, inputs[0].device)
        op = functools.partial(_natively, order, stock)
        results = _on_copies(op, dense, _plain_blank, args, kwargs)
        outputs = self._written(args, kwargs) or results
        _copy_back(group, state, results, outputs)
        return outputs[0] if isinstance(args[0], Tensor) else outputs

    def _written(self, args: Any, kwargs: Any) -> list[Tensor]:
        """Return the script's own tensors that the op must write to."""
        return listed(args[0] if self._in_place else kwargs.get("out", []))


def _on_copies(
    op: Callable[..., Any],
    copies: list[Tensor],
    blank: Callable[[Tensor], Tensor],
    args: Any,
    kwargs: Any,
) -> list[Tensor]:
    """Call ``op`` with ``copies`` as its input, and with ``blank(out)`` for any ``out=``."""
    if "out" in kwargs:
        kwargs = {**kwargs, "out": blank(kwargs["out"])}
    return listed(op(copies[0] if isinstance(args[0], Tensor) else copies, *args[1:], **kwargs))


def _plain_blank(tensor: Tensor) -> Tensor:
    return tensor if layout.is_plain(tensor) else layout.blank(tensor)


def _copy_back(
    group: Group, state: GroupState, results: list[Tensor], outputs: list[Tensor]
) -> None:
    """Copy each result to its output once the op has finished, unless the two are one tensor."""
    for result, output in zip(results, outputs, strict=True):
        if result is not output:
            pending = Pending(
                [LatestFunctional(result, [], is_ours=True)], buffers=[result, output]
            )
            pending.then(functools.partial(layout.copy, result, staging.writable(output)))
            started = Started(pending, [output], result.device, output.device, True, False)
            work_registry.register(output, calls.conclude(group, state, started, "collectives"))


def _gather(into: Callable[..., Tensor], tensor: Tensor, size: int, *args: Any) -> Tensor:
    """Do a functional all-gather by its ``out=`` form, which is never coalesced."""
    rows, *rest = tensor.shape
    return into(tensor, size, *args, out=layout.blank(tensor, (size * rows, *rest)))


def _keeps_its_name(group: Group, args: tuple[Any, ...]) -> bool:
    """Whether a decision can be cached under these arguments.

    They must keep meaning this group, with these ranks, until the registry is changed.
    """
    is_plain = type(group) is dist.ProcessGroup and process_groups.is_made_by_torch(group)
    is_named = all(isinstance(arg, str | int | None) for arg in args)
    return is_plain and is_named and not process_groups.has_a_world_for_each_thread()


dynamo.never_trace(_Kernel.__call__)
