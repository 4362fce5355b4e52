// A TCP connection from this rank to every other, for Gloo to take over.
//
// Gloo could connect by itself, but Debian's takes any caller for its peer, and ends the process if
// a connection is reset as it is made.
#pragma once

#include <vector>

#include "plait/plugin.h"
#include "plugins/boundary/file.h"

namespace plait::gloo_plugin {

// By rank, and empty for this one. They do not block.
std::vector<plugin::File> ConnectSockets(const plait_setup& setup);

}  // namespace plait::gloo_plugin
