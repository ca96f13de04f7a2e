// Replaces aten's CUDA kernels with aten/kernel.h's, as this library is loaded. Allocation, views,
// copies between devices or to and from the host, and item() stay torch's own.
#include <torch/library.h>

#include "aten/kernel.h"

namespace fake::aten {

// Ops whose CUDA forms launch no kernel.
const Names kLeftAlone = {
    "empty",     "empty_strided", "resize_",   "set_", "record_stream", "_local_scalar_dense",
    "is_pinned", "_pin_memory",   "is_set_to", "_efficientzerotensor",
};

bool returns_a_view(const c10::FunctionSchema& schema) {
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  }
  return false;
}

bool is_replaced(const c10::OperatorName& name) {
  if (!name.name.starts_with(kPrefix)) return false;
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || kLeftAlone.count(name_of(*op)) || returns_a_view(op->schema())) return false;
  // copy_ has one kernel for all devices, which launches CUDA's without the dispatcher.
  const bool is_copy = name.name == "aten::copy_" && name.overload_name.empty();
  return is_copy || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

// Swallows torch's warning that a kernel is being overridden.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool install() {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  // It is never destroyed, since that would undo the registrations.
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!is_replaced(name)) continue;
    library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
  }

  // These would choose ops that have no CPU kernels.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  return true;
}

const bool is_installed = install();

}  // namespace fake::aten
