"""The errors of DeviceMesh and of parallel sizes."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, only_with

ERRORS = (
    KnownError(
        id="mesh-does-not-fit",
        signs=(
            "Mesh should not be bigger than default world size",
            "DeviceMesh only support homogeneous hardware",
            "must not exceed the world size",
            "world_size ( ... ) is not divisible by",
            "world size ( ... ) is not divisible by",
            "world_size ( ... ) is not equal to ... parallel",
            "Invalid parallel dims:",
            "must equal the product of mesh_shape",
            "must match the global number of devices",
            "world size ... must be divisible by 'group_size",
        ),
        meaning="The mesh or the subgroups do not fit the number of ranks.",
        causes=(
            only_with(
                r"homogeneous",
                "The number of ranks is not a multiple of the devices that this node shows. Show "
                "each node only those that it uses.",
            ),
            "The product of the parallel sizes is not WORLD_SIZE. Change them, or start that many "
            "ranks.",
        ),
        next=commands.IN_THE_JOB,
    ),
    KnownError(
        id="model-does-not-divide",
        signs=(
            "must be divisible by tensor parallel size",
            "should be divisible by tensor parallel size",
        ),
        meaning="The model's heads or layers cannot be shared equally among the tensor-parallel "
        "ranks.",
        causes=(
            "The tensor-parallel size does not divide the number in the message. Choose one that "
            "does, and use the other GPUs for pipeline or data parallelism.",
        ),
        next="grep num_attention_heads <the model's config.json>",
    ),
    KnownError(
        id="mesh-dimension-unknown",
        signs=(
            "Invalid mesh_dim_name",
            "Cannot slice a DeviceMesh without mesh_dim_names",
            "Cannot flatten a DeviceMesh without mesh_dim_names",
            "Mesh dimension ... does not exist",
            "No mesh_dim_names found",
            "Each mesh_dim_name must be unique",
            "mesh_shape and mesh_dim_names should have same length",
            "not found in mesh.mesh_dim_names",
        ),
        meaning="The names of a mesh's dimensions are missing, or are not those that the call "
        "uses.",
        causes=(
            only_with(r"ascending", "The names must be in the mesh's own order."),
            "Give init_device_mesh one distinct name for each dimension, and use only those. A "
            "framework may leave out a dimension of size 1.",
        ),
        next="grep -rn mesh_dim_names <the script's folder>",
    ),
    KnownError(
        id="mesh-wrong-dimensions",
        signs=(
            "Found the DeviceMesh have ... dimensions",
            "expects a 1D or 2D DeviceMesh",
            "expects a 1D DeviceMesh",
            "only accepts a 1D DeviceMesh",
            "Only 1D device mesh is supported",
            "Only 1D mesh is supported",
            "Expected device_mesh to have ndim=",
            "placements must have the same length as device_mesh.ndim",
        ),
        meaning="The mesh has another number of dimensions than this call takes.",
        causes=(
            only_with(r"placements", "Give one placement for each dimension of the mesh."),
            'Pass the slice that is meant, such as mesh["tp"], or name the dimension in mesh_dim=.',
        ),
        next="grep -rn device_mesh <the script's folder>",
    ),
    KnownError(
        id="mesh-device-has-index",
        signs=("Device type with index is not supported",),
        meaning="A mesh takes a kind of device, and was given one device.",
        causes=('Pass "cuda", not "cuda:0".',),
        next="grep -rn device_mesh <the script's folder>",
    ),
    KnownError(
        id="mesh-not-given",
        signs=("No device mesh is currently active",),
        meaning="A call of DTensor was given no mesh.",
        causes=("Pass device_mesh=, or make the call inside `with mesh:`.",),
        next="grep -rn device_mesh <the script's folder>",
    ),
    KnownError(
        id="mesh-spec-does-not-fit",
        signs=(
            "Partition spec length ( ... should be equal to the input rank",
            "contains out of bound index into mesh_shape",
            "should appear at most once in partition_spec",
            "Axis name ... is not defined in the given mesh",
        ),
        meaning="mark_sharding's partition spec does not fit the tensor or the mesh.",
        causes=(
            "It needs an entry for each dimension of the tensor: None, or an axis of the mesh "
            "that no other entry has.",
        ),
        next="grep -rn mark_sharding <the script's folder>",
    ),
)
