"""Gives access to torch_xla's runtime, and hides how it differs between releases."""

import collections
import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distcompat.xla import BACKEND, MODEL
from distcompat.xla.replica_groups import ReplicaGroups

_stuck: list[object] = []


def xm() -> Any:
    return sys.modules[MODEL]


def bindings() -> Any:
    """Return ``torch_xla._XLAC``. Look functions up at each call, as other libraries wrap them."""
    return sys.modules["torch_xla"]._XLAC


def _runtime() -> Any:
    return sys.modules["torch_xla.runtime"]


def kind() -> str:
    """Return the platform that PJRT_DEVICE names: CPU, TPU, NEURON or another."""
    return os.environ.get("PJRT_DEVICE", "").partition("_")[0].upper()


def is_spmd() -> bool:
    return bool(_runtime().is_spmd())


def is_replicated() -> bool:
    return bool(bindings()._xla_get_replication_devices_count())


def only_compiles() -> bool:
    """Whether this is neuron_parallel_compile, where no graph runs and every result is garbage."""
    return os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "").lower() not in ("", "0", "false")


def always_reduces() -> bool:
    return os.environ.get("XLA_ALWAYS_ALLREDUCE", "").lower() in ("1", "true")


def has_numeric_token() -> bool:
    return os.environ.get("DISABLE_NUMERIC_CC_TOKEN", "0").lower() in ("", "0", "false")


def may_trace_for_others() -> bool:
    """Whether this lone process may be tracing a graph that several replicas will run.

    neuronx-distributed does so for inference, with a mocked world size or XLA_ALWAYS_ALLREDUCE.
    """
    return size() == 1 and (always_reduces() or only_compiles())


def size() -> int:
    """Return the world size as xm sees it, without letting torch_xla cache a size of 1.

    If asked before its replicas start, torch_xla would cache 1 and never reduce again.
    """
    runtime = _runtime()
    cached = vars(runtime).get("_WORLD_SIZE", 0)
    found = int(xm().xrt_world_size() if _is_old() else runtime.world_size())
    if cached is None and found == 1:
        runtime._WORLD_SIZE = None
    return found


def rank() -> int:
    return int(xm().get_ordinal() if _is_old() else _runtime().global_ordinal())


def _is_old() -> bool:
    return "_WORLD_SIZE" in vars(xm())


def real_size() -> int:
    """Return the number of replicas that are really running, whatever xm has cached."""
    return int(_runtime().global_device_count()) if is_replicated() else 1


def local_replicas() -> int:
    """Return the number of replicas in this process. If there are several, each is a thread."""
    return int(_runtime().addressable_device_count())


def device() -> str:
    return str(bindings()._xla_get_default_device())


def end_step() -> None:
    package = sys.modules["torch_xla"]
    if hasattr(package, "sync"):
        package.sync()
    else:
        xm().mark_step()


def must_widen(tensor: Tensor, pin_layout: bool) -> bool:
    """Whether this all-reduce needs float32, as a CPU cannot do bfloat16 with a pinned layout.

    If xm's world is larger than the real one, the graph is being traced for another machine.
    """
    is_refused = pin_layout and tensor.dtype is torch.bfloat16 and kind() == "CPU"
    return is_refused and size() <= real_size()


pinning: dict[str, bool] = collections.defaultdict(bool)
"""Whether each device's last all-reduce had a pinned layout. A graph may not have both kinds."""

between_two: contextvars.ContextVar[bool] = contextvars.ContextVar("between_two", default=False)
"""Whether the permute being traced is a send or a recv, which only two replicas make."""


@dataclass(frozen=True)
class Unrepaired:
    """xm's original collectives, without our wrappers."""

    originals: Mapping[str, Callable[..., Tensor]]
    pin_layout: bool

    def all_reduce(self, op: str, tensors: list[Tensor], groups: ReplicaGroups) -> list[Tensor]:
        """All-reduce through the binding, and return new tensors.

        ``xm.all_reduce`` is avoided, because its plain form calls the functional op, which we wrap.
        """
        totals = [t.float() if must_widen(t, self.pin_layout) else t.clone() for t in tensors]
        if totals and (size() > 1 or always_reduces()):
            bindings()._xla_all_reduce_inplace(op, totals, 1.0, groups, self.pin_layout)
        return [total.to(tensor.dtype) for total, tensor in zip(totals, tensors, strict=True)]

    def all_gather(self, tensor: Tensor, groups: ReplicaGroups | None = None) -> Tensor:
        # Pinned and without an output, xm pads by its rank and calls all_reduce.
        shape = (len(groups[0]) if groups else size()) * len(tensor), *tensor.shape[1:]
        output = tensor.new_zeros(shape) if self.pin_layout else None
        return self.originals["all_gather"](tensor, 0, groups or None, output, self.pin_layout)

    def reduce_scatter(
        self, op: str, tensor: Tensor, groups: ReplicaGroups | None = None
    ) -> Tensor:
        count = len(groups[0]) if groups else size()
        scatter = self.originals["reduce_scatter"]
        return scatter(op, tensor, 1.0, 0, count, groups, None, self.pin_layout)

    def all_to_all(self, tensor: Tensor, groups: ReplicaGroups | None = None) -> Tensor:
        count = len(groups[0]) if groups else size()
        return self.originals["all_to_all"](tensor, 0, 0, count, groups, self.pin_layout)


@contextlib.contextmanager
def launched(build: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Trace ``build`` as a separate graph, start it, and yield its result.

    The user's pending graph and its token stay as they are.
    """
    calls = bindings()
    with _aside():
        result = build()
        # Keep the token, which holds the inputs. Freeing an input waits for the graph while holding
        # the GIL, which the other replicas' threads need to start theirs.
        token = calls._get_all_reduce_token(device())
        if not only_compiles():
            calls._xla_sync_multi([result], [], wait=False, sync_xla_data=True)
        elif hasattr(calls, "_xla_warm_up_cache"):
            calls._xla_warm_up_cache([result], [])  # So that the real run finds it compiled.
    try:
        yield result
    except BaseException:
        _stuck.append(token)
        raise


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    """Trace with a fresh token, lazily and without gradients, and then restore the user's state."""
    calls, here = bindings(), device()
    with contextlib.ExitStack() as stack:
        stack.callback(calls._set_all_reduce_token, here, calls._get_all_reduce_token(here))
        calls._set_all_reduce_token(here, None)
        # Eager mode would compile each op by itself, and full_graph=True forbids a second graph.
        for flag, wanted in (("use_eager_mode", False), ("allow_execution", True)):
            if hasattr(calls, f"_get_{flag}") and getattr(calls, f"_get_{flag}")() != wanted:
                change = getattr(calls, f"_set_{flag}")
                change(wanted)
                stack.callback(change, not wanted)
        stack.enter_context(torch.no_grad())
        yield


def finished_work(results: list[Tensor]) -> Any:
    """Return a completed ``Work``, since a lazy call has nothing to wait for."""
    return sys.modules[BACKEND]._ret_work(results)
