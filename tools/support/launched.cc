#include "tools/support/launched.h"

#include "core/rendezvous/launcher.h"

namespace plait::tools {

std::optional<Launched> Launched::Find() {
  if (!core::StartedByLauncher()) return std::nullopt;
  const core::Launch launch = core::LaunchFromEnvironment();
  const core::Place place = launch.place;
  if (place.size == 1) return std::nullopt;
  const std::string address = core::StoreFromEnvironment(launch).ToString();
  return Launched{place.rank, place.size, address.substr(0, address.rfind(':')),
                  "tcp://" + address};
}

std::string HostIdentity() { return core::HostIdentity(); }

}  // namespace plait::tools
