// The network devices through which this process can reach others.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace plait::ucx {

// The active RDMA ports that this process may open, as UCX names them: "mlx5_0:1".
std::vector<std::string> FabricPorts();
// The network interface for UCX's TCP: the one that has `address`. If that one carries no traffic,
// as with a routed /32 on lo, it is the one that leads to `peers`. All addresses are numeric.
std::string ChooseInterface(const std::string& address, const std::set<std::string>& peers);
// Equal in processes that can use UCX's shared memory, and wake each other.
std::string LocalityKey();
// The bytes in all of this process's TCP sockets that their peers have yet to acknowledge.
uint64_t UnsentBytes();

}  // namespace plait::ucx
