"""Names the packages and libraries whose versions matter."""

from distcompat.plan.cells import Name


class Component(Name):
    TORCH = "torch"
    CUDA = "cuda"
    ROCM = "rocm"
    XPU = "xpu"
    """Of CUDA, ROCM and XPU, only the one that torch was built for has a version."""
    NCCL = "nccl"
    RCCL = "rccl"
    ONECCL = "oneccl"
    IPEX = "intel-extension-for-pytorch"
    CCL_BINDINGS = "oneccl-bind-pt"
    TORCH_XLA = "torch-xla"
    TORCH_TPU = "torch-tpu"
    LIBTPU = "libtpu"
    NEURONX_CC = "neuronx-cc"
    LIBNEURONXLA = "libneuronxla"
    TORCH_NEURONX = "torch-neuronx"
    TORCH_NPU = "torch-npu"
    TORCHCOMMS = "torchcomms"
    TORCHTITAN = "torchtitan"
