// A c10d::Backend that hands every call to a Python object. Being C++, it makes the groups plain
// ProcessGroups, as NCCL's are, and is reached by DDP's reducer and the functional collectives.
#pragma once

#include <pybind11/chrono.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

#include "device.h"

namespace sim {

namespace py = pybind11;

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;

// A Python object that any thread may call or drop.
class PythonObject {
 public:
  explicit PythonObject(py::object object) : object_(std::move(object)) {}

  ~PythonObject() {
    if (!Py_IsInitialized()) {
      object_.release();
      return;
    }
    py::gil_scoped_acquire gil;
    object_ = py::object();
  }

  // `read` turns the result into something that needs no GIL.
  template <class Read, class... Arguments>
  auto call(Read read, const char* method, Arguments&&... arguments) const {
    py::gil_scoped_acquire gil;
    try {
      return read(object_.attr(method)(arguments...));
    } catch (py::error_already_set& error) {
      throw std::runtime_error(py::str(error.value()));
    }
  }

 private:
  py::object object_;
};

class Work final : public c10d::Work {
 public:
  explicit Work(py::object python) : python_(std::move(python)) {}

  bool wait(std::chrono::milliseconds) override { return python_.call(as<bool>, "wait"); }
  bool isCompleted() override { return python_.call(as<bool>, "is_completed"); }

  // As NCCL's: done at once, with an event on the backend's stream.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto [outputs, stream] = python_.call(as<std::pair<Tensors, StreamId>>, "for_future");
    c10::Device device = outputs[0].device();
    c10::StreamGuard guard(stream_of(device, stream));
    std::vector<c10::Device> devices{device};
    if (is_like_a_tpu) {  // Its futures name no device, and a result needs no wait.
      devices.clear();
      host_waits_for(stream);
    }
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(c10::IValue(outputs));
    return future;
  }

 private:
  template <class T>
  static T as(py::object result) {
    return result.cast<T>();
  }

  PythonObject python_;
};

class Backend final : public c10d::Backend {
 public:
  Backend(int rank, int size, std::string name, py::object python)
      : c10d::Backend(rank, size), name_(std::move(name)), python_(std::move(python)) {}

  const std::string getBackendName() const override { return name_; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { python_.call(as_work, "start_coalescing"); }
  WorkPtr endCoalescing() override { return python_.call(as_work, "end_coalescing"); }
  void setSequenceNumberForGroup() override {}

// The options are copied, since Python may keep them.
#define FORWARD_ONE(method, Options) \
  WorkPtr method(Tensors& tensors, const c10d::Options& options) override { \
    return forward(#method, tensors, c10d::Options(options)); \
  }
#define FORWARD_TWO(method, Outputs, Inputs, Options) \
  WorkPtr method(Outputs& outputs, Inputs& inputs, const c10d::Options& options) override { \
    return forward(#method, outputs, inputs, c10d::Options(options)); \
  }
  FORWARD_ONE(allreduce, AllreduceOptions)
  FORWARD_ONE(allreduce_coalesced, AllreduceCoalescedOptions)
  FORWARD_ONE(broadcast, BroadcastOptions)
  FORWARD_ONE(reduce, ReduceOptions)
  FORWARD_TWO(allgather, TensorLists, Tensors, AllgatherOptions)
  FORWARD_TWO(_allgather_base, Tensor, Tensor, AllgatherOptions)
  FORWARD_TWO(allgather_into_tensor_coalesced, Tensors, Tensors, AllgatherOptions)
  FORWARD_TWO(reduce_scatter, Tensors, TensorLists, ReduceScatterOptions)
  FORWARD_TWO(_reduce_scatter_base, Tensor, Tensor, ReduceScatterOptions)
  FORWARD_TWO(reduce_scatter_tensor_coalesced, Tensors, Tensors, ReduceScatterOptions)
  FORWARD_TWO(gather, TensorLists, Tensors, GatherOptions)
  FORWARD_TWO(scatter, Tensors, TensorLists, ScatterOptions)
  FORWARD_TWO(alltoall, Tensors, Tensors, AllToAllOptions)

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    return forward("alltoall_base", output, input, output_splits, input_splits,
                   c10d::AllToAllOptions(options));
  }
  WorkPtr send(Tensors& tensors, int peer, int tag) override { return forward("send", tensors, peer, tag); }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override { return forward("recv", tensors, peer, tag); }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return forward("barrier", c10d::BarrierOptions(options));
  }

 private:
  static WorkPtr as_work(py::object result) {
    return result.is_none() ? WorkPtr() : WorkPtr(c10::make_intrusive<Work>(std::move(result)));
  }

  template <class... Arguments>
  WorkPtr forward(const char* method, Arguments&&... arguments) {
    return python_.call(as_work, "call", method, arguments...);
  }

  std::string name_;
  PythonObject python_;
};

}  // namespace sim
