"""``python tests/fakecuda ARGUMENTS...`` is ``python ARGUMENTS...`` on the mock."""

import os
import sys
from pathlib import Path

import build  # This folder's: Python puts it first on sys.path.


def environment(folder):
    defaults = {
        "FAKECUDA_KERNELS": str(folder / build.KERNELS),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PJRT_DEVICE": "CPU",  # Or torch-xla would look for the GPUs too.
    }
    variables = {**defaults, **os.environ}
    first = {
        "LD_PRELOAD": folder / build.LIBRARY,
        "LD_LIBRARY_PATH": folder,  # torch opens the driver and NVML by name.
        "PATH": Path(sys.executable).parent,
    }
    for name, path in first.items():
        variables[name] = os.pathsep.join(filter(None, [str(path), variables.get(name)]))
    return variables


if __name__ == "__main__":
    if obstacle := build.obstacle():
        sys.exit(f"fakecuda: {obstacle}")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment(build.folder()))
