"""What has been replaced, so that the very same objects can be put back."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

ABSENT: Any = object()


@dataclass(eq=False)
class Patch:
    target: str
    reason: str
    undo: Callable[[], None]
    active: bool = True
    """A replacement must pass calls straight through once this is False."""


class Ledger:
    def __init__(self) -> None:
        self._patches: dict[object, Patch] = {}
        self._lock = threading.RLock()

    def __contains__(self, key: object) -> bool:
        return key in self._patches

    def patches(self) -> list[Patch]:
        return list(self._patches.values())

    def record(self, key: object, patch: Patch) -> None:
        self._patches[key] = patch

    def replace(
        self, owner: Any, name: str, reason: str, make: Callable[[Any, Patch], Any]
    ) -> None:
        """Set ``owner.name`` to ``make(original, patch)``, unless that has been done.

        If it was set during a ``mock.patch``, that puts back its own original as it ends, and the
        replacement is dropped. Nothing else refers to it, so that is noticed, and it is set again.
        """
        original: Any = ABSENT
        ours: Callable[[], Any]

        def apply() -> None:
            nonlocal original, ours
            # Not getattr: on a pybind class that gives a function which no longer binds.
            original = vars(owner).get(name, ABSENT)
            replacement = make(original, patch)
            ours = weakref.ref(replacement, dropped)
            setattr(owner, name, replacement)

        def dropped(_: object) -> None:
            if patch.active and not is_finalizing():
                if isinstance(owner, type):
                    # This runs inside the setattr that dropped it, when Python's cache of the
                    # class still points at the freed object. Setting anything empties that cache.
                    owner.__doc__ = owner.__doc__
                apply()

        def undo() -> None:
            if vars(owner).get(name, ABSENT) is not ours():
                return  # Another library has wrapped ours. Theirs stays; ours is now inert.
            if original is ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        is_finalizing = sys.is_finalizing  # By then this module's globals may have gone.
        with self._lock:
            if (owner, name) not in self:
                patch = Patch(f"{owner.__name__}.{name}", reason, undo)
                apply()
                self.record((owner, name), patch)

    def wrap(self, module: Any, name: str, reason: str, around: Callable[..., Any]) -> None:
        """Replace a module's function with one that calls ``around(original, *args, **kwargs)``."""

        def make(original: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if not patch.active:
                    return original(*args, **kwargs)
                return around(original, *args, **kwargs)

            return wrapper

        self.replace(module, name, reason, make)

    def rebind(self, module: Any, names: Iterable[str]) -> None:
        """Give the module's wrappers to every module that imported these names before them."""
        wrappers = [vars(module)[name] for name in names if (module, name) in self]
        by_original = {id(w.__wrapped__): w for w in wrappers if hasattr(w, "__wrapped__")}
        for holder in list(sys.modules.values()):
            namespace = vars(holder) if type(holder) is ModuleType else {}
            for name, value in list(namespace.items()):
                if wrapper := by_original.get(id(value)):
                    self.add(holder, name, "it was imported before distcompat", wrapper)

    def add(self, owner: Any, name: str, reason: str, value: Any) -> None:
        self.replace(owner, name, reason, lambda original, patch: value)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        with self._lock:
            kept = len(self._patches)
            try:
                yield
            except BaseException:
                self.undo(kept)
                raise

    def undo(self, keep: int = 0) -> None:
        with self._lock:
            while len(self._patches) > keep:
                _, patch = self._patches.popitem()
                patch.active = False
                patch.undo()
