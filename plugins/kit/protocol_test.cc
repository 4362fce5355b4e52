#include <malloc.h>

#include <map>

#include <gtest/gtest.h>

#include "plugins/kit/frame.h"
#include "plugins/kit/test_ranks.h"

namespace {

// Of the kit, since C++ allocates through a library that the linker does not wrap.
int64_t heap_bytes = 0;
int64_t allocations_left = -1;  // Negative for no limit.

bool MayAllocate() {
  if (allocations_left == 0) return false;
  if (allocations_left > 0) --allocations_left;
  return true;
}

void* Counted(void* memory) {
  heap_bytes += static_cast<int64_t>(malloc_usable_size(memory));
  return memory;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage): the linker's names.
extern "C" {
void* __real_malloc(size_t bytes);
void* __real_calloc(size_t count, size_t bytes);
void __real_free(void* memory);
void* __wrap_malloc(size_t bytes) {
  return MayAllocate() ? Counted(__real_malloc(bytes)) : nullptr;
}
void* __wrap_calloc(size_t count, size_t bytes) {
  return MayAllocate() ? Counted(__real_calloc(count, bytes)) : nullptr;
}
void __wrap_free(void* memory) {
  heap_bytes -= static_cast<int64_t>(malloc_usable_size(memory));
  __real_free(memory);
}
}
// NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage)

namespace plait::kit {
namespace {

constexpr size_t kEager = RanksInMemory::kEagerBytes;
constexpr size_t kWindow = RanksInMemory::kWindowBytes;
constexpr size_t kLarge = 20 * kEager;
constexpr uint32_t kIdleTag = 999;  // A receive with this keeps a rank reading.

// Random sends, receives and cancels among three ranks.
class Traffic {
 public:
  static constexpr int kSize = 3;

  explicit Traffic(uint32_t seed) : ranks(kSize, seed), random_(seed) {}

  void Act() {
    const int rank = Below(kSize);
    const int peer = (rank + 1 + Below(kSize - 1)) % kSize;
    const uint32_t tag = Below(3);
    const int choice = Below(12);
    if (choice < 3) {
      sends_[{rank, peer, tag}].push_back(
          &ranks.Send(rank, peer, tag, Pattern(Length(), random_())));
    } else if (choice < 6) {
      receives_.emplace_back(
          rank, &ranks.Receive(rank, choice == 3 ? PLAIT_ANY_SOURCE : peer, tag, Length()));
    } else if (choice == 6 && !receives_.empty()) {
      const auto [at, receive] = receives_[Below(receives_.size())];
      if (receive->pending()) plait_kit_cancel(ranks[at], receive);
    } else if (const auto& sends = sends_[{rank, peer, tag}]; choice == 7 && !sends.empty()) {
      if (sends.back()->pending()) plait_kit_cancel(ranks[rank], sends.back());
    } else {
      for (int turns = Below(20); turns > 0; --turns) plait_kit_progress(ranks[rank]);
    }
  }

  // Receives, in the order of their posting, must have each sender's messages in order.
  void ReceiveTheRestAndVerify() {
    ranks.Settle();
    for (const auto& [at, receive] : receives_) {
      if (receive->pending()) plait_kit_cancel(ranks[at], receive);
    }
    for (auto& [route, sends] : sends_) {
      std::erase_if(sends, [](const Task* send) { return send->reason == "cancelled"; });
    }
    for (const auto& [at, receive] : receives_) {
      if (receive->reason != "cancelled") ASSERT_NO_FATAL_FAILURE(Verify(at, *receive));
    }
    for (const auto& [route, sends] : sends_) {
      const auto [from, to, tag] = route;
      while (!sends.empty()) {
        const Task& receive = ranks.Receive(to, from, tag, Length());
        ranks.Settle();
        ASSERT_NO_FATAL_FAILURE(Verify(to, receive));
      }
    }
  }

  RanksInMemory ranks;

 private:
  int Below(size_t limit) { return static_cast<int>(random_() % limit); }
  size_t Length() { return std::array{size_t{0}, kEager - 1, kEager, kLarge}[Below(4)] + Below(2); }

  void Verify(int at, const Task& receive) {
    ASSERT_EQ(receive.status, PLAIT_OK);
    std::deque<Task*>& sends = sends_[{receive.source, at, receive.tag}];
    ASSERT_FALSE(sends.empty());
    ASSERT_EQ(sends.front()->status, PLAIT_OK);
    std::string expected = sends.front()->data;
    sends.pop_front();
    ASSERT_EQ(receive.length, expected.size());
    expected.resize(receive.count, '.');
    ASSERT_TRUE(receive.data == expected);
  }

  std::minstd_rand random_;
  std::map<std::tuple<int, int, uint32_t>, std::deque<Task*>> sends_;
  std::vector<std::pair<int, Task*>> receives_;
};

TEST(Protocol, RandomTrafficArrivesInOrder) {
  const int64_t before = heap_bytes;
  for (uint32_t seed = 1; seed <= 30; ++seed) {
    Traffic traffic(seed);
    for (int step = 0; step < 1000; ++step) traffic.Act();
    ASSERT_NO_FATAL_FAILURE(traffic.ReceiveTheRestAndVerify()) << "with seed " << seed;
  }
  EXPECT_EQ(heap_bytes, before);
}

TEST(Protocol, UnexpectedMessagesTakeBoundedMemoryAndHoldUpNothing) {
  constexpr int kCount = 500;
  RanksInMemory ranks(2);
  const Task& last = ranks.Receive(1, 0, 2, kLarge);
  const int64_t before = heap_bytes;
  for (int i = 0; i < kCount; ++i) ranks.Send(0, 1, 1, Pattern(i % 2 == 0 ? kEager : kLarge, i));
  ranks.Send(0, 1, 2, Pattern(kLarge));
  ranks.Settle();
  EXPECT_TRUE(last.data == Pattern(kLarge));
  EXPECT_GT(heap_bytes - before, kWindow / 2);
  EXPECT_LT(heap_bytes - before, kWindow + 200 * kCount);

  for (int i = 0; i < kCount; ++i) {
    const Task& receive = ranks.Receive(1, 0, 1, kLarge);
    ranks.Settle();
    ASSERT_TRUE(receive.data.starts_with(Pattern(i % 2 == 0 ? kEager : kLarge, i))) << i;
  }
}

TEST(Protocol, CreditReturnsToARankThatOnlySends) {
  RanksInMemory ranks(2);
  for (size_t sent = 0; sent < 10 * kWindow; sent += kEager) {
    // From here on the messages are read before their receives are posted.
    if (sent == 5 * kWindow) ranks.Receive(1, 0, kIdleTag, 0);
    const Task& send = ranks.Send(0, 1, 1, Pattern(kEager));
    ranks.Settle();
    ASSERT_EQ(send.status, PLAIT_OK) << "after " << sent << " bytes";
    ranks.Receive(1, 0, 1, kEager);
    ranks.Settle();
  }
}

TEST(Protocol, AShortMessagePassesALongOne) {
  constexpr size_t kLong = (2 << 20) + 1;
  RanksInMemory ranks(2);
  const Task& long_one = ranks.Receive(1, 0, 1, kLong);
  const Task& short_one = ranks.Receive(1, 0, 2, 1);
  ranks.Send(0, 1, 1, Pattern(kLong));
  while (long_one.buffer[0] == '.') ASSERT_TRUE(ranks.Step());
  ranks.Send(0, 1, 2, "x");
  while (short_one.pending()) ASSERT_TRUE(ranks.Step());
  EXPECT_TRUE(long_one.pending() && long_one.buffer[kLong - 2] == '.');
  ranks.Settle();
  EXPECT_TRUE(long_one.data == Pattern(kLong));
}

TEST(Cancel, TakesBackOnlyWhatThePeerDoesNotKnowOf) {
  RanksInMemory ranks(2);
  const Task& offered = ranks.Send(0, 1, 1, Pattern(kLarge));
  for (int i = 0; i < 6; ++i) ranks.Send(0, 1, 2, Pattern(kEager));  // Fills the stream.
  const Task& queued = ranks.Send(0, 1, 3, "first");
  const Task& unmatched = ranks.Receive(0, PLAIT_ANY_SOURCE, 4, 1);
  ranks.Settle();
  for (const Task* task : {&offered, &queued, &unmatched}) plait_kit_cancel(ranks[0], task);
  EXPECT_TRUE(offered.pending());
  EXPECT_EQ(queued.status, PLAIT_ERROR_ABORTED);
  EXPECT_EQ(unmatched.status, PLAIT_ERROR_ABORTED);

  ranks.Send(0, 1, 3, "other");
  const Task& after = ranks.Receive(1, 0, 3, 5);
  ranks.Settle();
  const Task& matched = ranks.Receive(1, 0, 1, kLarge);
  plait_kit_cancel(ranks[1], &matched);
  ranks.Settle();
  EXPECT_EQ(after.data, "other");
  EXPECT_TRUE(matched.data == Pattern(kLarge));
}

TEST(FailPeer, EndsThatPeersTasksAndDiscardsItsWholeMessages) {
  RanksInMemory ranks(3);
  const Task& any = ranks.Receive(0, PLAIT_ANY_SOURCE, 2, 4);
  const std::array doomed{&ranks.Receive(0, 1, kIdleTag, 1), &ranks.Send(0, 1, 1, Pattern(kLarge))};
  ranks.Send(1, 0, 1, "lost");
  ranks.Send(2, 0, 1, "kept");
  ranks.Settle();
  plait_kit_fail_peer(ranks[0], 1);
  for (const Task* task :
       {doomed[0], doomed[1], &ranks.Receive(0, 1, 1, 4), &ranks.Send(0, 1, 1, "")}) {
    EXPECT_EQ(task->status, PLAIT_ERROR_ABORTED);
  }
  EXPECT_EQ(ranks.Receive(0, PLAIT_ANY_SOURCE, 1, 4).data, "kept");
  ranks.Send(2, 0, 2, "more");
  ranks.Settle();
  EXPECT_EQ(any.data, "more");
}

TEST(Abort, EndsEveryTaskAtAnyMomentWithNoPeersHelp) {
  const int64_t before = heap_bytes;
  for (uint32_t seed = 1; seed <= 100; ++seed) {
    Traffic traffic(seed);
    RanksInMemory& ranks = traffic.ranks;
    for (uint32_t step = 0; step < 20 + 2 * seed; ++step) traffic.Act();
    std::vector<const Task*> pending;
    for (const Task& task : ranks.tasks()) {
      if (task.pending()) pending.push_back(&task);
    }
    for (int rank = 0; rank < Traffic::kSize; ++rank) {
      plait_kit_abort(ranks[rank]);
      plait_kit_progress(ranks[rank]);
    }
    pending.push_back(&ranks.Send(0, 1, 0, ""));
    pending.push_back(&ranks.Receive(0, PLAIT_ANY_SOURCE, 0, 1));
    for (const Task* task : pending) ASSERT_EQ(task->status, PLAIT_ERROR_ABORTED) << seed;
  }
  EXPECT_EQ(heap_bytes, before);
}

TEST(Close, LeavesCompletedSendsToBeReceivedUnlessBehindALostOne) {
  RanksInMemory ranks(2);
  ranks.Send(0, 1, 1, "kept");
  ranks.Send(0, 1, 1, Pattern(kLarge));
  ranks.Send(0, 1, 1, "lost");
  ranks.Send(0, 1, 2, "also");
  for (int i = 0; i < 4; ++i) ranks.Send(0, 1, 3 + i, Pattern(kEager));  // The last is cut short.
  ranks.Settle();
  ranks.Close(0);
  const Task& stray = ranks.Send(1, 0, 1, "x");
  ranks.Settle();
  EXPECT_EQ(stray.status, PLAIT_ERROR_PEER_LOST);
  EXPECT_EQ(ranks.Receive(1, 0, 1, 4).data, "kept");
  EXPECT_EQ(ranks.Receive(1, 0, 1, kLarge).status, PLAIT_ERROR_PEER_LOST);
  EXPECT_EQ(ranks.Receive(1, 0, 2, 4).data, "also");
  EXPECT_EQ(ranks.Receive(1, 0, 5, kEager).status, PLAIT_OK);
  EXPECT_EQ(ranks.Receive(1, 0, 6, kEager).status, PLAIT_ERROR_PEER_LOST);
}

// The network acknowledges eight more bytes each time that it is asked.
TEST(Close, WaitsUntilCompletedSendsAreAcknowledged) {
  static int64_t in_flight = 0;
  static int64_t in_flight_at_close = -1;
  const plait_kit_backend backend{
      .read = [](plait_kit_stream*, iovec*, int) -> ssize_t { return errno = EAGAIN, -1; },
      .write = [](plait_kit_stream*, iovec* parts, int) -> ssize_t {
        in_flight += static_cast<int64_t>(parts->iov_len);
        return static_cast<ssize_t>(parts->iov_len);
      },
      .close = [](plait_kit_stream*) { in_flight_at_close = in_flight; },
      .unacknowledged = [](plait_kit_stream*) { return in_flight -= 8; }};
  std::array<plait_kit_stream, 2> streams{{{-1, nullptr}, {-1, &in_flight}}};
  Ranks ranks(1);
  ASSERT_EQ(plait_kit_adopt(&kHost, &backend, 0, 2, streams.data(), &ranks[0]), PLAIT_OK);
  ASSERT_EQ(ranks.Send(0, 1, 0, "").status, PLAIT_OK);
  ASSERT_TRUE(ranks.Send(0, 1, 0, Pattern(1 << 20)).pending());
  ranks.Close(0);
  EXPECT_EQ(in_flight_at_close, sizeof(FrameHeader)) << "only the offer may be left";
}

std::string Frame(const FrameHeader& header, size_t payload = 0) {
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + Pattern(payload);
}

TEST(Frames, AMalformedOneFailsItsPeerAlone) {
  std::string flood;
  while (flood.size() <= kWindow) flood += Frame({.kind = FRAME_EAGER, .bytes = kEager}, kEager);
  // Rank 0 has offered send 0, and has a receive of 10 bytes with tag 1.
  const std::string accepted = Frame({.kind = FRAME_OFFER, .tag = 1, .bytes = kLarge});
  const std::vector<std::array<std::string, 2>> cases{
      {"", Frame({.kind = 0})},
      {"", Frame({.kind = FRAME_CREDIT, .credit = 1})},
      {"", Frame({.kind = FRAME_EAGER, .bytes = kEager + 1})},
      {"", Frame({.kind = FRAME_EAGER, .bytes = UINT64_MAX})},
      {"", flood},
      {"", Frame({.kind = FRAME_ACCEPT, .id = 1})},
      {"", Frame({.kind = FRAME_ACCEPT, .bytes = kLarge + 1})},
      {Frame({.kind = FRAME_ACCEPT, .bytes = kLarge}), Frame({.kind = FRAME_ACCEPT})},
      {"", Frame({.kind = FRAME_DATA})},
      {accepted, Frame({.kind = FRAME_DATA, .bytes = 11}, 11)}};
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(i);
    RanksInMemory ranks(3);
    const std::array tasks{&ranks.Send(0, 1, 1, Pattern(kLarge)), &ranks.Receive(0, 1, 1, 10),
                           &ranks.Receive(0, PLAIT_ANY_SOURCE, kIdleTag, 1)};
    const Task& other = ranks.Receive(0, 2, 1, 4);
    for (const std::string& frames : cases[i]) {
      ranks.Settle();
      ASSERT_TRUE(std::ranges::all_of(tasks, &Task::pending));
      ranks.end(0, 1).unread += frames;
    }
    ranks.Send(2, 0, 1, "fine");
    ranks.Settle();
    for (const Task* task : tasks) {
      EXPECT_EQ(task->status, PLAIT_ERROR_SYSTEM);
      EXPECT_EQ(task->reason, "the peer sent a malformed frame");
    }
    EXPECT_EQ(other.data, "fine");
  }
}

// Passes the task's bytes around the ring, one step in each round.
plait_status Rotate(plait_transport* self, const plait_task* task, int round) {
  const int rank = plait_kit_rank(self);
  const int size = plait_kit_size(self);
  auto* const incoming = static_cast<char*>(plait_kit_workspace(self, task->count));
  if (incoming == nullptr) return PLAIT_ERROR_LIMIT;
  if (round > 0) std::copy_n(incoming, task->count, static_cast<char*>(task->output));
  if (round == size - 1) return PLAIT_OK;
  plait_kit_send(self, (rank + 1) % size, task->output, task->count);
  plait_kit_receive(self, (rank + size - 1) % size, incoming, task->count);
  return PLAIT_PENDING;
}

TEST(Collective, RunsInRoundsApartFromPointToPoint) {
  RanksInMemory ranks(3, 1, Rotate);
  const Task& bystander = ranks.Receive(0, PLAIT_ANY_SOURCE, 0, kLarge);
  for (const size_t bytes : {size_t{1}, kLarge}) {
    std::vector<const Task*> tasks;
    for (int rank = 0; rank < 3; ++rank) {
      tasks.push_back(&ranks.Post(rank, PLAIT_BROADCAST, 0, 0, Pattern(bytes, rank)));
    }
    ranks.Settle();
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_EQ(tasks[rank]->status, PLAIT_OK);
      EXPECT_TRUE(tasks[rank]->data == Pattern(bytes, (rank + 1) % 3));
    }
  }
  EXPECT_TRUE(bystander.pending());
}

TEST(Collective, FailsWithItsSendsAndReceives) {
  RanksInMemory ranks(2, 1, Rotate);
  const Task& uneven = ranks.Post(0, PLAIT_BROADCAST, 0, 0, "ab");
  ranks.Post(1, PLAIT_BROADCAST, 0, 0, "a");
  ranks.Settle();
  EXPECT_EQ(uneven.status, PLAIT_ERROR_SYSTEM);

  const Task& aborted = ranks.Post(0, PLAIT_BROADCAST, 0, 0, Pattern(kLarge));
  ranks.Close(0);
  const Task& abandoned = ranks.Post(1, PLAIT_BROADCAST, 0, 0, Pattern(kLarge));
  ranks.Settle();
  EXPECT_EQ(aborted.status, PLAIT_ERROR_ABORTED);
  EXPECT_EQ(std::pair(abandoned.status, abandoned.source),
            std::pair(int{PLAIT_ERROR_PEER_LOST}, 0));
  EXPECT_EQ(RanksInMemory(1).Post(0, PLAIT_BARRIER, 0, 0, "").status, PLAIT_ERROR_UNSUPPORTED);
}

TEST(Collective, EndsWithItsOwnStatusOnceItsLastSendsAndReceivesHave) {
  RanksInMemory ranks(2, 1, [](plait_transport* self, const plait_task* task, int /*round*/) {
    if (plait_kit_rank(self) == 0) plait_kit_send(self, 1, task->input, task->count);
    if (plait_kit_rank(self) == 1) plait_kit_receive(self, 0, task->output, task->count);
    return static_cast<plait_status>(task->tag);
  });
  const Task& root = ranks.Post(0, PLAIT_BROADCAST, 0, PLAIT_ERROR_SYSTEM, Pattern(kLarge));
  EXPECT_TRUE(root.pending());
  const Task& other = ranks.Post(1, PLAIT_BROADCAST, 0, PLAIT_OK, Pattern(kLarge, 1));
  ranks.Settle();
  EXPECT_EQ(root.status, PLAIT_ERROR_SYSTEM);
  EXPECT_EQ(other.status, PLAIT_OK);
  EXPECT_TRUE(other.data == Pattern(kLarge));
}

// Returns whether every task succeeded.
bool RunShortOfMemory(int64_t allocations) {
  allocations_left = allocations;
  RanksInMemory ranks(2, 1, Rotate);
  if (!ranks.opened()) return false;
  const auto message = [](uint32_t tag) { return Pattern(tag % 2 == 0 ? kEager : kLarge, tag); };
  ranks.Receive(1, 0, kIdleTag, 0);
  for (uint32_t tag = 0; tag < 12; ++tag) ranks.Send(0, 1, tag, message(tag));
  ranks.Send(0, 1, kIdleTag, "");
  ranks.Settle();
  for (uint32_t tag = 0; tag < 12; ++tag) {
    const Task& receive = ranks.Receive(1, 0, tag, message(tag).size());
    ranks.Settle();
    EXPECT_TRUE(receive.status == PLAIT_ERROR_LIMIT || receive.data == message(tag));
  }
  for (const int rank : {0, 1}) ranks.Post(rank, PLAIT_BROADCAST, 0, 0, "x");
  ranks.Settle();
  ranks.CloseAll();
  const auto count = [&](plait_status status) {
    return std::ranges::count(ranks.tasks(), status, &Task::status);
  };
  EXPECT_EQ(count(PLAIT_PENDING), 0);
  const bool succeeded = count(PLAIT_OK) == std::ssize(ranks.tasks());
  EXPECT_TRUE(succeeded || count(PLAIT_ERROR_LIMIT) > 0);
  return succeeded;
}

TEST(Memory, MayRunOutAtAnyAllocation) {
  const int64_t before = heap_bytes;
  int64_t allocations = 0;
  while (!RunShortOfMemory(allocations) && !HasFailure()) ++allocations;
  allocations_left = -1;
  EXPECT_GT(allocations, 12);
  EXPECT_EQ(heap_bytes, before);
}

}  // namespace
}  // namespace plait::kit
