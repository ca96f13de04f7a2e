"""Findings on wheels that hold files of the same names.

pip installs such wheels side by side without a word, and the later one's files stay. So torch may
load a library that was built for another CUDA, whatever the list of packages says.
"""

import contextlib
import importlib.metadata
from collections.abc import Iterator, Mapping

from distcompat.doctor.pasted.entries import label_of
from distcompat.doctor.report.model import Finding, Severity
from distcompat.environment.versions import readable, release
from distcompat.errors import listed

_NVIDIA = ("nccl", "nvshmem", "cudnn", "cusparselt", "cusolver", "curand")
"""The libraries whose wheels for each CUDA share a folder, and a file for each major version."""
_FAMILIES = {
    **{
        f"nvidia/{name}/lib": tuple(f"nvidia-{name}-cu{cuda}" for cuda in (11, 12, 13))
        for name in _NVIDIA
    },
    "triton": (
        *("triton", "triton-nightly", "triton-rocm", "triton-xpu"),
        *("pytorch-triton", "pytorch-triton-rocm", "pytorch-triton-xpu"),
    ),
    "cupy": ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"),
    "libtpu": ("libtpu", "libtpu-nightly"),
}
"""The wheels that write to each folder."""


def judge(installed: Mapping[str, str]) -> Iterator[Finding]:
    """Yield a finding for each folder that several wheels write the same files to.

    ``installed`` has each package's version, by the package's `label_of`.
    """
    for folder, names in _FAMILIES.items():
        rivals: dict[tuple[int, ...], dict[str, str]] = {}
        for name in names:
            version = installed.get(label_of(name))
            if version and not _is_elsewhere(name, version):
                major = (release(version) or ())[:1] if folder.startswith("nvidia/") else ()
                rivals.setdefault(major, {})[name] = version
        for wheels in (wheels for wheels in rivals.values() if len(wheels) > 1):
            which = listed([f"{name} {version}" for name, version in wheels.items()])
            yield Finding(
                "wheels-overwrite",
                Severity.WARNING,
                f"{which} overwrite each other's files in {folder}/. A job loads those of "
                "whichever was installed last.",
                "Uninstall all of them, and then install only the one that this torch requires. "
                "Removing one alone also removes the other's files.",
            )


def of_this_machine() -> Iterator[Finding]:
    """Judge each folder of packages by itself, since wheels in two folders overwrite nothing."""
    folders: dict[str, dict[str, str]] = {}
    for name in (name for names in _FAMILIES.values() for name in names):
        for wheel in importlib.metadata.distributions(name=name):
            # What a damaged METADATA raises differs by Python release.
            with contextlib.suppress(Exception):
                installed = folders.setdefault(str(wheel.locate_file("")), {})
                installed[label_of(name)] = readable(wheel.version)
    for installed in folders.values():
        yield from judge(installed)


def _is_elsewhere(name: str, version: str) -> bool:
    """Return whether this release of a wheel has no files in its family's folder."""
    if name.startswith("nvidia-cusparselt"):
        return (release(version) or ()) < (0, 7)
    return "nightly.cleanup" in version  # An empty libtpu-nightly, made to replace the old ones.
