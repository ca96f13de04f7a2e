// Allocations, copies and fills. Device memory is host memory, so that CPU kernels can run on it.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <string>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/state.h"
#include "cuda/streams.h"

namespace fake::cuda {

constexpr size_t kLargestAllocation = size_t(8) << 30;

// The start of new memory is filled with garbage, so that a read of unwritten memory shows. The
// rest is left alone, so that it costs nothing until it is used.
constexpr int kGarbage = 0x5b;
constexpr size_t kGarbageBytes = size_t(2) << 20;

// What CUDA gives as the device of memory that it does not know.
constexpr int kInvalidDevice = -2;

struct Block {
  size_t bytes;
  int device;  // kHost for pinned memory.
};
auto& blocks = *new std::map<const char*, Block>;

// The allocation that the address is in, or null if it is the host's pageable memory.
const Block* block_of(const void* at) {
  const auto next = blocks.upper_bound(static_cast<const char*>(at));
  if (next == blocks.begin()) return nullptr;
  const auto& [start, block] = *std::prev(next);
  return at < start + block.bytes ? &block : nullptr;
}

cudaError_t allocate(void** out, size_t bytes, int device) {
  if (bytes > kLargestAllocation) return fail(cudaErrorMemoryAllocation);
  const size_t mapped = bytes + 1;  // An empty allocation needs an address too.
  void* at = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (at == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  memset(at, kGarbage, std::min(bytes, kGarbageBytes));
  need_context();
  blocks[static_cast<char*>(at)] = Block{mapped, device};
  *out = at;
  return cudaSuccess;
}

CUDA_API cudaMalloc(void** out, size_t bytes) {
  count("cudaMalloc");
  count("cudaMalloc.bytes", bytes);
  Lock lock(mutex);
  return allocate(out, bytes, current_device);
}

CUDA_API cudaHostAlloc(void** out, size_t bytes) {
  count("cudaHostAlloc");
  Lock lock(mutex);
  return allocate(out, bytes, kHost);
}

CUDA_API cudaMallocHost(void** out, size_t bytes) {
  return cudaHostAlloc(out, bytes);
}

// It waits for the device, as the real one does.
CUDA_API cudaFree(void* at) {
  Lock lock(mutex);
  need_context();
  if (!at) return cudaSuccess;
  count("cudaFree");
  synchronize_device(lock);
  if (auto entry = blocks.extract(static_cast<char*>(at))) munmap(at, entry.mapped().bytes);
  return cudaSuccess;
}

CUDA_API cudaFreeHost(void* at) {
  return cudaFree(at);
}

DOES_NOTHING(cudaHostRegister)
DOES_NOTHING(cudaHostUnregister)

CUDA_API cudaMemGetInfo(size_t* free, size_t* total) {
  need_context();
  *free = kDeviceBytes;
  *total = kDeviceBytes;
  return cudaSuccess;
}

CUDA_API cudaPointerGetAttributes(cudaPointerAttributes* out, void* at) {
  Lock lock(mutex);
  const Block* block = block_of(at);
  if (!block) {
    out->type = cudaMemoryTypeUnregistered;
    out->device = kInvalidDevice;
  } else if (block->device == kHost) {
    out->type = cudaMemoryTypeHost;
    out->device = 0;
  } else {
    out->type = cudaMemoryTypeDevice;
    out->device = block->device;
  }
  out->devicePointer = at;
  out->hostPointer = at;
  return cudaSuccess;
}

CUDA_API cudaMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/, void* handle) {
  count("memcpy");
  Lock lock(mutex);
  const bool is_to_pageable = !block_of(to);
  const bool is_from_pageable = !block_of(from);
  lock.unlock();
  Accesses accesses;
  if (!is_to_pageable) accesses.push_back({.at = to, .bytes = bytes, .writes = true});
  if (!is_from_pageable) accesses.push_back({.at = from, .bytes = bytes, .writes = false});

  if (is_from_pageable) {  // The driver takes a copy at once, so the caller may free the source.
    std::string copy(static_cast<const char*>(from), bytes);
    launch(handle, "memcpy", accesses,
           [to, copy = std::move(copy)] { memcpy(to, copy.data(), copy.size()); });
  } else if (is_to_pageable) {  // This blocks the host, whatever the function's name says.
    launch(handle, "memcpy", accesses, nullptr);
    count("sync.pageable_copy");
    lock.lock();
    Stream* stream = stream_of(handle);
    if (stream->capture && capture_forbids("a copy to pageable memory", stream->capture)) {
      return fail(cudaErrorStreamCaptureUnsupported);
    }
    synchronize(lock, stream);
    memcpy(to, from, bytes);
  } else {
    launch(handle, "memcpy", accesses, [=] { memmove(to, from, bytes); });
  }
  return cudaSuccess;
}

CUDA_API cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

CUDA_API cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                             size_t bytes, void* handle) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle);
}

CUDA_API cudaMemsetAsync(void* at, int value, size_t bytes, void* handle) {
  const Access access{.at = at, .bytes = bytes, .writes = true};
  launch(handle, "memset", {access}, [=] { memset(at, value, bytes); });
  return cudaSuccess;
}

CUDA_API cudaMemset(void* at, int value, size_t bytes) {
  return cudaMemsetAsync(at, value, bytes, nullptr);
}

}  // namespace fake::cuda

int fake::device_of(const void* at) {
  cuda::Lock lock(cuda::mutex);
  const cuda::Block* block = cuda::block_of(at);
  return block ? block->device : kHost;
}
