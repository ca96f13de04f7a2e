"""The rest of a message orders a known error's causes, and rules some out."""

import pytest

from distcompat import explain
from distcompat.explain import known

pytestmark = pytest.mark.stack_independent

NO_STACK = explain.Stack("", {})
FIRST_CAUSES = {
    "ncclSystemError: a call failed.\nLast error:\nUDS: something new": "after 'Last error:'",
    "ncclSystemError: a call failed.\nLast error:\n": "/dev/shm",
    "NCCL Error 1: unhandled cuda error": "no memory left",
    "unhandled cuda error\nLast error:\nCuda failure 1 'invalid argument'": "CUMEM",
    "ncclInvalidArgument: Invalid value for an argument.": "out of range",
    "Cuda failure 'CUDA driver is a stub library'": "stubs",
    "Cuda failure 'no kernel image is available'": "no code for this GPU",
    "Cuda failure 'no CUDA-capable device is detected'": "sees no GPU",
    "Failed to CUDA host alloc 8 bytes": "pin",
    "MNNVL is available but not working": "IMEX",
    "libnccl.so.2: cannot open shared object file": "missing",
    "Call to ibv_reg_mr failed with error Bad address": "GPUDirect",
    "Call to ibv_reg_mr failed with error Cannot allocate memory": "locked memory",
    "NET/IB : Got completion with error 4, opcode 0": "ACS",
    "NET/IB : Got completion with error 5, opcode 0": "failed already",
    "NET/IB : Got completion with error 12, opcode 0": "no route",
    "socketStartConnect: Connect to 192.0.2.1<1> failed : Connection refused": "had already ended",
    "socketStartConnect: Connect to 172.17.0.1<1> failed : Connection refused": "docker0",
    "RET_CHECK failure hlo->operand_count() == split_count": "use_spmd",
    "Application timeout caused pair closure": "earlier call",
    "Gloo connectFullMesh failed with Connection reset by peer": "Another rank ended",
    "Distributed package doesn't have MPI built in": "wheels leave it out",
    "cannot import name 'DTensor' from 'torch.distributed.tensor'": "newer or an older",
    "module 'torch.distributed' has no attribute 'ReduceOp'": "built without",
    "No device associated with the default pg, not safe to split": "had no device_id",
    "Invalid process group specified": "destroyed",
    "Rank 9 is out of range. Valid ranks are 0 to 3": "WORLD_SIZE",
    "output tensor must have the same type as input tensor": "dtype",
    "error: unrecognized arguments: --local_rank=0": "deepspeed",
    "error: unrecognized arguments: --local-rank=0": "From torch 2.0",
    "SignalException: Process 7 got signal: 15": "scheduler",
    "SignalException: Process 7 got signal: 1": "terminal",
    "There are not enough slots available in the system": "slots",
    "DDP expects same model across all ranks, but Rank 0 has 20 params": "different models",
    "DDP expects same model across all ranks, but Rank 0 has 0 params": "check itself",
    "FSDP needs a non-CPU accelerator device": "sees no accelerator",
    "Expected to have finished reduction in the prior iteration. Since "
    "`find_unused_parameters=True` is enabled": "An output",
    "failed (exitcode: -15) local_rank: 0": "told to stop",
    "No neuron device available": "driver",
    "Got a cached failed neff": "from the cache",
    "No module named 'torch_ccl'": "bindings",
    "Ran out of memory in memory space vmem": "blocks",
    "Failed to execute operation Connect from rank 1, retcode 2": "did not come up",
    "NCCL WARN Call to recv from 192.0.2.1<1> failed : Connection reset by peer\n"
    "Failed to execute operation Connect from rank 1, retcode 6": "ended first",
    "WARN Call to connect failed : No route to host\nunhandled system error": "interface",
    "infiniband efa_1: Failed to register mr [-12]": "EFA adapter",
    "makeUVDevice(): interface or hostname can't be empty": "blank",
    "[c10d] The client socket has failed to connect to [a]:1\n"
    "[W socket.cpp:1] [c10d] The IPv6 network addresses of (a, 1) cannot be retrieved": "look-up",
    "module 'torch._C' has no attribute '_c10d_init'": "built without",
    "ProcessGroupGloo::allgather: invalid tensor type (device=cpu), got (device=mps:0)": "mps",
    "backend for '1' does not support shrinking operations": "shrink_group",
    "MPI_ERR_COUNT: invalid count argument": "in parts",
    "Cannot unflatten unevenly sharded tensor: output dimension 2": "does not divide",
    "Rolled back to use the default process group for the reduce scatter": "fairscale",
    "error: unrecognized arguments: \N{EN DASH}local_rank=1": "deepspeed",
    "torchrun: error: unrecognized arguments: --rdzv-id=1": "underscores",
    "torchrun: error: the following arguments are required: training_script": "shell variable",
}


def causes(query):
    return explain.of_query(query, NO_STACK).answers[0].causes


@pytest.mark.parametrize("message", FIRST_CAUSES)
def test_the_first_cause_fits_the_message(message):
    assert FIRST_CAUSES[message] in causes(message)[0]


def test_a_cause_that_is_ruled_out_is_shown_only_for_the_id():
    assert "SIGHUP" not in " ".join(causes("SignalException: Process 7 got signal: 15"))
    assert "SIGHUP" in causes("launcher-signalled")[-1]


def test_another_ranks_line_is_not_the_reason():
    message = "[rank0]: ncclSystemError: a call failed.\n[rank1]: Last error: something new"
    assert "/dev/shm" in causes(message)[0]


def test_every_sign_leaves_a_cause():
    for error in known.ERRORS:
        for sign in error.signs:
            assert error.causes_of(sign)[0].endswith("."), error.id
