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
  // The realm for a connection to the listener at `address`.
  std::string RealmAt(const Address& address, Reach reach) const;

  std::string realm;  // What the listener serves. Sets jobs apart even where they share a secret.
  Secret secret{};
  Caller caller{};
  // Whether dialers may know the listener by another address than its own, as through a NAT.
  bool any_address = false;
};

class Link {
 public:
  Link(Descriptor accepted, Reach reach, const Address& listener, Credentials credentials);
  Link(const Address& address, Credentials credentials);

  void Send(std::string_view frame);
  // Moves whatever bytes it can, and appends the frames that have arrived.
  void Pump(std::vector<std::string>& frames);
  void Drop() { session_.End(Ending::kStranger); }
  // Whether closing it, or dying, sends a RST in place of a FIN.
  void ResetOnClose(bool reset) const;

  // For a link that has a thread to itself. These give up at the deadline or when the link ends.
  bool AwaitProof(Time deadline);
  std::optional<std::string> AwaitFrame(Time deadline);
  // Throws if the link ended for a fault on this side: no secret, descriptor or port to be had.
  void CheckOwnSide() const;

  int fd() const { return socket_.get(); }
  short events() const;
  Reach reach() const { return reach_; }
  // Whether the two kernels have made the connection.
  bool connected() const;
  bool proven() const { return session_.proven(); }
  bool flushed() const { return session_.flushed(); }
  Ending ending() const { return session_.ending(); }
  const Caller& caller() const { return session_.caller(); }
  // Why it ended or has not answered, and what to do about it.
  std::string Explain() const;

 private:
  void Flush();
  bool PumpUntil(Time deadline);
  bool SwitchToLocal();
  void ChooseSecret();

  Session session_;
  Credentials credentials_;
  std::optional<Address> dialed_;
  Descriptor socket_;
  Reach reach_;
  bool heard_ = false;
  size_t written_ = 0;
  bool blocked_ = false;
  std::optional<Error> own_fault_;
  std::deque<std::string> arrived_;
};

}  // namespace plait::core
