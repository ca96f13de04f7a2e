"""Collectives on host tensors that are right for every op, dtype and split: a faultless library.

In each call every rank is sent all ranks' inputs, and works out its own result. Ranks that make
different calls get an error, where a real backend would hang or mix up their data.
"""

import contextlib
import functools
import pickle
import time

import torch

_FOLDS = {
    **dict.fromkeys(("SUM", "AVG", "PREMUL_SUM"), torch.add),
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_FIRST = 4096
"""Bytes that travel with the length. Most calls need no second exchange."""


class Done:
    def wait(self):
        return True


def _memory(tensor):
    """As a library sees it: from its first element on, whatever its strides."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _bytes(tensor):
    return _memory(tensor).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _write(tensor, data):
    if len(data) != tensor.nbytes:
        raise RuntimeError(f"{len(data)} bytes have come for a tensor of {tensor.nbytes}")
    if data:
        _memory(tensor).view(torch.uint8).copy_(_tensor(data, torch.uint8))


def _tensor(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


hangs_on_a_mismatch = False
"""As a real backend may. Otherwise every rank raises."""


def _collective(method):
    """``method`` yields its inputs, and is sent every rank's."""

    @functools.wraps(method)
    def call(self, *args):
        steps, options = method(self, *args), args[-1]
        op = options.reduceOp.op.name if hasattr(options, "reduceOp") else None
        factor = float(options.reduceOp.__getstate__()[1]) if op == "PREMUL_SUM" else 1
        what = method.__name__, op, getattr(options, "rootRank", None)
        everything = self._exchange((what, factor, [*map(_bytes, next(steps))]))
        if len(calls := {theirs for theirs, _, _ in everything}) > 1:
            if hangs_on_a_mismatch:
                time.sleep(600)
            raise RuntimeError(f"The ranks have made different calls: {calls}")
        self._op, self._factors = op, [theirs for _, theirs, _ in everything]
        with contextlib.suppress(StopIteration):
            steps.send([parts for _, _, parts in everything])
        return Done()

    return call


class Transport:
    """It has the methods of a gloo backend."""

    def __init__(self, gloo):
        self._gloo, self._rank, self._size = gloo, gloo.rank(), gloo.size()

    def _exchange(self, value):
        data = pickle.dumps(value)
        heads = self._gather(len(data).to_bytes(8, "big") + data[:_FIRST], 8 + _FIRST)
        longest = max(int.from_bytes(head[:8], "big") for head in heads)
        tails = self._gather(data[_FIRST:], longest - _FIRST) if longest > _FIRST else None
        return [
            pickle.loads(head[8:] + (tails[i] if tails else b"")) for i, head in enumerate(heads)
        ]

    def _gather(self, data, length):
        mine = _tensor(data.ljust(length, b"\0"), torch.uint8)
        parts = [torch.empty_like(mine) for _ in range(self._size)]
        self._gloo.allgather([parts], [mine]).wait()
        return [part.numpy().tobytes() for part in parts]

    def _reduce_into(self, output, parts):
        dtype = output.dtype
        wide = torch.float64 if dtype.is_floating_point else torch.int64
        wide = torch.complex128 if dtype.is_complex else wide
        values = [_tensor(part, dtype).to(wide) for part in parts]
        if len({len(value) for value in values}) > 1:
            raise RuntimeError("The ranks' tensors differ in size")
        if self._op == "PREMUL_SUM":
            values = [value * factor for value, factor in zip(values, self._factors, strict=True)]
        total = functools.reduce(_FOLDS[self._op], values)
        if self._op == "AVG":
            total = total.div(self._size, rounding_mode="trunc" if wide is torch.int64 else None)
        _write(output, _bytes(total.to(dtype)))

    @_collective
    def allreduce(self, tensors, options):
        everything = yield tensors
        self._reduce_into(tensors[0], [parts[0] for parts in everything])

    @_collective
    def reduce(self, tensors, options):
        everything = yield tensors
        if options.rootRank == self._rank:
            self._reduce_into(tensors[0], [parts[0] for parts in everything])

    @_collective
    def reduce_scatter(self, outputs, inputs, options):
        everything = yield inputs[0]
        self._reduce_into(outputs[0], [parts[self._rank] for parts in everything])

    @_collective
    def _reduce_scatter_base(self, output, tensor, options):
        everything = yield _memory(tensor).view(self._size, output.numel())
        self._reduce_into(output, [parts[self._rank] for parts in everything])

    @_collective
    def broadcast(self, tensors, options):
        everything = yield tensors
        _write(tensors[0], everything[options.rootRank][0])

    @_collective
    def allgather(self, outputs, inputs, options):
        everything = yield inputs
        for output, parts in zip(outputs[0], everything, strict=True):
            _write(output, parts[0])

    @_collective
    def _allgather_base(self, output, tensor, options):
        everything = yield [tensor]
        _write(output, b"".join(parts[0] for parts in everything))

    @_collective
    def gather(self, outputs, inputs, options):
        everything = yield inputs
        if options.rootRank == self._rank:
            for output, parts in zip(outputs[0], everything, strict=True):
                _write(output, parts[0])

    @_collective
    def scatter(self, outputs, inputs, options):
        everything = yield inputs[0] if inputs else []
        _write(outputs[0], everything[options.rootRank][self._rank])

    @_collective
    def alltoall(self, outputs, inputs, options):
        everything = yield inputs
        for output, parts in zip(outputs, everything, strict=True):
            _write(output, parts[self._rank])

    @_collective
    def alltoall_base(self, output, tensor, output_splits, input_splits, options):
        sizes = [rows * tensor.shape[1:].numel() for rows in input_splits]
        everything = yield _memory(tensor).split(
            sizes or [tensor.numel() // self._size] * self._size
        )
        _write(output, b"".join(parts[self._rank] for parts in everything))

    @_collective
    def barrier(self, options):
        yield []

    def send(self, tensors, peer, tag):
        return self._gloo.send([_memory(tensors[0])], peer, tag)

    def recv(self, tensors, peer, tag):
        return self._gloo.recv([_memory(tensors[0])], peer, tag)
