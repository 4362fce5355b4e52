// Runs one group's operations over its plugin. Thread-safe, and only Run and Close block.
// engine.cc is the path of an operation that succeeds, alone.cc a blocking call's short cut on it,
// failure.cc the path of one that fails, and device_requests.cc what device memory adds to them.
//
// Once a request is accepted, nothing throws past it: a lack of memory fails the request instead.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>

#include "core/device/lane.h"
#include "core/device/relay.h"
#include "core/engine/deadlines.h"
#include "core/engine/request.h"
#include "core/engine/sleepers.h"
#include "core/engine/transports.h"
#include "core/membership/membership.h"
#include "core/operation/validate.h"
#include "core/os/light_mutex.h"
#include "core/os/recent_time.h"
#include "core/recorder/recorder.h"
#include "core/registry/backend.h"

namespace plait::core {

struct EngineSettings {
  std::string name;
  Tuning tuning;
  uint64_t timeout_ms;
  std::chrono::microseconds spin;
  std::optional<Topology> hosts{};
  bool strict_check;
  uint64_t stage_bytes;
  DeviceChoice device;
  // Only for "auto". Takes the name of a device plugin.
  std::function<std::unique_ptr<Opening>(const std::string&)> open_device{};
};

class Engine final : public std::enable_shared_from_this<Engine>, TaskOwner, WorkOwner, Carrier {
 public:
  static constexpr uint64_t kMaxPending = uint64_t{1} << 20;

  // Owns the transports from here on.
  static std::shared_ptr<Engine> Make(const Backend& backend, const Transports& transports,
                                      const DeviceTransport& on_device,
                                      std::shared_ptr<Membership> membership,
                                      EngineSettings settings);
  Engine(const Backend& backend, const Transports& transports, const DeviceTransport& on_device,
         std::shared_ptr<Membership> membership, EngineSettings settings);

  void CheckRoom(uint64_t count) const {
    if (count > kMaxPending - pending_count_.load(std::memory_order_relaxed)) RefuseForRoom(count);
  }
  // Accepts every operation into its request, or throws and accepts none. Returns the time.
  Time Submit(std::span<const plait_op* const> ops, std::span<Request* const> requests);
  // Submits one operation, waits for it, and reports. Throws if it is refused. Unless it is marked
  // hot, g++ takes what follows its many checks for a rare path.
  [[gnu::flatten, gnu::hot]] plait_status Run(const plait_op* op, plait_result* result);
  static constexpr std::array<const plait_op*, 1> kOneCollective{};
  // Runs a check on a call to `ops`. If that throws, their collectives use up their numbers.
  template <typename Check>
  auto Validate(std::span<const plait_op* const> ops, Check check) {
    try {
      return check();
    } catch (...) {
      const Lock lock(mutex_);
      UseUpNumbers(ops);
      throw;
    }
  }
  // Does a bounded amount of work, and returns whether anything happened. `now` may lag a little.
  bool Advance(Time now);
  // From now.
  void SetTimeout(Request& request, uint64_t timeout_ms);
  void Abort(const std::string& reason);
  // As Abort, but passes on the cause of any failure that is already known.
  void Abandon();
  // Ends what is pending, and releases the plugin and the membership.
  void Close();
  // Delivers the sends that have completed. Nothing else ends.
  void CloseAtExit();
  void Dump(const std::string& directory);

  struct Nap {
    Time until;
    Transports::Descriptors descriptors = Transports::kNoDescriptors;
  };
  // How to sleep until Advance has work, once among the sleepers. Nothing if it may have some now.
  std::optional<Nap> PrepareNap();
  // Gives a plugin the idle progress that it needs, once the group has been left alone a while.
  // May add `bell` to the sleepers.
  Nap Tend(const Doorbell& bell);
  Sleepers& sleepers() { return sleepers_; }

  const Backend& backend() const { return backend_; }
  const EngineSettings& settings() const { return settings_; }
  bool closed() const { return closed_; }
  // "group "world", rank 2 of 4: ".
  std::string ErrorPrefix() const;
  uint64_t pending_callbacks() const { return pending_callbacks_; }
  bool has_work() const {
    return !closed_ && (pending_count_ != 0 || summoned_ || (trace_directory_ && news_));
  }

  // For the background thread, which leaves a group to the threads that wait on it.
  std::atomic<int> waiters = 0;
  std::atomic<bool> enlisted = false;

 private:
  using Lock = std::unique_lock<LightMutex>;

  [[noreturn, gnu::noinline]] static void RefuseForRoom(uint64_t count);

  void Post(std::span<const plait_task* const> tasks) override;
  bool Supports(const plait_task& task) override;
  void OnComplete(Task& task, const plait_outcome& outcome) override;
  void OnEnqueued(Task& /*task*/) override {}
  void OnWorkEnqueued(Work& work) override;
  void OnWorkOver(Work& work) override;

  // engine.cc. All of these need the lock. Run inlines whatever is not marked otherwise.
  Transports::Load load() const {
    return {pending_transfers_ != 0, pending_local_transfers_ != 0, pending_collectives_ != 0};
  }
  void CountPending(const Request& request, int change);
  void PollBriefly(Transports::Load load);
  void PrepareAll(std::span<const plait_op* const> ops, std::span<Request* const> requests);
  void Prepare(const plait_op* given, Request& request);
  void CopyTimeoutAndCallback(const plait_op& op, Request& request) const;
  void UseUpNumbers(std::span<const plait_op* const> ops);
  [[noreturn, gnu::noinline]] void Refuse(std::span<const plait_op* const> ops, size_t culprit);
  // Releases the lock.
  [[gnu::noinline]] Time Admit(Lock& lock, std::span<Request* const> requests, bool polls);
  void Accept(Request& request, bool follows_transfer);
  void Number(Request& request);
  void Enlist(Request& request);
  void StartClock(Request& request);
  void Route(Request& request);
  [[gnu::noinline]] void MatchWithSelf(Request& request);
  void PostTransfers();
  bool NeedsNoRoutine(plait_kind kind) const;
  bool IsPlainNative(const plait_task& task) const;
  bool StartQueued();
  [[gnu::noinline]] void StartRoutine(Request& request);
  bool StepRoutine();
  bool Collect();
  void HoldQueue(Request& request);
  void Release(Request& request);
  void Conclude(Request& request, plait_status status);
  void Finish(Request& request, plait_status status, std::string_view message);
  [[gnu::noinline]] void FinishTruncated(Request& request);
  [[gnu::noinline]] void Explain(Request& request, std::string_view message);
  void Complete(Request& request);
  bool CallbacksDue() const {
    return !awaiting_callback_.empty() && callback_thread_ == std::thread::id();
  }
  [[gnu::noinline]] void RunCallbacks(Lock& lock);
  // Returns `changed`, or true if it ran callbacks.
  bool UnlockAndNotify(Lock& lock, bool changed);
  Record RecordOf(const Request& request, plait_status status) const;

  // exit.cc. Likewise.
  bool exited() const { return exiting_thread_ != std::thread::id(); }
  [[noreturn, gnu::noinline]] void RefuseWhileClosing();

  // alone.cc. Likewise.
  uint32_t KindsAlone() const;
  // False if the call must take its turn like any other.
  bool PrepareAlone(const plait_op* op, const plait_result* result);
  [[gnu::noinline]] plait_status JoinLate(Lock& lock, const plait_op& op, plait_result* result);
  [[gnu::noinline]] plait_status RunInTurn(Lock& lock, const plait_op* op, plait_result* result);

  // device_requests.cc. Likewise.
  const Backend* DeviceBackendFor(const plait_memory_provider* provider);
  [[gnu::noinline]] void PrepareOnDevice(const plait_op& op, Request& request);
  void OpenLane(const std::string& backend);
  void AnswerSummons();
  [[gnu::noinline]] void RouteOnDevice(Request& request);
  bool NeedsConfirmation() const;
  Routine HostRoutineOf(Request& request);
  bool devices_busy() const { return lane_.busy() || relay_.busy(); }
  [[gnu::noinline]] bool AdvanceDevices(Time now);
  bool Withdraw(Request& request);

  // failure.cc. Likewise.
  void AbortFor(const Cause& cause);  // Except this, which takes it.
  void OnNews(Event::Kind kind);
  [[gnu::noinline]] const Cause* StandingFailure(const Request& request) const;
  [[gnu::noinline]] void OnFault(Request& request);
  [[gnu::noinline]] void Review(Request* first, bool moving);
  void FailWhatIsLost(Request* first, bool moving, bool news);
  [[gnu::noinline]] void ExpireDeadlines();
  void TimeOut(Request& request);
  // For a handler of the exception that kept the request from starting.
  [[gnu::cold, gnu::noinline]] void FailToStart(Request& request);
  std::optional<Cause> CollectiveCause(const EventLog& log, const Request& request) const;
  struct Verdict {
    Cause cause;
    int lost_peer = -1;
  };
  std::optional<Verdict> Judge(const EventLog& log, Request& request, bool moving);
  std::vector<Verdict> Losses(const EventLog& log) const;
  std::optional<Verdict> JudgeAnySource(const EventLog& log) const;
  void Condemn(Request& request, const Cause& cause);
  [[gnu::noinline]] void Doom(Request& request, const Cause& cause);
  [[gnu::noinline]] void ForgetDoomed(Request& request);
  void Announce(Event::Kind kind, const Cause& cause, int index = 0);
  bool Cancel(const plait_task& task);
  bool CallOff(Request& transfer);
  void FailCollectives(const Cause& cause);
  void FailPeer(int peer, const Cause& cause);
  void FailEverything(const Cause& cause);
  [[gnu::noinline]] bool Reap();
  void DumpLocked(const std::string& directory, const std::string& failure);
  void DumpIfAsked(const std::string& failure);

  const Backend& backend_;
  const EngineSettings settings_;
  const GroupInfo group_;
  const std::optional<std::string> trace_directory_;

  LightMutex mutex_;
  Transports transports_;
  std::shared_ptr<Membership> membership_;
  Time now_;
  RecentTime recent_time_;
  uint64_t sequence_ = 0;
  Request* first_pending_ = nullptr;
  Request* last_pending_ = nullptr;
  std::atomic<uint64_t> pending_count_ = 0;  // Counts those awaiting a callback too.
  std::atomic<uint64_t> pending_callbacks_ = 0;
  int pending_transfers_ = 0;
  int pending_local_transfers_ = 0;
  int pending_collectives_ = 0;
  Deadlines deadlines_;
  SelfTransfers self_transfers_;
  RequestLine queue_;  // Collectives, and the transfers of a backend without tags.
  int queue_holders_ = 0;
  Request* in_routine_ = nullptr;
  std::vector<const plait_task*> transfers_;  // About to be posted together.
  RequestLine returned_;
  RequestLine awaiting_callback_;
  std::thread::id callback_thread_;
  Sleepers sleepers_;

  std::atomic<bool> news_ = false;  // The membership has an event that no review has seen.
  bool troubled_ = false;           // It has any at all.
  Time review_at_ = kNever;
  Request* first_doomed_ = nullptr;
  Request* last_doomed_ = nullptr;
  bool doomed_in_queue_ = false;
  std::thread::id exiting_thread_;
  bool closing_ = false;
  std::atomic<bool> closed_ = false;
  std::optional<Cause> group_failure_;
  std::optional<Cause> collective_failure_;
  std::map<int, Cause> peer_failures_;
  std::vector<bool> peers_ended_;  // By rank: gone, with what it sent still to be received.
  // By rank: whether a receive from any source has been told of its loss.
  std::vector<bool> losses_told_;
  // Abort reaches the plugin ahead of the lock, which a stuck call may hold.
  std::mutex abort_mutex_;
  std::optional<Cause> abort_cause_;

  const bool device_only_;
  const Backend* device_backend_;  // Null until "auto" has met one.
  std::string lane_backend_name_;  // Empty until the lane is being opened.
  int bound_device_ = -1;
  std::atomic<bool> summoned_ = false;
  Time devices_moved_;
  Lane lane_;
  Relay relay_;

  const uint32_t kinds_alone_ = KindsAlone();  // A bit for each that may take the short cut.
  Request alone_;
  // Its call went on past the first polls. The caller then has it, until it has read the result.
  std::atomic<bool> alone_in_use_ = false;

  Context context_;
  Recorder recorder_;
};

}  // namespace plait::core
