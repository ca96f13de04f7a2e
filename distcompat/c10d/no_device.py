"""Explains why a torch that is built for an accelerator finds none."""

import os

import torch

from distcompat.c10d import devices
from distcompat.errors import summarize


def of_this_build() -> str:
    """Say why this build sees no accelerator. Empty if it sees one, or is for CPUs only."""
    kinds = _built_for()
    if not kinds or any(map(devices.is_available, kinds)):
        return ""
    return f"This torch is built for {kinds[0]} devices, and sees none. {reason(kinds[0])}".strip()


def reason(device_type: str) -> str:
    """Name the variables that may hide the devices, and give the runtime's own error.

    Call it only where no device is available, since it tries to start one.
    """
    sentences = [
        f"{name} is set to {os.environ[name]!r}."
        for name in devices.VISIBILITY
        if name in os.environ
    ]
    try:
        vars(torch)[device_type].init()
    except (KeyError, AttributeError):  # A vendor's module that has no such function.
        pass
    except Exception as error:
        sentences.append(f"Starting one raises {summarize(error).rstrip('.')}.")
    return " ".join(sentences)


def _built_for() -> list[str]:
    """List the accelerators' types. A plugin's comes first, as it may sit on a CUDA build."""
    plugins = torch._C._get_privateuse1_backend_name(), "hpu"
    kinds = [kind for kind in plugins if kind in vars(torch)]
    if torch.version.cuda or torch.version.hip:
        kinds.append("cuda")
    if getattr(torch.version, "xpu", None):
        kinds.append("xpu")
    return kinds
