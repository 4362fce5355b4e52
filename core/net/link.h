// A session on a non-blocking socket: a Unix one within a host and user, and TCP otherwise. Not
// thread-safe.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/net/address.h"
#include "core/net/secret.h"
#include "core/net/session.h"

namespace plait::core {

struct Credentials {
  // What the handshake signs for a connection to the listener at `address`.
  std::string RealmAt(const Address& address, LinkKind kind) const;

  std::string realm;  // What the listener serves. Sets jobs apart even where they share a secret.
  Secret secret{};
  DialerId dialer{};
  // Whether dialers may know the listener by another address than its own, as through a NAT.
  bool any_address = false;
};

class Link {
 public:
  Link(Descriptor accepted, LinkKind kind, const Address& listener, Credentials credentials);
  Link(const Address& address, Credentials credentials);

  void Send(std::string_view frame);
  // Moves whatever bytes it can, and appends the frames that have arrived.
  void Pump(std::vector<std::string>& frames);
  void Drop() { session_.End(CloseReason::kStranger); }
  // Whether closing it, or dying, sends a RST in place of a FIN.
  void ResetOnClose(bool reset) const;

  // For a link that has a thread to itself. These give up at the deadline or when the link ends.
  bool AwaitHandshake(Time deadline);
  std::optional<std::string> AwaitFrame(Time deadline);
  // Throws if the link ended for a fault on this side: no secret, descriptor or port to be had.
  void ThrowIfLocalFault() const;

  int fd() const { return socket_.get(); }
  short events() const;
  LinkKind kind() const { return kind_; }
  // Whether the two kernels have made the connection.
  bool connected() const;
  bool authenticated() const { return session_.authenticated(); }
  bool flushed() const { return session_.flushed(); }
  CloseReason close_reason() const { return session_.close_reason(); }
  const DialerId& dialer() const { return session_.dialer(); }
  // Why the link ended or has not answered, and what to do about it.
  std::string Explain() const;

 private:
  void Flush();
  bool PumpUntil(Time deadline);
  bool SwitchToLocal();
  void ChooseSecret();

  Session session_;
  Credentials credentials_;
  std::optional<Address> dialed_;  // Nothing for a link that was accepted.
  Descriptor socket_;
  LinkKind kind_;
  bool received_any_ = false;
  size_t written_ = 0;
  bool blocked_ = false;  // The socket's buffer is full.
  std::optional<Error> local_fault_;
  std::deque<std::string> arrived_;
};

}  // namespace plait::core
