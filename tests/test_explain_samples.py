"""A message for each known error. The samples are ours, in the form of real ones."""

import pytest

from distcompat import explain
from distcompat.cli import main

pytestmark = pytest.mark.stack_independent

NCCL = "gpu7:41:97 [2] misc/x.cc:1 NCCL WARN "
GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:1] "
CCL = "RuntimeError: oneCCL: x.cpp:1 f: EXCEPTION: "
NEURON = "2025-Mar-03 10:00:00.1 7:7 "
BARRIER = "Waiting in store based barrier to initialize process group for rank: 1 "

MESSAGES = {
    "nccl-watchdog-timeout": "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(",
    "nccl-shared-memory": f"{NCCL}Error while creating shared memory segment /dev/shm/nccl-a",
    "nccl-cuda-error": "RuntimeError: NCCL Error 1: unhandled cuda error",
    "nccl-out-of-memory": "DistBackendError: NCCL error in: x.cpp:1, unhandled cuda error\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
    "Cuda failure 2 'out of memory'",
    "nccl-duplicate-gpu": f"{NCCL}Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1",
    "nccl-ib-completion": f"{NCCL}NET/IB : Got completion from peer 192.0.2.1<1> with status=12",
    "nccl-ib-memory-lock": f"{NCCL}Call to ibv_reg_mr_iova2 failed with error 12",
    "nccl-ib-connect": f"{NCCL}Call to ibv_modify_qp failed with error No such device",
    "nccl-cannot-connect": f"{NCCL}socketStartConnect: Connect to 172.17.0.1<1> failed : timed out",
    "nccl-no-interface": f"{NCCL}Bootstrap : no socket interface found",
    "nccl-peer-ended": f"{NCCL}socketProgress: Connection closed by remote peer gpu8<1>",
    "nccl-warning": f"{NCCL}Something that no release has said yet",
    "nccl-fabric-warning": "NCCL INFO NET/Plugin : No plugin found\n"
    f"{NCCL}NET/OFI Something failed that no release has said yet",
    "nccl-ib-warning": f"{NCCL}NET/IB : Something that no release has said yet",
    "nccl-call-too-new": "RuntimeError: ProcessGroup nccldoes not support _reduce_scatter_base",
    "gloo-peer-ended": f"{GLOO}Connection closed by peer [192.0.2.1]:1",
    "gloo-cannot-connect": f"Gloo connectFullMesh failed with {GLOO}Connection closed by peer",
    "gloo-timeout": f"{GLOO}Timed out waiting 1800000ms for recv operation to complete",
    "gloo-size-mismatch": "what():  [enforce fail at pair.cc:1] op.preamble.length <= op.nbytes.",
    "store-unreachable": "DistNetworkError: The client socket has timed out after 1ms while trying",
    "store-ranks-missing": "torch.distributed.DistStoreError: Socket Timeout",
    "store-no-libuv": "use_libuv was requested but PyTorch was build without libuv support",
    "port-in-use": "RuntimeError: The server socket has failed to listen on any local network "
    "address. The server socket cannot be initialized on [::]:1 (errno: 97 - Address family not "
    "supported by protocol).",
    "rendezvous-variable-missing": "ValueError: environment variable RANK expected, but not set",
    "backend-not-built": "RuntimeError: Distributed package doesn\u2019t have NCCL built in",
    "no-backend-for-xpu-tensors": "RuntimeError: No backend type associated with device type xpu",
    "no-backend-for-device": "RuntimeError: No backend type associated with device type mps",
    "xpu-has-no-collectives": "NotImplementedError: The operator 'c10d::allreduce_' is not "
    "currently implemented for the XPU device.",
    "debug-wrapper-lacks-call": "Backend gloo does not support allgather_into_tensor_coalesced",
    "backend-lacks-collective": "RuntimeError: Backend gloo does not support alltoall_base",
    "backend-lacks-op": "ValueError: Cannot use ReduceOp.AVG with ACME",
    "backward-only-of-sum": "all_reduce backward only supports 'sum' reduction, got 'max'",
    "functional-avg-no-backward": "all_reduce backward only supports 'sum' reduction, got 'avg'",
    "distcompat-backend-swapped": "distcompat: This build of torch has no 'nccl', so it uses "
    "'gloo' instead.",
    "distcompat-device-not-chosen": "UnsupportedError: nccl has no backend for cpu tensors, and "
    "this rank has not chosen the cuda device through which distcompat would send them.",
    "oneccl-transport-failed": f"{CCL}init transport failed",
    "oneccl-worker-affinity": "|CCL_WARN| could not get local_idx/count from environment "
    f"variables\n{CCL}failed to start worker # 0",
    "oneccl-error": f"|CCL_WARN| could not get local_idx/count from environment variables\n{CCL}",
    "level-zero-out-of-memory": f"{CCL}ze error at zeX, code: ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    "level-zero-device-lost": "level_zero backend failed: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
    "neuron-no-efa-warning": f"{NEURON}CCOM WARN OFI plugin initNet() failed is EFA enabled?",
    "neuron-cores-unavailable": f"{NEURON}ERROR   NRT:nrt_init   Failed to initialize devices",
    "neuron-peer-ended": f"{NEURON}CCOM WARN RX, connection closed by remote peer",
    "xla-mixed-layouts": "HloModule has a mix of layout constrained and unconstrained AllReduce",
    "xla-collectives-under-spmd": "RET_CHECK failure (x.cc:1) hlo->operand_count() == split_count",
    "distcompat-member-absent": "MissingRanksError: Some member did not take part in distcompat's "
    "probe of nccl. A group's first collective waits for every member, even if it is async.",
    "distcompat-wrong-result": "WrongResultError: distcompat found a wrong result",
    "distcompat-no-fallback": "UnsupportedError: gloo on cpu cannot do all_reduce. The probe's "
    "verdict: refused (Cannot use ReduceOp.PREMUL_SUM with Gloo).",
    "xccl-no-premul-sum": "[rank3]: ValueError: Cannot use ReduceOp.PREMUL_SUM\n with XCCL",
    "ucc-needs-contiguous-tensors": "ProcessGroupUCC input tensor has to be contiguous",
    "oneccl-multinode-fsdp2-hang": "distcompat: Known fault oneccl-multinode-fsdp2-hang (xccl).",
    "store-host-ended": "The node 'a' has failed to shutdown the rendezvous 'b' due to an error of "
    "type RendezvousConnectionError.\nRuntimeError: Broken pipe\nRendezvousConnectionError: The "
    "connection to the C10d store has failed.",
    "gloo-no-address": "RuntimeError: makeUVDevice(): interface or hostname can't be empty",
    "gloo-ib-failed": "what():  [enforce fail at gloo/transport/ibverbs/pair.cc:1] 12 vs 0.",
    "cross-memory-attach-denied": "process_vm_readv(pid=7) returned -1: Operation not permitted",
    "neuron-graph-not-loaded": f"{NEURON}ERROR NRT:nrt_infodump Failure: NRT_FAILURE in nrt_load()",
    "nccl-shared-memory-missing": f"{NCCL}Error while attaching to shared memory segment x",
    "nccl-topology": f"{NCCL}Attribute vendor of node cpu not found",
    "nccl-bad-variable": f"{NCCL}No algorithm/protocol available for function Broadcast",
    "nccl-adapters-differ": f"{NCCL}Detected mixed local Net device counts across ranks (min 1)",
    "nccl-absent-warning": "UserWarning: a timeout for nccl, but NCCL support is not compiled",
    "gloo-builds-differ": "RuntimeError: [enforce fail at x/gloo/a.cc:1] sizeof(impl_) == "
    "bytes.size(). 8 vs 4",
    "framework-groups-not-initialized": "AssertionError: context parallel group is not initialized",
    "group-not-a-member": "ValueError: Rank 9 is out of range. Valid ranks are 0 to 3",
    "group-bad-arguments": "ValueError: Cannot specify both init_method and store.",
    "send-to-self": "ValueError: destination rank should not be the same as the rank of the "
    "current process.",
    "argument-is-not-a-tensor": "TypeError: Invalid function argument. Expected parameter `tensor` "
    "of type torch.Tensor but got <class 'int'> instead.",
    "ddp-unused-parameters": "RuntimeError: your LightningModule has parameters that were not used",
    "ddp-graph-changed": "RuntimeError: Expected to have finished reduction in the prior iteration "
    "because your training graph has changed in this iteration",
    "ddp-ranks-out-of-step": "RuntimeError: received invalid bucket_size, was abort called?",
    "ddp-hides-attribute": "AttributeError: 'DistributedDataParallel' object has no attribute 'x'",
    "ddp-nothing-to-train": "RuntimeError: DDP is not needed when a module doesn't have any "
    "parameter that requires a gradient.",
    "ddp-model-on-wrong-device": "ValueError: device_ids can only be None or contain a single "
    "element.",
    "ddp-lazy-parameters": "Modules with uninitialized parameters can't be used with DDP",
    "dtensor-lacks-op": "Operator aten.x.default does not have a sharding strategy registered.",
    "dtensor-in-plain-collective": "found no DeviceMesh from dtensor args for c10d.allreduce_!",
    "mesh-does-not-fit": "RuntimeError: world_size (6) is not divisible by 4",
    "model-does-not-divide": "ValueError: heads (14) must be divisible by tensor parallel size (4)",
    "fsdp-parameters-differ": "ValueError: Must flatten tensors with uniform dtype but got a and b",
    "fsdp-model-on-wrong-device": "Inconsistent compute device and `device_id` on rank",
    "checkpoint-does-not-fit": "RuntimeError: Missing key in checkpoint state_dict: head.bias.",
    "store-still-waiting": f"{BARRIER}(world_size=10, worker_count=9)",
    "rendezvous-etcd-failed": "RendezvousConnectionError: The connection to etcd has failed.",
    "xla-mesh-master-gone": "Failed to connect to client mesh master: host1:1",
    "rank-killed": "[rank: 1] Child process with PID 7 terminated with code -9. Forcefully "
    "terminating all other processes",
    "rank-crashed": "CalledProcessError: Command bin/python died with <Signals.SIGSEGV: 11>.",
    "fork-after-device": "RuntimeError: CUDA has been initialized before the `notebook_launcher`",
    "spawn-failed": "ValueError: bad value(s) in fds_to_keep",
    "launcher-summary": "Worker proc VllmWorker-3 died unexpectedly",
    "ray-worker-died": "ActorDiedError: The actor died unexpectedly before finishing this task.",
    "framework-too-few-gpus": "Error: No available node types can fulfill resource request {}",
    "custom-all-reduce-failed": "Failed: Cuda error custom_all_reduce.cuh:1 'invalid argument'",
    "vllm-waits-for-workers": "No available shared memory broadcast block found in 60 seconds.",
    "framework-memory-unbalanced": "RuntimeError: The memory capacity is unbalanced.",
    "framework-slurm-mismatch": "You set `devices=3` in Lightning, but the number of tasks differs",
    "framework-refuses-peer-access": "NotImplementedError: This series doesn't support faster "
    "communication broadband via P2P or IB.",
    "sharded-weight-not-gathered": "RuntimeError: 'weight' must be 2-D",
    "fsdp-called-out-of-order": "ValueError: expected to be in states [<TrainingState.IDLE: 1>]",
    "zero-ranks-differ": "RuntimeError: disagreement between rank0 and rank2: rank0: [1, 2]",
    "group-cannot-be-pickled": "TypeError: cannot pickle 'torch._C._distributed_c10d.Backend'",
    "nccl-unbatched-send": "Warning: An unbatched P2P op (send/recv) was called on this group",
    "framework-worker-timeout": "TimeoutError: RPC call to execute_model timed out.",
    "framework-needs-a-script": "Trainer(strategy='ddp') is not compatible with an interactive "
    "environment.",
    "device-kernel-crashed": "Some NCCL operations have failed or timed out. what(): CUDA error: "
    "device-side assert triggered",
    "nccl-ib-adapter-skipped": f"{NCCL}Call to ibv_open_device failed",
    "nccl-transport-failed": f"{NCCL}Failed to execute operation Setup from rank 1, retcode 2",
    "nccl-proxy-ended": f"{NCCL}Failed to execute operation Close from rank 1, retcode 3",
    "nccl-cuda-not-started": f"{NCCL}Cuda failure 3 'initialization error'",
    "store-too-many-ranks": f"{BARRIER}(world_size=9, worker_count=10)",
    "neuron-driver-missing": f"{NEURON}ERROR NRT:nrt_init Cannot determine Neuron Driver version",
    "neuron-used-after-fork": f"{NEURON}ERROR NRT:nrt_load Wrong state: NRT_STATE_CHILD",
    "neuron-compiler-failed": "RuntimeError: INTERNAL: neuronx-cc compilation failed.",
    "xla-runtime-started-early": "Cannot replicate if number of devices (1) is different from 4",
    "tpu-hosts-disagree": "Internal: Invalid system configuration: 2x2 host topology with 1 host",
    "backend-has-no-default": "don't know which communication backend to use for this accelerator",
    "tensors-do-not-fit": "ValueError: ProcessGroupGloo::scatter: Incorrect input list size 3.",
    "ddp-one-process-many-devices": "Model replicas must have an equal number of parameters.",
    "launcher-local-rank-option": "Error: No such option: --local_rank",
    "dtensor-meshes-differ": "ValueError: All operands in aten.stack must have the same mesh",
    "fsdp-some-parameters-frozen": "Must flatten tensors with uniform `requires_grad` when",
    "fsdp-parameters-not-materialized": "FSDP parameters should be materialized on CPU when",
    "fsdp-cannot-shard": "ValueError: fully_shard doesn't support scalar parameters.",
    "fsdp-layer-class-not-found": "Could not find the transformer layer class Block in the model.",
    "fsdp-model-changed": "AssertionError: FSDP assumes head.weight is in the state_dict but",
    "fsdp-inference-mode": "The `grad_fn` is needed to access the `AccumulateGrad` and",
    "long-tail": "  warning long-tail (not repaired)",
    "port-not-allowed": "The server socket has failed to bind to [::]:80 (errno: 13 - Permission "
    "denied).",
    "several-tensors-for-one-rank": "RuntimeError: Tensors must be on distinct GPU devices",
    "rendezvous-heartbeat-late": "The node 'a' has failed to send a keep-alive heartbeat to the "
    "rendezvous 'b' due to an error of type RendezvousTimeoutError.",
    "rendezvous-exit-barrier": "Error waiting on exit barrier. Elapsed: 300.1 seconds",
    "rendezvous-closed": "torch.distributed.elastic.rendezvous.api.RendezvousClosedError",
    "rendezvous-bad-option": "ValueError: Unsupported nproc_per_node value: ",
    "rendezvous-option-ignored": "node_rank is only used for static rdzv_backend.",
    "store-backlog-small": "Starting store with 9000 workers but somaxconn is 4096.",
    "nccl-topology-warning": f"{NCCL}Could not find a path for pattern 4, falling back",
    "nccl-kernel-does-not-fit": "cudaArch 1 ncclMaxSharedMem 9 exceeds device/fn maxSharedMem 8",
    "nccl-graph-capture": f"{NCCL}Cuda failure 'operation not permitted when stream is capturing'",
    "nccl-ib-merged-differently": f"{NCCL}NET/IB : Local mergedDev a has a different number of "
    "devices=2 as remote b 1",
    "backend-lacks-dtype": "RuntimeError: Unconvertible NCCL type Short",
    "nccl-not-ready": "RuntimeError: Unconvertible NCCL type",
    "too-many-open-files": f"Gloo connectFullMesh failed with {GLOO}socket: Too many open files",
    "neuron-graphs-differ": f"{NEURON}ERROR ENC:enc_check replica group signature mismatch",
    "neuron-execution-timeout": f"{NEURON}Failure: NRT_EXEC_HW_ERR_COLLECTIVES in nrt_execute()",
    "neuron-bad-input": f"{NEURON}ERROR NRT:nrt_infodump Failure: NRT_EXEC_BAD_INPUT",
    "neuron-runtime-not-running": f"{NEURON}ERROR NRT:nrt_unload Wrong state: NRT_STATE_CLOSED",
    "oneccl-mpi-failed": "oneCCL: atl_mpi_comm.cpp:1 f: EXCEPTION: failed to initialize ATL",
    "oneccl-duplicate-gpu": f"{CCL}oversubscription case is detected:",
    "oneccl-buffers-overlap": "Set CCL_CHECK_INPLACE_ALIASING=0 to disable this check.",
    "oneccl-only-send-in-batch": f"{CCL}allreduce - is not supported for group API.",
    "gloo-bad-memory": f"{GLOO}writev [192.0.2.1]:1: Bad address",
    "gloo-tls-failed": "RuntimeError: CAfile or CApath must be specified",
    "batch-malformed": "ValueError: All ops need to use the same group.",
    "rank-out-of-range": "ValueError: Invalid rank 4, rank should be in the interval [0, 3]",
    "collective-has-no-gradient": "UserWarning: c10d::allreduce_: an autograd kernel was not "
    "registered",
    "collective-not-waited": "there are still 2 unwaited collective calls.",
    "collective-found-nan": "RuntimeError: NaN found in input tensor.",
    "symmetric-memory-failed": "RuntimeError: detected allocations from overlapping devices",
    "ddp-gradient-unusable": "RuntimeError: Expected sparse gradient to be defined.",
    "ddp-hook-registered-twice": "register_builtin_comm_hook can only be called once.",
    "ddp-higher-order-gradients": "Using DistributedDataParallel with create_graph=True is not",
    "fsdp-applied-twice": "AssertionError: Each API can only be applied to a module once.",
    "fsdp-needs-the-root": "`clip_grad_norm_()` should only be called on the root FSDP instance",
    "fsdp-gradients-differ": "FSDP reduce-scatter expects uniform gradient dtype but got",
    "fsdp-ranks-differ": "RuntimeError: Forward order differs across ranks: rank 0 is",
    "fsdp-results-at-risk": "UserWarning: FSDP2-wrapped module (Block) returned a view tensor.",
    "fsdp-routine-warning": "UserWarning: FSDP is switching to use `NO_SHARD` instead",
    "sharded-storage-freed": 'File "fsdp/a.py"\nRuntimeError: out of bounds for storage of size 0',
    "mesh-dimension-unknown": "KeyError: Invalid mesh_dim_names ('tp',) specified.",
    "mesh-wrong-dimensions": "ValueError: Tensor Parallel only accepts a 1D DeviceMesh",
    "mesh-device-has-index": "Device type with index is not supported but got cuda:0.",
    "mesh-not-given": "RuntimeError: No device mesh is currently active!",
    "mesh-spec-does-not-fit": "Partition spec length (2) should be equal to the input rank (3).",
    "checkpoint-incomplete": "FileNotFoundError: No such file or directory: 'step9/.metadata'",
    "checkpoint-shards-do-not-fit": "ValueError: Failed to validate global plan",
    "checkpoint-optimizer-state": "Optimizer state has not been consolidated on this rank.",
    "checkpoint-failed": "CheckpointException: CheckpointException ranks:dict_keys([0, 1])",
    "dtensor-cannot-redistribute": "redistribute from S(0) to P not supported yet",
    "parallel-plan-does-not-fit": "ColwiseParallel currently only support nn.Linear and",
    "pipeline-shapes-differ": "PipeliningShapeError: Stage 0 has a shape mismatch",
    "pipeline-sizes-do-not-fit": "Pipeline group size 4 cannot be larger than number of stages 2",
    "device-none-visible": "RuntimeError: No CUDA GPUs are available",
    "device-driver-too-old": "RuntimeError: The NVIDIA driver on your system is too old",
    "rank-cannot-be-stopped": "Worker pid=7 stuck in uninterruptible sleep (D-state) for 9s",
    "xla-group-not-a-slice": "ValueError: Given slice isn't a range with evenly distributed steps",
    "nccl-watchdog-error": "watchdog thread terminated with exception: CUDA error: unknown error",
    "job-cancelled": "slurmstepd: error: *** STEP 1.0 ON a CANCELLED AT 2025-03-03T10:00:00 ***",
    "job-time-limit": "*** JOB 1 ON a CANCELLED AT 2025-03-03T10:00:00 DUE TO TIME LIMIT ***",
    "mpi-error": "Fatal error in PMPI_Allreduce: Other MPI error, error stack:",
    "devices-mixed": "Expected all tensors to be on the same device, but found cuda:0 and cuda:1!",
    "tpu-not-found": "OSError: Failed to get TPU metadata",
    "nccl-driver-lacks-functions": f"{NCCL}Retrieve cuMemMap failed with 0 status 1",
    "rccl-kernel-refused": "HIP failure 'the operation cannot be performed in the present state'",
    "gloo-send-past-buffer": "[enforce fail at gloo/transport/ibverbs/buffer.cc:1] "
    "offset + length <= size_. 8 vs 4",
    "backend-list-not-understood": '    assert x in known, f"Unknown c10d backend type {x}"\n'
    "AssertionError: Unknown c10d backend type CPU:GLOO,CUDA:NCCL",
    "group-lacks-method": "'torch._C._distributed_c10d.ProcessGroup' object has no attribute 'f'",
    "backend-takes-one-device": "MPI process group does not support multi-GPU collectives",
    "mpi-argument-refused": "*** An error occurred in MPI_Send\n*** MPI_ERR_RANK: invalid rank",
    "neuron-rank-in-no-group": f"{NEURON}ERROR ENC:enc_parse_replica_groups replica groups (0/2) "
    "does not have myself 5",
    "xla-first-replica-lost": "mesh_service.cc:1 : Failed to retrieve mesh configuration: closed",
    "xla-binding-refused": "TypeError: _xla_all_reduce(): incompatible function arguments.",
    "ddp-backward-not-expected": "RuntimeError: expect_autograd_hooks_ INTERNAL ASSERT FAILED at",
    "ddp-backward-lost-its-error": "static_graph=True\n"
    "SystemError: <method 'run_backward'> returned NULL without setting an error",
    "ddp-wrapped-before-amp": "Parallel wrappers should only be applied to the model(s) AFTER",
    "ddp-many-devices-warning": "UserWarning: Single-Process Multi-GPU is not the recommended mode",
    "dtensor-cannot-reshape": "RuntimeError: Cannot flatten unevenly sharded tensor: dimension 0",
    "dtensor-sharded-twice": "ValueError: Tensor dim 1 is already sharded on mesh dim 0,",
    "fsdp-freed-twice": "AssertionError: Expects storage to be allocated",
    "launcher-option-refused": "torchrun: error: unrecognized arguments: --local-rank=0",
    "spawn-cannot-pickle": "    ForkingPickler(file, protocol).dump(obj)\n"
    "AttributeError: Can't pickle local object 'main.<locals>.collate'",
    "rank-exited-with-usage": "failed (exitcode: 2) local_rank: 0 (pid: 7) of binary: python",
}


@pytest.mark.parametrize("id", MESSAGES)
def test_a_message_gets_its_cause_and_a_command(capsys, id):
    answers = explain.of_query(MESSAGES[id], explain.Stack("", {})).answers
    assert [(one.id, one.sure) for one in answers if one.line == answers[0].line] == [(id, True)]
    assert main(["explain", MESSAGES[id]]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert " Next " in output and " Cause" in output
