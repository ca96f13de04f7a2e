"""The tests on every supported stack: ``make stacks``, or ``make stack-2.8`` for one."""

import os
import runpy
from pathlib import Path

import nox

STACKS = runpy.run_path(str(Path(__file__).parent / "tests/support/stacks.py"))["STACKS"]

# nox would read an id of 2.10 as the number 2.1, and run both.
IDS = [f"v{stack.replace('.', '_')}" for stack in STACKS]


@nox.session(venv_backend="uv", reuse_venv=True)
@nox.parametrize("stack", list(STACKS), ids=IDS)
def tests(session: nox.Session, stack: str) -> None:
    session.install("--quiet", *STACKS[stack], "--editable", ".[test]")
    chosen = ["--stack", stack] if os.environ.get("BRIEF") == "1" else []
    marks = "not stack_independent and not nccl"
    session.run("pytest", "-q", "-m", marks, *chosen, *session.posargs)


@nox.session(venv_backend="none", default=False)
@nox.parametrize("stack", list(STACKS), ids=IDS)
def nccl(session: nox.Session, stack: str) -> None:
    """The tests on the mock of CUDA and NCCL, in the environment that `tests` has made."""
    (python,) = Path(".nox").glob(f"tests*-v{stack.replace('.', '_')}/bin/python")
    command = ["tests/fakecuda", "-m", "pytest", "-q", "-m", "nccl", *session.posargs]
    session.run(str(python), *command, external=True)


@nox.session(venv_backend="uv", reuse_venv=True, default=False)
@nox.parametrize("stack", ["2.13", "2.9"], ids=["2.13", "2.9"])
def benchmark(session: nox.Session, stack: str) -> None:
    """Only XLA's runs on 2.9."""
    names = [name for name in session.posargs if (name == "xla") == (stack == "2.9")]
    if session.posargs and not names:
        session.skip()
    session.install("--quiet", *STACKS[stack], "--editable", ".[test]")
    default = ["xla"] if stack == "2.9" else []
    session.run("python", "benchmarks/run.py", *(names or default))
