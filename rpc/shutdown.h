// Termination detection: finds when no live worker has any work left, without a coordinator.
//
// In each round a worker waits until it is idle, and reports to all whether it has been quiet, that
// is, idle since the round before. A round starts only after all reports of the last, so if all
// were quiet, all were idle at once. A call keeps its caller busy, so none was in flight either.
#pragma once

#include <map>
#include <set>

#include "plait/mutex.hpp"
#include "rpc/scheduler.h"

namespace plait::rpc::detail {

class GracefulShutdown {
 public:
  explicit GracefulShutdown(Worker& worker) : worker_(worker) {}

  void Run(Time deadline);
  void OnReport(int32_t sender, uint64_t round, bool was_quiet);

 private:
  struct Round {
    std::set<int32_t> heard;
    bool was_quiet = true;
  };

  std::vector<int32_t> MissingReports(uint64_t round);

  Worker& worker_;
  Mutex mutex_;
  std::map<uint64_t, Round> rounds_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::rpc::detail
