#include "core/net/link.h"

#include <poll.h>

#include <array>
#include <iterator>
#include <utility>

#include "core/net/local_socket.h"
#include "core/net/shortage.h"
#include "core/os/process.h"

namespace plait::core {

// A stranger who can write the store could have a rank dial it, relay the handshake to the real
// listener, and take over. So the proof covers which listener the dialer meant.
std::string Credentials::RealmAt(const Address& address, Reach reach) const {
  if (any_address) return realm;
  const bool ambiguous = reach == Reach::kLoopback;
  return Cat(realm, " at ", address.ToString(), " ", ambiguous ? LoopbackIdentity() : "");
}

Link::Link(Descriptor accepted, Reach reach, const Address& listener, Credentials credentials)
    : session_(Role::kListener),
      credentials_(std::move(credentials)),
      socket_(std::move(accepted)),
      reach_(reach) {
  session_.Greet(credentials_.RealmAt(listener, reach_));
  Flush();
}

Link::Link(const Address& address, Credentials credentials)
    : session_(Role::kDialer, credentials.caller),
      credentials_(std::move(credentials)),
      dialed_(address),
      socket_(DialLocally(address)),
      reach_(Reach::kOwnUser) {
  // EAGAIN means that the local listener is there, but busy.
  if (!socket_ && errno != EAGAIN) {
    reach_ = address.loopback() ? Reach::kLoopback : Reach::kNetwork;
    socket_ = address.Dial();
  }
  if (socket_) {
    session_.Greet(credentials_.RealmAt(address, reach_));
    Flush();
    return;
  }
  const int error = errno;
  // An IPv6 address that this host has no use for gives the same error as a lack of ports.
  const bool lacks_ipv6 = error == EADDRNOTAVAIL && address.ToString().starts_with('[');
  if (const auto shortage = lacks_ipv6 ? std::nullopt : NoteShortage(error)) {
    own_fault_.emplace(PLAIT_ERROR_LIMIT, *shortage);
  }
  session_.End(error == ECONNREFUSED ? Ending::kRefused : Ending::kInterrupted);
}

void Link::ResetOnClose(bool reset) const {
  const linger at_once{.l_onoff = reset ? 1 : 0, .l_linger = 0};
  setsockopt(fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
}

bool Link::connected() const {
  sockaddr_storage peer{};
  socklen_t length = sizeof(peer);
  return getpeername(fd(), reinterpret_cast<sockaddr*>(&peer), &length) == 0;
}

short Link::events() const { return blocked_ ? POLLIN | POLLOUT : POLLIN; }

void Link::Send(std::string_view frame) {
  session_.Send(frame);
  if (!blocked_) Flush();
}

void Link::Flush() {
  std::string& output = session_.output();
  while (written_ < output.size()) {
    const ssize_t sent =
        send(fd(), output.data() + written_, output.size() - written_, MSG_NOSIGNAL);
    if (sent >= 0) {
      written_ += sent;
    } else if (errno == EAGAIN) {
      blocked_ = true;
      return;
    } else {
      // Any other error is left for a read to find, after the peer's last words.
      if (errno == ECONNREFUSED) session_.End(Ending::kRefused);
      if (errno != EPIPE && errno != ECONNRESET && !heard_) session_.End(Ending::kInterrupted);
      break;
    }
  }
  output.clear();
  written_ = 0;
  blocked_ = false;
}

void Link::Pump(std::vector<std::string>& frames) {
  std::array<char, 16384> buffer;
  // Bounded, so that one busy peer cannot starve the others.
  for (int reads = 0; reads < 64 && ending() == Ending::kNone; ++reads) {
    const ssize_t got = recv(fd(), buffer.data(), buffer.size(), 0);
    if (got > 0) {
      if (!heard_ && SwitchToLocal()) break;
      if (!std::exchange(heard_, true)) ChooseSecret();
      session_.Receive({buffer.data(), static_cast<size_t>(got)}, frames);
    } else if (got < 0 && errno == EAGAIN) {
      break;
    } else {
      session_.End(got == 0                ? Ending::kClosed
                   : errno == ECONNRESET   ? Ending::kReset
                   : errno == ECONNREFUSED ? Ending::kRefused
                                           : Ending::kInterrupted);
    }
  }
  Flush();
}

// The listener may have opened between the two tries of the dial.
bool Link::SwitchToLocal() {
  if (!dialed_ || reach_ == Reach::kOwnUser) return false;
  Descriptor local = DialLocally(*dialed_);
  if (!local) return false;
  socket_ = std::move(local);
  reach_ = Reach::kOwnUser;
  session_.Greet(credentials_.RealmAt(*dialed_, reach_));
  written_ = 0;
  return true;
}

void Link::ChooseSecret() {
  try {
    session_.SetSecret(credentials_.secret.For(reach_));
  } catch (const Error& error) {
    own_fault_ = error;
    // The handshake still runs, so that the peer hears of a refusal and does not wait.
    session_.SetSecret(RandomBytes(kSignatureBytes));
  }
}

void Link::CheckOwnSide() const {
  if (own_fault_ && ending() != Ending::kNone) Fail(own_fault_->status(), own_fault_->what());
}

bool Link::PumpUntil(Time deadline) {
  if (ending() != Ending::kNone || !AwaitReady(fd(), events(), deadline)) return false;
  std::vector<std::string> frames;
  Pump(frames);
  std::ranges::move(frames, std::back_inserter(arrived_));
  return true;
}

bool Link::AwaitProof(Time deadline) {
  while (!proven() && PumpUntil(deadline)) {
  }
  return proven();
}

std::optional<std::string> Link::AwaitFrame(Time deadline) {
  while (arrived_.empty()) {
    if (!PumpUntil(deadline)) return std::nullopt;
  }
  std::string frame = std::move(arrived_.front());
  arrived_.pop_front();
  return frame;
}

std::string Link::Explain() const {
  if (own_fault_) return own_fault_->what();
  switch (ending()) {
    case Ending::kNone:
      return "it does not answer";
    case Ending::kRefused:
      return "nothing listens there";
    case Ending::kStranger:
      return "it is another program or another job; check the port";
    case Ending::kOtherVersion:
      return "it speaks another version of Plait's protocol; use one release on every rank";
    case Ending::kWrongSecret:
      return reach_ == Reach::kLoopback
                 ? "it is another user's; choose another port or, to share a job, set "
                   "PLAIT_JOB_SECRET to the same long random text on every rank"
                 : Cat("the two have no secret in common; ", kSecretAdvice);
    default:
      return "the connection was lost";
  }
}

}  // namespace plait::core
