#include "core/net/hub.h"

#include <poll.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "core/net/local_socket.h"
#include "core/net/shortage.h"
#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {

// The Unix socket listens first, so that whoever finds the TCP one can find that too.
Hub::Hub(const Address& address)
    : listener_(address.Bind()),
      address_(Address::OfSocket(listener_)),
      local_listener_(ListenLocally(address_)) {
  if (listen(listener_.get(), SOMAXCONN) != 0) FailToListen(address);
}

void Hub::Start(Credentials credentials) {
  credentials_ = std::move(credentials);
  thread_ = StartThread("plait-control", [this] { Serve(); });
}

void Hub::Stop() {
  if (!thread_.joinable()) return;
  MutexLock lock(mutex);
  AwaitFlush(lock);
  stopping_ = true;
  bell_.Ring();
  lock.unlock();
  thread_.join();
  lock.lock();
  // In this order, since whoever finds the port free may bind both.
  local_listener_ = {};
  listener_ = {};
  links_.clear();
}

void Hub::AwaitFlush(MutexLock& lock) {
  Await(lock, Clock::now() + kHubFlushTimeout, [&]() PLAIT_REQUIRES(mutex) {
    return std::ranges::all_of(links_, [](const auto& item) { return item.second.link.flushed(); });
  });
}

LinkId Hub::Dial(const Address& address) {
  links_.emplace(next_id_, Entry{Link(address, credentials_), kNever});
  bell_.Ring();
  return next_id_++;
}

void Hub::SendFrame(LinkId link, std::string_view frame) {
  Link* const found = Find(link);
  if (found == nullptr) return;
  found->Send(frame);
  if (!found->flushed()) bell_.Ring();
}

void Hub::Drop(LinkId link) {
  if (Link* const found = Find(link)) found->Drop();
  bell_.Ring();
}

Link* Hub::Find(LinkId link) {
  const auto found = links_.find(link);
  return found != links_.end() ? &found->second.link : nullptr;
}

void Hub::Serve() {
  std::vector<pollfd> polled;
  std::vector<LinkId> ids;
  MutexLock lock(mutex);
  while (!stopping_) {
    try {
      Time wake = Sweep(Clock::now());
      changed.notify_all();
      const bool accepting = Clock::now() >= accept_after_;
      if (!accepting) wake = std::min(wake, accept_after_);
      polled = {{bell_.fd(), POLLIN, 0},
                {accepting ? listener_.get() : -1, POLLIN, 0},
                {accepting ? local_listener_.get() : -1, POLLIN, 0}};
      ids.clear();
      for (const auto& [id, entry] : links_) {
        polled.push_back({entry.link.fd(), entry.link.events(), 0});
        ids.push_back(id);
      }
      lock.unlock();
      poll(polled.data(), polled.size(), MillisecondsUntil(wake));
      lock.lock();
      if (polled[0].revents != 0) bell_.Clear();
      for (size_t i = 0; i < ids.size(); ++i) {
        if (polled[i + 3].revents != 0) ReadFrames(ids[i], links_.at(ids[i]).link);
      }
      if (polled[1].revents != 0) Accept(listener_, Clock::now());
      if (polled[2].revents != 0) Accept(local_listener_, Clock::now());
    } catch (const std::exception& error) {
      // Out of memory or descriptors.
      Warn(Cat("the control thread failed, and will try again: ", error.what()));
      changed.wait_for(lock, kHubRetryPause);
    }
  }
}

void Hub::Accept(const Descriptor& listener, Time now) {
  Descriptor socket(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
  if (!socket) {
    if (NoteShortage(errno)) accept_after_ = now + kAcceptRetryPause;
    return;
  }
  const bool local = &listener == &local_listener_;
  if (local && !PeerIsOwnUser(socket)) return;
  const LinkKind kind = local                                  ? LinkKind::kUnix
                        : Address::OfSocket(socket).loopback() ? LinkKind::kLoopback
                                                               : LinkKind::kNetwork;
  links_.emplace(next_id_++, Entry{Link(std::move(socket), kind, address_, credentials_),
                                   now + kHandshakeTimeout});
}

void Hub::ReadFrames(LinkId id, Link& link) {
  std::vector<std::string> frames;
  link.Pump(frames);
  try {
    for (const std::string& frame : frames) OnFrame(id, frame);
  } catch (const Error& error) {
    Debug(Cat("dropped a connection: ", error.what()));
    link.Drop();
  }
}

// Removes the links that have ended, and strangers that are too slow or too many, oldest first.
Time Hub::Sweep(Time now) {
  const auto in_handshake = [](const auto& item) {
    return !item.second.link.authenticated() && item.second.handshake_deadline != kNever;
  };
  auto excess = std::ranges::count_if(links_, in_handshake) - kMaxPendingHandshakes;
  Time wake = kNever;
  for (auto item = links_.begin(); item != links_.end();) {
    auto& [id, entry] = *item;
    if (in_handshake(*item)) {
      if (excess-- > 0 || now >= entry.handshake_deadline) entry.link.Drop();
      wake = std::min(wake, entry.handshake_deadline);
    }
    if (entry.link.close_reason() != CloseReason::kNone) {
      const auto ended = links_.extract(item++);
      // The peer must not take this close for the end of the process.
      ended.mapped().link.ResetOnClose(false);
      OnClose(ended.key(), ended.mapped().link);
    } else {
      ++item;
    }
  }
  return std::min(wake, OnTick(now));
}

}  // namespace plait::core
