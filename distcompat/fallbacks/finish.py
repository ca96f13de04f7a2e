"""Seeing to a fallback's steps after, once the backend has its calls, and making its ``Work``.

`order` gives the rule. The steps run, or are queued on the stream, before the call returns. There
are two exceptions: gloo and MPI run them in a future's callback, and a recv must not block.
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
    """Where the script's tensors are. That differs if the call is staged."""
    is_async: bool
    is_p2p: bool
    """Whether it has a send or a recv, whose peer may come only after this rank's later calls."""


def runs_steps_in_callbacks(traits: BackendTraits, device: torch.device) -> bool:
    """Whether an async call's steps after can be left to its future's callback.

    MPI's worker would not wait for a step that its callback has only queued on a stream.
    """
    return traits.runs_callbacks_first and (device.type == "cpu" or not traits.orders_calls)


def finish(
    started: Started, traits: BackendTraits, order: Order | None, queue: Any
) -> RepairedWork:
    """Return the call's Work. The backend runs calls with equal ``queue`` one after another."""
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
    work, pending = _host_work(started, queue), started.pending
    if order is not None:
        order.remember(work, started.device, started.is_async)
    work.needs_an_event = started.own_device == started.device
    has_one_thread = isinstance(work, OneThreadWork)
    work.may_follow_futures = runs_steps_in_callbacks(traits, started.device) and not (
        started.is_p2p or has_one_thread
    )
    if not pending.works:  # The backend has finished, so the caller may not think to wait.
        work.finish()
    if not pending.steps or started.is_p2p or (started.is_async and work.follow_futures()):
        return work
    if traits.orders_calls:
        refuse_to_block_a_backend()
    # On gloo the steps can be left to ``wait``, in which its own reduce-scatter does its last copy.
    if traits.orders_calls or has_one_thread:
        work.finish()
    return work


def _host_work(started: Started, queue: Any) -> HostWork:
    pending, results, device, own_device, _, is_p2p = started
    watched_with = None if is_p2p else queue  # Messages end in any order.
    if own_device.type != "cpu":
        # The caller's earlier kernels may still use the memory that the result goes to.
        if (stream := devices.current_stream(own_device)) is None:
            return OneThreadWork(pending, results, watched_with)
        return HostWork(pending, results, watched_with, (stream, own_device), own_device)
    if devices.current_stream(device) is None:
        return HostWork(pending, results, watched_with)
    return HostWork(pending, results, watched_with, (devices.side_stream(device, queue), device))


def _on_the_callers_stream(started: Started, order: Order | None) -> QueuedWork:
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
    """That stream waits for the peer in the caller's place. Each peer has its own."""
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
    if traits.is_in_blocking_mode(os.environ):
        return True
    if traits.wait_blocks_host is None:
        return not pending.has_futures_done()
    return traits.wait_blocks_host
