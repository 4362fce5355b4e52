// SipHash-2-4 with a 128-bit result: a message authentication code that is quick on short inputs.
// It is written out here so that a program which links RPC needs no further library.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace plait::rpc::detail {

using Bits128 = std::array<uint64_t, 2>;

inline Bits128 SipHash(const Bits128& key, std::string_view message) {
  static_assert(std::endian::native == std::endian::little);
  uint64_t v0 = key[0] ^ 0x736f6d6570736575;
  uint64_t v1 = key[1] ^ 0x646f72616e646f6d ^ 0xee;
  uint64_t v2 = key[0] ^ 0x6c7967656e657261;
  uint64_t v3 = key[1] ^ 0x7465646279746573;
  const auto round = [&] {
    v0 += v1;
    v2 += v3;
    v1 = std::rotl(v1, 13) ^ v0;
    v3 = std::rotl(v3, 16) ^ v2;
    v0 = std::rotl(v0, 32) + v3;
    v2 += v1;
    v1 = std::rotl(v1, 17) ^ v2;
    v3 = std::rotl(v3, 21) ^ v0;
    v2 = std::rotl(v2, 32);
  };
  const auto absorb = [&](uint64_t word) {
    v3 ^= word;
    round();
    round();
    v0 ^= word;
  };
  const auto squeeze = [&] {
    for (int i = 0; i < 4; ++i) round();
    return v0 ^ v1 ^ v2 ^ v3;
  };

  const uint64_t length = message.size();
  for (; message.size() >= sizeof(uint64_t); message.remove_prefix(sizeof(uint64_t))) {
    uint64_t word = 0;
    std::memcpy(&word, message.data(), sizeof(word));
    absorb(word);
  }
  uint64_t last = length << 56;
  message.copy(reinterpret_cast<char*>(&last), message.size());
  absorb(last);
  v2 ^= 0xee;
  const uint64_t low = squeeze();
  v1 ^= 0xdd;
  return {low, squeeze()};
}

}  // namespace plait::rpc::detail
