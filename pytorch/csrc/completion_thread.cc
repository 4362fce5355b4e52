#include "pytorch/csrc/completion_thread.h"

#include <unistd.h>

#include <atomic>
#include <thread>

namespace plait::pytorch {
namespace {

// Sends and receives end in any order, so they are polled.
constexpr auto kP2pPollInterval = 1ms;
// For a callback that never returns.
constexpr auto kStopTimeout = 5s;

thread_local bool is_completion_thread = false;
std::atomic<bool> python_is_ending = false;
std::atomic<pid_t> threads_process = 0;
std::atomic<int> busy_threads = 0;

}  // namespace

void CompletionThread::Watch(std::shared_ptr<Operation> operation) {
  const MutexLock lock(mutex_);
  if (watched_.empty()) changed_.notify_all();
  watched_.push_back(std::move(operation));
  if (running_) return;
  if (threads_process.exchange(getpid()) != getpid()) busy_threads = 0;
  std::thread([self = shared_from_this()] { self->Run(); }).detach();
  running_ = true;
}

void CompletionThread::StopWhenIdle() {
  const MutexLock lock(mutex_);
  stops_when_idle_ = true;
  changed_.notify_all();
}

bool CompletionThread::IsCurrentThread() { return is_completion_thread || python_is_ending; }

void CompletionThread::StopAll() {
  python_is_ending = true;
  const auto deadline = Deadline(kStopTimeout);
  while (threads_process == getpid() && busy_threads != 0 && Deadline() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

void CompletionThread::Run() {
  is_completion_thread = true;
  pthread_setname_np(pthread_self(), "plait-torch");
  for (;;) {
    MutexLock lock(mutex_);
    while (watched_.empty() && !stops_when_idle_) changed_.wait(lock);
    if (watched_.empty()) {
      running_ = false;
      return;
    }
    ++busy_threads;
    if (python_is_ending) {
      --busy_threads;
      changed_.wait(lock, [] { return false; });
    }
    std::vector<std::shared_ptr<Operation>> operations(watched_.begin(), watched_.end());
    lock.unlock();
    PollOnce(operations);
    lock.lock();
    std::erase_if(watched_, [](const auto& each) { return each->is_finished(); });
    lock.unlock();
    // Freeing a tensor may take the GIL.
    operations.clear();
    --busy_threads;
  }
}

void CompletionThread::PollOnce(const std::vector<std::shared_ptr<Operation>>& operations) {
  const bool all_in_order = std::ranges::all_of(
      operations, [](const auto& each) { return each->posted() && each->in_order(); });
  bool waited = false;
  bool is_held_up = false;
  for (const std::shared_ptr<Operation>& operation : operations) {
    if (!operation->posted() || (is_held_up && operation->in_order())) continue;
    // After one wait, take all that have ended. Otherwise a backlog would cost a loop for each.
    // Nobody is waiting for what is already on its stream, and a wait would compete with launches.
    const bool may_wait = operation->in_order() && !waited && !operation->is_delivered();
    const auto timeout = !may_wait ? 0ms : all_in_order ? kSignalInterval : kP2pPollInterval;
    const bool ended = operation->AwaitDelivery(timeout) && operation->AwaitCompletion(0ms);
    waited |= may_wait && (!operation->is_delivered() || ended);
    is_held_up |= operation->in_order() && !ended;
  }
  if (!waited) std::this_thread::sleep_for(kP2pPollInterval);
}

}  // namespace plait::pytorch
