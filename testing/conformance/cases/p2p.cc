// No send here counts on being buffered: its receive is posted without waiting for it.
#include <deque>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

constexpr auto kLengths =
    std::to_array<uint64_t>({0, 1, 104, 105, 4096, 16385, 100003, kMiB + 1, 5 * kMiB + 3});

// Each ordered pair in turn, with blocking calls.
void BetweenEveryPair(Rank& rank, uint64_t bytes, bool shared) {
  const Group& world = rank.world();
  const int self = rank.number();
  for (int from = 0; from < rank.size(); ++from) {
    for (int to = 0; to < rank.size(); ++to) {
      if (from == to || (self != from && self != to)) continue;
      const Message message = self == from ? Message::To(self, to, bytes, bytes, shared)
                                           : Message::From(self, from, bytes, bytes, shared);
      const plait_result result = world.Run(message.op());
      ASSERT_TRUE(message.Verify());
      if (self != to) continue;
      ASSERT_EQ(result.source, from) << "a receive reports the wrong source";
      ASSERT_EQ(result.bytes, bytes) << "a receive reports the wrong length";
    }
  }
}

CONFORMANCE_TEST(P2P_1, EveryPairAndLength, .fewest_ranks = 2) {
  for (const uint64_t bytes : kLengths) {
    ASSERT_NO_FATAL_FAILURE(BetweenEveryPair(rank, bytes, false));
    if (bytes < 2 * kMiB) ASSERT_NO_FATAL_FAILURE(BetweenEveryPair(rank, bytes, true));
  }
}

CONFORMANCE_TEST(P2P_2, FirstInFirstOut, .fewest_ranks = 2) {
  std::deque<Message> messages;
  std::vector<Op> ops;
  for (uint64_t i = 0; i < 300; ++i) {
    const uint64_t bytes = i % 50 == 7 ? 200 * kKiB : Scramble(rank.seed(), i) % 9000;
    ops.push_back(messages.emplace_back(Message::To(rank.number(), rank.At(1), bytes, i)).op());
    ops.push_back(messages.emplace_back(Message::From(rank.number(), rank.At(-1), bytes, i)).op());
  }
  WaitAll(rank.world().PostBatch(ops));
  for (const Message& message : messages) ASSERT_TRUE(message.Verify());
}

CONFORMANCE_TEST(P2P_3, TagsMatch, .needs = kTagged, .fewest_ranks = 2) {
  const Group& world = rank.world();
  constexpr auto kTags = std::to_array<uint32_t>({0, 1, 0x100, 0x10000, 0x80000000, UINT32_MAX});
  for (const uint64_t bytes : {uint64_t{16}, 3 * kKiB, 100 * kKiB}) {
    std::deque<Message> messages;
    std::vector<Request> requests;
    // Enough of them to exhaust any room for early messages, all before their receives.
    constexpr uint64_t kEach = 50;
    for (uint64_t i = 0; i < kEach * kTags.size(); ++i) {
      messages.push_back(Message::To(rank.number(), rank.At(1), bytes, i));
      requests.push_back(world.Post(messages.back().op(kTags[i / kEach])));
    }
    for (uint64_t group = kTags.size(); group-- > 0;) {
      for (uint64_t i = group * kEach; i < (group + 1) * kEach; ++i) {
        const Message in = Message::From(rank.number(), rank.At(-1), bytes, i);
        world.Run(in.op(kTags[group]));
        ASSERT_TRUE(in.Verify()) << "with tag " << kTags[group];
      }
    }
    WaitAll(std::move(requests));
  }
}

CONFORMANCE_TEST(P2P_4, TransfersProgressIndependently, .needs = kTagged, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const Message out = Message::To(rank.number(), rank.At(1), 3 * kMiB, 1);
  const Message idle = Message::From(rank.number(), rank.At(-1), 8, 2);
  Request unmatched_send = world.Post(out.op(1));
  Request unmatched_receive = world.Post(idle.op(2));
  // Neither holds up other tags, nor collectives, nor is mistaken for them.
  ASSERT_TRUE(PassesAround(world, kMiB));
  ASSERT_TRUE(IsUsable(world));
  EXPECT_FALSE(unmatched_receive.Test())
      << "a receive completed, though nothing was sent with its tag";
  world.Barrier();

  const Message in = Message::From(rank.number(), rank.At(-1), 3 * kMiB, 1);
  world.Run(in.op(1));
  world.Run(Message::To(rank.number(), rank.At(1), 8, 2).op(2));
  unmatched_send.Wait();
  unmatched_receive.Wait();
  EXPECT_TRUE(in.Verify());
  EXPECT_TRUE(idle.Verify());
}

CONFORMANCE_TEST(P2P_5, CollectivesNeverTakeUserMessages, .needs = kTagged, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const Message in = Message::From(rank.number(), rank.At(-1), 80);
  const Message out = Message::To(rank.number(), rank.At(1), 80);
  for (const bool send_first : {false, true}) {
    Request first = world.Post(send_first ? out.op() : in.op());
    for (const plait_kind kind : kCollectives) {
      ASSERT_TRUE(Works(world, {.kind = kind, .count = 20}));
    }
    world.Run(send_first ? in.op() : out.op());
    first.Wait();
    ASSERT_TRUE(in.Verify());
  }
}

CONFORMANCE_TEST(P2P_6, ShorterMessageReportsItsLength, .needs = kTagged, .fewest_ranks = 2) {
  for (const uint64_t bytes : kLengths) {
    const Message out = Message::To(rank.number(), rank.At(1), bytes);
    const Message in = Message::From(rank.number(), rank.At(-1), 2 * bytes + 1000);
    std::vector<Request> requests = rank.world().PostBatch(std::array{out.op(), in.op()});
    requests[0].Wait();
    ASSERT_EQ(requests[1].Wait().bytes, bytes)
        << "a receive with room to spare reports the wrong length";
    ASSERT_TRUE(in.Verify(bytes));
  }
}

CONFORMANCE_TEST(P2P_7, LongerMessageIsAnError, .needs = kTagged, .fewest_ranks = 2) {
  for (const uint64_t room : kLengths) {
    for (const uint64_t bytes : {room + 1, room + 300 * kKiB}) {
      const Message out = Message::To(rank.number(), rank.At(1), bytes);
      const Message in = Message::From(rank.number(), rank.At(-1), room);
      std::vector<Request> requests = rank.world().PostBatch(std::array{out.op(), in.op()});
      requests[0].Wait();
      ASSERT_TRUE(FailsWith([&] { requests[1].Wait(); }, PLAIT_ERROR_TRUNCATED,
                            {Named(rank.At(-1)) + " sent " + std::to_string(bytes)}))
          << "in a receive of " << bytes << " bytes into room for " << room;
      ASSERT_TRUE(in.buffer().GuardsIntact())
          << "in a buffer of " << room << " bytes, for a message of " << bytes;
    }
  }
  EXPECT_TRUE(IsUsable(rank.world()));
}

CONFORMANCE_TEST(P2P_8, AnySource, .needs = PLAIT_CAPABILITY_ANY_SOURCE, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const int receiver = rank.size() / 2;
  constexpr auto kSent = std::to_array<uint64_t>({9, 2 * kMiB, 0, 50001});
  if (rank.number() != receiver) {
    for (const uint64_t bytes : kSent) world.Run(Message::To(rank.number(), receiver, bytes).op(5));
    return;
  }
  std::vector<size_t> received(rank.size());
  const Message in = Message::From(receiver, 0, 2 * kMiB);
  for (size_t left = kSent.size() * (rank.size() - 1); left > 0; --left) {
    const plait_result result = world.Run(in.op(5).Peer(PLAIT_ANY_SOURCE));
    ASSERT_TRUE(result.source >= 0 && result.source < rank.size() &&
                received[result.source] < kSent.size())
        << "a receive reports the source " << result.source << ", which has nothing more to send";
    ASSERT_EQ(result.bytes, kSent[received[result.source]++])
        << "the next message from " << Named(result.source) << " has the wrong length";
    const Message sent = Message::To(result.source, receiver, result.bytes);
    ASSERT_TRUE(in.buffer().Read().starts_with(sent.buffer().Read()))
        << "the " << result.bytes << " bytes from " << Named(result.source)
        << " are not those that it sent";
  }
}

CONFORMANCE_TEST(P2P_9, SendToSelf) {
  for (const uint64_t bytes : kLengths) {
    const Message out = Message::To(rank.number(), rank.number(), bytes);
    const Message in = Message::From(rank.number(), rank.number(), bytes);
    std::vector<Request> requests = rank.world().PostBatch(std::array{out.op(), in.op()});
    requests[0].Wait();
    EXPECT_EQ(requests[1].Wait().source, rank.number())
        << "a receive from this rank itself reports the wrong source";
    ASSERT_TRUE(in.Verify());
  }
}

CONFORMANCE_TEST(P2P_10, CapabilitiesWorkOrAreRefused, .fewest_ranks = 2) {
  const Group& world = rank.world();
  const Message out = Message::To(rank.number(), rank.At(1), 8);
  const auto expect = [&](uint64_t capability, const char* name, uint32_t tag, int source) {
    const Message in = Message::From(rank.number(), rank.At(-1), 8);
    const auto exchange = [&] {
      WaitAll(world.PostBatch(std::array{out.op(tag), in.op(tag).Peer(source)}));
    };
    if (rank.Has(capability)) {
      exchange();
      EXPECT_TRUE(in.Verify());
    } else {
      EXPECT_TRUE(FailsWith(exchange, PLAIT_ERROR_UNSUPPORTED, {name}))
          << "without the capability " << name;
    }
    EXPECT_TRUE(IsUsable(world));
  };
  expect(kTagged, "tagged", 7, rank.At(-1));
  expect(PLAIT_CAPABILITY_ANY_SOURCE, "any_source", 0, PLAIT_ANY_SOURCE);
}

CONFORMANCE_TEST(P2P_11, GibibyteBetweenEveryPair, .fewest_ranks = 2, .most_ranks = 3,
                 .only = Only::kInAFullRun) {
  BetweenEveryPair(rank, 1024 * kMiB, false);
}

}  // namespace
}  // namespace plait::conformance
