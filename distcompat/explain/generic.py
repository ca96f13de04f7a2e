"""The catalogue's error strings that other programs, or other backends, print too."""

from typing import NamedTuple

from distcompat.explain.known import COLLECTIVE


class Generic(NamedTuple):
    beside: tuple[str, ...]
    """What the lines around it must all match, for the fault to be sure."""
    otherwise: str = ""
    """What else it may be. Without this, the fault is not even offered."""


_IN_A_COLLECTIVE = (COLLECTIVE,)
_ANY_LIBRARY = "Other libraries raise the same words."

GENERIC = {
    "map::at": Generic(
        _IN_A_COLLECTIVE, "Any C++ library raises this when it looks up a key that is missing."
    ),
    "Signal 8 (SIGFPE)": Generic(
        (r"all_?gather",), "Any native code gets this signal when it divides an integer by zero."
    ),
    "malloc(): unaligned tcache chunk detected": Generic(
        (r"all_?gather\w*coalesced|wait_tensor",), "Any native code can corrupt the heap."
    ),
    "module 'os' has no attribute 'exit'": Generic(
        (r"intel_extension|ipex",), "Any script may have written os.exit for sys.exit."
    ),
    "Invalid scalar type": Generic((rf"{COLLECTIVE}|\bgloo",), _ANY_LIBRARY),
    "Inplace update to inference tensor outside InferenceMode is not allowed": Generic(
        (r"gather|_object",),
        "Any script gets this when it changes such a tensor, often a cache, after the block.",
    ),
    "Invalid reduce op": Generic((r"xla|ReduceOp",), _ANY_LIBRARY),
    "Unhandled ReduceOp": Generic((r"hccl|npu\b|ERR0\d",), "gloo and NCCL raise the same words."),
    "PreMulSum Data type must be half, float, bfloat16 or double": Generic(
        ("nccl",), "HCCL raises the same words, and any of them for integers."
    ),
    "Check failed: has_layout()": Generic(_IN_A_COLLECTIVE, "Other ops of XLA fail this check."),
    "Check failed: builder_ != nullptr": Generic(
        _IN_A_COLLECTIVE, "Other ops of XLA fail this check."
    ),
    **dict.fromkeys(
        (
            "must be non-overlapping and dense",
            "input tensor has to be contiguous",
            "expected all tensors to have the same shape",
            "reduce option not supported",
            "unsupported reduce operation",
            "Unsupported reduce op: ",
            "average reduction is not supported",
            "reduction datatype is not supported",
        ),
        Generic(_IN_A_COLLECTIVE, _ANY_LIBRARY),
    ),
    # A known error covers each of the rest, for all backends.
    "result type Float can't be cast to the desired output type": Generic((COLLECTIVE, r"\bgloo")),
    "its backend does not support splitting": Generic((r"xccl|xpu",)),
    "Tensors are not equal in size or data type": Generic((r"gather|reduce_?scatter", r"mpi\b")),
    "Work::getFuture not implemented": Generic((r"reduce_?scatter", r"\bgloo")),
    "Check failed: device.type() == at::kXLA (cpu vs. xla)": Generic((r"_object",)),
    "Attempting to use an MPI routine": Generic((r"\b(?:x|one)?ccl",)),
    "_XLAC.cpython": Generic((r"undefined symbol",)),  # It is in every C++ stack of torch_xla.
}
# These are never told from their words: one needs the versions, and the other is routine.
BY_ID_ONLY = ("xccl-not-built", "ccl-launcher-mismatch")
