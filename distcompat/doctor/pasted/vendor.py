"""Telling whose devices a pasted stack is for, by the evidence in the text."""

import re
from collections.abc import Iterable

from distcompat.doctor.pasted.entries import Entry
from distcompat.environment.components import Component
from distcompat.environment.versions import UNKNOWN, release

CPU = "cpu"
CUDA, ROCM, XPU = map(str, (Component.CUDA, Component.ROCM, Component.XPU))

# In a version's suffix, or in conda's build. NVIDIA's containers end in ".nv25.6", and Intel's
# older XPU builds in "+cxx11.abi".
_TAGS = {
    vendor: re.compile(rf"(?<![a-z])(?:{tag})(?![a-z])")
    for vendor, tag in {
        XPU: "xpu|^cxx11",
        ROCM: "rocm(?:sdk)?",
        CUDA: r"cu|cuda|nv(?=\d)",
        CPU: "cpu",
    }.items()
}
_BUILT_FOR = {
    **{f"{vendor}-used-to-build-torch": vendor for vendor in (CUDA, ROCM, XPU)},
    "torch-cuda": CUDA,
    "torch-hip": ROCM,
    "torch-rocm": ROCM,
    "torch-xpu": XPU,
}
_TOOLKITS = {
    **dict.fromkeys(("cuda", "cuda-runtime", "cuda-toolkit", "cudatoolkit"), CUDA),
    **dict.fromkeys(("rocm", "hip", "hip-runtime"), ROCM),
}
SECTIONS = frozenset(_TOOLKITS)
# Surest first. Other packages bring oneCCL, a SYCL runtime or amdsmi along on any machine.
_COMPANIONS = [
    (XPU, r"(torch-)?triton-xpu"),
    (ROCM, r"(torch-)?triton-rocm"),
    (CUDA, r"nvidia-(cublas|cudnn|cuda-runtime)(-cu\d+)?"),
    (XPU, r"intel-sycl-rt|dpcpp-cpp-rt|oneccl(-devel)?"),
    (ROCM, r"rocm-sdk.*|rccl"),
    (CUDA, r"nvidia-nccl-cu\d+|nccl"),
]
_DEVICE_LABEL = re.compile(r"(?:gpu|xpu)s?(?:-\d+|-type|-models?(?:-and-configuration)?)?")
_MAKERS = {
    ROCM: re.compile(r"\b(?:amd|radeon|instinct|mi\d{3})", re.I),
    CUDA: re.compile(r"\b(?:nvidia|tesla|geforce|rtx|[ahv][1-8]00\b)", re.I),
    XPU: re.compile(r"\bintel\b.{0,30}\b(?:arc|gpu)\b", re.I),
}
# A device that a plugin adds to a torch of any build: the plugin's label, and its backend.
_PLUGINS = {
    "npu": ("torch-npu", "npu:hccl"),
    "hpu": ("habana-torch-plugin", "hpu:hccl"),
    "musa": ("torch-musa", "musa:mccl"),
    "mlu": ("torch-mlu", "mlu:cncl"),
}


class Clues:
    """What a text says of vendors, gathered once for all the torches that it lists."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.built: dict[str, str] = {}
        """What torch says that it was built for, with the version."""
        self.denied: set[str] = set()
        self.toolkits: dict[str, str] = {}
        self.devices: set[str] = set()
        """The device types that torch found. On ROCm that is "cuda" too."""
        self.makers: set[str] = set()
        self.tagged: set[str] = set()
        self.packages: dict[str, str] = {}
        for entry in entries:
            self._note(entry)

    def _note(self, entry: Entry) -> None:
        label, value = entry.label, entry.rest.strip().lower()
        has_version = entry.version != UNKNOWN
        if entry.is_listed:
            self.packages[label] = entry.version
        if "+" in entry.version and (tag := by_suffix(entry.version)):
            self.tagged.add(tag)
        if label in _BUILT_FOR and (has_version or value.isdecimal()):
            self.built.setdefault(_BUILT_FOR[label], entry.version if has_version else value[:20])
        elif label in _BUILT_FOR and value in ("none", "n/a"):
            self.denied.add(_BUILT_FOR[label])
        elif label in _TOOLKITS and has_version:
            self.toolkits.setdefault(_TOOLKITS[label], entry.version)
        elif label in ("torch", "torch-accelerator"):
            self.devices.update(re.findall(r"(?:^|\()(\w+)(?:\)|$)", value))
        elif label.endswith("-available") and value == "true":
            self.devices.add(label.split("-")[-2])
        elif label in ("platform", "os") and value.startswith(("macos", "darwin")):
            self.denied.add(CUDA)
        elif _DEVICE_LABEL.fullmatch(label):
            self.makers.update(v for v, maker in _MAKERS.items() if maker.search(value))

    def plugin(self) -> str:
        """Return the backend string of a plugin's device, if there is one."""
        found = (
            backend
            for device, (package, backend) in _PLUGINS.items()
            if device in self.devices or package in self.packages
        )
        return next(found, "")

    def by_company(self) -> str:
        """Return the vendor that the rest of the text suggests, or `UNKNOWN`."""
        ipex = self.packages.get("intel-extension-for-torch") or self.packages.get("ipex", "")
        is_for_cpu = "+cpu" in ipex + self.packages.get("oneccl-bind-pt", "")
        names = "\n".join(n for n in self.packages if not (is_for_cpu and n.startswith("oneccl")))
        # A build from source that is not for CUDA may well be for an XPU.
        is_plain = CUDA in self.denied and "+" not in self.packages.get("torch", "")
        on_amd = ROCM in self.makers or ROCM in self.toolkits
        candidates = [
            *([XPU] if XPU in self.devices else []),
            # Intel numbers its XPU builds 2.N.10.
            *([XPU] if (release(ipex) or (0, 0, 0))[2] in range(10, 100) else []),
            *(vendor for vendor in (XPU, ROCM, CUDA) if vendor in self.tagged),
            *([ROCM] if on_amd and CUDA in self.devices else []),
            *(vendor for vendor, name in _COMPANIONS if re.search(f"(?m)^(?:{name})$", names)),
            *([CUDA] if CUDA in self.devices else []),
            *(vendor for vendor in _MAKERS if vendor in self.makers),
            *sorted(self.toolkits, key=lambda vendor: vendor != ROCM),
            *([CPU] if is_for_cpu or CPU in self.tagged or is_plain else []),
        ]
        return next(iter([*self.built, *(v for v in candidates if v not in self.denied)]), UNKNOWN)

    def version_of(self, vendor: str) -> str:
        return self.built.get(vendor) or self.toolkits.get(vendor, UNKNOWN)


def by_suffix(version: str) -> str | None:
    return next(iter(_tags(version.partition("+")[2])), None)


def by_build(torch: Iterable[Entry]) -> str | None:
    return next(iter(_tags(" ".join(entry.rest for entry in torch if "_" in entry.rest))), None)


def _tags(text: str) -> list[str]:
    return [vendor for vendor, tag in _TAGS.items() if tag.search(text.lower())]
