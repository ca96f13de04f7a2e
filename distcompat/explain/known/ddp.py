"""The errors of DistributedDataParallel."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

_STATIC_GRAPH = (
    "With DDP's static_graph=True, the first step ran under no_sync(), as in accumulating "
    "gradients, or called backward twice. Make the first step a plain one, or drop the option."
)

ERRORS = (
    KnownError(
        id="ddp-graph-changed",
        signs=("training graph has changed in this iteration",),
        meaning="DDP was told that the graph is static, and this step used other parameters than "
        "the first.",
        causes=(
            "The model takes different branches. Drop static_graph=True, and pass "
            "find_unused_parameters=True.",
        ),
        next="grep -rn static_graph <the script's folder>",
    ),
    KnownError(
        id="ddp-backward-not-expected",
        signs=("expect_autograd_hooks_ INTERNAL ASSERT",),
        meaning="DDP was to finish a backward pass for which it had not prepared.",
        causes=(_STATIC_GRAPH,),
        next="grep -rnE 'static_graph|no_sync|accumul' <the script's folder>",
    ),
    KnownError(
        id="ddp-backward-lost-its-error",
        signs=("run_backward ... returned NULL without setting an",),
        beside="DistributedDataParallel|static_graph",
        meaning="backward failed in C++, and its message was lost.",
        causes=(
            _STATIC_GRAPH,
            "Without that option, an extension or a hook has failed. "
            "torch.autograd.set_detect_anomaly(True) may find it.",
        ),
        next="grep -rnE 'static_graph|no_sync|accumul' <the script's folder>",
    ),
    KnownError(
        id="ddp-unused-parameters",
        signs=(
            "Expected to have finished reduction in the prior iteration",
            "which did not receive grad for rank",
            "your LightningModule has parameters that were not used",
        ),
        meaning="DDP still waits for gradients from the last step.",
        causes=(
            not_with(
                r"=True\W* is enabled",
                "Some parameters took no part in the loss. Freeze them, or pass "
                "find_unused_parameters=True; in Lightning, "
                'strategy="ddp_find_unused_parameters_true".',
            ),
            only_with(
                r"=True\W* is enabled",
                "An output of forward took no part in the loss, or is in an object that DDP "
                "cannot look into. Detach those that the loss does not use.",
            ),
            "A step ran forward without backward. Run such passes under torch.no_grad().",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="ddp-gradient-twice",
        signs=("Expected to mark a variable ready only once", "has been marked as ready twice"),
        meaning="DDP got a parameter's gradient twice in one step.",
        causes=(
            "Reentrant activation checkpointing runs it in several backward passes. Pass "
            "use_reentrant=False, or static_graph=True to DDP.",
            "The parameter is also used outside the model's forward, or the model is wrapped "
            "twice.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="ddp-models-differ",
        signs=(
            "DDP expects same model across all ranks",
            "appears not to match ... of the same param in process 0",
        ),
        meaning="DDP found other parameters on this rank than on another.",
        causes=(
            only_with(
                r"\b0 params",
                "With 0 parameters on one side, the check itself failed: a rank died or timed out "
                "before it, or all ranks are on one GPU. Look for an earlier error.",
            ),
            only_with(
                r"strides",
                "The ranks hold a parameter in different layouts, as when only some load a "
                "checkpoint or use channels_last. Make it contiguous on all.",
            ),
            "The ranks built different models, as when a size comes from each rank's own data.",
            not_with(
                r"\b0 params",
                "Another rank was in a different collective, so the check read nonsense.",
            ),
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="ddp-ranks-out-of-step",
        signs=("bucket_count == per_bucket_sizes.size()", "received invalid bucket_size"),
        meaning="DDP broadcasts the layout of its buckets early in training, and what this rank "
        "received is nonsense.",
        causes=(
            "Another rank was in a different collective: it ran forward or backward another "
            "number of times, or took another branch.",
            "The group had been aborted. Look for an earlier error.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="ddp-hides-attribute",
        signs=(
            "'DistributedDataParallel' object has no attribute",
            "DistributedDataParallel has no attribute",
        ),
        meaning="DDP wraps the model, and does not pass on its attributes and methods.",
        causes=(
            "The script asks the wrapper. Ask model.module, or accelerator.unwrap_model(model).",
        ),
        next="grep -rn <the attribute> <the script's folder>",
    ),
    KnownError(
        id="ddp-nothing-to-train",
        signs=("is not needed when a module doesn't have any parameter that requires a gradient",),
        meaning="DDP was given a model with no parameter to train.",
        causes=(
            "The model is frozen, as a teacher or a reference model is. Do not wrap it.",
            "The parameters are unfrozen, or the adapters added, only later. Do that before "
            "wrapping.",
        ),
        next="grep -rn requires_grad <the script's folder>",
    ),
    KnownError(
        id="ddp-model-on-wrong-device",
        signs=(
            "DistributedDataParallel's input module must be on the same type of devices",
            "device_ids and output_device arguments only work with",
            "device_ids can only be None or contain a single element",
            "You can't train a model that has been loaded ... in any distributed mode",
            "You can't train a model that has been loaded ... on a different device",
            "SyncBatchNorm layers only work with GPU modules",
            "SyncBatchNorm expected input tensor to be on",
            "all tensors must be on devices[0]",
            "module must have its parameters and buffers on device",
        ),
        meaning="The model is not wholly on the device that DDP, or DataParallel, expects.",
        causes=(
            only_with(
                r"single element",
                "device_ids= lists several GPUs. Run one process for each, and pass "
                "device_ids=[local_rank].",
            ),
            "It is still on the CPU, or device_ids= is missing or wrong. Move it first, and pass "
            "device_ids=[local_rank]. On CPUs, pass none and do without SyncBatchNorm.",
            first_with(
                r"has been loaded",
                'device_map="auto" has spread it over several GPUs. Load it with device_map={"": '
                "local_rank}, or run one process.",
            ),
            only_with(
                r"devices\[0\]|device_ids\[0\]",
                "With DataParallel, it must be on the first of device_ids=.",
            ),
        ),
        next="grep -rnE 'device_ids|device_map' <the script's folder>",
    ),
    KnownError(
        id="ddp-one-process-many-devices",
        signs=("Model replicas must have an equal number of parameters",),
        meaning="One process of DDP copied the model to several GPUs, as old releases do by "
        "default, and the copies do not match.",
        causes=("Start one process for each GPU, and pass device_ids=[local_rank].",),
        next="torchrun --nproc-per-node <N> <the script>",
    ),
    KnownError(
        id="ddp-wrapped-before-amp",
        signs=("Parallel wrappers should only be applied to the model",),
        meaning="apex's amp.initialize was given a model that is already wrapped for several GPUs.",
        causes=("Call it first and wrap what it returns, or use torch.autocast instead.",),
        next="grep -rn amp.initialize <the script's folder>",
    ),
    KnownError(
        id="ddp-lazy-parameters",
        signs=("Modules with uninitialized parameters can't be used with",),
        meaning="DDP must know every parameter's shape, and a lazy module has none yet.",
        causes=("Run one forward pass before wrapping the model.",),
        next="grep -rn Lazy <the script's folder>",
    ),
    KnownError(
        id="ddp-buffers-overwritten",
        signs=("needed for gradient computation has been modified by an inplace operation",),
        beside="DistributedDataParallel",
        meaning="A tensor that backward needs was changed after forward.",
        causes=(
            "If it happens only under DDP: forward ran twice before backward, and DDP's "
            "broadcast overwrote a buffer, such as BatchNorm's. Pass broadcast_buffers=False, or "
            "use SyncBatchNorm.",
            "Otherwise it has nothing to do with torch.distributed. "
            "torch.autograd.set_detect_anomaly(True) finds the operation.",
        ),
        next="grep -rn broadcast_buffers <the script's folder>",
    ),
    KnownError(
        id="ddp-gradient-unusable",
        signs=(
            "Encountered gradient which is undefined, but still allreduced",
            "is not the expected DDP bucket view",
            "Expected sparse gradient to be defined",
            "Expected variable to have sparse gradient",
        ),
        meaning="A parameter's gradient is missing, or not of the kind that DDP set up for it.",
        causes=(
            only_with(
                r"bucket view",
                "The gradient was replaced, or the model is wrapped twice, under "
                "gradient_as_bucket_view=True. Wrap it once, or turn that off.",
            ),
            only_with(
                r"sparse",
                "An Embedding with sparse=True was not used in this step, or shares its weight "
                "with a dense layer. Use sparse=False.",
            ),
            only_with(
                r"undefined",
                "DDP counted the parameter as used, and its gradient is None, as when it is "
                "cleared under no_sync() or a custom backward returns None.",
            ),
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="ddp-hook-registered-twice",
        signs=("comm_hook can only be called once",),
        meaning="DDP takes one communication hook, and was given a second.",
        causes=(
            "A framework, or DDP's own mixed precision, has registered one already. Combine them "
            "into one.",
        ),
        next="grep -rn comm_hook <the script's folder>",
    ),
    KnownError(
        id="ddp-higher-order-gradients",
        signs=("Using DistributedDataParallel with create_graph=True",),
        role=Role.WARNING,
        meaning="DDP does not average gradients of gradients between the ranks.",
        causes=(
            "backward ran with create_graph=True. If those gradients matter, reduce them yourself.",
        ),
        next="grep -rn create_graph <the script's folder>",
    ),
    KnownError(
        id="ddp-many-devices-warning",
        signs=("Single-Process Multi-GPU is not the recommended mode",),
        role=Role.WARNING,
        meaning="One process of DDP drives every GPU that it sees, as old releases do by default. "
        "That is slow.",
        causes=("Start one process for each GPU, and pass device_ids=[local_rank].",),
        next="torchrun --nproc-per-node <N> <the script>",
    ),
    KnownError(
        id="ddp-routine-warning",
        signs=(
            "Grad strides do not match bucket view strides",
            "find_unused_parameters=True was specified in DDP constructor",
            "_set_static_graph will detect unused parameters",
        ),
        role=Role.WARNING,
        meaning="DDP warns of some lost speed. The results are right.",
        causes=(
            "A gradient's layout differs from its parameter's, or find_unused_parameters=True "
            "is not needed.",
        ),
        next=commands.WHOLE_LOG,
    ),
)
