#include <cstring>

#include "testing/conformance/cases/support.h"
#include "testing/rpc/test_worker.h"

namespace plait::conformance {
namespace {

using namespace plait::testing;
using rpc::Context;

constexpr uint64_t kIsolating = kTagged | PLAIT_CAPABILITY_PEER_ISOLATION;

#define RPC_TEST(requirement, name, capabilities, fewest, most)                          \
  CONFORMANCE_TEST(requirement, name, .needs = (capabilities), .fewest_ranks = (fewest), \
                   .most_ranks = (most), .where = Where::kHost)

rpc::Tensor Filled(uint64_t bytes, int seed) {
  const auto data = std::make_shared<std::string>(bytes, '\0');
  for (uint64_t i = 0; i < bytes; ++i) (*data)[i] = static_cast<char>(i % 251 + seed);
  return {{data, data->data()}, bytes, std::to_string(seed)};
}

bool AreEqual(const rpc::Tensor& left, const rpc::Tensor& right) {
  return left.bytes == right.bytes && left.form == right.form &&
         std::memcmp(left.data.get(), right.data.get(), left.bytes) == 0;
}

void Finish(Rank& rank, TestWorker& worker) {
  rank.StoreBarrier("finished");
  EXPECT_TRUE(ComesToHoldNothing(worker)) << "a worker should have come to hold nothing";
  worker->Shutdown();
}

RPC_TEST(RPC_1, CallsCarryMessagesOfAnySize, kTagged, 1, 4) {
  TestWorker worker(Group::Create(rank.config()));
  std::vector<std::pair<rpc::Message, rpc::Future>> calls;
  for (const uint64_t bytes : {uint64_t{0}, kMiB, uint64_t{1}, 5 * kKiB, 40 * kKiB}) {
    for (int peer = 0; peer < rank.size(); ++peer) {
      const rpc::Message message{
          std::string(bytes, 'a'),
          {Filled(bytes, peer), Filled(3, 1), Filled(bytes / 2, rank.number())}};
      calls.emplace_back(message, worker->Call(peer, "echo", message));
    }
  }
  for (const auto& [message, future] : calls) {
    EXPECT_TRUE(future.Wait().bytes == message.bytes)
        << "a message of " << message.bytes.size() << " bytes came back changed";
    EXPECT_TRUE(std::ranges::equal(future.Wait().tensors, message.tensors, AreEqual))
        << "tensors of up to " << message.bytes.size() << " bytes came back changed";
  }
  Finish(rank, worker);
}

RPC_TEST(RPC_2, FailuresNameTheirWorker, kTagged, 2, 2) {
  TestWorker worker(Group::Create(rank.config()));
  const int peer = rank.At(1);
  const std::string name = "\"w" + std::to_string(peer) + "\"";
  EXPECT_TRUE(FailsWith([&] { worker->Call(peer, "fail", {}).Wait(); }, PLAIT_ERROR_SYSTEM,
                        {name, "on purpose"}));
  EXPECT_TRUE(FailsWith([&] { worker->Call(peer, "typo", {}).Wait(); }, PLAIT_ERROR_NOT_FOUND,
                        {name, "\"typo\""}));
  EXPECT_TRUE(FailsWith([&] { worker->Call(peer, "hold", {}, 20ms).Wait(); }, PLAIT_ERROR_TIMEOUT,
                        {name, "20 ms"}));
  rank.StoreBarrier("timed out");
  EXPECT_TRUE(Eventually([&] { return worker.TakeHeld().size() == 1; }))
      << "the call that timed out should still have reached its worker";
  Finish(rank, worker);
}

RPC_TEST(RPC_3, ShutdownDrainsAChainFiftyDeep, kTagged, 1, 3) {
  std::atomic<bool> is_answered = false;
  TestWorker worker(Group::Create(rank.config()));
  std::string route;
  for (int hop = 0; hop < 50; ++hop) route += static_cast<char>(hop % rank.size());
  worker->Call(rank.At(1), "relay", {route}).Then([&](const rpc::Future& first) {
    first.Wait();
    is_answered = worker->Call(rank.At(-1), "relay", {route}).Wait().bytes.empty();
  });
  worker->Shutdown();
  EXPECT_TRUE(is_answered) << "shutdown returned before a nested call was answered";
}

RPC_TEST(RPC_4, ValueLastsAsLongAsItsLastHolder, kTagged, 3, 3) {
  TestWorker worker(Group::Create(rank.config()));
  if (rank.number() == 0) {
    // The reference overtakes the large call that makes its value.
    const rpc::Ref ref = worker->Remote(1, "echo", {"made", {Filled(4 * kMiB, 0)}});
    worker->Call(2, "hold", {.refs = {ref}}).Then([](const rpc::Future& /*done*/) {});
  }
  std::vector<std::pair<rpc::Message, rpc::Reply>> held;
  if (rank.number() == 2) {
    ASSERT_TRUE(Eventually([&] { return !(held = worker.TakeHeld()).empty(); }))
        << "a call that carries a reference should have arrived";
    held[0].second.Send(rpc::Message{});
  }
  if (rank.number() == 0)
    EXPECT_TRUE(ComesToHoldNothing(worker)) << "a worker should have come to hold nothing";
  rank.StoreBarrier("passed on");
  if (rank.number() == 1)
    EXPECT_EQ(worker->counts().values, 1)
        << "while another worker holds a reference, its owner has the wrong number of values";
  if (rank.number() == 2)
    EXPECT_EQ(held[0].first.refs.at(0).Fetch().Wait().bytes, "made")
        << "a reference fetched the wrong value";
  rank.StoreBarrier("fetched");
  held.clear();
  Finish(rank, worker);
}

RPC_TEST(RPC_5, DeathFailsOnlyTheCallsToTheDead, kIsolating, 3, 3) {
  TestWorker worker(Group::Create(rank.config()));
  if (rank.number() == 0) {
    const rpc::Ref ref = worker->Remote(1, "echo", {});
    ref.Fetch().Wait();
    rank.WaitForKey("owned");
    EXPECT_TRUE(Eventually([&] { return worker.held() == 2; }))
        << "the other workers' calls should have arrived";
    rank.Die();
  }
  const rpc::Future doomed = worker->Call(0, "hold", {});
  if (rank.number() == 1) {
    EXPECT_TRUE(Eventually([&] { return worker->counts().values == 1; }))
        << "a remote call should have left its value with its owner";
    rank.SetKey("owned");
  }
  EXPECT_TRUE(FailsWith([&] { doomed.Wait(); }, PLAIT_ERROR_PEER_LOST, {"\"w0\"", "died"}));
  EXPECT_EQ(worker->Call(3 - rank.number(), "echo", {"alive"}).Wait().bytes, "alive")
      << "a call between survivors gave the wrong answer";
  EXPECT_TRUE(ComesToHoldNothing(worker)) << "a worker should have come to hold nothing";
  worker->Shutdown();
}

RPC_TEST(RPC_5, ShutdownEndsIfAWorkerDies, kTagged, 2, 3) {
  TestWorker worker(Group::Create(rank.config()));
  rank.StoreBarrier("started");
  if (rank.number() == 0) rank.Die();
  worker->Shutdown();
  EXPECT_TRUE(FailsWith([&] { worker->Call(0, "echo", {}).Wait(); }, PLAIT_ERROR_PEER_LOST));
}

RPC_TEST(CTX_1, GradientsFollowNestedCalls, kTagged, 2, 3) {
  TestWorker worker(Group::Create(rank.config()));
  {
    const Context context(*worker);
    const Scalar x = Number(2);
    const std::string back{static_cast<char>(rank.At(2)), static_cast<char>(rank.number())};
    const rpc::Future eighth = worker->Call(rank.At(1), "relay", {back, {Pack(x)}});
    const rpc::Future square = worker->Remote(rank.At(1), "relay", {"", {Pack(x)}}).Fetch();
    // This call's result is not used in the loss.
    worker->Call(rank.At(1), "relay", {"", {Pack(x)}}).Wait();
    const Scalar tenth = Times(Unpack(eighth.Wait().tensors[0]), Unpack(square.Wait().tensors[0]));
    Context::Backward(*worker, context.id(), {tenth});
    EXPECT_EQ(ScalarOf(Context::GradientsOf(*worker, context.id()).at(x.get()).gradient)->value,
              10 * 512)
        << "the gradient through nested calls is wrong";
  }
  Finish(rank, worker);
}

RPC_TEST(CTX_2, ContextEndsOnWorkersThatNeverSpokeToItsCreator, kTagged, 3, 3) {
  TestWorker worker(Group::Create(rank.config()));
  for (const std::string& route : {std::string{2}, std::string{2, 0, 1}}) {
    std::optional<Context> context;
    if (rank.number() == 0) {
      context.emplace(*worker);
      worker->Call(1, "relay", {route}).Wait();
    }
    const std::string round = std::to_string(route.size());
    rank.StoreBarrier("called " + round);
    EXPECT_EQ(worker->counts().contexts, 1)
        << "a worker that one context has reached has the wrong number of them";
    rank.StoreBarrier("counted " + round);
    context.reset();
    EXPECT_TRUE(ComesToHoldNothing(worker)) << "a worker should have come to hold nothing";
    rank.StoreBarrier("released " + round);
  }
  worker->Shutdown();
}

RPC_TEST(CTX_2, LateCallDoesNotReviveItsContext, kTagged, 3, 3) {
  TestWorker worker(Group::Create(rank.config()));
  if (rank.number() == 0) {
    std::optional<Context> context(std::in_place, *worker);
    EXPECT_TRUE(FailsWith([&] { worker->Call(1, "fail", {}).Wait(); }, PLAIT_ERROR_SYSTEM));
    // The context is released before this call runs.
    const rpc::Future late =
        worker->Call(1, "relay", {{2}, {Pack(Number(3)), Filled(8 * kMiB, 0)}});
    context.reset();
    EXPECT_EQ(Unpack(late.Wait().tensors[0])->value, 81)
        << "a call that outlived its context gave the wrong result";
  }
  Finish(rank, worker);
}

void LoseAWorkerOfAContext(Rank& rank, int victim) {
  TestWorker worker(Group::Create(rank.config()));
  std::optional<Context> context;
  if (rank.number() == 0) {
    context.emplace(*worker);
    worker->Call(1, "relay", {{2}}).Wait();
  }
  rank.StoreBarrier("called");
  EXPECT_EQ(worker->counts().contexts, 1)
      << "a worker that one context has reached has the wrong number of them";
  rank.StoreBarrier("counted");
  if (rank.number() == victim) rank.Die();
  context.reset();
  EXPECT_TRUE(ComesToHoldNothing(worker)) << "a worker should have come to hold nothing";
  worker->Shutdown();
}

RPC_TEST(CTX_3, ContextEndsWithItsCreator, kTagged, 3, 3) { LoseAWorkerOfAContext(rank, 0); }
RPC_TEST(CTX_3, ContextEndsPastADeadWorker, kTagged, 3, 3) { LoseAWorkerOfAContext(rank, 1); }

}  // namespace
}  // namespace plait::conformance
