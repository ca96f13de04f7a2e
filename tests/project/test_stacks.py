"""The ``stacks`` marker, by which CI chooses the tests for each stack."""

import re
import shutil
import sys

import pytest
from commands import call
from ranks import ROOT, SUPPORT
from stacks import DEFAULT, STACKS

pytestmark = pytest.mark.stack_independent

MARKED = """
import pytest
pytestmark = pytest.mark.stacks({})
def test_by_its_file(): ...
@pytest.mark.stacks("all")
def test_everywhere(): ...
@pytest.mark.stacks()
def test_nowhere(): ...
"""


def collect(folder, names, *flags):
    (folder / "support").symlink_to(SUPPORT)
    shutil.copy(ROOT / "tests" / "conftest.py", folder)
    (folder / "test_marked.py").write_text(MARKED.format(names))
    return call(sys.executable, "-m", "pytest", "--collect-only", "-q", *flags, cwd=folder)


@pytest.mark.parametrize(
    ("stack", "chosen"),
    [("2.1", ["by_its_file", "everywhere"]), ("2.10", ["everywhere"]), ("2.13", ["by_its_file"])],
)
def test_a_stack_runs_the_tests_whose_closest_marker_names_it(tmp_path, stack, chosen):
    done = collect(tmp_path, "'2.1', '2.13'", "--stack", stack)
    assert re.findall(r"^test_marked.py::test_(\w+)$", done.output, re.M) == chosen


@pytest.mark.parametrize("name", ["'2.99'", "2.10"])
def test_an_unknown_stack_is_refused_on_every_run(tmp_path, name):
    done = collect(tmp_path, name)
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert "test_by_its_file: no stack is named" in done.errors


def test_each_stack_is_named_by_a_test_and_by_the_makefile():
    files = [file for file in (ROOT / "tests").rglob("test_*.py") if file.name != "test_stacks.py"]
    markers = re.findall(r"mark\.stacks\(.*\)", "".join(file.read_text() for file in files))
    assert set(re.findall(r'"([\d.]+)"', "".join(markers))) == STACKS.keys()
    makefile = (ROOT / "Makefile").read_text()
    assert set(re.search(r"^STACKS := (.*)", makefile, re.M)[1].split()) == STACKS.keys()
    assert f"\nTORCH ?= {DEFAULT}." in makefile
