#include "plugins/shm/p2p.h"

#include <algorithm>
#include <cassert>
#include <cstdio>
#include <new>
#include <utility>

#include "plugins/shm/copy.h"

namespace plait::shm {
namespace {

using Type = Record::Type;

// These bound one call of progress, for each peer.
constexpr int kRecordsPerCall = 16;
constexpr uint64_t kReadBytesPerCall = 4 * kMiB;

constexpr const char* kPeerFailed = "an earlier send or receive with that rank failed";

// Both ranks number their own offers, so the kind tells a send's number from a receive's.
plait_key OfferKey(int peer, plait_kind kind, uint32_t offer) {
  return {peer, static_cast<uint32_t>(kind), offer};
}

std::byte* Target(const P2pOp& op) { return static_cast<std::byte*>(op.task->output) + op.moved; }

}  // namespace

PointToPoint::PointToPoint(Segment& segment, PeerMemory& memory, CopyPolicy copy,
                           uint64_t cma_bytes)
    : segment_(segment),
      memory_(memory),
      copy_(copy),
      cma_bytes_(cma_bytes),
      chunk_bytes_(std::min(segment.layout().ring_bytes / 4, 32 * kKiB)),
      eager_limit_(std::min({chunk_bytes_, segment.layout().credit_bytes / 4, 16 * kKiB})) {
  for (int rank = 0; rank < segment.size(); ++rank) {
    peers_.push_back({{segment.fifo(segment.rank(), rank), segment.layout()},
                      {segment.fifo(rank, segment.rank()), segment.layout()}});
  }
}

void PointToPoint::JoinGroup(std::span<const int> ranks, ShmExtension::Claim claim) {
  ranks_ = ranks;
  claim_ = claim;
}

int PointToPoint::MemberOf(int rank) const {
  if (ranks_.empty() || rank < 0) return rank;
  return static_cast<int>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
}

void PointToPoint::Count(const P2pOp& op, int change) {
  pending_ += change;
  (op.peer < 0 ? any_source_pending_ : peers_[op.peer].pending) += change;
}

void PointToPoint::Complete(P2pOp& op, plait_status status, const char* why) {
  const plait_task* task = op.task;
  const int peer = op.peer;
  const plait_outcome outcome{.struct_size = sizeof(plait_outcome),
                              .status = status,
                              .peer = ranks_.empty() || peer < 0 ? peer : ranks_[peer],
                              .bytes = op.sent_bytes,
                              .message = why};
  Count(op, -1);
  op.~P2pOp();
  host->complete(task, &outcome);
}

void PointToPoint::AwaitPeer(P2pOp& op) {
  plait_table_add(&offers_, &op.entry, OfferKey(op.peer, op.task->kind, op.offer));
  peers_[op.peer].awaiting.Push(op);
}

P2pOp& PointToPoint::StopAwaiting(P2pOp& op) {
  plait_table_remove(&offers_, &op.entry);
  return peers_[op.peer].awaiting.Remove(op);
}

[[gnu::flatten]] void PointToPoint::Start(const plait_task& task) {
  // Copied, since the task must not be read once WriteUnsent has completed it.
  const int peer = MemberOf(task.peer);
  P2pOp& op = *new (task.scratch) P2pOp(task, peer);
  Count(op, 1);
  if (failure_ != PLAIT_OK) return Complete(op, failure_, failure_text_.data());
  if (task.kind == PLAIT_RECV) return StartReceive(op);
  if (peers_[peer].failed) return Complete(op, peers_[peer].later_status, kPeerFailed);
  peers_[peer].unsent.Push(op);
  if (WriteUnsent(peers_[peer])) segment_.MarkForWake(peer);
}

[[gnu::flatten]] bool PointToPoint::Advance() {
  bool moved = false;
  // Taking turns at being first keeps a receive from any source fair.
  const int size = segment_.size();
  if (++next_to_poll_ == size) next_to_poll_ = 0;
  for (int step = 0, rank = next_to_poll_; step < size; ++step) {
    const Peer& peer = peers_[rank];
    const bool wanted = peer.pending != 0 || (any_source_pending_ != 0 && rank != segment_.rank());
    if (wanted && !peer.failed && Exchange(rank)) {
      segment_.MarkForWake(rank);
      moved = true;
    }
    if (++rank == size) rank = 0;
  }
  return moved;
}

bool PointToPoint::Exchange(int rank) {
  Peer& peer = peers_[rank];
  bool moved = ReadFifo(rank);
  moved |= WriteAccepts(peer);
  moved |= WriteUnsent(peer);
  moved |= StreamOut(peer);
  moved |= ReadSenderMemory(rank);
  return moved;
}

bool PointToPoint::WriteUnsent(Peer& peer) {
  bool moved = false;
  while (!peer.unsent.empty()) {
    P2pOp& send = peer.unsent.front();
    const plait_task& task = *send.task;
    const bool eager = send.bytes <= eager_limit_ && peer.out.HasCredit(send.bytes);
    Record* record = peer.out.Reserve(eager ? send.bytes : 0);
    if (record == nullptr) break;
    moved = true;
    peer.unsent.Pop();
    // The record last, since the peer is polling its cache line.
    if (eager) {
      copy_.WriteBesideSequence({peer.out.Payload(send.bytes), send.bytes},
                                static_cast<const std::byte*>(task.input));
    } else {
      record->source = {reinterpret_cast<uintptr_t>(task.input), Locate(task.input, send.bytes)};
    }
    record->type = eager ? Type::kEager : Type::kOffer;
    record->channel = task.channel;
    record->tag = task.tag;
    send.offer = record->offer = ++peer.offers_made;
    record->bytes = send.bytes;
    peer.out.Commit(eager ? send.bytes : 0);
    if (eager) {
      peer.out.SpendCredit(send.bytes);
      Complete(send);
    } else {
      send.cancellable = false;
      AwaitPeer(send);
    }
  }
  return moved;
}

// Takes the streams in turn, so that a long one does not hold up a short one.
bool PointToPoint::StreamOut(Peer& peer) {
  int written = 0;
  for (; written < kRecordsPerCall && !peer.streaming_out.empty(); ++written) {
    P2pOp& send = peer.streaming_out.front();
    // A short message goes in smaller chunks, so that the two copies still overlap.
    const uint64_t chunk = std::min(chunk_bytes_, std::max(RoundUp(send.bytes / 8, 64), 8 * kKiB));
    const uint64_t bytes = std::min(chunk, send.bytes - send.moved);
    Record* record = peer.out.Reserve(bytes);
    if (record == nullptr) break;
    copy_.Write({peer.out.Payload(bytes), bytes},
                static_cast<const std::byte*>(send.task->input) + send.moved);
    record->type = Type::kData;
    record->offer = send.offer;
    record->bytes = bytes;
    peer.out.Commit(bytes);
    peer.streaming_out.Pop();
    send.moved += bytes;
    send.moved == send.bytes ? Complete(send) : peer.streaming_out.Push(send);
  }
  return written > 0;
}

void PointToPoint::StartReceive(P2pOp& receive) {
  const plait_key key{receive.peer, receive.task->channel, receive.task->tag};
  if (Matcher::Message* found = matcher_.FindMessage(key)) {
    if (!Claim(receive)) return;
    const auto message = matcher_.RemoveMessage(*found);
    return Deliver(receive, message->source(), message->header, message->payload().data());
  }
  if (receive.peer >= 0 && peers_[receive.peer].failed) {
    return Complete(receive, peers_[receive.peer].later_status, kPeerFailed);
  }
  matcher_.AddReceive(receive, key);
}

// Whether the receive may take a message. One from any source may have matched on another
// transport, and is then completed here.
bool PointToPoint::Claim(P2pOp& receive) {
  if (receive.peer >= 0 || claim_ == nullptr || claim_(*receive.task)) return true;
  Complete(receive, PLAIT_ERROR_ABORTED, "matched elsewhere");
  return false;
}

// Stops when nothing more is expected from the rank: a message that stays in the FIFO needs no
// copy.
bool PointToPoint::ReadFifo(int rank) {
  const Peer& peer = peers_[rank];
  int read = 0;
  while (read < kRecordsPerCall && (peer.pending != 0 || any_source_pending_ != 0) &&
         ReadRecord(rank)) {
    ++read;
  }
  return read > 0;
}

bool PointToPoint::ReadRecord(int rank) {
  FifoReader& in = peers_[rank].in;
  const Record* record = in.Peek();
  if (record == nullptr) return false;
  const bool is_message = record->type == Type::kEager || record->type == Type::kOffer;
  in.Pop(is_message ? OnMessage(rank, *record) : OnRendezvous(rank, *record));
  return true;
}

// This and the next return the length of the record's payload.
uint64_t PointToPoint::OnMessage(int rank, const Record& record) {
  const bool offered = record.type == Type::kOffer;
  const Envelope envelope{offered, record.offer, record.bytes,
                          offered ? record.source : Record::Source{}};
  const plait_key key{rank, record.channel, record.tag};
  const uint64_t length = offered ? 0 : envelope.bytes;
  std::byte* payload = peers_[rank].in.Payload(length);
  while (P2pOp* receive = matcher_.TakeReceive(key)) {
    if (!Claim(*receive)) continue;
    Deliver(*receive, rank, envelope, payload);
    return length;
  }
  matcher_.AddMessage(key, envelope, {payload, length});
  return length;
}

[[gnu::flatten]] uint64_t PointToPoint::OnRendezvous(int rank, const Record& record) {
  const uint64_t bytes = record.bytes;
  const plait_kind kind = record.type == Type::kData ? PLAIT_RECV : PLAIT_SEND;
  plait_entry* const entry = plait_table_find(&offers_, OfferKey(rank, kind, record.offer));
  if (entry == nullptr) throw Error(PLAIT_ERROR_SYSTEM, "the shared segment is corrupt");
  auto& op = static_cast<P2pOp&>(*PLAIT_OWNER(entry, plait_posted, entry));
  if (record.type == Type::kAccept) {
    op.bytes = bytes;
    peers_[rank].streaming_out.Push(StopAwaiting(op));
    return 0;
  }
  if (record.type == Type::kFinished) {
    Complete(StopAwaiting(op));
    return 0;
  }
  copy_.Read({Target(op), bytes}, peers_[rank].in.Payload(bytes), Readers::kOne);
  op.moved += bytes;
  if (op.moved == op.bytes) Complete(StopAwaiting(op));
  return bytes;
}

void PointToPoint::Deliver(P2pOp& receive, int source, const Envelope& envelope,
                           std::byte* payload) {
  Peer& peer = peers_[source];
  Count(receive, -1);
  receive.peer = static_cast<int16_t>(source);
  Count(receive, 1);
  receive.sent_bytes = envelope.bytes;
  receive.bytes = std::min(receive.bytes, envelope.bytes);
  if (!envelope.offered) {
    peer.out.PrefetchNext();  // A reply is likely to follow.
    copy_.Read({Target(receive), receive.bytes}, payload, Readers::kOne);
    peer.in.ReturnCredit(envelope.bytes);
    return Complete(receive);
  }
  receive.cancellable = false;
  receive.offer = envelope.offer;
  receive.address = envelope.from.address;
  try {
    receive.mapped = memory_.Map(source, envelope.from.location);
  } catch (const std::exception& error) {
    host->log(PLAIT_LOG_DEBUG, error.what());  // It can still be streamed.
  }
  const bool readable = receive.bytes == 0 || receive.mapped ||
                        (receive.bytes >= cma_bytes_ && memory_.CanRead(source));
  (readable ? peer.reading : peer.unaccepted).Push(receive);
}

bool PointToPoint::WriteAccepts(Peer& peer) {
  bool moved = false;
  while (!peer.unaccepted.empty()) {
    Record* record = peer.out.Reserve();
    if (record == nullptr) break;
    P2pOp& receive = peer.unaccepted.Pop();
    record->type = Type::kAccept;
    record->offer = receive.offer;
    record->bytes = receive.bytes;
    peer.out.Commit();
    AwaitPeer(receive);
    moved = true;
  }
  return moved;
}

bool PointToPoint::ReadSenderMemory(int rank) {
  Peer& peer = peers_[rank];
  Record* record = peer.reading.empty() ? nullptr : peer.out.Reserve();
  if (record == nullptr) return false;
  P2pOp& receive = peer.reading.Pop();
  const uint64_t bytes = std::min(kReadBytesPerCall, receive.bytes - receive.moved);
  if (receive.mapped) {
    copy_.Write({Target(receive), bytes}, receive.mapped.get() + receive.moved);
  } else if (bytes != 0 &&
             !memory_.Read(rank, receive.address + receive.moved, Target(receive), bytes)) {
    // Cross-memory attach fails on some memory, so stream it. The core reports a dead sender.
    receive.moved = 0;
    peer.unaccepted.Push(receive);
    return true;
  }
  receive.moved += bytes;
  if (peer.in.WriterAborted()) {
    Complete(receive, PLAIT_ERROR_PEER_LOST, "the sender aborted the send");
  } else if (receive.moved < receive.bytes) {
    peer.reading.Push(receive);
  } else {
    record->type = Type::kFinished;
    record->offer = receive.offer;
    peer.out.Commit();
    Complete(receive);
  }
  return true;
}

void PointToPoint::Cancel(const plait_task& task) {
  P2pOp& op = *static_cast<P2pOp*>(task.scratch);
  if (!op.cancellable) return;
  if (task.kind == PLAIT_SEND) {
    peers_[op.peer].unsent.Remove(op);
  } else {
    matcher_.RemoveReceive(op);
  }
  Complete(op, PLAIT_ERROR_ABORTED, "cancelled");
}

void PointToPoint::Disconnect(int rank, plait_status status, const char* why) {
  Peer& peer = peers_[rank];
  if (status == PLAIT_ERROR_ABORTED) peer.later_status = status;
  if (std::exchange(peer.failed, true)) return;
  peer.out.MarkAborted();
  for (OpQueue* queue : {&peer.unsent, &peer.streaming_out, &peer.unaccepted, &peer.reading}) {
    while (!queue->empty()) Complete(queue->Pop(), status, why);
  }
  while (!peer.awaiting.empty()) Complete(StopAwaiting(peer.awaiting.front()), status, why);
  if (peer.pending == 0) return;
  matcher_.TakeReceives(rank, [&](P2pOp& receive) { Complete(receive, status, why); });
}

void PointToPoint::FailPeer(int rank, plait_status status, const char* why) {
  Disconnect(rank, status, why);
  matcher_.DropMessages([&](const Matcher::Message& message) { return message.source() == rank; });
}

void PointToPoint::EndPeer(int rank, uint32_t dropped_channel) {
  uint32_t left = peers_[rank].failed ? 0 : Fifo::kRecords;
  while (left > 0 && ReadRecord(rank)) --left;
  Disconnect(rank, PLAIT_ERROR_PEER_LOST, "the peer is gone");
  matcher_.DropMessages([&](const Matcher::Message& message) {
    return message.source() == rank &&
           (message.header.offered || message.entry.key.channel == dropped_channel);
  });
}

void PointToPoint::Fail(plait_status status, const char* why) {
  if (failure_ != PLAIT_OK) return;
  failure_ = status;
  std::snprintf(failure_text_.data(), failure_text_.size(), "%s", why);
  for (int rank = 0; rank < segment_.size(); ++rank) Disconnect(rank, status, why);
  matcher_.TakeReceives(PLAIT_ANY_SOURCE, [&](P2pOp& receive) { Complete(receive, status, why); });
  matcher_.DropMessages([](const Matcher::Message& /*message*/) { return true; });
  assert(pending_ == 0);
}

}  // namespace plait::shm
