"""Runs a fallback's steps after the backend's calls, and makes the ``Work`` that is returned.

By the rule in `order`, the steps run, or are queued on the stream, before the call returns. There
are two exceptions. On gloo and MPI they can run in a future's callback, and a recv must not block.
"""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distcompat.c10d import devices
from distcompat.fallbacks.host_work import HostWork, OneThreadWork
from distcompat.fallbacks.latest import refuse_to_block_a_backend
from distcompat.fallbacks.order import Order
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.work import QueuedWork, RepairedWork
from distcompat.faults.traits import BackendTraits


class Started(NamedTuple):
    """A call, or a batch of calls, that the backend has been given."""

    pending: Pending
    results: list[Tensor]
    """The script's tensors, for the Work's future."""
    device: torch.device
    """Where the backend's tensors are."""
    own_device: torch.device
    """Where the script's tensors are. This differs from ``device`` if the call is staged."""
    is_async: bool
    is_p2p: bool
    """Whether it has a send or a recv, whose peer may arrive only after this rank's later calls."""


def runs_steps_in_callbacks(traits: BackendTraits, device: torch.device) -> bool:
    """Return whether an async call's steps after can run in its future's callback.

    On MPI that is so only for CPU tensors. Its worker thread would start the next call without
    waiting for a step that the callback has only queued on a stream.
    """
    return traits.runs_callbacks_first and (device.type == "cpu" or not traits.orders_calls)


def finish(
    started: Started, traits: BackendTraits, order: Order | None, queue: Any
) -> RepairedWork:
    """Run or schedule the steps of a started call, and return its Work.

    ``queue`` identifies a sequence of calls that the backend runs one after another.
    """
    if started.device.type == "cpu" or not traits.orders_calls:
        return _on_the_host(started, traits, order, queue)
    if not started.is_p2p or not started.pending.steps:
        return _on_the_callers_stream(started, order)
    if started.own_device != started.device or _wait_blocks_host(traits, started.pending):
        return _on_the_host(started, traits, order, queue)
    return _on_a_side_stream(started, order, queue)


def _on_the_host(
    started: Started, traits: BackendTraits, order: Order | None, queue: Any
) -> HostWork:
    """Finish a call whose steps can run only once the host has seen the backend complete it."""
    work, pending = _host_work(started, queue), started.pending
    if order is not None:
        order.remember(work, started.device, started.is_async)
    work.needs_an_event = started.own_device == started.device
    has_one_thread = isinstance(work, OneThreadWork)
    has_callbacks = runs_steps_in_callbacks(traits, started.device)
    work.may_follow_futures = has_callbacks and not started.is_p2p and not has_one_thread
    if not pending.works:  # The backend has already finished, so the caller may never call wait().
        work.finish()
    if not pending.steps or started.is_p2p or (started.is_async and work.follow_futures()):
        return work
    if traits.orders_calls:
        refuse_to_block_a_backend()
    # On gloo the steps can be left to ``wait``, as gloo's own reduce-scatter leaves its last copy.
    if traits.orders_calls or has_one_thread:
        work.finish()
    return work


def _host_work(started: Started, queue: Any) -> HostWork:
    """Make the `HostWork` of a call, choosing the stream on which its steps will run."""
    pending, results, device, own_device, _, is_p2p = started
    watched_with = None if is_p2p else queue  # Sends and recvs can finish in any order.
    if own_device.type != "cpu":
        # The steps go on the caller's stream, whose earlier kernels may still use the output.
        if (stream := devices.current_stream(own_device)) is None:
            return OneThreadWork(pending, results, watched_with)
        return HostWork(pending, results, watched_with, (stream, own_device), own_device)
    if devices.current_stream(device) is None:
        return HostWork(pending, results, watched_with)
    return HostWork(pending, results, watched_with, (devices.side_stream(device, queue), device))


def _on_the_callers_stream(started: Started, order: Order | None) -> QueuedWork:
    """Finish a call on an accelerator by queueing its steps, if any, on the current stream."""
    pending, results, device, own_device, is_async, _ = started
    has_steps = bool(pending.steps)
    if is_async and not has_steps:
        if order is not None and pending.works:
            order.remember(pending.works[-1], device, is_async, [[], pending.buffers])
        return QueuedWork(pending, results)
    pending.finish()
    stream = devices.current_stream(device)
    if order is not None:
        order.remember(None, device, is_async=False)
        if has_steps:
            order.remember_steps(device)
    if stream is None or not is_async or own_device != device:
        return QueuedWork.that_is_over(pending, results)
    return QueuedWork.up_to_now(pending, results, stream, device)


def _on_a_side_stream(started: Started, order: Order | None, queue: Any) -> QueuedWork:
    """Finish a send or recv on an accelerator by queueing its steps on a side stream.

    The side stream waits for the peer, so the caller's stream need not. Each peer has its own.
    """
    pending, device = started.pending, started.device
    callers = devices.current_stream(device)
    with devices.on_stream(devices.side_stream(device, queue), device):
        stream = devices.current_stream(device)
        stream.wait_stream(callers)
        for buffer in pending.buffers:
            devices.record_stream(buffer, stream)
        pending.finish()
        if order is not None:
            order.remember_steps(device)
    return QueuedWork.up_to_now(pending, started.results, stream, device)


def _wait_blocks_host(traits: BackendTraits, pending: Pending) -> bool:
    """Return whether waiting for this call on an accelerator blocks the host or only a stream."""
    if traits.is_in_blocking_mode(os.environ):
        return True
    if traits.wait_blocks_host is None:
        return not pending.has_futures_done()
    return traits.wait_blocks_host
