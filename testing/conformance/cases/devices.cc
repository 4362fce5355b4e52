// A provider has no way to block a stream, so these tests keep it busy with large copies.
#include <deque>
#include <future>
#include <thread>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

using tools::Accelerator;
using Buffers = std::vector<std::span<std::byte>>;

constexpr Where kDevice = Where::kDevice;

class Delay {
 public:
  // Doubles the work until it takes far longer than posting a call does.
  Delay() {
    for (bytes_ = 256 * kKiB;; bytes_ *= 2) {
      memory_ = accelerator->Allocate(2 * bytes_);
      Put(accelerator->stream());
      accelerator->Finish(accelerator->stream());
      const auto start = std::chrono::steady_clock::now();
      Put(accelerator->stream());
      accelerator->Finish(accelerator->stream());
      if (std::chrono::steady_clock::now() - start > 5ms || bytes_ == 512 * kMiB) break;
    }
  }

  void Put(void* stream) const {
    for (int copy = 0; copy < 32; ++copy) {
      accelerator->Copy(memory_.get() + bytes_, memory_.get(), bytes_, stream);
    }
  }

 private:
  uint64_t bytes_;
  std::shared_ptr<std::byte[]> memory_;
};

// Copies of some buffers, which start as junk.
class Spares {
 public:
  explicit Spares(Buffers buffers) : buffers_(std::move(buffers)) {
    for (const std::span<std::byte> buffer : buffers_) {
      copies_.emplace_back(PLAIT_BYTE, buffer.size(), Contents()).Fill(std::byte{0xee});
    }
  }

  void Save(void* stream) const { Copy(true, stream); }
  void Restore(void* stream) const { Copy(false, stream); }

 private:
  void Copy(bool saves, void* stream) const {
    for (size_t i = 0; i < buffers_.size(); ++i) {
      std::byte* const original = buffers_[i].data();
      std::byte* const copy = copies_[i].data();
      accelerator->Copy(saves ? copy : original, saves ? original : copy, buffers_[i].size(),
                        stream);
    }
  }

  Buffers buffers_;
  std::vector<Buffer> copies_;
};

// Each kind of collective, a reduction that few devices have, and an exchange.
template <typename Run>
void WithEachOperation(Rank& rank, void* stream, Run run) {
  std::vector<Spec> specs{{.type = PLAIT_INT16, .reduction = PLAIT_BIT_XOR}};
  for (const plait_kind kind : kCollectives) specs.push_back({.kind = kind, .count = 1001});
  for (const Spec& spec : specs) {
    const Exercise exercise(rank.world(), spec);
    Op op = exercise.op();
    op.stream = stream;
    run(std::vector{op}, exercise.buffers());
    ASSERT_TRUE(exercise.Verify());
  }
  const Message out = Message::To(rank.number(), rank.At(1), 1000);
  const Message in = Message::From(rank.number(), rank.At(-1), 1000);
  std::vector<Op> ops{out.op(), in.op()};
  for (Op& op : ops) op.stream = stream;
  run(ops, Buffers{out.buffer().span(), in.buffer().span()});
  ASSERT_TRUE(in.Verify());
}

Group Remade(Rank& rank, const std::string& options) {
  return rank.world().Subgroup(Range(0, rank.size()), {.options = options});
}

CONFORMANCE_TEST(DEV_1, ProviderCopiesInStreamOrder, .most_ranks = 1, .where = kDevice) {
  const Delay delay;
  const Message source = Message::To(0, 0, 100003);
  const Message middle = Message::From(0, 0, 100003);
  const Message target = Message::From(0, 0, 100003);
  const Accelerator::Handle first = accelerator->MakeStream();
  const Accelerator::Handle second = accelerator->MakeStream();
  delay.Put(first.get());
  accelerator->Copy(middle.buffer().data(), source.buffer().data(), 100003, first.get());
  const Accelerator::Handle event = accelerator->Mark(first.get());
  Check(accelerator->provider().stream_wait(second.get(), event.get()));
  accelerator->Copy(target.buffer().data(), middle.buffer().data(), 100003, second.get());
  accelerator->Finish(second.get());
  EXPECT_TRUE(accelerator->Passed(event))
      << "an event is still pending after a stream that waited for it has finished";
  EXPECT_TRUE(target.Verify()) << "after a copy on a stream that waited for another's event";
}

// On a new thread, which has selected nothing and has had no error.
CONFORMANCE_TEST(PLG_18, ProviderKeepsItsPromises, .most_ranks = 1, .where = kDevice) {
  const plait_memory_provider& provider = accelerator->provider();
  const int last = tools::CountDevices(provider) - 1;
  const auto selected = [&] {
    int32_t device = -2;
    Check(provider.selected_device(&device));
    return device;
  };
  EXPECT_TRUE((provider.allocate_host == nullptr) == (provider.release_host == nullptr))
      << "the provider has only one of allocate_host and release_host";
  std::async(std::launch::async, [&] {
    EXPECT_EQ(selected(), -1) << "a new thread has a device selected";
    Check(provider.select_device(last));
    EXPECT_EQ(selected(), last) << "selected_device does not give the one that was selected";
    std::vector<std::shared_ptr<std::byte[]>> held;
    for (const uint64_t bytes : {1, 1, 100, 257, 4097, 1000001}) {
      const auto address =
          reinterpret_cast<uintptr_t>(held.emplace_back(accelerator->Allocate(bytes)).get());
      EXPECT_TRUE(address != 0 && address % 256 == 0)
          << "an allocation of " << bytes << " bytes is null, or not aligned to 256";
    }
    EXPECT_TRUE(accelerator->Mark(nullptr) != nullptr) << "event_create gave a null event";
    void* memory = nullptr;
    ASSERT_TRUE(provider.allocate(uint64_t{1} << 60, &memory) != PLAIT_OK)
        << "an allocation of 2^60 bytes succeeded";
    EXPECT_TRUE(*plait_error_message() != '\0') << "allocate failed, and did not call host->fail";
    Check(provider.select_device(last));
  }).get();
  EXPECT_EQ(selected(), accelerator->device()) << "another thread's selection changed this one's";
}

// Whether `step` ever returns while the stream is still busy, which shows that it does not wait for
// the stream. The scheduler may delay it, so it gets many tries, with ever longer delays.
bool ReturnsBeforeTheStream(const Delay& delay, void* stream, const std::function<void()>& step) {
  for (int length = 1; length <= 20; ++length) {
    for (int part = 0; part < length; ++part) delay.Put(stream);
    const Accelerator::Handle end = accelerator->Mark(stream);
    step();
    const bool busy = !accelerator->Passed(end);
    accelerator->Finish(stream);
    if (busy) return true;
  }
  return false;
}

CONFORMANCE_TEST(PLG_19, ProviderWaitsForNoStream, .most_ranks = 1, .where = kDevice) {
  const plait_memory_provider& provider = accelerator->provider();
  const Delay delay;
  void* const stream = accelerator->stream();
  const Accelerator::Handle other = accelerator->MakeStream();
  const Accelerator::Handle event = accelerator->Mark(stream);
  ASSERT_TRUE(ReturnsBeforeTheStream(delay, stream, [] {}))
      << "an event was never pending behind many copies, so copy, event_record or event_test waits";

  std::vector<Accelerator::Handle> made;  // Releasing may wait.
  EXPECT_TRUE(ReturnsBeforeTheStream(delay, stream, [&] {
    made.push_back(accelerator->MakeStream());
  })) << "stream_create waits for a busy stream";
  EXPECT_TRUE(ReturnsBeforeTheStream(delay, stream, [&] {
    made.push_back(accelerator->Allocate(kKiB));
  })) << "allocate waits for a busy stream";
  EXPECT_TRUE(ReturnsBeforeTheStream(delay, stream, [&] {
    Check(provider.event_record(event.get(), stream));
    Check(provider.stream_wait(other.get(), event.get()));
  })) << "stream_wait waits for its event";
  for (void* const busy : {stream, static_cast<void*>(nullptr)}) {
    // The event is recorded behind the copies, and then again on an idle stream.
    EXPECT_TRUE(ReturnsBeforeTheStream(delay, busy,
                                       [&] {
                                         Check(provider.event_record(event.get(), busy));
                                         Check(provider.event_record(event.get(), other.get()));
                                         while (!accelerator->Passed(event))
                                           std::this_thread::yield();
                                       }))
        << "an idle stream waits for " << (busy == nullptr ? "the default stream" : "another")
        << ", or an event's second record does not replace its first";
  }
  if (provider.allocate_host == nullptr) return;
  void* pinned = nullptr;
  Check(provider.allocate_host(kKiB, &pinned));
  const std::shared_ptr<std::byte[]> memory = accelerator->Allocate(kKiB);
  EXPECT_TRUE(ReturnsBeforeTheStream(delay, stream, [&] {
    accelerator->Copy(pinned, memory.get(), kKiB, stream);
    accelerator->Copy(memory.get(), pinned, kKiB, stream);
  })) << "a copy to or from memory of allocate_host waits for its stream";
  Check(provider.release_host(pinned));
}

void FollowsEarlierWork(Rank& rank, void* stream) {
  const Delay delay;
  WithEachOperation(rank, stream, [&](const std::vector<Op>& ops, const Buffers& buffers) {
    const Spares real(buffers);
    const Spares junk(buffers);
    real.Save(stream);
    junk.Restore(stream);
    accelerator->Finish(stream);
    rank.world().Barrier();
    if (rank.number() % 2 == 0) delay.Put(stream);
    real.Restore(stream);
    WaitAll(rank.world().PostBatch(ops));
    accelerator->Finish(stream);
  });
}

CONFORMANCE_TEST(DEV_2, FollowsEarlierWork, .most_ranks = 4, .where = kDevice) {
  FollowsEarlierWork(rank, accelerator->stream());
}
CONFORMANCE_TEST(DEV_2, FollowsTheDefaultStream, .most_ranks = 2, .where = kDevice) {
  FollowsEarlierWork(rank, nullptr);
}

CONFORMANCE_TEST(DEV_3, LaterWorkSeesTheResult, .most_ranks = 4, .where = kDevice) {
  const Delay delay;
  void* const stream = accelerator->stream();
  WithEachOperation(rank, stream, [&](const std::vector<Op>& ops, const Buffers& buffers) {
    const Spares seen(buffers);
    const Spares junk(buffers);
    rank.world().Barrier();
    // Delays rank 0's data, so a backend that ignores the stream lets the others read too early.
    if (rank.number() == 0) delay.Put(stream);
    std::vector<Request> requests = rank.world().PostBatch(ops);
    for (Request& request : requests) request.WaitEnqueued();
    seen.Save(stream);
    junk.Restore(stream);
    WaitAll(std::move(requests));
    seen.Restore(stream);
    accelerator->Finish(stream);
  });
}

CONFORMANCE_TEST(DEV_4, BarrierOnAStream, .where = kDevice) {
  const Group& world = rank.world();
  const Delay delay;
  const Op barrier = Placed(Op(PLAIT_BARRIER));
  std::optional<Request> early;
  if (rank.number() != 0) {
    early = world.Post(barrier);
    EXPECT_FALSE(early->WaitFor(5ms)) << "the barrier ended before rank 0 called it";
  }
  rank.StoreBarrier("early");
  if (early) {
    early->Wait();
    return;
  }
  delay.Put(accelerator->stream());
  const Accelerator::Handle before = accelerator->Mark(accelerator->stream());
  world.Run(barrier);
  EXPECT_TRUE(accelerator->Passed(before)) << "the barrier passed its stream's earlier work";
}

CONFORMANCE_TEST(DEV_5, AnyThreadAndStream, .most_ranks = 4, .where = kDevice) {
  const Group& world = rank.world();
  const plait_memory_provider& provider = accelerator->provider();
  const int elsewhere = (accelerator->device() + 1) % tools::CountDevices(provider);
  const Accelerator::Handle stream = accelerator->MakeStream();
  for (const plait_kind kind : kCollectives) {
    const Exercise first(world, {.kind = kind, .salt = 1});
    const Exercise second(world, {.kind = kind, .salt = 2});
    std::array ops{first.op(), second.op()};
    ops[1].stream = stream.get();
    std::async(std::launch::async, [&] {
      const bool selects = kind % 2 == 0;
      if (selects) Check(provider.select_device(elsewhere));
      WaitAll(world.PostBatch(ops));
      int32_t selected = -1;
      Check(provider.selected_device(&selected));
      if (selects) EXPECT_EQ(selected, elsewhere) << "the thread's device was changed";
    }).get();
    ASSERT_TRUE(first.Verify());
    ASSERT_TRUE(second.Verify());
  }
}

CONFORMANCE_TEST(DEV_6, OtherMemoryIsAnError, .fewest_ranks = 2, .where = kDevice) {
  const Group& world = rank.world();
  const Exercise exercise(world, {});
  Op lost = exercise.op();
  lost.device = 1 << 20;
  EXPECT_TRUE(FailsWith([&] { world.Run(lost); }, PLAIT_ERROR_INVALID, {"device 1048576"}))
      << "on a device that does not exist";
  ASSERT_TRUE(IsUsable(world));

  std::vector<float> data(exercise.op().count);
  const Op on_host = Allreduce(data.data(), data.data(), data.size());
  const plait_status status = plait_group_run(world.get(), &on_host, nullptr);
  // A backend that moves only device memory refuses the call.
  if (status == PLAIT_ERROR_UNSUPPORTED) {
    EXPECT_TRUE(IsUsable(world));
    return;
  }
  Check(status);
  rank.StoreBarrier("used");
  EXPECT_TRUE(FailsWith([&] { world.Run(rank.number() == 0 ? on_host : exercise.op()); },
                        PLAIT_ERROR_MISMATCH, {"device memory"}));
}

CONFORMANCE_TEST(DEV_7, StrictCheckComesFirst, .fewest_ranks = 2, .where = kDevice) {
  const Group group = Remade(rank, "check=strict");
  ASSERT_TRUE(IsUsable(group));
  // The mismatch would fail a slower rank's sends and receives too.
  rank.StoreBarrier("used");
  const Exercise exercise(group, {.type = rank.number() == 0 ? PLAIT_INT32 : PLAIT_FLOAT32});
  const std::string before = exercise.OutputBytes();
  Request request = group.Post(exercise.op());
  EXPECT_TRUE(FailsWith([&] { request.WaitEnqueued(); }, PLAIT_ERROR_MISMATCH, {"100 int32"}));
  EXPECT_TRUE(exercise.OutputBytes() == before) << "the output was written";
}

CONFORMANCE_TEST(DEV_8, ManyPieces, .most_ranks = 4, .where = kDevice) {
  const Group group = Remade(rank, "stage_bytes=4K,check=off");
  for (const plait_kind kind : kCollectives) {
    for (const bool in_place : {false, HasInPlaceForm(kind)}) {
      ASSERT_TRUE(Works(group, {.kind = kind,
                                .count = 5003,
                                .type = PLAIT_INT16,
                                .root = rank.size() - 1,
                                .in_place = in_place,
                                .scattered = true}));
    }
  }
  ASSERT_TRUE(Works(group, {.kind = PLAIT_REDUCE_SCATTERV, .count = 5003}));
  ASSERT_TRUE(PassesAround(group, 10007));
}

// Rank 0's receive from rank 1 is the first of its kind, and stays pending throughout.
CONFORMANCE_TEST(DEV_9, PendingReceiveHoldsUpNothingElse, .fewest_ranks = 2, .most_ranks = 4,
                 .where = kDevice) {
  const Group other = Remade(rank, "");
  const Accelerator::Handle stream = accelerator->MakeStream();
  const Exercise in_world(rank.world(), {.salt = 1});
  const Exercise in_other(other, {.salt = 2});
  const int self = rank.number();
  const auto between = [&](int from, int to) {
    return self == from ? Message::To(from, to, 1000) : Message::From(to, from, 1000);
  };
  const Message late = between(1, 0);
  const Message prompt = between(rank.size() - 1, 0);
  for (const bool first_use : {true, false}) {
    Op held = late.op();
    held.stream = stream.get();
    std::optional<Request> pending;
    if (self == 0) pending = rank.world().Post(held);
    rank.world().Run(in_world.op());
    other.Run(in_other.op());
    // With two ranks, the other peer is the same one in another group.
    if (self == 0 || self == rank.size() - 1) {
      (rank.size() > 2 ? rank.world() : other).Run(prompt.op());
    }
    rank.StoreBarrier(first_use ? "first" : "second");
    if (self == 1) rank.world().Run(held);
    if (pending) pending->Wait();
  }
  ASSERT_TRUE(in_world.Verify());
  ASSERT_TRUE(in_other.Verify());
  if (self == 0) ASSERT_TRUE(late.Verify());
  if (self == 0) ASSERT_TRUE(prompt.Verify());
}

// Rank 0 batches what the others do one by one, in an order that would block a serial batch.
CONFORMANCE_TEST(DEV_9, BatchProgressesWithEachPeer, .fewest_ranks = 3, .most_ranks = 3,
                 .where = kDevice) {
  const int self = rank.number();
  const Message out = Message::To(self, rank.At(-1), 4 * kMiB);
  const Message in = Message::From(self, rank.At(1), 4 * kMiB);
  if (self == 0) {
    WaitAll(rank.world().PostBatch(std::array{in.op(), out.op()}));
  } else {
    rank.world().Run(in.op());
    rank.world().Run(out.op());
  }
  ASSERT_TRUE(in.Verify());
}

CONFORMANCE_TEST(DEV_10, CoalescedCollectives, .most_ranks = 4, .where = kDevice) {
  std::deque<Exercise> exercises;
  std::vector<Op> ops;
  for (const plait_kind kind : kCollectives) {
    for (const plait_type type : {PLAIT_FLOAT32, PLAIT_BOOL, PLAIT_INT16}) {
      const Spec spec{.kind = kind, .count = 1001, .type = type, .salt = ops.size()};
      ops.push_back(exercises.emplace_back(rank.world(), spec).op());
      ops.back().coalesce = 1;
    }
  }
  WaitAll(rank.world().PostBatch(ops));
  for (const Exercise& exercise : exercises) ASSERT_TRUE(exercise.Verify());
}

}  // namespace
}  // namespace plait::conformance
