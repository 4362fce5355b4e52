// Gives the application back its environment, from which Open MPI takes its settings, and its
// signal handlers, which the libraries under libmpi replace.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <csignal>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>

namespace plait::mpi {

using Variables = std::map<std::string, std::string>;

class ScopedVariables {
 public:
  explicit ScopedVariables(const Variables& variables) {
    for (const auto& [name, value] : variables) {
      std::optional<std::string>& before = before_[name];
      if (const char* text = getenv(name.c_str())) before = text;
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  ScopedVariables(const ScopedVariables&) = delete;
  ~ScopedVariables() {
    for (const auto& [name, value] : before_) {
      value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
    }
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

// Puts back the handlers that are replaced during its life. It covers only the signals of crash
// reporters, since the application may be setting others on another thread.
class ScopedHandlers {
 public:
  ScopedHandlers() {
    for (const int number : {SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGSEGV}) {
      sigaction(number, nullptr, &before_[number]);
    }
  }
  ScopedHandlers(const ScopedHandlers&) = delete;
  ~ScopedHandlers() {
    for (const auto& [number, action] : before_) sigaction(number, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> before_;
};

inline const link_map* LibraryOf(void (*function)()) {
  Dl_info info;
  void* library = nullptr;
  dladdr1(reinterpret_cast<void*>(function), &info, &library, RTLD_DL_LINKMAP);
  return static_cast<const link_map*>(library);
}

// UCX's constructor runs before any code of this plugin, so only UCX knows what it replaced.
inline void RestoreHandlersAfterLoad() {
  const auto restore =
      reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "ucs_debug_disable_signals"));
  if (!restore) return;
  // If it was loaded before this plugin, its handlers are the application's choice.
  const link_map* plugin = LibraryOf(RestoreHandlersAfterLoad);
  for (const link_map* library = LibraryOf(restore); library; library = library->l_prev) {
    if (library == plugin) restore();
  }
}

}  // namespace plait::mpi
