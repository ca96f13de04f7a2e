"""The errors of saving and loading a sharded model or optimizer."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import KnownError, Role

ERRORS = (
    KnownError(
        id="checkpoint-does-not-fit",
        signs=(
            "Missing key in checkpoint state_dict",
            "Size mismatch between saved ... and current",
            "MetadataIndex( ... mismatch sizes",
            "Missing optimizer state for parameter ... in checkpoint",
        ),
        meaning="A distributed checkpoint lacks a tensor that the job asks for, or has it in "
        "another shape.",
        causes=(
            "It was saved from another model, optimizer or release, or under other names. "
            "Compare the key in the message with the checkpoint's.",
            "The key is meant to be missing. Load with "
            "DefaultLoadPlanner(allow_partial_load=True).",
        ),
        next="python -m torch.distributed.checkpoint.format_utils dcp_to_torch <folder> <file>",
    ),
    KnownError(
        id="checkpoint-incomplete",
        signs=(
            "No such file or directory ... /.metadata",
            "No such file or directory ... .distcp",
            "AssertionError: metadata is None",
        ),
        meaning="A file of a distributed checkpoint is not there.",
        causes=(
            "The path is not the checkpoint's own folder, or the save never finished. .metadata "
            "is written last.",
            "Each node wrote to its own disk. Save to a file system that all share.",
        ),
        next="ls -la <the checkpoint's folder>",
    ),
    KnownError(
        id="checkpoint-shards-do-not-fit",
        signs=("Failed to validate global plan",),
        meaning="The shards that the ranks offered to save do not make up whole tensors.",
        causes=(
            "Ranks hold different tensors under one key, or a DTensor's shards overlap or leave "
            "gaps. The message, or a warning before it, names the key.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="checkpoint-optimizer-state",
        signs=("Optimizer state has not been consolidated on this rank",),
        meaning="ZeroRedundancyOptimizer was asked for its whole state on a rank that has only "
        "its share.",
        causes=(
            "Call consolidate_state_dict(to=0) on all ranks, and then state_dict() on rank 0 "
            "alone.",
        ),
        next="grep -rn state_dict <the script's folder>",
    ),
    KnownError(
        id="checkpoint-failed",
        signs=("CheckpointException ranks:",),
        role=Role.SUMMARY,
        meaning="Saving or loading a distributed checkpoint failed on the ranks that the message "
        "lists. All ranks raise this.",
        causes=("Each of those ranks' own traceback follows, and ends with the reason.",),
        next=commands.WHOLE_LOG,
    ),
)
