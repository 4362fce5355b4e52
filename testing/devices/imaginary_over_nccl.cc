// The nccl plugin, with itself and its provider named "imaginary". A test's PyTorch device cannot
// be named "cuda". IMAGINARY_NCCL_PLUGIN is the path of the real plugin.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "plait/plugin.h"

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  void* const library = dlopen(std::getenv("IMAGINARY_NCCL_PLUGIN"), RTLD_NOW);
  if (library == nullptr) return nullptr;
  const auto entry = reinterpret_cast<plait_plugin_entry_function>(dlsym(library, __func__));
  static plait_plugin plugin = *entry(host);
  static plait_memory_provider provider =
      *static_cast<const plait_memory_provider*>(plugin.extension(PLAIT_MEMORY_PROVIDER_EXTENSION));
  plugin.name = provider.name = "imaginary";
  plugin.extension = [](const char* name) -> const void* {
    return std::strcmp(name, PLAIT_MEMORY_PROVIDER_EXTENSION) == 0 ? &provider : nullptr;
  };
  return &plugin;
}
