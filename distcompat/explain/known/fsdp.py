"""The errors of running a model that FSDP or ZeRO-3 has sharded."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="fsdp-parameters-not-materialized",
        signs=("FSDP parameters should be materialized",),
        meaning="FSDP2 began a step with parameters that are not where it keeps its shards.",
        causes=(
            not_with(
                r"materialized on CPU",
                "If they are on meta, call to_empty(device=...) after fully_shard, and then load "
                "or initialize them.",
            ),
            'With CPU offloading they belong on the CPU. Use to_empty(device="cpu"), and do not '
            "move the model afterwards.",
        ),
        next="grep -rnE 'to_empty|CPUOffloadPolicy' <the script's folder>",
    ),
    KnownError(
        id="fsdp-model-changed",
        signs=(
            "FSDP assumes ... is in the state_dict",
            "Cannot writeback when the ... shape",
            "FSDP does not support changing the parameters between",
        ),
        meaning="The model's parameters are no longer those that FSDP recorded as it wrapped it.",
        causes=(
            "One was replaced, resized or tied afterwards, as in merging adapters. Do that before "
            "wrapping.",
            first_with(
                r"in the state_dict",
                "A module's own state_dict, or a hook, drops or renames a key. Filter the result "
                "instead.",
            ),
        ),
        next="grep -rnE 'state_dict|merge_|resize_' <the script's folder>",
    ),
    KnownError(
        id="fsdp-needs-the-root",
        signs=(
            "should only be called on the root FSDP instance",
            "no_sync() on inner FSDP instances is not supported",
            "requires a single root module but got",
        ),
        meaning="This needs FSDP's one outermost unit.",
        causes=(
            "The call was made on an inner unit, or the whole model was never wrapped. Wrap it "
            "last, and call that.",
        ),
        next="grep -rnE 'FSDP|fully_shard' <the script's folder>",
    ),
    KnownError(
        id="fsdp-gradients-differ",
        signs=(
            "FSDP reduce-scatter expects uniform gradient dtype",
            "FSDP expects uniform reduce dtype",
        ),
        meaning="FSDP2 reduces a unit's gradients in one buffer, and these differ in dtype.",
        causes=(
            "Some parameters were cast, or their gradients kept in another dtype. Give the unit "
            "one dtype, or shard those modules as units of their own.",
        ),
        next="grep -rn MixedPrecisionPolicy <the script's folder>",
    ),
    KnownError(
        id="fsdp-ranks-differ",
        signs=("Forward order differs across ranks",),
        meaning="FSDP found that the ranks do not run the same units in the same order.",
        causes=(
            "The model chooses modules by its input or at random, or one rank runs it alone. Run "
            "the same on all, or wrap the block that chooses as one unit.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="fsdp-results-at-risk",
        signs=(
            "Forward order differs from that of the first iteration",
            "FSDP2-wrapped module ... returned a view tensor",
        ),
        role=Role.WARNING,
        meaning="FSDP warns of something that can give wrong gradients or a hang.",
        causes=(
            only_with(
                r"view",
                "A sharded module returns a view, and changing that in place loses FSDP's hook. "
                "Clone it, or write x = x + y.",
            ),
            only_with(
                r"order",
                "The model ran other units than in its first step. That is safe only if all ranks "
                "did the same.",
            ),
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="fsdp-inference-mode",
        signs=("grad_fn is needed to access the AccumulateGrad",),
        meaning="FSDP cannot hook a parameter's gradient, since autograd does not track it.",
        causes=(
            "An earlier pass, such as a first validation, ran under torch.inference_mode(). Use "
            "torch.no_grad(); in Lightning, Trainer(inference_mode=False).",
        ),
        next="grep -rn inference_mode <the script's folder>",
    ),
    KnownError(
        id="fsdp-freed-twice",
        signs=("Expects storage to be allocated", "Expects storage to be freed"),
        meaning="FSDP found a unit's gathered parameters freed where it expected them, or the "
        "reverse.",
        causes=(
            "A unit ran outside the usual order: alone, several times in a step, or while "
            "summon_full_params held it. Call only the wrapped model.",
            "An earlier error had cut a step short. Look for it first.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="sharded-storage-freed",
        signs=(
            "out of bounds for storage of size 0",
            "non-zero number of elements, but its data is not allocated yet",
        ),
        beside=r"fsdp|fully_shard",
        meaning="A tensor has a shape and no memory. FSDP frees a gathered parameter so, once its "
        "unit has run.",
        causes=(
            "The parameter, or a view of it, was used outside its own unit's forward, as a tied "
            "weight is. Keep the modules that share it in one unit.",
            "Without FSDP, it is a fake tensor or a wrapper such as a DTensor, given to a kernel "
            "that needs plain memory.",
        ),
        next="grep -rnE 'FSDP|fully_shard' <the script's folder>",
    ),
    KnownError(
        id="sharded-weight-not-gathered",
        signs=(
            "Error: 'weight' must be 2-D",
            "Error: weight should have at least three dimensions",
        ),
        meaning="A layer's weight has too few dimensions. FSDP and ZeRO-3 keep weights flat or "
        "empty, and gather them only inside the wrapper's forward.",
        causes=(
            "The script calls the inner model, or a method such as generate. Call the wrapped "
            "model, or gather first with summon_full_params.",
            "A second model, such as a teacher, was loaded under ZeRO-3 and never given to "
            "deepspeed.initialize.",
            "Without sharding, the weight itself has the wrong shape.",
        ),
        next="grep -rnE 'unwrap_model|generate' <the script's folder>",
    ),
    KnownError(
        id="fsdp-called-out-of-order",
        signs=(
            "Non-root FSDP",
            "state has already been lazily initialized for",
            "requires running forward through the root module first",
            "Expects BACKWARD_PRE or BACKWARD_POST state",
            "expected to be in states ... TrainingState",
            "Cannot manually unshard parameters",
        ),
        meaning="FSDP's units were not run in the order that it expects: the outermost first, "
        "and forward before backward.",
        causes=(
            not_with(
                r"BACKWARD_PRE|TrainingState|manually unshard",
                "An inner unit was called, gathered or saved before the outermost had run. Run "
                "the whole model once first, and wrap it only once.",
            ),
            only_with(
                r"manually unshard",
                "summon_full_params or state_dict was called during forward or backward, or "
                "inside another such call. Call it between steps.",
            ),
            first_with(
                r"BACKWARD_PRE|TrainingState",
                "Another forward pass came in the middle of a step, or an error had cut a step "
                "short.",
            ),
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="zero-ranks-differ",
        signs=("disagreement between rank0 and rank", "disagreement on list length between rank0"),
        meaning="DeepSpeed's ZeRO-3 found that the ranks did not run the same modules in the "
        "same order.",
        causes=(
            "The model chooses modules by its input, as a mixture of experts does. Mark that "
            "block with deepspeed.utils.set_z3_leaf_modules, or use stage 2.",
            "Some ranks skipped a part of the model, or had another number of batches.",
        ),
        next=commands.COMPARE_CALLS,
    ),
)
