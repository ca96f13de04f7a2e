// What all parts of NCCL share. Its types are declared here because nccl.h needs headers of CUDA's
// compiler, so Result, Op and Type must keep the numbers that they have there.
#pragma once

#include <driver_types.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <string>
#include <vector>

#include "fake.h"

// A function of NCCL's, which takes the real one's place because this library is preloaded. It may
// leave out the last parameters if it ignores them.
#define NCCL_API extern "C" fake::nccl::Result

extern "C" {  // These are cuda.cpp's.
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device);
cudaError_t cudaMalloc(void** out, size_t bytes);
cudaError_t cudaFree(void* at);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, void* stream);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaStreamWaitEvent(void* stream, cudaEvent_t event, unsigned flags);
}

namespace fake::nccl {

// Whether the wheel's NCCL is this release or a later one.
constexpr bool is_at_least(int major, int minor, int patch = 0) {
  return FAKE_NCCL_VERSION >= major * 10000 + minor * 100 + patch;
}

enum Result {
  Success,
  CudaError,
  SystemError,
  InternalError,
  InvalidArgument,
  InvalidUsage,
  RemoteError,
  InProgress,
};

// The ops that a communicator makes for PreMulSum are numbered from PreMulSum on.
enum Op { Sum, Prod, Max, Min, Avg, PreMulSum };
constexpr const char* kOpNames[] = {"sum", "prod", "max", "min", "avg", "premulsum"};

enum Type { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2 };
struct TypeInfo {
  const char* name;
  size_t bytes;
};
constexpr TypeInfo kTypes[] = {
    {"int8", 1},    {"uint8", 1},   {"int32", 4},   {"uint32", 4},   {"int64", 8}, {"uint64", 8},
    {"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2}, {"e4m3", 1},  {"e5m2", 1},
};

constexpr bool is_float(int type) {
  return type >= F16;
}

constexpr bool is_fp8(int type) {
  return type == E4M3 || type == E5M2;
}

enum Kind { AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AlltoAll, Gather, Send, Recv };
constexpr const char* kKindNames[] = {
    "AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather",
    "AlltoAll",  "Gather", "Send",          "Recv",
};

// Each pair of ranks has a socket for each, so that one kind of traffic never holds up another.
enum Channel { Collectives, PointToPoint, Bootstrap };
constexpr int kChannels = 3;
constexpr int kNoSocket = -1;

// See faults.h.
enum class Fault { None, Wrong, Zeros, Sum, Stall, Slow, Error };

// What PreMulSum multiplies a rank's input by.
struct Factor {
  int type;
  alignas(double) char value[sizeof(double)];
  const void* on_device;  // If it is set, the value is read from there when the call runs.
};

// A communicator. It is never freed, so that a call after its end can be reported.
struct Comm {
  std::string id;  // The same on all of its ranks.
  int rank;
  int size;
  int device;
  int children = 0;                                 // How often it has been split or shrunk.
  std::vector<std::array<int, kChannels>> sockets;  // By peer and channel.
  std::vector<Factor> factors;                      // By op, from PreMulSum on.
  std::atomic<Result> state = Success;
  std::atomic<int> in_flight = 0;
  std::atomic<bool> is_ended = false;
  cudaEvent_t last_launch = nullptr;
};

// What the ranks of a call must agree on. It is sent ahead of the data.
struct Header {
  Kind kind;
  int type;
  int op;
  int root;      // For Send and Recv, the peer.
  size_t count;  // The elements of one part. A buffer holds one part, or one for each rank.

  bool operator==(const Header&) const = default;
};

struct Call : Header {
  const char* in;
  char* out;
  Comm* comm;
  void* stream;
  Factor factor = {};
  Fault fault = Fault::None;

  bool reduces() const { return kind == AllReduce || kind == Reduce || kind == ReduceScatter; }
  bool is_point_to_point() const { return kind == Send || kind == Recv; }
  bool ends_at_root() const { return kind == Reduce || kind == Gather; }
  bool scatters() const { return kind == ReduceScatter || kind == AlltoAll; }
  bool gathers() const { return kind == AllGather || kind == AlltoAll || kind == Gather; }
  size_t part_bytes() const { return count * kTypes[type].bytes; }

  // How much this rank reads.
  size_t in_bytes() const {
    if (kind == Recv || (kind == Broadcast && comm->rank != root)) return 0;
    return part_bytes() * (scatters() ? comm->size : 1);
  }

  // How much this rank writes.
  size_t out_bytes() const {
    if (kind == Send || (ends_at_root() && comm->rank != root)) return 0;
    return part_bytes() * (gathers() ? comm->size : 1);
  }

  // Whether data goes from one rank to the other, given that both take part.
  bool flows(int from, int to) const {
    if (kind == Broadcast) return from == root;
    return !ends_at_root() || to == root;
  }
};

char last_error[400];

// Keeps the reason for ncclGetLastError, and returns the result.
Result refuse(Result result, const char* reason) {
  snprintf(last_error, sizeof last_error, "%s", reason);
  return result;
}

}  // namespace fake::nccl
