#include "core/abi/guard.h"

#include <new>

#include "core/os/per_thread.h"

namespace plait::core {
namespace {

struct ThreadError {
  std::string message;
};

// Made ahead, since copying an exception allocates nothing and making one does.
const Error& OutOfMemory() {
  static const auto* const error = new Error(PLAIT_ERROR_LIMIT, "out of memory");
  return *error;
}
[[gnu::constructor]] void MakeOutOfMemory() { OutOfMemory(); }

}  // namespace

plait_status SetError(plait_status status, std::string_view message) noexcept {
  try {
    PerThread<ThreadError>().message = message;
  } catch (const std::bad_alloc&) {
    return PLAIT_ERROR_LIMIT;
  }
  return status;
}

const std::string& LastError() { return PerThread<ThreadError>().message; }

Error CurrentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
  } catch (const std::exception& error) {
    return {PLAIT_ERROR_SYSTEM, error.what()};
  } catch (...) {
    return {PLAIT_ERROR_SYSTEM, "an exception of unknown type"};
  }
}

plait_status SetCurrentError() noexcept {
  const Error error = CurrentError();
  return SetError(error.status(), error.what());
}

}  // namespace plait::core
