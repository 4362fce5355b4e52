// How tasks end early: by abort, cancel, fail_peer or the loss of a peer. The core replaces most of
// these statuses with its own, so only a test of the table sees them.
#include <future>

#include "testing/conformance/contract/driver.h"

namespace plait::conformance {
namespace {

// Exchanges a message, so that a plugin that connects lazily has connected the ranks.
::testing::AssertionResult Connects(Driver& driver) {
  auto result = driver.Finish(driver.PostExchange(100));
  if (result) driver.StoreBarrier();
  return result;
}

// A pending send may have left already, and so succeed.
void ExpectAborted(Driver& driver, const std::vector<Task*>& tasks, bool were_pending,
                   const std::string& cause) {
  const std::string when = (were_pending ? "when pending at " : "when posted after ") + cause;
  driver.Await(tasks, when);
  for (const Task* task : tasks) {
    if (were_pending && task->view.kind == PLAIT_SEND && task->Succeeded()) continue;
    EXPECT_TRUE(task->EndedWith(PLAIT_ERROR_ABORTED)) << when;
  }
}

// Rank 1 never calls the plugin while rank 0 aborts.
void AbortAlone(Rank& rank, bool connected, const std::function<void(Driver&)>& abort) {
  Driver driver(rank);
  if (connected) ASSERT_TRUE(Connects(driver));
  driver.StoreBarrierWithoutProgress();
  if (rank.number() == 0) {
    abort(driver);
    for (const uint64_t bytes : {uint64_t{8}, kMiB}) {
      ExpectAborted(driver, driver.PostExchange(bytes), false, "abort");
      driver.Abort();
    }
  }
  driver.StoreBarrierWithoutProgress();
  driver.Close();
}

CONTRACT_TEST(PLG_13, AbortEndsPendingAndNewTransfers, 2, 0) {
  AbortAlone(rank, true, [](Driver& driver) { driver.Abort(); });
  for (const bool connected : {false, true}) {
    AbortAlone(rank, connected, [](Driver& driver) {
      const std::vector<Task*> tasks = driver.PostExchange(4 * kMiB);
      driver.ProgressUntil([] { return false; }, 2ms);
      // Aborts repeatedly, so that some of the aborts overlap a call of progress.
      std::atomic<bool> ended = false;
      auto aborter = std::async(std::launch::async, [&] {
        for (int call = 0; call < 2 || (call < 100000 && !ended); ++call) driver.Abort();
      });
      ExpectAborted(driver, tasks, true, "an abort from another thread");
      ended = true;
      aborter.get();
    });
  }
}

CONTRACT_TEST(PLG_13, AbortEndsACollective, 2, 0) {
  if (LoadPlugin(rank).table.supports == nullptr) return rank.Skip("the plugin runs no collective");
  AbortAlone(rank, true, [&](Driver& driver) {
    for (const uint64_t count : {kMiB, 32 * kKiB, uint64_t{16}}) {
      for (const plait_kind kind : {PLAIT_ALLREDUCE, PLAIT_REDUCE, PLAIT_BARRIER}) {
        Task& pending = driver.Collective(kind, kind == PLAIT_BARRIER ? 0 : count);
        if (!driver.Supports(pending.view)) continue;
        Task& later = driver.Collective(kind, pending.view.count);
        driver.Post({&pending});
        driver.ProgressUntil([] { return false; }, 2ms);
        driver.Abort();
        ExpectAborted(driver, {&pending}, true, "abort");
        driver.Post({&later});
        return ExpectAborted(driver, {&later}, false, "abort");
      }
    }
    rank.Skip("the plugin runs no barrier, and no float32 sum");
    driver.Abort();
  });
}

// Empty if the test applies.
std::string WhyNoCancel(const LoadedPlugin& plugin) {
  if (plugin.Has(PLAIT_CAPABILITY_ON_DEVICE)) return "an on_device plugin is never asked to cancel";
  return plugin.table.cancel == nullptr ? "the plugin has no cancel function" : "";
}

bool TakesBack(Driver& driver, Task& task) {
  driver.Cancel(task);
  if (task.pending || task.outcome.status == PLAIT_OK) return false;
  EXPECT_TRUE(task.EndedWith(PLAIT_ERROR_ABORTED)) << "on cancel";
  return true;
}

// Rank 0 posts three sends or receives, and cancels the second before the peer has posted anything.
void CancelUnmatched(Rank& rank, Driver& driver, bool sends, uint64_t bytes) {
  const std::string word = (sends ? "send of " : "receive of ") + std::to_string(bytes);
  const auto make = [&](uint64_t salt) {
    return sends == (rank.number() == 0) ? &driver.Send(rank.At(1), bytes, salt)
                                         : &driver.Receive(rank.At(1), bytes, salt);
  };
  std::vector tasks{make(1), make(2), make(3)};
  if (rank.number() == 0) {
    driver.Post(tasks);
    driver.Progress();
    const bool taken_back = TakesBack(driver, *tasks[1]);
    EXPECT_TRUE(taken_back || sends || !driver.plugin().Has(PLAIT_CAPABILITY_ANY_SOURCE))
        << "with any_source, cancel must take back " << tasks[1]->Describe()
        << " that nothing has matched";
    rank.SetKey(word, taken_back ? "taken back" : "");
  }
  if (!rank.WaitForKey(word).empty()) tasks.erase(tasks.begin() + 1);
  if (rank.number() == 1) driver.Post(tasks);
  ASSERT_TRUE(driver.Finish(tasks, "after a cancel of an unmatched " + word + " bytes"));
  driver.StoreBarrier();
}

// One rank cancels later and later, and posts again whenever it gets its task back.
void CancelUnderWay(Rank& rank, Driver& driver, int canceller, uint64_t bytes) {
  const auto post = [&](uint64_t salt) {
    Task* const task =
        rank.number() == 0 ? &driver.Send(1, bytes, salt) : &driver.Receive(0, bytes, salt);
    driver.Post({task});
    return task;
  };
  Task* task = rank.number() != canceller ? post(4) : nullptr;
  driver.StoreBarrier();
  for (const int calls : {1, 3, 10, 100}) {
    if (task != nullptr) break;
    task = post(4);
    for (int call = 0; call < calls && task->pending; ++call) driver.Progress();
    if (TakesBack(driver, *task)) task = nullptr;
  }
  const std::string when = "after a cancel of a send or receive that may have begun";
  ASSERT_TRUE(driver.Finish({task != nullptr ? task : post(4)}, when));
  // A message that was cancelled and still sent would arrive here.
  ASSERT_TRUE(driver.Finish({post(5)}, when));
  driver.StoreBarrier();
}

CONTRACT_TEST(PLG_14, CancelSparesTheOtherTransfers, 2, 0) {
  if (const std::string why = WhyNoCancel(LoadPlugin(rank)); !why.empty()) return rank.Skip(why);
  Driver driver(rank);
  ASSERT_TRUE(Connects(driver));
  for (const uint64_t bytes : {uint64_t{8}, 30 * kKiB, kMiB}) {
    for (const int side : {0, 1}) {
      ASSERT_NO_FATAL_FAILURE(CancelUnmatched(rank, driver, side == 0, bytes));
      ASSERT_NO_FATAL_FAILURE(CancelUnderWay(rank, driver, side, bytes));
    }
  }
  if (driver.plugin().Has(PLAIT_CAPABILITY_ANY_SOURCE)) {
    Task& receive = driver.Receive(rank.At(1), 8, 0, 9);
    receive.view.peer = PLAIT_ANY_SOURCE;
    driver.Post({&receive});
    EXPECT_TRUE(TakesBack(driver, receive))
        << "cancel must take back " << receive.Describe() << " that nothing has matched";
  }
  driver.StoreBarrier();
  driver.Close();
}

// Rank 0 fails rank 1, which has sent it whole messages that no receive has taken yet.
CONTRACT_TEST(PLG_15, FailPeerEndsOnePeersTransfers, 3, PLAIT_CAPABILITY_PEER_ISOLATION) {
  enum : uint32_t { kEarly = 1, kEarlyForAny, kMarker, kUnmatched, kSpared };
  Driver driver(rank);
  const bool any_source = driver.plugin().Has(PLAIT_CAPABILITY_ANY_SOURCE);
  std::vector<Task*> spared;
  if (rank.number() == 0) {
    Task& marker = driver.Receive(1, 8, 0, kMarker);
    const std::vector doomed{&driver.Receive(1, 8, 0, kUnmatched),
                             &driver.Send(1, 4 * kMiB, 0, kUnmatched)};
    spared = {&driver.Receive(2, kMiB, 0, kSpared), &driver.Send(2, kMiB, 0, kSpared),
              &driver.Receive(2, 8, 0, kEarlyForAny)};
    if (any_source) spared[2]->view.peer = PLAIT_ANY_SOURCE;
    driver.Post({&marker, doomed[0], doomed[1], spared[0], spared[1]});
    ASSERT_TRUE(driver.Finish({&marker}));
    driver.StoreBarrier();
    driver.FailPeer(1);
    ExpectAborted(driver, doomed, true, "fail_peer");
    const std::vector later{&driver.Receive(1, 8, 0, kEarly), &driver.Send(1, 8, 0, kEarly)};
    driver.Post({later[0], later[1], spared[2]});
    driver.Await(later, "when posted after fail_peer");
    ASSERT_TRUE(later[0]->outcome.status != PLAIT_OK && spared[2]->pending)
        << "after fail_peer, a receive took a message that the failed peer had sent before; "
           "fail_peer discards even whole messages";
    ExpectAborted(driver, later, false, "fail_peer");
  } else {
    if (rank.number() == 1) {
      driver.Post({&driver.Send(0, 8, 0, kEarly), &driver.Send(0, 8, 0, kEarlyForAny),
                   &driver.Send(0, 8, 0, kMarker)});
    }
    driver.StoreBarrier();
  }
  driver.StoreBarrierWithoutProgress();
  if (rank.number() == 2) {
    spared = {&driver.Send(0, kMiB, 0, kSpared), &driver.Receive(0, kMiB, 0, kSpared),
              &driver.Send(0, 8, 0, kEarlyForAny)};
    driver.Post(spared);
  }
  ASSERT_TRUE(driver.Finish(spared, "after fail_peer of another rank"));
  rank.number() == 1 ? driver.StoreBarrierWithoutProgress() : driver.StoreBarrier();
  driver.Close();
}

// Rank 1 goes without sending what rank 0 waits for. The plugin need not notice.
void LosePeer(Rank& rank, bool dies) {
  Driver driver(rank);
  ASSERT_TRUE(Connects(driver));
  Task& receive = driver.Receive(rank.At(1), 1000);
  if (rank.number() == 0) driver.Post({&receive});
  driver.StoreBarrier();
  if (rank.number() == 1) {
    if (!dies) driver.Abort();
    if (!dies) driver.Close();
    rank.SetKey("gone");
    if (dies) rank.Die();
    return;
  }
  rank.WaitForKey("gone");
  const char* const when = dies ? "after the peer died" : "after the peer aborted and closed";
  if (driver.ProgressUntil([&] { return !receive.pending; }, 50ms)) {
    const plait_status status = receive.outcome.status;
    if (status == PLAIT_OK) {
      EXPECT_TRUE(driver.plugin().Needs(PLAIT_NEEDS_CONFIRMATION))
          << when << ", a receive succeeded though nothing was sent. Only an on_device plugin may "
          << "do so, with PLAIT_NEEDS_CONFIRMATION";
    } else if (status != PLAIT_ERROR_SYSTEM || accelerator == nullptr) {
      ASSERT_TRUE(receive.EndedWith(PLAIT_ERROR_PEER_LOST)) << when;
      EXPECT_TRUE(receive.outcome.peer == 1 ||
                  (accelerator != nullptr && receive.outcome.peer == -1))
          << when << ", PLAIT_ERROR_PEER_LOST names " << Named(receive.outcome.peer)
          << " and not rank 1";
    }
  }
  driver.Close();
}

CONTRACT_TEST(PLG_17, DeadPeerIsNamedOrNotNoticed, 2, 0) { LosePeer(rank, true); }
CONTRACT_TEST(PLG_17, PeersAbortIsNoSuccess, 2, 0) { LosePeer(rank, false); }

}  // namespace
}  // namespace plait::conformance
