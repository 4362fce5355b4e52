// The protocol on every connection of the core, apart from its socket. Each side sends a greeting
// with a nonce. The dialer proves that it knows the job's secret, then the listener does. Only then
// are frames parsed.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace plait::core {

// Covers the handshake and everything that the core sends, to a store, a peer or through a plugin.
constexpr uint8_t kCoreWireVersion = 6;
constexpr uint64_t kMaxFrameBytes = (uint64_t{129} << 20);

// Who a dialer claims to be. It is not authenticated, and serves only to explain a wrong secret.
struct DialerId {
  uint64_t job = 0;  // A hash of what the ranks of a job have in common.
  uint64_t rank = 0;
};

enum class Role : uint8_t { kDialer = 'd', kListener = 'l' };

enum class CloseReason : uint8_t {
  kNone,
  kRefused,       // Nothing listens there, or a firewall says so.
  kStranger,      // It is not Plait, is another job, or broke the protocol.
  kOtherVersion,  // It is a Plait with another wire version.
  kWrongSecret,   // The two ends have no secret in common.
  kInterrupted,   // By the network, or for lack of a resource. Another try may work.
  kClosed,        // With a FIN, from the peer or from a proxy.
  kReset,         // With a RST, from the peer or from a firewall.
};

// Something answers at that address, but is not the peer.
constexpr bool IsMismatch(CloseReason reason) {
  return reason == CloseReason::kStranger || reason == CloseReason::kOtherVersion ||
         reason == CloseReason::kWrongSecret;
}
// The peer may well answer another dial.
constexpr bool IsTransient(CloseReason reason) {
  return reason == CloseReason::kInterrupted || reason == CloseReason::kClosed ||
         reason == CloseReason::kReset;
}

class Session {
 public:
  explicit Session(Role role, DialerId dialer = {}) : role_(role), dialer_(dialer) {}

  // Call these before the first Receive. `realm` is what the listener serves. Greeting again begins
  // anew, for another socket.
  void Greet(std::string realm);
  void SetSecret(std::string secret) { secret_ = std::move(secret); }

  // Held back until the peer is authenticated.
  void Send(std::string_view frame);
  // Takes bytes from the peer, and appends the frames that they complete.
  void Receive(std::string_view bytes, std::vector<std::string>& frames);
  void End(CloseReason reason);

  // The bytes to write to the peer. The caller removes what it has written.
  std::string& output() { return output_; }
  bool flushed() const { return output_.empty() && held_.empty(); }
  bool authenticated() const { return stage_ == Stage::kFrames; }
  CloseReason close_reason() const { return close_reason_; }
  // On a listener, once the dialer has greeted it.
  const DialerId& dialer() const { return dialer_; }

 private:
  enum class Stage : uint8_t { kGreeting, kProof, kFrames };

  // Each returns the bytes that it used; 0 if it needs more.
  size_t ReadGreeting(std::string_view input);
  size_t ReadProof(std::string_view input);
  size_t ReadFrame(std::string_view input, std::vector<std::string>& frames);
  // What `prover` signs.
  std::string Challenge(Role prover) const;

  Role role_;
  std::string realm_;
  DialerId dialer_;
  std::string secret_;
  Stage stage_ = Stage::kGreeting;
  CloseReason close_reason_ = CloseReason::kNone;
  std::string nonce_;
  std::string peer_nonce_;
  std::string input_;
  std::string output_;
  std::string held_;
};

}  // namespace plait::core
