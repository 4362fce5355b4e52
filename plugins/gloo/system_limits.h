// Tells the system's limits from other failures. Gloo reports both as text, or by ending the
// process.
#pragma once

#include <exception>
#include <string>

#include "plait/error.hpp"

namespace plait::gloo_plugin {

// Throws unless `count` more descriptors can be opened. It opens none.
void RequireDescriptors(int count);

// PLAIT_ERROR_LIMIT, with the limit's name, if that is why `step` failed. Otherwise `status`.
Error Explain(const std::string& step, const std::exception& error, plait_status status);

}  // namespace plait::gloo_plugin
