"""Describes a call: as text for the user, and as a signature that all ranks must share."""

from typing import Any

from distcompat.c10d import user_code
from distcompat.c10d.outline import Outline
from distcompat.c10d.spelling import CODES
from distcompat.plan.cells import Collective
from distcompat.watch import sites
from distcompat.watch.frames import Frame
from distcompat.watch.snapshot import FROM_ANY, Call

_OPS = {code: str(op) for op, code in CODES.items()}
_FAMILIES = (
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "all_to_all",
    "gather",
)
"""Collectives whose list, single-tensor and coalesced forms can match one another."""
_OF_ANY_SIZE = ("gather", "scatter", "all_to_all")
"""Collectives whose sizes are not compared, because a rank does not know the others' sizes."""
_REAL = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ALWAYS_SYNC = ("send", "recv", "monitored_barrier")


def describe(outline: Outline, members: list[int], frame: Frame | None) -> Call:
    """Build the `Call` for an outline.

    ``members`` holds the group's global ranks, and ``frame`` is the caller's frame.
    """
    family = next((name for name in _FAMILIES if outline.what.startswith(name)), outline.what)
    in_c10d = [one for one in _inner_frames(frame) if user_code.is_in_c10d(one)]
    functions = [one.f_code.co_name for one in in_c10d]
    words, signature = [family], [family]
    if outline.op is not None:
        op = _OPS[outline.op] if isinstance(outline.op, int) else outline.op.partition(":")[0]
        words.append(op.upper())
        signature.append(op.upper())
    if outline.dtype is not None:
        dtype = str(outline.dtype).removeprefix("torch.")
        count = "" if family == "all_to_all" else f"{outline.size // outline.dtype.itemsize} "
        words.append(f"of {count}{dtype}")
        if family not in _OF_ANY_SIZE:  # Moving the same bytes as another dtype is correct.
            reduced = _REAL.get(dtype, dtype) if outline.op is not None else ""
            signature.append(f"{outline.size} {reduced}")
    if outline.detail:
        words.append(outline.detail)
        signature.append(outline.detail)
    if outline.peer is not None:
        is_inward = family in (Collective.REDUCE, Collective.GATHER, Collective.SEND)
        words.append(f"{'to' if is_inward else 'from'} rank {members[outline.peer]}")
        signature.append(str(outline.peer))
    elif family == Collective.RECV:
        words.append("from any rank")
        signature = [FROM_ANY]
    if pickles := next((name for name in functions if "_object" in name), None):
        words.insert(0, f"{pickles}'s")
        if signature != [FROM_ANY]:
            signature.append("of objects")
    if family in (Collective.SEND, Collective.RECV) and signature != [FROM_ANY]:
        signature = [f"message of {outline.size}"]
    if outline.tensor_type is not None and outline.dtype is None:
        signature = []
    is_sync = family.startswith("DDP") or any(name in _ALWAYS_SYNC for name in functions)
    is_sync = is_sync or any(one.f_locals.get("async_op") is False for one in in_c10d)
    return Call(" ".join(signature), " ".join(words), sites.site_of(frame), is_sync)


def _inner_frames(frame: Frame | None) -> list[Any]:
    """Return the frames from ``frame`` outwards, up to the first one outside torch."""
    found = []
    for one in sites.frames_from(frame):
        if sites.owner_of(one) != sites.TORCH:
            break
        found.append(one)
    return found
