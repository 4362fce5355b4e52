// The graceful shutdown of one worker, in a job that goes on without it.
//
// In each round it sends every member a kLeave, which that member answers once its pending calls to
// this worker are done. During the first round, and until its own earlier calls are done, it serves
// everything. Then it refuses the calls that cannot be nested in one of its own. So the shallowest
// of its calls gets ever deeper, and others' traffic cannot keep it. It is done after a round
// throughout which it was idle.
#pragma once

#include <atomic>
#include <memory>

#include "rpc/scheduler.h"

namespace plait::rpc::detail {

class Departure {
 public:
  explicit Departure(Worker& worker) : worker_(worker) {}

  void Run(Time deadline);
  // On the poller. Throws to refuse the request.
  void CheckRequest(int32_t sender, const Frame& request);
  void OnLeave(int32_t sender, const std::shared_ptr<Responder>& responder);

 private:
  void RunRound(Time deadline);
  void AwaitOwnWork(const Scheduler::Condition& is_done, Time deadline);

  Worker& worker_;
  std::atomic<bool> is_refusing_ = false;
  std::atomic<uint64_t> served_ = 0;  // Since it began to refuse.
};

}  // namespace plait::rpc::detail
