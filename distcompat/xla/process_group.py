"""Wraps ``ProcessGroupXla``, and the ``new_group`` that torch_xla puts in place of torch's."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.c10d import arguments, process_groups, spelling
from distcompat.c10d.outline import method_reader
from distcompat.c10d.process_groups import Group
from distcompat.errors import UnsupportedError
from distcompat.fallbacks import layout, shapes
from distcompat.intercept.ledger import ABSENT, Ledger, Patch
from distcompat.plan.calls import Call
from distcompat.plan.cells import POINT_TO_POINT, REDUCE_SCATTERS, UNCOALESCED, Cell, Collective
from distcompat.plan.fallback_names import Fallback
from distcompat.xla import aliases, collectives, objects, outlines, runtime
from distcompat.xla.collectives import OP_FALLBACKS, Collectives
from distcompat.xla.context import Context, Hooks
from distcompat.xla.meshes import Meshes
from distcompat.xla.replica_groups import ReplicaGroups

# torch_xla honours a subgroup in these. In the others it drops the group, or mistakes the root
# (xla-subgroups-dropped, xla-subgroup-broadcast-wrong-root).
_HONOUR_SUBGROUPS = (
    Collective.ALL_REDUCE,
    Collective.ALL_GATHER,
    Collective.ALL_GATHER_TENSOR,
    Collective.REDUCE_SCATTER,
    Collective.REDUCE_SCATTER_TENSOR,
)
_TAKE_UNEQUAL_GROUPS = (
    Collective.ALL_REDUCE,
    Collective.ALL_REDUCE_COALESCED,
    Collective.REDUCE,
    Collective.BROADCAST,
)


class GroupPatch:
    """Replaces the methods of ``ProcessGroupXla`` by ones that repair what torch_xla gets wrong."""

    def __init__(self, meshes: Meshes, hooks: Hooks, has_xm: Callable[[], bool]) -> None:
        self._meshes = meshes
        self._hooks = hooks
        self._has_xm = has_xm  # Whether xm is patched. Its import may end after the backend's.

    def apply(self, ledger: Ledger, backend: ModuleType) -> None:
        cls = backend.ProcessGroupXla
        for collective, names in spelling.METHODS.items():
            if collective is not Collective.BARRIER and collective not in POINT_TO_POINT:
                own = next((vars(cls)[name] for name in names if name in vars(cls)), ABSENT)
                for name in names:
                    make = functools.partial(self._method, collective, name, own)
                    ledger.replace(cls, name, "XLA lacks some ops, and drops subgroups", make)
        # Then send and recv are permutes, not channels.
        if "make_send_channel_id" not in vars(cls):
            for name in ("send", "recv"):
                ledger.wrap(cls, name, "it takes a group's rank for a replica", self._to_one_peer)

    def mesh(self, group: Group, call: Call, context: Context) -> ReplicaGroups:
        """Return the replica groups to pass to XLA for this call."""
        if call.size == 1 < runtime.size() and call.collective not in _TAKE_UNEQUAL_GROUPS:
            return [[rank] for rank in range(runtime.size())]
        completes = runtime.kind() != "NEURON" or context.mistrusts_groups
        return self._meshes.of(group, completes)

    def using(self, group: Group, call: Call, context: Context) -> Collectives:
        """Return the `Collectives` that run this call, or raise if its op cannot be done."""
        if not all(single.cell.has_meaning for single in call.uncoalesced()):
            raise UnsupportedError(
                f"Cannot use ReduceOp.{call.op} with {call.inputs[0].dtype} tensors in "
                f"{call.collective}: it has no meaning for that dtype."
            )
        if call.op in OP_FALLBACKS and not context.uses(OP_FALLBACKS[call.op]):
            raise UnsupportedError(
                f"XLA has no ReduceOp.{call.op}, and DISTCOMPAT_SKIP rules out its fallback, "
                f"{OP_FALLBACKS[call.op]}. Unset it."
            )
        members, groups = process_groups.members(group), self.mesh(group, call, context)
        return Collectives(members, groups, call.op, call.factor)

    def _method(self, collective: Collective, name: str, own: Any, _: Any, patch: Patch) -> Any:
        """Build the replacement for one method. ``own`` is torch_xla's method, or `ABSENT`."""
        read = method_reader(collective, name)

        def native(group: Group, *args: Any, **kwargs: Any) -> Any:
            if own is ABSENT:
                raise NotImplementedError(f"ProcessGroupXla has no {name} for these arguments.")
            return own(group, *args, **kwargs)

        def method(group: Group, *args: Any, **kwargs: Any) -> Any:
            is_ours = patch.active and self._has_xm() and process_groups.is_registered(group)
            place = group.rank(), group.size()
            parsed = is_ours and arguments.parse(collective, name, place, args, kwargs)
            stock = functools.partial(native, group, *args, **kwargs)
            if not parsed:
                return stock()
            call, options = parsed

            def with_tensors_of(other: Call, function: Callable[..., Any]) -> Any:
                return function(group, *spelling.spell(other, options)[1])

            if objects.is_move_on_the_cpu(call):
                staged = functools.partial(with_tensors_of, function=method)
                run = functools.partial(self._move_objects, call, stock, staged)
            elif all(tensor.device.type == "xla" for tensor in call.tensors):
                plain = functools.partial(with_tensors_of, function=native)
                run = functools.partial(self._run, group, call, stock, plain)
            else:
                return stock()
            traced = functools.partial(outlines.of_group, group, read, (group, *args), kwargs)
            return self._hooks.record(traced, run)

        method.__name__ = name
        return method

    def _context(self, call: Call) -> Context:
        context = self._hooks.context(call.collective, _is_in_a_subgroup(call))
        return replace(context, cell=Cell(call.collective, call.op))

    def _move_objects(
        self, call: Call, stock: Callable[[], Any], start: Callable[[Call], Any]
    ) -> Any:
        """Run an object collective's call on CPU tensors through the device."""
        if not self._context(call).uses(Fallback.XLA_OBJECTS):
            return stock()
        objects.move(call, start)
        return runtime.finished_work(call.outputs or call.inputs)

    def _run(
        self, group: Group, call: Call, stock: Callable[[], Any], native: Callable[[Call], Any]
    ) -> Any:
        """Run a call on XLA tensors: by torch_xla's method if that is right, or by `collectives`.

        ``stock`` makes the original call. ``native`` calls torch_xla's method with other tensors.
        """
        context = self._context(call)
        needs_group = _is_in_a_subgroup(call) and call.collective not in _HONOUR_SUBGROUPS
        if context.observes:
            context.uses(Fallback.XLA_SUBGROUPS, needs_group)
            if call.op in OP_FALLBACKS:
                context.uses(OP_FALLBACKS[call.op])
            return stock()
        if not _has_gap(call) and not (needs_group and context.uses(Fallback.XLA_SUBGROUPS)):
            # Older releases have stubs, which raise before they trace anything.
            with _mesh(group, self.mesh(group, call, context)), suppress(NotImplementedError):
                if not _needs_plain_tensors(call):
                    return stock()
                shapes.check(call)
                plain = _on_plain_tensors(call)
                native(plain)
                for output, result in zip(_written(call), _written(plain), strict=True):
                    aliases.assign(output, result)
                return runtime.finished_work(call.outputs or call.inputs)
        shapes.check(call)
        collectives.run(call, self.using(group, call, context))
        return runtime.finished_work(call.outputs or call.inputs)

    def _to_one_peer(
        self, original: Callable[..., Any], group: Group, tensors: Any, peer: int, tag: int = 0
    ) -> Any:
        """Send or receive, with the peer's group rank turned into a replica.

        Only two replicas make this permute, so no fallback can serve it.
        """
        replica = peer if self._hooks.observes() else process_groups.members(group)[peer]
        token = runtime.between_two.set(True)
        try:
            return original(group, tensors, replica, tag)
        finally:
            runtime.between_two.reset(token)


def _is_in_a_subgroup(call: Call) -> bool:
    return bool(call.size < process_groups.default_group().size())


def _has_gap(call: Call) -> bool:
    """Whether torch_xla's own method cannot do this call.

    Only facts that all ranks share are used. A rank that answered differently would put a different
    collective in its graph.
    """
    if call.op in OP_FALLBACKS or call.collective in UNCOALESCED:
        return True
    if call.collective in REDUCE_SCATTERS and not call.outputs[0].dim():
        return True
    is_rooted = call.peer is not None
    return call.cell.trait is not None or (not is_rooted and _is_reshaped(call))


def _is_reshaped(call: Call) -> bool:
    """Whether the call's tensors have shapes that torch allows and torch_xla does not."""
    gathers = call.collective is Collective.ALL_GATHER_TENSOR
    is_stacked = gathers and call.outputs[0].shape == (call.size, *call.inputs[0].shape)
    return shapes.is_reshaped(call) and not is_stacked


def _needs_plain_tensors(call: Call) -> bool:
    """Whether this rank must pass copies to torch_xla, as when a root's outputs are parameters.

    This may differ between ranks, because the collective itself stays the same.
    """
    is_refused = any(_is_refused(call, tensor) for tensor in _written(call))
    return is_refused or bool(call.input_splits) or (call.peer is not None and _is_reshaped(call))


def _written(call: Call) -> list[Tensor]:
    """Return the tensors that the call writes to.

    A broadcast's root writes to its tensor too, or its graph would drop the collective.
    """
    is_in_place = call.collective in (Collective.BROADCAST, Collective.REDUCE)
    return call.outputs or (call.inputs if is_in_place else [])


def _is_refused(call: Call, tensor: Tensor) -> bool:
    """Whether torch_xla may refuse to write to this tensor, as it does to a leaf."""
    return tensor.requires_grad and call.collective is not Collective.ALL_REDUCE


def _on_plain_tensors(call: Call) -> Call:
    """Return the same call as the other ranks make natively, on tensors that torch_xla accepts."""
    if call.collective is Collective.GATHER:
        # A gather ends the step, and a traced tensor would be one more output of the root's graph.
        (part,) = call.inputs
        blank = torch.empty(part.shape, dtype=part.dtype, device="cpu")
        return call.but(outputs=[blank.to(part.device) for _ in call.outputs])

    def plain(tensor: Tensor) -> Tensor:
        copy = tensor.detach()
        if call.collective is Collective.SCATTER:
            copy = copy.reshape(call.outputs[0].shape)
        return copy.clone()

    return layout.mapped(call, plain).but(input_splits=(), output_splits=())


@contextmanager
def _mesh(group: Group, groups: ReplicaGroups) -> Iterator[None]:
    """Give the group these replica groups for the length of one native call."""
    own, group._mesh = group._mesh, groups
    try:
        yield
    finally:
        group._mesh = own


def patch_new_group(ledger: Ledger, backend: ModuleType, uses: Callable[[], bool]) -> None:
    """Let ``new_group`` take all of torch's arguments (xla-new-group-arguments).

    torch_xla's replacement takes only four. The rest are passed around it, to the original that it
    calls.
    """
    if not hasattr(backend, "new_xla_process_group"):
        return
    known = inspect.signature(backend.new_xla_process_group).parameters
    names = list(inspect.signature(backend._orig_new_group_fn).parameters)
    held = threading.local()

    def outer(original: Callable[..., Group], *args: Any, **kwargs: Any) -> Group:
        given = dict(zip(names, args, strict=False), **kwargs)
        extra = {name: value for name, value in given.items() if name not in known}
        if not extra or not uses():
            return original(*args, **kwargs)
        held.extra = extra
        try:
            return original(**{name: given[name] for name in given.keys() - extra.keys()})
        finally:
            held.extra = {}

    def inner(original: Callable[..., Group], *args: Any, **kwargs: Any) -> Group:
        return original(*args, **kwargs, **getattr(held, "extra", {}))

    reason = "torch_xla's new_group lacks torch's newer arguments"
    ledger.wrap(backend, "_orig_new_group_fn", reason, inner)
    ledger.wrap(dist, "new_group", reason, outer)
    ledger.rebind(dist, ["new_group"])
