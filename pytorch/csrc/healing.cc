// The changes of members under plait.ddp.heal. Each gives a new backend, since before PyTorch 2.14
// a process group's rank and size are fixed.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/bindings.h"

namespace plait::pytorch {
namespace {

using BackendPointer = c10::intrusive_ptr<Backend>;

// The name by which newcomers find the job.
constexpr const char* kListeningName = "plait.ddp";

Settings SettingsAfter(Backend& backend) {
  Settings settings = backend.settings();
  settings.timeout = backend.getBackendOptions()->timeout;
  settings.stands_in = false;
  return settings;
}

BackendPointer Succeed(Backend& backend, Group group) {
  if (!group) return nullptr;
  return c10::make_intrusive<Backend>(std::move(group), SettingsAfter(backend),
                                      c10::make_intrusive<c10d::HashStore>());
}

BackendPointer Alone(Backend& stand_in) {
  return Backend::Create(c10::make_intrusive<c10d::HashStore>(), 0, 1, SettingsAfter(stand_in));
}

void Listen(const Backend& backend, const std::string& rendezvous) {
  const std::shared_ptr<const Group> group = backend.group();
  Translated([&] { group->Listen({.name = kListeningName, .rendezvous = rendezvous}); });
}

BackendPointer Join(Backend& stand_in, const std::string& rendezvous) {
  const Settings settings = SettingsAfter(stand_in);
  const GroupConfig config{.name = kListeningName,
                           .backend = settings.backend,
                           .options = settings.options,
                           .timeout = settings.timeout,
                           .rendezvous = rendezvous,
                           .rank = stand_in.getRank(),
                           .size = stand_in.getSize()};
  return Succeed(stand_in, MakeInterruptibly([config] { return Group::Join(config); }));
}

int32_t Waiting(const Backend& backend, std::chrono::milliseconds patience) {
  const std::shared_ptr<const Group> group = backend.group();
  return Translated([&] { return group->Waiting(patience); }, group.get());
}

BackendPointer Admit(Backend& backend) {
  const std::shared_ptr<const Group> parent = backend.group();
  return Succeed(backend, MakeInterruptibly([parent] { return parent->Admit(); }, parent.get()));
}

BackendPointer Shrink(Backend& backend) {
  const std::shared_ptr<const Group> parent = backend.group();
  backend.abort();
  return Succeed(backend, MakeInterruptibly([parent] { return parent->Shrink(); }));
}

}  // namespace

void BindHealing(py::module_& module) {
  module.def("alone", NoGil(Alone));
  module.def("listen", NoGil(Listen));
  module.def("join", NoGil(Join));
  module.def("waiting", NoGil(Waiting));
  module.def("admit", NoGil(Admit));
  module.def("shrink", NoGil(Shrink));
}

}  // namespace plait::pytorch
