// The notices that a rank has heard about one group, and what follows from them. Every rank draws
// its errors from the same notices, so that all name the same culprit.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/health/notice.h"

namespace plait::core {

// Why an operation cannot finish.
struct Cause {
  plait_status status;
  std::string message;
  Time worded{};   // Before this, answers that would improve the message may still come.
  Time certain{};  // Before this, data already under way may still finish the operation.
};

class Board {
 public:
  explicit Board(int size) : size_(size) {}

  // False if it was known.
  bool Add(Notice notice);
  const Notice* Find(Notice::Kind kind, int rank, int index = 0) const;
  // In the order heard.
  const std::deque<Notice>& notices() const { return notices_; }

  // It will take no further part in the group.
  bool Gone(int rank) const;
  // It is gone for certain, and not just from this side of the network.
  bool Ceased(int rank) const;
  bool Died(int rank) const;
  // Whether it reports a death or a lost connection, and nothing better is known of that rank.
  bool IsLoss(const Notice& notice) const;
  bool AnyGone() const;
  // Those that are gone, or that had not answered a roll call in time.
  std::vector<int> Lost(Time now) const;

  std::optional<Cause> CollectiveCause(int64_t sequence) const;
  std::optional<Cause> CreationCause() const;
  // For transfers between `self` and `peer`.
  std::optional<Cause> TransferCause(int self, int peer) const;
  // Any death or failure, which ends everything on a backend that cannot isolate peers.
  std::optional<Cause> GroupCause() const;

 private:
  template <typename Predicate>
  std::optional<Cause> FirstCause(Predicate applies) const;
  Cause Explain(const Notice& notice) const;
  Cause CallRoll(const Notice& overdue) const;

  int size_;
  std::deque<Notice> notices_;
  std::map<std::tuple<Notice::Kind, int, int>, size_t> positions_;
};

}  // namespace plait::core
