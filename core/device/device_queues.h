// All of a group's operations on its device plugin. Only Abort and `visits` are thread-safe.
//
// An untagged plugin runs one kernel after another, and may wait on the host for a peer's first
// call. So each pair of ranks that send to each other opens it again, and has a queue of its own.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/device/device_queue.h"
#include "plait/mutex.hpp"

namespace plait::core {

class DeviceQueues {
 public:
  DeviceQueues(DeviceOpOwner& owner, const DeviceTransport& transport)
      : owner_(owner), whole_(owner, transport) {}

  // The queue of the plugin that is open for the whole group.
  DeviceQueue& whole() { return whole_; }
  // Null if there is none yet.
  DeviceQueue* FindPair(int peer);
  void AddPair(int rank, int peer, std::unique_ptr<Opening> opening);
  // For a send or receive, whose pair has been added.
  void AddToPair(DeviceOp& op);

  bool busy() const { return whole_.busy() || !busy_pairs_.empty(); }
  // As DeviceQueue's.
  bool Progress(bool polls);
  // Odd while a thread is in Progress, and so perhaps in the plugin.
  uint64_t visits() const { return visits_.load(std::memory_order_relaxed); }
  void Fail(const Fault& fault);
  void Abort();
  // Destroying the result cancels the openings.
  std::vector<std::unique_ptr<Opening>> TakeOpenings();
  // No operation may be left.
  void Close();

 private:
  void Visit() { visits_.store(visits() + 1, std::memory_order_relaxed); }

  DeviceOpOwner& owner_;
  DeviceQueue whole_;
  std::map<int, DeviceQueue> pairs_;  // By peer. Adding one takes `abort_mutex_`.
  // All ranks launch a batch's pairs in this one order, in case two streams share a hardware queue.
  std::map<int, DeviceQueue*> busy_pairs_;
  std::optional<Fault> fault_;
  std::atomic<uint64_t> visits_ = 0;
  Mutex abort_mutex_;
  bool aborted_ PLAIT_GUARDED_BY(abort_mutex_) = false;
};

}  // namespace plait::core
