#include "core/device/device_queue.h"

#include <deque>
#include <vector>

#include <gtest/gtest.h>

#include "core/device/test_device.h"
#include "core/transport/test_plugin.h"

namespace plait::core {
namespace {

class Queue : public ::testing::Test, DeviceOpOwner {
 protected:
  DeviceOp& Add(plait_kind kind, bool tagged) {
    const plait_task& task = tasks.emplace_back(plait_task{.kind = kind,
                                                           .input = TestDevice::ToDevice(&value),
                                                           .output = TestDevice::ToDevice(&value),
                                                           .count = 1,
                                                           .type = PLAIT_INT32,
                                                           .scale = 1,
                                                           .provider = &TestDevice::provider(),
                                                           .element_bytes = sizeof(value)});
    DeviceOp& op = ops.emplace_back(TestDevice::Get(), task, GroupInfo{0, 1, 0}, 4096, false);
    queue->Add(op, tagged);
    return op;
  }
  void Open(const AbiGate& gate = {}) {
    DeviceTransport transport{plugin.Open(), &TestDevice::Get()};
    transport.gate = gate;
    queue.emplace(static_cast<DeviceOpOwner&>(*this), transport);
  }
  void OnEnqueued(DeviceOp& /*op*/) override {}
  void OnFault(DeviceOp& op) override { faulted.push_back(&op); }
  void OnFinished(DeviceOp& op) override { finished.push_back(&op); }

  int32_t value = 0;
  TestPlugin plugin;
  std::deque<plait_task> tasks;
  std::deque<DeviceOp> ops;
  std::optional<DeviceQueue> queue;
  std::vector<DeviceOp*> faulted;
  std::vector<DeviceOp*> finished;
};

TEST_F(Queue, WithoutTagsAnOperationWaitsUntilTheLastIsEnqueued) {
  Open();
  Add(PLAIT_SEND, false);
  Add(PLAIT_ALLREDUCE, false);
  queue->Progress();
  ASSERT_EQ(plugin.batches.size(), 1U);
  Task& first = Task::Of(plugin.batches[0][0]);
  first.owner->OnEnqueued(first);
  queue->Progress();
  ASSERT_EQ(plugin.batches.size(), 2U);
  TestPlugin::Succeed(plugin.batches[1][0]);
  queue->Progress();
  EXPECT_TRUE(finished.empty()) << "they finish in order";
  TestPlugin::Succeed(&first.view);
  queue->Progress();
  EXPECT_EQ(finished, (std::vector{&ops[0], &ops[1]}));
}

TEST_F(Queue, WithTagsAnyMessageMayFinishFirst) {
  Open();
  for (int i = 0; i < 3; ++i) Add(PLAIT_RECV, true);
  queue->Progress();
  TestPlugin::Succeed(plugin.batches.at(0).at(2));
  EXPECT_TRUE(queue->Progress());
  EXPECT_EQ(finished, (std::vector{&ops[2]}));
}

TEST_F(Queue, OneFaultEndsAllWithItsMessage) {
  Open();
  for (int i = 0; i < 2; ++i) Add(PLAIT_RECV, true);
  queue->Progress();
  Task::Of(plugin.batches.at(0).at(1)).Complete({.status = PLAIT_ERROR_SYSTEM, .message = "ECC"});
  queue->Progress();
  ASSERT_EQ(faulted, (std::vector{&ops[1]}));
  EXPECT_FALSE(plugin.aborted) << "the owner tells the application first";
  queue->Fail(ops[1].executor.fault()->Copy());
  Add(PLAIT_ALLREDUCE, true);
  queue->Progress();
  EXPECT_TRUE(plugin.aborted);
  EXPECT_EQ(finished.size(), 2U) << "the plugin still has the first";
  Task::Of(plugin.batches[0][0]).Complete({.status = PLAIT_ERROR_ABORTED});
  queue->Progress();
  EXPECT_FALSE(queue->busy());
  for (DeviceOp& op : ops) EXPECT_TRUE(op.executor.fault()->message.ends_with("ECC"));
}

TEST_F(Queue, WithTagsAFaultIsSeenBehindABusyStream) {
  plugin.table.capabilities = PLAIT_CAPABILITY_TAGGED;
  Open();
  for (size_t i = 0; i < 2; ++i) {
    Add(PLAIT_ALLREDUCE, true);
    queue->Progress();
    Task& task = Task::Of(plugin.batches.at(i).at(0));
    task.owner->OnEnqueued(task);
    queue->Progress();
  }
  Task::Of(plugin.batches[1][0]).Complete({.status = PLAIT_ERROR_SYSTEM});
  queue->Progress();
  EXPECT_EQ(faulted, (std::vector{&ops[1]}));
}

TEST_F(Queue, AnOlderPluginAndItsProviderNeverSeeALaterType) {
  auto types = kTypes;
  types[PLAIT_INT32].abi_minor = 2;
  Open(AbiGate(1, kKinds, types));
  TestDevice::reductions = 0;
  const DeviceOp& allreduce = Add(PLAIT_ALLREDUCE, true);
  Add(PLAIT_SEND, true);
  queue->Progress();
  EXPECT_TRUE(allreduce.executor.done());
  EXPECT_EQ(plugin.times_asked + TestDevice::reductions, 0);
  EXPECT_EQ(plugin.batches.at(0).at(0)->type, PLAIT_BYTE);
}

// Otherwise a deep queue would take the square of its depth.
TEST(ReadyList, APollSkipsWhatWaitsForThePlugin) {
  struct : Transport {
    void Post(std::span<const plait_task* const> tasks) override { last = tasks.back(); }
    const plait_task* last = nullptr;
  } transport;
  const plait_task task{.kind = PLAIT_SEND};
  std::deque<DeviceOp> ops;
  const AbiGate gate;
  ReadyList list;
  for (int i = 0; i < 10; ++i) {
    DeviceOp& op = ops.emplace_back(TestDevice::Get(), task, GroupInfo{0, 2, 0}, 4096, false);
    list.Add(op);
    op.executor.Start(transport, RunOnDevice(op, gate));
    op.executor.Step();
  }
  list.Sweep([](DeviceOp&) {});
  EXPECT_FALSE(list.any_ready());
  TestPlugin::Succeed(transport.last);
  std::vector<DeviceOp*> polled;
  list.ForEachReady([&](DeviceOp& op) { polled.push_back(&op); });
  EXPECT_EQ(polled, (std::vector{&ops.back()}));
}

}  // namespace
}  // namespace plait::core
