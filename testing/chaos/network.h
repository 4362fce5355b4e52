// The hosts of testing/hosts/hosts.sh, and what goes wrong between them.
#pragma once

#include <string>

namespace plait::chaos {

// Moves this process to the host whose namespaces the process `pid` is in.
void EnterHost(const std::string& pid);

// `host` counts from 0.
inline std::string AddressOf(int host) { return "10.77.0." + std::to_string(host + 1); }

// Runs a function of hosts.sh, which the calling script has exported. False if it fails.
[[nodiscard]] bool RunOnNetwork(const std::string& function, int host);

// Ends each of this process's control connections over TCP, as a proxy or a firewall would: both
// ends see a FIN, or both a RST. Returns how many.
int BreakControlConnections(bool reset);

}  // namespace plait::chaos
