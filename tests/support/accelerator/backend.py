"""Backends for the device "sim", with their vendors' order of calls, that misbehave to order."""

import collections

import standins
import torch
import torch.distributed as dist

from accelerator.device import extension, sim
from accelerator.transport import Transport

communicators = []
"""The size of each that has connected, in order. As NCCL's do, they connect at their first call."""

created = []
"""The size of each backend object, connected or not."""

calls = []
"""Every call that has reached a backend in this process, as a `standins.Summary`."""

_SINGLES = {
    "allreduce_coalesced": "allreduce",
    "allgather_into_tensor_coalesced": "_allgather_base",
    "reduce_scatter_tensor_coalesced": "_reduce_scatter_base",
}


def register(name, behave=standins.Call.run, wait_blocks_host=False, orders_sync_calls=None):
    """``behave`` is given each call, on host views of its tensors, as `standins` describes.

    With ``wait_blocks_host``, an async call returns at once and its data moves only in a ``wait``.
    Without ``orders_sync_calls``, a sync call runs on the caller's stream beside the async ones,
    as on XCCL. By default that goes by the name.
    """
    if orders_sync_calls is None:
        orders_sync_calls = name != "xccl"

    def create(options, _):
        created.append(options.group_size)
        python = _Backend(options, behave, wait_blocks_host, orders_sync_calls)
        return extension.backend(options.group_rank, options.group_size, name, python)

    standins.register_name(name, create, extended_api=True, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = name


def _on_host(value):
    if isinstance(value, list):
        return [*map(_on_host, value)]
    return extension.host_view(value) if isinstance(value, torch.Tensor) else value


class _Work:
    """It keeps its tensors until it is waited for, which is how torch makes their memory safe."""

    def __init__(self, stream, outputs, tensors, moves, blocks_host):
        self._stream, self._outputs, self._tensors = stream, outputs, tensors
        self.moves, self._blocks_host = moves, blocks_host
        self._end = stream.record_event()

    def move(self):
        while self.moves:
            self.moves.pop(0)()

    def wait(self):
        self.move()
        if self._blocks_host:
            self._end.synchronize()
        sim.current_stream().wait_event(self._end)
        self._tensors = None
        return True

    def is_completed(self):
        return not self.moves and self._end.query()

    def for_future(self):
        if self.moves:
            raise RuntimeError("Work::getFuture not implemented.")
        return self._outputs, self._stream.stream_id


class _Backend:
    def __init__(self, options, behave, wait_blocks_host, orders_sync_calls):
        self._orders_sync_calls = orders_sync_calls
        self._options, self._behave, self._blocks_host = options, behave, wait_blocks_host
        self._stream, self._last = sim.Stream(), None
        self._transport = self._batch = None
        self._unmoved = collections.deque()
        self._unwaited = []
        """The watchdog's list: it keeps the tensors of a Work that the caller has dropped."""

    def size(self):
        return self._options.group_size

    def rank(self):
        return self._options.group_rank

    @property
    def inner(self):
        if self._transport is None:
            options = self._options
            gloo = dist.ProcessGroupGloo(options.store, self.rank(), self.size(), options.timeout)
            self._transport = Transport(gloo)
            communicators.append(self.size())
        return self._transport

    def start_coalescing(self):
        self._batch = []

    def end_coalescing(self):
        works, self._batch = self._batch, None
        for work in () if self._blocks_host else works:  # As a collective's, its data moves now.
            work.move()
        moves = [lambda work=work: work.wait() for work in works]
        return _Work(self._stream, [], works, moves, self._blocks_host)

    def call(self, method, *args):
        whole = standins.Call(self, method, args)
        calls.append(whole.summary)
        is_p2p = method in ("send", "recv")
        is_async = is_p2p or args[-1].asyncOp
        parts = [standins.Call(self, *single) for single in _singles(method, _on_host(list(args)))]
        moves = []
        if is_p2p:
            moves = [self._behave(parts[0]).wait]
        else:
            self._unmoved += parts
            if is_async and self._blocks_host:
                moves = [lambda: self._move_through(parts[-1])]
            else:
                self._move_through(parts[-1])
        outputs = [] if method == "send" else standins.Call(self, method, args[:1]).tensors
        is_source = method == "broadcast" and args[-1].rootRank == self.rank()
        written = [] if is_source else outputs
        stream = self._launch(method, whole.tensors, written, is_async, is_p2p)
        if method == "barrier":
            stream.synchronize()
        if not is_async:
            return None
        work = _Work(stream, outputs or whole.tensors, whole.tensors, moves, self._blocks_host)
        self._unwaited = [*(w for w in self._unwaited if w._tensors is not None), work]
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _move_through(self, last):
        while last in self._unmoved:
            self._behave(self._unmoved.popleft())

    def _launch(self, method, tensors, written, is_async, is_p2p):
        """An async call runs on the backend's stream, and a sync one on the caller's."""
        stream = self._stream if is_async else sim.current_stream()
        if is_p2p and self._batch is None:
            stream = sim.Stream()
        stream.wait_stream(sim.current_stream())
        # An XCCL barrier waits for the earlier calls all the same.
        is_ordered = not is_p2p and (is_async or self._orders_sync_calls or method == "barrier")
        if self._last is not None and is_ordered:
            stream.wait_event(self._last)
        with sim.stream(stream):
            for tensor in tensors:
                extension.note_use(tensor, any(tensor is output for output in written), method)
        if is_ordered:
            self._last = stream.record_event()
        return stream


def _singles(method, args):
    if method not in _SINGLES:
        return [(method, args)]
    *lists, options = args
    if method == "allreduce_coalesced":
        return [("allreduce", [[tensor], standins.plain_options(options)]) for tensor in lists[0]]
    return [(_SINGLES[method], [*pair, options]) for pair in zip(*lists, strict=True)]
