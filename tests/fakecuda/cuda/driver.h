// The few functions of the driver (libcuda) and of NVML that torch calls. Both use 0 for success,
// as the runtime does.
#pragma once

#include <dlfcn.h>

#include "cuda/devices.h"
#include "cuda/state.h"

namespace fake::cuda {

constexpr int kEntryPointFound = 0;

cudaError_t unsupported() {
  return cudaErrorNotSupported;
}

// Every function is found, since torch looks up many that it never calls. A missing one fails only
// when it is called.
CUDA_API cudaGetDriverEntryPoint(const char* name, void** out, unsigned long long /*flags*/,
                                 int* status) {
  void* function = dlsym(RTLD_DEFAULT, name);
  *out = function ? function : reinterpret_cast<void*>(unsupported);
  if (status) *status = kEntryPointFound;
  return cudaSuccess;
}

CUDA_API cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned /*version*/,
                                          unsigned long long flags, int* status) {
  return cudaGetDriverEntryPoint(name, out, flags, status);
}

CUDA_API cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context[device];
  return cudaSuccess;
}

// Callers only compare a context, so the address of the device's flag will do for one.
CUDA_API cuCtxGetCurrent(void** context) {
  *context = has_context[current_device] ? &has_context[current_device] : nullptr;
  return cudaSuccess;
}

CUDA_API cuDeviceGet(int* device, int index) {
  *device = index;
  return cudaSuccess;
}

CUDA_API cuDeviceGetAttribute(int* value) {
  *value = 0;
  return cudaSuccess;
}

CUDA_API cuGetErrorString(int /*error*/, const char** text) {
  *text = "not in the fake driver";
  return cudaSuccess;
}

// NVML ignores CUDA_VISIBLE_DEVICES.
CUDA_API nvmlDeviceGetCount_v2(int* number) {
  *number = installed_devices();
  return cudaSuccess;
}

DOES_NOTHING(nvmlInit)
DOES_NOTHING(nvmlInit_v2)

}  // namespace fake::cuda
