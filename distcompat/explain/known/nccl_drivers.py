"""The errors of NCCL and RCCL with drivers, libraries and the links within a node."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="nccl-driver-too-old",
        signs=(
            "CUDA driver version is insufficient",
            "CUDA driver is a stub library",
            "Cuda failure ... named symbol not found",
            "Cuda failure ... invalid device function",
            "Cuda failure ... no kernel image",
            "HIP failure ... invalid device function",
            "Driver/library version mismatch",
            "NCCL WARN ... nvmlInit",
            "Failed to open libnvidia-ml",
            "CUDA Driver version found is ... Minimum requirement",
        ),
        meaning="The GPU or its driver's libraries do not fit the CUDA or ROCm that torch and "
        "NCCL were built with.",
        causes=(
            only_with(
                r"stub library",
                "The CUDA toolkit's stubs folder is on LD_LIBRARY_PATH, ahead of the driver's "
                "libcuda. Take it out.",
            ),
            only_with(
                r"library version mismatch",
                "The driver was updated, and the kernel still runs the old module. Reboot the "
                "node.",
            ),
            only_with(
                r"libnvidia-ml|nvmlInit",
                "The driver's NVML library is missing or cannot reach the driver, as in a "
                "container started without GPUs. See whether nvidia-smi works there.",
            ),
            not_with(
                r"stub library|nvml|libnvidia-ml|kernel image|device function",
                "The driver is older than that CUDA. Install a torch for an older CUDA, or update "
                "the driver.",
            ),
            "Another package has replaced torch's NCCL wheel with one for another CUDA. Reinstall "
            "torch.",
            first_with(
                r"kernel image|device function|named symbol",
                "The build has no code for this GPU. Install one that lists its architecture.",
            ),
        ),
        next="python -m torch.utils.collect_env",
    ),
    KnownError(
        id="nccl-cuda-not-started",
        signs=(
            "Cuda failure ... initialization error",
            "Cuda failure ... no CUDA-capable device",
            "HIP failure ... initialization error",
            "HIP failure ... no ROCm-capable device",
        ),
        meaning="NCCL could not start the GPU's driver in this process.",
        causes=(
            not_with(
                r"capable device",
                "The process was forked after its parent had used the GPU. Use the spawn method, "
                "or torchrun.",
            ),
            "The job or its container sees no GPU, or loads a libcuda that is not the driver's.",
            "The node's driver or nvidia-fabricmanager is not in order. Then the command below "
            "fails there too.",
        ),
        next='python -c "import torch; torch.zeros(1).cuda()"',
    ),
    KnownError(
        id="rccl-kernel-refused",
        signs=(
            "HIP failure ... cannot be performed in the present state",
            "rccl ... Cuda failure ... cannot be performed in the present state",
            "Pcie atomics not enabled, hostcall not supported",
        ),
        meaning="HIP refused to launch a kernel, such as RCCL's, on this GPU.",
        causes=(
            "The kernel needs PCIe atomics, which the GPU's slot or the virtual machine does not "
            "pass on. Use a slot that is wired to the CPU, or pass the GPU through as one "
            "function.",
            "Only some builds of RCCL need them. Try another release of ROCm, or gloo.",
        ),
        next="dmesg | grep -i 'pcie atomic'",
    ),
    KnownError(
        id="nccl-nvls",
        signs=(
            "Failed to bind NVLink SHARP",
            "nvls.cc ... Cuda failure",
            "Cuda failure 802",
            "system not yet initialized",
            "MNNVL ... not working",
        ),
        meaning="NVLink's switches, or their multicast (NVLS), are not ready.",
        causes=(
            only_with(
                r"MNNVL",
                "NVLink between nodes needs the IMEX service, and its channels in the container. "
                "Check `nvidia-imex-ctl -N`, or set NCCL_MNNVL_ENABLE=0.",
            ),
            "nvidia-fabricmanager is not running, does not match the driver, or was restarted "
            "under running GPUs. Restart it and reset the GPUs.",
            not_with(
                r"MNNVL|not yet initialized",
                "The machine does not offer multicast to this job. NCCL_NVLS_ENABLE=0 avoids it.",
            ),
        ),
        next="systemctl status nvidia-fabricmanager",
    ),
    KnownError(
        id="nccl-peer-access",
        signs=(
            "peer access is not supported between these two devices",
            "P2P is disabled between NVLINK",
            "failed to peer with device",
            "cudaIpcGetMemHandle failed",
            "hipIpcGetMemHandle failed",
            "failed to open CUDA IPC handle",
            "p2p.cc ... Cuda failure",
            "p2p.cc ... HIP failure",
            "peer mapping resources exhausted",
            "HIP failure ... invalid device pointer",
            "failed to get CUDA IPC handle",
        ),
        meaning="The GPUs of one node cannot map each other's memory.",
        causes=(
            only_with(
                r"shm\.cc",
                "NCCL shares the host's memory in a way that needs peer access. Set "
                "NCCL_CUMEM_HOST_ENABLE=0.",
            ),
            only_with(
                r"between NVLINK",
                "NVLink joins the GPUs, so NCCL suspects the hardware. NCCL_IGNORE_DISABLED_P2P=1 "
                "goes on without the link.",
            ),
            only_with(
                r"resources exhausted",
                "A GPU has reached its limit of peers, which is eight without NVSwitch. Use fewer "
                "GPUs in a group, or NCCL_P2P_DISABLE=1.",
            ),
            "The board, the virtual machine or the container does not allow peer-to-peer access. "
            "NCCL_P2P_DISABLE=1 avoids it, at a cost in speed.",
            first_with(
                r"device ordinal",
                "Each rank sees only its own GPU, as under Slurm's --gpus-per-task. Let every "
                "rank see all of the node's.",
            ),
            only_with(
                r"\bhip", "On ROCm, set HSA_ENABLE_IPC_MODE_LEGACY=0, and boot with iommu=pt."
            ),
        ),
        next="nvidia-smi topo -p2p r",
    ),
    KnownError(
        id="nccl-topology",
        signs=(
            "Attribute ... of node ... not found",
            "Could not find real path of",
            "Could not find any local path from gpu",
            "Could not find NET with id",
            "No transport found for rank",
            "nvmlDeviceGetHandleByPciBusId() failed",
            "nvmlDeviceGetHandleByIndex( ... failed",
            "nvmlDeviceGetP2PStatus( ... failed",
            "Failed to find reverse path from remNode",
            "could not find CPU close to GPU",
            "Could not find intermediate GPU between",
            "tried to create too many nodes of type",
            "too many Topo links",
            "does not loop back to start",
            "Error : ring ... does not contain rank",
            "No path computed to go from",
            "XML Parse : ",
            "XML Parse error :",
            "XML Mismatch :",
            "XML Topology has wrong version",
            "XML Graph has wrong version",
            "XML Import Channel",
            "too many XML nodes",
            "too many XML subnodes",
            "XML parser is limited to",
            "Could not find NIC for rank",
            "but that NIC is not available for rank",
            "Could not find local GPU with rank",
            "ncclTopoRankToIndex could not find",
        ),
        meaning="NCCL could not work out how the node's GPUs and adapters are connected.",
        causes=(
            "A container, a virtual machine or WSL hides part of /sys or of the devices. A newer "
            "NCCL copes with more of these.",
            first_with(
                r"\bXML|No transport",
                "NCCL_TOPO_FILE is malformed or for another machine, or the variables have turned "
                "off every transport. Unset them.",
            ),
            first_with(
                r"nvmlDevice\w+\(.*(?:unknown error|is lost)",
                "A GPU has failed, so that nvidia-smi cannot list it either.",
            ),
        ),
        next="nvidia-smi topo -m",
    ),
    KnownError(
        id="nccl-library-mismatch",
        signs=(
            "undefined symbol: nccl",
            "libnccl.so ... cannot open shared object",
            "librccl.so ... cannot open shared object",
            "Invalid config blocking attribute value",
            "ncclConfig_t argument not initialized",
        ),
        meaning="torch has not loaded the NCCL that it was built for.",
        causes=(
            not_with(
                r"cannot open shared",
                "Another NCCL comes first, from LD_LIBRARY_PATH or from a second nvidia-nccl "
                "wheel. Remove it.",
            ),
            "torch's own wheel of it is missing or was overwritten. Reinstall torch.",
        ),
        next="python -m pip list | grep -i nccl",
    ),
    KnownError(
        id="nccl-no-gpu",
        signs=("ProcessGroupNCCL is only supported with GPUs",),
        is_about_the_build=True,
        meaning="The job asked for NCCL, and this process sees no GPU.",
        causes=(
            "The job or its container was given none, or CUDA_VISIBLE_DEVICES hides them.",
            "The driver is missing, or too old for this torch.",
            "The job is meant for CPUs. Ask for gloo.",
        ),
        next="nvidia-smi",
    ),
    KnownError(
        id="nccl-topology-warning",
        signs=(
            "Could not find a path for pattern",
            "Could not open XML topology file",
            "Could not open XML graph file",
            "No NVML device handle. Skipping",
        ),
        role=Role.WARNING,
        meaning="NCCL lacks something with which it would plan its routes, and goes on with a "
        "plainer plan. That can cost speed.",
        causes=(
            only_with(
                r"open XML",
                "NCCL_TOPO_FILE or NCCL_GRAPH_FILE names a file that this host or container "
                "lacks. Correct it, or unset it.",
            ),
            "A container or a virtual machine hides how the GPUs and adapters are connected, or "
            "NCCL_ variables rule out the paths between them.",
        ),
        next="nvidia-smi topo -m",
    ),
    KnownError(
        id="nccl-kernel-does-not-fit",
        signs=("ncclMaxSharedMem ... exceeds device", "dynamic smem ... exceeds device"),
        meaning="NCCL's kernels ask for more shared memory than this GPU offers.",
        causes=(
            "This NCCL was not built for the GPU. Install a torch, or an NCCL, of a later release.",
        ),
        next=commands.VERSIONS,
    ),
)
