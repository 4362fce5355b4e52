// A built-in plugin that sends over the control mesh. It carries the mismatch checks of a group
// whose own plugin moves only device memory, and never the user's data.
#pragma once

#include "core/registry/backend.h"

namespace plait::core {

// shm within each host, and the mesh between them.
const Backend& ShmOverMesh();

}  // namespace plait::core
