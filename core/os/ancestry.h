// The processes that started this one, as far as /proc shows them to it.
#pragma once

#include <string>
#include <vector>

namespace plait::core {

// The NUL-separated words of /proc/PID/`file`, such as "environ" or "cmdline": first this
// process's, then its parent's, and so on up to the first that cannot be read.
std::vector<std::vector<std::string>> ReadAncestry(const char* file);

}  // namespace plait::core
