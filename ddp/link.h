// The reducer's collectives: it posts them in order, and sees each to its end.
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

class Link {
 public:
  Link(const Group& group, const Memory& memory, std::function<void()> while_waiting,
       Observer observer);

  int32_t rank() const { return rank_; }
  int32_t size() const { return size_; }
  const Memory& memory() const { return memory_; }

  // On the reducer's kind of memory, after the work on `stream`.
  void Post(Op op, void* stream);
  // A broadcast, allreduce or allgather, in place on host memory, which is all of `whole`.
  void PostOnHost(Op op, std::span<std::byte> whole);
  template <typename T>
  void PostAllgather(std::vector<T>& records) {
    static_assert(sizeof(T) % sizeof(uint64_t) == 0);
    // Unlike the program's own collectives, so that one of those cannot pair with it.
    PostOnHost(
        Op(PLAIT_ALLGATHER).Buffers(&records[rank_], records.data(), sizeof(T) / 8, PLAIT_UINT64),
        std::as_writable_bytes(std::span(records)));
  }
  void PostBarrier() { pending_.push_back(group_->Post(Op(PLAIT_BARRIER))); }

  // If these throw, nothing is pending any more.
  void AwaitFirst();
  void AwaitAll();

  // Makes sure that the other ranks wait no longer, and that nothing is pending.
  void Abort(const std::string& reason) noexcept;
  // The earlier group has been aborted, and may be gone.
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
  void Drain() noexcept;

  const Memory& memory_;
  const std::function<void()> while_waiting_;
  const Observer observer_;
  const Group* group_ = nullptr;
  int32_t rank_ = 0;
  int32_t size_ = 0;
  bool takes_host_memory_ = true;
  bool failed_ = false;  // The group has, and every rank knows why.
  std::vector<Request> pending_;
  std::list<Observed> observed_;  // Of the pending operations.
  Scratch staging_;
};

// Of the exception that is being handled.
std::string CurrentFailure();

}  // namespace plait::ddp
