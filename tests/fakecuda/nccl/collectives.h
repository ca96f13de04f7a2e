// The host's side of collectives, sends and receives: it checks the arguments, collects a group's
// calls, and launches them on their stream.
#pragma once

#include <algorithm>
#include <set>
#include <utility>

#include "nccl/exchange.h"
#include "nccl/faults.h"
#include "nccl/types.h"

namespace fake::nccl {

constexpr int kLastType = is_at_least(2, 24) ? E5M2 : BF16;
constexpr int kFirstCapabilityWithFp8 = 90;
constexpr int kNoRoot = 0;

// What lies between ncclGroupStart and ncclGroupEnd. A call outside them is a group of its own.
struct Group {
  int depth = 0;
  Result error = Success;
  std::vector<Call> calls;
};
thread_local Group group;

// Lists the memory that a call uses, and complains of any that is not on its communicator's device.
void add_accesses(Accesses& accesses, const Call& call) {
  const size_t factor_bytes = call.factor.on_device ? kTypes[call.type].bytes : 0;
  const bool only_sends = call.kind == Broadcast && call.in_bytes() && call.in == call.out;
  const Access used[] = {
      {.at = call.in, .bytes = call.in_bytes(), .writes = false},
      {.at = call.out, .bytes = call.out_bytes(), .writes = !only_sends},
      {.at = call.factor.on_device, .bytes = factor_bytes, .writes = false},
  };
  for (const Access& access : used) {
    if (!access.bytes) continue;
    accesses.push_back(access);
    const int device = device_of(access.at);
    if (device == call.comm->device) continue;
    complain("POINTER", "%s on device %d has memory of device %d", kKindNames[call.kind],
             call.comm->device, device);
  }
}

// Makes one stream wait for all that the other has been given so far.
void follow(void* later, void* earlier) {
  cudaEvent_t event;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  cudaEventRecord(event, earlier);
  cudaStreamWaitEvent(later, event, cudaEventWaitDefault);
  cudaEventDestroy(event);
}

// Launches the group as one task on its first call's stream, with which its other streams meet
// before and after. As in NCCL, a communicator's launches are in order whatever their streams.
Result launch_group() {
  const std::vector<Call> calls = std::exchange(group.calls, {});
  const Result error = std::exchange(group.error, Success);
  if (error || calls.empty()) return error;

  // A default stream means that of the communicator's device, whichever device is current.
  int callers_device;
  cudaGetDevice(&callers_device);
  const int device = calls.front().comm->device;
  if (device != callers_device) cudaSetDevice(device);

  void* stream = calls.front().stream;
  const bool is_captured = is_capturing(stream);
  Accesses accesses;
  std::set<void*> other_streams;
  std::set<Comm*> comms;
  for (const Call& call : calls) {
    add_accesses(accesses, call);
    if (call.stream != stream) other_streams.insert(call.stream);
    if (!is_captured) comms.insert(call.comm);  // A captured call runs later, if ever.
  }

  for (void* other : other_streams) follow(stream, other);
  for (Comm* comm : comms) {
    comm->in_flight++;
    cudaStreamWaitEvent(stream, comm->last_launch, cudaEventWaitDefault);
  }
  count("nccl.launches");
  launch(stream, kKindNames[calls.front().kind], accesses, [calls, comms] {
    Exchange(calls).run();
    for (Comm* comm : comms) comm->in_flight--;
  });
  for (Comm* comm : comms) cudaEventRecord(comm->last_launch, stream);
  for (void* other : other_streams) follow(other, stream);
  if (device != callers_device) cudaSetDevice(callers_device);
  return Success;
}

// Refuses what NCCL refuses.
Result check_arguments(const Call& call) {
  const Comm* comm = call.comm;
  if (!comm || comm->is_ended) {
    complain("USAGE", "%s on a communicator that has ended", kKindNames[call.kind]);
    return refuse(InvalidArgument, "corrupted comm object detected");
  }
  if (const Result state = comm->state) {
    return refuse(state == InProgress ? InvalidArgument : state, "the communicator is not ready");
  }
  if (call.type < 0 || call.type > kLastType) return refuse(InvalidArgument, "invalid type");
  if (call.root < 0 || call.root >= comm->size) return refuse(InvalidArgument, "invalid root");
  if (is_fp8(call.type) && call.reduces() && compute_capability() < kFirstCapabilityWithFp8) {
    return refuse(InvalidArgument, "FP8 reduction support begins with sm90 capable devices.");
  }
  if (call.op >= PreMulSum && comm->factors.at(call.op - PreMulSum).type != call.type) {
    return refuse(InvalidArgument, "the op was made for another type");
  }
  return Success;
}

Result submit(Call call) {
  if (const Result error = check_arguments(call)) {
    if (group.depth) group.error = error;  // Then none of the group's calls is launched.
    return error;
  }
  if (call.op >= PreMulSum) {
    call.factor = call.comm->factors[call.op - PreMulSum];
    call.op = PreMulSum;
  }
  call.fault = fault_for(call);
  if (!call.reduces()) {  // The ranks need only agree on the number of bytes.
    call.count = call.part_bytes();
    call.type = I8;
  }
  count((std::string("nccl.") + kKindNames[call.kind]).c_str());
  count("nccl.bytes", call.part_bytes());
  if (call.count || call.is_point_to_point()) group.calls.push_back(call);
  return group.depth ? Success : launch_group();
}

NCCL_API ncclGroupStart() {
  group.depth++;
  return Success;
}

NCCL_API ncclGroupEnd() {
  if (!group.depth) return refuse(InvalidUsage, "ncclGroupEnd: not in a group call.");
  group.depth--;
  return group.depth ? Success : launch_group();
}

NCCL_API ncclAllReduce(const char* in, char* out, size_t count, int type, int op, Comm* comm,
                       void* stream) {
  return submit({{AllReduce, type, op, kNoRoot, count}, in, out, comm, stream});
}

NCCL_API ncclReduce(const char* in, char* out, size_t count, int type, int op, int root, Comm* comm,
                    void* stream) {
  return submit({{Reduce, type, op, root, count}, in, out, comm, stream});
}

NCCL_API ncclReduceScatter(const char* in, char* out, size_t count, int type, int op, Comm* comm,
                           void* stream) {
  return submit({{ReduceScatter, type, op, kNoRoot, count}, in, out, comm, stream});
}

NCCL_API ncclBroadcast(const char* in, char* out, size_t count, int type, int root, Comm* comm,
                       void* stream) {
  return submit({{Broadcast, type, Sum, root, count}, in, out, comm, stream});
}

NCCL_API ncclBcast(char* at, size_t count, int type, int root, Comm* comm, void* stream) {
  return ncclBroadcast(at, at, count, type, root, comm, stream);
}

NCCL_API ncclAllGather(const char* in, char* out, size_t count, int type, Comm* comm,
                       void* stream) {
  return submit({{AllGather, type, Sum, kNoRoot, count}, in, out, comm, stream});
}

NCCL_API ncclAlltoAll(const char* in, char* out, size_t count, int type, Comm* comm, void* stream) {
  return submit({{AlltoAll, type, Sum, kNoRoot, count}, in, out, comm, stream});
}

NCCL_API ncclGather(const char* in, char* out, size_t count, int type, int root, Comm* comm,
                    void* stream) {
  return submit({{Gather, type, Sum, root, count}, in, out, comm, stream});
}

NCCL_API ncclSend(const char* in, size_t count, int type, int peer, Comm* comm, void* stream) {
  return submit({{Send, type, Sum, peer, count}, in, nullptr, comm, stream});
}

NCCL_API ncclRecv(char* out, size_t count, int type, int peer, Comm* comm, void* stream) {
  return submit({{Recv, type, Sum, peer, count}, nullptr, out, comm, stream});
}

// NCCL 2.31 adds forms such as ncclAllReduceConfig. Their extra argument only tunes the call.
#define WITH_CONFIG(name) extern "C" decltype(name) name##Config __attribute__((alias(#name)));
WITH_CONFIG(ncclAllReduce)
WITH_CONFIG(ncclReduce)
WITH_CONFIG(ncclReduceScatter)
WITH_CONFIG(ncclBroadcast)
WITH_CONFIG(ncclAllGather)
WITH_CONFIG(ncclAlltoAll)
WITH_CONFIG(ncclGather)

}  // namespace fake::nccl
