"""Guesses the backends that a job would choose, from its packages' versions alone."""

from distcompat.environment.components import Component
from distcompat.environment.versions import Versions, release

NEURON = (Component.NEURONX_CC, Component.LIBNEURONXLA, Component.TORCH_NEURONX)


def likely_backends(versions: Versions) -> dict[str, str]:
    """Return the backends that a job on this stack would choose, each with its device type."""
    found = {}
    torch = release(versions.get(Component.TORCH, ""))
    is_xpu = Component.XPU in versions
    if is_xpu and (torch is None or torch >= (2, 8)):  # xccl-not-built
        found["xccl"] = "xpu"
    if Component.CCL_BINDINGS in versions:
        found["ccl"] = "xpu" if is_xpu else "cpu"
    native = _successors_of_xla(versions)
    has_xlas_libraries = any(name in versions for name in (Component.LIBTPU, *NEURON))
    found |= native
    if Component.TORCH_XLA in versions or (has_xlas_libraries and not native):
        found["xla"] = "xla"
    elif not native and (Component.CUDA in versions or Component.ROCM in versions):
        found["nccl"] = "cuda"
    if Component.TORCH_NPU in versions:
        found["hccl"] = "npu"
    return found or {"gloo": "cpu"}


def _successors_of_xla(versions: Versions) -> dict[str, str]:
    """Detect TorchTPU and native Neuron, which use the same libraries as torch_xla does."""
    found = {"tpu_dist": "tpu"} if Component.TORCH_TPU in versions else {}
    if Component.TORCH_XLA not in versions and any(name in versions for name in NEURON):
        torch, own = (
            release(versions.get(name, "")) or ()
            for name in (Component.TORCH, Component.TORCH_NEURONX)
        )
        # Neuron's last torch_xla was for torch 2.9. A native version has 3 as its third number.
        if max(torch, own) >= (2, 10) or own[2:3] == (3,):
            found["neuron"] = "neuron"
    return found
