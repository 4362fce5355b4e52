#include "plugins/shm/transfers.h"

#include <cstdio>
#include <memory>
#include <new>

#include "plugins/shm/copy.h"

namespace plait::shm {
namespace {

using Type = Record::Type;

// These bound one call of progress, for each peer.
constexpr int kRecordsPerCall = 16;
constexpr uint64_t kReadBytesPerCall = 4 * kMiB;

constexpr const char* kPeerFailed = "an earlier transfer with it failed";

uint64_t KeyOf(uint32_t channel, uint32_t tag) { return uint64_t{channel} << 32 | tag; }

std::byte* Target(const Transfer& transfer) {
  return static_cast<std::byte*>(transfer.task->output) + transfer.moved;
}

}  // namespace

Transfers::Transfers(Segment& segment, PeerMemory& memory, Handover handover, uint64_t cma_bytes)
    : segment_(segment),
      memory_(memory),
      handover_(handover),
      cma_bytes_(cma_bytes),
      chunk_bytes_(std::min(segment.layout().ring_bytes / 4, 32 * kKiB)),
      message_limit_(std::min({chunk_bytes_, segment.layout().credit_bytes / 4, 16 * kKiB})) {
  for (int rank = 0; rank < segment.size(); ++rank) {
    peers_.push_back({{segment.channel(segment.rank(), rank), segment.layout()},
                      {segment.channel(rank, segment.rank()), segment.layout()}});
  }
}

Transfers::~Transfers() {
  for (Peer& peer : peers_) DropArrivals(peer);
}

void Transfers::JoinGroup(std::span<const int> ranks, ShmExtension::Claim claim) {
  ranks_ = ranks;
  claim_ = claim;
}

int Transfers::MemberOf(int rank) const {
  if (ranks_.empty() || rank < 0) return rank;
  return static_cast<int>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
}

void Transfers::Count(const Transfer& transfer, int change) {
  pending_ += change;
  (transfer.peer < 0 ? any_source_pending_ : peers_[transfer.peer].pending) += change;
}

void Transfers::End(Transfer& transfer, plait_status status, const char* why) {
  const plait_task* task = transfer.task;
  const int peer = transfer.peer;
  const plait_outcome outcome{.struct_size = sizeof(plait_outcome),
                              .status = status,
                              .peer = ranks_.empty() || peer < 0 ? peer : ranks_[peer],
                              .bytes = transfer.sent_bytes,
                              .message = why};
  Count(transfer, -1);
  transfer.~Transfer();
  host->complete(task, &outcome);
}

[[gnu::flatten]] void Transfers::Start(const plait_task& task) {
  // Announcing may complete the task, which is then no longer ours to read.
  const int peer = MemberOf(task.peer);
  Transfer& transfer = *new (task.scratch) Transfer(task, peer);
  Count(transfer, 1);
  if (failure_ != PLAIT_OK) return End(transfer, failure_, failure_text_.data());
  if (task.kind == PLAIT_RECV) return StartReceive(transfer);
  if (peers_[peer].failed) return End(transfer, peers_[peer].later_status, kPeerFailed);
  peers_[peer].unannounced.Push(transfer);
  if (Announce(peers_[peer])) segment_.Touch(peer);
}

[[gnu::flatten]] bool Transfers::Advance() {
  bool moved = false;
  // Taking turns at being first keeps a receive from any source fair.
  const int size = segment_.size();
  if (++next_to_poll_ == size) next_to_poll_ = 0;
  for (int step = 0, rank = next_to_poll_; step < size; ++step) {
    const Peer& peer = peers_[rank];
    const bool wanted = peer.pending != 0 || (any_source_pending_ != 0 && rank != segment_.rank());
    if (wanted && !peer.failed && Exchange(rank)) {
      segment_.Touch(rank);
      moved = true;
    }
    if (++rank == size) rank = 0;
  }
  return moved;
}

bool Transfers::Exchange(int rank) {
  Peer& peer = peers_[rank];
  bool moved = ReadChannel(rank);
  moved |= Accept(peer);
  moved |= Announce(peer);
  moved |= StreamOut(peer);
  moved |= ReadSenderMemory(rank);
  return moved;
}

bool Transfers::Announce(Peer& peer) {
  bool moved = false;
  while (!peer.unannounced.empty()) {
    Transfer& send = peer.unannounced.front();
    const plait_task& task = *send.task;
    const bool whole = send.bytes <= message_limit_ && peer.out.HasCredit(send.bytes);
    Record* record = peer.out.Reserve(whole ? send.bytes : 0);
    if (record == nullptr) break;
    moved = true;
    peer.unannounced.Pop();
    // The record last, since the peer is polling its cache line.
    if (whole) {
      handover_.PutBesideStamp({peer.out.Payload(send.bytes), send.bytes},
                               static_cast<const std::byte*>(task.input));
    } else {
      record->source = {reinterpret_cast<uintptr_t>(task.input), Locate(task.input, send.bytes)};
    }
    record->type = whole ? Type::kMessage : Type::kOffer;
    record->channel = task.channel;
    record->tag = task.tag;
    send.key = record->offer = ++peer.offers_made;
    record->bytes = send.bytes;
    peer.out.Commit(whole ? send.bytes : 0);
    if (whole) {
      peer.out.SpendCredit(send.bytes);
      End(send);
    } else {
      send.cancellable = false;
      peer.offered.Push(send);
    }
  }
  return moved;
}

// Takes the streams in turn, so that a long one does not hold up a short one.
bool Transfers::StreamOut(Peer& peer) {
  int written = 0;
  for (; written < kRecordsPerCall && !peer.streaming_out.empty(); ++written) {
    Transfer& send = peer.streaming_out.front();
    // A short message goes in smaller chunks, so that the two copies still overlap.
    const uint64_t chunk = std::min(chunk_bytes_, std::max(RoundUp(send.bytes / 8, 64), 8 * kKiB));
    const uint64_t bytes = std::min(chunk, send.bytes - send.moved);
    Record* record = peer.out.Reserve(bytes);
    if (record == nullptr) break;
    handover_.Put({peer.out.Payload(bytes), bytes},
                  static_cast<const std::byte*>(send.task->input) + send.moved);
    record->type = Type::kData;
    record->offer = send.key;
    record->bytes = bytes;
    peer.out.Commit(bytes);
    peer.streaming_out.Pop();
    send.moved += bytes;
    send.moved == send.bytes ? End(send) : peer.streaming_out.Push(send);
  }
  return written > 0;
}

// The oldest that a receive could take. The offer of a peer that is gone holds up its later
// messages with that tag, or they would go to the wrong receives.
Transfers::Arrival* Transfers::FindArrival(int source, uint64_t key) {
  if (arrival_count_ == 0) return nullptr;
  Arrival* oldest = nullptr;
  for (Peer& peer : source < 0 ? std::span(peers_) : std::span(peers_).subspan(source, 1)) {
    Arrival* const arrival = peer.arrivals.Find(key);
    if (arrival == nullptr || (peer.failed && arrival->envelope.offered)) continue;
    if (oldest == nullptr || arrival->order < oldest->order) oldest = arrival;
  }
  return oldest;
}

void Transfers::StartReceive(Transfer& transfer) {
  transfer.key = KeyOf(transfer.task->channel, transfer.task->tag);
  transfer.order = next_order_++;
  if (Arrival* found = FindArrival(transfer.peer, transfer.key)) {
    if (!Claim(transfer)) return;
    const std::unique_ptr<Arrival> arrival(&peers_[found->envelope.source].arrivals.Remove(*found));
    --arrival_count_;
    return Deliver(transfer, arrival->envelope, arrival->payload.data());
  }
  if (transfer.peer < 0) return from_any_.Push(transfer);
  Peer& peer = peers_[transfer.peer];
  peer.failed ? End(transfer, peer.later_status, kPeerFailed) : peer.unmatched.Push(transfer);
}

bool Transfers::Claim(Transfer& receive) {
  if (receive.peer >= 0 || claim_ == nullptr || claim_(*receive.task)) return true;
  End(receive, PLAIT_ERROR_ABORTED, "matched elsewhere");
  return false;
}

// The oldest that takes a message of this peer's, or null.
Transfer* Transfers::TakeReceive(Peer& peer, uint64_t key) {
  Transfer* const named = peer.unmatched.Find(key);
  while (Transfer* any = from_any_.Find(key)) {
    if (named != nullptr && named->order < any->order) break;
    if (Claim(from_any_.Remove(*any))) return any;
  }
  return named != nullptr ? &peer.unmatched.Remove(*named) : nullptr;
}

// Stops when nothing more is expected from the rank: what is left there needs no copying aside.
bool Transfers::ReadChannel(int rank) {
  Peer& peer = peers_[rank];
  int read = 0;
  for (; read < kRecordsPerCall && (peer.pending != 0 || any_source_pending_ != 0); ++read) {
    const Record* record = peer.in.Peek();
    if (record == nullptr) break;
    peer.in.Pop(Handle(rank, *record));
  }
  return read > 0;
}

// Returns the length of the record's payload.
uint64_t Transfers::Handle(int rank, const Record& record) {
  Peer& peer = peers_[rank];
  const uint64_t bytes = record.bytes;
  if (record.type == Type::kMessage || record.type == Type::kOffer) {
    const bool offered = record.type == Type::kOffer;
    const Envelope envelope{rank, offered, record.offer, bytes,
                            offered ? record.source : Record::Source{}};
    const uint64_t key = KeyOf(record.channel, record.tag);
    const uint64_t length = offered ? 0 : bytes;
    std::byte* payload = peer.in.Payload(length);
    if (Transfer* receive = TakeReceive(peer, key)) {
      Deliver(*receive, envelope, payload);
    } else {
      peer.arrivals.Push(*new Arrival{key, next_order_++, envelope, {payload, payload + length}});
      ++arrival_count_;
    }
    return length;
  }

  KeyedQueue<Transfer>& list = record.type == Type::kData ? peer.streaming_in : peer.offered;
  Transfer* transfer = list.Find(record.offer);
  if (transfer == nullptr) throw Error(PLAIT_ERROR_SYSTEM, "the shared segment is corrupt");
  list.Remove(*transfer);
  if (record.type == Type::kAccept) {
    transfer->bytes = bytes;
    peer.streaming_out.Push(*transfer);
    return 0;
  }
  if (record.type == Type::kTaken) {
    End(*transfer);
    return 0;
  }
  handover_.Take({Target(*transfer), bytes}, peer.in.Payload(bytes), Readers::kOne);
  transfer->moved += bytes;
  transfer->moved == transfer->bytes ? End(*transfer) : list.Push(*transfer);
  return bytes;
}

void Transfers::Deliver(Transfer& receive, const Envelope& envelope, std::byte* payload) {
  Peer& peer = peers_[envelope.source];
  Count(receive, -1);
  receive.peer = envelope.source;
  Count(receive, 1);
  receive.sent_bytes = envelope.bytes;
  receive.bytes = std::min(receive.bytes, envelope.bytes);
  if (!envelope.offered) {
    peer.out.ClaimNext();  // For an answer.
    handover_.Take({Target(receive), receive.bytes}, payload, Readers::kOne);
    peer.in.ReturnCredit(envelope.bytes);
    return End(receive);
  }
  receive.cancellable = false;
  receive.key = envelope.offer;
  receive.address = envelope.from.address;
  try {
    receive.mapped = memory_.Map(envelope.source, envelope.from.location);
  } catch (const std::exception& error) {
    host->log(PLAIT_LOG_DEBUG, error.what());  // It can still be streamed.
  }
  const bool readable = receive.bytes == 0 || receive.mapped ||
                        (receive.bytes >= cma_bytes_ && memory_.CanRead(envelope.source));
  (readable ? peer.reading : peer.unaccepted).Push(receive);
}

bool Transfers::Accept(Peer& peer) {
  bool moved = false;
  while (!peer.unaccepted.empty()) {
    Record* record = peer.out.Reserve();
    if (record == nullptr) break;
    Transfer& receive = peer.unaccepted.Pop();
    record->type = Type::kAccept;
    record->offer = receive.key;
    record->bytes = receive.bytes;
    peer.out.Commit();
    peer.streaming_in.Push(receive);
    moved = true;
  }
  return moved;
}

bool Transfers::ReadSenderMemory(int rank) {
  Peer& peer = peers_[rank];
  Record* record = peer.reading.empty() ? nullptr : peer.out.Reserve();
  if (record == nullptr) return false;
  Transfer& receive = peer.reading.Pop();
  const uint64_t bytes = std::min(kReadBytesPerCall, receive.bytes - receive.moved);
  if (receive.mapped) {
    handover_.Put({Target(receive), bytes}, receive.mapped.get() + receive.moved);
  } else if (bytes != 0 &&
             !memory_.Read(rank, receive.address + receive.moved, Target(receive), bytes)) {
    // Some memory cannot be attached. If instead the sender is dead, the core will say so.
    receive.moved = 0;
    peer.unaccepted.Push(receive);
    return true;
  }
  receive.moved += bytes;
  if (peer.in.Withdrawn()) {
    End(receive, PLAIT_ERROR_PEER_LOST, "it gave up its send");
  } else if (receive.moved < receive.bytes) {
    peer.reading.Push(receive);
  } else {
    record->type = Type::kTaken;
    record->offer = receive.key;
    peer.out.Commit();
    End(receive);
  }
  return true;
}

void Transfers::Cancel(const plait_task& task) {
  Transfer& transfer = *static_cast<Transfer*>(task.scratch);
  if (!transfer.cancellable) return;
  if (task.kind == PLAIT_SEND) {
    peers_[transfer.peer].unannounced.Remove(transfer);
  } else {
    (transfer.peer < 0 ? from_any_ : peers_[transfer.peer].unmatched).Remove(transfer);
  }
  End(transfer, PLAIT_ERROR_ABORTED, "cancelled");
}

void Transfers::EndAll(Queue<Transfer> transfers, plait_status status, const char* why) {
  while (!transfers.empty()) End(transfers.Pop(), status, why);
}

void Transfers::Disconnect(Peer& peer, plait_status status, const char* why) {
  if (status == PLAIT_ERROR_ABORTED) peer.later_status = status;
  if (std::exchange(peer.failed, true)) return;
  peer.out.Withdraw();
  for (Queue<Transfer>* queue :
       {&peer.unannounced, &peer.streaming_out, &peer.unaccepted, &peer.reading}) {
    EndAll(std::exchange(*queue, {}), status, why);
  }
  for (KeyedQueue<Transfer>* queue : {&peer.offered, &peer.streaming_in, &peer.unmatched}) {
    EndAll(queue->TakeAll(), status, why);
  }
}

void Transfers::DropArrivals(Peer& peer) {
  for (Queue<Arrival> all = peer.arrivals.TakeAll(); !all.empty(); --arrival_count_) {
    delete &all.Pop();
  }
}

void Transfers::FailPeer(int rank, plait_status status, const char* why) {
  Disconnect(peers_[rank], status, why);
  DropArrivals(peers_[rank]);
}

void Transfers::EndPeer(int rank, uint32_t dropped_channel) {
  Peer& peer = peers_[rank];
  for (uint32_t left = peer.failed ? 0 : Channel::kRecords; left > 0; --left) {
    const Record* record = peer.in.Peek();
    if (record == nullptr) break;
    peer.in.Pop(Handle(rank, *record));
  }
  Disconnect(peer, PLAIT_ERROR_PEER_LOST, "it is gone");
  for (Queue<Arrival> all = peer.arrivals.TakeAll(); !all.empty();) {
    Arrival& arrival = all.Pop();
    // As an offer, it can no longer be taken.
    arrival.envelope.offered |= arrival.key >> 32 == dropped_channel;
    peer.arrivals.Push(arrival);
  }
}

void Transfers::FailAll(plait_status status, const char* why) {
  if (failure_ != PLAIT_OK) return;
  failure_ = status;
  std::snprintf(failure_text_.data(), failure_text_.size(), "%s", why);
  for (int rank = 0; rank < segment_.size(); ++rank) FailPeer(rank, status, why);
  EndAll(from_any_.TakeAll(), status, why);
}

}  // namespace plait::shm
