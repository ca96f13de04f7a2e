"""The errors of a backend that is not built, or does not serve the device."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

_OTHER_BACKEND = (
    "uses the machine's own backend instead if it has an accelerator, such as an XPU or NPU: add "
    "`import distcompat.auto`. On a CPU or MPS, use `device = distcompat.init()`. Set "
    "DISTCOMPAT_FORCE=other_backend only if the script does not take the backend for a sign of a "
    "GPU, as transformers' Trainer does."
)

ERRORS = (
    KnownError(
        id="xccl-not-in-this-build",
        signs=("Distributed package doesn't have XCCL built in",),
        is_about_the_build=True,
        meaning="The script asked for XCCL, and this build of torch has none.",
        causes=(
            "It is a build for CPUs, CUDA or ROCm. Ask for gloo or nccl, or let "
            "distcompat.init() pick. For Intel GPUs, install the +xpu wheel.",
            "It is an XPU build from before XCCL was added: xccl-not-built.",
        ),
        next=commands.VERSIONS,
        repair=_OTHER_BACKEND,
    ),
    KnownError(
        id="backend-not-built",
        signs=(
            "Distributed package doesn't have ... built in",
            "Error: ProcessGroup ... is not available",
        ),
        patterns=(
            r"(?i)have (?P<backend>\w{2,12}) built",
            r"ProcessGroup(?P<backend>\w{2,12}) is not av",
        ),
        is_about_the_build=True,
        meaning="The script asked for {backend}, and this build of torch has none. Only Linux "
        "builds for CUDA or ROCm have NCCL; MPI and UCC need a build from source.",
        causes=(
            only_with(
                r"(?:have |ProcessGroup)(?:MPI|UCC)",
                "torch's wheels leave it out. Ask for gloo or nccl, which also run under mpiexec, "
                "or build torch from source with it.",
            ),
            not_with(
                r"(?:have |ProcessGroup)(?:MPI|UCC|Gloo)",
                "The build is for another system or device: CPU, Windows, macOS or XPU. Ask for "
                "gloo, or let distcompat.init() pick the backend.",
            ),
            not_with(
                r"(?:have |ProcessGroup)(?:MPI|UCC|Gloo)",
                "A CPU wheel was installed on a Linux machine with GPUs. Install the one for its "
                "CUDA or ROCm; for another vendor's backend, import its plugin first.",
            ),
            only_with(
                r"(?:have |ProcessGroup)Gloo",
                "torch was built with USE_GLOO=0. Install one of its own wheels.",
            ),
        ),
        next=commands.VERSIONS,
        repair=_OTHER_BACKEND,
    ),
    KnownError(
        id="nccl-absent-warning",
        signs=("but NCCL support is not compiled",),
        role=Role.WARNING,
        is_about_the_build=True,
        meaning="The script asked for NCCL, and this build of torch has none. The error follows: "
        "backend-not-built.",
        causes=(
            "The build is for CPUs, Windows, macOS or XPU. Ask for gloo, or let "
            "distcompat.init() pick the backend.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="data-parallel-without-nccl",
        signs=("PyTorch is not compiled with NCCL support",),
        role=Role.WARNING,
        is_about_the_build=True,
        meaning="This build has no NCCL, so DataParallel copies between the GPUs without it.",
        causes=("It is a build for Windows, or one from source. The results are right.",),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="extension-failed-to-load",
        signs=("Failed to load the backend extension",),
        is_about_the_build=True,
        meaning="`import torch` loads each device's plugin by itself, and one of them failed. "
        "Its own error is just above.",
        causes=(
            "The plugin is for another release of torch, or the vendor's libraries are not on "
            "the path. TORCH_DEVICE_BACKEND_AUTOLOAD=0 skips it.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="distributed-not-built",
        signs=(
            "module 'torch.distributed' has no attribute",
            "_C._distributed_ ... is not a package",
            "No module named ... _C._distributed_",
            "torch.distributed is not available",
            "cannot import name ... from 'torch.distributed",
            "No module named 'torch.distributed",
            "Requires distributed package to be available",
            "module 'torch._C' has no attribute '_c10d_init",
            "module 'torch._C' has no attribute '_distributed_",
        ),
        is_about_the_build=True,
        meaning="This torch lacks torch.distributed, or the part of it that the script uses.",
        causes=(
            "The name is from a newer or an older release of torch, or is in a submodule that was "
            "not imported. Install the torch that the script or its library asks for.",
            first_with(
                r"torch\._C\b|_C\._distributed_|(?:is not|to be) available|(?:attribute"
                r"|name) \W?(?:init_process_group|is_initialized|get_rank|get_world_size|barrier"
                r"|group|ReduceOp|ProcessGroup|Backend|Store|FileStore|all_reduce"
                r"|destroy_process_group)\b",
                "It was built without it, as some builds for Jetson, macOS and ROCm on Windows "
                "are. Then torch.distributed.is_available() is False.",
            ),
        ),
        next='python -c "import torch; print(torch.distributed.is_available())"',
    ),
    KnownError(
        id="backend-list-not-understood",
        signs=("Unknown c10d backend type",),
        patterns=(r"(?i)backend type (?P<name>\w+:[\w:,]{2,60})",),
        meaning="torch took the list {name} for the name of one backend.",
        causes=(
            "Some releases do so in split_group, which DeviceMesh calls if init_process_group had "
            'device_id=. Leave that out, give a plain name such as "nccl", or upgrade torch.',
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="backend-unknown",
        signs=(
            "Unknown c10d backend type",
            "Invalid backend: '",
            "Unknown backend type",
            "Unknown backend ' ... device:backend",
            "Invalid device:backend pairing",
            "Backend name must be a string",
        ),
        beside=r"c10d|distributed|process_group|device:backend|Backend name|ccl|gloo|mpi|xla|ucc",
        is_about_the_build=True,
        meaning="torch knows no backend of that name.",
        causes=(
            "The package that registers it was not imported first: oneccl_bindings_for_pytorch "
            "for ccl, torch_xla.distributed.xla_backend for xla, torch_npu for hccl.",
            first_with(
                r"pairing|must be a string|\b[nx]ccl|gloo",
                'The name is misspelt, or is newer than this torch. It is a string such as "nccl" '
                'or "cpu:gloo,cuda:nccl".',
            ),
        ),
        next=commands.VERSIONS,
        repair="uses the machine's own backend in place of a known one that is not installed: "
        "add `import distcompat.auto`.",
    ),
    KnownError(
        id="backend-has-no-default",
        signs=("which communication backend to use for this accelerator",),
        is_about_the_build=True,
        meaning="init_process_group was given no backend, and torch has no default for this "
        "machine's accelerator.",
        causes=(
            'Name one. On a Mac, that is backend="gloo", with tensors on the CPU.',
            "The accelerator's plugin registers its backend, and was not imported first.",
        ),
        next=commands.DOCTOR,
    ),
    KnownError(
        id="no-backend-for-xpu-tensors",
        signs=("No backend type associated with device type xpu",),
        meaning="The group has no backend for XPU tensors.",
        causes=(
            'It was made with gloo or nccl only. Ask for xccl, or for "cpu:gloo,xpu:xccl".',
            "This torch is too old to have XCCL (xccl-not-built), and the bindings for ccl "
            "did not load.",
        ),
        next=commands.DOCTOR,
        repair="stages the tensors through the group's backend: add `import distcompat.auto`.",
    ),
    KnownError(
        id="no-backend-for-device",
        signs=(
            "No backend type associated with device type",
            "Tensors must be CUDA and dense",
            "ProcessGroupGloo:: ... unsupported device type",
            "Default backend not registered for device",
            "Could not find the default backend type",
            "Could not find backend type ... for Process Group",
            "while the Accelerator is configured for",
            "Tensors must be XPU and dense",
            "ProcessGroupGloo:: ... invalid tensor type ... device=mps",
        ),
        meaning="A collective was given a tensor on a device that the group's backend does "
        "not serve.",
        causes=(
            "The tensor was left on another device than the backend's, such as a CPU tensor with "
            "nccl. Move it.",
            first_with(
                r"type:? (?:mps|meta)|device=mps",
                'The group needs a backend for each device type, such as "cpu:gloo,cuda:nccl". '
                "None serves mps or meta.",
            ),
            "The tensor is sparse, which few backends take.",
        ),
        next=commands.DOCTOR,
        repair="stages dense tensors through the group's own device: add `import distcompat.auto`.",
    ),
    KnownError(
        id="xpu-has-no-collectives",
        signs=(
            "The operator 'c10d:: ... not currently implemented for the XPU",
            "Could not run 'c10d:: ... XPU' backend",
        ),
        is_about_the_build=True,
        meaning="This torch has no collectives for XPU tensors: xccl-not-built.",
        causes=(
            "Its wheels have XCCL from torch 2.8. On an older one, import "
            "oneccl_bindings_for_pytorch and ask for ccl.",
            "The bindings are there, but their XPU half did not load: ccl-bindings-mismatch.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="device-has-no-collectives",
        signs=(
            "The operator 'c10d:: ... not currently implemented for",
            "Could not run 'c10d:: ... with arguments from",
            "The operator '_c10d_functional:: ... not currently implemented for",
        ),
        meaning="torch has no collectives for this kind of tensor.",
        causes=(
            not_with(
                r"from the \W?(?:Sparse|Quantized)",
                "It is on a device that no backend serves, such as mps or meta. Copy it to the "
                "CPU for the call, or on mps set PYTORCH_ENABLE_MPS_FALLBACK=1.",
            ),
            "It is sparse or quantized, or the device's plugin was not imported.",
        ),
        next=commands.VERSIONS,
    ),
)
