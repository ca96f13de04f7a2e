// The one kernel that stands in for all of aten's CUDA kernels. It runs the op's CPU kernel on the
// same memory, in the order of the current stream.
//
// On an idle stream the op runs at once. On a busy one it is queued, so that the host runs ahead.
// The caller then needs the results' shapes before the inputs are ready, and a rehearsal on zeros
// gives them.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/DeviceGuard.h>

#include <set>

#include "aten/tensors.h"
#include "fake.h"

// These are declared here because their headers need those of CUDA's compiler.
struct CUstream_st;
namespace c10::cuda {
struct CUDAStream {
  Stream wrapped;
  CUstream_st* stream() const;
};
CUDAStream getCurrentCUDAStream(DeviceIndex device);
}  // namespace c10::cuda
extern "C" int cudaStreamSynchronize(void* stream);

namespace fake::aten {

using torch::jit::Stack;
using Names = std::set<std::string>;

constexpr std::string_view kPrefix = "aten::";

// Ops whose results' shapes or values the host needs, so that they wait for the stream on a GPU.
const Names kWaitForStream = {
    "equal",      "nonzero",            "masked_select", "_unique",           "_unique2",
    "unique_dim", "unique_consecutive", "bincount",      "repeat_interleave",
};

// Ops that take CPU tensors among CUDA ones. Any op takes those of no dimensions.
const Names kTakeCpuTensors = {
    "index", "_index_put_impl_", "_foreach_addcdiv_", "_foreach_addcmul_", "_foreach_copy_",
};

constexpr uint64_t kOffsetPerDraw = 4;  // CUDA's generator takes only multiples of this.
constexpr uint64_t kSeedSpread = 1000003;

// The op's name without "aten::". It lives as long as the op.
const char* name_of(const c10::OperatorHandle& op) {
  return op.schema().name().c_str() + kPrefix.size();
}

// The device that the op runs on. As on a GPU, its tensors must not be on several.
at::Device common_device(const char* name, const Stack& arguments) {
  at::Device device = at::kCPU;
  for (const IValue& value : arguments) {
    if (device.is_cpu() && value.isDevice()) device = value.toDevice();
    for (const Tensor& tensor : tensors_in(value)) {
      if (device.is_cpu() && tensor.is_cuda()) device = tensor.device();
    }
  }
  for (const IValue& value : arguments) {
    for (const Tensor& tensor : tensors_in(value)) {
      const bool may_be_on_cpu = tensor.dim() == 0 || kTakeCpuTensors.count(name);
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_cpu),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), "! (", name, ")");
    }
  }
  return device;
}

// Takes the arguments and returns the results. The layers above the kernel have had their turn.
Stack run_on_cpu(const c10::OperatorHandle& op, Stack stack) {
  c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks);
  op.callBoxed(stack);
  return stack;
}

// Copies the CPU kernel's results to their places on the device, which have the same layouts.
void deliver(const Stack& results, const Stack& places) {
  for (size_t i = 0; i < places.size(); i++) {
    const std::vector<Tensor> from = tensors_in(results[i]);
    const std::vector<Tensor> to = tensors_in(places[i]);
    for (size_t k = 0; k < to.size(); k++) {
      if (to[k].numel()) memcpy(to[k].data_ptr(), from[k].data_ptr(), extent(to[k]));
    }
  }
}

// One call of an op.
class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, Stack arguments)
      : op(op),
        name(name_of(op)),
        given(std::move(arguments)),
        device(common_device(name, given)),
        guard(device),
        stream(c10::cuda::getCurrentCUDAStream(device.index()).stream()) {}

  // Pushes the op's results on the stack.
  void run(Stack& stack) {
    if (kWaitForStream.count(name)) {
      TORCH_CHECK(cudaStreamSynchronize(stream) == 0,
                  "CUDA error: operation not permitted when stream is capturing");
    }
    replace_devices_and_generators();
    run_or_rehearse();
    update_arguments();
    const Stack places = push_results(stack);
    count("kernels");
    if (is_queued) {
      launch(stream, name, accesses, queued_task(places));
    } else {
      deliver(results, places);
      launch(stream, name, accesses, nullptr);
    }
  }

 private:
  const c10::Argument& declared(size_t index) const { return op.schema().arguments()[index]; }

  bool is_written(size_t index) const {
    const c10::AliasInfo* alias = declared(index).alias_info();
    return alias && alias->isWrite();
  }

  void replace_devices_and_generators() {
    for (size_t i = 0; i < given.size(); i++) {
      if (given[i].isDevice()) given[i] = at::Device(at::kCPU);
      if (declared(i).name() == "generator") given[i] = cpu_generator(given[i]);
    }
  }

  // It is seeded from the CUDA generator's state, and that advances, so that seeding it, saving it
  // and restoring it all work. A capture allows no look at the offset.
  at::Generator cpu_generator(const IValue& argument) const {
    at::Generator cuda =
        argument.isNone() ? at::globalContext().defaultGenerator(device) : argument.toGenerator();
    uint64_t offset = 0;
    if (!is_capturing(stream)) {
      offset = cuda.get_offset();
      cuda.set_offset(offset + kOffsetPerDraw);
    }
    return at::detail::createCPUGenerator(cuda.current_seed() * kSeedSpread + offset);
  }

  // What is on the host is copied, since a real launch reads it at once.
  Stack cpu_arguments(Contents contents) const {
    const auto convert = [&](const Tensor& tensor) {
      if (tensor.is_cuda()) return on_cpu(tensor, contents);
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    };
    Stack arguments;
    for (const IValue& value : given) {
      arguments.push_back(value.isGenerator() ? IValue(value.toGenerator().clone())
                                              : map_tensors(value, convert));
    }
    return arguments;
  }

  void run_or_rehearse() {
    is_queued = !is_idle(stream);
    if (is_queued) {
      used = cpu_arguments(Contents::Zeros);
      try {
        results = run_on_cpu(op, used);
        return;
      } catch (const c10::Error&) {  // The zeros may be to blame, so wait for the real values.
        if (is_capturing(stream)) throw;
      }
      drain(stream);
      is_queued = false;
    }
    used = cpu_arguments(Contents::SameMemory);
    results = run_on_cpu(op, used);
  }

  // Lists the arguments' accesses, and catches up with an out= that the CPU kernel has resized.
  void update_arguments() {
    for (size_t i = 0; i < given.size(); i++) {
      const std::vector<Tensor> own = tensors_in(given[i]);
      const std::vector<Tensor> cpu = tensors_in(used[i]);
      for (size_t k = 0; k < own.size(); k++) {
        if (is_written(i)) {
          if (own[k].sizes() != cpu[k].sizes()) own[k].resize_(cpu[k].sizes());
          if (!is_queued && own[k].data_ptr() != cpu[k].data_ptr()) on_cpu(own[k]).copy_(cpu[k]);
        }
        add_accesses(accesses, own[k], is_written(i));
      }
    }
  }

  // The argument that an in-place or out= op returns.
  IValue written_argument(const c10::AliasInfo& alias) const {
    for (size_t i = 0; i < given.size(); i++) {
      if (is_written(i) && *declared(i).alias_info() == alias) return given[i];
    }
    return {};
  }

  // Allocates new results on the device. Returns CPU tensors on their memory, for deliver().
  Stack push_results(Stack& stack) {
    Stack places(results.size());
    for (size_t i = 0; i < results.size(); i++) {
      if (const c10::AliasInfo* alias = op.schema().returns()[i].alias_info()) {
        stack.push_back(written_argument(*alias));
        continue;
      }
      stack.push_back(map_tensors(results[i], [&](const Tensor& cpu) {
        return at::empty_strided(cpu.sizes(), cpu.strides(), cpu.options().device(device));
      }));
      places[i] = map_tensors(stack.back(), [&](const Tensor& tensor) {
        add_accesses(accesses, tensor, /*writes=*/true);
        return on_cpu(tensor);
      });
    }
    return places;
  }

  Task queued_task(const Stack& places) const {
    return [op = op, name = name, places, arguments = cpu_arguments(Contents::SameMemory)] {
      try {
        deliver(run_on_cpu(op, arguments), places);
      } catch (const std::exception& error) {
        complain("ASSERT", "%s failed on the device: %.300s", name, error.what());
      }
    };
  }

  const c10::OperatorHandle op;
  const char* const name;
  Stack given;  // The caller's arguments.
  const at::Device device;
  const c10::DeviceGuard guard;
  void* const stream;
  bool is_queued = false;
  Stack used;     // The arguments of the run or the rehearsal on the CPU.
  Stack results;  // What that has returned.
  Accesses accesses;
};

void kernel(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::python_ks);
  if (strcmp(name_of(op), "copy_") == 0) {
    Tensor& to = arguments[0].toTensor();
    const Tensor& from = arguments[1].toTensor();
    if (to.device() != from.device()) {  // torch's own code makes a cudaMemcpyAsync of this.
      stack->push_back(at::native::copy_(to, from, /*non_blocking=*/arguments[2].toBool()));
      return;
    }
  }
  KernelCall(op, std::move(arguments)).run(*stack);
}

}  // namespace fake::aten
