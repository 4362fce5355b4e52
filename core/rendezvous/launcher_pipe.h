// `plait run --restart` must know which of its processes are members, so that it can end the
// replacements that wait for a job which has finished.
#pragma once

#include <string_view>

namespace plait::core {

// `state` is "waiting" or "member". Does nothing under any other launcher.
void TellLauncher(std::string_view state);
// Whether `plait run` started this process in place of one that died.
bool IsReplacement();

}  // namespace plait::core
