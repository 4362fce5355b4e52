#include "plugins/ucx/mailbox.h"

#include <sys/epoll.h>

#include <cstring>

namespace plait::ucx {
namespace {

// So that strangers cannot keep one call of Receive going.
constexpr int kMaxDropped = 64;

}  // namespace

Mailbox::Mailbox(int rank, const plugin::File& epoll) : rank_(rank), epoll_(epoll.get()) {
  own_.token = plugin::RandomWord();
  own_.socket = plugin::SocketName::Random("plait-ucx-");
  socket_ = plugin::Bound(SOCK_DGRAM, own_.socket);
  epoll_event readable{.events = EPOLLIN};
  if (epoll_ctl(epoll_, EPOLL_CTL_ADD, socket_.get(), &readable) != 0) {
    plugin::FailWithErrno("cannot watch a Unix socket");
  }
}

// Closing would not do, if a forked child has the socket too.
Mailbox::~Mailbox() { epoll_ctl(epoll_, EPOLL_CTL_DEL, socket_.get(), nullptr); }

bool Mailbox::Send(std::string_view address, std::string_view text) {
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
void Mailbox::Resend() {
  unsent_.remove_if([&](const Datagram& each) { return Deliver(each) != Delivery::kLater; });
}

Mailbox::Delivery Mailbox::Deliver(const Datagram& datagram) const {
  if (sendto(socket_.get(), datagram.bytes.data(), datagram.bytes.size(), MSG_NOSIGNAL,
             datagram.to.address(), sizeof(datagram.to.name)) >= 0) {
    return Delivery::kDone;
  }
  return errno == EAGAIN || errno == ENOBUFS ? Delivery::kLater : Delivery::kNever;
}

std::optional<Mailbox::Introduction> Mailbox::Receive() const {
  for (int dropped = 0; dropped < kMaxDropped; ++dropped) {
    Header header{};
    const ssize_t length = recv(socket_.get(), &header, sizeof(header), MSG_PEEK | MSG_TRUNC);
    if (length < 0) break;
    const bool known = std::cmp_greater_equal(length, sizeof(header)) && header.token == own_.token;
    std::string bytes(known ? length : 0, '\0');
    if (recv(socket_.get(), bytes.data(), bytes.size(), 0) == length && known) {
      return Introduction{header.sender, bytes.substr(sizeof(header))};
    }
  }
  return std::nullopt;
}

}  // namespace plait::ucx
