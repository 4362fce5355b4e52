// Tasks that succeed. The driver checks every completion; these tests set up the situations.
#include <poll.h>

#include <future>
#include <thread>

#include "testing/conformance/contract/driver.h"

namespace plait::conformance {
namespace {

// Likely to take each of a plugin's ways to send.
constexpr auto kTaskBytes = std::to_array<uint64_t>({0, 8, 3000, 70001, kMiB + 1});

// While one group is driven, the other's tasks are ready, and must be left for its own calls.
CONTRACT_TEST(PLG_5, TasksEndOnceWithinTheirGroupsCalls, 2, 0) {
  Driver left(rank);
  Driver driven(rank);
  for (const uint64_t bytes : kTaskBytes) {
    const std::vector<Task*> first = driven.PostExchange(bytes, 1);
    // On a device the groups share a stream, which their tasks must reach in one order on all
    // ranks.
    for (const Task* task : first) {
      if (accelerator == nullptr) break;
      driven.ProgressUntil([&] { return task->enqueued || !task->pending; }, driven.timeout());
    }
    const std::vector<Task*> second = left.PostExchange(bytes, 2);
    ASSERT_TRUE(driven.Finish(first));
    driven.StoreBarrier();
    for (int call = 0; call < 4; ++call, std::this_thread::sleep_for(500us)) {
      driven.Progress();
      if (driven.plugin().table.arm != nullptr && accelerator == nullptr) left.Arm();
    }
    ASSERT_TRUE(std::async(std::launch::async, [&] { return left.Finish(second); }).get())
        << "with progress on another thread than post";
    left.StoreBarrier();
  }
  left.Close();
  driven.Close();
}

CONTRACT_TEST(PLG_6, CompletedTasksAreLeftAlone, 2, 0) {
  Driver driver(rank);
  driver.PoisonCompletedTasks();
  std::vector<Task*> batch;
  for (const uint64_t bytes : kTaskBytes) {
    ASSERT_TRUE(driver.Finish(driver.PostExchange(bytes), "with earlier tasks overwritten"));
    batch.push_back(&driver.Send(rank.At(1), bytes, 1));
    batch.push_back(&driver.Receive(rank.At(1), bytes, 1));
  }
  driver.Post(batch);
  ASSERT_TRUE(driver.Finish(batch, "with earlier tasks overwritten"));
  driver.StoreBarrier();
  // Closing aborts these, which may be under way.
  driver.PostExchange(kMiB);
  driver.Progress();
  driver.Close();
}

CONTRACT_TEST(PLG_7, OutcomesGiveTheSourceAndTheSentLength, 2, kTagged) {
  Driver driver(rank);
  for (const uint64_t bytes : kTaskBytes) {
    for (const uint64_t room : {bytes / 2, bytes, bytes + 100}) {
      Task& send = driver.Send(rank.At(1), bytes, room);
      Task& receive = driver.Receive(rank.At(1), room, room);
      if (driver.plugin().Has(PLAIT_CAPABILITY_ANY_SOURCE)) receive.view.peer = PLAIT_ANY_SOURCE;
      driver.Post({&send, &receive});
      driver.Await({&send, &receive});
      ASSERT_TRUE(receive.Succeeded(bytes)) << "for a message of " << bytes << " bytes";
      ASSERT_TRUE(send.Succeeded()) << "to a receive with room for " << room << " bytes";
    }
  }
  driver.StoreBarrier();
  driver.Close();
}

// The core uses few channels today, and may use the rest tomorrow.
CONTRACT_TEST(PLG_8, EveryBitOfAChannelIsMatched, 2, kTagged) {
  Driver driver(rank);
  std::vector<Task*> tasks;
  for (const uint32_t channel : {0, 1, 2, 4, 8, 16, 32, 64, 127}) {
    for (const uint32_t tag : {0U, 1U, UINT32_MAX}) {
      const uint64_t salt = Scramble(channel, tag);
      // The receives are posted in the reverse order of the sends.
      tasks.insert(tasks.begin(), &driver.Receive(rank.At(1), 64, salt, tag));
      tasks.push_back(&driver.Send(rank.At(1), 64, salt, tag));
      tasks.front()->view.channel = tasks.back()->view.channel = channel;
    }
  }
  driver.Post(tasks);
  ASSERT_TRUE(driver.Finish(tasks, "among messages that differ only in channel or tag"));
  driver.StoreBarrier();
  driver.Close();
}

CONTRACT_TEST(PLG_9, NoCallWaitsForAPeer, 2, 0) {
  Driver driver(rank);
  for (const int silent : {0, 1}) {
    const std::string word = Named(silent) + " may call";
    std::vector<Task*> tasks;
    if (rank.number() != silent) {
      tasks = driver.PostExchange(8 * kMiB, silent);
      for (int call = 0; call < 100; ++call) {
        driver.Progress();
        if (driver.plugin().table.arm != nullptr && accelerator == nullptr) driver.Arm();
      }
      EXPECT_TRUE(tasks[1]->pending.load()) << tasks[1]->Describe() << " ended before it was sent";
      rank.SetKey(word);
    } else {
      driver.WaitForKeyWithoutProgress(word, "post, progress or arm did not return on " +
                                                 Named(1 - silent) +
                                                 " while its peer made no call");
      tasks = driver.PostExchange(8 * kMiB, silent);
    }
    ASSERT_TRUE(driver.Finish(tasks));
    driver.StoreBarrier();
  }
  driver.Close();
}

// Wakes only for the plugin's descriptor. The core also wakes now and then by itself, which turns a
// lost wake-up into a mere delay.
void SleepUntilComplete(Driver& driver, const Task& task, const std::function<void()>& on_sleep) {
  constexpr int kLongSleepMs = 3000;
  const auto end = std::chrono::steady_clock::now() + driver.timeout();
  bool slept = false;
  while (task.pending) {
    ASSERT_TRUE(std::chrono::steady_clock::now() < end)
        << task.Describe()
        << (slept ? " was never completed"
                  : " could not advance, yet progress kept returning nonzero or arm -1");
    if (driver.Progress()) continue;
    pollfd armed{driver.Arm(), POLLIN, 0};
    if (armed.fd < 0) continue;
    if (!std::exchange(slept, true)) on_sleep();
    const int ready = poll(&armed, 1, kLongSleepMs);
    ASSERT_TRUE((armed.revents & POLLNVAL) == 0) << "arm returned a descriptor that is not open";
    ASSERT_TRUE(ready != 0 || !driver.Progress())
        << "during " << task.Describe()
        << ", progress had work, but the descriptor from arm never became readable";
  }
  if (!slept) on_sleep();
}

CONTRACT_TEST(PLG_10, ArmedDescriptorWakesTheSleeper, 2, 0) {
  const LoadedPlugin& plugin = LoadPlugin(rank);
  if (plugin.table.arm == nullptr) return rank.Skip("the plugin has no arm function");
  if (plugin.Has(PLAIT_CAPABILITY_ON_DEVICE))
    return rank.Skip("an on_device plugin is never armed");
  Driver driver(rank);
  for (const uint64_t bytes : {uint64_t{8}, 70 * kKiB, 4 * kMiB}) {
    for (const int early : {1, 0}) {
      const std::string word = Named(early) + " sleeps on " + std::to_string(bytes);
      Task& task = rank.number() == 0 ? driver.Send(1, bytes) : driver.Receive(0, bytes);
      if (rank.number() != early) rank.WaitForKey(word);
      driver.Post({&task});
      ASSERT_NO_FATAL_FAILURE(SleepUntilComplete(driver, task, [&] { rank.SetKey(word); }));
      ASSERT_TRUE(task.Succeeded());
      driver.StoreBarrier();
    }
  }
  driver.Close();
}

// The sender posts more than a socket holds, while the receiver does nothing. Once the sends are
// complete, the driver calls the plugin only if the plugin has asked for idle progress.
CONTRACT_TEST(PLG_11, CompletedSendsArriveWithoutMoreCalls, 2, 0) {
  Driver driver(rank);
  for (const uint64_t bytes : {uint64_t{8}, 4 * kKiB, 60 * kKiB}) {
    std::vector<Task*> tasks;
    for (uint64_t salt = 0; salt < 100; ++salt) {
      tasks.push_back(rank.number() == 0 ? &driver.Send(1, bytes, salt)
                                         : &driver.Receive(0, bytes, salt));
    }
    if (rank.number() == 0) {
      driver.Post(tasks);
      driver.ProgressUntil([&] { return !tasks.back()->pending; }, 10ms);
    }
    driver.StoreBarrierWithoutProgress();
    if (rank.number() == 1) driver.Post(tasks);
    ASSERT_TRUE(driver.Finish(tasks, "while the core had no reason to call its sender"));
    driver.StoreBarrier();
  }
  driver.Close();
}

CONTRACT_TEST(PLG_12, CloseWaitsForNoPeer, 2, 0) {
  for (const int first : {0, 1}) {
    Driver driver(rank);
    const std::string word = Named(first) + " has closed";
    ASSERT_TRUE(driver.Finish(driver.PostExchange(70001)));
    driver.StoreBarrier();
    driver.StoreBarrierWithoutProgress();
    if (rank.number() != first) {
      driver.WaitForKeyWithoutProgress(
          word, "close did not return on " + Named(first) + " while its peer kept the group open");
    }
    driver.Close();
    if (rank.number() == first) rank.SetKey(word);
  }
}

// Rank 0 sends and closes. Rank 1 has not yet heard of that, and writes. `buffered` tells both
// whether the send completed before its receive was posted.
void SendAndClose(Rank& rank, int trial, uint64_t bytes, bool& buffered) {
  Driver driver(rank);
  const std::string word = "the send of trial " + std::to_string(trial) + " went";
  ASSERT_TRUE(driver.Finish(driver.PostExchange(8)));
  driver.StoreBarrier();
  driver.StoreBarrierWithoutProgress();  // Or rank 1 might still be reading when the message comes.
  if (rank.number() == 0) {
    Task& send = driver.Send(1, bytes);
    driver.Post({&send});
    buffered = driver.ProgressUntil([&] { return !send.pending; }, 10ms);
    if (!buffered) rank.SetKey(word, "only to a receive");
    ASSERT_TRUE(driver.Finish({&send}));
    driver.Close();
    if (buffered) rank.SetKey(word, "alone");
    return;
  }
  if (driver.plugin().Needs(PLAIT_NEEDS_IDLE_PROGRESS)) {
    driver.ProgressUntil([&] { return rank.HasKey(word); }, driver.timeout());
  }
  buffered = rank.WaitForKey(word) == "alone";
  if (buffered) driver.Post({&driver.Send(0, 8, 1)});
  Task& receive = driver.Receive(0, bytes);
  driver.Post({&receive});
  ASSERT_TRUE(
      driver.Finish({&receive}, "after its sender had closed, and rank 1 had then sent to it"));
  driver.Close();
}

// A closed TCP socket answers input with a reset, and drops the data that it had yet to send. The
// core hides this, since it soon refuses sends to a rank that has left. Only a narrow range of
// sizes is accepted whole and yet not sent at once, and the largest buffered size is in that range,
// so the test bisects for it. It searches several times, since a connection's window varies.
CONTRACT_TEST(PLG_12, CompletedSendsOutliveInputAfterClose, 2, PLAIT_CAPABILITY_TAGGED) {
  int trial = 0;
  bool buffered = false;
  for (int search = 0; search < (rank.level() == Level::kSmoke ? 1 : 5); ++search) {
    uint64_t largest = 0;
    for (uint64_t bytes = 16'000 + search * 3000; bytes < 5 * kMiB; bytes *= 2) {
      ASSERT_NO_FATAL_FAILURE(SendAndClose(rank, trial++, bytes, buffered));
      if (buffered) largest = bytes;
    }
    for (uint64_t step = largest / 2; step >= kKiB && step >= largest / 64; step /= 2) {
      ASSERT_NO_FATAL_FAILURE(SendAndClose(rank, trial++, largest + step, buffered));
      if (buffered) largest += step;
    }
    rank.NoteProgress();
  }
}

}  // namespace
}  // namespace plait::conformance
