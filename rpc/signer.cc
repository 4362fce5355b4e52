#include "rpc/signer.h"

#include <cstring>

namespace plait::rpc::detail {
namespace {

constexpr int32_t kEveryWorker = -1;

template <typename T>
std::string_view ViewOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <typename T>
T TakeLast(std::string_view& bytes) {
  T value{};
  std::memcpy(&value, bytes.data() + bytes.size() - sizeof(value), sizeof(value));
  bytes.remove_suffix(sizeof(value));
  return value;
}

Bits128 KeyFor(const GroupKey& key, int32_t sender, int32_t receiver) {
  const auto words = std::bit_cast<std::array<uint64_t, 4>>(key);
  const std::array<uint64_t, 4> direction{words[2], words[3], static_cast<uint64_t>(sender),
                                          static_cast<uint64_t>(receiver)};
  return SipHash({words[0], words[1]}, ViewOf(direction));
}

}  // namespace

Bits128 SignForAll(const GroupKey& key, int32_t worker, std::string_view bytes) {
  return SipHash(KeyFor(key, worker, kEveryWorker), bytes);
}

bool AreEqual(const Bits128& a, const Bits128& b) { return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0; }

Signer::Signer(const GroupKey& key, int32_t self, int32_t workers) : peers_(workers) {
  for (int32_t peer = 0; peer < workers; ++peer) {
    peers_[peer].send_key = KeyFor(key, self, peer);
    peers_[peer].receive_key = KeyFor(key, peer, self);
  }
}

void Signer::Sign(int32_t peer, std::string& bytes) {
  bytes += ViewOf(peers_[peer].next_to_send++);
  bytes += ViewOf(SipHash(peers_[peer].send_key, bytes));
}

std::optional<std::string_view> Signer::Verify(int32_t peer, std::string_view bytes) {
  Peer& from = peers_[peer];
  if (bytes.size() < kSignatureBytes) return std::nullopt;
  const auto mac = TakeLast<Bits128>(bytes);
  if (!AreEqual(mac, SipHash(from.receive_key, bytes))) return std::nullopt;
  const auto number = TakeLast<uint64_t>(bytes);
  if (number < from.next_to_receive) {
    return from.overtaken.erase(number) != 0 ? std::optional(bytes) : std::nullopt;
  }
  for (; from.next_to_receive < number; ++from.next_to_receive) {
    from.overtaken.insert(from.next_to_receive);
  }
  ++from.next_to_receive;
  return bytes;
}

}  // namespace plait::rpc::detail
