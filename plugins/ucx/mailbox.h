// Carries introductions between the ranks of one host. The kernel queues each datagram whole or not
// at all, so a sender that dies or stops blocks no other.
#pragma once

#include <sys/epoll.h>

#include <cstring>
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
  Mailbox(int rank, const plugin::File& epoll) : rank_(rank), epoll_(epoll.get()) {
    own_.token = plugin::RandomWord();
    own_.socket = plugin::SocketName::Random("plait-ucx-");
    socket_ = plugin::Bound(SOCK_DGRAM, own_.socket);
    epoll_event readable{.events = EPOLLIN};
    plugin::CheckErrno(epoll_ctl(epoll_, EPOLL_CTL_ADD, socket_.get(), &readable),
                       "cannot watch a Unix socket");
  }

  // Closing would not do, if a forked child has the socket too.
  ~Mailbox() { epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.get(), nullptr); }

  // For the other ranks alone, since it has the token that introductions must bear.
  std::string address() const { return {reinterpret_cast<const char*>(&own_), sizeof(own_)}; }

  // False if that mailbox is gone. An introduction that finds it full is kept for Resend.
  bool Send(std::string_view address, std::string_view text) {
    Address to{};
    std::memcpy(&to, address.data(), std::min(address.size(), sizeof(to)));
    const Header header{to.token, rank_};
    Datagram datagram{to.socket, {reinterpret_cast<const char*>(&header), sizeof(header)}};
    datagram.bytes += text;
    const Delivery delivery = Deliver(datagram);
    if (delivery == Delivery::kLater) unsent_.push_back(std::move(datagram));
    return delivery != Delivery::kNever;
  }

  // If a mailbox has gone meanwhile, the core says why.
  void Resend() {
    unsent_.remove_if([&](const Datagram& each) { return Deliver(each) != Delivery::kLater; });
  }

  bool owes() const { return !unsent_.empty(); }

  std::optional<Introduction> Receive() const {
    for (int dropped = 0; dropped < kMaxDropped; ++dropped) {
      Header header{};
      const ssize_t length = recv(socket_.get(), &header, sizeof(header), MSG_PEEK | MSG_TRUNC);
      if (length < 0) break;
      const bool known =
          std::cmp_greater_equal(length, sizeof(header)) && header.token == own_.token;
      std::string bytes(known ? length : 0, '\0');
      if (recv(socket_.get(), bytes.data(), bytes.size(), 0) == length && known) {
        return Introduction{header.sender, bytes.substr(sizeof(header))};
      }
    }
    return std::nullopt;
  }

 private:
  // So that strangers cannot keep one call of Receive going.
  static constexpr int kMaxDropped = 64;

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

  Delivery Deliver(const Datagram& datagram) const {
    if (sendto(socket_.get(), datagram.bytes.data(), datagram.bytes.size(), MSG_NOSIGNAL,
               datagram.to.address(), sizeof(datagram.to.name)) >= 0) {
      return Delivery::kDone;
    }
    return errno == EAGAIN || errno == ENOBUFS ? Delivery::kLater : Delivery::kNever;
  }

  uint64_t rank_;
  int epoll_;
  Address own_{};
  plugin::File socket_;
  std::list<Datagram> unsent_;
};

}  // namespace plait::ucx
