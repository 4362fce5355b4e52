// Finds and loads backends. They are never unloaded.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "core/registry/backend.h"

namespace plait::core {

// By name or by path, either of them after "shm+", or "auto".
const Backend& LoadBackend(std::string_view backend);
// shm+NAME, or "auto" if `inter_host` is null.
const Backend& CombineWithShm(const Backend* inter_host);
// The loaded backend that moves this provider's memory, or null.
const Backend* FindDeviceBackend(const plait_memory_provider* provider);
// By a name that another rank gave, and so never by path.
const Backend& LoadDeviceBackend(const std::string& name);
void RegisterBackend(plait_plugin_entry_function entry);
// The names of those that could be loaded.
std::set<std::string> ListBackends();

}  // namespace plait::core
