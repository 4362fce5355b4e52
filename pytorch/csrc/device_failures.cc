#include "pytorch/csrc/device_failures.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <thread>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <utility>
#include <vector>

namespace plait::pytorch {
namespace {

using namespace std::chrono_literals;

// For a program that has started an operation to get to its wait, and so to the exception.
constexpr auto kWaiterGrace = 1s;
constexpr auto kRunningPollInterval = 200us;
// For the ranks to confirm operations whose kernels have finished.
constexpr auto kSettleTimeout = 250ms;

std::atomic<uint64_t> entries_made = 0;

struct AllWatches {
  Mutex mutex;
  // A forked child inherits its parent's.
  std::vector<std::pair<pid_t, std::weak_ptr<DeviceFailures>>> each PLAIT_GUARDED_BY(mutex);
};

AllWatches& Watches() {
  static auto* const all = new AllWatches;
  return *all;
}

// For a request that is enqueued, of which this takes no lock.
std::pair<plait_status, plait_state> StateOf(const Request& request) {
  plait_result result{sizeof(plait_result)};
  const plait_status status = plait_request_wait_enqueued(request.get(), 0, &result);
  return {status, result.state};
}

}  // namespace

FailurePolicy FailurePolicy::FromEnvironment() {
  enum Mode : uint8_t { kNoHandling, kTearDown, kCleanUpOnly, kSkipCleanUp };
  const bool blocks = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
  const int mode = c10d::getCvarInt(
      {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"}, kSkipCleanUp);
  return {!blocks && mode != kNoHandling && mode != kCleanUpOnly, blocks};
}

DeviceFailures::Entry::Entry(std::shared_ptr<DeviceFailures> owner)
    : owner_(std::move(owner)), number_(entries_made.fetch_add(1, std::memory_order_relaxed) + 1) {
  const MutexLock lock(owner_->mutex_);
  place_ = owner_->entries_.insert(owner_->entries_.end(), this);
}

DeviceFailures::Entry::~Entry() {
  const MutexLock lock(owner_->mutex_);
  owner_->entries_.erase(place_);
}

void DeviceFailures::Entry::SetRequests(std::span<const Request> requests) {
  const MutexLock lock(owner_->mutex_);
  requests_ = requests;
}

void DeviceFailures::Entry::BeginCall() {
  const MutexLock lock(owner_->mutex_);
  ++calls_;
  if (owner_->failure_) owner_->called_.notify_all();
}

std::optional<Error> DeviceFailures::Entry::EndCall() {
  const MutexLock lock(owner_->mutex_);
  --calls_;
  if (!owner_->must_tell_ && !(owner_->failure_ && IsUnsettled())) return std::nullopt;
  return owner_->Tell();
}

std::optional<Error> DeviceFailures::Entry::ReportDone() {
  const MutexLock lock(owner_->mutex_);
  if (owner_->failure_ && IsUnsettled()) return owner_->Tell();
  reported_done_ = true;
  return std::nullopt;
}

std::optional<Error> DeviceFailures::Tell() {
  if (std::exchange(must_tell_, false)) called_.notify_all();
  return failure_;
}

bool DeviceFailures::Entry::IsUnsettled() const {
  return enqueued_ && std::ranges::any_of(requests_, [](const Request& each) {
           return StateOf(each) != std::pair<plait_status, plait_state>(PLAIT_OK, PLAIT_COMPLETE);
         });
}

bool DeviceFailures::Entry::IsRunning() const {
  return enqueued_ && std::ranges::any_of(requests_, [](const Request& each) {
           return StateOf(each).second != PLAIT_COMPLETE;
         });
}

std::pair<std::shared_ptr<const Group>, std::shared_ptr<DeviceFailures>> DeviceFailures::Watch(
    Group group, FailurePolicy policy, std::shared_ptr<Devices> devices) {
  auto made = std::make_shared<DeviceFailures>(policy, std::move(devices));
  // A deleter lives as long as any weak pointer, and `made` has one.
  const std::shared_ptr<const Group> shared(new Group(std::move(group)),
                                            [kept = made](const Group* owned) mutable {
                                              delete owned;
                                              kept.reset();
                                            });
  made->group_ = shared;
  const plait_device_failure_callback callback = [](void* self, plait_status status,
                                                    const char* message, int32_t has_graphs) {
    static_cast<DeviceFailures*>(self)->OnFailure(Error(status, message), has_graphs != 0);
  };
  Check(plait_group_on_device_failure(shared->get(), callback, made.get()));
  AllWatches& all = Watches();
  const MutexLock lock(all.mutex);
  std::erase_if(all.each, [](const auto& watch) { return watch.second.expired(); });
  all.each.emplace_back(getpid(), made);
  return {shared, made};
}

std::vector<std::shared_ptr<DeviceFailures>> DeviceFailures::All() {
  std::vector<std::shared_ptr<DeviceFailures>> found;
  AllWatches& all = Watches();
  const MutexLock lock(all.mutex);
  for (const auto& [process, watch] : all.each) {
    if (auto each = process == getpid() ? watch.lock() : nullptr) found.push_back(std::move(each));
  }
  return found;
}

// The kernels still hold their streams, so nothing has seen their results yet.
void DeviceFailures::OnFailure(const Error& failure, bool has_graphs) {
  MutexLock lock(mutex_);
  failure_ = failure;
  const auto any = [this](auto test) {
    mutex_.AssertHeld();
    return std::ranges::any_of(entries_, test);
  };
  if (has_graphs || any([](Entry* each) { return each->reported_done_ && each->IsUnsettled(); })) {
    return EndProcessOrWarn(failure.what());
  }
  // A program may also synchronize the device, and never wait for the operation itself.
  const auto may_be_read = [](Entry* each) { return !each->needs_wait_ && each->IsUnsettled(); };
  if (!policy_.ends_process || !any(may_be_read)) return;
  must_tell_ = true;
  const auto will_be_told = [&]() PLAIT_REQUIRES(mutex_) {
    return !must_tell_ || any([](Entry* each) { return each->calls_ != 0; });
  };
  if (called_.wait_for(lock, kWaiterGrace, will_be_told)) return;
  EndProcessOrWarn(failure.what());
}

void DeviceFailures::OnLateFailure(const std::string& message) {
  const MutexLock lock(mutex_);
  EndProcessOrWarn(message);
}

void DeviceFailures::EndProcessOrWarn(const std::string& message) {
  if (policy_.ends_process && armed_) {
    std::fprintf(stderr,
                 "plait: %s\nplait: ending this process, since later work on the device would use "
                 "undefined data. To handle such failures yourself, set "
                 "TORCH_NCCL_ASYNC_ERROR_HANDLING=2\n",
                 message.c_str());
    std::abort();
  }
  if (std::exchange(warned_, true)) return;
  std::fprintf(stderr,
               "plait: later work on a stream may use the undefined result of a failure: %s\n",
               message.c_str());
}

void DeviceFailures::Disarm() {
  const MutexLock lock(mutex_);
  armed_ = false;
}

// A program that has synchronized its device takes its operations for over. Aborting them would
// fail them on the other ranks, and end those processes.
void DeviceFailures::BeforeAbort() {
  Disarm();
  const auto deadline = std::chrono::steady_clock::now() + kSettleTimeout;
  while (MaySettle() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(kRunningPollInterval);
  }
  if (policy_.ends_process) AbortWithFollowers();
}

bool DeviceFailures::MaySettle() {
  const MutexLock lock(mutex_);
  return !failure_ && std::ranges::any_of(entries_, &Entry::IsRunning);
}

DeviceFailures::Pending DeviceFailures::FindPending() {
  Pending pending;
  const MutexLock lock(mutex_);
  for (const Entry* each : entries_) {
    if (each->enqueued_ && !each->IsRunning()) continue;
    pending.first = std::min(pending.first, each->number_);
    pending.last = each->number_;
    if (each->reported_done_)
      pending.first_followed = std::min(pending.first_followed, each->number_);
  }
  return pending;
}

// The abort releases a stream, on which other groups' operations would send the undefined result
// to ranks that know of no failure. So those groups go first, while the stream is still held.
void DeviceFailures::AbortWithFollowers() {
  struct Each {
    Pending pending;
    std::shared_ptr<DeviceFailures> watch;
  };
  uint64_t undefined_from = FindPending().first_followed;
  if (undefined_from == UINT64_MAX) return;
  std::vector<Each> groups;
  for (const auto& watch : All()) groups.push_back({watch->FindPending(), watch});
  std::ranges::sort(groups, std::greater(), [](const Each& each) { return each.pending.last; });
  std::vector<Each> affected;
  for (const Each& each : groups) {
    if (each.pending.last < undefined_from) break;
    undefined_from = std::min(undefined_from, each.pending.first_followed);
    affected.push_back(each);
  }
  std::ranges::sort(affected, std::greater(), [](const Each& each) { return each.pending.first; });
  for (const Each& each : affected) each.watch->Disarm();
  for (const Each& each : affected) {
    const std::shared_ptr<const Group> group = each.watch->group_.lock();
    if (!group) continue;
    group->Abort(each.watch.get() == this
                     ? ""
                     : "its operations follow those of another group that the program aborted");
  }
}

bool DeviceFailures::AnyReportedDoneIsRunning() {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(entries_,
                             [](Entry* each) { return each->reported_done_ && each->IsRunning(); });
}

// Plait's background thread completes them.
void DeviceFailures::AwaitReportedDone(void (*while_waiting)()) {
  for (; AnyReportedDoneIsRunning(); while_waiting()) {
    std::this_thread::sleep_for(kRunningPollInterval);
  }
}

void DeviceFailures::Drain(void (*while_waiting)()) {
  AwaitReportedDone(while_waiting);
  for (const c10::Event& end : devices_->MarkReplays()) {
    for (; !end.query(); while_waiting()) std::this_thread::sleep_for(kRunningPollInterval);
  }
}

void DeviceFailures::DrainAll(void (*while_waiting)()) {
  for (const auto& watch : All()) watch->Drain(while_waiting);
}

}  // namespace plait::pytorch
