// The system's limits. UCX aborts, spins or stops listening at several of them, so the plugin looks
// for room first. Each failure here is a PLAIT_ERROR_LIMIT that names the limit.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plugins/boundary/file.h"

namespace plait::ucx {

constexpr const char* kNoMappings =
    "the process is out of memory or mappings; raise `ulimit -v` or vm.max_map_count";

// Throws unless there are enough descriptors and mappings to load UCX, or to make a context or a
// worker. Returns the descriptors that are next to be used.
std::vector<int> RequireRoom();
// UCX ends the process if it cannot start its thread.
void RequireThread();
// UCX tries forever to listen if no port is free. This holds one, on an IP address.
plugin::File ReservePort(const std::string& address);

// What ran out and how to mend that, if a message of UCX's says that something did.
std::optional<std::string> ShortageIn(std::string_view message);

}  // namespace plait::ucx
