// UCP contexts, one for each route, so that UCX never picks a transport that the plugin did not
// expect. They last as long as the process. Thread-safe.
#pragma once

#include <string>

#include "plugins/ucx/library.h"

namespace plait::ucx {

// Shared memory. Null if UCX_TLS leaves it out.
ucp_context_h LocalContext();
// The RDMA ports. Null if UCX can open none, or the user's settings leave them out.
ucp_context_h FabricContext();
// TCP on that interface, unless the user names others.
ucp_context_h TcpContext(const std::string& interface, bool ipv6, bool zero_copy);

}  // namespace plait::ucx
