"""Finds the installed versions from metadata and files.

No package is imported, because some of them end the process on import.
"""

import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from distcompat.environment import libraries
from distcompat.environment.components import Component
from distcompat.environment.versions import UNKNOWN, readable

DISTRIBUTIONS: dict[Component, tuple[str, ...]] = {
    Component.TORCH: ("torch",),
    Component.NCCL: ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"),
    Component.ONECCL: ("oneccl", "oneccl-cpu", "oneccl-devel", "oneccl-cpu-devel"),
    Component.IPEX: ("intel-extension-for-pytorch",),
    Component.CCL_BINDINGS: ("oneccl-bind-pt", "oneccl-bindings-for-pytorch", "torch-ccl"),
    Component.TORCH_XLA: ("torch-xla",),
    Component.TORCH_TPU: ("torch-tpu",),
    Component.LIBTPU: ("libtpu", "libtpu-nightly"),
    Component.NEURONX_CC: ("neuronx-cc",),
    Component.LIBNEURONXLA: ("libneuronxla",),
    Component.TORCH_NEURONX: ("torch-neuronx",),
    Component.TORCH_NPU: ("torch-npu",),
    Component.TORCHCOMMS: ("torchcomms",),
    Component.TORCHTITAN: ("torchtitan",),
}

# These files have the build's suffix, which the metadata may lack. Sites also put such packages on
# PYTHONPATH with no metadata, or build them under another name.
_VERSION_FILES = {
    Component.TORCH: ("torch", "version.py"),
    Component.IPEX: ("intel_extension_for_pytorch", "_version.py"),
    Component.CCL_BINDINGS: ("oneccl_bindings_for_pytorch", "version.py"),
    Component.TORCH_XLA: ("torch_xla", "version.py"),
}
_BUILDS = {Component.CUDA: ["cuda"], Component.ROCM: ["rocm", "hip"], Component.XPU: ["xpu"]}
_ASSIGNMENT = re.compile(r"""^(\w+)(?:\s*:[^=\n]+)?\s*=\s*['"]([^'"\n]*)['"]""", re.MULTILINE)


def installed(components: Iterable[Component] = Component) -> dict[str, str]:
    """Return the version of each of these components that is installed."""
    torch = _version_file(Component.TORCH)
    found = {str(component): _version(component, torch) for component in components}
    return {name: version for name, version in found.items() if version is not None}


def oneccl_copies() -> dict[str, str]:
    """Return the version of each copy of oneCCL, keyed by where it is.

    The copies can differ. The one that takes effect comes first.
    """
    root = os.environ.get("CCL_ROOT")
    found = {
        "loaded": libraries.loaded_oneccl(),
        "CCL_ROOT": libraries.oneccl_under(Path(root)) if root else None,
        "wheel": _distribution(DISTRIBUTIONS[Component.ONECCL]),
        "header": libraries.oneccl_header(Path(sys.prefix)),
    }
    return {where: version for where, version in found.items() if version is not None}


def _version(component: Component, torch: dict[str, str]) -> str | None:
    """Return a component's version, `UNKNOWN` if it is unreadable, or None if it is absent.

    ``torch`` holds the strings assigned in torch's ``version.py``.
    """
    if component in _BUILDS:
        return next((readable(torch[key]) for key in _BUILDS[component] if torch.get(key)), None)
    if component is Component.NCCL:
        # An environment can hold several NCCL wheels. Only the one for torch's CUDA version counts.
        if not torch.get("cuda"):
            return None
        return _distribution([f"nvidia-nccl-cu{torch['cuda'].partition('.')[0]}"]) or UNKNOWN
    if component is Component.RCCL:
        if not torch.get("hip"):
            return None
        is_bundled = any((folder / "lib" / "librccl.so").exists() for folder in _folders("torch"))
        root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
        return UNKNOWN if is_bundled else libraries.rccl_header(root) or UNKNOWN
    if component is Component.ONECCL:
        copies = oneccl_copies()
        # A loaded library that cannot be read may be none of the others.
        known = (v for where, v in copies.items() if v != UNKNOWN or where == "loaded")
        return next(known, UNKNOWN) if copies else None
    written = _version_file(component).get("__version__")
    if written and readable(written) != UNKNOWN:
        return written
    is_there = component in _VERSION_FILES and _folders(_VERSION_FILES[component][0])
    return _distribution(DISTRIBUTIONS[component]) or (UNKNOWN if is_there else None)


def _distribution(names: Iterable[str]) -> str | None:
    """Return the version of the first of these distributions that is installed."""
    for name in names:
        try:
            return readable(importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            continue
        except Exception:  # What a damaged METADATA raises differs by Python release.
            return UNKNOWN
    return None


def _version_file(component: Component) -> dict[str, str]:
    """Return the strings assigned in a package's version file, without running it."""
    if component in _VERSION_FILES:
        package, name = _VERSION_FILES[component]
        for folder in _folders(package):
            return dict(_ASSIGNMENT.findall(libraries.text_of(folder / name)))
    return {}


def _folders(package: str) -> list[Path]:
    """Return a list of the package's folder, or an empty one. The package is not imported."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    # Without an origin it is only a folder of that name, such as an uninstall leaves behind.
    return [Path(spec.origin).parent] if spec and spec.origin else []
