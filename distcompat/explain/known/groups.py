"""The errors of making, naming and destroying process groups."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, only_with

ERRORS = (
    KnownError(
        id="wrong-device-for-group",
        signs=(
            "but backend constrained to",
            "Expecting all tensors on the same device",
            "mismatchs with NCCL device",
            "Expected list of tensors on the same device",
            "ProcessGroupGloo:: ... must all be on the same device",
            "collective on tensor not on device passed to init_process_group",
        ),
        meaning="A collective's tensors are not all on the one device that this rank's group uses.",
        causes=(
            only_with(
                r"on device cpu", "The tensor was left on the CPU. Move it to the rank's device."
            ),
            'The tensor was made with device="cuda" before torch.cuda.set_device(local_rank), or '
            "device_id= names another device.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="several-tensors-for-one-rank",
        signs=(
            "Tensors must be on distinct GPU devices",
            "Expecting one tensor only but got multiple",
            "Tensor list mustn't be larger than",
        ),
        meaning="NCCL was given a list of tensors, which it takes for one on each of several GPUs "
        "of this process.",
        causes=(
            "The script calls the group's own method, or a *_multigpu function, with a list. Run "
            "one process for each GPU, and pass one tensor in each call.",
        ),
        next="grep -rn multigpu <the script's folder>",
    ),
    KnownError(
        id="group-alive-at-exit",
        signs=("terminate called without an active exception", "driver shutting down"),
        beside=r"gloo|nccl|c10d|ProcessGroup|\[rank\d",
        meaning="A thread was still running as the process exited.",
        causes=(
            "A process group was never destroyed. End with a barrier and "
            "dist.destroy_process_group().",
            "Another library's thread, such as a data loader's, was not stopped.",
        ),
        next="grep -rn destroy_process_group <the script's folder>",
    ),
    KnownError(
        id="group-not-initialized",
        signs=(
            "Default process group has not been initialized",
            "Default process group is not initialized",
            "Distributed backend is not initialized",
        ),
        meaning="A collective was called while there was no default group.",
        causes=(
            "The script runs as one process, but uses SyncBatchNorm, a DistributedSampler or "
            "the like. Start it with torchrun, or guard the call with dist.is_initialized().",
            "The call comes before init_process_group, after destroy_process_group, or in a "
            "child process.",
        ),
        next="torchrun --standalone --nproc-per-node 1 <the script>",
    ),
    KnownError(
        id="framework-groups-not-initialized",
        signs=(
            "DeepSpeed backend not set",
            "Error: ... parallel group is not initialized",
            "Error: ... parallel group with ... is not initialized",
            "Error: world group is not initialized",
        ),
        meaning="A framework keeps groups of its own, and one was used before the framework had "
        "made it. torch's init_process_group does not make them.",
        causes=(
            "The script did not call deepspeed.init_distributed(), or "
            "initialize_model_parallel() in Megatron, or uses a layer of vLLM or SGLang outside "
            "its engine.",
            "The call is in another process than the one that made the groups, or making them "
            "had failed. Look for an earlier error.",
        ),
        next="grep -rnE 'init_distributed|initialize_model_parallel' <the script's folder>",
    ),
    KnownError(
        id="group-initialized-twice",
        signs=("trying to initialize the default process group twice",),
        meaning="init_process_group was called a second time.",
        causes=(
            "A library, or an earlier cell of a notebook, has called it already. Guard yours "
            "with dist.is_initialized().",
        ),
        next="grep -rn init_process_group <the script's folder>",
    ),
    KnownError(
        id="group-not-a-member",
        signs=(
            "rank ... is not part of group",
            "Invalid process group specified",
            "is not registered, please create group with",
            "Could not resolve the process group registered under",
            "does not belong to the given group",
            "is not initialized in the world group map",
            "the new group's world size should be less or equal",
            "rank ... is not part of the group",
            "is not part of the parent group",
            "The given group does not exist",
            "The new group's rank should be within",
            "is out of range. Valid ranks are",
            "ProcessGroupGloo:: ... invalid root rank",
            "root should be in the",
            "the split group's size should be less or equal",
            "the split group's size should be no larger",
        ),
        meaning="A call names a group that this rank does not have, or a rank that is not in "
        "the group.",
        causes=(
            only_with(
                r"should be (?:less|within|no larger)|out of range|parent group",
                "The list of ranks names more ranks, or higher ones, than the job or the parent "
                "group has. Compare it with WORLD_SIZE.",
            ),
            only_with(
                r"does not belong",
                "A rank outside the group made the call, which then does nothing. Make it only on "
                "the members.",
            ),
            only_with(
                r"root|is not part of (?:the )?group",
                "src= or dst= is not a member. They are global ranks, not ranks within the group: "
                "use dist.get_global_rank.",
            ),
            first_with(
                r"Invalid process group|not registered|Could not resolve|world group map"
                r"|does not exist",
                "The group was destroyed, came from another process or a checkpoint, or was not "
                "made by new_group on this rank.",
            ),
            only_with(
                r"is not part of (?:the )?group",
                "The ranks were given to new_group as a tensor. Pass a list of ints.",
            ),
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="group-bad-arguments",
        signs=(
            "Cannot specify both init_method and store",
            "world_size must be positive if using store",
            "rank must be non-negative if using store",
            "Expected timeout argument to be of type",
            "device_id parameter must be ... with an index",
            "Please use a device_id with index",
            "ranks list must not contain duplicate entries",
            "has appeared in both subgroup",
            "device_id ... does not match the current compilation's accelerator support",
            "device_id is an int, but no accelerator support",
            "setBoundDeviceId must have an index",
            "The specified group name has already been created",
            "Expected backend_options argument to be of type",
            "the split group cannot be empty",
            "the split group cannot have duplicate ranks",
            "split_ranks cannot be None or empty",
        ),
        meaning="init_process_group or new_group refused one of its arguments.",
        causes=(
            only_with(
                r"accelerator support",
                "device_id= is of a kind of device that this build of torch lacks. Leave it out, "
                "or install the build for that device.",
            ),
            only_with(
                r"group name|options|split|group_rank",
                "The message says which, and what it must be.",
            ),
            "The message names it. timeout= takes a timedelta, and device_id= a device with an "
            'index, such as torch.device("cuda", local_rank). store= needs rank= and world_size=, '
            "and no init_method=. A group lists each rank once.",
        ),
        next="grep -rnE 'init_process_group|new_group' <the script's folder>",
    ),
    KnownError(
        id="send-to-self",
        signs=(
            "rank should not be the same as the rank of the current process",
            "Trying to send to self without a matching recv",
            "Trying to recv to self without a matching send",
        ),
        meaning="A rank tried to send to itself, or to receive from itself.",
        causes=(
            "dst= is this rank, as in a ring of one rank. Copy the tensor instead.",
            "dst= was given as a rank within the group. It is a global rank.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="group-cannot-be-pickled",
        signs=(
            "cannot pickle 'torch._C._distributed_c10d.",
            "can't pickle torch.distributed.ProcessGroup",
            "can't pickle ... torch._C._distributed_c10d.",
            "DDP Pickling/Unpickling are only supported",
            "FSDP does not support deepcopy",
        ),
        meaning="Something that holds a process group was saved, copied or sent to another "
        "process.",
        causes=(
            "torch.save or deepcopy was given the wrapped model, or an object that keeps a "
            "group. Save the state_dict, and copy the model before wrapping it.",
            "A function for worker processes, as in datasets.map, is a method of such an object. "
            "Use a plain function.",
        ),
        next="grep -rnE 'torch.save|deepcopy' <the script's folder>",
    ),
    KnownError(
        id="group-not-destroyed",
        signs=(
            "destroy_process_group() was not called before program exit",
            "process group has NOT been destroyed before we destruct",
            "NCCL communicator hasn't been destroyed",
        ),
        role=Role.WARNING,
        meaning="The process ended without destroy_process_group(). This is never why it ended.",
        causes=(
            "It raised an error, which is earlier in the log.",
            "It finished normally. Call dist.destroy_process_group() at the end.",
        ),
        next=commands.WHOLE_LOG,
    ),
)
