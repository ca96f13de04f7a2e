"""Which kind of ``Work`` a fallback in flight gets, and its place in the group's order."""

import os

from torch import Tensor

from distcompat.fallbacks.host_work import HostWork
from distcompat.fallbacks.order import CallOrder
from distcompat.fallbacks.pending import Pending
from distcompat.fallbacks.stream_work import StreamWork
from distcompat.fallbacks.work import FallbackWork, FinishedWork, QueueKey
from distcompat.planning.plan import Plan


def make_work(
    plan: Plan,
    pending: Pending,
    results: list[Tensor],
    key: QueueKey,
    is_async: bool,
    order: CallOrder | None = None,
) -> FallbackWork:
    # With no works the backend has finished already, so the caller may not think to wait.
    # Otherwise a CPU must not wait here, even for a sync call: gloo's own blocks only in ``wait``.
    if not pending.works if plan.device == "cpu" else not is_async:
        pending.finish()  # On an accelerator: on the current stream, as the backend's call was.
        return FinishedWork(results)
    if key.is_p2p or not is_async:
        order = None
    tensors = list(pending.buffers)
    work: FallbackWork
    if plan.device == "cpu":
        work = HostWork(pending, results, key, plan.traits.barrier_finishes_calls)
        if is_async and pending.steps:
            work.follow_futures()
    else:
        work = StreamWork(pending, results, (results or tensors)[0].device, key)
        work.needs_a_watcher = plan.traits.reduce_scatter_copies  # gloo-reduce-scatter-no-future
        if not (order and order.has_deferred) and not _wait_blocks_host(plan, pending):
            work.queue_steps()  # At once, so that synchronizing the device covers them too.
            if order is not None:
                order.add_queued(work, tensors)
            return work
    if order is None:
        return work
    if pending.steps or order.has_deferred:
        order.add_deferred(work, tensors)
    elif pending.works and results:  # A batch has none, and is added as it ends.
        order.add_native(work, tensors)
    return work


def _wait_blocks_host(plan: Plan, pending: Pending) -> bool:
    if plan.traits.is_in_blocking_mode(os.environ):
        return True
    if plan.traits.wait_blocks_host is None:
        return not pending.has_futures_done()
    return plan.traits.wait_blocks_host
