"""``DISTCOMPAT=1`` and ``DISTCOMPAT_VERIFY`` turn distcompat on, and unset they load nothing."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv

import pytest
from ranks import ROOT, run_script

from distcompat.cli import main
from distcompat.environment.settings import is_switched_on

LOADED = """
import sys
print(any(name.startswith("distcompat") for name in sys.modules), "torch" in sys.modules)
"""
JOB = """
import torch, torch.distributed as dist
print("imported")
dist.init_process_group("gloo")
matrix = torch.ones(3, 2)
dist.all_reduce(matrix[:, 0])
print(matrix.tolist())
dist.destroy_process_group()
"""
RIGHT = "[[2.0, 1.0], [2.0, 1.0], [2.0, 1.0]]"


def installed(folder, hook):
    """A Python with only what this hook of the build makes, and this one's torch on its path."""
    venv.create(folder / "venv")
    packages = sysconfig.get_path("purelib", "posix_prefix", {"base": folder / "venv"})
    build = f"import hatchling.build, sys; hatchling.build.{hook}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, folder], cwd=ROOT, check=True, timeout=100)
    shutil.unpack_archive(next(folder.glob("*.whl")), packages, "zip")
    with open(os.path.join(packages, "torch.pth"), "w") as file:
        file.write("\n".join(site.getsitepackages()))

    def python(code, size=1, **env):
        path, env = folder / "venv" / "bin" / "python", {"PYTHONPATH": "", **env}
        return run_script(["-c", code], size, env=env, python=path, cwd=folder)[0]

    return python


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("wheel"), "build_wheel")


@pytest.mark.stack_independent
@pytest.mark.parametrize("is_editable", [False, True])
def test_unset_it_loads_nothing_and_set_it_does_not_import_torch(python, tmp_path, is_editable):
    if is_editable:
        pytest.importorskip("editables")
        python = installed(tmp_path, "build_editable")
    assert python(LOADED) == (0, "False False\n")
    assert python(LOADED, DISTCOMPAT="1") == (0, "True False\n")


@pytest.mark.stacks("2.1")
@pytest.mark.slow
@pytest.mark.parametrize("variable", ["DISTCOMPAT", "DISTCOMPAT_VERIFY"])
def test_the_variable_alone_repairs_a_script(python, variable):
    code, output = python(JOB, 2, **{variable: "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert code == 0 and RIGHT in output, output


@pytest.mark.stack_independent
@pytest.mark.slow
def test_a_bad_value_never_breaks_import_torch_and_is_not_ignored(python):
    code, output = python("import torch", DISTCOMPAT="maybe")
    assert code == 0 and output.count("distcompat is OFF") == 1 and "Use one of 1" in output
    code, output = python(JOB, DISTCOMPAT_VERIFY="often")
    assert code == 1 and "imported\n" in output and "DISTCOMPAT_VERIFY='often'" in output


@pytest.mark.stack_independent
def test_verifying_turns_it_on_unless_it_is_switched_off():
    assert is_switched_on({"DISTCOMPAT_VERIFY": "100", "DISTCOMPAT": ""})
    assert not is_switched_on({"DISTCOMPAT_VERIFY": "100", "DISTCOMPAT": "0"})
    assert not is_switched_on({"DISTCOMPAT_VERIFY": "0"})


@pytest.mark.stack_independent
def test_the_doctor_warns_where_the_variable_can_do_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DISTCOMPAT", "1")
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr(site, "ENABLE_USER_SITE", False)
    main(["doctor", "--no-probe", "--json"])
    assert "distcompat-off" in capsys.readouterr().out
    shutil.copy(ROOT / "distcompat.pth", tmp_path)
    main(["doctor", "--no-probe", "--json"])
    assert "distcompat-off" not in capsys.readouterr().out
