#include "core/membership/liveness.h"

#include <gtest/gtest.h>

#include "core/membership/outbox.h"

namespace plait::core {
namespace {

constexpr Time kStart(1h);

// A peer on another host, whose connections have all just ended.
Liveness FarPeer(Ending closing_sentinel, Ending resetting_sentinel) {
  Liveness peer;
  peer.OnAnswer();
  for (const Sentinel sentinel : kSentinels) peer.OnSentinelUp(sentinel);
  peer.OnLinkEnd(Ending::kClosed, {.answered = true}, kStart);
  if (closing_sentinel != Ending::kNone) {
    peer.OnSentinelEnd(Sentinel::kCloses, closing_sentinel, kStart);
  }
  if (resetting_sentinel != Ending::kNone) {
    peer.OnSentinelEnd(Sentinel::kResets, resetting_sentinel, kStart);
  }
  return peer;
}

TEST(Liveness, OnlyOnePairOfEndingsProvesADeath) {
  constexpr std::array kEndings{Ending::kNone, Ending::kClosed, Ending::kReset,
                                Ending::kInterrupted};
  for (const Ending first : kEndings) {
    for (const Ending second : kEndings) {
      const bool exited = first == Ending::kClosed && second == Ending::kReset;
      Liveness peer = FarPeer(first, second);
      EXPECT_EQ(peer.Decide(kStart + 1min, false), exited ? Fate::kDead : Fate::kAlive);
      peer.OnLinkEnd(Ending::kRefused, {}, kStart);
      EXPECT_EQ(peer.Decide(kStart + 1min, false), exited ? Fate::kDead : Fate::kUnreachable);
    }
  }
}

TEST(Liveness, APeerThatStillListensIsNotDead) {
  Liveness peer = FarPeer(Ending::kClosed, Ending::kReset);
  EXPECT_EQ(peer.Decide(kStart + 1min, true), Fate::kAlive);
  peer.OnAnswer();
  EXPECT_EQ(peer.Decide(kStart + 1min, false), Fate::kAlive);
}

TEST(Liveness, EndingsFarApartProveNothing) {
  Liveness peer = FarPeer(Ending::kClosed, Ending::kNone);
  peer.OnSentinelEnd(Sentinel::kResets, Ending::kReset, kStart + 10s);
  peer.OnLinkEnd(Ending::kRefused, {}, kStart + 10s);
  EXPECT_EQ(peer.Decide(kStart + 1min, false), Fate::kUnreachable);
}

TEST(Liveness, ABriefRejectionPassesWhileTheSentinelsStand) {
  Liveness peer = FarPeer(Ending::kNone, Ending::kNone);
  peer.OnLinkEnd(Ending::kRefused, {}, kStart);
  EXPECT_EQ(peer.Decide(kStart + 500ms, false), Fate::kAlive);
  peer.OnAnswer();
  EXPECT_EQ(peer.Decide(kStart + 1min, false), Fate::kAlive);
}

TEST(Liveness, LongSilenceIsUnreachableUnlessThePeersKernelAnswers) {
  Liveness peer = FarPeer(Ending::kInterrupted, Ending::kInterrupted);
  peer.OnLinkEnd(Ending::kInterrupted, {}, kStart + 1min);
  EXPECT_EQ(peer.Decide(kStart + 5min, false), Fate::kAlive);
  EXPECT_LT(peer.next_decision(kStart + 5min), kStart + 10min);
  EXPECT_EQ(peer.Decide(kStart + 10min, true), Fate::kAlive);
  EXPECT_EQ(peer.Decide(kStart + 10min, false), Fate::kUnreachable);
}

TEST(Liveness, WithinAHostTheKernelsWordIsProof) {
  Liveness closed;
  closed.OnLinkEnd(Ending::kClosed, {.answered = true, .own_user = true}, kStart);
  EXPECT_EQ(closed.Decide(kStart, false), Fate::kDead);
  Liveness absent;
  absent.OnLinkEnd(Ending::kRefused, {.own_host = true}, kStart);
  EXPECT_EQ(absent.Decide(kStart, false), Fate::kDead);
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
