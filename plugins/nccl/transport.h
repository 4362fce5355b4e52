// One group's tasks. Each is called (given to NCCL), then launched (on its stream, with an event
// behind it), and is complete once that event has passed.
#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "plait/error.hpp"
#include "plugins/nccl/communicator.h"

namespace plait::nccl {

class Transport {
 public:
  explicit Transport(const plait_setup& setup) : ranks_(setup.size), communicator_(setup) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  int ranks() const { return ranks_; }
  void Post(std::span<const plait_task* const> tasks);
  bool Progress();
  void Abort() { aborted_ = true; }

 private:
  struct Launch {
    const plait_task* task;
    CUevent event;  // Null if the next launch has the same stream, and its event covers both.
  };

  void RecordEvents();
  bool CompleteFinished();
  void Fail(const Error& error);
  bool Drain();

  int ranks_;
  Communicator communicator_;
  std::deque<const plait_task*> called_;
  std::optional<ncclRedOp_t> reduction_;
  std::deque<Launch> launched_;
  std::vector<CUevent> spare_events_;
  std::atomic<bool> aborted_ = false;
  std::optional<Error> failure_;
};

}  // namespace plait::nccl
