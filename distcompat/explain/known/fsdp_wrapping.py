"""The errors of wrapping a model in FSDP."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="fsdp-some-parameters-frozen",
        signs=(
            "Must flatten tensors with uniform requires_grad",
            "FlatParameter requires uniform requires_grad",
            "has both parameters with requires_grad=True and False",
        ),
        patterns=(r"^(?!.*not recommend)",),  # That is a warning, with use_orig_params=True.
        meaning="FSDP joins a unit's parameters into one buffer, and only some of these are "
        "frozen, as with LoRA.",
        causes=("Pass use_orig_params=True, or wrap the trainable modules as units of their own.",),
        next="grep -rnE 'use_orig_params|requires_grad' <the script's folder>",
    ),
    KnownError(
        id="fsdp-parameters-differ",
        signs=(
            "Must flatten tensors with uniform",
            "Cannot flatten integer dtype tensors",
            "Integer parameters are unsupported",
            "FlatParameter requires uniform",
            "FSDP expects uniform original parameter dtype",
        ),
        meaning="FSDP joins a unit's parameters into one buffer, and these are not of one kind.",
        causes=(
            only_with(
                r"integer",
                "Some are integers, as in a quantized model. With bitsandbytes, set "
                "bnb_4bit_quant_storage to the model's floating dtype.",
            ),
            "They differ in dtype, as with float32 adapters on a bfloat16 or quantized model. "
            "Give them one floating dtype, or wrap them as separate units.",
        ),
        next="grep -rnE 'FSDP|fully_shard' <the script's folder>",
    ),
    KnownError(
        id="fsdp-model-on-wrong-device",
        signs=(
            "Inconsistent compute device and device_id on rank",
            "FSDP only supports single device modules",
            "Must flatten tensors on the same device",
            "FSDP does not support modules with different device types",
            "The module has CPU parameters or buffers when sync_module_states",
            "To support a module with both CPU and GPU params",
            "FSDP needs a non-CPU accelerator device",
            "An FSDP-managed module ... has parameters on",
            "FSDP does not support CPU only execution",
        ),
        meaning="FSDP needs the model on this rank's one accelerator, or a device_id= to move it "
        "there.",
        causes=(
            only_with(
                r"CPU param|both CPU|has parameters on",
                "The model, or a part of it, is on another device than FSDP expects. Pass "
                "device_id=, and do not move it after wrapping.",
            ),
            not_with(
                r"non-CPU accelerator|CPU only",
                'The model was loaded onto GPU 0, or spread with device_map="auto". Load it on '
                "the CPU, call torch.cuda.set_device(local_rank), and pass device_id=.",
            ),
            first_with(r"non-CPU accelerator|CPU only", "This process sees no accelerator."),
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="fsdp-cannot-shard",
        signs=(
            "doesn't support scalar parameters",
            "FSDP does not support non-contiguous parameters",
            "FSDP does not support uneven sharding",
            "does not support containers that do not implement forward",
            "Shard( ... ) requires even sharding",
        ),
        meaning="FSDP cannot shard a parameter or a module of this form.",
        causes=(
            not_with(
                r"containers",
                "A parameter needs at least one dimension, and must be contiguous. Only its first "
                "dimension may be one that the ranks do not divide.",
            ),
            only_with(
                r"containers",
                "A ModuleList or a ModuleDict has no forward. Shard each of its members.",
            ),
        ),
        next="grep -rnE 'FSDP|fully_shard' <the script's folder>",
    ),
    KnownError(
        id="fsdp-layer-class-not-found",
        signs=("Could not find the transformer layer class",),
        meaning="FSDP was told to wrap layers of a class that this model does not have.",
        causes=(
            "transformer_layer_cls_to_wrap is misspelt, or is from another model's settings. "
            "Give a list of names that print(model) shows.",
            "The default, the model's _no_split_modules, names a part that was not loaded, such "
            "as a vision tower. Name the classes yourself.",
        ),
        next="grep -rni cls_to_wrap <the script's folder>",
    ),
    KnownError(
        id="fsdp-applied-twice",
        signs=(
            "can only be applied to a module once",
            "is shared with a parameter already managed by another FSDP group",
            "FSDP auto wrapping requires modules to not already have",
        ),
        meaning="A module or a parameter was given to FSDP, or to a like wrapper, a second time.",
        causes=(
            only_with(
                r"is shared",
                "Two modules share a weight, as tied embeddings do. Shard them together, with "
                "fully_shard([a, b]).",
            ),
            "The script and its framework both wrap the model, or one module is reached by two "
            "names. Wrap each once.",
        ),
        next="grep -rnE 'FSDP|fully_shard' <the script's folder>",
    ),
    KnownError(
        id="fsdp-routine-warning",
        signs=(
            "FSDP is switching to use NO_SHARD",
            "Rolled back to use the default process group for the reduce scatter",
            "is on CPU and will thus have FSDP's sharding initialization",
            "for ShardingStrategy, full_state_dict will be returned",
            "FSDP.state_dict_type() and FSDP.set_state_dict_type() are being deprecated",
        ),
        role=Role.WARNING,
        meaning="FSDP says how it will work, or what is deprecated, and goes on.",
        causes=(
            only_with(
                r"NO_SHARD",
                "Nothing is sharded, as in a group of one rank. If the job should have more, "
                "start it with torchrun.",
            ),
            only_with(
                r"Rolled back",
                "fairscale's group for reduce-scatter is not of the size of FSDP's own, as under "
                "model parallelism. It can cost speed; pass process_group_reduce_scatter= too.",
            ),
            "It needs no action. If the job failed, the reason is on another line.",
        ),
        next=commands.WHOLE_LOG,
    ),
)
