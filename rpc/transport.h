// Packets over a group's sends and receives. They may overtake each other.
//
// The core runs callbacks on any thread, even within a post. So they only queue what has finished,
// and no caller may hold a lock that `notify` takes.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "rpc/signer.h"
#include "rpc/wire.h"

namespace plait::rpc::detail {

class Transport {
 public:
  class Listener {
   public:
    virtual void Deliver(int32_t peer, Packet packet) = 0;
    virtual void Lose(int32_t peer, const Error& why) = 0;
    // Destroying it may run the program's code.
    virtual void Discard(std::shared_ptr<void> garbage) = 0;

   protected:
    ~Listener() = default;
  };

  // `notify` says that Process has work.
  Transport(Group group, std::function<void()> notify);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  const Group& group() const { return group_; }
  void Start();
  // Throws if there is no memory to, and then the peer hears nothing.
  void Send(int32_t peer, Packet packet);
  // From now on, the end of each send notifies too.
  void WatchSends() { watches_sends_ = true; }
  bool has_sent_all() const { return unsent_ == 0; }

  // One thread at a time calls these two.
  void Process(Listener& listener);
  // Drives the group until Ring, or for a few seconds. Returns false at once if the group has
  // failed.
  bool Nap(uint64_t milliseconds);
  void Ring();

 private:
  struct Transfer;
  // Transfers, linked through themselves, since a callback must not fail for lack of memory.
  class Queue {
   public:
    Queue() = default;
    Queue(Queue&& other) noexcept
        : first_(std::exchange(other.first_, nullptr)), last_(other.last_) {}
    ~Queue();

    void Push(std::unique_ptr<Transfer> transfer);
    // Null if it is empty.
    std::unique_ptr<Transfer> Pop();

   private:
    Transfer* first_ = nullptr;
    Transfer* last_ = nullptr;
  };

  void Post(std::unique_ptr<Transfer> transfer, std::span<Op> ops);
  void Listen(std::unique_ptr<Transfer> transfer);
  void Open(int32_t peer, std::string_view bytes, Listener& listener);
  void Finish(std::unique_ptr<Transfer> transfer);

  const std::function<void()> notify_;
  std::atomic<uint32_t> tags_ = 0;
  std::atomic<uint64_t> unsent_ = 0;
  std::atomic<bool> watches_sends_ = false;
  std::atomic<bool> has_rung_ = false;
  std::optional<Request> bell_;
  Signer signer_;
  std::mutex mutex_;
  Queue finished_;  // Guarded by mutex_.
  Group group_;
};

}  // namespace plait::rpc::detail
