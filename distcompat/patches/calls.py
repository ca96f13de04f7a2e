"""What a wrapped method does with a call: probe if due, repair it or not, keep it in order."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.c10d import arguments, devices, dynamo, modes, spelling, user_code
from distcompat.c10d.process_groups import Group
from distcompat.core.calls import Call
from distcompat.core.cells import POINT_TO_POINT, REDUCE_SCATTERS, Collective
from distcompat.core.fallback_names import Fallback
from distcompat.environment.versions import release
from distcompat.fallbacks import executor, layout, shapes, staging
from distcompat.fallbacks.executor import Repair
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.order import CallOrder
from distcompat.fallbacks.pending import Pending, Send
from distcompat.fallbacks.stream_work import StreamWork
from distcompat.fallbacks.work import FallbackWork, FinishedWork, QueueKey
from distcompat.fallbacks.work_choice import make_work
from distcompat.patches import batches, lookup, observing, other_devices, verifying
from distcompat.patches.registry import GroupState, Registry
from distcompat.patches.shortcut import WRITES_OUTSIDE_INFERENCE, may_lack_a_future
from distcompat.planning.plan import Plan
from distcompat.verify.check import Check

_bindings: Any = torch._C._distributed_c10d

# Before torch 2.8, C++ keeps only the C++ half of a Work that a Python ProcessGroup returns.
_recent_works: collections.deque[object] = collections.deque(maxlen=16)
CPP_DROPS_WORKS = (release(torch.__version__) or (3,)) < (2, 8)
_allows_inflight_inputs = getattr(_bindings, "_allow_inflight_collective_as_graph_input", bool)


class Calls:
    def __init__(self, send: Callable[..., Pending], registry: Registry) -> None:
        self._send = send
        self._registry = registry

    def collective(
        self,
        collective: Collective,
        name: str,
        group: Group,
        state: GroupState,
        native: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None = None,
    ) -> Any:
        parsed = arguments.parse(collective, name, state.place_in(group), args, kwargs)
        if parsed is None:
            given = [*args, *kwargs.values()]
            _before_foreign_call(collective, group, state, given)
            stock = functools.partial(native, *args, **kwargs)
            if state.verifiers:
                return verifying.counted_foreign(self._send, group, state, collective, given, stock)
            return stock()
        call, options = parsed
        # ``dist.all_reduce`` and its like wait for a sync call at once. Others may wait later.
        if (
            caller is not None
            and caller.f_globals is user_code.C10D_GLOBALS
            and not (getattr(options, "asyncOp", True) or state.orders or state.verifiers)
            and state.batch is None
            and (
                self._repeat_and_wait(group, state, call, native, options, caller)
                or self._stage_and_wait(group, state, call, options)
            )
        ):
            return None
        return self._run(group, state, call, options, functools.partial(native, *args, **kwargs))

    def _run(
        self, group: Group, state: GroupState, call: Call, options: Any, native: Callable[[], Any]
    ) -> Any:
        collective = call.collective
        if collective is Collective.BARRIER:
            _before_barrier(group, state, options)
            call.barrier_device = _barrier_device(state, options)
        elif (kind := call.device.type) not in state.backends and (
            target := other_devices.target(self._registry, group, state, kind)
        ):
            return self._staged(group, state, target, call, options)
        found = self._repair(group, state, call)
        if collective is Collective.ALL_GATHER_COALESCED and lookup.runs_alone(
            found, call, options
        ):
            found = None
        if found is not None:
            self._registry.count_site(found[1].fallbacks, found[1].cell)
        elif WRITES_OUTSIDE_INFERENCE and lookup.needs_aliases(state, call):
            self._registry.count(Fallback.INFERENCE_ALIAS, call.cell)
            found = state.plans[call.device.type], executor.NONE

        def start(check: Check | None) -> Any:
            if found is None and check is None:
                return self._natively(group, state, call, options, native)
            plan, repair = found or (state.plans[call.device.type], native)
            work = self._start(group, state, plan, repair, call, options, check)
            if _allows_inflight_inputs() and isinstance(work, (HostWork, StreamWork)):
                _let_wait_tensor_finish(work, call.outputs)
            return work

        if state.verifiers:
            return verifying.counted(self._send, group, state, call, options, start)
        return start(None)

    def _repeat_and_wait(
        self,
        group: Group,
        state: GroupState,
        call: Call,
        native: Callable[..., Any],
        options: Any,
        waiter: FrameType,
    ) -> bool:
        """A known repair on the CPU, with no Work and the caller's own options where they fit.

        Those two are a third of a small repair's cost. False if it is no such call.
        """
        found = state.repairs.get(executor.cache_key(call))
        if found is None or found[0].device != "cpu":
            return False
        plan, repair = found
        self._registry.count_site(repair.fallbacks, repair.cell, waiter.f_back)

        def send(own: Call) -> Pending:
            if own.collective is call.collective and own.op is call.op and own.peer == call.peer:
                work = native(*spelling.TENSORS[own.collective](own), options)
                sent = Pending([] if work is None else [work], [], own.inputs + own.outputs)
            else:
                sent = self._send(group, own, options)
            sent.most_in_flight = plan.traits.most_in_flight
            return sent

        executor.start(repair, call, send, self._registry.counts).finish()
        return True

    def _stage_and_wait(self, group: Group, state: GroupState, call: Call, options: Any) -> bool:
        """Through the CPU, with no Work and no change of stream. False if it is no such call."""
        if call.collective is Collective.BARRIER or "cpu" not in state.plans or state.observes:
            return False
        target = other_devices.target(self._registry, group, state, call.device.type)
        if target is None:
            return False
        self._registry.count(Fallback.VIA_CPU, call.cell)
        if state.staged is not None:
            state.staged.wait_for_steps()
        staged, results = target.stage(call)
        plan, repair = self._repair_even_if_native(group, state, staged)
        send = self._sender(group, plan, options, held_back=False)
        executor.start(repair, staged, send, self._registry.counts).finish()
        for result, output in results:
            layout.copy(result, output)
        return True

    def _sender(self, group: Group, plan: Plan, like: Any, held_back: bool) -> Send:
        def send(own: Call) -> Pending:
            sent = self._send(group, own, like)
            sent.held_back, sent.most_in_flight = held_back, plan.traits.most_in_flight
            return sent

        return send

    def _repair_even_if_native(
        self, group: Group, state: GroupState, call: Call
    ) -> tuple[Plan, Repair]:
        found = self._repair(group, state, call)
        if found is None:
            shapes.check(call)
            return state.plans[call.device.type], executor.NONE
        self._registry.count_site(found[1].fallbacks, found[1].cell)
        return found

    def start(self, group: Group, state: GroupState, call: Call, like: Any = None) -> Any:
        """Start a call that the stock code must not make, and return its Work."""
        found = self._repair_even_if_native(group, state, call)
        start = functools.partial(self._start, group, state, *found, call, like)
        if state.verifiers:
            return verifying.counted(self._send, group, state, call, like, start)
        return start(None)

    def end_coalescing(
        self, group: Group, state: GroupState, native: Any, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        work = batches.end(group, state, native, args, kwargs)
        verifying.after_batch(self._send, group, state)
        return work

    def _repair(self, group: Group, state: GroupState, call: Call) -> tuple[Plan, Repair] | None:
        if not state.observes:
            return lookup.repair_for(group, state, call, self._registry.told)
        state.probe_if_due(group, call.device, call.cells)
        if plan := state.plans.get(call.device.type):
            observing.count(self._registry, plan, call)
        return None

    def _natively(
        self, group: Group, state: GroupState, call: Call, options: Any, native: Callable[[], Any]
    ) -> Any:
        is_async_scatter = call.collective in REDUCE_SCATTERS and getattr(options, "asyncOp", True)
        if is_async_scatter and may_lack_a_future(state, call.device.type):
            return self._with_a_future(group, state, call, native())
        return _native_in_order(group, state, call, options, native) if state.orders else native()

    def _staged(
        self, group: Group, state: GroupState, target: staging.Target, call: Call, like: Any
    ) -> Any:
        self._registry.count(other_devices.fallback_for(target.device.type), call.cell)
        order = state.staged = state.staged or CallOrder("cpu")
        key, is_async = _queue_key(group, call), getattr(like, "asyncOp", True)
        order.wait_for_steps(call.touched if is_async else None)
        staged, results = target.stage(call)
        inner, tensors = self.start(group, state, staged, like), call.outputs or call.inputs
        if state.batch is not None:
            state.staged_batch.append((results, tensors))
            return inner
        work = staging.staged_work(inner, results, tensors, key, target.device)
        if is_async and not key.is_p2p:
            order.add_deferred(work, call.tensors)
        return work

    def _with_a_future(self, group: Group, state: GroupState, call: Call, work: Any) -> Any:
        pending = Pending([_InCallersMode(work)], [], call.tensors)
        with contextlib.suppress(RuntimeError):
            work.get_future()
            state.has_scatter_futures = True
            state.natives.clear()
            return work
        self._registry.count(Fallback.ADD_FUTURE, call.cell)
        plan, key = state.plans[call.device.type], _queue_key(group, call)
        ours = make_work(plan, pending, call.outputs, key, is_async=True)
        if _allows_inflight_inputs():
            _let_wait_tensor_finish(ours, call.outputs)
        return ours

    def _start(
        self,
        group: Group,
        state: GroupState,
        plan: Plan,
        repair: Repair | Callable[[], Any],
        call: Call,
        like: Any,
        check: Check | None,
    ) -> Any:
        """``repair``: or else the native call, where there is only a check to make."""
        is_async, order = getattr(like, "asyncOp", True), state.orders.get(plan.device)
        if order is not None:
            waits_for_all = not is_async or call.collective is Collective.BARRIER
            order.wait_for_steps(None if waits_for_all else call.touched)
            order.wait_for_native(call.touched)
        if check is not None:
            check.read_inputs(call)
        if isinstance(repair, Repair):
            send = self._sender(group, plan, like, held_back=state.batch is not None)
            pending = executor.start(repair, call, send, self._registry.counts)
        else:
            native = repair()
            pending = Pending([] if native is None else [native], [], call.tensors)
            if plan.traits.reduce_scatter_copies and call.collective in REDUCE_SCATTERS:
                pending.works = list(map(_InCallersMode, pending.works))
        if check is not None:
            check.follow(call, pending)
        if state.batch is not None:
            state.batch.append(pending)
            if order is not None and call.collective not in POINT_TO_POINT:
                order.add_batched(call.tensors)
            return pending.works[-1] if pending.works else None
        key = _queue_key(group, call)
        work = make_work(plan, pending, call.outputs or call.inputs, key, is_async, order)
        if check is not None:
            check.set_work(work)
        if CPP_DROPS_WORKS and type(group) is not dist.ProcessGroup:
            _recent_works.append(work)
        return work


class _InCallersMode:
    """gloo's reduce-scatter copies its result inside ``wait``, which we may call from anywhere."""

    def __init__(self, work: Any) -> None:
        self._work, self._mode = work, modes.grad_mode()

    def wait(self, *timeout: timedelta) -> None:
        with self._mode():
            self._work.wait(*timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _queue_key(group: Group, call: Call) -> QueueKey:
    is_p2p = call.collective in POINT_TO_POINT
    return QueueKey(id(group), is_p2p, call.peer if is_p2p else None)


def note_native(order: CallOrder, work: Any, given: Sequence[Any], options: Any) -> None:
    is_async = getattr(options, "asyncOp", None)
    if is_async is None:
        is_async = spelling.HAS_ASYNC_OP or user_code.asks_for_async()
    if is_async:
        order.add_native(work, arguments.tensors_in(given))
    else:
        order.forget_native()


def _native_in_order(
    group: Group, state: GroupState, call: Call, options: Any, start: Callable[[], Any]
) -> Any:
    order = state.orders.get(call.device.type)
    if order is None:
        return start()
    if call.collective in POINT_TO_POINT:
        order.wait_for_steps(call.touched)  # Not for the others: the peer may call this first.
        return start()
    if state.batch is not None:
        order.wait_for_steps()  # The batch's Work may be the backend's own, which will not.
        order.add_batched(call.tensors)
        return start()
    if not getattr(options, "asyncOp", True) or call.collective is Collective.BARRIER:
        order.wait_for_steps()
        work = start()
    else:
        work = order.start_native(start, call.touched)
    note_native(order, work, call.tensors, options)
    if work is None or not order.has_deferred:
        return work
    # Waiting for this call must finish the earlier fallbacks too.
    plan, pending = state.plans[call.device.type], Pending([work], [], call.tensors)
    return make_work(plan, pending, call.outputs or call.inputs, QueueKey(id(group)), True, order)


def _before_foreign_call(
    collective: Collective, group: Group, state: GroupState, given: list[Any]
) -> None:
    if state.prober is None or collective in POINT_TO_POINT:
        return
    if found := arguments.foreign_cell(collective, given):
        device, cell = found
        state.probe_if_due(group, device, [cell])
        if order := state.orders.get(device.type):
            order.wait_for_steps()


def _let_wait_tensor_finish(work: FallbackWork, outputs: list[Tensor]) -> None:
    for tensor in outputs:
        _bindings._register_work(tensor, work)
    # As a native wait does, take it out of the registry again.
    work.after_wait = lambda: [torch.ops._c10d_functional.wait_tensor(t) for t in outputs]


def _before_barrier(group: Group, state: GroupState, options: Any) -> None:
    if state.staged is not None:
        state.staged.wait_for_steps()
    # Given device_ids, torch names the machine's accelerator, whatever the group serves.
    named = getattr(options, "device", None)
    if named is not None and other_devices.target_type(group, state, named.type) == "cpu":
        options.device = torch.device("cpu")


def _barrier_device(state: GroupState, options: Any) -> torch.device:
    """The meta device where the barrier is an accelerator's, but this rank has not said which."""
    named: torch.device | None = getattr(options, "device", None)
    indices = getattr(options, "device_ids", None)
    if len(state.backends) == 1:
        (device_type,) = state.backends
    elif indices:
        return torch.device("meta")
    else:
        device_type = named.type if named else "cpu"
    if indices and device_type != "cpu":
        return torch.device(device_type, indices[0])
    return devices.chosen_device(device_type, named) or torch.device("meta")


dynamo.never_trace(
    FallbackWork.wait,
    *(kind.is_completed for kind in (FinishedWork, HostWork, StreamWork)),
    *(kind.get_future for kind in (FinishedWork, HostWork, StreamWork)),
)
