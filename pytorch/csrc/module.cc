// plait._C
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/bindings.h"

// NOLINTNEXTLINE(misc-use-internal-linkage)
PYBIND11_MODULE(_C, module) {
  using namespace plait::pytorch;

  py::class_<Settings>(module, "Settings")
      .def(py::init<std::string, std::string, std::string, std::chrono::milliseconds, bool>())
      .def_readwrite("reconfigurable", &Settings::reconfigurable)
      .def_readwrite("stands_in", &Settings::stands_in);
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_static("create", torch::wrap_pybind_function_no_gil(&Backend::Create))
      .def_static("unconfigured", torch::wrap_pybind_function_no_gil(&Backend::Unconfigured))
      .def("leave", NoGil([](Backend& self) { self.Leave(); }))
      .def("await_failure", torch::wrap_pybind_function_no_gil(&Backend::AwaitFailure))
      .def_property_readonly("has_group", &Backend::has_group)
      .def("subgroup", torch::wrap_pybind_function_no_gil(&Backend::Subgroup))
      .def("find_lost", torch::wrap_pybind_function_no_gil(&Backend::FindLost))
      .def_property_readonly("plugin", &Backend::plugin)
      .def("key", WithGil([](const Backend& self) {
             const auto key = self.group()->Key();
             return py::bytes(reinterpret_cast<const char*>(key.data()), key.size());
           }))
      // PyTorch asks this of the ranks that a new group leaves out. They have no part to play.
      .def("perform_nocolor_split", [](const Backend& /*self*/, const py::object& /*device*/) {});
  BindReplica(module);
  BindHealing(module);
  BindRpc(module);
  LendThreadPool();
  module.def("stop_completion_threads", NoGil([] { CompletionThread::StopAll(); }));
  module.def("drain_devices", NoGil([] { DeviceFailures::DrainAll(CheckSignals); }));
}
