// Seeing CUDA tensors as CPU tensors, and as accesses for the race checker.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty_strided.h>

#include "fake.h"

namespace fake::aten {

using at::Tensor;
using c10::IValue;

// A larger tensor with gaps counts as one access, gaps included, since its rows would be too many.
constexpr int64_t kMostElementsToSplit = 4096;

// What a CPU tensor that stands for a CUDA tensor holds.
enum class Contents { SameMemory, Zeros };

// The bytes from the tensor's first element to the end of its last.
size_t extent(const Tensor& tensor) {
  if (!tensor.numel()) return 0;
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// A CPU tensor of the same layout. Like a real kernel, it does not keep the device's memory alive.
Tensor on_cpu(const Tensor& tensor, Contents contents = Contents::SameMemory) {
  Tensor cpu = at::empty_strided({0}, {1}, tensor.options().device(at::kCPU));
  if (const size_t bytes = extent(tensor)) {
    TORCH_CHECK(tensor.storage().nbytes() >= tensor.storage_offset() * tensor.itemsize() + bytes,
                "CUDA error: an illegal memory access (the storage was freed)");
    const bool is_own = contents == Contents::Zeros;
    void* data = is_own ? calloc(bytes, 1) : tensor.data_ptr();
    const c10::DeleterFnPtr keep = [](void*) {};
    c10::StorageImpl* storage = cpu.storage().unsafeGetStorageImpl();
    storage->set_data_ptr_noswap({data, data, is_own ? free : keep, at::kCPU});
    storage->set_nbytes(bytes);
  }
  cpu.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  cpu._set_conj(tensor.is_conj());
  cpu._set_neg(tensor.is_neg());
  return cpu;
}

// An argument or a result with each of its tensors replaced, in lists too.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), replace));
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// Of the dimensions with more than one element, the one with the longest stride.
int64_t outermost_dimension(const Tensor& tensor) {
  int64_t outermost = 0;
  for (int64_t dimension = 0; dimension < tensor.dim(); dimension++) {
    if (tensor.size(dimension) <= 1) continue;
    if (tensor.size(outermost) == 1 || tensor.stride(dimension) > tensor.stride(outermost)) {
      outermost = dimension;
    }
  }
  return outermost;
}

// Lists a CUDA tensor's bytes. Gaps are left out, so that two columns of a matrix do not race.
void add_accesses(Accesses& accesses, const Tensor& tensor, bool writes) {
  if (!tensor.is_cuda() || !tensor.numel()) return;
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() > kMostElementsToSplit) {
    accesses.push_back({tensor.data_ptr(), extent(tensor), writes});
    return;
  }
  const int64_t dimension = outermost_dimension(tensor);
  for (int64_t i = 0; i < tensor.size(dimension); i++) {
    add_accesses(accesses, tensor.select(dimension, i), writes);
  }
}

}  // namespace fake::aten
