"""Wraps the methods of a process group's class, which every call from Python goes through."""

import functools
import threading
from collections.abc import Callable, Container, Iterable
from types import MethodType
from typing import Any

import torch.distributed as dist

from distcompat.c10d import dynamo, outline, spelling
from distcompat.c10d.process_groups import Group
from distcompat.fallbacks.pending import Pending
from distcompat.groups.registry import Registry
from distcompat.intercept import calls, plain, silent
from distcompat.intercept.ledger import ABSENT, Ledger, Patch
from distcompat.plan.calls import Call
from distcompat.plan.cells import POINT_TO_POINT, REDUCE_SCATTERS, REDUCTIONS, Collective

Handler = Callable[..., Any]
"""Takes the group, its state, the native method, and that method's args and kwargs."""


class _Inside(threading.local):
    group: Group = None
    """The group whose original method is running. The calls that it makes on itself are native."""


_inside = _Inside()


class _Method:
    """The wrapper of one method of one class."""

    def __init__(
        self,
        cls: type,
        name: str,
        original: Any,
        patch: Patch,
        registry: Registry,
        handler: Handler | None,
        collective: Collective | None,
        read: outline.Reader,
        handled: Container[tuple[type, str]],
    ) -> None:
        """``handled`` holds the methods that may need a repair. The rest are only recorded."""
        functools.update_wrapper(self, getattr(cls, name), updated=())
        self._cls: Any = cls
        self._name = name
        self._original = original
        self._patch = patch
        self._registry = registry
        self._handler = handler
        self._handled = handled
        self._collective = collective
        # Nothing overrides the methods of a plain ProcessGroup, so its calls can take the fast
        # path.
        entry: Callable[..., Any] = self
        self.plain = cls if cls is dist.ProcessGroup and collective else None
        if self.plain and collective in plain.READERS:
            entry = _entry(self, _unbound(cls, original), patch, registry, collective)
        self.entry = registry.recorder.recorded(entry, read)

    def native(self, group: Group) -> Any:
        """Return the original method, bound to ``group``."""
        if self._original is ABSENT:
            return getattr(super(self._cls, group), self._name)
        return self._original.__get__(group, type(group))

    def serves(self, group: Group) -> bool:
        """Whether to intercept this group's call, rather than pass it to the original."""
        return type(group) is self._cls and self._patch.active and _inside.group is not group

    def __call__(self, group: Group, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(group, args, kwargs)

    def call(self, group: Group, args: tuple[Any, ...], kwargs: dict[str, Any], *kind: Any) -> Any:
        """Pass the call to the handler, or to the original if the group has no usable plan."""
        is_handled = (self._cls, self._name) in self._handled and self.serves(group)
        state = self._registry.state_of(group) if is_handled else None
        native = self.native(group)
        if self._cls is not dist.ProcessGroup:
            native = functools.partial(_call_inside, group, native)
        if state is None or self._handler is None:
            return native(*args, **kwargs)
        if state.has_changed(group) or not state.plans:
            if state.watched and self._collective:
                given = [*args, *kwargs.values()]
                silent.warn_of_stock(self._registry.warned, state.watched, self._collective, given)
            return native(*args, **kwargs)
        return self._handler(group, state, native, args, kwargs, *kind)


class _Slot:
    """The descriptor that is put into the class in place of a method.

    Only the class refers to it, so the ledger notices if it is removed. Instances of subclasses get
    the original method from it. Otherwise pybind would take our Python function for an override,
    and the original would call it back without end.
    """

    def __init__(self, method: _Method) -> None:
        functools.update_wrapper(self, method, updated=())
        self._method, self._plain, self._entry = method, method.plain, method.entry

    def __get__(self, group: Group, owner: type | None = None) -> Any:
        if type(group) is self._plain:
            return MethodType(self._entry, group)
        if group is None:
            return self
        method = self._method
        return MethodType(self._entry, group) if method.serves(group) else method.native(group)

    def __call__(self, group: Group, /, *args: Any, **kwargs: Any) -> Any:
        entry = self._entry if self._method.serves(group) else self._method
        return entry(group, *args, **kwargs)


def _unbound(cls: type, original: Any) -> Any:
    """Return the original method as a function whose first argument is the group."""
    if type(original).__name__ == "instancemethod":  # A method that pybind has defined.
        return original.__func__
    return lambda group, *args: original.__get__(group, cls)(*args)


def _entry(
    general: _Method,
    native: Callable[..., Any],
    patch: Patch,
    registry: Registry,
    collective: Collective,
) -> Callable[..., Any]:
    """Return a wrapper with a fast path for plain calls of a kind that is known to be native.

    Such a call goes straight to the backend, and any other goes to ``general``. Every line here
    runs in each of the job's calls, so measure a change with benchmarks/native_call.py.
    """
    read, name, decisions = plain.READERS[collective], str(collective), registry.decisions
    is_p2p, reduces = collective in POINT_TO_POINT, collective in REDUCTIONS
    scatters, is_async = collective in REDUCE_SCATTERS, spelling.is_async

    @functools.wraps(general, updated=())
    def entry(group: Group, /, *args: Any, **kwargs: Any) -> Any:
        kind = None
        try:
            if not kwargs and (tensor := read(args)) is not None:
                kind = (
                    id(group),
                    name,
                    tensor.dtype,
                    tensor.is_cpu or tensor.device,
                    reduces and hash(args[-1].reduceOp),
                    scatters and is_async(args[-1]),
                )
        except plain.OTHER_OVERLOAD:
            pass
        decision = decisions.get(kind)
        if decision is None:
            return general.call(group, args, kwargs, kind)
        count = None
        if decision.tally is not None and not (count := decision.tally.admit(tensor, args[0])):
            return general.call(group, args, kwargs)
        if decision.order is None or not patch.active:
            work = native(group, *args)
        else:
            bound = MethodType(native, group)
            work = decision.order.native(decision.device, is_p2p, is_async(args[-1]), bound, args)
        if count:
            count()
        return work

    dynamo.never_trace(entry)
    return entry


def _call_inside(group: Group, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a subclass's original method, without intercepting its calls on the same group."""
    outer, _inside.group = _inside.group, group
    try:
        return method(*args, **kwargs)
    finally:
        _inside.group = outer


class Methods:
    """Installs the wrappers, and calls the originals on behalf of the fallbacks."""

    def __init__(self, ledger: Ledger, registry: Registry) -> None:
        self._ledger = ledger
        self._registry = registry
        self._wrappers: dict[tuple[type, str], _Method] = {}
        self._handled: set[tuple[type, str]] = set()
        self.calls = calls.Calls(self.send, registry)

    def wrap(
        self, cls: type, collectives: Iterable[Collective], reason: str, only_records: bool = False
    ) -> None:
        """Wrap the methods of ``cls`` for these collectives, and those that delimit a batch.

        With ``only_records``, the calls are shown to the watch and are never repaired.
        """
        for collective in collectives:
            if not only_records:
                names = (*spelling.METHODS[collective], "_start_coalescing", "_end_coalescing")
                self._handled.update((cls, name) for name in names)
            for name in spelling.METHODS[collective]:
                handler = functools.partial(self.calls.method, collective, name)
                read = outline.method_reader(collective, name)
                self._wrap(cls, name, reason, handler, read, collective)
            why = "to finish fallbacks when a coalesced batch ends"
            read = outline.reader_of(outline.BATCH)
            self._wrap(cls, "_start_coalescing", why, self.calls.start_batch, read)
            self._wrap(cls, "_end_coalescing", why, self.calls.end_batch, read)

    def record_monitored_barrier(self, cls: type, reason: str) -> None:
        """Wrap ``monitored_barrier``, which needs no repair, so that the watch sees it."""
        name = outline.MONITORED_BARRIER
        self._wrap(cls, name, reason, None, outline.reader_of(name))

    def _wrap(
        self,
        cls: type,
        name: str,
        reason: str,
        handler: Handler | None,
        read: outline.Reader,
        collective: Collective | None = None,
    ) -> None:
        def make(original: Any, patch: Patch) -> _Slot:
            wrapper = _Method(
                cls, name, original, patch, self._registry, handler, collective, read, self._handled
            )
            self._wrappers[cls, name] = wrapper
            return _Slot(wrapper)

        self._ledger.replace(cls, name, reason, make)

    def send(self, group: Group, call: Call, options: Any = None) -> Pending:
        """Hand a call to the backend, bypassing the wrappers."""
        is_plain = type(group) is dist.ProcessGroup
        name, args = spelling.spell(call, options)
        wrapper = self._wrappers.get((type(group), name))
        native = getattr(group, name) if wrapper is None else wrapper.native(group)
        work = native(*args) if is_plain else _call_inside(group, native, *args)
        return Pending([] if work is None else [work], [], call.inputs + call.outputs)


dynamo.never_trace(_Slot.__get__, _Slot.__call__, _Method.__call__)
