#include "pytorch/csrc/completer.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace plait::pytorch {
namespace {

// Transfers end in any order, so they are polled.
constexpr auto kTransferPause = 1ms;
// For a callback that never returns.
constexpr auto kStopPatience = 5s;

thread_local bool is_completer = false;
std::atomic<bool> python_is_ending = false;
std::atomic<pid_t> completers_process = 0;
std::atomic<int> completers_at_work = 0;

}  // namespace

void Completer::Watch(std::shared_ptr<Operation> operation) {
  const std::lock_guard lock(mutex_);
  watched_.push_back(std::move(operation));
  changed_.notify_all();
  if (running_) return;
  if (completers_process.exchange(getpid()) != getpid()) completers_at_work = 0;
  std::thread([self = shared_from_this()] { self->Serve(); }).detach();
  running_ = true;
}

void Completer::Drain() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
  changed_.notify_all();
}

bool Completer::IsCaller() { return is_completer || python_is_ending; }

void Completer::StopAll() {
  python_is_ending = true;
  const auto deadline = Deadline(kStopPatience);
  while (completers_process == getpid() && completers_at_work != 0 && Deadline() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

void Completer::Serve() {
  is_completer = true;
  pthread_setname_np(pthread_self(), "plait-torch");
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !watched_.empty() || draining_; });
    if (watched_.empty()) {
      running_ = false;
      return;
    }
    ++completers_at_work;
    if (python_is_ending) {
      --completers_at_work;
      changed_.wait(lock, [] { return false; });
    }
    std::vector<std::shared_ptr<Operation>> operations(watched_.begin(), watched_.end());
    lock.unlock();
    Attend(operations);
    lock.lock();
    std::erase_if(watched_, [](const auto& each) { return each->over(); });
    lock.unlock();
    // Freeing a tensor may take the GIL.
    operations.clear();
    --completers_at_work;
  }
}

void Completer::Attend(const std::vector<std::shared_ptr<Operation>>& operations) {
  const bool all_in_order = std::ranges::all_of(
      operations, [](const auto& each) { return each->posted() && each->in_order(); });
  bool waited = false;
  bool is_held_up = false;
  for (const std::shared_ptr<Operation>& operation : operations) {
    if (!operation->posted() || (is_held_up && operation->in_order())) continue;
    // After one wait it takes all that have ended, or a backlog would cost a pass for each.
    const auto patience = waited || !operation->in_order() ? 0ms
                          : all_in_order                   ? kSignalPause
                                                           : kTransferPause;
    const bool ended = operation->AwaitCompletion(patience);
    waited |= operation->in_order() && (!ended || operation->over());
    is_held_up |= operation->in_order() && !ended;
    if (const std::string failure = operation->late_failure();
        operation->over() && !failure.empty()) {
      std::fprintf(stderr,
                   "plait: later work on a stream has used the undefined result of a failure: %s\n",
                   failure.c_str());
    }
  }
  if (!waited) std::this_thread::sleep_for(kTransferPause);
}

}  // namespace plait::pytorch
