// Fills a plugin's table from a C++ class, and keeps its exceptions from the core.
#pragma once

#include <span>

#include "plugins/boundary/host.h"

namespace plait::plugin {

// `Transport` is made from a plait_setup. If its Post throws, it must not have taken the task.
// After any exception its FailAll is called, which fails every task, pending or new.
template <typename Transport>
class Table {
 public:
  static constexpr plait_plugin Fill(plait_plugin table) {
    table.struct_size = sizeof(plait_plugin);
    table.abi_major = PLAIT_ABI_MAJOR;
    table.abi_minor = PLAIT_ABI_MINOR;
    table.open = [](const plait_setup* setup, plait_transport** opened) {
      return Guard([&] { *opened = reinterpret_cast<plait_transport*>(new Transport(*setup)); });
    };
    table.close = [](plait_transport* self) { delete &Of(self); };
    table.post = [](plait_transport* self, const plait_task* const* tasks, uint64_t count) {
      for (const plait_task* task : std::span(tasks, count)) {
        if (!Run(self, [&] { Of(self).Post(*task); })) Of(self).Post(*task);
      }
      if constexpr (requires { &Transport::EndPost; }) Run(self, [&] { Of(self).EndPost(); });
    };
    table.progress = [](plait_transport* self) -> int32_t {
      bool moved = true;
      Run(self, [&] { moved = Of(self).Progress(); });
      return moved ? 1 : 0;
    };
    table.abort = [](plait_transport* self) { Of(self).Abort(); };
    table.cancel = [](plait_transport* self, const plait_task* task) {
      Run(self, [&] { Of(self).Cancel(*task); });
    };
    if constexpr (requires { &Transport::Arm; }) {
      table.arm = [](plait_transport* self) -> int32_t { return Of(self).Arm(); };
    }
    if constexpr (requires { &Transport::FailPeer; }) {
      table.fail_peer = [](plait_transport* self, int32_t peer) {
        Run(self, [&] { Of(self).FailPeer(peer); });
      };
    }
    return table;
  }

  static Transport& Of(plait_transport* self) { return *reinterpret_cast<Transport*>(self); }

 private:
  template <typename Step>
  static bool Run(plait_transport* self, Step step) {
    try {
      step();
      return true;
    } catch (const std::exception& error) {
      Of(self).FailAll(StatusOf(error), ReasonOf(error));
      return false;
    }
  }
};

}  // namespace plait::plugin
