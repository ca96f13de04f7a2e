"""The errors of torch.distributed.pipelining."""

from distcompat.explain.known_error import KnownError

ERRORS = (
    KnownError(
        id="pipeline-shapes-differ",
        signs=("PipeliningShapeError",),
        meaning="A stage's tensors are not of the number, shape, dtype or strides that it was set "
        "up for.",
        causes=(
            "The microbatches differ from the first or the example, as with a last batch or "
            "varying lengths. Drop or pad them.",
            "The example was made under another dtype, or without autocast.",
        ),
        next="grep -rn PipelineStage <the script's folder>",
    ),
    KnownError(
        id="pipeline-sizes-do-not-fit",
        signs=(
            "Pipeline group size ... cannot be larger than number of stages",
            "Stage index ... is out of range of",
            "must be evenly divisible by pp_size",
            "Number of microbatches ( ... must be greater than",
            "requires the number of microbatches",
            "Number of submodules in pipe graph",
        ),
        meaning="The numbers of stages, ranks and microbatches do not fit each other or the "
        "schedule.",
        causes=(
            "Each rank needs a stage, and the schedule may need at least as many microbatches as "
            "stages, or a multiple. The message has the rule.",
        ),
        next="grep -rnE 'n_microbatches|num_stages' <the script's folder>",
    ),
)
