// The events that a rank has heard about one group, and what follows from them. Every rank draws
// its errors from the same events, so that all name the same culprit.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/membership/event.h"

namespace plait::core {

// Why an operation cannot finish.
struct Cause {
  plait_status status;
  std::string message;
  Time report_after{};  // Before this, answers that would improve the message may still come.
  Time fail_after{};    // Before this, data already under way may still finish the operation.
};

class EventLog {
 public:
  explicit EventLog(int size) : size_(size) {}

  // False if an event with the same key is already there.
  bool Add(Event event);
  const Event* Find(Event::Kind kind, int rank, int index = 0) const;
  // In the order heard.
  const std::deque<Event>& events() const { return events_; }

  // The rank will take no further part in the group.
  bool Gone(int rank) const;
  // The rank is gone for certain, and not just from this side of the network.
  bool ProvenGone(int rank) const;
  bool Died(int rank) const;
  // Whether `event` reports a death or a lost connection, and nothing better is known of that rank.
  bool IsLoss(const Event& event) const;
  bool AnyGone() const;
  bool AllReadyToGrow(const std::vector<int>& ranks) const;
  // Whether any rank has begun an abort of at least this scope.
  bool HasAbort(AbortScope scope) const;
  // The ranks that are gone, or that did not answer a kTimedOut in time.
  std::vector<int> Lost(Time now) const;

  // Why the collective with this number, or the creation of the group, cannot finish, if it cannot.
  std::optional<Cause> CollectiveCause(int64_t sequence) const;
  std::optional<Cause> CreationCause() const;
  // For sends and receives between `self` and `peer`.
  std::optional<Cause> PointToPointCause(int self, int peer) const;
  // Any death or failure, which ends everything on a backend that cannot isolate peers.
  std::optional<Cause> GroupCause() const;

 private:
  template <typename Predicate>
  std::optional<Cause> FirstCause(Predicate applies) const;
  Cause Explain(const Event& event) const;
  Cause ExplainTimeout(const Event& timeout) const;

  int size_;
  std::deque<Event> events_;
  std::map<std::tuple<Event::Kind, int, int>, size_t> positions_;
};

}  // namespace plait::core
