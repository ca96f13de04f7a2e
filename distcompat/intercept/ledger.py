"""Records what distcompat has replaced, so that the very same objects can be put back."""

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
"""Stands for the original of an attribute that its owner did not define."""


@dataclass(eq=False)
class Patch:
    """One replacement, with its reason and the function that undoes it."""

    target: str
    reason: str
    undo: Callable[[], None]
    active: bool = True
    """A replacement must pass calls straight through once this is False."""


class Ledger:
    """The patches that are in place, in the order in which they were made."""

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
        """Set ``owner.name`` to ``make(original, patch)``, unless it is already patched.

        If this happens during a ``mock.patch`` of the same name, the mock restores its own original
        as it ends, which drops our replacement. A weak reference notices that, and patches again.
        """
        original: Any = ABSENT
        ours: Callable[[], Any]

        def apply() -> None:
            nonlocal original, ours
            # Avoid getattr, which on a pybind class gives a function that no longer binds.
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

        # Looked up now, because this module's globals may be gone at exit.
        is_finalizing = sys.is_finalizing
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
        """Put the wrappers of these names into every module that has imported the originals."""
        wrappers = [vars(module)[name] for name in names if (module, name) in self]
        by_original = {id(w.__wrapped__): w for w in wrappers if hasattr(w, "__wrapped__")}
        for holder in list(sys.modules.values()):
            namespace = vars(holder) if type(holder) is ModuleType else {}
            if by_original.keys().isdisjoint(map(id, list(namespace.values()))):
                continue
            for name, value in list(namespace.items()):
                if wrapper := by_original.get(id(value)):
                    self.add(holder, name, "it was imported before distcompat", wrapper)

    def add(self, owner: Any, name: str, reason: str, value: Any) -> None:
        """Set ``owner.name`` to ``value``, so that it can be undone."""
        self.replace(owner, name, reason, lambda original, patch: value)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the patches made inside this context if it raises."""
        with self._lock:
            kept = len(self._patches)
            try:
                yield
            except BaseException:
                self.undo(kept)
                raise

    def undo(self, keep: int = 0) -> None:
        """Undo the patches, latest first, except for the first ``keep``."""
        with self._lock:
            while len(self._patches) > keep:
                _, patch = self._patches.popitem()
                patch.active = False
                patch.undo()
