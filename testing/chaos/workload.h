// The calls that ranks make between faults.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "testing/conformance/exercise.h"

namespace plait::chaos {

// A collective of up to 2^(most_bits - 1) elements, which ranks with one `key` all draw.
inline conformance::Spec DrawCollective(uint64_t key, uint64_t salt, int ranks, int most_bits) {
  auto draw = [key, draws = 0](uint64_t choices) mutable {
    return conformance::Scramble(key, ++draws) % choices;
  };
  return {.kind = conformance::kCollectives[draw(conformance::kCollectives.size())],
          .count = 1 + draw(uint64_t{1} << draw(most_bits)),
          .type = PLAIT_INT32,
          .root = static_cast<int>(draw(ranks)),
          .memory = static_cast<conformance::Memory>(draw(3)),
          .salt = salt};
}

// Sends to the next rank, and receives from the one before.
inline ::testing::AssertionResult ExchangeWithNeighbors(const Group& group, uint64_t bytes,
                                                        uint64_t salt) {
  using conformance::Message;
  const int self = group.rank();
  const Message out = Message::To(self, (self + 1) % group.size(), bytes, salt);
  const Message in = Message::From(self, (self + group.size() - 1) % group.size(), bytes, salt);
  std::vector<Request> requests = group.PostBatch(std::array{out.op(), in.op()});
  // If one request fails, the other may still be pending. The buffers must outlive both.
  const plait_status first = plait_request_wait(requests[0].get(), nullptr);
  requests[1].Wait();
  if (first != PLAIT_OK) requests[0].Wait();
  return in.Verify();
}

}  // namespace plait::chaos
