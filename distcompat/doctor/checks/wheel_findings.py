"""Findings on wheels that hold files of the same names.

pip installs such wheels side by side without a word, and the later one's files stay. So torch may
load a library that was built for another CUDA, whatever the list of packages says.
"""

import contextlib
import importlib.metadata
from collections.abc import Iterator, Mapping

from distcompat.doctor.checks.wheel_folders import WHEELS_BY_FOLDER, is_elsewhere
from distcompat.doctor.pasted.entries import label_of
from distcompat.doctor.report.model import Finding, Severity
from distcompat.environment.versions import readable, release
from distcompat.errors import listed


def judge(installed: Mapping[str, str]) -> Iterator[Finding]:
    """Yield a finding for each folder that several wheels write the same files to.

    ``installed`` has each package's version, by the package's `label_of`.
    """
    for folder, names in WHEELS_BY_FOLDER.items():
        rivals: dict[tuple[int, ...], dict[str, str]] = {}
        for name in names:
            version = installed.get(label_of(name))
            if version and not is_elsewhere(name, version):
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
    for name in (name for names in WHEELS_BY_FOLDER.values() for name in names):
        for wheel in importlib.metadata.distributions(name=name):
            # What a damaged METADATA raises differs by Python release.
            with contextlib.suppress(Exception):
                installed = folders.setdefault(str(wheel.locate_file("")), {})
                installed[label_of(name)] = readable(wheel.version)
    for installed in folders.values():
        yield from judge(installed)
