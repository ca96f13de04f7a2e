// Streams, and the host's waits for them. Each stream runs its tasks in order on a thread of its
// own, so the host runs ahead as it does of a GPU.
#pragma once

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/races.h"
#include "cuda/state.h"

namespace fake::cuda {

auto& all_streams = *new std::vector<Stream*>;
auto& default_streams = *new std::map<int, Stream*>;  // By device.

Stream* new_stream() {
  need_context();
  all_streams.push_back(new Stream{.device = current_device, .id = int(all_streams.size())});
  return all_streams.back();
}

Stream* stream_of(void* handle) {
  if (!is_default_stream(handle)) return static_cast<Stream*>(handle);
  Stream*& stream = default_streams[current_device];
  if (!stream) stream = new_stream();
  return stream;
}

// The body of a stream's thread.
void serve(Stream* stream) {
  Lock lock(mutex);
  while (true) {
    stream->changed.wait(lock, [&] { return !stream->queue.empty(); });
    Task task = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    task();
    task = nullptr;  // Without the mutex, since what it holds may call CUDA as it is destroyed.
    lock.lock();
    stream->done++;
    stream->changed.notify_all();
  }
}

// Queues or captures the task. The thread starts only now, since torch makes many unused streams.
void push(Stream* stream, Task task) {
  if (stream->capture) {
    stream->capture->nodes.push_back(std::move(task));
    return;
  }
  stream->queue.push_back(std::move(task));
  stream->issued++;
  stream->changed.notify_all();
  if (!std::exchange(stream->has_thread, true)) std::thread(serve, stream).detach();
}

// Waits until the stream has run `ticket` tasks.
void await(Lock& lock, Stream* stream, long ticket) {
  stream->changed.wait(lock, [&] { return stream->done >= ticket; });
}

// Waits likewise, and tells the race checker that the host has seen all of `clock` finish. That is
// a copy, since other threads may launch more during the wait.
void synchronize(Lock& lock, Stream* stream, long ticket, Clock clock) {
  await(lock, stream, ticket);
  merge(host_clock, clock);
}

void synchronize(Lock& lock, Stream* stream) {
  synchronize(lock, stream, stream->issued, stream->clock);
}

void synchronize_device(Lock& lock) {
  const std::vector<Stream*> streams = all_streams;  // It may grow during a wait.
  for (Stream* stream : streams) {
    if (stream->device == current_device) synchronize(lock, stream);
  }
}

CUDA_API cudaStreamCreate(Stream** out) {
  Lock lock(mutex);
  *out = new_stream();
  return cudaSuccess;
}

CUDA_API cudaStreamCreateWithFlags(Stream** out) {
  return cudaStreamCreate(out);
}

CUDA_API cudaStreamCreateWithPriority(Stream** out) {
  return cudaStreamCreate(out);
}

CUDA_API cudaStreamGetPriority(Stream*, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

DOES_NOTHING(cudaStreamDestroy)

CUDA_API cudaStreamSynchronize(void* handle) {
  count("sync.stream");
  Lock lock(mutex);
  Stream* stream = stream_of(handle);
  if (stream->capture && capture_forbids("cudaStreamSynchronize", stream->capture)) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  synchronize(lock, stream);
  return cudaSuccess;
}

CUDA_API cudaStreamQuery(void* handle) {
  Lock lock(mutex);
  Stream* stream = stream_of(handle);
  if (stream->done < stream->issued) return cudaErrorNotReady;
  synchronize(lock, stream);
  return cudaSuccess;
}

CUDA_API cudaDeviceSynchronize() {
  count("sync.device");
  Lock lock(mutex);
  if (!open_captures.empty() && capture_forbids("cudaDeviceSynchronize", *open_captures.begin())) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  need_context();
  synchronize_device(lock);
  return cudaSuccess;
}

CUDA_API cudaLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  launch(stream, "host function", {}, [=] { function(data); });
  return cudaSuccess;
}

CUDA_API cudaStreamAddCallback(Stream* stream, void (*callback)(Stream*, cudaError_t, void*),
                               void* data) {
  launch(stream, "callback", {}, [=] { callback(stream, cudaSuccess, data); });
  return cudaSuccess;
}

}  // namespace fake::cuda

void fake::launch(void* handle, const char* name, const Accesses& accesses, Task task) {
  cuda::Lock lock(cuda::mutex);
  cuda::Stream* stream = cuda::stream_of(handle);
  cuda::check_launch(stream, name, accesses);
  if (task) cuda::push(stream, std::move(task));
}

bool fake::is_idle(void* handle) {
  cuda::Lock lock(cuda::mutex);
  const cuda::Stream* stream = cuda::stream_of(handle);
  return stream->done == stream->issued && !stream->capture;
}

void fake::drain(void* handle) {
  cuda::Lock lock(cuda::mutex);
  cuda::Stream* stream = cuda::stream_of(handle);
  cuda::await(lock, stream, stream->issued);
}
