#include "testing/devices/wires.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <map>

namespace plait::simulated {
namespace {

constexpr int kAtOnce = MSG_DONTWAIT | MSG_NOSIGNAL;
// Sent in place of a length when a rank aborts.
constexpr uint64_t kGaveUp = UINT64_MAX;

bool GaveUp(int socket) {
  uint64_t length = 0;
  while (length != kGaveUp && recv(socket, &length, sizeof(length), kAtOnce) > 0) {
  }
  return length == kGaveUp;
}

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

template <typename Call>
bool AtAddress(Call call, int socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::ranges::copy(name, &address.sun_path[name.starts_with('/') ? 0 : 1]);
  return call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

// The moves with one peer in one direction. The receiver opens each by saying its length.
struct Line {
  // Returns the event to wait for, or 0 if it will never go on.
  short Advance() {
    for (; !moves.empty(); moves.pop_front(), opened = false, done = 0) {
      const Move& move = moves.front();
      uint64_t length = move.bytes;
      if (!opened) {
        const ssize_t told = move.sends ? recv(socket, &length, sizeof(length), kAtOnce)
                                        : send(socket, &length, sizeof(length), kAtOnce);
        if (told <= 0) return Blocked(told, !move.sends);
        peer_gave_up = length == kGaveUp;
        lengths_differ = length != move.bytes && !peer_gave_up;
        if (length != move.bytes) return 0;
        opened = true;
      }
      while (done < move.bytes) {
        const ssize_t moved = move.sends
                                  ? send(socket, move.data + done, move.bytes - done, kAtOnce)
                                  : recv(socket, move.data + done, move.bytes - done, kAtOnce);
        if (moved <= 0) return Blocked(moved, move.sends);
        done += moved;
      }
    }
    return 0;
  }

  static short Blocked(ssize_t result, bool writing) {
    if (result == 0 || errno != EAGAIN) return 0;
    return writing ? POLLOUT : POLLIN;
  }

  int socket = -1;
  std::deque<Move> moves;
  bool opened = false;
  bool lengths_differ = false;
  bool peer_gave_up = false;
  uint64_t done = 0;
};

}  // namespace

Wires::Wires(std::string name, int rank, int size)
    : name_(std::move(name)),
      rank_(rank),
      in_(size, -1),
      out_(size, -1),
      gave_up_(size),
      abort_event_(eventfd(0, EFD_CLOEXEC)) {}

Wires::~Wires() {
  for (const int socket : in_) {
    if (aborted_) send(socket, &kGaveUp, sizeof(kGaveUp), kAtOnce);
  }
  for (const std::vector<int>* sockets : {&in_, &out_}) {
    for (const int socket : *sockets) close(socket);
  }
  close(abort_event_);
}

bool Wires::Connect() {
  const int listener = NewSocket();
  AtAddress(bind, listener, name_ + std::to_string(rank_));
  listen(listener, SOMAXCONN);
  for (int peer = 0; peer < size(); ++peer) {
    out_[peer] = NewSocket();
    pollfd abort{abort_event_, POLLIN, 0};
    while (!aborted_ && !AtAddress(connect, out_[peer], name_ + std::to_string(peer))) {
      poll(&abort, 1, 1);
    }
    send(out_[peer], &rank_, sizeof(rank_), kAtOnce);
  }
  const auto readable = [&](int socket) {
    std::array<pollfd, 2> polled{{{socket, POLLIN, 0}, {abort_event_, POLLIN, 0}}};
    while (poll(polled.data(), polled.size(), -1) <= 0) {
    }
    return !aborted_;
  };
  while (std::ranges::count(in_, -1) != 0 && readable(listener)) {
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = -1;
    if (readable(socket) && recv(socket, &peer, sizeof(peer), 0) == sizeof(peer)) {
      in_.at(peer) = socket;
    } else {
      close(socket);
    }
  }
  close(listener);
  return !aborted_;
}

Wires::Outcome Wires::Run(const std::vector<Move>& moves) {
  std::map<int, Line> lines;
  for (const Move& move : moves) {
    const int socket = (move.sends ? out_ : in_).at(move.peer);
    lines[socket].socket = socket;
    lines[socket].moves.push_back(move);
  }
  while (!aborted_) {
    std::vector<pollfd> polled{{abort_event_, POLLIN, 0}};
    bool done = true;
    for (auto& [socket, line] : lines) {
      if (line.moves.empty()) continue;
      const int peer = line.moves.front().peer;
      const short event = gave_up_[peer] ? short{0} : line.Advance();
      if (line.lengths_differ) return Outcome::kLengthsDiffer;
      if (event != 0) {
        polled.push_back({socket, event, 0});
      } else if (!line.moves.empty() &&
                 (gave_up_[peer] || line.peer_gave_up || GaveUp(out_[peer]))) {
        gave_up_[peer] = true;
        line.moves.clear();
      }
      done &= line.moves.empty();
    }
    if (done) return Outcome::kDone;
    poll(polled.data(), polled.size(), -1);
  }
  return Outcome::kAborted;
}

Wires::Outcome Wires::Hang() const {
  pollfd abort{abort_event_, POLLIN, 0};
  while (!aborted_) poll(&abort, 1, -1);
  return Outcome::kAborted;
}

void Wires::Abort() {
  aborted_ = true;
  eventfd_write(abort_event_, 1);
}

}  // namespace plait::simulated
