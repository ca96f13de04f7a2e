"""Run the examples on every page of the manual, and compare what they print with the page.

- In a ``console`` block, each ``$`` command is run, and must print every line below it. ``...``
  stands for any text, and a page may wrap a long line. Ranks print in any order, so the order of
  lines is free. Input files come from ``tests/data/manual``.
- A page's ``pycon`` blocks are one doctest, which runs on two ranks.
- ``python`` blocks are fragments, which must compile. ``sh`` blocks show no output, and
  ``test_readme.py`` runs those that can run here.
"""

import doctest
import os
import re
import shutil
import socket
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from commands import call
from ranks import ROOT, TORCH, free_port, run

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
CANNOT_RUN = {
    "distcompat doctor --local --devices 4 --max-size 64KiB": "The page shows three GPUs.",
}
MEANT_TO_FAIL = ("examples/hang.py", "examples/drift.py", "examples/verify.py")

one_stack = pytest.mark.stack_independent
default_torch = pytest.mark.skipif(TORCH != (2, 13), reason="the manual shows torch 2.13")
torch_xla = pytest.mark.skipif(
    TORCH != (2, 9) or not find_spec("torch_xla"), reason="the manual shows torch_xla 2.9"
)


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page], re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def shown_lines():
    """Map each command to the ``(page, line)`` pairs that show its output, so that it runs once."""
    shown = {}
    for page in PAGES:
        for block in blocks(page, "console"):
            for session in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, *lines = session.splitlines()
                shown.setdefault(command, []).extend((page, line) for line in lines)
    return shown


SHOWN = shown_lines()


def steady(text):
    """Remove what differs between machines and runs: spacing, timings and torch's build."""
    text = re.sub(r"(?<=  )\d+(\.\d+)?(?=  |$)", "N", text, flags=re.MULTILINE)
    return " ".join(re.sub(r"(torch [\d.]+)\+\w+", r"\1", text).split())


def is_printed(line, output):
    parts = [re.escape(part.strip()) for part in steady(line).split("...")]
    return re.search(".*".join(filter(None, parts)), output) is not None


def printed_by(command, folder):
    """Run a command beside the examples and inputs, and return its exit status and its output."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copytree(ROOT / "tests" / "data" / "manual", folder, dirs_exist_ok=True)
    port = str(free_port())
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
    }
    if command == "distcompat doctor":
        # No page shows the sweep's table, so it may be small. A busy machine needs the time.
        command += " --max-size 64KiB --timeout 110"
    done = call("bash", "-c", command, cwd=folder, env=env)
    output = f"{done.output}\n{done.errors}".replace(f"{folder}/", "")
    return done.code, re.sub(rf"\b{re.escape(socket.gethostname())}(?=[),])", "node1", output)


def on_its_stack(command):
    """XLA's commands compile for a long time, so only the whole of ``make stack-2.9`` runs them."""
    is_for_xla = "xla" in command or any(page == "docs/xla.md" for page, _ in SHOWN[command])
    return pytest.param(command, marks=[torch_xla] if is_for_xla else [one_stack, default_torch])


@pytest.mark.slow
@pytest.mark.parametrize("command", [on_its_stack(one) for one in SHOWN if one not in CANNOT_RUN])
def test_a_command_prints_what_the_pages_show(command, tmp_path):
    code, output = printed_by(command, tmp_path)
    missing = [
        (page, line) for page, line in SHOWN[command] if not is_printed(line, steady(output))
    ]
    assert not missing, output
    if command.endswith(".py"):
        assert code == (1 if command.endswith(MEANT_TO_FAIL) else 0), output


def failures_of_doctest(rank, page):
    test = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "pycon")), {}, page, page, 0)
    failures = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(
        test, out=failures.append
    )
    return "".join(failures)


@one_stack
@default_torch
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "pycon")])
def test_a_python_session_prints_what_its_page_shows(page):
    for failures in run(failures_of_doctest, 2, page):
        assert not failures, failures


@one_stack
def test_the_comparison_can_fail():
    output = steady("rank 0 (node1):   [[2, 10],\n [4, 20]] in   0.25   ms")
    assert is_printed("  rank 0 ... [4, 20]] in  1.50  ms", output)
    assert not is_printed("[[2, 20], [2, 20]]", output)
    assert not is_printed("[4, 20]] ... rank 0", output)


@one_stack
def test_every_command_that_cannot_run_is_still_on_a_page():
    assert CANNOT_RUN.keys() <= SHOWN.keys()


@one_stack
def test_every_python_fragment_compiles():
    for page in PAGES:
        for block in blocks(page, "python"):
            compile(block, page, "exec")


def anchors(path):
    text = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@one_stack
def test_every_link_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, path, anchor))
    assert broken == []


@one_stack
def test_every_file_of_the_project_that_a_page_names_exists():
    folders = [ROOT, ROOT / "distcompat"]
    tops = "|".join(path.name for folder in folders for path in folder.glob("[a-z]*/"))
    missing = [
        (page, name)
        for page, text in PAGES.items()
        for name in re.findall(rf"[` ]((?:{tops})/[\w/]+\.py)\b", text)
        if not any((folder / name).exists() for folder in folders)
    ]
    assert missing == []
