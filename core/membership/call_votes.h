// Votes on whether a rank may launch a call on its device that was not predicted. Not thread-safe.
//
// The control mesh's threads vote, so no rank has to reach the call. A rank votes for its own call
// if it has made it, and otherwise for the first that it hears of, and is then bound to that. A
// call may be launched if the vote is unanimous, which takes log2 N rounds of dissemination.
#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <string_view>
#include <utility>

namespace plait::core {

// Calls that their ranks must make alike, and in the same order.
struct CallSeries {
  // All but the first are between two ranks. "Up" is toward the higher. The values are on the wire.
  enum class Kind : uint8_t { kCollectives, kBlocks, kMessagesUp, kMessagesDown };

  auto operator<=>(const CallSeries&) const = default;

  Kind kind;
  int peer = -1;
};

// For one series, whose ranks are numbered from 0.
class CallVotes {
 public:
  using Send = std::function<void(int rank, std::string_view body)>;
  CallVotes(int rank, int size, Send send) : rank_(rank), size_(size), send_(std::move(send)) {}

  // Notes this rank's next call. Returns 0 if it may be launched at once, or else its vote's
  // number.
  uint64_t Add(uint64_t signature, bool predicted);
  // Whether that vote, and all before it, have been won. Thread-safe.
  bool Won(uint64_t number) const { return number < first_open_.load(std::memory_order_acquire); }

  void OnFrame(std::string_view body);

 private:
  struct Vote {
    uint64_t signature;
    bool unanimous = true;
    int rounds_sent = 0;
    uint32_t rounds_heard = 0;  // A bit for each.
  };

  int rounds() const;
  void Advance(uint64_t number, Vote& vote);

  const int rank_;
  const int size_;
  const Send send_;
  uint64_t calls_ = 0;
  std::map<uint64_t, Vote> votes_;
  std::atomic<uint64_t> first_open_ = UINT64_MAX;
};

}  // namespace plait::core
