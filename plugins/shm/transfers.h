// Tagged send and receive. A small message is written into the channel, and its send is over. A
// large one, or any once the receiver holds its fill of unmatched ones, is offered. The receiver
// then reads it from the sender's memory if it can, and otherwise has it streamed through the
// channel. No rank ever writes into another's ordinary buffers.
#pragma once

#include <span>
#include <vector>

#include "core/engine/shm_extension.h"
#include "plugins/shm/channel.h"
#include "plugins/shm/handover.h"
#include "plugins/shm/segment.h"
#include "plugins/shm/transfer.h"

namespace plait::shm {

class Transfers {
 public:
  Transfers(Segment& segment, PeerMemory& memory, Handover handover, uint64_t cma_bytes);
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // See ShmExtension.
  void JoinGroup(std::span<const int> ranks, ShmExtension::Claim claim);
  // The place in the segment of a rank as the core names it.
  int MemberOf(int rank) const;

  [[gnu::noinline]] void Start(const plait_task& task);
  // Returns whether anything happened.
  bool Progress() { return pending_ != 0 && Advance(); }
  // Only what the peer has not heard of, or been matched with, can be cancelled.
  void Cancel(const plait_task& task);
  void FailPeer(int rank, plait_status status, const char* why);
  // For a peer that is gone. Its whole messages on other channels can still be received.
  void EndPeer(int rank, uint32_t dropped_channel);
  // Later transfers fail in the same way.
  void FailAll(plait_status status, const char* why);

 private:
  // A message or an offer, as it arrived.
  struct Envelope {
    int source;
    bool offered;
    uint32_t offer;
    uint64_t bytes;
    Record::Source from;
  };
  // One that no receive was waiting for.
  struct Arrival {
    uint64_t key;
    uint64_t order;
    Envelope envelope;
    std::vector<std::byte> payload;
    Arrival* next = nullptr;
    Arrival* previous = nullptr;
  };

  struct Peer {
    ChannelWriter out;
    ChannelReader in;
    int pending = 0;
    bool failed = false;                                // Nothing more moves through its channels.
    plait_status later_status = PLAIT_ERROR_PEER_LOST;  // Of transfers posted after that.
    uint32_t offers_made = 0;
    Queue<Transfer> unannounced{};  // Sends, in order.
    Queue<Transfer> streaming_out{};
    Queue<Transfer> unaccepted{};  // Receives.
    Queue<Transfer> reading{};
    KeyedQueue<Transfer> unmatched{};
    KeyedQueue<Arrival> arrivals{};  // Owned.
    KeyedQueue<Transfer> offered{};  // Sends.
    KeyedQueue<Transfer> streaming_in{};
  };

  [[gnu::noinline]] bool Advance();
  bool Exchange(int rank);
  void Count(const Transfer& transfer, int change);
  void End(Transfer& transfer, plait_status status = PLAIT_OK, const char* why = nullptr);
  void EndAll(Queue<Transfer> transfers, plait_status status, const char* why);
  void Disconnect(Peer& peer, plait_status status, const char* why);
  void DropArrivals(Peer& peer);

  // Sending.
  bool Announce(Peer& peer);
  bool StreamOut(Peer& peer);
  // Receiving.
  void StartReceive(Transfer& transfer);
  bool ReadChannel(int rank);
  uint64_t Handle(int rank, const Record& record);
  Arrival* FindArrival(int source, uint64_t key);
  Transfer* TakeReceive(Peer& peer, uint64_t key);
  // Ends a receive that the core withholds.
  bool Claim(Transfer& receive);
  void Deliver(Transfer& receive, const Envelope& envelope, std::byte* payload);
  bool Accept(Peer& peer);
  bool ReadSenderMemory(int rank);

  Segment& segment_;
  PeerMemory& memory_;
  const Handover handover_;
  const uint64_t cma_bytes_;
  const uint64_t chunk_bytes_;
  const uint64_t message_limit_;
  std::vector<Peer> peers_;
  std::span<const int> ranks_;  // Empty if the core names members by their places.
  ShmExtension::Claim claim_ = nullptr;
  KeyedQueue<Transfer> from_any_;
  uint64_t next_order_ = 0;
  size_t arrival_count_ = 0;
  plait_status failure_ = PLAIT_OK;
  std::array<char, 256> failure_text_{};
  int pending_ = 0;
  int any_source_pending_ = 0;
  int next_to_poll_ = 0;
};

}  // namespace plait::shm
