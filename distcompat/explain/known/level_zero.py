"""The errors of Level Zero, the driver of Intel GPUs."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, only_with

ERRORS = (
    KnownError(
        id="level-zero-out-of-memory",
        signs=("ZE_RESULT_ERROR_OUT_OF_", "UR_RESULT_ERROR_OUT_OF_", "PI_ERROR_OUT_OF_"),
        meaning="Memory, or another of the Intel GPU's resources, ran out. oneCCL's own use is "
        "not in torch's figures.",
        causes=(
            only_with(
                r"OUT_OF_HOST",
                "The host's memory ran out, or the driver could not map more of it. Check the "
                "job's limit.",
            ),
            "The batch or the model leaves no room, for torch or for oneCCL. Lower the batch size "
            "or the size of the collective.",
            "oneCCL's buffers grow with each call, as reported for reduce_scatter_tensor on "
            "several nodes while torch's use stayed flat. Try a newer oneCCL.",
            "Every rank has also put something on device 0. Call torch.xpu.set_device first.",
        ),
        next="xpu-smi stats -d 0",
    ),
    KnownError(
        id="level-zero-device-lost",
        signs=(
            "RESULT_ERROR_DEVICE_LOST",
            "PI_ERROR_DEVICE_NOT_FOUND",
            "Segmentation fault from GPU",
        ),
        meaning="The Intel GPU hung or faulted, and the driver reset it.",
        causes=(
            "In a collective, suspect peer-to-peer access between the GPUs. Try "
            "CCL_TOPO_P2P_ACCESS=0, and check the IOMMU and ACS.",
            first_with(
                r"fault from GPU",
                "A kernel read out of range or ran too long, or the driver does not fit this "
                "runtime.",
            ),
        ),
        next="dmesg | grep -iE 'xe |i915'",
    ),
    KnownError(
        id="level-zero-not-loaded",
        signs=(
            "ze_data was not initialized",
            "could not initialize level-zero",
            "ZE_RESULT_ERROR_UNINITIALIZED",
            "libze_loader.so ... cannot open shared object",
            "XPU device count is zero",
            "EXCEPTION: no ze drivers",
        ),
        meaning="Level Zero did not start, so no Intel GPU can be used.",
        causes=(
            "Its loader or the GPU's driver is missing. oneCCL also needs libze_loader.so, "
            "which is in the development package.",
            "The user is not in the group render, or the container has no /dev/dri.",
        ),
        next="sycl-ls",
    ),
    KnownError(
        id="level-zero-error",
        signs=(
            "ZE_RESULT_ERROR_",
            "UR_RESULT_ERROR_",
            "RuntimeError: UR error",
            "Native API failed. Native API returns",
        ),
        role=Role.GENERAL,
        meaning="A call to the Intel GPU's driver failed, for a reason that distcompat does "
        "not know in detail.",
        causes=(
            "The driver does not fit the oneAPI runtime, or a sourced oneAPI is mixed with pip's.",
            "The device does not have the feature, such as peer-to-peer access.",
        ),
        next=commands.DOCTOR,
    ),
)
