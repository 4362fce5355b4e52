// Where a plugin lies, so that it finds the files that were installed with it.
#pragma once

#include <dlfcn.h>

#include <string>

namespace plait::plugin {

// Ends in a slash. The core loads plugins by their real, absolute paths.
inline std::string OwnDirectory() {
  Dl_info own{};
  dladdr(reinterpret_cast<const void*>(&OwnDirectory), &own);
  const std::string path = own.dli_fname;
  return path.substr(0, path.rfind('/') + 1);
}

}  // namespace plait::plugin
