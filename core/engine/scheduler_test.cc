#include "core/engine/scheduler.h"

#include <array>
#include <deque>
#include <vector>

#include <gtest/gtest.h>

#include "core/membership/test_mesh.h"
#include "core/transport/test_plugin.h"

namespace plait::core {
namespace {

// Rank 0 of 2, with the mismatch check off.
struct Rig {
  explicit Rig(uint64_t capabilities, const AbiGate& gate = {}) : group{0, 2, capabilities} {
    OpenTransport open = plugin.Open();
    open.gate = gate;
    transports.Adopt(kMain, open);
    transports.Connect(group.rank, nullptr);
  }

  // One call of the user's.
  std::vector<Request*> Call(const std::vector<plait_op>& ops) {
    std::vector<Request*> made;
    for (const plait_op& op : ops) {
      Request& request = *made.emplace_back(&all.emplace_back());
      Validate(op, group, request.view, request.layout);
      request.view.fingerprint = &request.fingerprint;
    }
    scheduler.LinkBatch(made);
    for (Request* request : made) scheduler.Schedule(*request);
    scheduler.PostBatch();
    if (scheduler.can_start()) scheduler.StartNext();
    return made;
  }
  void End(Request& request) {
    TestPlugin::Succeed(&request.view);
    scheduler.Release(request);
    if (scheduler.can_start()) scheduler.StartNext();
  }
  std::vector<size_t> BatchSizes() const {
    std::vector<size_t> sizes;
    for (const TestPlugin::Batch& batch : plugin.batches) sizes.push_back(batch.size());
    return sizes;
  }

  static const plait_plugin* Entry(const plait_host* /*host*/) {
    static const TestPlugin kUnopened;
    return &kUnopened.table;
  }

  TestPlugin plugin;
  const Backend backend{Entry, ""};
  const GroupInfo group;
  const EngineConfig config{.tuning = {.small_bytes = 1024, .piece_bytes = 1024}};
  std::deque<Request> all;
  Transports transports;
  Requests requests{group.rank};
  const TestJob job{1};
  DeviceRequests devices{backend, {}, group, config, job.world[0], requests, transports};
  Scheduler scheduler{group, config, requests, transports, devices};
};

using Sizes = std::vector<size_t>;

std::array<float, 4> in{1, 2, 3, 4};
std::array<float, 4> out;

constexpr plait_op Op(plait_kind kind, int peer = 0) {
  return {.struct_size = sizeof(plait_op),
          .kind = kind,
          .input = in.data(),
          .output = out.data(),
          .count = in.size(),
          .type = PLAIT_FLOAT32,
          .peer = peer};
}

constexpr plait_op kAllreduce = Op(PLAIT_ALLREDUCE);
constexpr plait_op kSend = Op(PLAIT_SEND, 1);
constexpr plait_op kRecv = Op(PLAIT_RECV, 1);

TEST(Scheduler, CollectivesStartOneAtATimeInOrder) {
  Rig rig(PLAIT_CAPABILITY_TAGGED);
  const auto calls = rig.Call({kAllreduce, kAllreduce, kAllreduce});
  EXPECT_EQ(calls[1]->state, State::kQueued);
  rig.End(*calls[0]);
  EXPECT_EQ(calls[1]->state, State::kPosted);
  EXPECT_EQ(calls[2]->state, State::kQueued);
}

TEST(Scheduler, TaggedMessagesPassACollective) {
  Rig rig(PLAIT_CAPABILITY_TAGGED);
  rig.Call({kAllreduce});
  rig.Call({kSend, kRecv});
  EXPECT_EQ(rig.BatchSizes(), (Sizes{1, 2}));
}

TEST(Scheduler, WithoutTagsEachBatchWaitsForAllOfTheLast) {
  Rig rig(0);
  const auto first = rig.Call({kSend, kRecv, kAllreduce, kSend});
  rig.Call({kRecv});
  rig.End(*first[0]);
  EXPECT_EQ(rig.BatchSizes(), (Sizes{2}));
  rig.End(*first[1]);
  rig.End(*first[2]);
  EXPECT_EQ(rig.BatchSizes(), (Sizes{2, 1, 1})) << "two calls were joined";
}

TEST(Scheduler, AMessageToItselfNeverReachesThePlugin) {
  Rig rig(0);
  out = {};
  const auto calls = rig.Call({Op(PLAIT_RECV), kSend, Op(PLAIT_SEND), kRecv});
  EXPECT_EQ(out, in);
  EXPECT_EQ(calls[0]->state, State::kReturned);
  EXPECT_EQ(rig.BatchSizes(), (Sizes{2}));
}

TEST(Scheduler, ACollectiveThatThePluginLacksRunsInTheExecutor) {
  Rig rig(PLAIT_CAPABILITY_TAGGED);
  rig.plugin.native = false;
  Request& request = *rig.Call({kAllreduce})[0];
  EXPECT_EQ(request.state, State::kRunning);
  EXPECT_TRUE(rig.scheduler.HoldsBuffers(request));
  for (const plait_task* task : rig.plugin.batches.at(0)) TestPlugin::Succeed(task);
  EXPECT_TRUE(rig.scheduler.Step());
  EXPECT_EQ(request.state, State::kReturned);
  EXPECT_FALSE(rig.scheduler.HoldsBuffers(request));
}

// These pretend that a row of the traits came with ABI 1.2.
template <typename Table>
Table WithLaterRow(Table table, int row) {
  table[row].abi_minor = 2;
  return table;
}

TEST(AbiGate, AnOlderPluginIsNeverAskedAboutALaterRow) {
  const auto gates = [](uint16_t minor) {
    return std::array{AbiGate(minor, WithLaterRow(kKinds, PLAIT_ALLREDUCE)),
                      AbiGate(minor, kKinds, WithLaterRow(kTypes, PLAIT_FLOAT32)),
                      AbiGate(minor, kKinds, kTypes, WithLaterRow(kReductions, PLAIT_MAX))};
  };
  plait_op max = kAllreduce;
  max.reduction = PLAIT_MAX;
  for (const uint16_t minor : {1, 2}) {
    for (const AbiGate& gate : gates(minor)) {
      Rig rig(PLAIT_CAPABILITY_TAGGED, gate);
      rig.Call({max});
      EXPECT_EQ(rig.plugin.times_asked != 0, minor == 2);
      const plait_task& task = *rig.plugin.batches.at(0).back();
      EXPECT_EQ(task.kind, minor == 2 ? PLAIT_ALLREDUCE : PLAIT_SEND);
      EXPECT_EQ(task.type, minor == 2 ? PLAIT_FLOAT32 : PLAIT_BYTE);
    }
  }
}

TEST(AbiGate, AnOlderPluginSendsALaterTypeAsBytes) {
  for (const uint64_t capabilities : {uint64_t{0}, PLAIT_CAPABILITY_TAGGED}) {
    Rig rig(capabilities, AbiGate(1, kKinds, WithLaterRow(kTypes, PLAIT_FLOAT32)));
    plait_op ints = kRecv;
    ints.type = PLAIT_INT32;
    rig.Call({kSend, ints});
    const TestPlugin::Batch& batch = rig.plugin.batches.at(0);
    EXPECT_TRUE(batch[0]->type == PLAIT_BYTE && batch[0]->count == 16 &&
                batch[0]->element_bytes == 1);
    EXPECT_EQ(batch[1]->type, PLAIT_INT32);
  }
}

}  // namespace
}  // namespace plait::core
