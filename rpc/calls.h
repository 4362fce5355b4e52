// The calls that a worker has made, from when they are admitted until they are answered.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <set>
#include <unordered_map>

#include "plait/mutex.hpp"
#include "rpc/scheduler.h"

namespace plait::rpc::detail {

// Plain data, so that threads share no exception.
struct Failure {
  static Failure Current();  // Of the exception that is being handled.
  // Reads a kFailure or kAbort frame.
  static Failure In(const Frame& frame);

  RemoteError ToError() const { return {status, kind, text}; }
  Frame ToFrame(Kind frame_kind) const;
  // With a text that says on which worker it happened.
  Failure On(const std::string& worker) const {
    return {status, kind, "on " + worker + ": " + text};
  }

  plait_status status;
  std::string kind;
  std::string text;
};

// A call is done once it has an outcome, which may be a timeout. It is settled once no reply can
// come any more.
struct Call {
  using Hook = std::function<void(Call&)>;

  std::weak_ptr<Worker> worker{};
  int32_t peer = 0;
  std::string title{};
  std::chrono::milliseconds timeout{};
  Time deadline = kNever;
  uint64_t id = 0;
  uint64_t depth = 0;
  uint64_t context = 0;
  bool is_limited = false;   // It counts against the peer's flow-control window.
  bool is_farewell = false;  // A kLeave. Workers that leave at once must not wait for each other's.
  uint64_t bytes = 0;
  // These run on any thread, even the poller. Once the call is admitted, Calls' mutex guards them.
  std::vector<Hook> when_done{};
  Hook when_settled{};

  std::atomic<bool> is_done = false;
  Message reply{};
  std::optional<Failure> error{};
};

class Calls {
 public:
  explicit Calls(Worker& worker) : worker_(worker) {}

  // Waits for room in the window, and gives the call an id. False if the call has failed instead.
  bool Admit(const std::shared_ptr<Call>& call);
  void Settle(int32_t peer, uint64_t id, Message reply, const std::optional<Failure>& error);
  void WhenDone(const std::shared_ptr<Call>& call, Call::Hook hook);
  // Fails the pending calls to `peer`, which the directory shows as lost. With none, fails all.
  void OnPeerLost(std::optional<int32_t> peer);
  // Keeps `token` until the calls that are now pending are done: those to `peer`, or with none,
  // all.
  void HoldUntilDone(std::optional<int32_t> peer, const std::shared_ptr<void>& token);
  // Whether a call at this depth could be nested in one of the program's pending calls.
  bool MayHaveCaused(uint64_t depth) const;
  Time Expire(Time now);

  uint64_t unanswered() const;
  bool are_all_done() const { return outstanding_ == 0; }
  uint64_t total() const { return next_id_; }

 private:
  struct Window {
    uint64_t calls = 0;
    uint64_t bytes = 0;
  };

  bool HasRoom(const Call& call) const PLAIT_REQUIRES(mutex_);
  // Once `call`'s peer is lost.
  Failure LossOf(const Call& call) const;
  void Finish(Call& call, Message reply, const std::optional<Failure>& error, bool settles);
  Failure FailureOf(const Call& call, plait_status status, const std::string& why) const;

  Worker& worker_;
  std::atomic<uint64_t> next_id_ = 0;
  std::atomic<uint64_t> outstanding_ = 0;

  mutable Mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Call>> unanswered_ PLAIT_GUARDED_BY(mutex_);
  std::set<std::pair<Time, uint64_t>> deadlines_ PLAIT_GUARDED_BY(mutex_);
  // By worker and depth, so that no call waits for room that its own caller takes up.
  std::map<std::pair<int32_t, uint64_t>, Window> windows_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::rpc::detail
