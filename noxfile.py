"""The tests on every supported stack: ``make stacks``, or ``make stack-2.8`` for one."""

import os
from pathlib import Path

import nox

IPEX = "intel-extension-for-pytorch==2.8.0"
TORCHFT = [
    "torchft==0.2.0",
    "opentelemetry-sdk==1.39.0",
    "opentelemetry-exporter-otlp-proto-http==1.39.0",
]
STACKS = {
    "2.1": ["torch==2.1.2", "torch-xla==2.1.0", "numpy<2", "openmpi", "mpi4py"],
    # The Makefile runs this one on a newer Python.
    "2.6": ["torch==2.6.0"],
    "2.8": [
        "torch==2.8.0",
        IPEX,
        "oneccl-cpu==2021.16.1",
        "oneccl-cpu-devel==2021.16.1",
        "transformers",
        "accelerate",
        "lightning-fabric",
    ],
    "2.9": ["torch==2.9.0", "torch-xla==2.9.0", "mpich", "mpi4py"],
    "2.10": ["torch==2.10.0", "torchtitan==0.2.2", "tokenizers<1"],
    # This IPEX exits on import.
    "2.13": [
        "torch==2.13.0",
        "torchtitan==0.3.0",
        "tokenizers<1",
        IPEX,
        "oneccl-cpu==2021.15.2",
        *TORCHFT,
    ],
    "2.16": ["torch==2.16.0", "torchtitan==0.4.0", "tokenizers<1"],
}

# With BRIEF=1, after make test: what fits into CI's time. These are words for pytest's -k.
EVERYWHERE = "test_probe.py or test_layers.py or test_callbacks.py or test_random_calls"
WATCH = "correct_programs_raise_no_alarm or test_watch_disagree.py"
BRIEF = {
    "2.1": "test_collectives.py or test_paths.py or test_verify.py or xla or real_mpiexec"
    f" or variable_alone or busy_thread or {WATCH}",
    "2.6": f"test_collectives.py or test_paths.py or test_verify.py or {WATCH}",
    "2.8": "test_frameworks.py or test_fsdp2.py or test_packages.py",
    "2.9": "xla or test_launchers.py or under_mpiexec",
    "2.10": "test_torchtitan.py or test_fsdp2.py",
    "2.13": "test_torchtitan.py or test_packages.py or torchft or as_a_new_user",
    "2.16": "test_torchtitan.py or test_fsdp2.py or test_collectives.py or test_paths.py"
    f" or test_verify.py or test_properties.py or test_outsiders.py or test_changes.py or {WATCH}"
    " or test_debug_tools.py",
}


# nox would read an id of 2.10 as the number 2.1, and run both.
IDS = [f"v{stack.replace('.', '_')}" for stack in STACKS]


@nox.session(venv_backend="uv", reuse_venv=True)
@nox.parametrize("stack", list(STACKS), ids=IDS)
def tests(session: nox.Session, stack: str) -> None:
    session.install("--quiet", *STACKS[stack], "--editable", ".[test]")
    brief = f"not extended and ({EVERYWHERE} or {BRIEF[stack]})"
    chosen = brief if os.environ.get("BRIEF") == "1" else ""
    marks = "not stack_independent and not nccl"
    session.run("pytest", "-q", "-m", marks, "-k", chosen, *session.posargs)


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
