// Graph capture, what it forbids, and replay.
//
// A replay runs the captured tasks one after another, in the order of their capture. Graphs live
// for ever, so an executable graph is just the graph.
#pragma once

#include <utility>

#include "cuda/state.h"

namespace fake::cuda {

auto& open_captures = *new std::set<Graph*>;
thread_local int thread_capture_mode = cudaStreamCaptureModeGlobal;

// Whether the capture's mode and this thread's forbid this thread to wait for the device.
bool restricts_this_thread(const Graph* capture) {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture->mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture->thread == std::this_thread::get_id()) return true;
  return capture->mode == cudaStreamCaptureModeGlobal &&
         thread_capture_mode == cudaStreamCaptureModeGlobal;
}

// For a call that waits for the device: if a capture forbids it, complains and spoils that capture.
// `awaited` is the capture whose own work the call would wait for, which no mode allows.
bool capture_forbids(const char* call, const Graph* awaited) {
  for (Graph* capture : open_captures) {
    if (capture != awaited && !restricts_this_thread(capture)) continue;
    complain("CAPTURE", "%s is not allowed while a graph is captured", call);
    capture->is_spoilt = true;
    return true;
  }
  return false;
}

// Whether the stream that ends a capture comes after all launches of the capture's other streams.
bool has_joined_all(Stream* stream, const Graph* graph) {
  return std::ranges::all_of(graph->members, [&](Stream* member) {
    return std::max(stream->clock[member], host_clock[member]) >= member->ticks;
  });
}

CUDA_API cudaThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

CUDA_API cudaStreamBeginCapture(Stream* stream, int mode) {
  static long last_id = 0;
  Lock lock(mutex);
  last_id++;
  stream->capture = new Graph{
      .id = last_id, .mode = mode, .thread = std::this_thread::get_id(), .members = {stream}};
  open_captures.insert(stream->capture);
  return cudaSuccess;
}

CUDA_API cudaStreamEndCapture(Stream* stream, Graph** out) {
  Lock lock(mutex);
  Graph* graph = stream->capture;
  *out = graph;
  if (!graph) return fail(cudaErrorIllegalState);
  const bool is_joined = has_joined_all(stream, graph);
  for (Stream* member : graph->members) {
    member->capture = nullptr;
    merge(host_clock, member->clock);  // The captured work has not run, so it races with nothing.
  }
  graph->is_open = false;
  open_captures.erase(graph);
  if (!is_joined) complain("CAPTURE", "a stream has not been joined as the capture ends");
  if (graph->is_spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  return is_joined ? cudaSuccess : fail(cudaErrorStreamCaptureUnjoined);
}

CUDA_API cudaStreamGetCaptureInfo(Stream* stream, int* status, unsigned long long* id,
                                  Graph** out) {
  Lock lock(mutex);
  Graph* graph = is_default_stream(stream) ? nullptr : stream->capture;
  if (!graph) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
  }
  *status = graph->is_spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = graph->id;
  if (out) *out = graph;
  return cudaSuccess;
}

CUDA_API cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, unsigned long long* id,
                                     Graph** out) {
  return cudaStreamGetCaptureInfo(stream, status, id, out);
}

CUDA_API cudaStreamIsCapturing(Stream* stream, int* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr);
}

CUDA_API cudaGraphInstantiate(Graph** executable, Graph* graph) {
  *executable = graph;
  return cudaSuccess;
}

CUDA_API cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  return cudaGraphInstantiate(executable, graph);
}

CUDA_API cudaGraphGetNodes(Graph* graph, void* /*nodes*/, size_t* number) {
  *number = graph->nodes.size();
  return cudaSuccess;
}

CUDA_API cudaGraphLaunch(Graph* graph, Stream* stream) {
  launch(stream, "graph", {}, [graph] {
    for (const Task& node : graph->nodes) node();
  });
  return cudaSuccess;
}

CUDA_API cudaUserObjectCreate(void** out, void* object) {
  *out = object;
  return cudaSuccess;
}

DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
DOES_NOTHING(cudaGraphRetainUserObject)
DOES_NOTHING(cudaUserObjectRelease)

}  // namespace fake::cuda

bool fake::is_capturing(void* stream) {
  cuda::Lock lock(cuda::mutex);
  return !cuda::is_default_stream(stream) && static_cast<cuda::Stream*>(stream)->capture;
}
