// Where and when a report was made.
#pragma once

#include <string>

namespace plait::tools {

// "Xeon 6338, 64 of 128 processors, 512 GiB, Linux 6.1.0 x86_64"
std::string DescribeMachine();
// "2026-01-31T09:00:00Z"
std::string TimeNow();

}  // namespace plait::tools
