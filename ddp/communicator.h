// Posts the reducer's collectives on its group, in order, and keeps them until they are complete.
//
// A group's collectives complete in order. So if the host is not to wait for the device, those on
// host memory go to a second group of the same ranks, the control group.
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
  Communicator(const Group& group, const Memory& memory, const Options& options);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { WaitAndDrop(followed_); }

  // A collective. From now on, Follow does not wait for the device.
  void StopBlocking(BeforeFollowing before_following);
  bool blocks() const { return !before_following_; }

  bool has_failed() const { return failed_; }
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
  void PostBarrier() { Add(pending_, *group_, Op(PLAIT_BARRIER)); }
  // Before a handshake. A rank that is in one of the program's own collectives instead is then
  // found out at once, though the handshake is on the control group.
  void PostMarker(void* stream);

  // If these throw, nothing is pending any more.
  void AwaitFirstOnHost() { Await((blocks() ? pending_ : on_control_).front().request); }
  void AwaitAllOnHost() { AwaitAndDrop(blocks() ? pending_ : on_control_); }
  // Makes later work on `stream` see the results of all that was posted.
  void Follow(void* stream);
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

  struct Pending {
    Request request{nullptr};
    std::unique_ptr<Observed> observed{};
    std::shared_ptr<void> token{};  // From `before_following_`.
  };
  using PendingList = std::list<Pending>;

  std::unique_ptr<Observed> Observe(Op& op) const;
  void PostOnStream(Op op, void* stream, std::unique_ptr<Observed> observed = nullptr);
  void Add(PendingList& operations, const Group& group, const Op& op,
           std::unique_ptr<Observed> observed = nullptr);
  void DropFirst(PendingList& operations) noexcept;
  void Await(const Request& request, plait_state goal = PLAIT_COMPLETE);
  void AwaitAndDrop(PendingList& operations);
  void CheckOutcome(plait_status status);
  // Drops the followed operations that are complete, and throws if any on the device has failed.
  void Reap();
  void WaitAndDrop(PendingList& operations) noexcept;

  const Memory& memory_;
  const std::function<void()> while_waiting_;
  const Observer observer_;
  const Group* group_ = nullptr;
  int32_t rank_ = 0;
  int32_t size_ = 0;
  bool takes_host_memory_ = true;
  bool failed_ = false;  // The group has failed, and every rank knows why.
  BeforeFollowing before_following_;
  std::optional<Group> control_;
  PendingList pending_;
  PendingList followed_;  // The caller's stream waits for these.
  PendingList on_control_;
  PendingList spare_;  // So that a step allocates nothing.
  ScratchBuffer staging_;
};

// The first line of the exception that is being handled.
std::string CurrentExceptionMessage();

}  // namespace plait::ddp
