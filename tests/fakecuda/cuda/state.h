// The objects behind CUDA's handles, and what all parts of the runtime share.
//
// Containers at namespace scope are made with `new` and never destroyed, here and in the other
// parts, because the streams' threads outlive main().
#pragma once

#include <driver_types.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "fake.h"

// A function of CUDA's, which takes the real one's place because this library is preloaded. It may
// leave out the last parameters if it ignores them, which x86-64's calling convention allows.
#define CUDA_API extern "C" cudaError_t

// A function of CUDA's that only has to succeed.
#define DOES_NOTHING(name) \
  CUDA_API name() { return cudaSuccess; }

namespace fake::cuda {

using Stream = CUstream_st;
using Event = CUevent_st;
using Graph = CUgraph_st;
using Lock = std::unique_lock<std::mutex>;
using Time = std::chrono::steady_clock::time_point;

// A vector clock: for each stream, the tick of its last launch that is known to come before.
using Clock = std::map<Stream*, long>;

}  // namespace fake::cuda

// A queue of tasks, with a thread that runs them.
struct CUstream_st {
  int device;
  int id;
  std::deque<fake::Task> queue;
  long issued = 0;  // How many tasks have been queued.
  long done = 0;    // How many of them have run.
  bool has_thread = false;
  std::condition_variable changed;
  long ticks = 0;  // How many launches the race checker has seen.
  fake::cuda::Clock clock;
  CUgraph_st* capture = nullptr;  // While it is set, tasks go there instead of to the queue.
};

// The point in a stream at which the event was last recorded.
struct CUevent_st {
  unsigned flags;
  CUstream_st* stream = nullptr;
  long ticket = 0;  // It has happened once the stream has run so many tasks.
  fake::cuda::Clock clock;
  CUgraph_st* capture = nullptr;
  std::shared_ptr<fake::cuda::Time> time;
};

// A capture, and afterwards the graph that it has made.
struct CUgraph_st {
  long id;
  int mode;
  std::thread::id thread;
  std::set<CUstream_st*> members;
  std::vector<fake::Task> nodes;
  bool is_open = true;
  bool is_spoilt = false;
};

namespace fake::cuda {

// Guards streams, events, graphs, memory and clocks. Functions that are neither CUDA's nor in
// fake.h expect their caller to hold it, unless they use none of these.
std::mutex mutex;

// What the host has seen finish. All threads share it, so what they order with a lock is no race.
Clock& host_clock = *new Clock;

thread_local cudaError_t last_error = cudaSuccess;

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) {
    into[stream] = std::max(into[stream], tick);
  }
}

// Whether the handle is null, cudaStreamLegacy or cudaStreamPerThread. All mean the same here.
bool is_default_stream(const void* handle) {
  return handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
}

}  // namespace fake::cuda
