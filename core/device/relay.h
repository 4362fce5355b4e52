// Sends and receives of device memory, through the host and over a tagged plugin, or within this
// rank. The engine's lock guards it.
//
// A sender announces its length under the user's tag, which is all that the plugin matches. Once
// both sides' streams are ready, the receiver asks for it, one message of each peer at a time. Only
// then does either side borrow host memory, for two pieces: one is copied while the other travels.
#pragma once

#include <list>
#include <map>
#include <tuple>

#include "core/device/work.h"

namespace plait::core {

class Relay final : Carrier {
 public:
  Relay(WorkOwner& owner, Carrier& plugin) : owner_(owner), plugin_(plugin) {}

  // If either of these two throws, the relay has not taken the work.
  void Add(Work& work);
  // For a transfer that the lane has finished: the sender says so, and the receiver hears it.
  void Confirm(Work& work);
  bool busy() const { return !runnable_.empty() || !waiting_.empty(); }
  // Whether the plugin alone would not wake a sleeper when there is more to do.
  bool must_poll() const { return !runnable_.empty(); }
  // Returns whether anything happened.
  bool Progress();
  // Its tasks with the plugin are for the caller to end.
  void Halt(Work& work, const Fault& fault);

 private:
  struct Entry {
    Work* work;
    bool waiting;
  };
  // The kind, channel and tag.
  using MatchKey = std::tuple<plait_kind, uint32_t, uint32_t>;

  void Take(Work& work);

  // Within this rank.
  void Post(std::span<const plait_task* const> tasks) override;
  bool Supports(const plait_task& /*task*/) override { return false; }

  WorkOwner& owner_;
  Carrier& plugin_;
  // Progress looks only at the runnable works, so a deep queue costs nothing while it waits.
  std::list<Entry> runnable_;
  std::list<Entry> waiting_;  // For the plugin, or for their turn.
  std::multimap<MatchKey, const plait_task*> unmatched_;
  uint32_t sent_ = 0;
  std::map<int, std::list<Work*>> receives_by_source_;  // The first has its turn.
};

}  // namespace plait::core
