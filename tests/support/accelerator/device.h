// A PrivateUse1 device in host memory: its allocator, its streams and events, and its kernels.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

#include "race_checker.h"

namespace sim {

using at::Tensor;

constexpr auto kDevice = c10::DeviceType::PrivateUse1;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local StreamId current_stream = 0;
inline std::atomic<c10::DeviceIndex> device_count = 8;
inline std::atomic<bool> has_float64 = true;
// As on a TPU: a buffer outlives its last use, so there is no record_stream, and no pool of streams.
inline std::atomic<bool> is_like_a_tpu = false;

inline c10::Stream stream_of(c10::Device device, StreamId id) {
  c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, {kDevice, index}, id);
}

inline void host_waits_for(StreamId stream) { checker.host_waits(checker.record_event(stream)); }

// Tells the checker that the current stream reads or writes a tensor.
inline void note_use(const Tensor& tensor, bool writes, const std::string& what) {
  if (tensor.device().type() != kDevice || tensor.numel() == 0) return;
  int64_t first = tensor.storage_offset(), last = first, width = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  checker.use(tensor.storage().mutable_data(),
              {what, first * width, (last + 1) * width, writes, current_stream});
}

// The same memory as a CPU tensor, unseen by the checker. It does not keep the memory alive.
inline Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                              tensor.options().device(at::kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

struct Allocator final : c10::Allocator {
  static void release(void* memory) {
    checker.freed(memory, is_like_a_tpu);
    std::free(memory);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* memory = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
    checker.allocated(memory, current_stream);
    return {memory, memory, &release, c10::Device(kDevice, current_device)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

inline Allocator allocator;

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DataPtr memory = allocator.allocate(bytes);
  if (storage.data()) std::memcpy(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool isPinnedPtr(const void*) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

struct Event {
  Clock clock;
  bool was_queried = false;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kDevice, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return stream_of(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }
  // Never one twice: two users of a stream would be ordered by luck.
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<StreamId> last = 0;
    return stream_of(device, ++last);
  }
  // torch's futures take a stream for every callback, so these do come round again.
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    TORCH_CHECK(!is_like_a_tpu, "Backend doesn't support acquiring a stream from pool.");
    static std::atomic<StreamId> count = 0;
    return stream_of(device, (1 << 20) + count++ % 32);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override { host_waits_for(stream.id()); }
  void synchronizeDevice(c10::DeviceIndex) const override { checker.host_waits_for_all(); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    checker.record_stream(memory.get(), stream.id());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {checker.record_event(stream.id())};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) checker.stream_waits(stream.id(), static_cast<Event*>(event)->clock);
  }
  // The first answer is no, so that code which asks once cannot hide a race by asking.
  bool queryEvent(void* event) const override {
    if (event && !std::exchange(static_cast<Event*>(event)->was_queried, true)) return false;
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) checker.host_waits(static_cast<Event*>(event)->clock);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

// The kernels that a device must have. All others copy to the CPU and back.
namespace kernels {

template <class T>
using Maybe = std::optional<T>;

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Those copies stand for one kernel, which does not make the host wait.
inline thread_local bool is_in_fallback = false;

inline at::ScalarType checked(Maybe<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(has_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "This device has no float64.");
  return c10::dtype_or_default(dtype);
}

inline Tensor empty(at::IntArrayRef shape, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                    Maybe<at::Device> device, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &allocator, kKeys, checked(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, Maybe<at::ScalarType> dtype,
                            Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &allocator, kKeys, checked(dtype));
}

inline Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  note_use(source, false, "a kernel's read");
  note_use(target, true, "a kernel's write");
  host_view(target).copy_(host_view(source));
  if (source.is_cpu() != target.is_cpu() && !non_blocking && !is_in_fallback) host_waits_for(current_stream);
  return target;
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef shape, Maybe<at::MemoryFormat>) {
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

inline Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) kernels::resize(target, source.sizes(), std::nullopt);
  return kernels::copy(source, target, false);
}

inline Tensor& set(Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef shape,
                   at::IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.empty()) {
    impl->set_sizes_contiguous(shape);
  } else {
    impl->set_sizes_and_strides(shape, strides);
  }
  impl->set_storage_offset(offset);
  return tensor;
}

inline Tensor as_strided(const Tensor& tensor, at::IntArrayRef shape, at::IntArrayRef strides,
                         Maybe<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, shape, strides, offset);
}

inline Tensor view(const Tensor& tensor, at::IntArrayRef shape) { return at::native::view(tensor, shape); }

inline Tensor reshape_alias(const Tensor& tensor, at::IntArrayRef shape, at::IntArrayRef strides) {
  return at::native::_reshape_alias(tensor, shape, strides);
}

inline Tensor view_as_real(const Tensor& tensor) {
  return tensor.unsqueeze(-1).view(c10::toRealValueType(tensor.scalar_type()));
}

inline at::Scalar item(const Tensor& tensor) {
  note_use(tensor, false, "item()");
  host_waits_for(current_stream);
  return host_view(tensor).item();
}

inline void record_stream(Tensor& tensor, at::Stream stream) {
  TORCH_CHECK_NOT_IMPLEMENTED(!is_like_a_tpu, "This device has no record_stream.");
  checker.record_stream(tensor.storage().mutable_data(), stream.id());
}

inline void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Scope {
    bool outer = std::exchange(is_in_fallback, true);
    ~Scope() { is_in_fallback = outer; }
  } scope;
  at::native::cpu_fallback(op, stack);
}

}  // namespace kernels
}  // namespace sim
