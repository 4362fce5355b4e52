// Sends and receives packets over a group's point-to-point calls. Packets may overtake each other.
//
// The core runs callbacks on any thread, even within a post. So they only queue what has finished,
// and no caller may hold a lock that `notify` takes.
//
// To drain a transport, each rank sends every rank a last envelope. Once it has a peer's last
// envelope and all before it, it returns a receipt. A rank that has given and got every receipt can
// destroy the group, and no packet is lost.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "plait/mutex.hpp"
#include "rpc/signer.h"
#include "rpc/wire.h"

namespace plait::rpc::detail {

class Transport {
 public:
  class Listener {
   public:
    virtual void Deliver(int32_t peer, Packet packet) = 0;
    virtual void OnPeerLost(int32_t peer, const Error& why) = 0;
    // A destructor may run the program's code, which the poller must not wait for.
    virtual void DestroyOffPoller(std::shared_ptr<void> garbage) = 0;

   protected:
    ~Listener() = default;
  };

  // `notify` says that Process has work.
  Transport(Group group, std::function<void()> notify);
  ~Transport();

  const Group& group() const { return group_; }
  void Start();
  // Throws if memory runs out, and has then sent nothing.
  void Send(int32_t peer, Packet packet);
  // From now on, the end of each send notifies too.
  void WatchSends() { watches_sends_ = true; }
  bool has_sent_all() const { return unsent_ == 0; }

  void Interrupt();

  // One thread at a time calls the rest.
  void Process(Listener& listener);
  // Waits in the group until Interrupt, for a few seconds at most. False if the group has failed.
  bool Wait(uint64_t milliseconds);
  // Begins to drain. No Send may be under way, or follow.
  void EndSends();
  // Draining waits no longer for `peer`.
  void Abandon(int32_t peer);
  bool has_received_all(int32_t peer) const { return peers_[peer].has_given_receipt; }
  bool is_drained() const;

 private:
  struct Operation;  // The sends, or the receives, of one packet.
  struct Peer {
    uint64_t receiving = 0;  // Packets whose blobs are on their way.
    bool has_last_envelope = false;
    bool has_given_receipt = false;
    bool has_receipt = false;
    bool is_abandoned = false;
  };

  void Send(int32_t peer, Envelope envelope, std::vector<Blob> blobs);
  void Post(std::unique_ptr<Operation> operation, std::span<Op> ops);
  void Listen(std::unique_ptr<Operation> operation);
  void Open(int32_t peer, std::string_view bytes, Listener& listener);
  void GiveReceiptIfDue(int32_t peer);
  void Finish(std::unique_ptr<Operation> operation);

  const std::function<void()> notify_;
  std::atomic<uint32_t> tags_ = 0;
  std::atomic<uint64_t> unsent_ = 0;
  std::atomic<bool> watches_sends_ = false;
  std::atomic<bool> is_wakeup_sent_ = false;
  std::optional<Request> wakeup_;
  Signer signer_;
  std::vector<Peer> peers_;
  bool has_ended_sends_ = false;
  Mutex mutex_;
  // An intrusive queue, since a callback must not fail for lack of memory.
  std::unique_ptr<Operation> finished_ PLAIT_GUARDED_BY(mutex_);
  std::unique_ptr<Operation>* finished_end_ PLAIT_GUARDED_BY(mutex_) = &finished_;
  // For callbacks, which may be running on another thread while the destructor resets `group_`.
  plait_group* const handle_;
  Group group_;
};

}  // namespace plait::rpc::detail
