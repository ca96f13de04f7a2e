"""Run the commands that install and launch distcompat, as the README and launching.md give them."""

import os
import re
import site
import subprocess
import sys
from pathlib import Path

import pytest
from commands import needs_mpi
from ranks import ROOT, TORCH, free_port
from titan_jobs import FLAGS

README = (ROOT / "README.md").read_text()
LAUNCHING = (ROOT / "docs" / "launching.md").read_text()

one_stack = pytest.mark.stack_independent


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    return [line.partition("#")[0].strip() for block in blocks for line in block.splitlines()]


def starting(*words):
    found = {command for command in commands_in(README + LAUNCHING) if command.startswith(words)}
    assert found
    return sorted(found)


def shell(command, programs=None, **env):
    path = f"{programs or Path(sys.executable).parent}:{os.environ['PATH']}"
    env |= {"PATH": path, "PET_MASTER_PORT": str(free_port()), "MASTER_PORT": str(free_port())}
    done = subprocess.run(
        command,
        shell=True,
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@one_stack
def test_no_example_escapes_these_tests_and_ci():
    assert set(commands_in(README)) <= set(starting("make", "pip"))
    in_ci = re.findall(r"^\S* ?make (.*)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
    assert {command.split()[1] for command in starting("make")} <= set(" ".join(in_ci).split())
    assert all(flag in LAUNCHING for flag in FLAGS.values())


@pytest.mark.stacks("2.9")
@needs_mpi
@pytest.mark.skipif(TORCH != (2, 9), reason="that stack has both FSDP2 and MPICH")
def test_with_no_edit_under_mpiexec():
    assert all("step 10 loss" in shell(command) for command in starting("mpiexec"))


@one_stack
@pytest.mark.parametrize("command", starting("pip"))
@pytest.mark.slow
def test_installing_leaves_the_existing_torch_alone(tmp_path, command):
    shell(f"python -m venv --without-pip {tmp_path}")
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "site.pth").write_text("\n".join(site.getsitepackages()))
    # pip reads this variable backwards: 0 turns isolation off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    shell(f'pip() {{ python -m pip "$@"; }}; {command}', tmp_path / "bin", **offline)
    assert (packages / "distcompat" / "auto.py").exists() and not (packages / "torch").exists()
