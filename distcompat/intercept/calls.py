"""Runs a call in one of three ways: natively, by a fallback, or staged through another device.

Every call that is not already known to be native comes to `Calls.run`, whether from a group's
method or from a functional collective. So does every call that verification checks.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distcompat.c10d import arguments, devices, spelling, work_registry
from distcompat.c10d.process_groups import Group
from distcompat.environment.versions import release
from distcompat.fallbacks import executor, finish, layout, shapes
from distcompat.fallbacks.finish import Started
from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.order import Order
from distcompat.fallbacks.pending import NO_LIMIT, Pending, Send
from distcompat.fallbacks.work import RepairedWork
from distcompat.groups.registry import Registry
from distcompat.groups.state import Batch, GroupState
from distcompat.intercept import other_devices, verifying
from distcompat.intercept.decision import Decision, decide
from distcompat.plan.calls import Call
from distcompat.plan.cells import POINT_TO_POINT, Collective
from distcompat.verify.check import Check

# Before torch 2.8, C++ keeps only the C++ half of a Work that a Python ProcessGroup returns.
_recent_works: collections.deque[object] = collections.deque(maxlen=16)
CPP_DROPS_WORKS = (release(torch.__version__) or (3,)) < (2, 8)


class Calls:
    """Runs the intercepted calls of all groups."""

    def __init__(self, send: Callable[..., Pending], registry: Registry) -> None:
        """``send`` hands a call to the backend, bypassing the wrappers."""
        self._send = send
        self._registry = registry

    def method(
        self,
        collective: Collective,
        name: str,
        group: Group,
        state: GroupState,
        native: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        kind: Hashable = None,
    ) -> Any:
        """Parse the arguments of a group's method, and run the call.

        ``kind`` is the key under which to cache a decision to run natively. It is None unless the
        tensors are plain (see `plain`).
        """
        stock = functools.partial(native, *args, **kwargs)
        parsed = arguments.parse(collective, name, state.place_in(group), args, kwargs)
        if parsed is None:
            return self._unread(collective, group, state, [*args, *kwargs.values()], stock)
        call, options = parsed
        if collective is Collective.BARRIER:
            _prepare_barrier(group, state, call, options)
        return self.run(group, state, call, options, stock, kind)

    def run(
        self,
        group: Group,
        state: GroupState,
        call: Call,
        options: Any = None,
        stock: Callable[[], Any] | None = None,
        kind: Hashable = None,
    ) -> Any:
        """Decide how to run a call, start it, and return its Work.

        ``stock`` makes the call exactly as the script gave it, and is used if no repair is needed.
        """
        own, target, is_async = call, None, spelling.is_async(options)
        if call.collective is not Collective.BARRIER:
            target = other_devices.target(self._registry, group, state, call.device.type)
        if target is not None:
            self._registry.count(other_devices.fallback_for(target.device.type), call.cell)
            _wait_for_earlier_calls(state.order_for(own.device, target.device), target.device, own)
            call, stock = target.stage(own), None
        decision = decide(self._registry, group, state, call, is_async)
        if decision.repair is not executor.NONE:
            self._registry.count_site(decision.repair.fallbacks, decision.repair.cell)
        elif stock is None:
            shapes.check(call)
        elif kind is not None and decision.holds_for_kind:
            tally = verifying.tally_for(state, call)
            self._registry.remember(kind, decision._replace(tally=tally))

        def start(check: Check | None) -> Any:
            if stock is not None and check is None and decision.repair is executor.NONE:
                return _natively(
                    decision, call.collective, is_async, stock, [call.outputs, call.inputs]
                )
            pending = self._start(group, state, call, options, decision, check)
            if target is not None:
                pending.then(functools.partial(target.copy_back, call.outputs, own.outputs))
            return self._finish(group, state, own, call.device, pending, is_async, check)

        if state.verifiers:
            return verifying.counted(self._send, group, state, call, start)
        return start(None)

    def _start(
        self,
        group: Group,
        state: GroupState,
        call: Call,
        options: Any,
        decision: Decision,
        check: Check | None,
    ) -> Pending:
        """Run the fallback's steps before the collective, and hand the backend its calls."""
        if decision.repair.has_step_before or check is not None:
            _wait_for_earlier_calls(decision.order, call.device, call)
        elif decision.order is not None:
            decision.order.follow_steps(call.device)
        if check is not None:
            check.read_inputs(call)
        send = self._sender(group, state, call.device, options)
        pending = executor.start(decision.repair, call, send, self._registry.counts)
        if check is not None:
            check.follow(call, pending)
        return pending

    def _sender(self, group: Group, state: GroupState, device: torch.device, options: Any) -> Send:
        """Return the function by which a fallback hands its calls to the backend."""
        traits, is_batched = state.plans[device.type].traits, state.batch is not None
        never_blocks = spelling.is_async(options) and finish.runs_steps_in_callbacks(traits, device)
        most = NO_LIMIT if is_batched or never_blocks else traits.most_in_flight

        def send(own: Call) -> Pending:
            if work_registry.takes_eager_calls() and not is_batched:
                # Only the Work of the whole call is registered for wait_tensor, in `_finish`.
                with work_registry.without_eager_calls():
                    sent = self._send(group, own, options)
            else:
                sent = self._send(group, own, options)
            sent.held_back, sent.most_in_flight = is_batched, most
            return sent

        return send

    def _finish(
        self,
        group: Group,
        state: GroupState,
        own: Call,
        device: torch.device,
        pending: Pending,
        is_async: bool,
        check: Check | None,
    ) -> Any:
        """Run or schedule the steps after the collective, and return the call's Work.

        ``own`` has the script's tensors, which differ from those sent if the call is staged. Inside
        a coalesced batch, the steps are left for `end_batch`.
        """
        is_p2p = own.collective in POINT_TO_POINT
        started = Started(pending, own.outputs or own.inputs, device, own.device, is_async, is_p2p)
        # Keep the tensors' memory from being reused too early, as a backend's own Work does.
        if pending.works:
            layout.record_stream(own.tensors, device)
        if state.batch is not None:
            state.batch.repaired.append(started)
            if order := state.orders.get(device.type):
                order.remember(None, device, is_async, pending.buffers)
            return pending.works[-1] if pending.works else None
        work = conclude(group, state, started, own.peer if is_p2p else "collectives")
        if check is not None and isinstance(work, HostWork):
            check.set_work(work)
        if CPP_DROPS_WORKS and type(group) is not dist.ProcessGroup:
            _recent_works.append(work)
        if work_registry.takes_eager_calls() and is_async:
            _let_wait_tensor_finish(work, own.outputs)
        return work

    def _unread(
        self,
        collective: Collective,
        group: Group,
        state: GroupState,
        given: list[Any],
        stock: Callable[[], Any],
    ) -> Any:
        """Run a call natively whose arguments cannot be parsed.

        The other ranks' arguments may be plain, so this rank must still probe and count with them.
        """
        found = arguments.foreign_cell(collective, given)
        if found is None:
            return stock()
        device, cell = found
        state.probe_if_due(group, device, [cell])
        decision = Decision(executor.NONE, state.orders.get(device.type), device, False)
        is_async = spelling.is_async(given[-1])
        start = functools.partial(_natively, decision, collective, is_async, stock, given)
        if state.verifiers:
            return verifying.counted_unread(self._send, group, state, cell, given, start)
        return start()

    def start_batch(
        self, group: Group, state: GroupState, native: Any, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """Run ``_start_coalescing``, and begin to collect the batch's repaired calls."""
        result = native(*_batch_device(group, state, args), **kwargs)
        state.batch = Batch()
        for order in state.orders.values():
            order.is_batching = True
        return result

    def end_batch(
        self, group: Group, state: GroupState, native: Any, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """Run ``_end_coalescing``, and then the remaining steps of the batch's repaired calls.

        The backend starts the batch's calls only now, so those steps could not run earlier.
        """
        batch, state.batch, work = state.batch or Batch(), None, None
        try:
            work = native(*_batch_device(group, state, args), **kwargs)
        finally:
            for order in state.orders.values():
                order.end_batch(work)
        if any(started.pending.steps for started in batch.repaired):
            work = conclude(group, state, _as_one(batch.repaired, work), "batches", is_batch=True)
        # A batch of only sends and recvs is left out, because other ranks need not make it.
        if batch.has_counted_calls:
            verifying.after_batch(self._send, group, state)
        return work


def conclude(
    group: Group, state: GroupState, started: Started, peer: Hashable, is_batch: bool = False
) -> RepairedWork:
    """Return the Work for calls that the backend has started, and add it to the group's order."""
    order = state.order_for(started.own_device, started.device)
    if started.is_p2p and not is_batch and order is not None and not order.orders_sends:
        order = None
    traits = state.plans[started.device.type].traits
    return finish.finish(started, traits, order, (id(group), peer))


def _natively(
    decision: Decision,
    collective: Collective,
    is_async: bool,
    stock: Callable[[], Any],
    given: list[Any],
) -> Any:
    """Make the script's own call, in order with the group's earlier repaired calls."""
    if decision.order is None:
        return stock()
    is_p2p = collective in POINT_TO_POINT
    return decision.order.native(decision.device, is_p2p, is_async, lambda *_: stock(), given)


def _wait_for_earlier_calls(order: Order | None, device: torch.device, call: Call) -> None:
    """Wait for the group's earlier async calls, before a step reads this call's tensors.

    A send or recv does not wait if the backend itself would run it alongside those calls.
    """
    if order is not None and (order.covers_sends or call.collective not in POINT_TO_POINT):
        order.wait(device)


def _as_one(repaired: list[Started], work: Any) -> Started:
    """Merge a batch's repaired calls. ``work`` is the backend's Work for the batch, or None."""
    pending = Pending()
    for started in repaired:
        pending.absorb(started.pending)
    pending.held_back = False
    if work is not None:
        pending.works = [work]
    return repaired[0]._replace(
        pending=pending,
        results=[tensor for started in repaired for tensor in started.results],
        is_async=work is not None,
        is_p2p=work is not None and any(started.is_p2p for started in repaired),
    )


def _batch_device(group: Group, state: GroupState, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace the batch's device argument by the staging device, if its tensors are staged."""
    kind = args and other_devices.target_type(group, state, torch.device(args[0]).type)
    return (torch.device(kind), *args[1:]) if kind else args


def _let_wait_tensor_finish(work: RepairedWork, outputs: list[Tensor]) -> None:
    """Register a repaired call's Work, so that ``wait_tensor`` on an output waits for it."""
    for tensor in outputs:
        work_registry.register(tensor, work)
    # As a native wait does, take it out of the registry again.
    work.after_wait = lambda: list(map(work_registry.wait_tensor, outputs))


def _prepare_barrier(group: Group, state: GroupState, call: Call, options: Any) -> None:
    """Wait for the group's staged calls, and choose the device that the barrier runs on."""
    for kind, order in state.orders.items():
        if kind not in state.plans:  # A peer that passes the barrier may rely on a staged result.
            order.wait(torch.device("cpu"))
    # Given device_ids, torch names the machine's accelerator, whatever the group serves.
    named = getattr(options, "device", None)
    if named is not None and other_devices.target_type(group, state, named.type) == "cpu":
        options.device = torch.device("cpu")
    call.barrier_device = _barrier_device(state, options)


def _barrier_device(state: GroupState, options: Any) -> torch.device:
    """Return the device that a barrier runs on.

    Return the meta device if that is an accelerator, but this rank has not said which.
    """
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
