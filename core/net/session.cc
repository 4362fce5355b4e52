#include "core/net/session.h"

#include "core/net/secret.h"
#include "core/net/wire.h"
#include "core/os/process.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

// A greeting is the magic, a byte each for the wire version and the role, the realm's hash, the
// DialerId, and the nonce.
constexpr std::string_view kMagic = "PLAIT\n";
constexpr size_t kNonceBytes = 24;
constexpr size_t kHeaderBytes = kMagic.size() + 2;
constexpr size_t kGreetingBytes = kHeaderBytes + sizeof(uint64_t) + sizeof(DialerId) + kNonceBytes;

}  // namespace

void Session::Greet(std::string realm) {
  realm_ = std::move(realm);
  nonce_ = RandomBytes(kNonceBytes);
  output_ = kMagic;
  output_ += {static_cast<char>(kCoreWireVersion), static_cast<char>(role_)};
  output_ += Encode(Hash(realm_), dialer_.job, dialer_.rank) + nonce_;
}

void Session::Send(std::string_view frame) {
  if (close_reason_ == CloseReason::kNone) Put(authenticated() ? output_ : held_, frame);
}

void Session::End(CloseReason reason) {
  if (close_reason_ == CloseReason::kNone) close_reason_ = reason;
}

void Session::Receive(std::string_view bytes, std::vector<std::string>& frames) {
  input_ += bytes;
  size_t start = 0;
  while (close_reason_ == CloseReason::kNone) {
    const std::string_view input = std::string_view(input_).substr(start);
    const size_t used = stage_ == Stage::kGreeting ? ReadGreeting(input)
                        : stage_ == Stage::kProof  ? ReadProof(input)
                                                   : ReadFrame(input, frames);
    if (used == 0) break;
    start += used;
  }
  input_.erase(0, start);
}

size_t Session::ReadGreeting(std::string_view input) {
  if (!kMagic.starts_with(input.substr(0, kMagic.size()))) End(CloseReason::kStranger);
  if (input.size() < kHeaderBytes) return 0;
  if (input[kMagic.size()] != kCoreWireVersion) End(CloseReason::kOtherVersion);
  // Dialing a free port on this host can connect the socket to itself.
  if (input[kMagic.size() + 1] == static_cast<char>(role_)) End(CloseReason::kRefused);
  if (input.size() < kGreetingBytes) return 0;
  Reader reader(input.substr(kHeaderBytes));
  if (reader.Number() != Hash(realm_)) End(CloseReason::kStranger);
  if (close_reason_ != CloseReason::kNone) return 0;
  const DialerId dialer{reader.Number(), reader.Number()};
  peer_nonce_ = reader.rest().substr(0, kNonceBytes);
  if (role_ == Role::kListener) dialer_ = dialer;
  if (role_ == Role::kDialer) output_ += Sign(secret_, Challenge(role_));
  stage_ = Stage::kProof;
  return kGreetingBytes;
}

size_t Session::ReadProof(std::string_view input) {
  if (input.size() < kSignatureBytes) return 0;
  const Role peer = role_ == Role::kDialer ? Role::kListener : Role::kDialer;
  const bool right = Verify(secret_, Challenge(peer), input.substr(0, kSignatureBytes));
  // A stranger learns that it was refused, and gets nothing to guess the secret from.
  if (role_ == Role::kListener) {
    output_ += right ? Sign(secret_, Challenge(role_)) : std::string(kSignatureBytes, '\0');
  }
  if (!right) {
    End(CloseReason::kWrongSecret);
    return 0;
  }
  stage_ = Stage::kFrames;
  output_ += std::exchange(held_, {});
  return kSignatureBytes;
}

size_t Session::ReadFrame(std::string_view input, std::vector<std::string>& frames) {
  if (input.size() < sizeof(uint64_t)) return 0;
  Reader reader(input);
  const uint64_t bytes = reader.Number();
  if (bytes > kMaxFrameBytes) End(CloseReason::kStranger);
  if (bytes > reader.rest().size()) return 0;
  frames.emplace_back(reader.rest().substr(0, bytes));
  return sizeof(uint64_t) + bytes;
}

std::string Session::Challenge(Role prover) const {
  const bool mine = prover == role_;
  return Encode(prover, realm_, mine ? nonce_ : peer_nonce_, mine ? peer_nonce_ : nonce_);
}

}  // namespace plait::core
