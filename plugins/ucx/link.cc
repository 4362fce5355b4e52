#include "plugins/ucx/link.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "plugins/boundary/host.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// What a peer sent before it left may still be arriving when its endpoint fails.
constexpr auto kDrainTimeout = 200ms;
// How long UCX has to let go of an aborted link's buffers.
constexpr auto kAbortTimeout = 1s;

// Polling shared memory again costs far less than returning to the core and being called again.
constexpr int kProgressesPerPoll = 16;
constexpr int kPacketsPerServe = 16;
// Longer data stays in the user's buffer as its packet's tail, which saves a copy.
constexpr size_t kMaxCopiedBytes = 512;
// UCX 1.13 uses freed memory if a worker goes just after a forced close with many more in flight.
constexpr int kMaxZeroCopySends = 32;

void Put(Packet& packet, Record record, std::span<const std::byte> data = {}) {
  record.data_bytes = data.size();
  packet.Append(&record, record.wire_bytes());
  if (data.size() <= kMaxCopiedBytes) {
    packet.Append(data.data(), data.size());
  } else {
    packet.tail = data;
  }
}

std::span<const std::byte> InputOf(const plait_task& task) {
  return {static_cast<const std::byte*>(task.input), BytesOf(task)};
}

void CopyWhatFits(std::span<const std::byte> data, const plait_task& receive, uint64_t offset) {
  if (offset >= BytesOf(receive)) return;
  std::copy_n(data.data(), std::min<uint64_t>(data.size(), BytesOf(receive) - offset),
              static_cast<std::byte*>(receive.output) + offset);
}

bool IsOver(const Queue<P2pOp>& zero_copies) {
  return !zero_copies.empty() &&
         lib.ucp_request_check_status(zero_copies.front().request) != UCS_INPROGRESS;
}

}  // namespace

Link::Link(SharedState& shared, int peer, Contact contact)
    : shared_(shared),
      peer_(peer),
      connection_(shared, std::move(contact),
                  [this] {
                    const bool lost = connection_.failure()->status() == PLAIT_ERROR_PEER_LOST;
                    deadline_ = Clock::now() + (lost ? kDrainTimeout : 0ms);
                    Activate();
                  }),
      offers_(&shared.memory),
      credit_(shared.window) {}

// The transport has reserved room for every link.
void Link::Activate() {
  if (!std::exchange(active_, true)) shared_.active.push_back(this);
}

void Link::Send(P2pOp& send) {
  ++tasks_;
  ++shared_.tasks;
  unsent_.Push(send);
  Activate();
}

void Link::AwaitMessage() {
  ++tasks_;
  ++shared_.tasks;
  // A local peer's worker has to be made. A remote peer connects when it sends.
  if (connection_.failure() || (connection_.local() && !connection_.ready())) Activate();
}

void Link::Receive(P2pOp& receive, const Record& record, std::span<const std::byte> data) {
  ++tasks_;
  ++shared_.tasks;
  Match(receive, record, data);
}

void Link::OnIntroduction(std::string introduction) {
  connection_.OnIntroduction(std::move(introduction));
  Activate();
}

void Link::SayHello() {
  owes_hello_ = true;
  Activate();
}

// ---- Reading

void Link::OnRecords(std::span<const std::byte> records) {
  // With an endpoint of its own, on the same socket, this side too hears if the connection fails.
  if (connection_.endpoint() == nullptr) Activate();
  while (!aborted_ && !records.empty()) {
    Record record{};
    std::memcpy(&record, records.data(), std::min(sizeof(record), records.size()));
    const size_t bytes = record.wire_bytes() + record.data_bytes;
    if (bytes > records.size()) throw Error(PLAIT_ERROR_SYSTEM, "a packet is cut short");
    OnRecord(record, records.subspan(record.wire_bytes(), record.data_bytes));
    records = records.subspan(bytes);
  }
}

void Link::OnRecord(const Record& record, std::span<const std::byte> data) {
  switch (record.kind) {
    case Record::Kind::kHello:
      heard_hello_ = true;
      return;
    case Record::Kind::kEager:
    case Record::Kind::kOffer:
      return OnMessage(record, data);
    case Record::Kind::kFirst:
    case Record::Kind::kNext:
      return OnPart(record, data);
    case Record::Kind::kAccept:
      return OnAccept(record);
    case Record::Kind::kData:
      return OnData(data);
    case Record::Kind::kCredit:
      credit_ += record.bytes;
      return;
    case Record::Kind::kFlush:
      owes_flushed_ = true;
      return Activate();
    case Record::Kind::kFlushed:
      awaits_flushed_ = false;
      return;
  }
}

// The oldest receive for a new message, which becomes this link's task. Null if there is none.
P2pOp* Link::TakeReceive(const Record& record) {
  P2pOp* const receive = shared_.matcher.TakeReceive({peer_, record.channel, record.tag});
  if (receive != nullptr && receive->task->peer == PLAIT_ANY_SOURCE) {
    --shared_.any_source_receives;
    ++tasks_;
    ++shared_.tasks;
  }
  return receive;
}

void Link::OnMessage(const Record& record, std::span<const std::byte> data) {
  if (P2pOp* const receive = TakeReceive(record)) return Match(*receive, record, data);
  shared_.matcher.AddMessage({peer_, record.channel, record.tag}, record, data);
}

void Link::OnPart(const Record& record, std::span<const std::byte> data) {
  if (record.kind == Record::Kind::kFirst) {
    first_part_ = record;
    bytes_in_parts_ = 0;
  }
  const uint64_t total = first_part_.bytes;
  const uint64_t offset = std::exchange(bytes_in_parts_, bytes_in_parts_ + data.size());
  if (total > shared_.window || bytes_in_parts_ > total) {
    throw Error(PLAIT_ERROR_SYSTEM, "a peer sent more than it had credit for");
  }
  if (receiving_parts_.empty()) {
    // Its receive has failed, with the earlier parts.
    if (early_parts_.size() != offset) return;
    P2pOp* const receive = TakeReceive(first_part_);
    if (receive == nullptr) {
      early_parts_.reserve(total);
      early_parts_.insert(early_parts_.end(), data.begin(), data.end());
      if (bytes_in_parts_ == total) OnMessage(first_part_, std::exchange(early_parts_, {}));
      return;
    }
    receive->started = true;
    receive->bytes_sent = total;
    receiving_parts_.Push(*receive);
    CopyWhatFits(std::exchange(early_parts_, {}), *receive->task, 0);
  }
  CopyWhatFits(data, *receiving_parts_.front().task, offset);
  if (bytes_in_parts_ != total) return;
  Succeed(receiving_parts_.front());
  Consume(total);
}

void Link::Consume(uint64_t bytes) {
  credit_owed_ += CreditFor(bytes);
  if (owes_credit()) Activate();
}

void Link::Match(P2pOp& receive, const Record& record, std::span<const std::byte> data) {
  receive.started = true;
  receive.id = record.id;
  receive.bytes_sent = record.kind == Record::Kind::kOffer ? record.bytes : data.size();
  receive.bytes_accepted = std::min(receive.bytes_sent, BytesOf(*receive.task));
  if (record.kind == Record::Kind::kOffer) {
    matched_.Push(receive);
    return Activate();
  }
  std::copy_n(data.data(), receive.bytes_accepted, static_cast<std::byte*>(receive.task->output));
  Succeed(receive);
  Consume(data.size());
}

// After a failure, the send or the receive that a record is about may have ended.
void Link::OnAccept(const Record& record) {
  const auto offer = offers_.find(uint32_t{record.id});
  if (offer == offers_.end()) return;
  P2pOp& send = *offer->second;
  offers_.erase(offer);
  send.bytes_accepted = std::min(uint64_t{record.bytes}, BytesOf(*send.task));
  (IsZeroCopy(send) ? zero_copy_unsent_ : accepted_).Push(send);
  Activate();
}

void Link::OnData(std::span<const std::byte> data) {
  if (receiving_.empty()) return;
  P2pOp& receive = receiving_.front();
  if (data.size() > receive.bytes_accepted - receive.bytes_moved) {
    throw Error(PLAIT_ERROR_SYSTEM, "a peer sent more than was accepted");
  }
  // With g++ 12, ranges::copy would go a byte at a time.
  std::copy_n(data.data(), data.size(),
              static_cast<std::byte*>(receive.task->output) + receive.bytes_moved);
  receive.bytes_moved += data.size();
  if (receive.bytes_moved == receive.bytes_accepted) Succeed(receive);
}

bool Link::Poll() {
  Worker& worker = *connection_.own_worker();
  const size_t before = tasks_;
  bool moved = worker.Progress();
  for (int poll = 1; poll < kProgressesPerPoll && tasks_ != 0 && tasks_ == before && !active_;
       ++poll) {
    moved |= worker.Progress();
  }
  return moved;
}

// ---- Writing

bool Link::has_urgent_output() const {
  return !unsent_.empty() || !matched_.empty() || !accepted_.empty() || owes_hello_ ||
         owes_flush_ || owes_flushed_;
}

bool Link::can_move() const {
  if (IsOver(zero_copy_in_) || IsOver(zero_copy_out_)) return true;
  if (connection_.failure()) return !matched_.empty();
  if (!connection_.ready()) return connection_.can_advance();
  return has_urgent_output() || owes_credit() || can_start_zero_copy();
}

bool Link::StaysActive() {
  const bool idle = connection_.ready() && !has_urgent_output() && !owes_credit() &&
                    !holds_zero_copies() && zero_copy_unsent_.empty();
  active_ = connection_.failure() ? tasks_ != 0 : !idle;
  return active_;
}

bool Link::Serve(bool reading) {
  bool moved = holds_zero_copies() && FinishZeroCopies();
  const bool can_wait = !has_urgent_output() && written_.empty() && zero_copy_unsent_.empty();
  if (!reading || !can_wait || !connection_.ready()) moved |= Write();
  if (connection_.failure()) [[unlikely]] {
    moved |= HandleFailure();
  }
  return moved;
}

bool Link::Write() {
  bool moved = !connection_.ready() && connection_.can_advance();
  for (int packets = 0; connection_.Prepare(); ++packets, moved = true) {
    while (!written_.empty()) Succeed(written_.front());
    if (packets == kPacketsPerServe) break;
    if (can_start_zero_copy()) {
      P2pOp& send = zero_copy_unsent_.front();
      StartZeroCopy(
          send, lib.ucp_tag_send_nbx(connection_.endpoint(), send.task->input, send.bytes_accepted,
                                     ZeroCopyTag(shared_.rank, send.id), &kPlain));
      continue;
    }
    if (!has_urgent_output() && !owes_credit()) break;
    if (!shared_.packet) shared_.packet = std::make_unique_for_overwrite<Packet>();
    Fill(*shared_.packet);
    connection_.Send();
  }
  return moved;
}

// The bytes that are left for more records and their data.
size_t Link::RoomIn(const Packet& packet) const {
  return packet.tail.empty() ? connection_.packet_bytes() - packet.head_bytes : 0;
}

// New messages go before accepted data, so that a short one does not wait for a long one.
void Link::Fill(Packet& packet) {
  packet.head_bytes = sizeof(PacketHeader);
  packet.tail = {};
  packet.closed = false;
  if (std::exchange(owes_hello_, false)) Put(packet, {.kind = Record::Kind::kHello});
  if (std::exchange(owes_flush_, false)) Put(packet, {.kind = Record::Kind::kFlush});
  if (std::exchange(owes_flushed_, false)) Put(packet, {.kind = Record::Kind::kFlushed});
  if (owes_credit()) {
    Put(packet, {.kind = Record::Kind::kCredit, .bytes = std::exchange(credit_owed_, 0)});
  }
  const auto has_room = [&] { return !packet.closed && RoomIn(packet) >= sizeof(Record); };
  while (!matched_.empty() && has_room()) WriteAccept(packet, matched_.front());
  while (!unsent_.empty() && has_room()) {
    if (!WriteSend(packet, unsent_.front())) break;
  }
  while (!accepted_.empty() && has_room()) {
    WritePart(packet, accepted_.front(), {.kind = Record::Kind::kData});
  }
}

void Link::WriteAccept(Packet& packet, P2pOp& receive) {
  Put(packet, {.kind = Record::Kind::kAccept, .id = receive.id, .bytes = receive.bytes_accepted});
  if (!IsZeroCopy(receive)) return receiving_.Push(receive);
  StartZeroCopy(receive, lib.ucp_tag_recv_nbx(
                             shared_.main->get(), receive.task->output, receive.bytes_accepted,
                             ZeroCopyTag(peer_, receive.id), ~uint64_t{0}, &kPlain));
}

// False if the message has to wait for the next packet.
bool Link::WriteSend(Packet& packet, P2pOp& send) {
  const plait_task& task = *send.task;
  if (send.started) {
    WritePart(packet, send, {.kind = Record::Kind::kNext});
    return true;
  }
  Record record{Record::Kind::kEager, static_cast<uint16_t>(task.channel), task.tag};
  record.bytes = BytesOf(task);
  const bool fits = record.bytes <= connection_.packet_bytes() - kPacketOverhead;
  const bool may_split = task.channel != 0 && connection_.on_tcp();
  const uint64_t withheld = may_split ? 0 : shared_.window - user_window();
  const bool has_credit = CreditFor(record.bytes) + withheld <= credit_;
  if (has_credit && fits) {
    if (sizeof(Record) + record.bytes > RoomIn(packet)) return false;
    credit_ -= CreditFor(record.bytes);
    Put(packet, record, InputOf(task));
    written_.Push(send);
  } else if (has_credit && may_split) {
    credit_ -= CreditFor(record.bytes);
    record.kind = Record::Kind::kFirst;
    send.bytes_accepted = record.bytes;
    WritePart(packet, send, record);
  } else {
    // After the numbers wrap around, an old offer may still have the next one.
    while (!offers_.emplace(++next_id_, &send).second) continue;
    record.kind = Record::Kind::kOffer;
    record.id = send.id = next_id_;
    Put(packet, record);
    offered_.Push(send);
  }
  send.started = needs_flush_ = true;
  return true;
}

// The send stays at the front of its queue until the last part.
void Link::WritePart(Packet& packet, P2pOp& send, Record record) {
  const uint64_t room = RoomIn(packet) - sizeof(Record);
  uint64_t bytes = send.bytes_accepted - send.bytes_moved;
  if (bytes > room) {
    bytes =
        room - std::min(room, connection_.on_tcp() ? kTcpPacketBytes - kTcpStreamPacketBytes : 0);
    packet.closed = true;
  }
  Put(packet, record, InputOf(*send.task).subspan(send.bytes_moved, bytes));
  send.bytes_moved += bytes;
  if (send.bytes_moved == send.bytes_accepted) written_.Push(send);
}

// ---- Zero-copy messages

bool Link::IsZeroCopy(const P2pOp& op) const {
  return connection_.on_fabric() && op.bytes_accepted >= kZeroCopyBytes;
}

bool Link::can_start_zero_copy() const {
  return !zero_copy_unsent_.empty() && zero_copy_sends_ < kMaxZeroCopySends;
}

void Link::StartZeroCopy(P2pOp& op, void* request) {
  // The sender waits for an acknowledgement, so a receiver has something to flush too.
  needs_flush_ = true;
  if (request == nullptr) return Succeed(op);
  if (UCS_PTR_IS_ERR(request)) {
    connection_.Fail(UCS_PTR_STATUS(request));
    return Fail(op);
  }
  op.request = request;
  if (op.task->kind == PLAIT_RECV) return zero_copy_in_.Push(op);
  zero_copy_out_.Push(op);
  ++zero_copy_sends_;
}

bool Link::FinishZeroCopies() {
  const size_t before = tasks_;
  for (const Queue<P2pOp>* queue : {&zero_copy_in_, &zero_copy_out_}) {
    while (IsOver(*queue)) {
      P2pOp& op = queue->front();
      const ucs_status_t status = lib.ucp_request_check_status(op.request);
      lib.ucp_request_free(op.request);
      if (queue == &zero_copy_out_) --zero_copy_sends_;
      if (status != UCS_OK) connection_.Fail(status);
      // An aborted link's sender may have reused its buffer.
      status == UCS_OK && !aborted_ ? Succeed(op) : Fail(op);
    }
  }
  return tasks_ != before;
}

void Link::DetachZeroCopies() {
  for (const Queue<P2pOp>* queue : {&zero_copy_in_, &zero_copy_out_}) {
    while (!queue->empty()) {
      lib.ucp_request_free(queue->front().request);
      zero_copy_unsent_.Push(queue->front());
    }
  }
}

// ---- Completion and failure

// Whole messages that came before the failure can still be received.
void Link::FailWaiting() {
  for (Queue<P2pOp>* queue :
       {&unsent_, &offered_, &accepted_, &written_, &zero_copy_unsent_, &matched_}) {
    FailQueue(*queue);
  }
  offers_.clear();
  if (tasks_ != 0 && (aborted_ || Clock::now() >= deadline_)) {
    shared_.matcher.TakeReceives(peer_, [&](P2pOp& receive) { receiving_.Push(receive); });
    FailQueue(receiving_);
    FailQueue(receiving_parts_);
  }
}

bool Link::HandleFailure() {
  const size_t before = tasks_;
  FailWaiting();
  if (holds_zero_copies() && Clock::now() >= deadline_) {
    if (aborted_) {
      throw Error(PLAIT_ERROR_SYSTEM,
                  "UCX kept a lost rank's buffers, so all its connections were closed");
    }
    Abort(connection_.failure()->status(), connection_.failure()->what());
  }
  return tasks_ != before;
}

void Link::Abort(plait_status status, const std::string& why) {
  if (std::exchange(aborted_, true)) return FailWaiting();
  aborted_by_.emplace(status, why);
  connection_.Fail(status, why);
  deadline_ = Clock::now() + kAbortTimeout;
  connection_.Close();
  if (holds_zero_copies()) {
    Queue<P2pOp> cancelled;
    while (!zero_copy_in_.empty()) {
      lib.ucp_request_cancel(shared_.main->get(), zero_copy_in_.front().request);
      cancelled.Push(zero_copy_in_.front());
    }
    while (!cancelled.empty()) zero_copy_in_.Push(cancelled.front());
    connection_.ForceClose();
    Activate();
  }
  FailWaiting();
}

void Link::Cancel(P2pOp& op) {
  Release(op);
  CompleteWithFailure(*op.task, PLAIT_ERROR_ABORTED, peer_, "cancelled");
}

void Link::Release(P2pOp& op) {
  op.Unlink();
  --tasks_;
  --shared_.tasks;
}

void Link::Succeed(P2pOp& op) {
  Release(op);
  const plait_task& task = *op.task;
  task.kind == PLAIT_SEND ? host->complete(&task, nullptr)
                          : CompleteReceive(task, peer_, op.bytes_sent);
}

void Link::Fail(P2pOp& op) {
  Release(op);
  const Error& error = aborted_by_ ? *aborted_by_ : *connection_.failure();
  CompleteWithFailure(*op.task, error.status(), peer_, error.what());
}

void Link::FailQueue(Queue<P2pOp>& queue) {
  while (!queue.empty()) Fail(queue.front());
}

}  // namespace plait::ucx
