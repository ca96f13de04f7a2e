"""``distcompat run``: runs a script or module as ``python`` would, with distcompat on."""

import builtins
import functools
import importlib.machinery
import multiprocessing.spawn
import os
import pkgutil
import runpy
import sys
from types import ModuleType
from typing import Any

from distcompat.api import install
from distcompat.environment import rendezvous
from distcompat.environment.settings import is_switched_off, read_settings
from distcompat.errors import InputError
from distcompat.intercept import imports
from distcompat.intercept.ledger import Ledger

USAGE = "distcompat run (script.py | -m module) [arguments...]"


def prepare(arguments: list[str]) -> "functools.partial[None]":
    """Set up the environment, and return a function that runs the script or module.

    Errors in the command itself are raised here, so that they are kept apart from the script's.
    """
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    if arguments and arguments[0].startswith("-m") and arguments[0] != "-m":
        arguments = ["-m", arguments[0][2:], *arguments[1:]]
    is_module = arguments[:1] == ["-m"]
    program = arguments[1:] if is_module else arguments
    if not program or (not is_module and program[0].startswith("-")):
        raise InputError(f"Usage: {USAGE}")
    if not is_module and not os.access(arguments[0], os.R_OK):
        raise InputError(f"Cannot open {os.path.abspath(arguments[0])!r}.")
    if not is_switched_off():
        os.environ["DISTCOMPAT"] = "observe" if read_settings().observe else "1"
        _turn_on()
    rendezvous.fill(os.environ, required=False)
    rendezvous.initialize_mpi_for_oneccl(os.environ)
    return functools.partial(_run_module if is_module else _run_path, program)


def _turn_on() -> None:
    """Install distcompat when torch is imported, in this process and in those that it spawns.

    torch is not imported now, because the script may first set variables that torch reads.
    """
    ledger = Ledger()
    imports.when_imported(ledger, "torch", lambda torch: install.install())

    def with_distcompat(original: Any, *args: Any) -> Any:
        return {**original(*args), "distcompat": _InTheChild()}

    ledger.wrap(multiprocessing.spawn, "get_preparation_data", "for its ranks", with_distcompat)


class _InTheChild:
    """Turns distcompat on in a spawned process, as it is unpickled there.

    The .pth file cannot be relied on, because Python does not read it for a copy on PYTHONPATH.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _turn_on, ()


def _new_main(first_path: str) -> ModuleType:
    """Create an empty ``__main__`` module, and set ``sys.path[0]`` as ``python`` would."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = first_path
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _run_module(arguments: list[str]) -> None:
    _new_main(os.getcwd())
    sys.argv = ["-m", *arguments[1:]]
    # This is what `python -m` calls. runpy's public functions restore __main__ before atexit runs.
    runpy._run_module_as_main(arguments[0])  # type: ignore[attr-defined]


def _run_path(arguments: list[str]) -> None:
    sys.argv, path = arguments, os.path.join(os.getcwd(), arguments[0])
    if pkgutil.get_importer(path) is not None:  # A folder or a zip file, with a __main__.py.
        _new_main(path)
        if path not in sys.path:
            sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    main = _new_main(os.path.dirname(os.path.realpath(path)))
    if path.endswith(".pyc"):
        vars(main).update(__file__=path)
        exec(
            importlib.machinery.SourcelessFileLoader("__main__", path).get_code("__main__") or "",
            vars(main),
        )
        return
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
