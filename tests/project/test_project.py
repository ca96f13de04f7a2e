"""The package as a user gets it: built, installed elsewhere, and layered."""

import ast
import graphlib
import re
import shutil
import site
import subprocess
import sys

import pytest
from ranks import ROOT, run_script

pytestmark = pytest.mark.stack_independent

JOB = """
import distcompat.auto, distcompat, pathlib, torch, torch.distributed as dist
assert pathlib.Path(distcompat.__file__).with_name("py.typed").exists()
assert pathlib.Path(distcompat.__file__).with_name("report.schema.json").exists()
dist.init_process_group("gloo")
tensor = torch.ones(1, dtype=torch.int16)
dist.all_reduce(tensor)
print(tensor.item(), distcompat.__file__)
dist.destroy_process_group()
"""


def call(*command, **keywords):
    return subprocess.run(command, check=True, timeout=200, text=True, **keywords)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_outside_the_checkout(tmp_path, source):
    copy, target = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "distcompat", copy / "distcompat")
    for name in ("pyproject.toml", "distcompat.pth", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        call(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    elif shutil.which("git"):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            call("git", *arguments, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    else:
        pytest.skip("needs git")
    call(*pip, "install", *offline, "--target", target, requirement)
    data = {file.relative_to(ROOT) for file in (ROOT / "distcompat").rglob("*.toml")}
    assert data and all((target / file).exists() for file in data)
    # -S, so that the checkout's editable install cannot fill in a file that the package lacks.
    env = {"PYTHONPATH": ":".join([str(target), *site.getsitepackages()])}
    for code, output in run_script(["-S", "-c", JOB], 2, env=env, cwd=tmp_path):
        assert code == 0, output
        assert f"2 {target}" in output


BASE = {"errors", "plan", "environment", "faults"}
TOOLS = {*BASE, "torch", "c10d", "fallbacks", "probe"}
STATE = {"groups.state", "groups.registry", "groups.repairs"}
"""What is kept about groups lies below the rest of its folder, which sets them up."""
MAY_IMPORT = {
    "errors": {"environment.secrets"},
    "plan": {*BASE, "torch"},
    "environment": {"errors", "plan"},
    "faults": BASE,
    "c10d": {*BASE, "torch"},
    "fallbacks": TOOLS - {"probe"},
    "probe": TOOLS,
    "verify": TOOLS - {"probe"},
    "watch": {*BASE, "torch", "c10d"},
    "intercept": {*TOOLS, *STATE, "verify"} - {"probe"},
    "integrations": {*TOOLS, *STATE, "intercept"} - {"probe"},
    "xla": {*TOOLS, *STATE, "intercept", "integrations"},
    "groups": {*TOOLS, "verify", "watch", "intercept", "integrations", "xla"},
    "api": {*TOOLS, "groups", "watch"},
    "doctor": {*TOOLS, "intercept.ledger", "xla", "api", "explain"},
    "explain": BASE,
    "cli": {*BASE, "intercept", "api", "doctor", "explain"},
    "auto": {"api"},
    "autoload": {"api", "environment", "intercept"},
    "torchtitan": {"api"},
    "__init__": {"errors", "api"},
    "__main__": {"cli"},
}
SCRIPT = ROOT / "distcompat" / "doctor" / "report" / "script.py"
TOUCH_INTERNALS = ("c10d", "intercept", "integrations", "xla")


def imports():
    """By module: those of distcompat that it imports, and "torch"."""
    package = ROOT / "distcompat"
    files = {
        ".".join(file.relative_to(package).with_suffix("").parts).removesuffix(".__init__"): file
        for file in package.rglob("*.py")
    }
    found = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                top, _, name = ".".join(
                    filter(None, [vars(node).get("module"), alias.name])
                ).partition(".")
                if top == "distcompat" and name:
                    found[module].add(name if name in files else name.rpartition(".")[0])
                elif top == "torch":
                    found[module].add(top)
    return found


def test_each_folder_imports_only_those_below_it():
    for module, imported in imports().items():
        folder = module.partition(".")[0]
        folders = {name.partition(".")[0] for name in imported - MAY_IMPORT[folder]}
        assert folders - {folder} <= MAY_IMPORT[folder], module


def test_torchs_internals_are_touched_only_in_the_folders_that_say_so():
    for file in (ROOT / "distcompat").rglob("*.py"):
        if file.parent.name not in TOUCH_INTERNALS:
            found = re.findall(r"\b(?:torch|dist)\._[a-zA-Z]\w*|distributed_c10d", file.read_text())
            # The reproducer's script runs without distcompat, so it cannot ask c10d/ for this op.
            assert found == (["dist._make_nccl_premul_sum"] if file == SCRIPT else []), file


def test_no_imports_form_a_cycle_and_every_module_is_used():
    found = imports()
    graphlib.TopologicalSorter(found).prepare()
    used = {
        *found.keys() & MAY_IMPORT.keys(),
        *(name for names in found.values() for name in names),
    }
    packages = {module.rpartition(".")[0] for module in found}
    # A child process runs the first, and --reproducer prints the others.
    unused = {"doctor.run.worker", "doctor.report.script", "doctor.xla.script"}
    assert found.keys() - used - packages == unused


def test_nothing_in_tests_imports_a_test():
    """What two test files need belongs in tests/support."""
    for file in (ROOT / "tests").rglob("*.py"):
        assert re.findall(r"^ *(?:from|import) test_\w+", file.read_text(), re.M) == [], file
