// What a message costs: a latency, and a time for each byte. The figures are integers, so that
// every rank makes the same choices from them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace plait::core {

// A figure that is not known is 0.
struct LinkModel {
  // The limits keep the products below from overflowing.
  static LinkModel Of(uint64_t latency_ns, uint64_t bytes_per_us) {
    return {std::min<uint64_t>(latency_ns, 10'000'000'000),
            std::min<uint64_t>(bytes_per_us, 1'000'000)};
  }

  bool known() const { return latency_ns != 0 && bytes_per_us != 0; }
  uint64_t Nanoseconds(uint64_t rounds, uint64_t bytes) const {
    return rounds * latency_ns + bytes * 1000 / std::max<uint64_t>(bytes_per_us, 1);
  }
  // How many bytes could move in the time of one latency.
  uint64_t latency_bytes() const { return latency_ns * bytes_per_us / 1000; }

  uint64_t latency_ns = 0;
  uint64_t bytes_per_us = 0;
};

}  // namespace plait::core
