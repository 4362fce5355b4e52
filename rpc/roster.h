// Decides who is in a job whose workers come and go, and gives the newcomers their numbers. Each
// member reaches the same result from one allgather.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "plait/plait.hpp"
#include "rpc/directory.h"

namespace plait::rpc::detail {

// What a worker brings to the exchange.
struct Standing {
  static constexpr int32_t kNoNumber = -1;
  // Throws for a bad name or id.
  static Standing OfNewcomer(const std::string& name, int32_t id);

  Member member;
  uint64_t epoch = 0;  // These two are of the last roster that it took part in.
  int32_t next_number = 0;
  bool is_founder = false;
};

struct Roster {
  std::vector<Member> members;  // In the order of their ranks, without those who were refused.
  uint64_t epoch;
  int32_t next_number;
};

// A collective. Throws if this worker is refused. Gives nothing if all are newcomers, since the job
// has then ended, and another may have begun in its place.
std::optional<Roster> ExchangeRoster(const Group& group, const Standing& own,
                                     std::chrono::milliseconds timeout);

}  // namespace plait::rpc::detail
