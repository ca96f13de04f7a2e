// The devices: which are visible, which is current, which have a context, and what they are like.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>

#include "cuda/state.h"

namespace fake::cuda {

constexpr int kDefaultDevices = 8;
constexpr int kMostDevices = 64;
constexpr int kDefaultCapability = 90;
constexpr size_t kDeviceBytes = size_t(80) << 30;
constexpr int kClockKilohertz = 1000000;
constexpr int kHighestPriority = -5;

thread_local int current_device = 0;
std::atomic<bool> has_context[kMostDevices];

int installed_devices() {
  return std::min<long>(setting("FAKECUDA_DEVICES", kDefaultDevices), kMostDevices);
}

// The machine's number for each device that this process sees. As in CUDA, the list in
// CUDA_VISIBLE_DEVICES ends at the first entry that is not a device.
std::vector<int> visible_devices() {
  std::vector<int> found;
  const int installed = installed_devices();
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) {
    for (int number = 0; number < installed; number++) found.push_back(number);
    return found;
  }
  while (*list) {
    char* end;
    const int number = strtol(list, &end, 10);
    if (end == list || number < 0 || number >= installed) break;
    found.push_back(number);
    list = *end == ',' ? end + 1 : end;
  }
  return found;
}

// The same for one device in every process, so that NCCL can tell when two ranks share it.
int bus_of(int device) {
  return visible_devices().at(device) + 1;
}

// Counts the current device's context at its first use. A real one costs about 500 MB, so one on
// the wrong device is a fault.
void need_context() {
  if (has_context[current_device].exchange(true)) return;
  count(("context.device" + std::to_string(current_device)).c_str());
}

// Loads kernels.cpp's library, once. It cannot be preloaded, since it needs torch. When torch first
// gets or sets the device, it is imported and has yet to run a kernel.
void load_kernels() {
  static std::once_flag once;
  std::call_once(once, [] {
    const char* path = getenv("FAKECUDA_KERNELS");
    if (path && *path && !dlopen(path, RTLD_NOW)) complain("MOCK", "%s", dlerror());
  });
}

CUDA_API cudaGetDeviceCount(int* number) {
  *number = visible_devices().size();
  return *number ? cudaSuccess : fail(cudaErrorNoDevice);
}

CUDA_API cudaGetDevice(int* device) {
  load_kernels();
  *device = current_device;
  return cudaSuccess;
}

// It makes a context, as it has since CUDA 12.
CUDA_API cudaSetDevice(int device) {
  if (device < 0 || device >= int(visible_devices().size())) return fail(cudaErrorInvalidDevice);
  load_kernels();
  current_device = device;
  need_context();
  return cudaSuccess;
}

// Roughly those of an H100.
CUDA_API cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "Fake GPU");
  properties->major = compute_capability() / 10;
  properties->minor = compute_capability() % 10;
  properties->pciBusID = bus_of(device);
  properties->uuid.bytes[sizeof properties->uuid.bytes - 1] = bus_of(device);
  properties->totalGlobalMem = kDeviceBytes;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->sharedMemPerBlock = 48 << 10;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  std::ranges::fill(properties->maxThreadsDim, 1024);
  std::ranges::fill(properties->maxGridSize, 65535);
  return cudaSuccess;
}

CUDA_API cudaGetDeviceProperties_v2(cudaDeviceProp* properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

CUDA_API cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", bus_of(device));
  return cudaSuccess;
}

CUDA_API cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute) {
  *value = attribute == cudaDevAttrClockRate ? kClockKilohertz : 0;
  return cudaSuccess;
}

CUDA_API cudaDeviceCanAccessPeer(int* can) {
  *can = false;
  return cudaSuccess;
}

CUDA_API cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = kHighestPriority;
  return cudaSuccess;
}

CUDA_API cudaDriverGetVersion(int* version) {
  *version = FAKE_CUDA_VERSION;
  return cudaSuccess;
}

CUDA_API cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

CUDA_API cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

CUDA_API cudaPeekAtLastError() {
  return last_error;
}

}  // namespace fake::cuda

int fake::compute_capability() {
  return setting("FAKECUDA_SM", cuda::kDefaultCapability);
}
