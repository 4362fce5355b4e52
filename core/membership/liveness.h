// What the fate of the connections to one peer shows about that peer. It has no sockets of its own.
//
// A firewall can reset a connection and refuse the next, and a proxy can close one, so none of
// those proves a death. Within a host the kernel's word does. Between hosts there are two
// sentinels: idle connections that differ only in what the peer's kernel sends when the process
// ends, a FIN on one and a RST on the other. The network cannot tell them apart, and so treats them
// alike.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/net/session.h"
#include "core/os/clock.h"

namespace plait::core {

enum class Sentinel : uint8_t { kCloses, kResets };
constexpr auto kSentinels = std::to_array({Sentinel::kCloses, Sentinel::kResets});

// It only ever moves down this list.
enum class Fate : uint8_t {
  kAlive,        // As far as is known. A silent peer is left to the deadlines.
  kUnreachable,  // Connections to it are rejected, or long ignored. It may be running, beyond a
                 // cut.
  kDead,
};

// What is known of a connection that has ended.
struct LinkFacts {
  bool answered = false;
  bool own_user = false;  // It was a Unix socket.
  bool own_host = false;
};

class Liveness {
 public:
  // The peer has answered on a connection that carries messages.
  void OnAnswer();
  // The last such connection has ended, or a dial failed.
  void OnLinkEnd(Ending ending, LinkFacts link, Time now);
  void OnSentinelUp(Sentinel sentinel);
  void OnSentinelEnd(Sentinel sentinel, Ending ending, Time now);

  // `dial_accepted` is whether a dial has connected, and waits for the peer to answer.
  Fate Decide(Time now, bool dial_accepted);
  // When Decide might change with nothing else happening.
  Time next_decision(Time now) const;
  bool sentinels_up() const { return sentinels_[0].up && sentinels_[1].up; }
  // Before the next dial. The first come quickly, since a dying process breaks connections too.
  Clock::duration redial_pause() const;

 private:
  struct SentinelState {
    bool up = false;
    std::optional<Time> ended_as_at_exit;
  };

  std::optional<Time> ExitTime() const;
  Time DeadAt() const;
  Time UnreachableAt() const;

  Fate fate_ = Fate::kAlive;
  std::array<SentinelState, 2> sentinels_;
  std::optional<Time> unlinked_since_;
  std::optional<Time> rejected_since_;
  int failed_dials_ = 0;
  int broken_dials_ = 0;  // In a row, that were accepted and then closed.
};

}  // namespace plait::core
