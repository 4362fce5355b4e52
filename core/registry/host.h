// The table that the core hands to every plugin.
#pragma once

#include <string>

#include "core/abi/guard.h"
#include "core/operation/traits.h"
#include "plait/plugin.h"

namespace plait::core {

extern const plait_host kHost;

// Runs a plugin's function that returns a status, and throws its failure with `context` before it.
template <typename Function>
void CallPlugin(const std::string& context, Function function) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the next line overwrites it.
  const std::string earlier = LastError();
  SetError(PLAIT_OK, "it gave no reason");
  const plait_status status = function();
  if (status != PLAIT_OK) Fail(KnownFailure(status), context, LastError());
  SetError(PLAIT_OK, earlier);
}

}  // namespace plait::core
