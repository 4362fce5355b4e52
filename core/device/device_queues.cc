#include "core/device/device_queues.h"

#include <thread>
#include <utility>

#include "core/abi/guard.h"
#include "core/os/process.h"

namespace plait::core {

DeviceQueue* DeviceQueues::FindPair(int peer) {
  const auto found = pairs_.find(peer);
  return found != pairs_.end() ? &found->second : nullptr;
}

void DeviceQueues::AddPair(int rank, int peer, std::unique_ptr<Opening> opening) {
  const MutexLock lock(abort_mutex_);
  DeviceQueue& queue = pairs_.try_emplace(peer, owner_, rank, peer).first->second;
  queue.SetOpening(std::move(opening));
  if (aborted_) queue.Abort();
  if (fault_) queue.Fail(*fault_);
}

void DeviceQueues::AddToPair(DeviceOp& op) {
  DeviceQueue& queue = pairs_.at(op.task.peer);
  busy_pairs_.emplace(op.task.peer, &queue);
  queue.Add(op, false);
}

bool DeviceQueues::Progress(bool polls) {
  Visit();
  bool moved = whole_.busy() && whole_.Progress(polls);
  for (auto next = busy_pairs_.begin(); next != busy_pairs_.end();) {
    moved |= next->second->Progress(polls);
    next = next->second->busy() ? std::next(next) : busy_pairs_.erase(next);
  }
  Visit();
  return moved;
}

void DeviceQueues::Fail(const Fault& fault) {
  if (fault_) return;
  fault_ = fault.Copy();
  whole_.Fail(fault);
  for (auto& [peer, queue] : pairs_) queue.Fail(fault);
}

void DeviceQueues::Abort() {
  const MutexLock lock(abort_mutex_);
  aborted_ = true;
  whole_.Abort();
  for (auto& [peer, queue] : pairs_) queue.Abort();
}

std::vector<std::unique_ptr<Opening>> DeviceQueues::TakeOpenings() {
  std::vector<std::unique_ptr<Opening>> openings;
  openings.reserve(1 + pairs_.size());
  openings.push_back(whole_.TakeOpening());
  for (auto& [peer, queue] : pairs_) openings.push_back(queue.TakeOpening());
  return openings;
}

// Side by side, since each may wait a while for its peer.
void DeviceQueues::Close() {
  const auto close = [](DeviceQueue& queue) {
    queue.SetOpening(nullptr);
    queue.Close();
  };
  std::vector<std::thread> threads;
  for (auto& [peer, each] : pairs_) {
    DeviceQueue& queue = each;
    const plait_status status = Guard([&] {
      threads.reserve(pairs_.size());
      threads.push_back(StartThread("plait-close", [&] { close(queue); }));
    });
    if (status != PLAIT_OK) close(queue);
  }
  close(whole_);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace plait::core
