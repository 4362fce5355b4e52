// The process around the library: its environment, its standard error and its threads.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace plait::core {

// Trimmed. Nothing if the variable is unset or blank.
std::optional<std::string> Environment(const char* name);

// The NUL-separated words of /proc/PID/`file`, such as "environ" or "cmdline": first this
// process's, then its parent's, and so on up to the first that cannot be read.
std::vector<std::vector<std::string>> ReadAncestry(const char* file);

void Warn(std::string_view message);
// Debug is silent unless PLAIT_DEBUG is set.
bool DebugEnabled();
void Debug(std::string_view message);

// The thread blocks every signal, so that the application's handlers run on its own threads.
std::thread StartThread(const char* name, std::function<void()> body);
// Whether the calling thread came from StartThread.
bool IsOwnThread();

// From the kernel's secure generator.
std::string RandomBytes(size_t count);
uint64_t RandomId();

}  // namespace plait::core
