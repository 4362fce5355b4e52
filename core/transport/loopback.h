// Matches a rank's sends to itself with its receives from itself. No plugin ever sees those.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>

#include "core/operation/task.h"

namespace plait::core {

class Loopback final : public Transport {
 public:
  void Post(std::span<const plait_task* const> tasks) override;
  // The task must be unmatched.
  void Cancel(const plait_task& task);

 private:
  // By kind, channel and tag, and then oldest first.
  using Unmatched = std::multimap<std::tuple<plait_kind, uint32_t, uint32_t>, const plait_task*>;

  void Match(const plait_task& task);

  Unmatched unmatched_;
};

}  // namespace plait::core
