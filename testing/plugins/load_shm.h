// For test plugins that wrap shm.
#pragma once

#include <dlfcn.h>

#include <filesystem>

#include "plait/plugin.h"

namespace plait::testing {

// Loads the shm that is installed beside the core, or returns null. `host` must outlive the plugin.
inline const plait_plugin* LoadShm(const plait_host* host) {
  Dl_info core{};
  dladdr(reinterpret_cast<void*>(host->fail), &core);
  const auto path = std::filesystem::path(core.dli_fname).parent_path() / "plait/libplait_shm.so";
  void* const library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) return nullptr;
  return reinterpret_cast<plait_plugin_entry_function>(dlsym(library, "plait_plugin_entry"))(host);
}

}  // namespace plait::testing
