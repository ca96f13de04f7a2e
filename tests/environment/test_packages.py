"""Facts about the stack come from files alone, and nothing in those files is a crash."""

import importlib.metadata
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import ROOT, TORCH, run_script

from distcompat.environment import libraries, packages
from distcompat.environment.versions import readable, release

pytestmark = pytest.mark.stacks("2.8", "2.13")

one_stack = pytest.mark.stack_independent

HEADER = (
    "#define CCL_MAJOR_VERSION  2021\r\n#define CCL_MINOR_VERSION\t{}\r\n"
    "#define CCL_UPDATE_VERSION 1\r\n"
)
C_HEADER = "#define ONECCL_MAJOR 2022\n#define ONECCL_MINOR 2\n#define ONECCL_PATCH 0"
READ = """
import json, sys
from distcompat.environment import packages
facts = packages.installed(), packages.oneccl_copies()
assert not [name for name in sys.modules if name.startswith(("torch", "intel", "oneccl", "numpy"))]
print(json.dumps(facts))
"""


def facts(prelude="", flags=(), **env):
    clean = {name: value for name, value in os.environ.items() if name != "CCL_ROOT"}
    command = [sys.executable, *flags, "-c", prelude + READ]
    return json.loads(subprocess.check_output(command, env=clean | env, timeout=60))


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def wheel(name, version):
    return {f"{name}-0.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}


def facts_of_site(tmp_path, files, **env):
    """With only these files, distcompat and packaging on the path."""
    site = write(tmp_path / "site", files)
    (site / "packaging").symlink_to(Path(sys.modules["packaging"].__file__).parent)
    return facts(flags=["-S"], PYTHONPATH=f"{site}:{ROOT}", **env)[0]


def version_of(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {name}")


@one_stack
@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("2.10.0a0+git449b176", (2, 10, 0)),
        ("2.15.128.0+56dc5a86", (2, 15, 128, 0)),
        ("2.9.0.dev20250801+xpu", (2, 9, 0)),
        ("2.8.0+site build #3", (2, 8, 0)),
        ("6.2.41133-dd7f95766", (6, 2, 41133)),
        ("2021.17", (2021, 17, 0)),
        ("", None),
        ("nightly", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_version_counts_as_its_release(text, numbers):
    assert release(text) == numbers


@one_stack
def test_no_text_crashes_the_reader():
    generator = random.Random(0)
    for _ in range(2000):
        text = "".join(generator.choices("0129.+-!abrc dev\n\0é²", k=generator.randrange(9)))
        assert readable(text) == (text.strip() if release(text) else "unknown")


@one_stack
def test_an_aurora_like_stack_with_no_metadata(tmp_path):
    never = "raise SystemExit('imported')"
    root = write(tmp_path / "2021.17", {"include/oneapi/ccl/config.h": HEADER.format(17)})
    (tmp_path / "latest").symlink_to(root)
    files = {
        "torch/__init__.py": never,
        "torch/version.py": "__version__ = '2.10.0a0+git449b176'\ncuda: Optional[str] = None\n"
        "xpu: Optional[str] = '20250301'\n",
        "intel_extension_for_pytorch/__init__.py": never,
        "intel_extension_for_pytorch/_version.py": '\ufeff__version__ = "2.10.10+xpu"\r\n',
        "oneccl_bindings_for_pytorch/__init__.py": never,
        "torch_xla/left_by_an_uninstall.pyc": "",
        **wheel("nvidia_nccl_cu12", "2.27.5"),
        **wheel("oneccl", "2021.15.2"),
    }
    assert facts_of_site(tmp_path, files, CCL_ROOT=str(tmp_path / "latest")) == {
        "torch": "2.10.0a0+git449b176",
        "xpu": "20250301",
        "oneccl": "2021.17.1",
        "intel-extension-for-pytorch": "2.10.10+xpu",
        "oneccl-bind-pt": "unknown",
    }


@one_stack
def test_a_trainium_like_stack_with_damaged_metadata(tmp_path):
    files = {
        **wheel("torch_xla", "2.1.4"),
        **wheel("neuronx_cc", "2.15.128.0+56dc5a86"),
        **wheel("torch_neuronx", "2.1.2.2.3.0"),
        **wheel("libtpu", "not a version"),
        "libneuronxla-2.0.dist-info/METADATA": b"\xff\xfe\x00",
        "torchtitan-0.2.dist-info/RECORD": "",
    }
    assert facts_of_site(tmp_path, files, CCL_ROOT="/no/such/folder") == {
        "torch-xla": "2.1.4",
        "libtpu": "unknown",
        "neuronx-cc": "2.15.128.0+56dc5a86",
        "libneuronxla": "unknown",
        "torch-neuronx": "2.1.2.2.3.0",
        "torchtitan": "unknown",
    }


@one_stack
def test_a_rocm_build_has_rccl_and_no_nccl(tmp_path):
    header = "#define NCCL_MAJOR 2\n#define NCCL_MINOR 27\n#define NCCL_PATCH 7\n"
    rocm = write(tmp_path / "rocm", {"include/rccl/rccl.h": header})
    files = {
        "torch/__init__.py": "",
        "torch/version.py": "__version__ = '2.9.0'\nhip = '7.1.25424'",
    }
    found = facts_of_site(
        tmp_path, files | wheel("nvidia_nccl_cu12", "2.27.5"), ROCM_PATH=str(rocm)
    )
    assert found == {"torch": "2.9.0", "rocm": "7.1.25424", "rccl": "2.27.7"}


@one_stack
@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({"include/oneapi/ccl.h": C_HEADER}, "2022.2.0"),
        ({"lib/libccl.so.1": b"\0\1Gold-2021.14.0 2024-11-06\0"}, "2021.14.0"),
        ({"lib/libccl.so.1": b""}, "unknown"),
        ({"include/oneapi/ccl/config.h": b"\xff#define CCL_MAJOR_VERSION @X@"}, "unknown"),
    ],
)
def test_oneccl_under_ccl_root(tmp_path, files, version):
    assert libraries.oneccl_under(write(tmp_path, files)) == version


def test_the_real_torch_and_its_nccl():
    found = facts()[0]
    assert found["torch"] == torch.__version__
    assert found.get("cuda") == torch.version.cuda
    if torch.version.cuda:
        assert release(found["nccl"]) == torch.cuda.nccl.version()
    else:
        assert "nccl" not in found


def test_the_real_oneccl_that_is_loaded_counts_before_ccl_root_and_the_wheel(tmp_path):
    real = version_of("oneccl-cpu")
    write(tmp_path, {"include/oneapi/ccl/config.h": HEADER.format(3)})
    assert facts()[0]["oneccl"] == real
    assert facts(CCL_ROOT=sys.prefix)[1]["CCL_ROOT"] == real
    assert facts(CCL_ROOT=str(tmp_path))[0]["oneccl"] == "2021.3.1"
    load = f"import ctypes; ctypes.CDLL({sys.prefix + '/lib/libccl.so.1'!r})"
    found, copies = facts(load, CCL_ROOT=str(tmp_path), LD_LIBRARY_PATH=f"{sys.prefix}/lib")
    assert (found["oneccl"], copies["loaded"], copies["CCL_ROOT"]) == (real, real, "2021.3.1")


BESIDE_IPEX = """
import sys, distcompat.auto, torch, torch.distributed as dist
dist.init_process_group("gloo")
tensor = torch.ones(1, dtype=torch.int16)
dist.all_reduce(tensor)
assert tensor.item() == 2 and "intel_extension_for_pytorch" not in sys.modules
print(distcompat.report().versions["intel-extension-for-pytorch"])
"""


def test_the_real_ipex_is_reported_and_never_imported():
    real = version_of("intel-extension-for-pytorch")
    assert packages.installed()["intel-extension-for-pytorch"] == f"{real}+cpu"
    for code, output in run_script(["-c", BESIDE_IPEX], 2):
        assert (code, output.splitlines()[-1]) == (0, f"{real}+cpu"), output
    if release(real)[:2] != TORCH:
        ((code, output),) = run_script(["-c", "import intel_extension_for_pytorch"], 1)
        assert code != 0
