// What the core loads as the gloo backend. It loads the rest, which links Gloo, in the way that
// this process calls for: libtorch exports a newer Gloo under the same names, and mixing the two
// crashes.
#include <dlfcn.h>

#include <string>

#include "plugins/boundary/host.h"
#include "plugins/boundary/own_directory.h"

namespace plait::gloo_plugin {
namespace {

constexpr const char* kEngineFile = "gloo_engine.so";
// gloo::Context::~Context(), which every Gloo has.
constexpr const char* kGlooSymbol = "_ZN4gloo7ContextD2Ev";
// A Gloo that is linked into the engine is hidden there, so no other can take its place.
#ifdef PLAIT_STATIC_GLOO
constexpr bool kIsStatic = true;
#else
constexpr bool kIsStatic = false;
#endif

bool InProcess(const char* symbol) { return dlsym(RTLD_DEFAULT, symbol) != nullptr; }

// Deep binding has its own costs, so it is used only where another Gloo would come first.
int BindingFlags() {
  if (kIsStatic || !InProcess(kGlooSymbol)) return 0;
  if (InProcess("__asan_init") || InProcess("__tsan_init")) {
    throw Error(PLAIT_ERROR_UNAVAILABLE,
                "this process has another Gloo, probably libtorch's, and its sanitizer forbids "
                "keeping the two apart; use the ucx backend");
  }
  // Gloo's own dependencies, which must go on using a preloaded allocator.
  for (const char* library : {"libibverbs.so.1", "libhiredis.so.0.14"}) {
    dlopen(library, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  }
  return RTLD_DEEPBIND;
}

plait_plugin_entry_function LoadEngine() {
  const std::string path = plugin::OwnDirectory() + kEngineFile;
  void* const engine = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE | BindingFlags());
  void* const entry = engine != nullptr ? dlsym(engine, "plait_plugin_entry") : nullptr;
  if (entry != nullptr) return reinterpret_cast<plait_plugin_entry_function>(entry);
  throw Error(PLAIT_ERROR_UNAVAILABLE,
              std::string(dlerror()) + "; it needs " + kEngineFile +
                  " beside it, and the Gloo that it was built with (libgloo0)");
}

}  // namespace
}  // namespace plait::gloo_plugin

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::plugin::host = host;
  const plait_plugin* table = nullptr;
  plait::plugin::Guard([&] { table = plait::gloo_plugin::LoadEngine()(host); });
  return table;
}
