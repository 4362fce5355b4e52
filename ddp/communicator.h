// Posts the reducer's collectives on its group, in order, and keeps them until they are complete.
#pragma once

#include <functional>
#include <list>
#include <span>
#include <string>
#include <vector>

#include "ddp/memory.h"
#include "plait/ddp.hpp"
#include "plait/plait.hpp"

namespace plait::ddp {

class Communicator {
 public:
  Communicator(const Group& group, const Memory& memory, std::function<void()> while_waiting,
               Observer observer);

  int32_t rank() const { return rank_; }
  int32_t size() const { return size_; }
  const Memory& memory() const { return memory_; }

  // The buffers are in `memory`. The operation follows the work on `stream`.
  void Post(Op op, void* stream);
  // An in-place broadcast, allreduce or allgather of the host memory `whole`. It is staged through
  // the device if the backend takes no host memory.
  void PostOnHost(Op op, std::span<std::byte> whole);
  template <typename T>
  void PostAllgather(std::vector<T>& records) {
    static_assert(sizeof(T) % sizeof(uint64_t) == 0);
    // As uint64, which programs seldom use, so that it cannot match a program's own allgather.
    PostOnHost(
        Op(PLAIT_ALLGATHER).Buffers(&records[rank_], records.data(), sizeof(T) / 8, PLAIT_UINT64),
        std::as_writable_bytes(std::span(records)));
  }
  void PostBarrier() { pending_.push_back(group_->Post(Op(PLAIT_BARRIER))); }

  // If these throw, nothing is pending any more.
  void AwaitFirst() { Await(pending_.front()); }
  void AwaitAll();

  // Aborts the group, so that no other rank keeps waiting. Nothing is pending afterwards.
  void Abort(const std::string& reason) noexcept;
  // Moves to another group. The previous one has been aborted, and may be destroyed.
  void Attach(const Group& group);

 private:
  // Tells the observer that an operation is complete, and then calls the operation's own callback.
  struct Observed {
    std::function<void()> on_end;
    plait_callback callback;
    void* context;
  };

  void Observe(Op& op);
  void PostOnStream(Op op, void* stream);
  void Await(const Request& request);
  void WaitAndDropPending() noexcept;

  const Memory& memory_;
  const std::function<void()> while_waiting_;
  const Observer observer_;
  const Group* group_ = nullptr;
  int32_t rank_ = 0;
  int32_t size_ = 0;
  bool takes_host_memory_ = true;
  bool failed_ = false;  // The group has failed, and every rank knows why.
  std::vector<Request> pending_;
  std::list<Observed> observed_;  // Of the pending operations.
  ScratchBuffer staging_;
};

// The first line of the exception that is being handled.
std::string CurrentExceptionMessage();

}  // namespace plait::ddp
