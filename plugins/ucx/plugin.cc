// The ucx backend: tagged send and receive over UCP, under the core's collectives.
#include <array>

#include "plugins/boundary/table.h"
#include "plugins/ucx/transport.h"

namespace {

constexpr plait_option kAsFabric{
    sizeof(plait_option), PLAIT_OPTION_SWITCH, "as_fabric", "off",
    "For testing: use a fabric's protocols over TCP, where a failure can then crash a survivor "
    "inside UCX."};
constexpr std::array<const plait_option*, 2> kOptions{&kAsFabric, nullptr};

constexpr plait_plugin kPlugin = plait::plugin::Table<plait::ucx::Transport>::Fill({
    .name = "ucx",
    .version = "0.1.0",
    .wire_version = 4,
    .needs = PLAIT_NEEDS_IDLE_PROGRESS,
    .capabilities =
        PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE | PLAIT_CAPABILITY_PEER_ISOLATION,
    .options = kOptions.data(),
    .probe = [] { return plait::plugin::Guard(plait::ucx::LoadLibrary); },
});

}  // namespace

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::plugin::host = host;
  return &kPlugin;
}
