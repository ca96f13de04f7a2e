"""Wraps ``xm``'s collectives. A call that needs no repair reaches the original unchanged."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from torch import Tensor

from distcompat.c10d import dynamo
from distcompat.errors import GroupsError, UnsupportedError
from distcompat.intercept.ledger import Ledger
from distcompat.plan.cells import Collective
from distcompat.xla import bucketized, outlines, replica_groups, runtime
from distcompat.xla.context import Context, Hooks
from distcompat.xla.repairs import REPAIRS, Arguments, Native


def patch(ledger: Ledger, xm: ModuleType, hooks: Hooks) -> None:
    """Wrap ``xm``'s collectives, and add the bucketized ones if this release lacks them."""
    for name in REPAIRS:
        around = _Wrapper(name, inspect.signature(getattr(xm, name)), hooks)
        ledger.wrap(xm, name, "to honour its groups, lists and scale", around.call)
    for function in (bucketized.reduce_scatter_bucketized, bucketized.all_gather_bucketized):
        if not hasattr(xm, function.__name__) and not hooks.observes():
            ledger.add(xm, function.__name__, "this release lacks it", function)
    ledger.rebind(xm, REPAIRS)


class _Decided(Exception):
    """Stops the repair of an observed call at the point where it would call the original."""


class _Wrapper:
    """The wrapper of one of ``xm``'s collectives."""

    def __init__(self, name: str, signature: inspect.Signature, hooks: Hooks) -> None:
        self._name = name
        self._signature = signature
        self._parameters = tuple(signature.parameters)
        self._collective, self._repair = REPAIRS[name]
        self._hooks = hooks

    def call(self, original: Native, /, *args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing() and self._is_plain(args, kwargs):
            return original(*args, **kwargs)
        return self._eagerly(original, args, kwargs)

    def _is_plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether dynamo can trace this form of the call.

        Any other breaks the graph on stock too.
        """
        given = {**{self._parameters[index]: arg for index, arg in enumerate(args)}, **kwargs}
        return (
            self._name in ("all_reduce", "all_gather")
            and isinstance(given.get("inputs", given.get("value")), Tensor)
            and not given.get("groups")
            and given.get("scale", 1) == 1
            and given.get("output") is None
            and given.get("pin_layout", True)
        )

    def _eagerly(self, original: Native, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record the call for the watch, and run it. SPMD and channel calls go to the original."""
        stock = functools.partial(original, *args, **kwargs)
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:
            return stock()
        bound.apply_defaults()
        given = SimpleNamespace(**bound.arguments)
        if runtime.is_spmd() or getattr(given, "channel_id", None) is not None:
            return stock()
        run = functools.partial(self._run, original, given, stock)
        return self._hooks.record(
            functools.partial(outlines.of_xm, self._collective, given),
            stock if runtime.between_two.get() else run,
        )

    def _run(self, original: Native, given: Arguments, stock: Callable[[], Any]) -> Any:
        """Check the call's groups, and pass it to its function in `repairs`."""
        try:
            self._read_groups(given)
        except GroupsError:
            if not self._hooks.observes():
                raise
            return stock()
        context = self._hooks.context(self._collective, _is_partial(given))
        if self._collective is not Collective.PERMUTE:
            given.groups = context.complete(given.groups)
        if context.observes:
            self._observe(context, given)
            return stock()

        def native(**changes: Any) -> Any:
            arguments = vars(given) | changes
            if "groups" in arguments and not arguments["groups"]:
                arguments["groups"] = None
            return original(**arguments)

        return self._repair(context, native, given)

    def _read_groups(self, given: Arguments) -> None:
        """Validate the call's groups or pairs, and replace them in ``given`` by plain lists."""
        size = runtime.size() if runtime.size() > 1 else None  # A single device accepts any groups.
        if self._collective is Collective.PERMUTE:
            given.pairs = replica_groups.checked_pairs(given.pairs, size)
        else:
            given.groups = replica_groups.checked(given.groups, size, f"xm.{self._name}")

    def _observe(self, context: Context, given: Arguments) -> None:
        """Count the fallbacks that this call would use, without tracing anything."""

        def decided(**_: Any) -> NoReturn:
            raise _Decided

        # An iterator would be used up.
        if isinstance(outlines.tensors_of(given), Tensor | list | tuple):
            with contextlib.suppress(_Decided, GroupsError, UnsupportedError):
                self._repair(context, decided, given)


def _is_partial(given: Arguments) -> bool:
    """Whether the call's groups or pairs leave out a replica, which then need not make it."""
    lists = given.pairs if hasattr(given, "pairs") else given.groups
    return 0 < len({rank for ranks in lists for rank in ranks}) < runtime.size()


dynamo.never_trace(_Wrapper._eagerly)
