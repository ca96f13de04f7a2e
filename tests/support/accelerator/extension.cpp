// Registers the device with torch, and gives Python its controls.
#include "backend.h"
#include "device.h"

using namespace sim;

REGISTER_ALLOCATOR(kDevice, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", kernels::empty);
  library.impl("empty_strided", kernels::empty_strided);
  library.impl("_copy_from", kernels::copy);
  library.impl("_copy_from_and_resize", kernels::resize_and_copy);
  library.impl("resize_", kernels::resize);
  library.impl("set_.source_Storage_storage_offset", kernels::set);
  library.impl("as_strided", kernels::as_strided);
  library.impl("view", kernels::view);
  library.impl("_reshape_alias", kernels::reshape_alias);
  library.impl("view_as_real", kernels::view_as_real);
  library.impl("_local_scalar_dense", kernels::item);
  library.impl("record_stream", kernels::record_stream);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&kernels::fallback>());
}

PYBIND11_MODULE(sim_extension, module) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  module.def("current_device", [] { return int(current_device); });
  module.def("set_device", [](int index) { current_device = index; });
  module.def("device_count", [] { return int(device_count); });
  module.def("configure", [](int count, bool float64) { device_count = count, has_float64 = float64; });
  module.def("act_as_a_tpu", [] { is_like_a_tpu = true; });
  module.def("note_use", note_use);
  module.def("host_view", host_view);
  module.def("take_problems", [] { return checker.take_problems(); });
  module.def("host_waits", [] { return checker.host_wait_count(); });
  module.def("backend", [](int rank, int size, std::string name, py::object python) {
    return c10::intrusive_ptr<c10d::Backend>(c10::make_intrusive<Backend>(rank, size, name, python));
  });
}
