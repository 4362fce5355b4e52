#include "plugins/ucx/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "plugins/boundary/host.h"
#include "plugins/boundary/own_directory.h"
#include "plugins/ucx/devices.h"
#include "plugins/ucx/listener.h"
#include "plugins/ucx/resources.h"

namespace plait::ucx {
namespace {

// Settings that UCX reads only while it loads. They are shown to UCX in a copy of the environment,
// since setenv could crash another thread's getenv.
char** LoadTimeEnvironment(bool uses_fabric) {
  static auto* const entries = new std::vector<const char*>;
  entries->clear();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("UCX_HANDLE_ERRORS=") || text.starts_with("UCX_DEBUG_SIGNO=")) continue;
    entries->push_back(*entry);
  }
  // Together, these keep UCX from installing signal handlers and a signal stack.
  entries->insert(entries->end(), {"UCX_HANDLE_ERRORS=none", "UCX_DEBUG_SIGNO=0"});
  const auto suggest = [&](const char* name, const char* entry) {
    if (std::getenv(name) == nullptr) entries->push_back(entry);
  };
  suggest("UCX_LOG_FILE", "UCX_LOG_FILE=stderr");
  // It would let every process of this user trace this one, and the plugin never uses it.
  suggest("UCX_MODULES", "UCX_MODULES=^cma");
  // The hooks patch libc's code, which only a fabric's registration cache is worth.
  if (!uses_fabric) suggest("UCX_MEM_EVENTS", "UCX_MEM_EVENTS=no");
  entries->push_back(nullptr);
  return const_cast<char**>(entries->data());
}

template <typename Function>
void Find(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(handle, name));
  if (function != nullptr) return;
  throw Error(PLAIT_ERROR_UNAVAILABLE,
              std::string("this UCX has no ") + name + "; install UCX 1.13 or later");
}

// Fills in `lib`. Throws if the library is missing or too old.
void Open(const std::string& path, bool uses_fabric) {
  char** const original = std::exchange(environ, LoadTimeEnvironment(uses_fabric));
  void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  environ = original;
  if (handle == nullptr) {
    throw Error(
        PLAIT_ERROR_UNAVAILABLE,
        std::string(dlerror()) + "; install UCX (libucx0), or set PLAIT_UCX_ROOT to its prefix");
  }
#define PLAIT_FIND(name) Find(handle, #name, lib.name);
  PLAIT_UCP_FUNCTIONS(PLAIT_FIND)
#undef PLAIT_FIND
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  lib.ucp_get_version(&major, &minor, &release);
  const std::string version = "UCX " + std::to_string(major) + "." + std::to_string(minor);
  if (major == 1 && minor < kOldestMinor) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "this is " + version + "; install UCX 1.13 or later");
  }
  plugin::host->log(PLAIT_LOG_DEBUG, ("loaded " + version + " as " + path).c_str());
  lib.minor_version = major == 1 ? minor : UINT_MAX;
}

// The machine's own UCX comes before the bundled one, which has no RDMA.
void OpenBest() {
  const std::string name = "libucp.so.0";
  const bool has_fabric = !FabricPorts().empty();
  const char* chosen = std::getenv("PLAIT_UCX_ROOT");
  const std::string root = chosen != nullptr && *chosen != '\0' ? chosen : PLAIT_UCX_ROOT;
  if (!root.empty()) {
    const std::string wide = root + "/lib64/" + name;
    return Open(access(wide.c_str(), F_OK) == 0 ? wide : root + "/lib/" + name, has_fabric);
  }
  try {
    Open(name, has_fabric);
  } catch (const Error& error) {
    const std::string bundled = plugin::OwnDirectory() + "ucx/libucp-plait.so.0";
    // The bundled libraries would call into a UCX that the program links, in place of each other.
    if (access(bundled.c_str(), F_OK) != 0 || dlsym(RTLD_DEFAULT, "ucs_status_string") != nullptr) {
      throw;
    }
    plugin::host->log(PLAIT_LOG_DEBUG, error.what());
    Open(bundled, false);
    lib.is_bundled = true;
  }
}

thread_local LogCapture* innermost_capture = nullptr;

ucs_log_func_rc_t Log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                      ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                      const char* format, va_list arguments) {
  if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  const int saved_errno = errno;
  std::array<char, 512> text{};
  va_list copy;
  va_copy(copy, arguments);
  std::vsnprintf(text.data(), text.size(), format, copy);
  va_end(copy);
  plugin::Guard([&] {
    const std::string message = text.data();
    if (message.starts_with("accept() failed")) {
      Listener::OnAcceptFailure(ShortageIn(message).value_or(message));
    }
    if (innermost_capture == nullptr) return;
    plugin::host->log(PLAIT_LOG_DEBUG, text.data());
    if (level == UCS_LOG_LEVEL_ERROR) innermost_capture->Note(message);
  });
  errno = saved_errno;
  return innermost_capture != nullptr ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
}

void Load() {
  RequireRoom();
  OpenBest();
  lib.ucs_log_push_handler(Log);
}

}  // namespace

// If Load throws, the next call tries again.
void LoadLibrary() { [[maybe_unused]] static const bool loaded = (Load(), true); }

LogCapture::LogCapture() : outer_(std::exchange(innermost_capture, this)) {}
LogCapture::~LogCapture() { innermost_capture = outer_; }

void LogCapture::Note(const std::string& error) {
  if (first_error_.empty()) first_error_ = error;
  if (shortage_.empty()) shortage_ = ShortageIn(error).value_or("");
}

Error Explain(ucs_status_t status, const char* what) {
  const std::string prefix = std::string("UCX cannot ") + what + ": ";
  const std::string name = lib.ucs_status_string(status);
  const LogCapture* const capture = innermost_capture;
  const std::string shortage = capture != nullptr && !capture->shortage_.empty()
                                   ? capture->shortage_
                                   : ShortageIn(name).value_or("");
  if (!shortage.empty()) return {PLAIT_ERROR_LIMIT, prefix + shortage};
  const bool has_detail = capture != nullptr && !capture->first_error_.empty();
  return {PLAIT_ERROR_SYSTEM, prefix + (has_detail ? capture->first_error_ : name)};
}

}  // namespace plait::ucx
