// Where exceptions become statuses, and statuses from C callbacks become exceptions again.
#pragma once

#include <string>
#include <string_view>

#include "core/text/text.h"
#include "plait/plait.h"

namespace plait::core {

// Records this thread's last failure, and returns `status`.
plait_status SetError(plait_status status, std::string_view message) noexcept;
const std::string& LastError();

// The exception being handled.
Error CurrentError();
plait_status SetCurrentError() noexcept;

// `body` returns nothing or a status.
template <typename Body>
plait_status Guard(Body body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return PLAIT_OK;
    } else {
      return body();
    }
  } catch (...) {
    return SetCurrentError();
  }
}

template <typename T>
T* NotNull(T* pointer, const char* name) {
  if (pointer == nullptr) Fail(PLAIT_ERROR_INVALID, name, " is null; pass a valid one");
  return pointer;
}

}  // namespace plait::core
