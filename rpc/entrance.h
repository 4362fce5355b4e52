// Gets a worker into the job at an address: it joins the job, or starts it if none runs there.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "plait/plait.hpp"
#include "rpc/presence.h"

namespace plait::rpc::detail {

class Entrance {
 public:
  // Throws for a bad config.
  explicit Entrance(GroupConfig config);

  // Returns a group that listens. `while_waiting` is as in Options.
  Group Enter(std::chrono::nanoseconds deadline, const std::function<void()>& while_waiting,
              bool& is_founder);
  // Call it after destroying the last group that listens.
  void Leave() { presence_->Release(); }

  std::chrono::milliseconds timeout() const { return config_.timeout; }

 private:
  // These give a null group where a later try may succeed.
  Group TryJoin(std::chrono::milliseconds patience);
  Group TryStart(bool& is_founder);

  GroupConfig config_;
  std::optional<Presence> presence_;
  std::string host_;     // Of a tcp:// address.
  std::string problem_;  // With the last try.
};

}  // namespace plait::rpc::detail
