"""Brings the collectives of DistributedDataParallel within reach of the repairs.

DDP's C++ calls the group directly, and so bypasses our wrappers on its Python methods. Where that
would miss a repair or a check, the C++ is given a `Relay` in place of the group. The backend still
gets the same calls.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from distcompat.c10d import dynamo, outline, process_groups
from distcompat.c10d.process_groups import Group
from distcompat.environment.versions import release
from distcompat.groups.registry import Registry
from distcompat.intercept import other_devices, silent
from distcompat.intercept.calls import CPP_DROPS_WORKS
from distcompat.intercept.ledger import Ledger
from distcompat.plan.calls import DTYPE_NAMES
from distcompat.plan.cells import DTYPES, Cell, Collective, Op
from distcompat.plan.fallback_names import Fallback
from distcompat.plan.plan import Plan

# From torch 2.10 the reducer views complex gradients as real numbers.
_REDUCES_COMPLEX = (release(torch.__version__) or (3,)) < (2, 10)

_NOT_AVERAGED = (
    "DDP would silently not average this model's gradients on XLA (xla-ddp-never-averages). It is "
    "repaired."
)

_MADE_IN_CPP = {
    "_broadcast_coalesced": "DDP's broadcast of parameters or buffers",
    "_verify_params_across_processes": "DDP's comparison of the ranks' models",
}

_BOOKKEEPING = (
    Cell(Collective.ALL_GATHER, None, "int64"),
    Cell(Collective.BROADCAST, None, "int64"),
    Cell(Collective.BROADCAST, None, "int32"),
    Cell(Collective.ALL_REDUCE, Op.SUM, "int32"),
)
"""The calls that DDP makes for the parameters' shapes, the bucket order and unused parameters."""


class Relay(dist.ProcessGroup):
    """A Python process group that forwards calls from C++ to the real group's Python methods."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = group
        # Recent Works are kept for each dtype, since C++ may wait for the int32 map of unused
        # parameters after any number of gradient buckets.
        self._works: dict[torch.dtype, collections.deque[Any]] = {}

    def _kept(self, tensors: list[Tensor], work: Any) -> Any:
        """Return ``work``, keeping it alive on the releases whose C++ drops its Python half."""
        if CPP_DROPS_WORKS:
            self._works.setdefault(tensors[0].dtype, collections.deque(maxlen=4)).append(work)
        return work

    @dynamo.untraced
    def allreduce(self, tensors: Any, *options: Any) -> Any:
        return self._kept(tensors, self._group.allreduce(tensors, *options))

    @dynamo.untraced
    def broadcast(self, tensors: Any, *options: Any) -> Any:
        return self._kept(tensors, self._group.broadcast(tensors, *options))

    @dynamo.untraced
    def allgather(self, outputs: Any, inputs: Any, *options: Any) -> Any:
        return self._kept(inputs, self._group.allgather(outputs, inputs, *options))

    @dynamo.untraced
    def getSize(self) -> int:
        """Return the group's current size, which ``reconfigure`` can change.

        The reducer asks for it at every step, and divides the gradients by it.
        """
        return int(self._group.size())

    @dynamo.untraced
    def getRank(self) -> int:
        return int(self._group.rank())

    def getBackendName(self) -> str:
        # If this were just "gloo", DDP's logger would look for a gloo backend in the relay itself.
        return f"{self._group.name()}, relayed"


class _CopyingRelay(Relay):
    """A relay that all-reduces copies of the buckets, to repair xla-ddp-never-averages.

    On XLA, the views of a bucket do not see an all-reduce in place. If the result is another
    tensor, the reducer makes new views of it. Copying a lazy tensor is free.
    """

    @dynamo.untraced
    def allreduce(self, tensors: Any, *options: Any) -> Any:
        return super().allreduce([tensor.clone() for tensor in tensors], *options)


def has_gaps(plan: Plan) -> bool:
    """Return whether DDP needs to be patched under this plan.

    DDP only all-reduces with SUM, broadcasts and all-gathers flat buffers, so other gaps do not
    matter. In debug mode on gloo it always needs the patch (ddp-debug-detail-crash).
    """
    if plan.backend == "gloo" and process_groups.compares_calls():
        return True
    used = {cell[:2] for cell in _BOOKKEEPING}
    return bool(plan.limits) or any(cell[:2] in used and cell.trait is None for cell in plan.routes)


def patch(ledger: Ledger, registry: Registry, reason: str) -> None:
    """Wrap the points at which DDP hands its group to C++, and those that the watch records."""

    def relayed(group: Group, tensors: Sequence[Tensor], sums: bool = False) -> Group:
        """Return the group for C++ to use on these tensors: a relay if needed, or else itself.

        Every rank calls this, so any probe that is due also runs here.
        """
        state = registry.state_of(group) if isinstance(group, dist.ProcessGroup) else None
        if state is None or not tensors or state.has_changed(group):
            return group
        target = other_devices.target(registry, group, state, tensors[0].device.type)
        device = target.device if target else tensors[0].device
        dtypes = dict.fromkeys(DTYPE_NAMES[t.dtype] for t in tensors if t.dtype in DTYPE_NAMES)
        cells = [*_BOOKKEEPING, *(_cell(dtype, sums) for dtype in dtypes)]
        state.probe_if_due(group, device, cells)
        state.follow_steps()
        plan = state.plans.get(device.type)
        if plan is None or plan.traits.is_traced:
            return group
        is_mixed = any(other_devices.target_type(group, state, t.device.type) for t in tensors)
        is_needed = is_mixed or state.verifiers or any(map(plan.may_repair, cells))
        return Relay(group) if is_needed else group

    def for_reducer(model: Any, parameters: Sequence[Tensor]) -> Group:
        """Return the group or the relay that a model's reducer should use."""
        group = model.process_group
        if _misleads_logger(group) and registry.allows(group, Fallback.DDP_DEBUG_RELAY):
            return Relay(group)
        if not _loses_averages(model, parameters) or not registry.allows(group, Fallback.XLA_DDP):
            return relayed(group, parameters, sums=True)
        silent.say_once(registry.warned, Fallback.XLA_DDP, _NOT_AVERAGED, group.rank() == 0)
        return _CopyingRelay(group)

    def on_tensors(
        original: Callable[..., None], process_group: Group, *args: Any, **kwargs: Any
    ) -> None:
        tensors = args[0] if args else kwargs.get("tensors", kwargs.get("params", ()))
        original(relayed(process_group, tensors), *args, **kwargs)

    relays: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
    """The group or relay that each reducer uses.

    C++ keeps only its own half of a relay alive, and the model cannot hold one because it must stay
    picklable.
    """
    devices: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()
    # Recording each forward pass tells the watch that the calls it cannot see on a group are DDP's.
    note_forward = registry.recorder.recorded(lambda *_: None, _read_forward)

    def with_reducer(
        original: Callable[..., Any], model: Any, parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Build the model's reducer on a relay if it needs one, and restore the model's group."""
        group = model.process_group
        model.process_group = relay = for_reducer(model, parameters)
        try:
            result = original(model, parameters, *args, **kwargs)
        finally:
            model.process_group = group
        remember(model.reducer, relay, parameters)
        registry.recorder.models.add(model)
        return result

    def remember(reducer: Any, relay: Group, parameters: Sequence[Tensor]) -> None:
        relays[reducer] = relay
        if parameters and not isinstance(relay, Relay):
            devices[reducer] = parameters[0].device
            note_forward(relay, parameters[0].device)

    def with_new_group(original: Callable[..., None], model: Any, new_process_group: Group) -> None:
        """Change the model's group, and give its reducer a relay for the new one if needed."""
        original(model, new_process_group)
        if model.process_group is new_process_group:
            trained = [p for p in model._module_parameters if p.requires_grad]
            remember(model.reducer, relay := for_reducer(model, trained), trained)
            model.reducer._update_process_group(relay)

    @dynamo.untraced
    def before_backward(original: Callable[..., None], reducer: Any, *args: Any) -> None:
        """Order the coming all-reduces after our queued steps, and record the pass for the watch.

        Without a relay, no Python runs between this call and the buckets' all-reduces.
        """
        if (group := relays.get(reducer)) is not None and (state := registry.bound(group)):
            state.follow_steps()
            note_forward(group, devices.get(reducer))
        registry.recorder.models.note_sync(reducer)
        original(reducer, *args)

    @dynamo.untraced
    def before_forward(original: Callable[..., bool], reducer: Any) -> bool:
        """Record a forward pass. DDP calls this in each one with gradients, even in ``no_sync``."""
        registry.recorder.models.note_forward(reducer)
        return original(reducer)

    def relay_of(model: Any) -> Group:
        return relays.get(model.reducer) if hasattr(model, "reducer") else None

    def with_built_in_hook(original: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
        """Register ``fp16_compress_hook`` in place of the C++ FP16_COMPRESS hook on a relay.

        The C++ hook cannot read a future that Python has completed.
        """
        if isinstance(relay_of(model), Relay) and comm_hook_type.name == "FP16_COMPRESS":
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        else:
            original(model, comm_hook_type)

    def with_hook(original: Callable[..., None], model: Any, state: object, hook: Any) -> None:
        """Register a comm hook, wrapped if its result must be converted for the reducer."""
        restore: Callable[[Tensor, Tensor], Tensor] | None = None
        if isinstance(relay_of(model), _CopyingRelay):
            restore = _as_a_copy
        elif _REDUCES_COMPLEX and any(parameter.is_complex() for parameter in model.parameters()):
            restore = _as_complex
        original(model, state, hook if restore is None else _followed_by(hook, restore))

    for name, what in _MADE_IN_CPP.items():
        recorded = registry.recorder.recorded(on_tensors, functools.partial(_read_tensors, what))
        ledger.wrap(dist, name, reason, dynamo.untraced(recorded))
    ledger.wrap(DistributedDataParallel, "_ddp_init_helper", reason, with_reducer)
    if hasattr(DistributedDataParallel, "_update_process_group"):
        ledger.wrap(DistributedDataParallel, "_update_process_group", reason, with_new_group)
    reducer = torch._C._distributed_c10d.Reducer
    ledger.wrap(reducer, "prepare_for_backward", reason, before_backward)
    ledger.wrap(reducer, "_rebuild_buckets", reason, before_forward)
    ledger.wrap(DistributedDataParallel, "register_comm_hook", reason, with_hook)
    ledger.wrap(DistributedDataParallel, "_register_builtin_comm_hook", reason, with_built_in_hook)


def _read_tensors(what: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Describe one of the calls in `_MADE_IN_CPP` for the watch's recorder."""
    _, group, tensors, *_ = *args, *kwargs.values()
    return id(group), what, None, None, 0, tensors[0].device


def _read_forward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Describe a forward pass for the watch's recorder."""
    group, device = args
    return id(group), outline.DDP_FORWARD, None, None, 0, device


def _misleads_logger(group: Group) -> bool:
    """Return whether DDP's logger would take torch's debug wrapper for a gloo group.

    That is ddp-debug-detail-crash. Whether it crashes depends on what happens to be in memory, so
    we take no release to be safe.
    """
    if type(group) is not dist.ProcessGroup or not group._device_types or group.name() != "gloo":
        return False
    wrapper = getattr(torch._C._distributed_c10d, "_ProcessGroupWrapper", ())
    return any(isinstance(group._get_backend(device), wrapper) for device in group._device_types)


def _loses_averages(model: Any, parameters: Sequence[Tensor]) -> bool:
    """Return whether this model has xla-ddp-never-averages.

    From torch_xla 2.6, which goes with torch 2.6, that takes ``gradient_as_bucket_view``.
    """
    is_exposed = model.gradient_as_bucket_view or (release(torch.__version__) or (3,)) < (2, 6)
    return bool(is_exposed and parameters and parameters[0].device.type == "xla")


def _cell(dtype: str, sums: bool) -> Cell:
    if not sums:
        return Cell(Collective.BROADCAST, None, dtype)
    if _REDUCES_COMPLEX:
        return Cell(Collective.ALL_REDUCE, Op.SUM, dtype)
    return Cell(Collective.ALL_REDUCE, Op.SUM, DTYPES[dtype].real or dtype)


def _as_complex(result: Tensor, buffer: Tensor) -> Tensor:
    """View a hook's result as complex again if the bucket is complex.

    The future of ``all_reduce`` holds a real view, which the reducer before torch 2.10 would read
    as complex numbers.
    """
    is_view = buffer.is_complex() and not result.is_complex()
    return torch.view_as_complex(result.reshape(-1, 2)) if is_view else result


def _followed_by(
    hook: Callable[..., Any], restore: Callable[[Tensor, Tensor], Tensor]
) -> Callable[..., Any]:
    """Return a comm hook that runs ``hook``, and then ``restore(result, bucket's buffer)``."""

    def restoring_hook(
        state: object, bucket: torch._C._distributed_c10d.GradBucket
    ) -> torch.futures.Future[Tensor]:
        future: torch.futures.Future[Tensor] = hook(state, bucket)
        buffer = bucket.buffer()
        return future.then(lambda done: restore(done.value(), buffer))

    return restoring_hook


def _as_a_copy(result: Tensor, buffer: Tensor) -> Tensor:
    return result.clone()
