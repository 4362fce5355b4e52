#include "core/net/link.h"

#include <poll.h>

#include <array>
#include <iterator>
#include <utility>

#include "core/net/local_socket.h"
#include "core/net/shortage.h"
#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {

// A stranger who can write the store could have a rank dial it, relay the handshake to the real
// listener, and take over. So the proof covers which listener the dialer meant.
std::string Credentials::RealmAt(const Address& address, LinkKind kind) const {
  if (any_address) return realm;
  const bool ambiguous = kind == LinkKind::kLoopback;
  return Cat(realm, " at ", address.ToString(), " ", ambiguous ? LoopbackIdentity() : "");
}

Link::Link(Descriptor accepted, LinkKind kind, const Address& listener, Credentials credentials)
    : session_(Role::kListener),
      credentials_(std::move(credentials)),
      socket_(std::move(accepted)),
      kind_(kind) {
  session_.Greet(credentials_.RealmAt(listener, kind_));
  Flush();
}

Link::Link(const Address& address, Credentials credentials)
    : session_(Role::kDialer, credentials.dialer),
      credentials_(std::move(credentials)),
      dialed_(address),
      socket_(DialLocally(address)),
      kind_(LinkKind::kUnix) {
  // EAGAIN means that the local listener is there, but busy.
  if (!socket_ && errno != EAGAIN) {
    kind_ = address.loopback() ? LinkKind::kLoopback : LinkKind::kNetwork;
    socket_ = address.Dial();
  }
  if (socket_) {
    session_.Greet(credentials_.RealmAt(address, kind_));
    Flush();
    return;
  }
  const int error = errno;
  // An IPv6 address that this host has no use for gives the same error as a lack of ports.
  const bool lacks_ipv6 = error == EADDRNOTAVAIL && address.ToString().starts_with('[');
  if (const auto shortage = lacks_ipv6 ? std::nullopt : NoteShortage(error)) {
    local_fault_.emplace(PLAIT_ERROR_LIMIT, *shortage);
  }
  session_.End(error == ECONNREFUSED ? CloseReason::kRefused : CloseReason::kInterrupted);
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
      // Any other error is left for a read to find, after the last bytes that the peer sent.
      if (errno == ECONNREFUSED) session_.End(CloseReason::kRefused);
      if (errno != EPIPE && errno != ECONNRESET && !received_any_)
        session_.End(CloseReason::kInterrupted);
      break;
    }
  }
  output.clear();
  written_ = 0;
  blocked_ = false;
}

void Link::Pump(std::vector<std::string>& frames) {
  std::array<char, 16384> buffer;
  for (int reads = 0; reads < kMaxReadsPerPump && close_reason() == CloseReason::kNone; ++reads) {
    const ssize_t got = recv(fd(), buffer.data(), buffer.size(), 0);
    if (got > 0) {
      if (!received_any_ && SwitchToLocal()) break;
      if (!std::exchange(received_any_, true)) ChooseSecret();
      session_.Receive({buffer.data(), static_cast<size_t>(got)}, frames);
    } else if (got < 0 && errno == EAGAIN) {
      break;
    } else {
      session_.End(got == 0                ? CloseReason::kClosed
                   : errno == ECONNRESET   ? CloseReason::kReset
                   : errno == ECONNREFUSED ? CloseReason::kRefused
                                           : CloseReason::kInterrupted);
    }
  }
  Flush();
}

// The listener may have opened after the Unix dial failed and before the TCP one.
bool Link::SwitchToLocal() {
  if (!dialed_ || kind_ == LinkKind::kUnix) return false;
  Descriptor local = DialLocally(*dialed_);
  if (!local) return false;
  socket_ = std::move(local);
  kind_ = LinkKind::kUnix;
  session_.Greet(credentials_.RealmAt(*dialed_, kind_));
  written_ = 0;
  return true;
}

void Link::ChooseSecret() {
  try {
    session_.SetSecret(credentials_.secret.For(kind_));
  } catch (const Error& error) {
    local_fault_ = error;
    // The handshake still runs, so that the peer hears of a refusal and does not wait.
    session_.SetSecret(RandomBytes(kSignatureBytes));
  }
}

void Link::ThrowIfLocalFault() const {
  if (local_fault_ && close_reason() != CloseReason::kNone)
    Fail(local_fault_->status(), local_fault_->what());
}

bool Link::PumpUntil(Time deadline) {
  if (close_reason() != CloseReason::kNone || !AwaitReady(fd(), events(), deadline)) return false;
  std::vector<std::string> frames;
  Pump(frames);
  std::ranges::move(frames, std::back_inserter(arrived_));
  return true;
}

bool Link::AwaitHandshake(Time deadline) {
  while (!authenticated() && PumpUntil(deadline)) {
  }
  return authenticated();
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
  if (local_fault_) return local_fault_->what();
  switch (close_reason()) {
    case CloseReason::kNone:
      return "it does not answer";
    case CloseReason::kRefused:
      return "nothing listens there";
    case CloseReason::kStranger:
      return "it is another program or another job; check the port";
    case CloseReason::kOtherVersion:
      return "it speaks another version of Plait's protocol; use one release on every rank";
    case CloseReason::kWrongSecret:
      return kind_ == LinkKind::kLoopback
                 ? "it is another user's; choose another port or, to share a job, set "
                   "PLAIT_JOB_SECRET to the same long random text on every rank"
                 : Cat("the two have no secret in common; ", kSecretAdvice);
    default:
      return "the connection was lost";
  }
}

}  // namespace plait::core
