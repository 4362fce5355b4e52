// The failure detector for one peer: decides from how its connections end whether it is alive.
//
// A firewall can reset a connection and refuse the next, and a proxy can close one, so none of
// those proves a death. Within a host a closed Unix socket does. Between hosts there are two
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

// A peer's state only ever moves down this list.
enum class PeerState : uint8_t {
  kAlive,        // As far as is known. A silent peer is left to the deadlines.
  kUnreachable,  // Dials are rejected, or long ignored. It may be running, beyond a partition.
  kDead,
};

// What is known of a connection that has ended.
struct LinkFacts {
  bool answered = false;
  bool unix_socket = false;
  bool own_host = false;
};

class Liveness {
 public:
  // The peer has answered on a connection that carries messages.
  void OnAnswer();
  // The last such connection has ended, or a dial failed.
  void OnLinkEnd(CloseReason reason, LinkFacts link, Time now);
  void OnSentinelUp(Sentinel sentinel);
  void OnSentinelEnd(Sentinel sentinel, CloseReason reason, Time now);

  // `dial_accepted` is whether a dial has connected, and waits for the peer to answer.
  PeerState Decide(Time now, bool dial_accepted);
  // When Decide might change with nothing else happening.
  Time next_decision(Time now) const;
  bool sentinels_up() const { return sentinels_[0].up && sentinels_[1].up; }
  Clock::duration redial_pause() const;

 private:
  struct SentinelState {
    bool up = false;
    std::optional<Time> ended_as_at_exit;
  };

  std::optional<Time> ExitTime() const;
  Time DeadAt() const;
  Time UnreachableAt() const;

  PeerState state_ = PeerState::kAlive;
  std::array<SentinelState, 2> sentinels_;
  std::optional<Time> disconnected_since_;
  std::optional<Time> rejected_since_;
  int failed_dials_ = 0;
  int broken_dials_ = 0;  // Consecutive dials that were accepted and then closed.
};

}  // namespace plait::core
