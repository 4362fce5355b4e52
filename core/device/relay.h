// Sends and receives of device memory, through the host and over a tagged plugin, or within this
// rank. The engine's lock guards it.
//
// A sender announces its length under the user's tag, which is all that the plugin matches. Once
// both sides' streams are ready, the receiver asks for it, one message of each peer at a time. Only
// then does either side borrow host memory, for two pieces: one is copied while the other travels.
#pragma once

#include <list>
#include <set>

#include "core/device/work.h"

namespace plait::core {

class Relay final : Carrier {
 public:
  Relay(WorkOwner& owner, Carrier& plugin) : owner_(owner), plugin_(plugin) {}

  // If either of these two throws, the relay has not taken the work.
  void Add(Work& work);
  // For a transfer that the lane has finished: the sender says so, and the receiver hears it.
  void Confirm(Work& work);
  bool busy() const { return !works_.empty(); }
  // Whether the plugin alone would not wake a sleeper when there is more to do.
  bool must_poll() const;
  // Returns whether anything happened.
  bool Progress();
  // Its tasks with the plugin are for the caller to end.
  void Halt(Work& work, const Fault& fault);

 private:
  // Within this rank.
  void Post(std::span<const plait_task* const> tasks) override;
  bool Supports(const plait_task& /*task*/) override { return false; }

  WorkOwner& owner_;
  Carrier& plugin_;
  std::list<Work*> works_;
  std::list<const plait_task*> unmatched_;
  uint32_t sent_ = 0;
  std::set<int> receiving_from_;
};

}  // namespace plait::core
