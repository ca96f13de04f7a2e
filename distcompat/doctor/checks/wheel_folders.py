"""The wheels that are known to write files of the same names into one folder."""

from distcompat.environment.versions import release

_NVIDIA = ("nccl", "nvshmem", "cudnn", "cusparselt", "cusolver", "curand")
"""The libraries whose wheels for each CUDA share a folder, and a file for each major version."""
WHEELS_BY_FOLDER = {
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


def is_elsewhere(name: str, version: str) -> bool:
    """Return whether this release of a wheel has no files in the folder that the others share."""
    if name.startswith("nvidia-cusparselt"):
        return (release(version) or ()) < (0, 7)
    return "nightly.cleanup" in version  # An empty libtpu-nightly, made to replace the old ones.
