// One communicator's tasks. Each waits its turn, is called (given to NCCL), is then launched (on
// its stream, with an event behind it), and is complete once that event has passed.
//
// A call that NCCL will launch at once is made on the caller's thread. Any other gets a thread of
// its own, so that the caller and the group's other work can go on.
#pragma once

#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "plait/error.hpp"
#include "plugins/nccl/calls.h"
#include "plugins/nccl/communicator.h"
#include "plugins/nccl/known_calls.h"

namespace plait::nccl {

class Transport {
 public:
  explicit Transport(const plait_setup& setup)
      : known_(setup.size), communicator_(Communicator::Open(setup)) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  const Ranks& ranks() const { return communicator_->ranks(); }
  void Post(Tasks tasks);
  bool Progress();
  void Abort() { communicator_->Abort(); }

 private:
  struct Waiting {
    const plait_task* task;
    bool ends_batch;
  };
  struct Launch {
    const plait_task* task;
    CUevent event;  // Null if the next launch has the same stream, and its event covers both.
  };

  template <typename Step>
  bool Attempt(Step step);
  bool CallWaiting();
  bool IsQuick();
  void OnCalled();
  bool CompleteFinished();
  void Complete(const plait_task& task) const;
  void ReportFailure() const;
  bool Drain();

  KnownCalls known_;
  const std::shared_ptr<Communicator> communicator_;
  std::deque<Waiting> waiting_;
  std::vector<const plait_task*> called_;
  std::future<void> call_;  // Valid while `called_` is with another thread.
  std::deque<Launch> launched_;
  std::vector<CUevent> spare_events_;
  bool has_graphs_ = false;
  std::optional<Error> failure_;
};

}  // namespace plait::nccl
