#include "pytorch/csrc/device_failures.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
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

DeviceFailures::Entry::Entry(std::shared_ptr<DeviceFailures> owner) : owner_(std::move(owner)) {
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

std::shared_ptr<DeviceFailures> DeviceFailures::Watch(const Group& group, FailurePolicy policy,
                                                      std::shared_ptr<Devices> devices) {
  auto made = std::make_shared<DeviceFailures>(policy, std::move(devices));
  const plait_device_failure_callback callback = [](void* self, plait_status status,
                                                    const char* message, int32_t has_graphs) {
    static_cast<DeviceFailures*>(self)->OnFailure(Error(status, message), has_graphs != 0);
  };
  Check(plait_group_on_device_failure(group.get(), callback, made.get()));
  AllWatches& all = Watches();
  const MutexLock lock(all.mutex);
  std::erase_if(all.each, [](const auto& watch) { return watch.second.expired(); });
  all.each.emplace_back(getpid(), made);
  return made;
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
  AllWatches& all = Watches();
  MutexLock lock(all.mutex);
  const auto watches = all.each;
  lock.unlock();
  for (const auto& [process, watch] : watches) {
    if (const auto failures = process == getpid() ? watch.lock() : nullptr) {
      failures->Drain(while_waiting);
    }
  }
}

}  // namespace plait::pytorch
