// plait._C
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/replica.h"
#include "pytorch/csrc/rpc.h"
#include "pytorch/csrc/tensors.h"

// NOLINTNEXTLINE(misc-use-internal-linkage)
PYBIND11_MODULE(_C, module) {
  using namespace plait::pytorch;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Settings>(module, "Settings")
      .def(py::init<std::string, std::string, std::string, std::chrono::milliseconds, bool>());
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_static("create", torch::wrap_pybind_function_no_gil(&Backend::Create))
      .def("subgroup",
           torch::wrap_pybind_function_no_gil(
               +[](Backend& parent, const std::vector<int>& ranks, const Settings& settings) {
                 return parent.Subgroup(ranks, settings);
               }))
      .def("find_lost",
           torch::wrap_pybind_function_no_gil(+[](Backend& self) { return self.FindLost(); }))
      .def_property_readonly("plugin", &Backend::plugin)
      .def("key", torch::wrap_pybind_function(+[](const Backend& self) {
             const auto key = self.group()->Key();
             return py::bytes(reinterpret_cast<const char*>(key.data()), key.size());
           }))
      // PyTorch asks this of the ranks that a new group leaves out. They have no part to play.
      .def("perform_nocolor_split", [](const Backend& /*self*/, const py::object& /*device*/) {});
  module.def("shared_tensor", torch::wrap_pybind_function(
                                  +[](const std::vector<int64_t>& sizes, at::ScalarType type) {
                                    return SharedTensor(sizes, type);
                                  }));
  BindReplica(module);
  BindRpc(module);
  module.def("stop_completers", &Completer::StopAll, WithoutGil());
  module.def("version", plait_version);
}
