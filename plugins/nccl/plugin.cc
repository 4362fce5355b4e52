// The nccl backend: CUDA memory, on the caller's stream. The core builds what NCCL lacks.
#include <cstring>

#include "plugins/boundary/host.h"
#include "plugins/nccl/calls.h"
#include "plugins/nccl/provider.h"
#include "plugins/nccl/transport.h"

namespace plait::nccl {
namespace {

using namespace plait::plugin;

Transport& Of(plait_transport* self) { return *reinterpret_cast<Transport*>(self); }

void Load() {
  if (host->abi_minor < 4) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "it is newer than libplait; install them together");
  }
  LoadCuda();
  LoadNccl();
}

constexpr plait_plugin kPlugin{
    .struct_size = sizeof(plait_plugin),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .name = "nccl",
    .version = "0.1.0",
    .wire_version = 2,
    .needs = PLAIT_NEEDS_CONFIRMATION,
    .capabilities =
        PLAIT_CAPABILITY_ON_DEVICE | PLAIT_CAPABILITY_CAPTURE | PLAIT_CAPABILITY_COALESCING,
    .open =
        [](const plait_setup* setup, plait_transport** opened) {
          return Guard([&] {
            Load();
            *opened = reinterpret_cast<plait_transport*>(new Transport(*setup));
          });
        },
    .close = [](plait_transport* self) { delete &Of(self); },
    .post = [](plait_transport* self, const plait_task* const* tasks,
               uint64_t count) { Of(self).Post({tasks, count}); },
    .progress = [](plait_transport* self) -> int32_t { return Of(self).Progress() ? 1 : 0; },
    .abort = [](plait_transport* self) { Of(self).Abort(); },
    .probe = [] { return Guard(Load); },
    .supports = [](plait_transport* self, const plait_task* task) -> int32_t {
      return Supports(*task, self != nullptr ? Of(self).ranks() : Ranks{0, true}) ? 1 : 0;
    },
    .extension = [](const char* name) -> const void* {
      return std::strcmp(name, PLAIT_MEMORY_PROVIDER_EXTENSION) == 0 ? &kProvider : nullptr;
    },
};

}  // namespace
}  // namespace plait::nccl

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::plugin::host = host;
  return &plait::nccl::kPlugin;
}
