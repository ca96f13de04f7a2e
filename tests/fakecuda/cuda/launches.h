// Launches of compiled CUDA kernels, which cannot run here. kernels.cpp has replaced aten's, so
// only that of torch.cuda._sleep should arrive.
#pragma once

#include <unistd.h>

#include <cstring>
#include <unordered_map>

#include "cuda/devices.h"
#include "cuda/state.h"

namespace fake::cuda {

constexpr long kCyclesPerMicrosecond = kClockKilohertz / 1000;

// What stands between <<< and >>>. Compiled code pushes it, and pops it again to launch.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};
thread_local Configuration configuration;

// By the address of the kernel's stub on the host. It is made at its first use, since libraries
// register their kernels as they load, which may be before this one is initialized.
auto& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

extern "C" void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

extern "C" void __cudaRegisterFunction(void** /*binary*/, const void* stub, char* /*function*/,
                                       const char* name) {
  kernel_names()[stub] = name;
}

DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaInitModule)
DOES_NOTHING(cudaFuncSetAttribute)

CUDA_API __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

CUDA_API __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

CUDA_API cudaLaunchKernel(const void* stub, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                          size_t /*shared_bytes*/, void* stream) {
  const auto found = kernel_names().find(stub);
  const char* name = found == kernel_names().end() ? "?" : found->second;
  if (strstr(name, "spin_kernel")) {
    const long cycles = *static_cast<long*>(arguments[0]);
    launch(stream, "sleep", {}, [cycles] { usleep(cycles / kCyclesPerMicrosecond); });
    return cudaSuccess;
  }
  if (setting("FAKECUDA_SKIP_LAUNCHES", 0)) return cudaSuccess;
  complain("MOCK", "cannot run the kernel %.300s", name);
  return fail(cudaErrorNoKernelImageForDevice);
}

// Code that CUDA 13 has compiled launches through these two.
CUDA_API __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

CUDA_API __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                            size_t shared_bytes, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // namespace fake::cuda
