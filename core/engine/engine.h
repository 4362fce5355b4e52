// Runs one group's operations. It holds the group's lock and its parts, and passes requests between
// them. Thread-safe, and only Run, Close and a device's abort block. submit.cc accepts requests,
// engine.cc advances them, results.cc ends them, fast_path.cc has the blocking calls, watchdog.cc
// looks for a stuck device, and shutdown.cc ends the group.
//
// Once a request is accepted, nothing throws past it: a lack of memory fails the request instead.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "core/engine/config.h"
#include "core/engine/device_requests.h"
#include "core/engine/failure_handler.h"
#include "core/engine/scheduler.h"
#include "core/membership/membership.h"
#include "core/os/light_mutex.h"
#include "core/os/recent_time.h"
#include "core/os/ticker.h"
#include "core/progress/source.h"
#include "core/recorder/recorder.h"
#include "core/registry/backend.h"
#include "core/request/requests.h"
#include "core/settings/settings.h"
#include "core/text/text.h"
#include "core/transport/transports.h"
#include "plait/mutex.hpp"

namespace plait::core {

class Engine final : public ProgressSource {
 public:
  // Owns the transports from here on.
  static std::shared_ptr<Engine> Make(const Backend& backend, const Transports& transports,
                                      const DeviceTransport& on_device,
                                      const std::shared_ptr<Membership>& membership,
                                      EngineConfig config);
  Engine(const Backend& backend, const Transports& transports, const DeviceTransport& on_device,
         std::shared_ptr<Membership> membership, EngineConfig config);

  // Accepts every operation into its request, or throws and accepts none. Returns the time.
  Time Submit(std::span<const plait_op* const> ops, std::span<Request* const> requests,
              bool polls = false) PLAIT_EXCLUDES(mutex_);
  // Submits one operation, waits for it, and reports. Throws if it is refused. Unless it is marked
  // hot, g++ takes what follows its many checks for a rare path.
  [[gnu::flatten, gnu::hot]] plait_status Run(const plait_op* op, plait_result* result)
      PLAIT_EXCLUDES(mutex_);
  // Calls `check`. If that throws, the collectives among `ops` still use up their numbers, so that
  // the next one cannot be paired with another rank's earlier call.
  template <typename Check>
  auto Validate(std::span<const plait_op* const> ops, Check check) PLAIT_EXCLUDES(mutex_) {
    try {
      return check();
    } catch (...) {
      const LightLock lock(mutex_);
      UseUpNumbers(ops);
      throw;
    }
  }
  static constexpr std::array<const plait_op*, 1> kOneCollective{};
  void CheckRoom(uint64_t count) const {
    if (count > kMaxPendingRequests - incomplete_.load(std::memory_order_relaxed)) {
      Fail(PLAIT_ERROR_LIMIT, "a group has at most ", kMaxPendingRequests,
           " pending operations; wait for some before posting ", count, " more");
    }
  }
  // From now.
  void SetTimeout(Request& request, uint64_t timeout_ms) PLAIT_EXCLUDES(mutex_);
  void Dump(const std::string& directory) PLAIT_EXCLUDES(mutex_);
  // These two reach only thread-safe parts.
  void OnDeviceFailure(plait_device_failure_callback callback, void* context)
      PLAIT_THREAD_SAFETY(no_thread_safety_analysis) {
    devices_.failure_callback().Set(callback, context, ErrorPrefix());
  }
  int bound_device() const PLAIT_THREAD_SAFETY(no_thread_safety_analysis) {
    return devices_.bound_device();
  }

  void Abort(const Cause& cause) PLAIT_EXCLUDES(mutex_);
  // Ends what is pending, and releases the plugins and the membership.
  void Close() PLAIT_EXCLUDES(mutex_);

  bool Advance(Time now) override PLAIT_EXCLUDES(mutex_);
  std::optional<WaitSet> PrepareToSleep() override PLAIT_EXCLUDES(mutex_);
  WaitSet IdleProgress(const Doorbell& bell) override PLAIT_EXCLUDES(mutex_);
  // Delivers the sends that have completed. Nothing else ends.
  void CloseAtExit() override;
  bool closed() const override { return phase_ == Phase::kClosed || phase_ == Phase::kExited; }
  bool has_work() const override {
    return !closed() && (incomplete_ != 0 || phase_ == Phase::kDraining || device_requested_ ||
                         (trace_directory_ && new_events_));
  }

  const Backend& backend() const { return backend_; }
  // "group "world", rank 2 of 4: ".
  std::string ErrorPrefix() const;
  bool IsToSelf(const Request& request) const {
    return request.view.peer == group_.rank && IsPointToPoint(request.view.kind);
  }
  uint64_t pending_callbacks() const { return pending_callbacks_; }

 private:
  enum class Phase : uint8_t {
    kOpen,
    kClosing,   // Close is waiting for the pending requests.
    kDraining,  // Close has returned, but requests are still on a busy stream.
    kClosed,
    kExited,
  };

  // Only the lock's holder writes a counter, so this needs no atomic addition.
  static void AddTo(std::atomic<uint64_t>& counter, int change) {
    counter.store(counter.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
  }

  // submit.cc
  // Returns whether the requests are all on their streams, and nothing else has changed.
  [[gnu::noinline]] bool AfterDevicePost(std::span<Request* const> requests) PLAIT_REQUIRES(mutex_);
  void PrepareAll(std::span<const plait_op* const> ops, std::span<Request* const> requests)
      PLAIT_REQUIRES(mutex_);
  void Prepare(const plait_op* given, Request& request, const Request* previous)
      PLAIT_REQUIRES(mutex_);
  uint64_t TimeoutOf(const plait_op& op) const {
    return op.timeout_ms != 0 ? op.timeout_ms : config_.timeout_ms;
  }
  void UseUpNumbers(std::span<const plait_op* const> ops) PLAIT_REQUIRES(mutex_);
  void Number(Request& request) PLAIT_REQUIRES(mutex_);
  void AddPending(Request& request) PLAIT_REQUIRES(mutex_);
  void StartClock(Request& request) PLAIT_REQUIRES(mutex_);

  // engine.cc
  void PollBriefly(Transports::Load load) PLAIT_REQUIRES(mutex_);
  void OnEvent(Event::Kind kind);
  [[gnu::noinline]] void Review(Request* first, bool data_arriving) PLAIT_REQUIRES(mutex_);
  [[gnu::noinline]] void OpenRequestedDevice() PLAIT_REQUIRES(mutex_);

  // results.cc
  bool Collect() PLAIT_REQUIRES(mutex_);
  [[gnu::noinline]] void CollectFault(Request& request) PLAIT_REQUIRES(mutex_);
  [[gnu::noinline]] bool FinishFailed() PLAIT_REQUIRES(mutex_);
  void Finish(Request& request, plait_status status, std::string_view message)
      PLAIT_REQUIRES(mutex_);
  void SetStatus(Request& request, plait_status status) PLAIT_REQUIRES(mutex_);
  void Complete(Request& request) PLAIT_REQUIRES(mutex_);
  bool callbacks_due() const PLAIT_REQUIRES(mutex_) {
    return !requests_.in<State::kCallback>().empty() && callback_thread_ == std::thread::id();
  }
  // Releases the lock during each callback.
  [[gnu::noinline]] void RunCallbacks() PLAIT_REQUIRES(mutex_);
  Record RecordOf(const Request& request, plait_status status) const PLAIT_REQUIRES(mutex_);
  void DumpOnFailure(const Cause& cause);
  void DumpLocked(const std::string& directory, const std::string& failure) PLAIT_REQUIRES(mutex_);

  // fast_path.cc
  bool PrepareFastPath(const plait_op* op, const plait_result* result) PLAIT_REQUIRES(mutex_);
  [[gnu::noinline]] Time LeaveFastPath(const plait_op& op) PLAIT_REQUIRES(mutex_);
  [[gnu::noinline]] plait_status AwaitFastRequest(Time now, plait_result* result);
  [[gnu::noinline]] plait_status SubmitAndWait(const plait_op* op, plait_result* result);

  // watchdog.cc
  struct LaunchSeen {
    uint64_t visits = 0;
    Time since{};
  };
  // For each request on the device plugin.
  void WatchOver(const Request& request) PLAIT_REQUIRES(mutex_);
  void WatchLaunch(Membership& membership, LaunchSeen& seen);
  // These three return whether they have failed the group's collectives.
  bool WatchRequests() PLAIT_REQUIRES(mutex_);
  bool WatchReplays() PLAIT_REQUIRES(mutex_);
  bool WatchAborts() PLAIT_REQUIRES(mutex_);

  // shutdown.cc
  [[noreturn, gnu::noinline]] void RefuseWhileClosing() PLAIT_REQUIRES(mutex_);
  bool TryLockAWhile() PLAIT_THREAD_SAFETY(try_acquire_capability(true, mutex_));
  void AbortPlugins(const Cause& cause);
  [[gnu::noinline]] void Release() PLAIT_REQUIRES(mutex_);

  const Backend& backend_;
  const EngineConfig config_;
  const GroupInfo group_;
  const bool device_only_;
  const std::optional<std::string> trace_directory_;

  LightMutex mutex_;
  std::shared_ptr<Membership> membership_ PLAIT_GUARDED_BY(mutex_);
  Transports transports_ PLAIT_GUARDED_BY(mutex_);
  Requests requests_ PLAIT_GUARDED_BY(mutex_);
  DeviceRequests devices_ PLAIT_GUARDED_BY(mutex_);
  Scheduler scheduler_ PLAIT_GUARDED_BY(mutex_);
  FailureHandler failures_ PLAIT_GUARDED_BY(mutex_);
  Time now_ PLAIT_GUARDED_BY(mutex_);
  RecentTime recent_time_ PLAIT_GUARDED_BY(mutex_);
  uint64_t sequence_ PLAIT_GUARDED_BY(mutex_) = 0;  // Of the last collective.
  std::thread::id callback_thread_ PLAIT_GUARDED_BY(mutex_);
  std::thread::id exiting_thread_ PLAIT_GUARDED_BY(mutex_);

  // Written under `mutex_`, and read with no lock.
  std::atomic<Phase> phase_ = Phase::kOpen;
  std::atomic<uint64_t> incomplete_ = 0;
  std::atomic<uint64_t> pending_callbacks_ = 0;
  // Set by the control mesh's thread.
  std::atomic<bool> new_events_ = false;
  std::atomic<bool> device_requested_ = false;

  // An abort reaches the plugins without `mutex_`, which a call that is stuck in one may hold.
  Mutex abort_mutex_;
  std::optional<Cause> abort_cause_ PLAIT_GUARDED_BY(abort_mutex_);
  std::optional<Cause> device_abort_cause_ PLAIT_GUARDED_BY(abort_mutex_);  // The watchdog's.

  // `mutex_` guards the request until its call leaves the fast path. It then belongs to that call,
  // which clears the flag once it has read the result.
  Request fast_request_;
  std::atomic<bool> fast_request_taken_ = false;

  Recorder recorder_ PLAIT_GUARDED_BY(mutex_);

  // The latest operation's on the device plugin. It bounds a stall too.
  std::atomic<uint64_t> device_timeout_ms_ = 0;
  uint64_t posts_since_retiring_ PLAIT_GUARDED_BY(mutex_) = 0;
  bool is_watched_ PLAIT_GUARDED_BY(mutex_) = false;
  bool answered_abort_ PLAIT_GUARDED_BY(mutex_) = false;  // Without failing.
  Ticker watchdog_;                                       // Last, since its thread uses the rest.
};

}  // namespace plait::core
