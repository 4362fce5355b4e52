// Carries introductions between the ranks of one host. The kernel queues each datagram whole or not
// at all, so a sender that dies or stops blocks no other.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "plugins/boundary/socket.h"

namespace plait::ucx {

class Mailbox {
 public:
  struct Introduction {
    uint64_t sender;
    std::string text;
  };

  // `epoll` watches it for as long as it lives.
  Mailbox(int rank, const plugin::File& epoll);
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  // For the other ranks alone, since it has the token that introductions must bear.
  std::string address() const { return {reinterpret_cast<const char*>(&own_), sizeof(own_)}; }
  // False if that mailbox is gone. An introduction that finds it full is kept for Resend.
  bool Send(std::string_view address, std::string_view text);
  void Resend();
  bool owes() const { return !unsent_.empty(); }
  std::optional<Introduction> Receive() const;

 private:
  struct Address {
    uint64_t token;
    plugin::SocketName socket;
  };
  struct Header {
    uint64_t token;
    uint64_t sender;
  };
  struct Datagram {
    plugin::SocketName to;
    std::string bytes;
  };
  enum class Delivery : uint8_t { kDone, kLater, kNever };

  Delivery Deliver(const Datagram& datagram) const;

  uint64_t rank_;
  int epoll_;
  Address own_{};
  plugin::File socket_;
  std::list<Datagram> unsent_;
};

}  // namespace plait::ucx
