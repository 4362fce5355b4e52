#include "core/membership/liveness.h"

#include <gtest/gtest.h>

#include "core/membership/outbox.h"

namespace plait::core {
namespace {

constexpr Time kStart(1h);

// A peer on another host, whose connections have all just ended.
Liveness RemotePeer(CloseReason closing_sentinel, CloseReason resetting_sentinel) {
  Liveness peer;
  peer.OnAnswer();
  for (const Sentinel sentinel : kSentinels) peer.OnSentinelUp(sentinel);
  peer.OnLinkEnd(CloseReason::kClosed, {.answered = true}, kStart);
  if (closing_sentinel != CloseReason::kNone) {
    peer.OnSentinelEnd(Sentinel::kCloses, closing_sentinel, kStart);
  }
  if (resetting_sentinel != CloseReason::kNone) {
    peer.OnSentinelEnd(Sentinel::kResets, resetting_sentinel, kStart);
  }
  return peer;
}

TEST(Liveness, OnlyOnePairOfEndingsProvesADeath) {
  constexpr std::array kEndings{CloseReason::kNone, CloseReason::kClosed, CloseReason::kReset,
                                CloseReason::kInterrupted};
  for (const CloseReason first : kEndings) {
    for (const CloseReason second : kEndings) {
      const bool exited = first == CloseReason::kClosed && second == CloseReason::kReset;
      Liveness peer = RemotePeer(first, second);
      EXPECT_EQ(peer.Decide(kStart + 1min, false), exited ? PeerState::kDead : PeerState::kAlive);
      peer.OnLinkEnd(CloseReason::kRefused, {}, kStart);
      EXPECT_EQ(peer.Decide(kStart + 1min, false),
                exited ? PeerState::kDead : PeerState::kUnreachable);
    }
  }
}

TEST(Liveness, APeerThatStillListensIsNotDead) {
  Liveness peer = RemotePeer(CloseReason::kClosed, CloseReason::kReset);
  EXPECT_EQ(peer.Decide(kStart + 1min, true), PeerState::kAlive);
  peer.OnAnswer();
  EXPECT_EQ(peer.Decide(kStart + 1min, false), PeerState::kAlive);
}

TEST(Liveness, EndingsFarApartProveNothing) {
  Liveness peer = RemotePeer(CloseReason::kClosed, CloseReason::kNone);
  peer.OnSentinelEnd(Sentinel::kResets, CloseReason::kReset, kStart + 10s);
  peer.OnLinkEnd(CloseReason::kRefused, {}, kStart + 10s);
  EXPECT_EQ(peer.Decide(kStart + 1min, false), PeerState::kUnreachable);
}

TEST(Liveness, ABriefRejectionPassesWhileTheSentinelsStand) {
  Liveness peer = RemotePeer(CloseReason::kNone, CloseReason::kNone);
  peer.OnLinkEnd(CloseReason::kRefused, {}, kStart);
  EXPECT_EQ(peer.Decide(kStart + 500ms, false), PeerState::kAlive);
  peer.OnAnswer();
  EXPECT_EQ(peer.Decide(kStart + 1min, false), PeerState::kAlive);
}

TEST(Liveness, LongSilenceIsUnreachableUnlessThePeersKernelAnswers) {
  Liveness peer = RemotePeer(CloseReason::kInterrupted, CloseReason::kInterrupted);
  peer.OnLinkEnd(CloseReason::kInterrupted, {}, kStart + 1min);
  EXPECT_EQ(peer.Decide(kStart + 5min, false), PeerState::kAlive);
  EXPECT_LT(peer.next_decision(kStart + 5min), kStart + 10min);
  EXPECT_EQ(peer.Decide(kStart + 10min, true), PeerState::kAlive);
  EXPECT_EQ(peer.Decide(kStart + 10min, false), PeerState::kUnreachable);
}

TEST(Liveness, WithinAHostAClosedOrRefusedSocketIsProof) {
  Liveness closed;
  closed.OnLinkEnd(CloseReason::kClosed, {.answered = true, .unix_socket = true}, kStart);
  EXPECT_EQ(closed.Decide(kStart, false), PeerState::kDead);
  Liveness absent;
  absent.OnLinkEnd(CloseReason::kRefused, {.own_host = true}, kStart);
  EXPECT_EQ(absent.Decide(kStart, false), PeerState::kDead);
}

TEST(Outbox, KeepsWhatIsNotAcknowledgedAndTheInboxDropsRepeats) {
  Outbox outbox;
  Inbox inbox;
  for (const char* frame : {"a", "b", "c"}) outbox.Add(frame);
  EXPECT_TRUE(inbox.Accept(0, 1));
  outbox.Acknowledge(inbox.TakeAcknowledgement());
  EXPECT_TRUE(inbox.Accept(1, 1 << 20));
  EXPECT_TRUE(inbox.owes_acknowledgement());
  EXPECT_EQ(outbox.unacknowledged(), (std::deque<std::string>{"b", "c"}));
  EXPECT_EQ(outbox.next_number(), 3U);
  EXPECT_FALSE(inbox.Accept(1, 1));
  EXPECT_THROW(inbox.Accept(3, 1), Error);
}

}  // namespace
}  // namespace plait::core
