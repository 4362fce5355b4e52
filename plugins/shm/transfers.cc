#include "plugins/shm/transfers.h"

#include <new>

#include "plugins/shm/copy.h"

namespace plait::shm {
namespace {

using Type = Record::Type;

// These bound one call of progress, for each peer.
constexpr int kRecordsPerCall = 16;
constexpr uint64_t kReadBytesPerCall = 4 * kMiB;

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

void Transfers::Count(const Transfer& transfer, int change) {
  pending_ += change;
  (transfer.peer < 0 ? any_source_pending_ : peers_[transfer.peer].pending) += change;
}

void Transfers::End(Transfer& transfer, plait_status status, const char* why) {
  const plait_task* task = transfer.task;
  const plait_outcome outcome{.struct_size = sizeof(plait_outcome),
                              .status = status,
                              .peer = transfer.peer,
                              .bytes = transfer.sent_bytes,
                              .message = why};
  Count(transfer, -1);
  transfer.~Transfer();
  host->complete(task, &outcome);
}

[[gnu::flatten]] void Transfers::Start(const plait_task& task) {
  Transfer& transfer = *new (task.scratch) Transfer(task);
  Count(transfer, 1);
  if (task.peer >= 0 && peers_[task.peer].failed) {
    return End(transfer, PLAIT_ERROR_PEER_LOST, "an earlier transfer with it failed");
  }
  if (task.kind == PLAIT_RECV) return StartReceive(transfer);
  // Announcing may complete the task, which is then no longer ours to read.
  const int peer = task.peer;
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
    record->offer = send.offer = ++peer.offers_made;
    record->bytes = send.bytes;
    peer.out.Commit(whole ? send.bytes : 0);
    if (whole) {
      peer.out.SpendCredit(send.bytes);
      End(send);
    } else {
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
    record->offer = send.offer;
    record->bytes = bytes;
    peer.out.Commit(bytes);
    peer.streaming_out.Pop();
    send.moved += bytes;
    send.moved == send.bytes ? End(send) : peer.streaming_out.Push(send);
  }
  return written > 0;
}

bool Transfers::Matches(const Transfer& receive, const Envelope& envelope) {
  return (receive.peer == envelope.source || receive.peer == PLAIT_ANY_SOURCE) &&
         receive.task->tag == envelope.tag && receive.task->channel == envelope.channel;
}

void Transfers::StartReceive(Transfer& transfer) {
  const auto arrival = std::ranges::find_if(
      unmatched_arrivals_, [&](const Unmatched& each) { return Matches(transfer, each.envelope); });
  if (arrival == unmatched_arrivals_.end()) return unmatched_receives_.Push(transfer);
  Deliver(transfer, arrival->envelope, arrival->payload.data());
  unmatched_arrivals_.erase(arrival);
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
    const Envelope envelope{rank,
                            record.channel,
                            record.tag,
                            offered,
                            record.offer,
                            bytes,
                            offered ? record.source : Record::Source{}};
    const uint64_t length = offered ? 0 : bytes;
    std::byte* payload = peer.in.Payload(length);
    if (Transfer* receive = unmatched_receives_.Take(
            [&](const Transfer& each) { return Matches(each, envelope); })) {
      Deliver(*receive, envelope, payload);
    } else {
      unmatched_arrivals_.push_back({envelope, {payload, payload + length}});
    }
    return length;
  }

  TransferList& list = record.type == Type::kData ? peer.streaming_in : peer.offered;
  Transfer* transfer = list.Take([&](const Transfer& each) { return each.offer == record.offer; });
  if (transfer == nullptr) throw Error(PLAIT_ERROR_SYSTEM, "the shared segment is corrupt");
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
  receive.offer = envelope.offer;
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
    record->offer = receive.offer;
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
    record->offer = receive.offer;
    peer.out.Commit();
    End(receive);
  }
  return true;
}

void Transfers::Cancel(const plait_task& task) {
  TransferList& list =
      task.kind == PLAIT_RECV ? unmatched_receives_ : peers_[task.peer].unannounced;
  if (Transfer* transfer = list.Take([&](const Transfer& each) { return each.task == &task; })) {
    End(*transfer, PLAIT_ERROR_ABORTED, "cancelled");
  }
}

void Transfers::FailPeer(int rank, plait_status status, const char* why) {
  Peer& peer = peers_[rank];
  if (std::exchange(peer.failed, true)) return;
  peer.out.Withdraw();
  for (TransferList* list : {&peer.unannounced, &peer.offered, &peer.streaming_out,
                             &peer.unaccepted, &peer.streaming_in, &peer.reading}) {
    while (!list->empty()) End(list->Pop(), status, why);
  }
  while (Transfer* receive =
             unmatched_receives_.Take([&](const Transfer& each) { return each.peer == rank; })) {
    End(*receive, status, why);
  }
  std::erase_if(unmatched_arrivals_,
                [&](const Unmatched& arrival) { return arrival.envelope.source == rank; });
}

void Transfers::FailAll(plait_status status, const char* why) {
  for (int rank = 0; rank < segment_.size(); ++rank) FailPeer(rank, status, why);
  while (!unmatched_receives_.empty()) End(unmatched_receives_.Pop(), status, why);
}

}  // namespace plait::shm
