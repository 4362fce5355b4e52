#include "pytorch/csrc/error_state.h"

#include <cstdio>
#include <system_error>
#include <thread>
#include <utility>

#include "pytorch/csrc/interpreter.h"

namespace plait::pytorch {
namespace {

// How long hooks may hold up an error. PyTorch's own writes to a store, whose host may be silent.
constexpr auto kHookTimeout = 5s;

thread_local bool is_hook_thread = false;

void RunHook(int64_t id, const std::function<void()>& hook) {
  try {
    hook();
  } catch (const std::exception& error) {
    std::fputs(c10::str("plait: abort hook ", id, " failed: ", error.what(), "\n").c_str(), stderr);
  }
}

}  // namespace

void AbortHooks::Register(int64_t id, std::function<void()> hook) {
  TORCH_CHECK_VALUE(hook, "abort hook ", id, " is None; pass a function");
  auto shared = std::make_shared<const std::function<void()>>(std::move(hook));
  const MutexLock lock(mutex_);
  hooks_[id].swap(shared);
}

void AbortHooks::Unregister(int64_t id) {
  Hooks::node_type removed;
  const MutexLock lock(mutex_);
  removed = hooks_.extract(id);
}

void AbortHooks::Clear() {
  Hooks removed;
  const MutexLock lock(mutex_);
  hooks_.swap(removed);
}

bool AbortHooks::empty() const {
  const MutexLock lock(mutex_);
  return hooks_.empty();
}

std::shared_future<void> AbortHooks::Start() {
  std::promise<void> done;
  std::shared_future<void> result = done.get_future();
  const MutexLock lock(mutex_);
  if (hooks_.empty()) return {};
  try {
    std::thread([hooks = hooks_, done = std::move(done)]() mutable {
      is_hook_thread = true;
      for (const auto& [id, hook] : hooks) RunHook(id, *hook);
      hooks.clear();
      done.set_value();
    }).detach();
  } catch (const std::system_error& error) {
    std::fprintf(stderr, "plait: cannot start a thread for the abort hooks: %s\n", error.what());
  }
  return result;
}

void ErrorState::RunHooksOnce(const std::optional<Error>& failure) {
  MutexLock lock(mutex_);
  if (!std::exchange(has_ended_, true)) {
    failure_ = failure;
    hooks_done_ = hooks_->Start();
    hooks_deadline_ = std::chrono::steady_clock::now() + kHookTimeout;
  }
  const std::shared_future<void> done = hooks_done_;
  const auto deadline = hooks_deadline_;
  lock.unlock();
  if (done.valid() && !is_hook_thread) WithoutGil([&] { done.wait_until(deadline); });
}

bool ErrorState::OnLeave() {
  const MutexLock lock(mutex_);
  return std::exchange(has_ended_, true);
}

std::optional<Error> ErrorState::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

// In Gloo's words, by which torchft's tests, and scripts like them, tell a lost peer.
std::string ErrorState::Describe(const Error& failure) const {
  if (!reconfigurable_ || failure.status() != PLAIT_ERROR_PEER_LOST) return failure.what();
  return c10::str(failure.what(), ". Connection closed by peer: reconfigure the group to go on");
}

}  // namespace plait::pytorch
