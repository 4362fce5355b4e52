// A plugin that is open for one group.
#pragma once

#include <span>

#include "core/operation/abi_gate.h"
#include "plait/plugin.h"

namespace plait::core {

struct OpenTransport {
  static OpenTransport Of(const plait_plugin& plugin, plait_transport* transport) {
    return {&plugin, transport, AbiGate(plugin.abi_minor)};
  }

  explicit operator bool() const { return plugin != nullptr; }
  void Post(std::span<const plait_task* const> tasks) const {
    plugin->post(transport, tasks.data(), tasks.size());
  }
  void Post(const plait_task* task) const { Post({&task, 1}); }
  bool Supports(const plait_task& task) const {
    return plugin->supports != nullptr && !gate.Hides(task) &&
           plugin->supports(transport, &task) != 0;
  }
  bool Progress() const { return plugin->progress(transport) != 0; }
  void Cancel(const plait_task& task) const {
    if (plugin->cancel != nullptr) plugin->cancel(transport, &task);
  }
  void Abort() const {
    if (plugin != nullptr) plugin->abort(transport);
  }

  const plait_plugin* plugin = nullptr;
  plait_transport* transport = nullptr;
  AbiGate gate{};
};

}  // namespace plait::core
