"""DistributedDataParallel, whose C++ calls the group past its Python methods.

Where that would miss a repair or a check, the C++ is given a relay in the group's place: a Python
group that passes each call to those methods. The calls on the wire stay the same.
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
"""For the parameters' shapes, the order of the buckets, and the map of unused parameters."""


class Relay(dist.ProcessGroup):
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = group
        # C++ may wait for the unused parameters' map after any number of buckets.
        self._works: dict[torch.dtype, collections.deque[Any]] = {}

    def _kept(self, tensors: list[Tensor], work: Any) -> Any:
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
        """The reducer asks at every step, and divides by it. ``reconfigure`` can change it."""
        return int(self._group.size())

    @dynamo.untraced
    def getRank(self) -> int:
        return int(self._group.rank())

    def getBackendName(self) -> str:
        # Told "gloo", DDP's logger would look for a gloo backend in the relay itself.
        return f"{self._group.name()}, relayed"


class _CopyingRelay(Relay):
    """xla-ddp-never-averages: a bucket's views do not see an all-reduce in place. The reducer
    makes new views of a result that is another tensor, and a lazy copy is free.
    """

    @dynamo.untraced
    def allreduce(self, tensors: Any, *options: Any) -> Any:
        return super().allreduce([tensor.clone() for tensor in tensors], *options)


def has_gaps(plan: Plan) -> bool:
    """DDP only sums and moves flat buffers. In debug mode on gloo, its logger is at fault too."""
    if plan.backend == "gloo" and process_groups.compares_calls():
        return True
    used = {cell[:2] for cell in _BOOKKEEPING}
    return bool(plan.limits) or any(cell[:2] in used and cell.trait is None for cell in plan.routes)


def patch(ledger: Ledger, registry: Registry, reason: str) -> None:
    def relayed(group: Group, tensors: Sequence[Tensor], sums: bool = False) -> Group:
        """Every member calls this, so it is also where a probe that is due runs."""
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
        group = model.process_group
        if _misleads_logger(group) and registry.allows(group, Fallback.DDP_DEBUG_RELAY):
            return Relay(group)
        if not _loses_averages(model, parameters) or not registry.allows(group, Fallback.XLA_DDP):
            return relayed(group, parameters, sums=True)
        silent.say_once(registry.told, Fallback.XLA_DDP, _NOT_AVERAGED, group.rank() == 0)
        return _CopyingRelay(group)

    def on_tensors(
        original: Callable[..., None], process_group: Group, *args: Any, **kwargs: Any
    ) -> None:
        tensors = args[0] if args else kwargs.get("tensors", kwargs.get("params", ()))
        original(relayed(process_group, tensors), *args, **kwargs)

    relays: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
    """By reducer. C++ keeps only its own half of a relay, and a model must stay fit to pickle."""
    devices: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()
    # This tells the watch that the calls which it cannot see on a group are DDP's.
    note_forward = registry.recorder.recorded(lambda *_: None, _read_forward)

    def with_reducer(
        original: Callable[..., Any], model: Any, parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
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
        original(model, new_process_group)
        if model.process_group is new_process_group:
            trained = [p for p in model._module_parameters if p.requires_grad]
            remember(model.reducer, relay := for_reducer(model, trained), trained)
            model.reducer._update_process_group(relay)

    @dynamo.untraced
    def before_backward(original: Callable[..., None], reducer: Any, *args: Any) -> None:
        """Without a relay, no Python runs between this and the buckets' all-reduces."""
        if (group := relays.get(reducer)) is not None and (state := registry.bound(group)):
            state.follow_steps()
            note_forward(group, devices.get(reducer))
        registry.recorder.models.note_sync(reducer)
        original(reducer, *args)

    @dynamo.untraced
    def before_forward(original: Callable[..., bool], reducer: Any) -> bool:
        """DDP calls this in each forward pass with gradients, under ``no_sync`` too."""
        registry.recorder.models.note_forward(reducer)
        return original(reducer)

    def relay_of(model: Any) -> Group:
        return relays.get(model.reducer) if hasattr(model, "reducer") else None

    def with_built_in_hook(original: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
        """This one's C++ cannot read a future that Python has completed. Its twin can."""
        if isinstance(relay_of(model), Relay) and comm_hook_type.name == "FP16_COMPRESS":
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        else:
            original(model, comm_hook_type)

    def with_hook(original: Callable[..., None], model: Any, state: object, hook: Any) -> None:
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
    _, group, tensors, *_ = *args, *kwargs.values()
    return id(group), what, None, None, 0, tensors[0].device


def _read_forward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    group, device = args
    return id(group), outline.DDP_FORWARD, None, None, 0, device


def _misleads_logger(group: Group) -> bool:
    """ddp-debug-detail-crash: told "gloo", the logger reads torch's debug wrapper as a gloo group.

    Whether that crashes depends on what lies in the memory, so no release is taken to be safe.
    """
    if type(group) is not dist.ProcessGroup or not group._device_types or group.name() != "gloo":
        return False
    wrapper = getattr(torch._C._distributed_c10d, "_ProcessGroupWrapper", ())
    return any(isinstance(group._get_backend(device), wrapper) for device in group._device_types)


def _loses_averages(model: Any, parameters: Sequence[Tensor]) -> bool:
    """From torch_xla 2.6, which goes with torch 2.6, only with ``gradient_as_bucket_view``."""
    is_exposed = model.gradient_as_bucket_view or (release(torch.__version__) or (3,)) < (2, 6)
    return bool(is_exposed and parameters and parameters[0].device.type == "xla")


def _cell(dtype: str, sums: bool) -> Cell:
    if not sums:
        return Cell(Collective.BROADCAST, None, dtype)
    summed = dtype if _REDUCES_COMPLEX else DTYPES[dtype].real or dtype
    return Cell(Collective.ALL_REDUCE, Op.SUM, summed)


def _as_complex(result: Tensor, buffer: Tensor) -> Tensor:
    """``all_reduce``'s future holds a real view, which this reducer reads as complex numbers."""
    is_view = buffer.is_complex() and not result.is_complex()
    return torch.view_as_complex(result.reshape(-1, 2)) if is_view else result


def _followed_by(
    hook: Callable[..., Any], restore: Callable[[Tensor, Tensor], Tensor]
) -> Callable[..., Any]:
    def restoring_hook(
        state: object, bucket: torch._C._distributed_c10d.GradBucket
    ) -> torch.futures.Future[Tensor]:
        future: torch.futures.Future[Tensor] = hook(state, bucket)
        buffer = bucket.buffer()
        return future.then(lambda done: restore(done.value(), buffer))

    return restoring_hook


def _as_a_copy(result: Tensor, buffer: Tensor) -> Tensor:
    return result.clone()
