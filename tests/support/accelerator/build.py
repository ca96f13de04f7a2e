"""Compiling the extension, once for each torch and each state of its source."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
COMPILER = shutil.which(os.environ.get("CXX", "c++"))


def obstacle():
    """Why there can be no test accelerator here, or an empty string."""
    if not torch.__version__.startswith("2.13."):
        return "the test accelerator is written against torch 2.13's headers"
    if sys.platform != "linux" or not COMPILER:
        return "the test accelerator needs Linux and a C++ compiler"
    if torch.cuda.is_available():
        return "torch takes only one accelerator, and this machine has a real one"
    return ""


def library():
    """The extension's path. The first call takes about half a minute."""
    files = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    digest = hashlib.sha256(b"".join([torch.__file__.encode(), *map(Path.read_bytes, files)]))
    folder = Path(sys.prefix if os.access(sys.prefix, os.W_OK) else SOURCES) / "build"
    path = folder / f"sim-{digest.hexdigest()[:16]}" / "sim_extension.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run in several processes.
        if not path.exists():
            _compile(path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)
    return path


def _compile(target):
    root = Path(torch.__file__).parent
    includes = [root / "include", root / "include/torch/csrc/api/include"]
    command = [
        *(COMPILER, "-O0", "-std=c++20", "-shared", "-fPIC", "-w", "-DUSE_DISTRIBUTED"),
        *(SOURCES / "extension.cpp", "-o", target),
        *(f"-I{folder}" for folder in [*includes, sysconfig.get_paths()["include"]]),
        *(f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}"),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    subprocess.run(command, check=True, timeout=600)
