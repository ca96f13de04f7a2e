// Events. A wait for one both holds the waiting stream back and tells the race checker the order.
#pragma once

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/state.h"
#include "cuda/streams.h"

namespace fake::cuda {

bool has_happened(const Event* event) {
  return event->stream->done >= event->ticket;
}

// Draws a stream into the capture in which the event was recorded.
cudaError_t join_capture(void* handle, Graph* capture) {
  if (!capture->is_open) {
    complain("CAPTURE", "a wait for an event of a capture that has ended");
    return fail(cudaErrorInvalidValue);
  }
  if (is_default_stream(handle)) {
    capture->is_spoilt = true;
    return fail(cudaErrorStreamCaptureImplicit);
  }
  Stream* stream = stream_of(handle);
  stream->capture = capture;
  capture->members.insert(stream);
  return cudaSuccess;
}

// The host asks about the event. Once it has happened, the host has seen all before it finish.
cudaError_t ask_event(Lock& lock, const Event* event, const char* call, bool waits) {
  if (capture_forbids(call, event->capture)) {
    return fail(event->capture ? cudaErrorCapturedEvent : cudaErrorStreamCaptureUnsupported);
  }
  if (event->capture) {
    complain("CAPTURE", "%s on an event of a capture that has ended", call);
    return fail(cudaErrorInvalidValue);
  }
  if (!event->stream) return cudaSuccess;  // It was never recorded.
  if (!waits && !has_happened(event)) return cudaErrorNotReady;
  synchronize(lock, event->stream, event->ticket, event->clock);
  return cudaSuccess;
}

CUDA_API cudaEventCreateWithFlags(Event** out, unsigned flags) {
  need_context();
  *out = new Event{.flags = flags};
  return cudaSuccess;
}

CUDA_API cudaEventCreate(Event** out) {
  return cudaEventCreateWithFlags(out, cudaEventDefault);
}

CUDA_API cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

CUDA_API cudaEventRecord(Event* event, void* handle) {
  Lock lock(mutex);
  Stream* stream = stream_of(handle);
  if (!(event->flags & cudaEventDisableTiming)) {
    event->time = std::make_shared<Time>();
    push(stream, [time = event->time] { *time = Time::clock::now(); });
  }
  event->stream = stream;
  event->ticket = stream->issued;
  event->clock = stream->clock;
  event->capture = stream->capture;
  return cudaSuccess;
}

CUDA_API cudaEventRecordWithFlags(Event* event, void* handle) {
  return cudaEventRecord(event, handle);
}

CUDA_API cudaStreamWaitEvent(void* handle, Event* event, unsigned flags) {
  Lock lock(mutex);
  Stream* stream = stream_of(handle);
  if (!event->stream) return cudaSuccess;  // It was never recorded.
  if (event->capture) {
    if (const cudaError_t error = join_capture(handle, event->capture)) return error;
  } else if (stream->capture && !(flags & cudaEventWaitExternal)) {
    complain("CAPTURE", "a captured stream waits for an event from before the capture");
    stream->capture->is_spoilt = true;
    return fail(cudaErrorStreamCaptureIsolation);
  } else if (event->stream != stream && !has_happened(event)) {
    push(stream, [other = event->stream, ticket = event->ticket] {
      Lock lock(mutex);
      await(lock, other, ticket);
    });
  }
  merge(stream->clock, event->clock);
  return cudaSuccess;
}

CUDA_API cudaEventQuery(Event* event) {
  Lock lock(mutex);
  return ask_event(lock, event, "cudaEventQuery", /*waits=*/false);
}

CUDA_API cudaEventSynchronize(Event* event) {
  count("sync.event");
  Lock lock(mutex);
  return ask_event(lock, event, "cudaEventSynchronize", /*waits=*/true);
}

CUDA_API cudaEventElapsedTime(float* milliseconds, Event* from, Event* to) {
  if (!from->time || !to->time) return fail(cudaErrorInvalidResourceHandle);
  if (cudaEventQuery(from) || cudaEventQuery(to)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*to->time - *from->time).count();
  return cudaSuccess;
}

}  // namespace fake::cuda
