"""The errors of calls that do not fit together."""

from distcompat.explain.known import commands
from distcompat.explain.known_error import (
    COLLECTIVE,
    KnownError,
    Role,
    first_with,
    not_with,
    only_with,
)

ERRORS = (
    KnownError(
        id="calls-differ",
        signs=(
            "Detected mismatch between collectives on ranks",
            "Collectives differ in the following aspects",
            "is running collective: ... , but Rank",
            "Cannot apply desired operation due to shape mismatches",
            "distcompat: calls-differ:",
            "MismatchError: calls-differ:",
        ),
        meaning="A checker found that the ranks are not making the same call.",
        causes=(
            "A branch, or a different number of batches, lets some ranks make a call that others "
            "skip. The message shows both calls.",
            first_with(
                r"shape mismatches|aspects: Tensor",
                "The tensors differ in shape or dtype between ranks. Pad them to one size.",
            ),
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="ranks-missed-barrier",
        signs=(
            "failed to pass monitoredBarrier",
            "successfully reached monitoredBarrier, but",
            "timed out in monitoredBarrier",
            "Monitored Barrier encountered error",
        ),
        role=Role.WAITING,
        meaning="Some ranks did not reach a monitored barrier. Rank 0's message names them.",
        causes=(
            "They have died, stalled or taken another branch. Read their logs.",
            "They were only slow. Raise the timeout.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="integer-avg",
        signs=("result type Float can't be cast to the desired output type",),
        beside=COLLECTIVE,
        meaning="A fraction was written to an integer tensor.",
        causes=(
            "In a collective: AVG on integers, which gloo and XCCL carry out as a sum and a "
            "division in place. Use SUM and divide, or reduce floats. distcompat repairs "
            "that.",
            "Elsewhere it has nothing to do with torch.distributed, as with integer labels in "
            "a loss. Convert the tensor with .float().",
        ),
        next=commands.REPAIRED,
    ),
    KnownError(
        id="op-has-no-meaning",
        signs=(
            "with non-integral dtype",
            "with boolean inputs",
            "it has no meaning",
            "does not support ... on complex tensors",
        ),
        patterns=(r"ReduceOp|RedOpType|Cannot reduce|all_reduce",),
        meaning="The op has no meaning for this dtype, on any backend.",
        causes=(
            "It is a bitwise op on floats, AVG on bools, PREMUL_SUM on integers, or an order "
            "of complex numbers. Convert the tensor, or use another op.",
        ),
        next="grep -rn ReduceOp <the script's folder>",
    ),
    KnownError(
        id="backward-only-of-sum",
        signs=(
            "backward only supports 'sum' reduction",
            "backward only supports 'sum' and",
            "backward only supports `sum`, ",
        ),
        meaning="This torch can differentiate a functional collective only for the ops that the "
        "message lists.",
        causes=(
            "The op is one such as MAX. If no gradient is needed, detach the tensor. Otherwise "
            "gather the tensors, and reduce them on each rank.",
        ),
        next=commands.VERSIONS,
    ),
    KnownError(
        id="tensors-do-not-fit",
        signs=(
            "output tensor size must be equal to world_size times",
            "input tensor must be the same size as output size times",
            "output tensor must have the same type as input tensor",
            "input tensor must be the same type as the output tensor",
            "Split sizes doesn't match total dim 0 size",
            "does not divide equally across group size",
            "Number of tensor splits not equal to group size",
            "invalid output tensor list at index",
            "ProcessGroupGloo:: ... invalid tensor",
            "ProcessGroupGloo:: ... requires a single-element",
            "ProcessGroupGloo:: ... Incorrect input list size",
            "ProcessGroupGloo:: ... Incorrect output list size",
            "ProcessGroupGloo:: ... requires empty",
            "ProcessGroupGloo:: ... requires non-empty",
            "Invalid usage of tensors with different dtypes",
            "Tensor list input to scatter/gather must match",
            "All tensor operands to scatter/gather must have the same",
            "must be specified on destination rank",
            "must NOT be specified on non-destination ranks",
            "must be specified on source rank",
            "must NOT be specified on non-source ranks",
            "of a group of ... . Inputs:",
            "ProcessGroupGloo:: ... takes a single tensor",
            "Must provide object_gather_list on dst rank",
            "source rank must provide non-None scatter_object_input_list",
            "Expected argument scatter_object_output_list to be a list",
            "must be specified on the destination rank",
            "Tensors must have identical type",
            "tensors are not equal in size or data type",
            "must be a multiple of group_size",
            "ProcessGroupGloo:: ... does not match world size",
            "ProcessGroupGloo:: ... invalid input tensor list",
            "ProcessGroupGloo:: ... invalid output size",
            "ProcessGroupGloo:: ... invalid size of output",
            "ProcessGroupGloo:: ... must all have the same",
            "ProcessGroupGloo:: ... must have the same",
            "ProcessGroupGloo:: ... output lists should be equal",
            "ProcessGroupNCCL:: ... invalid tensor",
            "ProcessGroupNCCL:: ... requires",
            "ProcessGroupNCCL:: ... Incorrect",
            "ProcessGroupXCCL:: ... invalid tensor",
            "ProcessGroupXCCL:: ... requires",
            "_oop must have the same number of elements",
            "requires every input_list element to have the same size",
        ),
        meaning="The tensors of one call do not fit each other, or the size of the group.",
        causes=(
            only_with(
                r"specified on|must provide|requires (?:non-)?empty|scatter_object_output",
                "A list that only the root may pass is missing there, or was passed elsewhere.",
            ),
            only_with(
                r"same type|different dtypes|tensor type|identical type",
                "They differ in dtype or device, as when an output is made with the defaults. Use "
                "torch.empty_like.",
            ),
            only_with(
                r"split sizes|tensor splits|divide equally|multiple of group",
                "The first dimension must be the sum of the split sizes, of which each member has "
                "one, or else a multiple of the group's size. Pad it, or correct them.",
            ),
            "An output or a list was sized for another group, or for another rank's input. It "
            "needs one part for each member, of the input's shape and dtype.",
            "The parts differ in size between ranks, as with a last batch. Pad them, or pass "
            "split sizes.",
        ),
        next=commands.COMPARE_CALLS,
    ),
    KnownError(
        id="batch-malformed",
        signs=(
            "Invalid p2p_op_list",
            "Invalid op. Expected op to be of type",
            "All ops need to use the same group",
            "ProcessGroup has non-empty op list at the start of coalescing",
            "Coalescing manager requires all collectives",
        ),
        meaning="A batch of calls is not in the form that torch takes.",
        causes=(
            not_with(
                r"coalescing",
                "batch_isend_irecv takes a list of P2POp, each made with dist.isend or "
                "dist.irecv, and all on one group.",
            ),
            only_with(
                r"coalescing",
                "A coalesced batch has calls of one kind, and cannot begin inside another, or "
                "after one that an error cut short.",
            ),
        ),
        next="grep -rnE 'P2POp|_coalescing_manager' <the script's folder>",
    ),
    KnownError(
        id="rank-out-of-range",
        signs=("Invalid rank ... rank should be in the interval",),
        meaning="DistributedSampler was given a rank that is not below its number of replicas.",
        causes=(
            "rank= is the global rank, and num_replicas= the size of a node or a subgroup. Take "
            "both from one group.",
            "The rank is -1, a default for when no launcher has started the script.",
        ),
        next="grep -rn DistributedSampler <the script's folder>",
    ),
    KnownError(
        id="collective-has-no-gradient",
        signs=("c10d:: ... an autograd kernel was not registered",),
        role=Role.WARNING,
        meaning="backward ran through a collective that autograd does not know. No gradient "
        "passes between the ranks there, so the results may be wrong.",
        causes=(
            "A tensor that requires a gradient was given to a plain collective. If that gradient "
            "matters, use the functional collectives or torch.distributed.nn. If not, as for a "
            "metric, detach the tensor.",
        ),
        next="grep -rnE 'all_reduce|all_gather|broadcast' <the script's folder>",
    ),
    KnownError(
        id="collective-not-waited",
        signs=("unwaited collective calls",),
        role=Role.WARNING,
        meaning="The process ended with functional collectives whose results were never waited "
        "for.",
        causes=(
            "The job failed in mid-step, or dropped a result. Call wait_tensor on each, before it "
            "is used.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="collective-found-nan",
        signs=("NaN found in input tensor",),
        meaning="torch's check for NaNs found one in a tensor that this rank was about to send.",
        causes=(
            "This rank computed it before the call, as when the loss overflows. "
            "torch.autograd.set_detect_anomaly(True) finds the operation.",
        ),
        next="env | grep NAN_CHECK",
    ),
    KnownError(
        id="symmetric-memory-failed",
        signs=(
            "detected allocations from overlapping devices",
            "ranks have mismatched NVLink clique_ids",
            "SymmetricMemory ... failed to import memory from rank",
        ),
        meaning="The ranks could not share their symmetric memory.",
        causes=(
            first_with(
                r"overlapping",
                "Two ranks have the same device index, since they never chose a device, or each "
                "sees only its own. Let all see the node's GPUs, and call torch.cuda.set_device.",
            ),
            "The GPUs cannot map each other's memory, as when the group spans nodes with no "
            "NVLink between.",
        ),
        next="nvidia-smi topo -m",
    ),
    KnownError(
        id="argument-is-not-a-tensor",
        signs=(
            "Invalid function argument. Expected parameter ... torch.Tensor",
            "Only nested list/tuple/dicts of objects that are valid for",
        ),
        meaning="A collective was given something else than the tensor, or list of tensors, that "
        "it takes.",
        causes=(
            "It is a number, a string, an array or None. Make a tensor of it, or use "
            "all_gather_object or broadcast_object_list.",
            "A tensor stands where a list of them belongs, or the reverse.",
        ),
        next=commands.WHOLE_LOG,
    ),
    KnownError(
        id="object-sizes-garbled",
        signs=(
            "Tried to allocate more than 1EB memory",
            "UnpicklingError: invalid load key",
            "EOFError: Ran out of input",
            "Storage size calculation overflowed",
            "Trying to create tensor with negative dimension",
        ),
        beside=r"_object_list|gather_object|_tensor_to_object",
        meaning="A size or a pickle that was read is nonsense.",
        causes=(
            "In all_gather_object or broadcast_object_list: another rank was in a different "
            "collective, or has not called torch.cuda.set_device.",
            "Elsewhere it has nothing to do with torch.distributed: a file is cut short, or a "
            "size is wrong.",
        ),
        next=commands.COMPARE_CALLS,
    ),
)
