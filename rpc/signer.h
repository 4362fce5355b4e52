// Proves that bytes came from a member, since a backend's sockets may let a stranger send them.
//
// A signature is a serial number, and then a MAC of the bytes and that number. Each direction
// between two workers has its own key, made from the group's, and takes each number once. So a
// message cannot be altered, sent again, or sent to another worker or group.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plait.h"
#include "rpc/siphash.h"

namespace plait::rpc::detail {

using GroupKey = std::array<uint8_t, PLAIT_KEY_BYTES>;

constexpr size_t kSignatureBytes = sizeof(uint64_t) + sizeof(Bits128);

// For what `worker` says to all, once.
Bits128 SignForAll(const GroupKey& key, int32_t worker, std::string_view bytes);
// Takes the same time wherever they differ.
bool AreEqual(const Bits128& a, const Bits128& b);

class Signer {
 public:
  Signer(const GroupKey& key, int32_t self, int32_t workers);

  // Appends the signature. From any thread.
  void Sign(int32_t peer, std::string& bytes);
  // Returns the bytes without their signature, or nothing if it is wrong or was seen before.
  // Messages may come in any order. One thread at a time.
  std::optional<std::string_view> Verify(int32_t peer, std::string_view bytes);
  // Whether a message of `peer`'s was overtaken, and has yet to come.
  bool has_gap(int32_t peer) const { return !peers_[peer].overtaken.empty(); }

 private:
  struct Peer {
    Bits128 send_key;
    Bits128 receive_key;
    std::atomic<uint64_t> next_to_send = 0;
    uint64_t next_to_receive = 0;
    std::set<uint64_t> overtaken;  // The numbers below that which have yet to come.
  };

  std::vector<Peer> peers_;
};

}  // namespace plait::rpc::detail
