// Operations that run independently of each other. Those that wait for a plugin are set aside until
// their executor wakes them, so a poll costs the same however many are pending.
#pragma once

#include <list>
#include <utility>

#include "core/device/device_op.h"

namespace plait::core {

class ReadyList {
 public:
  bool empty() const { return ready_.empty() && blocked_.empty(); }
  bool any_ready() const { return !ready_.empty(); }

  void Add(DeviceOp& op) {
    op.executor.wake = [this, entry = ready_.insert(ready_.end(), {&op, false})] {
      if (std::exchange(entry->blocked, false)) ready_.splice(ready_.end(), blocked_, entry);
    };
  }
  void WakeAll() {
    while (!blocked_.empty()) blocked_.front().op->executor.wake();
  }
  template <typename Visit>
  void ForEachReady(Visit visit) {
    for (const Entry& entry : ready_) visit(*entry.op);
  }
  // Gives the finished operations to `retire`, and sets the blocked ones aside. Returns whether any
  // had finished.
  template <typename Retire>
  bool Sweep(Retire retire) {
    bool any = false;
    for (auto next = ready_.begin(); next != ready_.end();) {
      const auto entry = next++;
      DeviceOp& op = *entry->op;
      if (op.Finished()) {
        op.executor.wake = nullptr;
        ready_.erase(entry);
        retire(op);
        any = true;
      } else if (op.executor.holds_tasks()
                     ? !op.executor.can_step()
                     : op.awaits_turn && !op.executor.fault() && !op.executor.can_step()) {
        entry->blocked = true;
        blocked_.splice(blocked_.end(), ready_, entry);
      }
    }
    return any;
  }

 private:
  struct Entry {
    DeviceOp* op;
    bool blocked;
  };

  std::list<Entry> ready_;
  std::list<Entry> blocked_;
};

}  // namespace plait::core
