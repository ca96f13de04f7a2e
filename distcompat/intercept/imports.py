"""Runs code when a module is imported, without importing it for the user."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from distcompat.intercept.ledger import Ledger, Patch


def when_imported(ledger: Ledger, name: str, then: Callable[[ModuleType], None]) -> None:
    """Call ``then`` with the module once it has been imported, or now if it already is."""
    if name in sys.modules:
        then(sys.modules[name])
        return
    finder = _Finder(name, then)
    sys.meta_path.insert(0, finder)
    ledger.record(
        finder, Patch(f"import of {name}", "to patch it once it is loaded", finder.retire)
    )


class _Finder:
    """An import hook that wraps the loader of one module, and removes itself afterwards."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._is_searching = False

    def retire(self) -> None:
        if self in sys.meta_path:
            # A new list: an import in progress may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # Another library's hook may ask every finder, as this one does.
        try:
            # Do not ask each finder ourselves, because an old one has only find_module.
            spec = None if name in sys.modules else importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.retire()
            self._then(module)


class _Loader:
    """Runs a module's real loader, and then calls ``loaded``."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded(module)
