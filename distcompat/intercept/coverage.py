"""Detects collectives that a newer torch has added, which would be left unrepaired."""

import re
from collections.abc import Iterator

import torch
import torch.distributed as dist

from distcompat.c10d import spelling
from distcompat.intercept import functional

LEFT_ALONE = {
    "monitored_barrier": "it moves no data",
    "reconfigure": "it moves no data",
    "_c10d_functional::isend": "it is out of reach",
    "_c10d_functional::irecv": "it is out of reach",
    "_c10d_functional::batch_p2p_ops": "it is out of reach",
}
"""The methods and ops that look like collectives and are not wrapped, each with the reason."""

_NAMED_SO = re.compile(r"reduce|gather|scatter|broadcast|all_?to_?all|send|recv|barrier|permute")
_RETURNS_A_WORK = re.compile(r"-> (?:[\w.:]+[.:])?Work\b")


def unknown() -> list[str]:
    """Return the collectives of this torch that are neither wrapped nor listed as left alone."""
    known = {*LEFT_ALONE, *functional.OPS, "_end_coalescing"}
    known.update(*spelling.METHODS.values())
    return sorted({*_methods(), *_functional_ops()} - known)


def _methods() -> Iterator[str]:
    """Yield the ``ProcessGroup`` methods that are named like a collective or return a Work."""
    for name, attribute in vars(dist.ProcessGroup).items():
        signature = str(getattr(attribute, "__doc__", ""))
        is_method = callable(attribute) and not isinstance(attribute, type)
        if is_method and (_NAMED_SO.search(name) or _RETURNS_A_WORK.search(signature)):
            yield name


def _functional_ops() -> Iterator[str]:
    """Yield the functional ops that take a group."""
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("_c10d_functional"):
            name = qualified.partition(".")[0]
            schemas = torch._C._jit_get_schemas_for_operator(name)
            if any("group" in argument.name for one in schemas for argument in one.arguments):
                yield name
