// Tagged send and receive, through a FIFO from each rank to each other. There are two protocols:
//
// - Eager: a small message is written into the FIFO, and its send is complete. The sender spends
//   credit on it, which the receiver returns once a receive has taken it.
// - Rendezvous: a large message, or any when the credit is spent, is offered (a request to send).
//   Once a receive matches, the receiver reads it straight from the sender's memory if it can, and
//   says that it has finished. Otherwise it accepts the offer (clear to send), and the sender
//   streams the data through the FIFO.
//
// No rank ever writes into another's ordinary buffers.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "core/transport/shm_extension.h"
#include "plait/kit/matcher.h"
#include "plugins/boundary/matcher.h"
#include "plugins/shm/copy_policy.h"
#include "plugins/shm/fifo.h"
#include "plugins/shm/peer_memory.h"
#include "plugins/shm/segment.h"

namespace plait::shm {

// One send or receive. It lives in its task's scratch space, so posting allocates nothing. Once the
// matcher is done with it, its `link` is in an OpQueue, and its `entry` may be in `offers_`.
struct P2pOp : plait_posted {
  P2pOp(const plait_task& posted, int member)
      : task(&posted), peer(static_cast<int16_t>(member)), bytes(BytesOf(posted)) {}

  const plait_task* task;
  int16_t peer;
  bool cancellable = true;  // The peer has not heard of it, or been matched with it.
  uint32_t offer = 0;       // The sender's number for it.
  uint64_t bytes;           // To move. Once matched, no more than either side has.
  uint64_t moved = 0;
  // Of a matched receive: the send's length, and where its buffer is.
  uint64_t sent_bytes = 0;
  uint64_t address = 0;
  MappedBuffer mapped;
};

static_assert(sizeof(P2pOp) <= PLAIT_TASK_SCRATCH_BYTES);

class OpQueue {
 public:
  bool empty() const { return list_.first == nullptr; }
  P2pOp& front() const {
    return static_cast<P2pOp&>(*PLAIT_OWNER(list_.first, plait_posted, link));
  }
  void Push(P2pOp& op) { plait_list_append(&list_, &op.link); }
  P2pOp& Remove(P2pOp& op) { return plait_list_remove(&list_, &op.link), op; }
  P2pOp& Pop() { return Remove(front()); }

 private:
  plait_list list_{};
};

class PointToPoint {
 public:
  PointToPoint(Segment& segment, PeerMemory& memory, CopyPolicy copy, uint64_t cma_bytes);
  ~PointToPoint() { plait_table_clear(&offers_); }

  // See ShmExtension.
  void JoinGroup(std::span<const int> ranks, ShmExtension::Claim claim);
  // Turns the core's number for a rank into its place in the segment, which the rest take.
  int MemberOf(int rank) const;

  [[gnu::noinline]] void Start(const plait_task& task);
  // Returns whether anything happened.
  bool Progress() { return pending_ != 0 && Advance(); }
  void Cancel(const plait_task& task);
  void FailPeer(int rank, plait_status status, const char* why);
  // For a peer that is gone. Its eager messages on other channels can still be received.
  void EndPeer(int rank, uint32_t dropped_channel);
  // Fails every send and receive, pending or new.
  void Fail(plait_status status, const char* why);

 private:
  // What a record says of an eager message or an offer.
  struct Envelope {
    bool offered;
    uint32_t offer;
    uint64_t bytes;
    Record::Source from;
  };
  using Matcher = plugin::Matcher<P2pOp, Envelope>;

  struct Peer {
    FifoWriter out;
    FifoReader in;
    int pending = 0;
    bool failed = false;                                // Nothing more moves through its FIFOs.
    plait_status later_status = PLAIT_ERROR_PEER_LOST;  // Of tasks that are posted after that.
    uint32_t offers_made = 0;
    OpQueue unsent{};         // Sends that wait for room for their first record, in order.
    OpQueue streaming_out{};  // Accepted sends.
    OpQueue unaccepted{};     // Matched receives that wait for room for their acceptance.
    OpQueue reading{};        // Matched receives that read the sender's memory.
    OpQueue awaiting{};       // Offered sends and accepted receives. They are in `offers_` too.
  };

  [[gnu::noinline]] bool Advance();
  bool Exchange(int rank);
  void Count(const P2pOp& op, int change);
  void Complete(P2pOp& op, plait_status status = PLAIT_OK, const char* why = nullptr);
  void Disconnect(int rank, plait_status status, const char* why);
  void AwaitPeer(P2pOp& op);
  P2pOp& StopAwaiting(P2pOp& op);

  // Sending.
  bool WriteUnsent(Peer& peer);
  bool StreamOut(Peer& peer);
  // Receiving.
  void StartReceive(P2pOp& receive);
  bool ReadFifo(int rank);
  uint64_t OnMessage(int rank, const Record& record);
  [[gnu::noinline]] uint64_t OnRendezvous(int rank, const Record& record);
  bool ReadRecord(int rank);
  bool Claim(P2pOp& receive);
  void Deliver(P2pOp& receive, int source, const Envelope& envelope, std::byte* payload);
  bool WriteAccepts(Peer& peer);
  bool ReadSenderMemory(int rank);

  Segment& segment_;
  PeerMemory& memory_;
  const CopyPolicy copy_;
  const uint64_t cma_bytes_;
  const uint64_t chunk_bytes_;
  const uint64_t eager_limit_;
  std::vector<Peer> peers_;
  std::span<const int> ranks_;  // Empty if the core names members by their places.
  ShmExtension::Claim claim_ = nullptr;
  Matcher matcher_;
  plait_table offers_{};
  plait_status failure_ = PLAIT_OK;
  std::array<char, 256> failure_text_{};
  int pending_ = 0;
  int any_source_pending_ = 0;
  int next_to_poll_ = 0;
};

}  // namespace plait::shm
