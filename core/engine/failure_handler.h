// Carries out failures. It marks a request as failed, makes the plugin let go of its buffers by the
// narrowest means that the plugin offers, and tells the other ranks. Not thread-safe.
//
// From narrow to wide, a failure takes: one send or receive; all those with one peer; all
// collectives; the whole group. The last three are permanent.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "core/engine/device_requests.h"
#include "core/engine/scheduler.h"
#include "core/membership/membership.h"
#include "core/request/requests.h"
#include "core/transport/transports.h"

namespace plait::core {

class FailureHandler {
 public:
  // `dump` gets the cause of each permanent failure, and must not throw.
  FailureHandler(const GroupInfo& group, Membership& membership, Requests& requests,
                 Transports& transports, DeviceRequests& devices, const Scheduler& scheduler,
                 std::function<void(const Cause&)> dump);

  // Whether there has been no event and no failure, so that new requests need no review.
  bool healthy() const { return healthy_; }
  // When Review must run again, even with no new event.
  Time review_at() const { return review_at_; }
  const std::optional<Cause>& collective_failure() const { return collective_failure_; }

  // Fails a new request if a permanent failure covers it.
  [[gnu::noinline]] void ApplyEarlierFailure(Request& request);
  // Asks the failure policy about `first` and the pending requests after it; or about all of them,
  // if there are `new_events`.
  [[gnu::noinline]] void Review(Request* first, bool new_events, bool data_arriving, Time now);
  // For a request in kFaulted.
  void OnFault(Request& request, Time now);
  [[gnu::noinline]] void ExpireDeadlines(Time now);
  // For a request that ends with a failure.
  void OnReported(const Request& request) {
    if (request.lost_peer >= 0) losses_reported_[request.lost_peer] = true;
  }

  void Fail(Request& request, const Cause& cause);
  // And all operations on the device plugin.
  void FailCollectives(const Cause& cause);
  void FailGroup(const Cause& cause);
  // Whether the send or receive is now out of the host plugin's hands, with no harm to any other.
  bool TryCancel(Request& request);

 private:
  void ApplyPolicy(Request* first, bool new_events, bool data_arriving, Time now);
  void TimeOut(Request& request);
  void MarkFailed(Request& request, const Cause& cause);
  void FailPeer(int peer, const Cause& cause);
  void Announce(Event::Kind kind, const Cause& cause, int index = 0);
  bool isolates_peers() const {
    return (group_.capabilities & PLAIT_CAPABILITY_PEER_ISOLATION) != 0;
  }

  const GroupInfo& group_;
  Membership& membership_;
  Requests& requests_;
  Transports& transports_;
  DeviceRequests& devices_;
  const Scheduler& scheduler_;
  const std::function<void(const Cause&)> dump_;

  bool healthy_ = true;
  Time review_at_ = kNever;
  std::optional<Cause> group_failure_;
  std::optional<Cause> collective_failure_;
  std::map<int, Cause> peer_failures_;
  std::vector<bool> peers_ended_;  // By rank: it is gone, but what it sent can still be received.
  std::vector<bool> losses_reported_;
};

// Unlike the copy constructor, it cannot fail.
Cause CopyOf(const Cause& cause);

}  // namespace plait::core
