"""What a device or its driver says when a rank cannot use it."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, not_with, only_with

ERRORS = (
    KnownError(
        id="device-out-of-memory",
        signs=(
            "CUDA out of memory",
            "HIP out of memory",
            "XPU out of memory",
            "NPU out of memory",
            "CUDA error: out of memory",
            "HIP error: out of memory",
            "torch.OutOfMemoryError",
        ),
        meaning="A rank's device ran out of memory. The other ranks then time out or lose "
        "their connection.",
        causes=(
            "The batch or the model is too large. Lower the batch size, shard more, or "
            "checkpoint activations.",
            "Another process holds the device, or every rank has put something on device 0. "
            'Set the device first, and load checkpoints with map_location="cpu".',
        ),
        next="nvidia-smi  # or rocm-smi, xpu-smi, npu-smi",
    ),
    KnownError(
        id="device-does-not-exist",
        signs=(
            "invalid device ordinal",
            "device_id ... is out of range. Please use a device index",
            "The device index is out of range",
            "But your machine only has:",
            "local_rank ... exceeds available GPUs in",
            "is not visible (CUDA_VISIBLE_DEVICES",
            "is not visible (HIP_VISIBLE_DEVICES",
            "device >= 0 && device < num_gpus",
        ),
        meaning="A rank asked for a device that it does not see.",
        causes=(
            "The node runs more ranks than it has visible devices. Lower --nproc-per-node, or "
            "check CUDA_VISIBLE_DEVICES.",
            "The script takes the global rank for the device. Use LOCAL_RANK.",
            "Slurm's --gpus-per-task shows each rank only its own GPU. Ask for the GPUs by node.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="devices-mixed",
        signs=("Expected all tensors to be on the same device",),
        patterns=(r"(?:cuda|xpu):\d+\b.{1,60}(?:cuda|xpu):\d",),
        meaning="One operation was given tensors on two different GPUs.",
        causes=(
            'A tensor or a checkpoint was put on a fixed GPU, such as "cuda:0", and not on this '
            'rank\'s. Call torch.cuda.set_device first, and load with map_location="cpu".',
            'The model is spread over several GPUs, by device_map="auto" or DataParallel, and a '
            "tensor did not follow it.",
        ),
        next="grep -rnE 'cuda:0|device_map' <the script's folder>",
    ),
    KnownError(
        id="device-hardware-error",
        signs=(
            "uncorrectable ECC error",
            "uncorrectable NVLink error",
            "GPU has fallen off the bus",
            "Invalid access of peer GPU memory over nvlink",
        ),
        meaning="A GPU, or an access over one of its links, has failed.",
        causes=(
            only_with(
                r"peer GPU memory",
                "A kernel read a peer's memory that was gone, as after that rank had ended, or "
                "the link is at fault. Look for an earlier error on the other ranks.",
            ),
            "The hardware is at fault. Take the node out of the job, and report its Xid lines.",
        ),
        next="dmesg | grep -i xid",
    ),
    KnownError(
        id="device-kernel-crashed",
        signs=(
            "an illegal memory access was encountered",
            "device-side assert triggered",
            "unspecified launch failure",
            "CUDA error: misaligned address",
            "an illegal instruction was encountered",
            "Memory access fault by GPU",
            "the launch timed out and was terminated",
        ),
        meaning="A kernel crashed on the GPU. The watchdog or a collective is often only the "
        "first to notice.",
        causes=(
            only_with(
                r"launch timed out",
                "A kernel ran longer than the driver allows on a GPU that drives a display. Use "
                "another GPU, or stop the display.",
            ),
            only_with(
                r"illegal instruction|misaligned",
                "A kernel of an extension or a compiler does not fit this GPU or this tensor's "
                "layout. Run with CUDA_LAUNCH_BLOCKING=1 to find it.",
            ),
            "A kernel of the model read out of range, as with a label or a token id that is too "
            "large. Run with CUDA_LAUNCH_BLOCKING=1 to find it.",
            "If it is always the same GPU, that GPU is at fault. Look for Xid lines in dmesg.",
        ),
        next="CUDA_LAUNCH_BLOCKING=1 <the job's command>",
    ),
    KnownError(
        id="device-busy",
        signs=(
            "device(s) is/are busy or unavailable",
            "CUDA-capable devices are busy or unavailable",
        ),
        meaning="The GPU would not take another process.",
        causes=(
            "It is in exclusive mode, and another job holds it, or every rank has touched GPU "
            "0. Call torch.cuda.set_device first.",
        ),
        next="nvidia-smi",
    ),
    KnownError(
        id="device-none-visible",
        signs=(
            "No CUDA GPUs are available",
            "No HIP GPUs are available",
            "Found no NVIDIA driver on your system",
            "Torch not compiled with CUDA enabled",
            "Torch not compiled with XPU enabled",
            "has no attribute '_cuda_setDevice'",
            "ValueError: Cuda is not available",
            "ValueError: Xpu is not available",
        ),
        is_about_the_build=True,
        meaning="The script or its launcher asked for a GPU, and this process has none of that "
        "kind.",
        causes=(
            only_with(
                r"not compiled|setDevice",
                "This build of torch is not for that kind of device. Install the one that is, or "
                "choose the device that the machine has.",
            ),
            not_with(
                r"not compiled|setDevice",
                "The job or its container was given no GPU or no driver, or a _VISIBLE_DEVICES "
                "variable hides them.",
            ),
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="device-driver-too-old",
        signs=(
            "The NVIDIA driver on your system is too old",
            "forward compatibility was attempted on non supported HW",
            "system has unsupported display driver / cuda driver combination",
        ),
        meaning="The GPU's driver does not fit the CUDA libraries that this process loaded.",
        causes=(
            not_with(
                r"forward compat|combination",
                "It is older than torch's CUDA. Update it, or install a torch for an older CUDA.",
            ),
            only_with(
                r"forward compat|combination",
                "libcuda is not that of the running driver: a container's cuda-compat comes first "
                "on the path, or the driver was updated with no reboot.",
            ),
        ),
        next="nvidia-smi",
    ),
)
