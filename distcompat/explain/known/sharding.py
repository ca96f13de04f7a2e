"""The errors of DTensor and tensor parallelism."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, first_with, not_with, only_with

ERRORS = (
    KnownError(
        id="dtensor-mixed-with-tensor",
        signs=("got mixed torch.Tensor and DTensor",),
        meaning="An operation was given both a DTensor and a plain tensor.",
        causes=(
            only_with(
                r"_foreach_|_fused_",
                "The optimizer, or the clipping of gradients, has both sharded and plain "
                "parameters. Shard the root module too, and make the optimizer afterwards.",
            ),
            "A sharded parameter was used outside its module's forward, where FSDP2 has not "
            "gathered it. Call the module, or use full_tensor().",
            first_with(
                r"aten\.copy_",
                "A plain tensor, such as one from a checkpoint, needs distribute_tensor or "
                "DTensor.from_local first.",
            ),
        ),
        next="grep -rn fully_shard <the script's folder>",
    ),
    KnownError(
        id="dtensor-in-plain-collective",
        signs=(
            "found no DeviceMesh from dtensor args for c10d",
            "Operator c10d. ... does not have a sharding strategy",
        ),
        meaning="A collective of torch.distributed was given a DTensor, and takes only plain "
        "tensors.",
        causes=(
            "The script, or a library, reduces or broadcasts a sharded parameter or gradient. "
            "Pass its to_local(), or use full_tensor().",
            "DDP, or FSDP with sync_module_states=True, wraps a model that has DTensors already.",
        ),
        next="grep -rnE 'fully_shard|parallelize_module' <the script's folder>",
    ),
    KnownError(
        id="dtensor-meshes-differ",
        signs=(
            "does not support cross-mesh operation",
            "All operands in ... must have the same mesh",
            "Cross device mesh comm not supported",
            "doesn't support cross mesh",
            "Cross-mesh input at index",
            "Cannot distribute a DTensor with device mesh",
        ),
        meaning="One operation was given DTensors that are on different meshes.",
        causes=(
            not_with(
                r"mesh comm|concatenation|aten\.(?:mm|addmm|bmm|cat|copy_|embedding)\b",
                "Only some layers are tensor-parallel, and the optimizer or the clipping of "
                "gradients takes all parameters at once. Give each mesh its own group of "
                "parameters and its own norm, or pass foreach=False to the optimizer.",
            ),
            "The tensors come from separate meshes. Distribute both on one, or use full_tensor().",
        ),
        next="grep -rnE 'device_mesh|clip_grad' <the script's folder>",
    ),
    KnownError(
        id="dtensor-cannot-redistribute",
        signs=(
            "redistribute from ... not supported yet",
            "Can not redistribute from",
            "Cannot distribute a DTensor with placements",
            "distribute_tensor should be used to distribute leaf tensors",
        ),
        meaning="DTensor cannot bring this tensor to the placements that were asked for.",
        causes=(
            only_with(
                r"Cannot distribute",
                "It is a DTensor already. Call its redistribute, or parallelize the module only "
                "once.",
            ),
            only_with(
                r"leaf", "It is the result of an operation. Detach it, or use DTensor.from_local."
            ),
            not_with(
                r"leaf|Cannot distribute",
                "There is no direct way between the two. Go through Replicate, or make a Partial "
                "tensor with DTensor.from_local.",
            ),
        ),
        next="grep -rnE 'distribute|parallelize_module' <the script's folder>",
    ),
    KnownError(
        id="parallel-plan-does-not-fit",
        signs=(
            "wiseParallel currently only support nn.Linear",
            "and input_layouts should have same length",
            "and output_layouts should have same length",
        ),
        meaning="A tensor-parallel plan gives a module a style that does not fit it.",
        causes=(
            only_with(
                r"nn\.Linear",
                "The module is not a plain Linear or Embedding, as after LoRA or quantization. "
                "Name the Linear inside it.",
            ),
            only_with(
                r"layouts",
                "Give one layout for each input or output, and None for those to leave alone.",
            ),
        ),
        next="grep -rn parallelize_module <the script's folder>",
    ),
    KnownError(
        id="dtensor-cannot-reshape",
        signs=(
            "Attempted to flatten ... sharded",
            "Attempted to split the sharded dimension",
            "flatten unevenly sharded tensor",
            "Cannot unflatten tensor with _StridedShard",
            "which requires redistribution. Please redistribute",
        ),
        meaning="A view would merge, split or drop a sharded dimension, and the shards do not "
        "allow that without moving data.",
        causes=(
            "The tensor is sharded on that dimension, as a sequence-parallel input of a Linear "
            "is. Redistribute it first, or work on to_local().",
            first_with(
                r"unevenly|to split",
                "A size, such as the number of heads, does not divide by the mesh. Pad it, or "
                "choose a mesh that divides it.",
            ),
        ),
        next="grep -rnE 'Shard\\(|SequenceParallel' <the script's folder>",
    ),
    KnownError(
        id="dtensor-sharded-twice",
        signs=("is already sharded on mesh dim",),
        meaning="One dimension of a tensor is sharded over two of the mesh's, as FSDP2 with tensor "
        "parallelism does, and this operation cannot take that.",
        causes=(
            "It is often a random initialization. Try a newer torch, or do it before the second "
            "sharding, or on full_tensor().",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="dtensor-lacks-op",
        signs=(
            "does not have a sharding strategy registered",
            "Sharding propagation failed",
            "as_strided not supported with DTensor",
        ),
        meaning="DTensor cannot work out how to run this operation on shards.",
        causes=(
            "This torch has no rule for the operator, or none for these placements. Try a newer "
            "one, or redistribute to Replicate, or work on to_local() or full_tensor().",
            "The shapes are wrong for any tensor, or do not divide by the mesh. The error above "
            "this one then says so.",
        ),
        next=commands.VERSIONS,
    ),
)
