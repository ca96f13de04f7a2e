"""Reading a pasted list of packages, or a thread of them, into the stacks that it describes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from distcompat.doctor.pasted import text, vendor
from distcompat.doctor.pasted.entries import Entry, entries_in, label_of
from distcompat.environment.components import Component
from distcompat.environment.likely_backends import likely_backends
from distcompat.environment.packages import DISTRIBUTIONS
from distcompat.environment.versions import UNKNOWN, differs_from_torch, readable, release
from distcompat.errors import InputError

_MOST_VERSIONS = 50

_COMPONENTS = {
    label_of(name): component for component, names in DISTRIBUTIONS.items() for name in names
} | {
    "torch-cpu": Component.TORCH,
    "torch-gpu": Component.TORCH,
    "ipex": Component.IPEX,
    "nccl": Component.NCCL,
    "rccl": Component.RCCL,
    "neuronxcc": Component.NEURONX_CC,
    "neuronx-compiler": Component.NEURONX_CC,
}
# Each is built for one release of torch, and its version begins with so many of torch's numbers.
_EXTENSIONS = {
    Component.TORCH_NEURONX: 3,
    Component.TORCH_NPU: 3,
    Component.TORCH_XLA: 2,
    Component.IPEX: 2,
    Component.CCL_BINDINGS: 2,
}
_MENTION = re.compile(
    r"(?<![\w.-])([A-Za-z][A-Za-z_-]{2,40}?)(?: version)?[ =:-]{0,3}v?(\d+\.\d+\.\d[\w.+]*)"
)


@dataclass(frozen=True)
class Stack:
    versions: dict[str, str]
    vendor: str
    """A component's name, `vendor.CPU` or `UNKNOWN`."""


@dataclass(frozen=True)
class Listing:
    stacks: list[Stack]
    """The first has each component's first version. Every other version is in one of the rest."""
    versions: dict[Component, list[str]]
    plugin: str
    """The backend string of a device that a plugin adds, if any."""
    guesses: list[str]
    """What was not read from a list, in words."""
    installed: dict[str, str]
    """Each package's version, by its label. Empty if the text is of several environments."""

    def has_torch_for(self, extension: Component, version: str) -> bool:
        """Return whether any listed torch fits this version of an extension.

        A thread does not say which versions went together.
        """
        return any(
            not differs_from_torch({Component.TORCH: torch, extension: version}, extension)
            for torch in self.versions.get(Component.TORCH, ())
        )


def parse(content: str, source: str) -> Listing:
    """Read a list of packages. ``source`` names it in an error."""
    entries = list(dict.fromkeys(entries_in(content, _COMPONENTS, vendor.SECTIONS)))
    listed, guesses = _by_component(entries), []
    installed = _of_one_environment(content, entries)
    if not listed and (listed := _by_component(mentions := list(_mentions(content)))):
        entries += mentions
        guesses.append("the text lists no package, so they were taken from its sentences")
    if not listed:
        raise InputError(
            f"{source} names neither torch nor a package that goes with it. Give the output of "
            "pip freeze, pip list, conda list or python -m torch.utils.collect_env."
        )
    if Component.NCCL in listed:
        listed[Component.NCCL] = _own_nccl(listed[Component.NCCL], listed.get(Component.TORCH, []))
    versions = {part: _distinct(listed[part], source) for part in Component if part in listed}
    clues = vendor.Clues(entries)
    if "npu" in clues.plugin():
        versions.setdefault(Component.TORCH_NPU, [UNKNOWN])
    if versions.get(Component.TORCH, [UNKNOWN]) == [UNKNOWN]:
        guesses += _infer_torch(versions)
    guesses += _infer_torch_xla(versions)
    # conda's line for torch has the vendor in its build, and none in its version.
    plain = [entry for entry in listed.get(Component.TORCH, ()) if "+" not in entry.version]
    otherwise = vendor.by_build(plain) or clues.by_company()
    stacks = []
    for chosen in _combinations(versions):
        whose = vendor.by_suffix(chosen.get(Component.TORCH, "")) or otherwise
        if whose != vendor.CUDA:
            chosen.pop(Component.NCCL, None)  # Any environment can hold the wheel.
        if whose not in (vendor.CPU, UNKNOWN):
            chosen[whose] = clues.version_of(whose)
        stacks.append(Stack({str(c): chosen[c] for c in Component if c in chosen}, whose))
    return Listing(stacks, versions, clues.plugin(), guesses, installed)


def _of_one_environment(content: str, entries: list[Entry]) -> dict[str, str]:
    """Return the packages that are surely installed together, with their versions."""
    # A requirement of an extra may not be installed. And collect_env lists conda's active
    # environment, which need not be the one that it ran in.
    doubt = re.compile(r"\bextra ?==|\[conda\]" if "[pip3]" in content else r"\bextra ?==")
    if doubt.search(content):
        sure = "\n".join(line for line in content.splitlines() if not doubt.search(line))
        entries = list(entries_in(sure, _COMPONENTS, vendor.SECTIONS))
    installed: dict[str, str] = {}
    for entry in entries:
        if entry.is_listed and entry.version != UNKNOWN:
            first = installed.setdefault(entry.label, entry.version)
            is_telling = re.fullmatch(r"torch|nvidia-.*-cu\d\d", entry.label)
            if is_telling and release(first) != release(entry.version):
                return {}
    return installed


def _infer_torch(versions: dict[Component, list[str]]) -> list[str]:
    for part, numbers in _EXTENSIONS.items():
        releases = filter(None, map(release, versions.get(part, ())))
        if implied := [".".join(map(str, found[:numbers])) for found in releases]:
            versions[Component.TORCH] = list(dict.fromkeys(implied))
            return [f"torch's is not listed, and was taken from that of {part}"]
    return []


def _infer_torch_xla(versions: dict[Component, list[str]]) -> list[str]:
    """Add torch-xla if only torch-neuronx is listed, since both have the same minor release."""
    if Component.TORCH_XLA in versions:
        return []
    implied = [
        f"{found[0]}.{found[1]}"
        for version in versions.get(Component.TORCH_NEURONX, ())
        if (found := release(version) or ()) >= (1, 11)  # The 1.0 on PyPI is a placeholder.
        if "xla" in likely_backends({Component.TORCH_NEURONX: version})
    ]
    if not implied:
        return []
    versions[Component.TORCH_XLA] = list(dict.fromkeys(implied))
    return ["torch-xla's is not listed, and was taken from that of torch-neuronx"]


def _by_component(entries: list[Entry]) -> dict[Component, list[Entry]]:
    listed: dict[Component, list[Entry]] = {}
    for entry in entries:
        if entry.is_listed and entry.label in _COMPONENTS:
            listed.setdefault(_COMPONENTS[entry.label], []).append(entry)
    return listed


def _mentions(content: str) -> Iterator[Entry]:
    for line, was_typed in text.lines(content):
        if not was_typed and not line.startswith("#"):
            for name, version in _MENTION.findall(line):
                yield Entry(label_of(name), readable(version.rstrip(".")[:100]))


def _distinct(entries: list[Entry], source: str) -> list[str]:
    """Return a package's different versions, each in its fullest spelling.

    collect_env names torch several times, and only once with the build's suffix.
    """
    written = list(dict.fromkeys(entry.version for entry in entries if entry.version != UNKNOWN))
    if len(written) > _MOST_VERSIONS:
        raise InputError(
            f"{source} lists {len(written)} versions of {entries[0].label}, over the limit of "
            f"{_MOST_VERSIONS}. Give the list of one environment."
        )

    def fullest(version: str) -> str:
        if "+" in version or "post" in version:
            return version
        return max((other for other in written if release(other) == release(version)), key=len)

    return list(dict.fromkeys(map(fullest, written))) or [UNKNOWN]


def _combinations(versions: dict[Component, list[str]]) -> Iterator[dict[str, str]]:
    first = {str(part): listed[0] for part, listed in versions.items()}
    yield dict(first)
    for part, listed in versions.items():
        yield from (first | {str(part): other} for other in listed[1:])


def _own_nccl(wheels: list[Entry], torch: list[Entry]) -> list[Entry]:
    """Return the NCCL wheels for torch's CUDA, or else those for the newest CUDA."""
    majors = {f"cu{major}" for entry in torch for major in re.findall(r"\+cu(\d\d)", entry.version)}
    own = [entry for entry in wheels if entry.label == "nccl" or entry.label[-4:] in majors]
    newest = max(entry.label for entry in wheels)
    return own or [entry for entry in wheels if entry.label == newest]
