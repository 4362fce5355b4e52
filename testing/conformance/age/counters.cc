// Enough calls, messages, tags and bytes to wrap a narrow counter, or to exhaust what leaks.
#include <thread>

#include "testing/conformance/age/support.h"
#include "testing/conformance/process/usage.h"

namespace plait::conformance {
namespace {

constexpr uint64_t kRound = 32;

// A backend's own counters may have begun a few calls earlier.
bool IsNearAWrap(uint64_t calls) {
  return std::ranges::any_of(std::array{128U, 256U, 32768U, 65536U}, [&](uint64_t wrap) {
    return calls + kRound >= wrap && calls < wrap + kRound;
  });
}

// A rank can mistake a stale flag for a new one only if it arrives before its peer. So near a
// counter's wrap the calls run one at a time, and the ranks take turns arriving late.
void BeLateInTurn(const Rank& rank, uint64_t number) {
  if (Scramble(rank.seed(), number) % rank.size() != static_cast<uint64_t>(rank.number())) return;
  std::this_thread::sleep_for(50us);
}

// Uses each way of posting in turn, and the quickest most often. On a device that means overlapping
// many calls, since each takes long.
Posting PostingOf(uint64_t round) {
  if (round % 8 == 3) return Posting::kOneByOne;
  const bool blocks = accelerator == nullptr ? round % 8 != 6 : round % 32 == 6;
  return blocks ? Posting::kBlocking : Posting::kBatch;
}

// `add(number)` adds calls, for each number from `first` to below `first + count`.
::testing::AssertionResult RunRounds(Rank& rank, Workload& work, uint64_t first, uint64_t count,
                                     const std::function<void(uint64_t number)>& add) {
  for (uint64_t done = 0; done < count; done += kRound) {
    rank.NoteProgress();
    for (uint64_t i = 0; i < kRound; ++i) add(first + done + i);
    for (uint64_t i = 0; IsNearAWrap(done) && i < kRound; ++i) {
      BeLateInTurn(rank, first + done + i);
      work.Post(Posting::kBlocking, work.size() / kRound);
    }
    if (auto result = work.Finish(PostingOf(done / kRound)); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

CONFORMANCE_TEST(AGE_1, ManyCollectives, .fewest_ranks = 2, .most_ranks = 3) {
  const Group& world = rank.world();
  const bool is_cheap = accelerator == nullptr || rank.size() == 2;
  const uint64_t calls =
      ByLevel(rank, kPast8Bits, is_cheap ? kPast16Bits : kPast8Bits, 2 * kPast16Bits);
  Workload work(rank, world, kRound * rank.size() * 129 * kKiB);
  // Call N + 65536 is of the same kind and size as call N. The few large ones use state that has
  // lain untouched for just that long.
  ASSERT_TRUE(RunRounds(rank, work, 0, calls, [&](uint64_t number) {
    const uint64_t shape = Scramble(rank.seed(), number % 65536);
    const uint64_t choice = shape % (kCollectives.size() + 1);
    const bool large = number % 65536 < 256 && number % 4 == 1;
    work.Add(VariedCall(choice < kCollectives.size() ? kCollectives[choice] : PLAIT_BARRIER, number,
                        large ? kKiB << (shape >> 32) % 8 : FewBytes(shape), rank.size()));
  })) << "counting the group's calls from 0";
  ASSERT_TRUE(RandomCallsWork(rank, world, ByLevel(rank, 10, 700, 5000)))
      << "once the group has run " << calls << " collectives";
}

// A barrier has no data to be wrong. Near a wrap the ranks count their arrivals in the store.
::testing::AssertionResult BarriersWait(Rank& rank, uint64_t calls) {
  Store store = rank.config().store->Prefix("barriers");
  int64_t expected = 0;
  for (uint64_t number = 0; number < calls; ++number) {
    rank.NoteProgress();
    if (!IsNearAWrap(number)) {
      rank.world().Barrier();
      continue;
    }
    BeLateInTurn(rank, number);
    store.Add("arrivals", 1);
    rank.world().Barrier();
    expected += rank.size();
    if (store.Add("arrivals", 0) >= expected) continue;
    return ::testing::AssertionFailure()
           << "barrier " << number << " of the group ended before every rank had called it";
  }
  return ::testing::AssertionSuccess();
}

// The plugin sees the core's own collectives only as messages, whose counters AGE-2 wraps.
CONFORMANCE_TEST(AGE_1, ManyOfEachCollective, .fewest_ranks = 2, .most_ranks = 2) {
  const Group& world = rank.world();
  plait_backend_info backend{sizeof(plait_backend_info)};
  Check(plait_backend_describe(rank.config().backend.c_str(), &backend));
  const auto calls_of = [&](plait_kind kind) {
    if ((backend.native_kinds >> kind & 1) == 0)
      return ByLevel(rank, kRound, kPast8Bits, kPast8Bits);
    return ByLevel(rank, kPast8Bits, accelerator == nullptr ? kPast16Bits : kPast8Bits,
                   kPast16Bits);
  };
  ASSERT_TRUE(BarriersWait(rank, calls_of(PLAIT_BARRIER)));
  Workload work(rank, world, kRound * kKiB);
  for (const plait_kind kind : kCollectives) {
    ASSERT_TRUE(RunRounds(rank, work, 0, calls_of(kind), [&](uint64_t number) {
      work.Add(VariedCall(kind, number, FewBytes(number), rank.size()));
    })) << "counting each operation's calls from 0";
    ASSERT_TRUE(RandomCallsWork(rank, world, ByLevel(rank, 1, 50, 400), kind))
        << "once the group has run this operation " << calls_of(kind) << " times";
  }
}

// A few are empty, and a few are longer.
uint64_t MessageBytes(uint64_t number) {
  const uint64_t random = Scramble(number, 4);
  return random % 32 == 0 ? 0 : random % 32 == 1 ? (random >> 32) % 3000 : FewBytes(number);
}

CONFORMANCE_TEST(AGE_2, ManyMessages, .fewest_ranks = 2, .most_ranks = 2) {
  const uint64_t messages = ByLevel(rank, kPast8Bits, kPast16Bits, 4 * kPast16Bits);
  Workload work(rank, rank.world(), kRound * 4 * kKiB);
  ASSERT_TRUE(RunRounds(rank, work, 0, messages, [&](uint64_t number) {
    AddRingMessages(work, rank.world(), {.number = number, .bytes = MessageBytes(number)});
  })) << "counting each direction's messages from 0";
  ASSERT_TRUE(RandomCallsWork(rank, rank.world(), ByLevel(rank, 10, 200, 1000), PLAIT_SEND))
      << "once " << messages << " messages have gone each way";
}

// Each round's receives are posted in the reverse order of its sends.
CONFORMANCE_TEST(AGE_2, ManyTags, .needs = kTagged, .fewest_ranks = 2, .most_ranks = 2) {
  Workload work(rank, rank.world(), kRound * 4 * kKiB);
  const int peer = rank.At(1);
  const uint64_t rounds = ByLevel(rank, kPast8Bits, 2 * kPast16Bits, 4 * kPast16Bits) / kRound;
  for (uint64_t round = 0; round < rounds; ++round) {
    rank.NoteProgress();
    const bool any_source = rank.Has(PLAIT_CAPABILITY_ANY_SOURCE) && round % 2 == 1;
    const auto add = [&](plait_kind kind, uint64_t place) {
      const uint64_t number = round * kRound + place;
      // An odd factor never repeats a tag.
      work.Add({kind, number, MessageBytes(number), peer,
                static_cast<uint32_t>(number * 0x9e3779b1), false,
                any_source && kind == PLAIT_RECV});
    };
    for (uint64_t i = 0; i < kRound; ++i) add(PLAIT_SEND, i);
    for (uint64_t i = kRound; i-- > 0;) add(PLAIT_RECV, i);
    ASSERT_TRUE(work.Finish(round % 3 == 0 ? Posting::kBatch : Posting::kOneByOne))
        << "with a new tag for each message";
  }
}

// Truncating a message must release its buffers and flow-control credit too.
CONFORMANCE_TEST(AGE_2, ManyTruncatedMessages, .needs = kTagged, .fewest_ranks = 2,
                 .most_ranks = 2) {
  const int self = rank.number();
  for (const uint64_t bytes : {uint64_t{40}, 5 * kKiB, kRendezvousBytes}) {
    const Message message = self == 0 ? Message::To(0, 1, bytes) : Message::From(1, 0, bytes / 2);
    const Op op = message.op();
    for (uint64_t number = 0; number < ByLevel(rank, 20, 1100, 4200); ++number) {
      rank.NoteProgress();
      const plait_status status = plait_group_run(rank.world().get(), &op, nullptr);
      ASSERT_TRUE(status == (self == 0 ? PLAIT_OK : PLAIT_ERROR_TRUNCATED))
          << "message " << number << " of " << bytes << " bytes, into half the room: "
          << (status == PLAIT_OK ? "it was not reported as too long" : plait_error_message());
    }
    ASSERT_TRUE(PassesAround(rank.world(), bytes)) << "once many messages have been truncated";
  }
}

// 65,536 such calls move more than 4 GiB. An occasional one is large enough to be split.
uint64_t LargeBytes(uint64_t number) {
  const uint64_t random = Scramble(number, 5);
  return number % 512 == 100 ? kMiB + random % kMiB : kRendezvousBytes + random % kKiB;
}

void MoveGibibytes(Rank& rank, bool shared, const std::function<Call(uint64_t number)>& call_of) {
  const uint64_t calls =
      ByLevel(rank, kPast8Bits, accelerator == nullptr ? kPast16Bits : kPast8Bits, kPast16Bits);
  Workload work(rank, rank.world(), 5 * kMiB, shared);
  uint64_t bytes = 0;
  for (uint64_t number = 0; number < calls; ++number) {
    rank.NoteProgress();
    work.Add(call_of(number));
    if (IsNearAWrap(number)) BeLateInTurn(rank, number);
    ASSERT_TRUE(work.Finish()) << "once " << bytes << " bytes have been moved";
    bytes += LargeBytes(number);
  }
}

CONFORMANCE_TEST(AGE_3, ManyLargeMessages, .fewest_ranks = 2, .most_ranks = 2) {
  MoveGibibytes(rank, false, [&](uint64_t number) {
    return Call{rank.number() == 0 ? PLAIT_SEND : PLAIT_RECV, number, LargeBytes(number),
                rank.At(1)};
  });
}

CONFORMANCE_TEST(AGE_3, ManyLargeAllreduces, .fewest_ranks = 2, .most_ranks = 2) {
  MoveGibibytes(rank, false, [](uint64_t number) {
    return VariedCall(PLAIT_ALLREDUCE, number, LargeBytes(number), 2);
  });
}

CONFORMANCE_TEST(AGE_3, ManyLargeCollectivesOnSharedMemory, .fewest_ranks = 2, .most_ranks = 2,
                 .only = Only::kInAFullRun, .where = Where::kHost) {
  MoveGibibytes(rank, true, [](uint64_t number) {
    return VariedCall(kCollectives[number % kCollectives.size()], number, LargeBytes(number), 2);
  });
}

// Each period is as long as all before it, so that a table which doubles grows in every one.
CONFORMANCE_TEST(AGE_4, CallsLeakNothing, .fewest_ranks = 2, .most_ranks = 2) {
  const Group& world = rank.world();
  Workload work(rank, world, kRound * 3 * kRendezvousBytes);
  uint64_t done = 0;
  const auto run = [&](uint64_t calls) {
    done += calls;
    return RunRounds(rank, work, done - calls, calls, [&](uint64_t number) {
      const uint64_t bytes = number % 8 == 0 ? kRendezvousBytes : 1 + MessageBytes(number);
      const uint32_t tag = rank.Has(kTagged) ? number : 0;
      work.Add(VariedCall(kCollectives[number % kCollectives.size()], number, bytes, 2));
      AddRingMessages(work, world, {.number = number, .bytes = bytes, .tag = tag});
    });
  };
  ASSERT_TRUE(run(ByLevel(rank, 2 * kRound, accelerator == nullptr ? 1024 : 256, 4096)));
  world.Barrier();
  EXPECT_TRUE(NothingLeaks(rank, "makes calls", 7, [&] {
    const auto calls = static_cast<int64_t>(done);
    EXPECT_TRUE(run(calls));
    world.Barrier();
    // Pools may still be filling in a short run.
    const int64_t bytes = rank.level() == Level::kSmoke ? 0 : 8 * calls;
    return Usage{.descriptors = 2,
                 .threads = 2,
                 .children = 2,
                 .mappings = bytes / 512,
                 .heap_bytes = bytes,
                 .mapped_bytes = 16 * bytes,
                 .pinned_bytes = 16 * bytes};
  }));
}

// A program that polls with short timeouts has a receive cancelled each time.
CONFORMANCE_TEST(AGE_4, CancelledReceivesLeakNothing, .needs = kTagged, .fewest_ranks = 2,
                 .most_ranks = 2, .where = Where::kHost) {
  constexpr int64_t kReceives = 500;
  const Group& world = rank.world();
  const Message in = Message::From(rank.number(), rank.At(1), kRendezvousBytes);
  const auto time_out = [&](size_t receives) {
    for (const Request& request : world.PostBatch(std::vector(receives, in.op(1).Timeout(1ms)))) {
      plait_request_wait(request.get(), nullptr);
    }
  };
  time_out(1);
  rank.StoreBarrier("both have timed out");
  const Message out = Message::To(rank.number(), rank.At(1), 8);
  const Message echo = Message::From(rank.number(), rank.At(1), 8);
  bool survived = true;
  for (const Request& request : world.PostBatch(std::array{out.op(), echo.op()})) {
    survived &= plait_request_wait(request.get(), nullptr) == PLAIT_OK;
  }
  rank.SetKey(Named(rank.number()), survived ? "yes" : "no");
  if (!survived || rank.WaitForKey(Named(rank.At(1))) == "no") {
    return rank.Skip("the backend cannot cancel a receive");
  }
  time_out(kReceives);
  EXPECT_TRUE(NothingLeaks(rank, "cancels receives", 7, [&] {
    time_out(kReceives);
    world.Barrier();
    return Usage{.descriptors = 2, .heap_bytes = 16 * kReceives, .mapped_bytes = kKiB * kReceives};
  }));
}

}  // namespace
}  // namespace plait::conformance
