// Making, splitting and ending communicators, and NCCL's other functions that launch nothing.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <set>
#include <thread>
#include <tuple>

#include "nccl/transport.h"
#include "nccl/types.h"

namespace fake::nccl {

constexpr int kNoColor = -1;  // NCCL_SPLIT_NOCOLOR
constexpr int kIdleCheckMicroseconds = 1000;

struct UniqueId {
  char text[128];
};

// The first fields of ncclConfig_t.
struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

// Connects the ranks. Like NCCL, it refuses two ranks on one device of one host.
Result join(Comm* comm) {
  if (const Result error = open_sockets(comm)) return error;
  char bus[32];
  cudaDeviceGetPCIBusId(bus, sizeof bus, comm->device);
  const char* host = getenv("NCCL_HOSTID");
  const size_t place = std::hash<std::string>()(std::string(bus) + (host ? host : ""));
  const std::vector<size_t> places = gather_on_host(comm, place);
  const bool is_shared = std::set(places.begin(), places.end()).size() < places.size();
  return is_shared ? refuse(InvalidUsage, "Duplicate GPU detected") : Success;
}

// Unless it `blocks`, the ranks connect in the background, and ncclCommGetAsyncError says when.
Result create(Comm** out, const std::string& id, int rank, int size, int device, bool blocks) {
  Comm* comm = new Comm{.id = id, .rank = rank, .size = size, .device = device};
  *out = comm;
  comm->sockets.assign(size, {kNoSocket, kNoSocket, kNoSocket});
  cudaEventCreateWithFlags(&comm->last_launch, cudaEventDisableTiming);
  if (blocks) {
    comm->state = join(comm);
    return comm->state;
  }
  comm->state = InProgress;
  comm->in_flight++;
  std::thread([comm] {
    comm->state = join(comm);
    comm->in_flight--;
  }).detach();
  return InProgress;
}

// The same on every rank, since all make a communicator's children in the same order.
std::string next_child_id(Comm* parent) {
  parent->children++;
  return parent->id + "/" + std::to_string(parent->children);
}

void await_idle(const Comm* comm) {
  while (comm->in_flight) usleep(kIdleCheckMicroseconds);
}

// Unless it `lets_finish` the calls in flight, they give up.
Result end(Comm* comm, bool lets_finish) {
  if (!comm) return Success;
  if (!lets_finish) comm->is_ended = true;
  await_idle(comm);
  comm->is_ended = true;
  close_sockets(comm);
  return Success;
}

NCCL_API ncclGetVersion(int* version) {
  *version = FAKE_NCCL_VERSION;
  return Success;
}

// ncclGetErrorString needs no stand-in: the real one works.
extern "C" const char* ncclGetLastError() {
  return last_error;
}

NCCL_API ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->text, sizeof id->text, "%d-%x", getpid(), std::random_device()());
  return Success;
}

NCCL_API ncclCommInitRankConfig(Comm** out, int size, UniqueId id, int rank, Config* config) {
  int device;
  cudaGetDevice(&device);
  count("nccl.comm.init");
  return create(out, id.text, rank, size, device, /*blocks=*/!config || config->blocking);
}

NCCL_API ncclCommInitRank(Comm** out, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}

NCCL_API ncclCommInitRankScalable(Comm** out, int size, int rank, int /*id_count*/, UniqueId* ids,
                                  Config* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

// The ranks of one color make a communicator, in the order of their keys and then their old ranks.
NCCL_API ncclCommSplit(Comm* parent, int color, int key, Comm** out) {
  struct Member {
    int color;
    int key;
    int rank;
  };
  std::vector<Member> members = gather_on_host(parent, Member{color, key, parent->rank});
  const std::string id = next_child_id(parent) + ":" + std::to_string(color);
  *out = nullptr;
  if (members.empty()) return RemoteError;
  if (color == kNoColor) return Success;
  std::erase_if(members, [&](const Member& member) { return member.color != color; });
  const int rank = std::ranges::count_if(members, [&](const Member& member) {
    return std::tie(member.key, member.rank) < std::tie(key, parent->rank);
  });
  count("nccl.comm.split");
  return create(out, id, rank, members.size(), parent->device, /*blocks=*/true);
}

NCCL_API ncclCommShrink(Comm* parent, int* gone, int gone_count, Comm** out) {
  const auto is_below = [&](int rank) { return rank < parent->rank; };
  const int rank = parent->rank - std::count_if(gone, gone + gone_count, is_below);
  const int size = parent->size - gone_count;
  count("nccl.comm.shrink");
  return create(out, next_child_id(parent), rank, size, parent->device, /*blocks=*/true);
}

NCCL_API ncclCommFinalize(Comm* comm) {
  await_idle(comm);
  return Success;
}

NCCL_API ncclCommDestroy(Comm* comm) {
  count("nccl.comm.destroy");
  return end(comm, /*lets_finish=*/true);
}

NCCL_API ncclCommAbort(Comm* comm) {
  count("nccl.comm.abort");
  return end(comm, /*lets_finish=*/false);
}

NCCL_API ncclCommRevoke(Comm* comm) {
  return end(comm, /*lets_finish=*/false);
}

NCCL_API ncclCommGetAsyncError(Comm* comm, Result* state) {
  *state = comm->state;
  return Success;
}

NCCL_API ncclCommCount(Comm* comm, int* size) {
  *size = comm->size;
  return Success;
}

NCCL_API ncclCommUserRank(Comm* comm, int* rank) {
  *rank = comm->rank;
  return Success;
}

NCCL_API ncclCommCuDevice(Comm* comm, int* device) {
  *device = comm->device;
  return Success;
}

NCCL_API ncclCommRegister(Comm*, void* at, size_t /*bytes*/, void** handle) {
  *handle = at;
  return Success;
}

NCCL_API ncclCommDeregister() {
  return Success;
}

NCCL_API ncclMemAlloc(void** out, size_t bytes) {
  return cudaMalloc(out, bytes) == cudaSuccess ? Success : CudaError;
}

NCCL_API ncclMemFree(void* at) {
  return cudaFree(at) == cudaSuccess ? Success : CudaError;
}

NCCL_API ncclRedOpCreatePreMulSum(int* op, void* scalar, int type, int is_on_host, Comm* comm) {
  Factor factor{.type = type, .on_device = is_on_host ? nullptr : scalar};
  if (is_on_host) memcpy(factor.value, scalar, kTypes[type].bytes);
  *op = PreMulSum + comm->factors.size();
  comm->factors.push_back(factor);
  return Success;
}

NCCL_API ncclRedOpDestroy() {
  return Success;
}

}  // namespace fake::nccl
