"""Every example in the README, as it is written there."""

import os
import re
import site
import subprocess
import sys
from pathlib import Path

import pytest
from commands import needs_mpi
from ranks import ROOT, TORCH, free_port, needs_torch, run_script
from titan_jobs import FLAGS

README = (ROOT / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
COMMANDS = [
    line.partition("#")[0].strip()
    for kind, text in BLOCKS
    if kind == "sh"
    for line in text.splitlines()
]

one_stack = pytest.mark.stack_independent


def starting(*words):
    found = [command for command in COMMANDS if command.startswith(words)]
    assert found
    return found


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
    assert {kind for kind, _ in BLOCKS} == {"sh", "python", "console"}
    assert starting("make", "pip", "DISTCOMPAT", "mpiexec") == COMMANDS
    assert set(starting("make")) <= set((ROOT / ".ci" / "run").read_text().splitlines())
    launching = (ROOT / "docs" / "launching.md").read_text()
    assert all(flag in launching for flag in FLAGS.values())


@one_stack
@needs_torch(2, 9)
def test_the_python():
    script = "\n".join(text for kind, text in BLOCKS if kind == "python")
    for code, output in run_script(["-c", script], 2):
        assert code == 0 and "distcompat is on" in output and "True\n" in output, output


@one_stack
@pytest.mark.skipif(TORCH != (2, 13), reason="the README shows torch 2.13")
@pytest.mark.slow
def test_the_doctors_output_is_real():
    ((command, *shown),) = [text.splitlines() for kind, text in BLOCKS if kind == "console"][1:]
    lines = shell(f"{command.removeprefix('$ ')} --timeout 190").splitlines()  # If it is busy.
    assert len(lines) <= 40, "A healthy machine's report must fit a screen."

    def steady(line):
        """Without what a busy machine changes."""
        return re.sub(r" +[\d.]+(?= |$)", " N", line).removesuffix("; shortened to fit --timeout")

    printed = map(steady, lines)
    assert [line for line in shown if line != "..." and steady(line) not in printed] == []


@one_stack
@needs_torch(2, 8)
@pytest.mark.slow
def test_with_no_edit_under_torchrun():
    assert all("step 10 loss" in shell(command) for command in starting("DISTCOMPAT"))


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


@one_stack
def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, path, anchor)
