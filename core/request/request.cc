#include "core/request/request.h"

#include "core/abi/guard.h"
#include "core/abi/sized.h"

namespace plait::core {

void CheckResult(const plait_result* result) {
  if (result != nullptr) CheckSized(result, "plait_result");
}

plait_status Request::Report(plait_result* out, plait_state goal) const {
  const plait_state now = visible_state.load(std::memory_order_acquire);
  if (now != PLAIT_COMPLETE) {
    if (out != nullptr) WriteSized({.state = now, .status = PLAIT_PENDING}, out);
    return now >= goal ? PLAIT_OK : PLAIT_PENDING;
  }
  if (out != nullptr) WriteSized(result, out);
  return result.status == PLAIT_OK ? PLAIT_OK : SetError(result.status, message);
}

}  // namespace plait::core
