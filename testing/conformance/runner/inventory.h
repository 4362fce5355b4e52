// Which libraries the ranks loaded, and which environment variables may have steered them.
#pragma once

#include <string>

#include "testing/conformance/runner/protocol.h"
#include "testing/conformance/runner/secrets.h"

namespace plait::conformance {

// In the rank, before the plugin loads. From then on it notes which variables its libraries read.
void BeginWatchingVariables();
// The libraries that the rank has now, and the variables that they have read.
Inventory TakeInventory();

// Called in the supervisor. Returns what it has not reported before, from the rank's inventory and
// from the variables that are known by their prefix. Hides secrets, and hashes libraries with no
// build id.
Inventory UnreportedInventory(const Inventory& ranks, const std::string& backend,
                              const Secrets& secrets);

// SHA-256; empty if the file cannot be read.
std::string HashOfFile(const std::string& path);

}  // namespace plait::conformance
