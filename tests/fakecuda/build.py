"""Compiling the mock, once for each torch and each state of its source. torch is not imported."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
LIBRARY = "libcuda.so.1"  # Under the driver's name, so that it is also what dlopen finds.
KERNELS = "kernels.so"


def obstacle():
    """Why there can be no mock here, or an empty string."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the mock needs x86-64 Linux"
    if not _torch() or not (_torch() / "lib/libtorch_cuda.so").exists():
        return f"the mock needs a CUDA wheel of torch, and {sys.executable} has none"
    if not _header("cuda_runtime_api.h") or not _header("nccl.h"):
        return "the mock needs the headers in the nvidia-* wheels that PyPI's torch depends on"
    if not shutil.which("g++"):
        return "the mock needs g++, and there is none on PATH"
    return ""


def folder():
    """The folder that holds LIBRARY and KERNELS. The first call takes about 20 s."""
    import fcntl  # Here, so that obstacle() can answer on any system.

    sources = sorted([*SOURCES.rglob("*.h"), *SOURCES.glob("*.cpp"), SOURCES / "build.py"])
    wheels = [_torch() / "version.py", _header("cuda_runtime_api.h"), _header("nccl.h")]
    digest = hashlib.sha256(b"".join([bytes(_torch()), *map(Path.read_bytes, sources + wheels)]))
    root = Path(sys.prefix) if os.access(sys.prefix, os.W_OK) else SOURCES.parent.parent
    target = root / "build" / f"fakecuda-{digest.hexdigest()[:16]}"
    target.mkdir(parents=True, exist_ok=True)
    with (target / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several processes may start at once.
        if not (target / "ready").exists():
            print(f"fakecuda: building in {target}", file=sys.stderr, flush=True)
            _compile_library(target)
            _compile_kernels(target)
            (target / "ready").touch()
    return target


def _compile_library(target):
    runtime = _header("cuda_runtime_api.h")
    _compile(
        *(SOURCES / "cuda.cpp", SOURCES / "nccl.cpp", "-o", target / LIBRARY, "-O1", "-g1"),
        "-fwrapv",  # Integer sums wrap, as on a GPU.
        *(f"-I{SOURCES / 'include'}", "-isystem", runtime.parent),
        f"-DFAKE_CUDA_VERSION={_defined('CUDART_VERSION', runtime)}",
        f"-DFAKE_NCCL_VERSION={_defined('NCCL_VERSION_CODE', _header('nccl.h'))}",
        *(f"-Wl,-soname,{LIBRARY}", "-ldl", "-pthread"),
    )
    nvml = target / "libnvidia-ml.so.1"
    nvml.unlink(missing_ok=True)
    nvml.symlink_to(LIBRARY)


def _compile_kernels(target):
    libraries = _torch() / "lib"
    has_new_abi = re.search(rb"_ZN3c10\w*B5cxx11", (libraries / "libc10.so").read_bytes())
    _compile(
        *(SOURCES / "kernels.cpp", "-o", target / KERNELS, "-O0"),
        *("-isystem", _torch() / "include", f"-D_GLIBCXX_USE_CXX11_ABI={int(bool(has_new_abi))}"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-lc10_cuda", "-ltorch_cpu"),
    )


def _compile(*arguments):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-Wall", f"-I{SOURCES}", *arguments]
    subprocess.run(command, check=True, timeout=600)


def _torch():
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def _header(name):
    """Its path in NVIDIA's wheels, whose folders differ between CUDA 12 and 13, or None."""
    return max(_torch().parent.glob(f"nvidia/*/include/{name}"), default=None)


def _defined(name, header):
    return re.search(rf"#define\s+{name}\s+(\d+)", header.read_text())[1]
